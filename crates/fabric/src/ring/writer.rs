//! The writing end of a ring.

use std::slice;

use super::{
    CAPACITY, Epoch, HEAD_BYTES, MAX_MESSAGE, POLLED_BYTES, Ring, SKIPPED, Slot, TRAILER_BYTES,
    footprint, prefetch,
};
use crate::memory::Source;

/// Enough for the grants and messages that begin a transfer.
const BATCH_BYTES: usize = 400;

/// Packs records into the open slot, and seals it with its epoch word.
pub(crate) struct Writer {
    pub(crate) ring: Ring,
    open: Slot,
    used: usize,
    /// [`SKIPPED`] or 0.
    skipped: u32,
    /// How much of the open slot is likely to be used.
    expected: usize,
    /// How much of the open slot may be used: none until the reader has given its last lap back.
    capacity: usize,
    /// The credit word as last read: it is on the reader's cache line.
    credit: Epoch,
    /// The last slot handed to the wire.
    shipped: Epoch,
}

impl Writer {
    pub(crate) fn new(ring: Ring) -> Self {
        let (open, origin) = (ring.slot(Epoch::ORIGIN.next()), Epoch::ORIGIN);
        Self {
            ring,
            open,
            used: 0,
            skipped: 0,
            expected: 0,
            capacity: CAPACITY,
            credit: origin,
            shipped: origin,
        }
    }

    /// Makes room for a record of `len` bytes, or returns `false` if the ring is full.
    #[inline(always)]
    pub(crate) fn make_room(&mut self, len: usize) -> bool {
        self.used + footprint(len) <= self.capacity || self.open_another()
    }

    #[inline(never)]
    fn open_another(&mut self) -> bool {
        self.seal();
        self.check_credit();
        self.capacity != 0
    }

    #[inline]
    fn check_credit(&mut self) {
        let (open, slots) = (self.open.epoch, self.ring.slots);
        let fits = |credit| open.fits(credit, slots);
        if !fits(self.credit) {
            self.credit =
                self.credit.max(Epoch::observe(self.ring.credit()).min(self.open.previous()));
        }
        self.capacity = if fits(self.credit) { CAPACITY } else { 0 };
    }

    /// Keeps a batch of records out of the line that a reader in place polls. That would take the
    /// line back after each of them, and the writer's next atomic would wait for it.
    #[inline]
    pub(crate) fn start_batch(&mut self) {
        if self.used == 0 && self.capacity != 0 {
            (self.used, self.skipped) = (POLLED_BYTES, SKIPPED);
        }
    }

    /// Appends a record for the caller to fill, after [`make_room`](Self::make_room) said yes.
    #[inline(always)]
    pub(crate) fn push(&mut self, kind: u8, len: usize) -> &mut [u8] {
        let before = self.used;
        assert!(len <= MAX_MESSAGE && before + footprint(len) <= self.capacity);
        self.used += footprint(len);
        // SAFETY: head and record lie within the open slot, whose last lap the reader has given
        // back, and which it does not look into before `seal`. Offsets are multiples of 4.
        unsafe {
            let head = (len as u32) << 8 | u32::from(kind);
            self.open.trailer.sub(before + HEAD_BYTES).cast::<u32>().write(head);
            slice::from_raw_parts_mut(self.open.trailer.sub(before + footprint(len)), len)
        }
    }

    /// Whether the open slot has records.
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.used != 0
    }

    /// Ends the open slot, if it has records, with its epoch word.
    #[inline]
    pub(crate) fn seal(&mut self) {
        if self.is_open() {
            // SAFETY: the count lies within the open slot, and is aligned.
            unsafe { self.open.trailer.cast::<u32>().write(self.used as u32 | self.skipped) };
            self.expected = if self.skipped == 0 { self.used } else { self.used.max(BATCH_BYTES) };
            self.skipped = 0;
            self.open.epoch.publish(self.open.word());
            (self.open, self.used) = (self.ring.slot(self.open.epoch.next()), 0);
            self.check_credit();
        }
    }

    /// Counts all sealed slots as shipped, as they are when the ring is the reader's own.
    /// Returns whether there were any.
    #[inline]
    pub(crate) fn ship_in_place(&mut self) -> bool {
        let sealed = self.open.previous();
        std::mem::replace(&mut self.shipped, sealed) != sealed
    }

    /// Claims the lines that a message like the last will take from the reader's cache, where the
    /// previous lap left them, so that the message need not wait for that.
    #[inline]
    pub(crate) fn claim_ahead(&self) {
        if self.capacity != 0 {
            prefetch(self.open.trailer, true);
            self.open.further_lines(self.expected).for_each(|line| prefetch(line, true));
        }
    }

    /// The next sealed slot to copy to the reader: its epoch, and its used end, word included.
    /// The bytes stay as they are until the credit word reaches that epoch.
    pub(crate) fn ship(&mut self) -> Option<(Epoch, Source<'_>)> {
        if self.shipped == self.open.previous() {
            return None;
        }
        self.shipped = self.shipped.next();
        // SAFETY: a mirror is this process's own memory, where `seal` wrote the count; the view is
        // only read.
        let slot = unsafe {
            let used = self.ring.slot(self.shipped).trailer.cast::<u32>().read();
            self.ring.slot_tail(self.shipped, used as usize + TRAILER_BYTES)?
        };
        Some((self.shipped, slot.source()))
    }
}
