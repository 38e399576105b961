//! The writing end of a ring.

use std::mem;
use std::ops::Range;
use std::slice;

use super::{
    BATCH_CAPACITY, Epoch, HEAD_BYTES, LINE_BYTES, POLLED_BYTES, Ring, SHORT_BYTES, Slot,
    TRAILER_BYTES, footprint,
};
use crate::memory::{Caches, Source};

/// Enough for the grants and messages that begin a transfer.
const BATCH_BYTES: usize = 400;

/// Packs records into the open slot, and seals it with its epoch word.
pub(crate) struct Writer {
    pub(crate) ring: Ring,
    open: Slot,
    used: usize,
    /// How many of the used bytes hold no record.
    skipped: usize,
    /// The bytes of the open slot that are likely to be used.
    expected: Range<usize>,
    /// How much of the open slot a batch may use: none until the reader has given its last lap back.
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
            expected: 0..0,
            capacity: BATCH_CAPACITY,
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
        self.capacity = if fits(self.credit) { BATCH_CAPACITY } else { 0 };
    }

    /// Keeps a batch of records out of the line that a reader in place polls. That would take the
    /// line back after each of them, and the writer's next atomic would wait for it.
    #[inline]
    pub(crate) fn start_batch(&mut self) {
        if self.used == 0 && self.capacity != 0 {
            (self.used, self.skipped) = (POLLED_BYTES, POLLED_BYTES);
        }
    }

    /// Places a long record of `len` bytes, which is pushed next, if it is its slot's first. It
    /// ends with a whole line, and from lap to lap it moves, until all take up to `lap_bytes`.
    pub(crate) fn start_long(&mut self, len: usize, lap_bytes: usize) {
        if self.used == 0 && self.capacity != 0 {
            let (stride, slots) = (len.next_multiple_of(LINE_BYTES), self.ring.slots);
            let room = (self.ring.capacity() - POLLED_BYTES).min(lap_bytes / slots as usize);
            let place = (self.open.epoch.0 / slots) as usize % (room / stride).max(1);
            self.skipped = POLLED_BYTES - HEAD_BYTES + place * stride;
            (self.used, self.capacity) = (self.skipped, self.skipped + footprint(len));
        }
    }

    /// Appends a record for the caller to fill, after [`make_room`](Self::make_room) said yes.
    #[inline(always)]
    pub(crate) fn push(&mut self, kind: u8, len: usize) -> &mut [u8] {
        let before = self.used;
        let end = before + footprint(len);
        assert!(len < 1 << 16 && self.capacity != 0 && end <= self.ring.capacity());
        self.used = end;
        // SAFETY: head and record lie within the open slot, whose last lap the reader has given
        // back, and which it does not look into before `seal`. Offsets are multiples of 4.
        unsafe {
            let head = (len as u32) << 8 | u32::from(kind);
            self.open.trailer.sub(before + HEAD_BYTES).cast::<u32>().write(head);
            slice::from_raw_parts_mut(self.open.trailer.sub(end), len)
        }
    }

    /// Whether the open slot has records.
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.used != 0
    }

    /// Ends the open slot, if it has records, with its epoch word.
    #[inline(always)]
    pub(crate) fn seal(&mut self) {
        if self.is_open() {
            let (used, skipped) = (self.used, mem::take(&mut self.skipped));
            // SAFETY: the counts lie within the open slot, and are aligned.
            unsafe { self.open.trailer.cast::<u32>().write((skipped << 16 | used) as u32) };
            self.expected = match skipped {
                // As in the last arm, but without asking about the caches.
                0 if used <= SHORT_BYTES => 0..used,
                // So many lines would be gone from the nearest cache before they are needed.
                _ if used - skipped > BATCH_CAPACITY => 0..0,
                _ if Caches::overwrites(used - skipped) => 0..0,
                POLLED_BYTES => 0..used.max(BATCH_BYTES),
                _ => skipped..used,
            };
            self.open.epoch.publish(self.open.word());
            (self.open, self.used) = (self.ring.slot(self.open.epoch.next()), 0);
            self.check_credit();
        }
    }

    /// Seals a slot whose like needs no lines [claimed](Self::claim_ahead).
    #[inline]
    pub(crate) fn seal_streamed(&mut self) {
        self.seal();
        self.expected = 0..0;
    }

    /// Counts all sealed slots as shipped, as they are when the ring is the reader's own.
    /// Returns whether there were any.
    #[inline]
    pub(crate) fn ship_in_place(&mut self) -> bool {
        let sealed = self.open.previous();
        mem::replace(&mut self.shipped, sealed) != sealed
    }

    /// Claims the lines that a message like the last will take from the reader's cache, where the
    /// previous lap left them, so that the message need not wait for that. Short messages can
    /// follow each other faster than a line comes, so for those it also claims a later slot.
    #[inline]
    pub(crate) fn claim_ahead(&self) {
        let claim = |epoch: Epoch| {
            if epoch.fits(self.credit, self.ring.slots) {
                let slot = self.ring.slot(epoch);
                Caches::prefetch(slot.trailer, true);
                slot.prefetch(self.expected.clone(), true);
            }
        };
        claim(self.open.epoch);
        if self.expected.end <= SHORT_BYTES {
            claim(self.open.epoch.next().next());
        }
    }

    /// The next sealed slot to copy to the reader: its epoch, and its used end, word included.
    /// The bytes stay as they are until the credit word reaches that epoch.
    pub(crate) fn ship(&mut self) -> Option<(Epoch, Source<'_>)> {
        if self.shipped == self.open.previous() {
            return None;
        }
        self.shipped = self.shipped.next();
        // SAFETY: a mirror is this process's own memory, where `seal` wrote the counts; the view is
        // only read.
        let slot = unsafe {
            let used = self.ring.slot(self.shipped).trailer.cast::<u32>().read() as u16;
            self.ring.slot_tail(self.shipped, used as usize + TRAILER_BYTES)?
        };
        Some((self.shipped, slot.source()))
    }
}
