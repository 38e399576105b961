//! The fake's network: landing bytes in the worst order, and completing requests.

use super::state::{Pair, State, Work};
use crate::sys::{self, WorkCompletion, ibv_access_flags as access};
use crate::sys::{ibv_qp_state::*, ibv_wc_opcode::*, ibv_wr_opcode::*};
use crate::{LinkLayer, PortState, Status};

/// How many requests of one queue pair can be landing at a time.
const WINDOW: usize = 8;
const RUBBISH: u32 = 0xdead_beef;

fn fragment_bytes(len: u32) -> u32 {
    len.div_ceil(u16::BITS).max(1)
}

pub(super) fn all_fragments(len: u32) -> u16 {
    ((1u32 << len.div_ceil(fragment_bytes(len))) - 1) as u16
}

/// Why a request cannot go on.
enum Obstacle {
    /// The peer has not connected yet, and retries will reach it when it has.
    Early,
    Failed(Status),
}

impl State {
    /// Does all that can be done.
    pub fn run(&mut self) {
        while !self.paused && self.step() {}
    }

    /// Runs if a thread may be asleep, as it will not come to poll.
    pub fn run_for_sleepers(&mut self) {
        if self.queues.values().any(|queue| queue.armed) {
            self.run();
        }
    }

    pub fn step(&mut self) -> bool {
        let (mut moved, mut from) = (false, 0);
        while let Some((&number, _)) = self.pairs.range(from..).find(|(_, p)| !p.sends.is_empty()) {
            moved |= self.advance(number);
            from = number + 1;
        }
        moved
    }

    /// Lands a fragment of one of the first requests, or else ends the very first.
    fn advance(&mut self, number: u32) -> bool {
        let sends = &self.pairs[&number].sends;
        let overtaking =
            (1..sends.len().min(WINDOW)).take_while(|&i| sends[i].may_overtake(&sends[i - 1]));
        let window = overtaking.count() + 1;
        for index in [self.random_below(window), 0] {
            let pair = &self.pairs[&number];
            match self.destination(number, &pair.sends[index]) {
                Ok(to) if pair.sends[index].fragments != 0 => self.land(number, index, to),
                _ if index > 0 => continue,
                Ok(_) => self.succeed(number),
                Err(Obstacle::Failed(status)) => self.fail(number, status),
                Err(Obstacle::Early) => return false,
            }
            break;
        }
        true
    }

    /// The request's address at the peer, if every check passes.
    fn destination(&self, number: u32, work: &Work) -> Result<u64, Obstacle> {
        let check = |holds: bool, status| holds.then_some(()).ok_or(Obstacle::Failed(status));
        let (pair, len) = (&self.pairs[&number], work.from.length);
        if let Some(status) = pair.doomed {
            return Err(Obstacle::Failed(status));
        }
        let local = if work.fetches() { access::IBV_ACCESS_LOCAL_WRITE } else { access(0) };
        check(
            work.inline.is_some() || self.allows(pair, work.from, local),
            Status::LOCAL_PROTECTION,
        )?;
        let peer = self.pairs.get(&pair.path.dest_qp_num);
        let peer = peer.ok_or(Obstacle::Failed(Status::RETRIES_EXCEEDED))?;
        if peer.state < IBV_QPS_RTR {
            return Err(Obstacle::Early);
        }
        let connected = peer.state != IBV_QPS_ERR
            && (peer.path.dest_qp_num, peer.path.rq_psn) == (number, pair.path.sq_psn)
            && self.reaches(pair, peer)
            && self.reaches(peer, pair);
        check(connected, Status::RETRIES_EXCEEDED)?;
        let max =
            |end: &Pair| self.port(end.device, end.path.port_num).map(|p| p.max_message_bytes);
        check(Some(len) <= max(pair), Status::LOCAL_LENGTH)?;
        let agreed = Some(len) <= max(peer)
            && pair.path.mtu_bytes == peer.path.mtu_bytes
            && pair.path.max_rd_atomic <= peer.path.max_dest_rd_atomic;
        check(agreed, Status::REMOTE_INVALID_REQUEST)?;

        if work.uses_a_receive() {
            check(!peer.receives.is_empty(), Status::RECEIVER_NOT_READY)?;
        }
        if work.opcode == IBV_WR_SEND {
            let into = peer.receives[0].1;
            check(len <= into.length, Status::REMOTE_INVALID_REQUEST)?;
            let writable = self.allows(peer, into, access::IBV_ACCESS_LOCAL_WRITE);
            check(writable, Status::REMOTE_OPERATION)?;
            return Ok(into.addr);
        }
        let to = sys::ibv_sge { addr: work.remote_addr, length: len, lkey: work.rkey ^ 1 };
        let right = match work.opcode {
            IBV_WR_RDMA_READ => access::IBV_ACCESS_REMOTE_READ,
            _ if work.is_atomic() => access::IBV_ACCESS_REMOTE_ATOMIC,
            _ => access::IBV_ACCESS_REMOTE_WRITE,
        };
        check(peer.access & right.0 != 0 && self.allows(peer, to, right), Status::REMOTE_ACCESS)?;
        Ok(to.addr)
    }

