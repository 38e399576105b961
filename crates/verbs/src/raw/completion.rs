//! Completions, and the work request IDs that route them.

use crate::sys::WorkCompletion;
use crate::{Failure, Status};

/// A work completion as polled, for [`QueuePair::complete`](super::QueuePair::complete).
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Completion(pub(super) WorkCompletion);

impl Completion {
    /// The tag of the queue pair that it belongs to, which may have been dropped since.
    #[inline]
    pub fn tag(&self) -> u32 {
        (self.0.wr_id >> 32) as u32
    }

    #[inline]
    pub(super) fn failure(&self) -> Option<Failure> {
        let WorkCompletion { status, vendor_err, .. } = self.0;
        (status != 0).then_some(Failure { status: Status(status), vendor_error: vendor_err })
    }
}

/// One of a queue pair's two queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// That of all requests but receives.
    Send,
    /// That of receives.
    Receive,
}

/// What a completion means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A signalled request, and every request before it, is done: what it carried has reached the
    /// peer, and what it fetched is in its memory.
    Sent {
        /// The request's ID.
        id: u64,
    },
    /// A message is in the memory of a receive.
    Received {
        /// The receive's ID.
        id: u64,
        /// The message's length.
        len: u32,
        /// The immediate, if the sender gave one.
        immediate: Option<u32>,
    },
    /// A write with an immediate has landed, and so has every write before it.
    Written {
        /// The ID of the receive that it used up, whose memory is untouched.
        id: u64,
        /// The write's length, or that of its last piece if it was split.
        len: u32,
        /// The immediate.
        immediate: u32,
    },
    /// A request failed, and the queue pair with it. One that was split may fail once for each
    /// piece, so take its memory back when the queue pair is drained.
    Failed {
        /// The request's ID.
        id: u64,
        /// The queue that it was in.
        queue: Queue,
        /// The queue pair's [`failure`](super::QueuePair::failure) so far.
        failure: Failure,
    },
}

/// Numbers the work requests of one queue.
///
/// A failed completion has no opcode, so its ID must say everything. From the top, it holds the
/// tag (32 bits), the queue pair's serial (13), the queue (1) and the request's position (18).
#[derive(Clone, Copy)]
pub(super) struct WorkIds(u64);

impl WorkIds {
    const POSITION_BITS: u32 = 18;
    const POSITION_MASK: u64 = (1 << Self::POSITION_BITS) - 1;
    /// The deepest queue in which an old position cannot be taken for an outstanding one.
    pub const MAX_DEPTH: u32 = 1 << (Self::POSITION_BITS - 2);

    pub fn new(tag: u32, serial: u32, queue: Queue) -> Self {
        let low = (serial << 1 | u32::from(queue == Queue::Receive)) << Self::POSITION_BITS;
        Self(u64::from(tag) << 32 | u64::from(low))
    }

    #[inline]
    pub fn id(self, position: u64) -> u64 {
        self.0 | position & Self::POSITION_MASK
    }

    /// The position among those `outstanding` that `id` names, if it is one of this queue's.
    #[inline]
    pub fn position(self, id: u64, outstanding: std::ops::Range<u64>) -> Option<u64> {
        let position =
            outstanding.start + (id.wrapping_sub(outstanding.start) & Self::POSITION_MASK);
        (id & !Self::POSITION_MASK == self.0 && position < outstanding.end).then_some(position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_survive_the_wrap_and_strangers_are_refused() {
        let ids = WorkIds::new(u32::MAX, u32::MAX, Queue::Send);
        let wrap = 5 << WorkIds::POSITION_BITS;
        let outstanding = wrap - 2..wrap + 2;
        for position in wrap - 4..wrap + 4 {
            let expected = outstanding.contains(&position).then_some(position);
            assert_eq!(ids.position(ids.id(position), outstanding.clone()), expected);
        }
        for other in [
            WorkIds::new(0, u32::MAX, Queue::Send),
            WorkIds::new(u32::MAX, 0, Queue::Send),
            WorkIds::new(u32::MAX, u32::MAX, Queue::Receive),
        ] {
            assert_eq!(ids.position(other.id(wrap), outstanding.clone()), None);
        }
    }
}
