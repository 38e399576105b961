//! The reading end of a ring.

use std::ops::Range;
use std::slice;

use super::{Epoch, HEAD_BYTES, LINE_BYTES, Ring, SHORT_BYTES, Slot, footprint};
use crate::{Caches, Error};

/// How much of a slot is asked for at once. The processor finds the rest by itself.
const AHEAD_BYTES: usize = 9 * LINE_BYTES;

/// Walks the records of each slot whose epoch word has arrived.
pub(crate) struct Reader {
    pub(crate) ring: Ring,
    /// The first slot that has not been read to its end.
    slot: Slot,
    /// The last slot that the wire vouches for. Bytes of one write land in any order, so on a
    /// wire that copies, a word that is merely there proves nothing.
    trusted: Epoch,
    /// The bytes in use in `slot`, or 0 before it has been looked into.
    used: usize,
    /// How many of them have been consumed.
    read: usize,
    /// How many once the record last peeked at has been, and that record's length.
    peeked: (usize, usize),
    /// The last epoch stored in the credit word, until the wire takes it.
    credit_due: Option<Epoch>,
    /// Whether this end reads in place, and has sent nothing since the last slot came.
    only_listens: bool,
}

/// What is next in the ring.
#[derive(Clone, Copy)]
pub(crate) enum Next {
    Nothing,
    /// A record of this kind.
    Record(u8),
    Malformed,
}

impl Reader {
    /// A reader that believes only the slots passed to [`trust`](Self::trust).
    pub(crate) fn new(ring: Ring) -> Self {
        let (slot, trusted) = (ring.slot(Epoch::ORIGIN.next()), Epoch::ORIGIN);
        Self {
            ring,
            slot,
            trusted,
            used: 0,
            read: 0,
            peeked: (0, 0),
            credit_due: None,
            only_listens: false,
        }
    }

    /// A reader whose writer stores each epoch word itself, with release ordering.
    pub(crate) fn in_place(ring: Ring) -> Self {
        Self { trusted: Epoch(u64::MAX), ..Self::new(ring) }
    }

    /// The slot that the wire is to fill next, if the ring has room for it.
    pub(crate) fn awaited(&self) -> Option<Epoch> {
        Some(self.trusted.next()).filter(|epoch| epoch.fits(self.slot.previous(), self.ring.slots))
    }

    /// Vouches that all of the slot of `epoch`, and all that was written before it, has landed.
    pub(crate) fn trust(&mut self, epoch: Epoch) -> Result<(), Error> {
        if self.awaited() != Some(epoch) || !self.ring.slot(epoch).has_arrived() {
            return Err(Error::Protocol("a slot has the wrong epoch"));
        }
        self.trusted = epoch;
        Ok(())
    }

    /// How many slots have been read.
    pub(crate) fn slots_read(&self) -> u64 {
        self.slot.previous().0 - Epoch::ORIGIN.0
    }

    /// Whether a record waits.
    #[inline]
    pub(crate) fn has_record(&self) -> bool {
        self.slot.epoch <= self.trusted && self.slot.has_arrived()
    }

    /// Looks at the next record, without moving past it.
    #[inline(always)]
    pub(crate) fn peek(&mut self) -> Next {
        if self.used == 0 {
            if !self.has_record() {
                return Next::Nothing;
            }
            // SAFETY: the counts are aligned and within a sealed slot. They are read once, then checked.
            let count = unsafe { self.slot.trailer.cast::<u32>().read_volatile() };
            let (used, skipped) = (count as u16 as usize, count as usize >> 16);
            if used <= skipped || used > self.ring.capacity() || !(used | skipped).is_multiple_of(4)
            {
                return Next::Malformed;
            }
            match skipped {
                // With a constant start, the processor can ask before it has the counts.
                0 => self.slot.prefetch(0..used.min(AHEAD_BYTES), false),
                _ => self.prefetch_ends(skipped..used),
            }
            if std::mem::replace(&mut self.only_listens, self.trusted.0 == u64::MAX) {
                let next = self.ring.slot(self.slot.epoch.next());
                Caches::prefetch(next.trailer, false);
                next.prefetch(0..if used <= SHORT_BYTES { used } else { 0 }, false);
            }
            (self.used, self.read) = (used, skipped);
        }
        // SAFETY: `read` is less than `used` and both are multiples of 4, so a head fits.
        let head =
            unsafe { self.slot.trailer.sub(self.read + HEAD_BYTES).cast::<u32>().read_volatile() };
        let len = head as usize >> 8;
        if self.read + footprint(len) > self.used {
            return Next::Malformed;
        }
        self.peeked = (self.read + footprint(len), len);
        Next::Record(head as u8)
    }

    /// The first head lies at one end of these `bytes`, and a long record is read from the other.
    #[inline(never)]
    fn prefetch_ends(&self, Range { start, end }: Range<usize>) {
        let near = end.min(start + AHEAD_BYTES);
        self.slot.prefetch(start..near, false);
        self.slot.prefetch(near.max(end.saturating_sub(AHEAD_BYTES))..end, false);
    }

    /// This end has sent something. If the next slot is the answer, asking for it early would only
    /// take its lines from the writer.
    #[inline]
    pub(crate) fn expect_answer(&mut self) {
        self.only_listens = false;
    }

    /// The bytes of the record that [`peek`](Self::peek) found, or none once it is consumed.
    #[inline(always)]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: `peek` checked that the record lies within a sealed slot, which the writer leaves
        // alone until `consume`, needing `&mut self`, has given it back.
        unsafe { slice::from_raw_parts(self.slot.trailer.sub(self.peeked.0), self.peeked.1) }
    }

    /// Moves past the record that [`peek`](Self::peek) found, if there is one.
    #[inline(always)]
    pub(crate) fn consume(&mut self) {
        (self.read, self.peeked.1) = (self.peeked.0, 0);
        if self.read == self.used && self.used != 0 {
            let finished = self.slot.epoch;
            (self.slot, self.used, self.read, self.peeked.0) =
                (self.ring.slot(finished.next()), 0, 0, 0);
            if finished.returns_credit(self.ring.slots) {
                finished.publish(self.ring.credit());
                self.credit_due = Some(finished);
            }
        }
    }

    #[inline]
    pub(crate) fn owes_credit(&self) -> bool {
        self.credit_due.is_some()
    }

    /// Credit that the writer has yet to be told of.
    #[inline]
    pub(crate) fn take_credit(&mut self) -> Option<Epoch> {
        self.credit_due.take()
    }
}