    fn allows(&self, pair: &Pair, range: sys::ibv_sge, needed: access) -> bool {
        range.length == 0
            || self.regions.get(&range.lkey).is_some_and(|region| {
                region.domain == pair.domain
                    && region.access & needed.0 == needed.0
                    && range.addr >= region.addr
                    && range.addr.saturating_add(range.length.into()) <= region.addr + region.len
            })
    }

    /// Whether packets on the path of `from` arrive at the port of `to`.
    fn reaches(&self, from: &Pair, to: &Pair) -> bool {
        let port = |end: &Pair| {
            self.port(end.device, end.path.port_num).filter(|p| p.state == PortState::Active)
        };
        let (Some(here), Some(there)) = (port(from), port(to)) else {
            return false;
        };
        let path = &from.path;
        let by_lid = here.link_layer == LinkLayer::Ethernet || path.dlid == there.lid;
        let by_gid = match (path.dgid, here.gids.iter().find(|e| e.index == path.sgid_index)) {
            (_, None) => false,
            (Some(gid), Some(source)) => {
                to.path.dgid == Some(source.gid)
                    && there.gids.iter().any(|e| (e.gid, e.kind) == (gid, source.kind))
            }
            (None, Some(source)) => {
                !there.grh_required
                    && there.gids.iter().any(|e| e.gid.subnet() == source.gid.subnet())
            }
        };
        here.link_layer == there.link_layer && by_lid && by_gid
    }

    fn land(&mut self, number: u32, index: usize, remote: u64) {
        let start = self.random_below(u16::BITS as usize) as u32;
        let work = &mut self.pair(number).sends[index];
        let fragment = (start + work.fragments.rotate_right(start).trailing_zeros()) % u16::BITS;
        work.fragments &= !(1 << fragment);
        let size = if work.is_atomic() { 8 } else { fragment_bytes(work.from.length) };
        let offset = (fragment * size) as usize;
        let len = (size as usize).min(work.from.length as usize - offset);
        let local = work.inline.as_mut().map_or(work.from.addr as *mut u8, |it| it.as_mut_ptr());
        let remote = remote as *mut u8;
        let (from, to) = if work.fetches() { (remote, local) } else { (local, remote) };
        // SAFETY: both ranges were just found to be registered or inline, and stay so under the
        // lock. Whoever posted or granted them has left them to the device.
        unsafe {
            std::ptr::copy(from.add(offset), to.add(offset), len);
            let (word, [compare_add, swap]) = (remote.cast::<u64>(), work.operands);
            match work.opcode {
                IBV_WR_ATOMIC_FETCH_AND_ADD => *word = (*word).wrapping_add(compare_add),
                IBV_WR_ATOMIC_CMP_AND_SWP if *word == compare_add => *word = swap,
                _ => {}
            }
        }
        self.counters.bytes += len as u64;
    }

