//! RDMA verbs: puts are plain writes, and each slot is one write-with-immediate.
//!
//! Bytes of a write land in any order, and plain writes may overtake each other. Completions do
//! not, so an epoch word is trusted only when the completion of the write that carried it has
//! been polled. The TCP connection of the handshake stays open, to tell of the peer's death.

mod alarms;
mod journal;
mod nic;
mod setup;
mod watchdog;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, mem, thread};

pub(crate) use nic::Nic;
pub(crate) use setup::link;
use socket2::Socket;
use verbcast_verbs::raw::{
    Completion, CompletionQueue, Event, Local, Operation, QueuePair, Region, Remote, Request,
};
use watchdog::Watchdog;

use super::immediate::Immediate;
use super::{Burst, InFlight, Put, Wire};
use crate::connect::{Signal, drain_socket};
use crate::link::{Ends, Location};
use crate::memory::Hold;
use crate::ring::{Epoch, Want};
use crate::{Error, Fabric, Speed};

const SLOTS: u64 = 32;
/// A relay's acknowledgements wait behind its own writes, so no more than this time's worth of
/// those is in flight, besides what covers the round trip.
const WINDOW_S: f64 = 10e-3;
const WINDOW_BYTES: [usize; 2] = [64 << 10, 1 << 20];
/// A sender that never polls takes its completions after this many slots, for the credit in them.
const UNPOLLED_SLOTS: u64 = SLOTS / 4;
/// Receives are posted again this many at a time.
const REFILL: u32 = 16;
const DRAIN_TIME: Duration = Duration::from_millis(100);

/// Fields drop in order: the queue pair before its queue, and both before any memory.
struct Verbs {
    /// `None` once fenced.
    pair: Option<QueuePair>,
    qp_number: u32,
    queue: CompletionQueue,
    notified: Signal,
    socket: Socket,
    hung_up: Signal,
    nic: Arc<Nic>,
    _ring: Region,
    mirror: Region,
    peer_ring: Remote,
    /// Requests for which the send queue has no room yet.
    waiting: VecDeque<Request>,
    in_flight: InFlight,
    speed: Speed,
    burst: Burst,
    watchdog: Watchdog,
    /// How many puts have been queued. Each request's ID has it, so that one completion accounts
    /// for all the unsignalled requests before it. A bit below says whether the request is watched.
    queued: u64,
    /// The credit that the peer has been told of.
    credited: Epoch,
    /// The slots that have been queued since completions were last taken.
    unpolled_slots: u64,
    /// Whether completions have been taken that no poll has reported.
    has_moved: bool,
    completions: [Completion; 16],
}

fn broken(reason: impl fmt::Display) -> Error {
    Error::System { action: "reach the peer over RDMA".into(), reason: reason.to_string() }
}

impl Verbs {
    fn request(&mut self, operation: Operation, from: Local) {
        let signalled = self.watchdog.watches_next();
        let id = self.queued << 1 | u64::from(signalled);
        self.waiting.push_back(Request { operation, from, id, signalled });
    }

    fn request_slots(&mut self, ends: &mut Ends) {
        while let Some((epoch, slot)) = ends.outbox.writer.ship() {
            self.credited = Epoch::observe(ends.reader.ring.credit());
            let from = Local {
                addr: slot.as_ptr().addr() as u64,
                len: slot.len(),
                lkey: self.mirror.lkey(),
            };
            let to = Remote {
                addr: self.peer_ring.addr.wrapping_add(from.addr - self.mirror.addr()),
                ..self.peer_ring
            };
            self.unpolled_slots += 1;
            let immediate = Immediate::new(Some(epoch), self.credited);
            self.request(Operation::WriteWithImmediate(to, immediate.0), from);
        }
    }

    /// Takes completions until there are none.
    fn complete(&mut self, ends: &mut Ends) -> Result<(), Error> {
        let pair = self.pair.as_mut().ok_or(Error::Closed)?;
        self.unpolled_slots = 0;
        loop {
            let batch = self.completions.len();
            let polled = self.queue.poll(&mut self.completions).map_err(broken)?;
            for completion in polled {
                match pair.complete(completion) {
                    Some(Event::Sent { id }) => {
                        let later = (self.queued - (id >> 1)) as usize;
                        (later..self.in_flight.puts.len()).for_each(|_| self.in_flight.pop());
                        if id & 1 == 1 {
                            self.watchdog = Watchdog::Resting;
                        }
                    }
                    Some(Event::Written { immediate, .. }) => Immediate(immediate).land(ends)?,
                    Some(Event::Received { .. }) => {
                        return Err(Error::Protocol("a send came, where only writes may"));
                    }
                    Some(Event::Failed { failure, .. }) => {
                        let here = self.nic.diagnose(self.qp_number).map(broken);
                        let there = || drain_socket(&self.socket).err();
                        return Err(here.or_else(there).unwrap_or(broken(failure)));
                    }
                    None => {}
                }
            }
            self.has_moved |= !polled.is_empty();
            if polled.len() < batch {
                break;
            }
        }
        if pair.free_receive_slots() >= REFILL as usize {
            // Before any credit can be given for the slots that used them up.
            pair.post_empty_receives(pair.free_receive_slots()).map_err(broken)?;
        }
        Ok(())
    }
}

impl Wire for Verbs {
    fn fabric(&self) -> Fabric {
        Fabric::Verbs
    }

