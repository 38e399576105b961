//! The fake's data path: posting, polling and arming.

use std::ffi::c_int;

use rustix::io::Errno;

use super::devices::{code, with};
use super::state::{State, Work};
use super::wire::all_fragments;
use crate::sys::{self, WorkCompletion, ibv_qp_state::*, ibv_send_flags as flags};

pub(super) unsafe extern "C" fn post_send(
    qp: *mut sys::ibv_qp,
    mut next: *mut sys::ibv_send_wr,
    refused: *mut *mut sys::ibv_send_wr,
) -> c_int {
    // SAFETY: the queue pair is live, the chain is valid, and `refused` may be written.
    code(unsafe {
        with((*qp).context, |state| {
            state.counters.doorbells += 1;
            let mut result = Ok(());
            while let (Some(wr), Ok(())) = (next.as_ref(), result) {
                result = state.take_send((*qp).qp_num, wr).inspect_err(|_| *refused = next);
                next = wr.next;
            }
            state.after_post((*qp).qp_num);
            result
        })
    })
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut sys::ibv_qp,
    mut next: *mut sys::ibv_recv_wr,
    refused: *mut *mut sys::ibv_recv_wr,
) -> c_int {
    // SAFETY: the queue pair is live, the chain is valid, and `refused` may be written.
    code(unsafe {
        with((*qp).context, |state| {
            state.counters.receive_doorbells += 1;
            let mut result = Ok(());
            while let (Some(wr), Ok(())) = (next.as_ref(), result) {
                result = state.take_receive((*qp).qp_num, wr).inspect_err(|_| *refused = next);
                next = wr.next;
            }
            state.after_post((*qp).qp_num);
            result
        })
    })
}

pub(super) unsafe extern "C" fn poll_cq(
    cq: *mut sys::ibv_cq,
    room: c_int,
    completions: *mut sys::ibv_wc,
) -> c_int {
    let poll = |state: &mut State| {
        state.run();
        if state.queue(cq as usize).ruined {
            return -1;
        }
        for count in 0..room {
            let Some((completion, slots)) = state.queue(cq as usize).entries.pop_front() else {
                return count;
            };
            if let Some(pair) = state.pairs.get_mut(&completion.qp_num) {
                pair.used_send_slots -= slots;
            }
            // SAFETY: there is room for this many, and the layouts are the same.
            unsafe { completions.cast::<WorkCompletion>().add(count as usize).write(completion) };
        }
        room
    };
    // SAFETY: the queue is live.
    unsafe { with((*cq).context, poll) }
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut sys::ibv_cq, _solicited: c_int) -> c_int {
    let arm = |state: &mut State| {
        // Whatever is under way completes just too early to wake anybody.
        state.run();
        let queue = state.queue(cq as usize);
        queue.armed = !queue.fired;
        0
    };
    // SAFETY: the queue is live.
    unsafe { with((*cq).context, arm) }
}

impl State {
    /// # Safety
    /// The request's list is valid, and so is its memory if it is inline.
    unsafe fn take_send(&mut self, number: u32, wr: &sys::ibv_send_wr) -> Result<(), Errno> {
        // SAFETY: the caller vouches for the list.
        let from = unsafe { self.admit(wr.sg_list, wr.num_sge)? };
        let pair = self.pair(number);
        let inline = wr.send_flags & flags::IBV_SEND_INLINE.0 != 0;
        let ready = matches!(pair.state, IBV_QPS_RTS | IBV_QPS_ERR);
        let has_room = pair.used_send_slots < pair.caps.max_send_wr;
        let fits = !inline || from.length <= pair.caps.max_inline_data;
        self.require(ready, "a request was posted before its queue pair was connected")?;
        self.require(has_room, "a send queue overflowed")?;
        self.require(fits, "a request was too long to be inline")?;
        // SAFETY: the caller vouches for inline memory, and the unions hold plain numbers.
        let mut work = unsafe {
            let copy = || {
                let (mut copy, len) = ([0; _], from.length as usize);
                copy[..len]
                    .copy_from_slice(std::slice::from_raw_parts(from.addr as *const u8, len));
                copy
            };
            Work {
                id: wr.wr_id,
                opcode: wr.opcode,
                signalled: wr.send_flags & flags::IBV_SEND_SIGNALED.0 != 0,
                from,
                fenced: wr.send_flags & flags::IBV_SEND_FENCE.0 != 0,
                inline: (inline && from.length > 0).then(copy),
                operands: [wr.wr.atomic.compare_add, wr.wr.atomic.swap],
                remote_addr: wr.wr.rdma.remote_addr,
                rkey: wr.wr.rdma.rkey,
                imm_data: wr.__bindgen_anon_1.imm_data,
                fragments: all_fragments(from.length),
            }
        };
        if work.fetches() {
            let allowed = self.pair(number).path.max_rd_atomic > 0;
            self.require(
                allowed,
                "a read or atomic would wait for ever, as none may be in flight",
            )?;
            self.require(!inline, "a read or atomic was inline")?;
        }
        if work.is_atomic() {
            let device = self.pair(number).device;
            self.require(self.config.devices[device].atomics, "the device has no atomics")?;
            let is_word = from.length == 8 && work.remote_addr.is_multiple_of(8);
            self.require(is_word, "an atomic was not on an aligned word")?;
            // SAFETY: the union holds plain numbers.
            (work.rkey, work.fragments) = (unsafe { wr.wr.atomic.rkey }, 1);
        }
        self.counters.work_requests += 1;
        self.counters.inline_requests += u64::from(inline);
        let pair = self.pair(number);
        pair.used_send_slots += 1;
        pair.sends.push_back(work);
        Ok(())
    }

    /// # Safety
    /// The request's list is valid.
    unsafe fn take_receive(&mut self, number: u32, wr: &sys::ibv_recv_wr) -> Result<(), Errno> {
        // SAFETY: the caller vouches for the list.
        let into = unsafe { self.admit(wr.sg_list, wr.num_sge)? };
        let pair = self.pair(number);
        let ready = pair.state != IBV_QPS_RESET;
        let has_room = pair.receives.len() < pair.caps.max_recv_wr as usize;
        self.require(ready, "a receive was posted in the reset state")?;
        self.require(has_room, "a receive queue overflowed")?;
        self.pair(number).receives.push_back((wr.wr_id, into));
        self.counters.receives += 1;
        Ok(())
    }

    /// The memory of a request, unless this is the request to refuse.
    ///
    /// # Safety
    /// The list has `count` entries.
    unsafe fn admit(
        &mut self,
        list: *mut sys::ibv_sge,
        count: c_int,
    ) -> Result<sys::ibv_sge, Errno> {
        if let Some(left) = self.reject_after {
            self.reject_after = left.checked_sub(1);
            self.reject_after.ok_or(Errno::NOMEM)?;
        }
        if count == 0 {
            return Ok(sys::ibv_sge::default());
        }
        // SAFETY: the caller vouches for the list.
        let entry = unsafe { *list };
        self.require(count == 1, "a request has more entries than its queue pair allows")?;
        self.require(entry.length > 0, "an entry has length 0, which may mean 2 GiB")?;
        Ok(entry)
    }

    fn after_post(&mut self, number: u32) {
        if self.pair(number).state == IBV_QPS_ERR {
            self.stop(number);
        }
        self.run_for_sleepers();
    }
}