    fn succeed(&mut self, number: u32) {
        let pair = self.pair(number);
        let (peer, work) = (pair.path.dest_qp_num, pair.sends.pop_front().expect("one is first"));
        pair.unreported += 1;
        if work.uses_a_receive() {
            let (wr_id, _) = self.pair(peer).receives.pop_front().expect("one was found");
            let (opcode, wc_flags) = match work.opcode {
                IBV_WR_SEND => (IBV_WC_RECV, 0),
                _ => (IBV_WC_RECV_RDMA_WITH_IMM, sys::ibv_wc_flags::IBV_WC_WITH_IMM.0),
            };
            let (byte_len, imm_data) = (work.from.length, work.imm_data);
            let completion = WorkCompletion {
                wr_id,
                opcode,
                wc_flags,
                byte_len,
                imm_data,
                ..Default::default()
            };
            self.report(peer, completion, 0);
        }
        if work.signalled {
            let opcode = match work.opcode {
                IBV_WR_SEND => IBV_WC_SEND,
                IBV_WR_RDMA_READ => IBV_WC_RDMA_READ,
                IBV_WR_ATOMIC_FETCH_AND_ADD => IBV_WC_FETCH_ADD,
                IBV_WR_ATOMIC_CMP_AND_SWP => IBV_WC_COMP_SWAP,
                _ => IBV_WC_RDMA_WRITE,
            };
            let slots = std::mem::take(&mut self.pair(number).unreported);
            self.report(
                number,
                WorkCompletion { wr_id: work.id, opcode, ..Default::default() },
                slots,
            );
        }
    }

    /// Fails the first request, and the peer too if it is the peer that objects.
    fn fail(&mut self, number: u32, status: Status) {
        let pair = self.pair(number);
        let (peer, opcode) = (pair.path.dest_qp_num, pair.sends[0].opcode);
        let injected = pair.doomed.is_some();
        self.fail_first_send(number, status);
        self.stop(number);
        let (event, receive_status) = match status {
            _ if injected => return,
            Status::REMOTE_ACCESS => (sys::IBV_EVENT_QP_ACCESS_ERR, None),
            Status::REMOTE_INVALID_REQUEST => {
                (sys::IBV_EVENT_QP_REQ_ERR, Some(Status::LOCAL_LENGTH))
            }
            Status::REMOTE_OPERATION => (sys::IBV_EVENT_QP_FATAL, Some(Status::LOCAL_PROTECTION)),
            _ => return,
        };
        let &mut Pair { context, address, .. } = self.pair(peer);
        match receive_status.filter(|_| opcode == IBV_WR_SEND) {
            Some(status) if self.fail_first_receive(peer, status) => {}
            _ => self.context(context).raise(event, address),
        }
        self.stop(peer);
    }

    /// Moves a queue pair to the error state, and flushes it.
    pub fn stop(&mut self, number: u32) {
        self.pair(number).state = IBV_QPS_ERR;
        while self.fail_first_receive(number, Status::FLUSHED) {}
        while self.fail_first_send(number, Status::FLUSHED) {}
    }

    fn fail_first_send(&mut self, number: u32, status: Status) -> bool {
        // The two queues are not ordered against each other, so flushes can precede the cause.
        if status != Status::FLUSHED {
            while self.fail_first_receive(number, Status::FLUSHED) {}
        }
        let pair = self.pair(number);
        let Some(work) = pair.sends.pop_front() else {
            return false;
        };
        let slots = std::mem::take(&mut pair.unreported) + 1;
        self.report(number, failed(work.id, status), slots);
        true
    }

    fn fail_first_receive(&mut self, number: u32, status: Status) -> bool {
        let receive = self.pair(number).receives.pop_front();
        receive.map(|(id, _)| self.report(number, failed(id, status), 0)).is_some()
    }

    fn report(&mut self, qp_num: u32, completion: WorkCompletion, slots: u32) {
        self.counters.completions += 1;
        let key = self.pair(qp_num).queue;
        let queue = self.queue(key);
        let (context, channel) = (queue.context, queue.channel);
        let wakes = std::mem::take(&mut queue.armed);
        queue.fired |= wakes;
        if queue.entries.len() < queue.capacity {
            queue.entries.push_back((WorkCompletion { qp_num, ..completion }, slots));
        } else if !std::mem::replace(&mut queue.ruined, true) {
            self.violations.push("a completion queue overran".into());
            self.context(context).raise(sys::IBV_EVENT_CQ_ERR, key);
        }
        if wakes {
            self.channel(channel).events.push(key);
        }
    }
}

fn failed(wr_id: u64, status: Status) -> WorkCompletion {
    WorkCompletion {
        wr_id,
        status: status.0,
        opcode: RUBBISH,
        byte_len: RUBBISH,
        imm_data: RUBBISH,
        wc_flags: RUBBISH,
        ..Default::default()
    }
}