    fn speed(&self) -> Speed {
        self.speed
    }

    fn tune(&mut self, speed: Speed) -> Result<(), Error> {
        self.speed = speed;
        Ok(())
    }

    fn tick(&mut self) {
        self.watchdog.tick();
    }

    fn needs_cores(&self) -> bool {
        self.nic.device.is_software()
    }

    fn locate(&mut self, hold: &Hold) -> Option<Location> {
        Some([hold.source().as_ptr().addr() as u64, self.nic.keys(hold)?.remote.into(), 0])
    }

    fn put(&mut self, ends: &mut Ends, put: Put) -> Result<(), Put> {
        let (Some(keys), Some(pair)) = (self.nic.keys(&put.from), &self.pair) else {
            return Err(put);
        };
        let (piece, len) = (pair.max_message_bytes(), put.range.len());
        self.request_slots(ends);
        let [addr, rkey, _] = put.to.location;
        for at in (0..len).step_by(piece) {
            let from = Local {
                addr: (put.source().as_ptr().addr() + at) as u64,
                len: piece.min(len - at),
                lkey: keys.local,
            };
            let to = Remote { addr: addr.wrapping_add(put.offset + at as u64), rkey: rkey as u32 };
            self.queued += u64::from(at + from.len == len);
            self.request(Operation::Write(to), from);
        }
        self.in_flight.push(put);
        Ok(())
    }

    fn in_flight(&self) -> usize {
        // Short writes fill the send queue long before the window.
        if self.waiting.len() >= SLOTS as usize { usize::MAX } else { self.in_flight.bytes }
    }

    fn window(&self) -> usize {
        self.speed.bytes_in(WINDOW_S + 4.0 * self.speed.hop_s, WINDOW_BYTES)
    }

    fn flush(&mut self, ends: &mut Ends) -> Result<(), Error> {
        if self.watchdog.is_overdue() && self.waiting.iter().all(|request| !request.signalled) {
            return Ok(());
        }
        // Whoever waits for a put must not wait for a batch as well.
        if ends.outbox.writer.is_open() && !self.burst.holds(self.in_flight.bytes == 0) {
            ends.outbox.writer.seal();
        }
        self.request_slots(ends);
        // Credit rides on slots, and takes a write of its own only when none go that way.
        if let Some(epoch) = ends.reader.take_credit()
            && epoch.0 - self.credited.0 >= SLOTS / 2
        {
            self.credited = epoch;
            let credit =
                Operation::WriteWithImmediate(self.peer_ring, Immediate::new(None, epoch).0);
            self.request(credit, Local::EMPTY);
        }
        if self.waiting.is_empty() {
            return Ok(());
        }
        let pair = self.pair.as_mut().ok_or(Error::Closed)?;
        let mut has_put = false;
        while let Some(request) = self.waiting.front()
            && pair.slots_for(request.from.len) <= pair.free_send_slots()
        {
            // SAFETY: a put's memory is registered, and held in `in_flight` until its completion.
            // A slot's stays registered, and changes only once the peer has returned credit for
            // it; if the device sends it again after that, the peer discards the duplicate.
            unsafe { pair.queue(request) }.map_err(broken)?;
            has_put |= matches!(request.operation, Operation::Write(_));
            self.waiting.pop_front();
        }
        // Only a completion gives a put's memory back.
        if has_put {
            pair.signal_last();
        }
        pair.ring().map_err(broken)?;
        self.burst.on_sent();
        if self.unpolled_slots >= UNPOLLED_SLOTS { self.complete(ends) } else { Ok(()) }
    }

    fn poll(&mut self, ends: &mut Ends) -> Result<bool, Error> {
        self.burst.on_poll();
        if let Some(fault) = self.nic.alarms.check(self.qp_number) {
            // What has already arrived can still be read.
            _ = self.complete(ends);
            return Err(broken(fault));
        }
        // An event counts as movement, so that the owner arms again before it sleeps: mlx5 numbers
        // each arming by the events taken so far, and ignores a number that has already fired.
        let disarmed = self.notified.take() && self.queue.take_events().map_err(broken)? != 0;
        // The socket is read first, so that all that a closed peer wrote is taken in.
        let socket = if self.hung_up.take() { drain_socket(&self.socket) } else { Ok(false) };
        self.complete(ends)?;
        socket.map(|_| mem::take(&mut self.has_moved) || disarmed)
    }

    fn arm(&mut self, _ends: &mut Ends, _want: Want) -> Result<(), Error> {
        self.queue.arm().map_err(broken)
    }

    fn fence(&mut self, granted: Vec<Hold>) {
        let Some(mut pair) = self.pair.take() else { return };
        // Destroying the queue pair stops the device too, so the drain need not wait for ever.
        let deadline = Instant::now() + DRAIN_TIME;
        if pair.shut_down().is_ok() {
            while !pair.is_drained()
                && Instant::now() < deadline
                && let Ok(polled) = self.queue.poll(&mut self.completions)
            {
                polled.iter().for_each(|completion| _ = pair.complete(completion));
                thread::yield_now();
            }
        }
        if let Err(error) = pair.destroy() {
            self.nic
                .journal
                .warn(format!("cannot destroy a queue pair, so its memory is leaked: {error}"));
            mem::forget((granted, mem::take(&mut self.in_flight)));
        }
        self.nic.alarms.forget(self.qp_number);
    }
}
