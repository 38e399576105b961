//! Rings of slots, which carry a link's small messages.
//!
//! A slot holds a batch of records, packed from its end towards its start:
//!
//! ```text
//! | unused | record 2 | head 2 | record 1 | head 1 | skipped | counts: u32 | epoch word: u64 |
//! ```
//!
//! So the epoch word has a fixed place that never holds payload, a short message shares a cache
//! line with it, and what is used of a slot is one contiguous write. The low half of
//! `counts` has the bytes in use, and the high half how many of those are skipped. Only a writer
//! that stores in place skips any, to choose the cache lines that its records take.

#[cfg(test)]
mod model;
mod protocol;
mod reader;
mod writer;

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub(crate) use protocol::{Epoch, Want, announce_sleep, must_wake};
pub(crate) use reader::{Next, Reader};
pub(crate) use writer::Writer;

use crate::Error;
use crate::memory::{Caches, Mapping, Sink, memfd};

/// The longest small message: 8 KiB, and room for headers.
pub const MAX_MESSAGE: usize = 8192 + 512;
/// The same on a link that [maps](crate::Link::maps), where a slot costs only what is used of it.
pub const MAX_MAPPED_MESSAGE: usize = 32_768 + 512;

const LINE_BYTES: usize = 64;
const TRAILER_BYTES: usize = 12;
const HEAD_BYTES: usize = 4;
/// The room for a batch of records. Only a record that is alone in its slot may be longer.
const BATCH_CAPACITY: usize = slot_bytes(MAX_MESSAGE) - TRAILER_BYTES;
/// The room for records in the line that a waiting reader polls.
const POLLED_BYTES: usize = LINE_BYTES - TRAILER_BYTES;
/// A slot with no more than this is quick to fetch on a guess.
const SHORT_BYTES: usize = POLLED_BYTES + 2 * LINE_BYTES;
const _: () = assert!(footprint(MAX_MAPPED_MESSAGE) + POLLED_BYTES <= u16::MAX as usize);

/// Before the slots: the credit word and the sleeping word, each on its own pair of cache lines.
const CREDIT_OFFSET: usize = 0;
const SLEEPING_OFFSET: usize = 128;
const SLOTS_OFFSET: usize = 256;

/// The memory of one direction of a link: the reader's ring, or the writer's mirror of it.
#[derive(Clone)]
pub(crate) struct Ring {
    mapping: Arc<Mapping>,
    start: *mut u8,
    /// Kept, so that finding a slot takes one multiplication and one addition.
    first_trailer: *mut u8,
    slots: u64,
    /// An odd number of cache lines, so that the slots' ends spread over all cache sets.
    slot_bytes: usize,
}

// SAFETY: the pointers point into `mapping`, which any thread may use.
unsafe impl Send for Ring {}

impl Ring {
    /// Makes a ring, and returns its file too, for a peer to map. `slots` is a power of two,
    /// and each holds a record of the `longest` length.
    pub(crate) fn create(slots: u64, longest: usize) -> Result<(Self, OwnedFd), Error> {
        let file = memfd("verbcast-ring", Self::bytes(slots, longest) as u64)
            .map_err(Error::during("create a ring"))?;
        let ring = Self::open(&file, slots, longest)?;
        Epoch::ORIGIN.publish(ring.credit());
        Ok((ring, file))
    }

    pub(crate) fn open(file: impl AsFd, slots: u64, longest: usize) -> Result<Self, Error> {
        assert!(slots.is_power_of_two() && longest >= MAX_MESSAGE);
        let slot_bytes = slot_bytes(longest);
        assert!(slot_bytes % (2 * LINE_BYTES) == LINE_BYTES);
        let mapping = Mapping::new(file, 0, Self::bytes(slots, longest), false)
            .map_err(Error::during("map a ring"))?;
        let start = mapping.start().as_ptr();
        let first_trailer = start.wrapping_add(SLOTS_OFFSET + slot_bytes - TRAILER_BYTES);
        Ok(Self { start, first_trailer, mapping: Arc::new(mapping), slots, slot_bytes })
    }

    /// If this ring has that many slots and no clone, starts it afresh and returns a clone.
    pub(crate) fn renew(&mut self, slots: u64) -> Option<Self> {
        Arc::get_mut(&mut self.mapping).filter(|_| self.slots == slots)?;
        (0..slots).for_each(|index| Epoch(0).publish(self.slot(Epoch(index)).word()));
        Epoch::ORIGIN.publish(self.credit());
        Some(self.clone())
    }

    fn bytes(slots: u64, longest: usize) -> usize {
        SLOTS_OFFSET + slots as usize * slot_bytes(longest)
    }

    /// The room for records in a slot.
    #[inline]
    fn capacity(&self) -> usize {
        self.slot_bytes - TRAILER_BYTES
    }

    #[cfg_attr(not(feature = "verbs"), expect(dead_code))]
    pub(crate) fn mapping(&self) -> &Arc<Mapping> {
        &self.mapping
    }

    /// The last epoch that the reader has reported finished.
    #[inline]
    pub(crate) fn credit(&self) -> &AtomicU64 {
        self.word(CREDIT_OFFSET)
    }

    /// Whether the reader's node sleeps, and what it wants.
    #[inline]
    pub(crate) fn sleeping(&self) -> &AtomicU64 {
        self.word(SLEEPING_OFFSET)
    }

    /// The last `len` bytes of the slot of `epoch`, if a slot can have that length.
    ///
    /// # Safety
    /// The view is written only while the reader neither has, nor can get, a record of that slot.
    pub(crate) unsafe fn slot_tail(&self, epoch: Epoch, len: usize) -> Option<Sink<'_>> {
        (TRAILER_BYTES..=self.slot_bytes).contains(&len).then(|| {
            // SAFETY: the range lies within one slot; the caller rules out references to it.
            unsafe { Sink::from_raw(self.slot(epoch).trailer.add(TRAILER_BYTES).sub(len), len) }
        })
    }

    /// The slot of `epoch`. Its holder keeps the ring, too.
    #[inline]
    fn slot(&self, epoch: Epoch) -> Slot {
        let index = (epoch.0 & (self.slots - 1)) as usize;
        Slot { epoch, trailer: self.first_trailer.wrapping_add(index * self.slot_bytes) }
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: every caller passes an aligned offset within the mapping, which `self` keeps.
        unsafe { AtomicU64::from_ptr(self.start.add(offset).cast()) }
    }
}

/// One lap of one slot of a ring.
#[derive(Clone, Copy)]
struct Slot {
    epoch: Epoch,
    /// Where the records end, and the counts start. Aligned to 4.
    trailer: *mut u8,
}

// SAFETY: it points into a ring, which any thread may use.
unsafe impl Send for Slot {}

impl Slot {
    #[inline]
    fn word(&self) -> &AtomicU64 {
        // SAFETY: the word follows the counts, aligned, in a ring that the slot's holder keeps.
        unsafe { AtomicU64::from_ptr(self.trailer.add(TRAILER_BYTES - 8).cast()) }
    }

    #[inline]
    fn has_arrived(&self) -> bool {
        Epoch::observe(self.word()) == self.epoch
    }

    #[inline]
    fn previous(&self) -> Epoch {
        Epoch(self.epoch.0 - 1)
    }

    /// Starts to fetch the lines that these `bytes` of the records take, but for the polled one.
    #[inline(always)]
    fn prefetch(self, bytes: Range<usize>, to_write: bool) {
        // The shortest messages have no other line, and no time for the rounding below.
        if bytes.end <= POLLED_BYTES {
            return;
        }
        // Each line is named by its last byte's distance from the records' end.
        let mut at = (bytes.start.max(POLLED_BYTES) + TRAILER_BYTES) / LINE_BYTES * LINE_BYTES
            - TRAILER_BYTES;
        while at < bytes.end {
            Caches::prefetch(self.trailer.wrapping_sub(at + 1), to_write);
            at += LINE_BYTES;
        }
    }
}

/// How much of a slot a record of `len` bytes takes.
#[inline]
const fn footprint(len: usize) -> usize {
    HEAD_BYTES + ((len + 3) & !3)
}

const fn slot_bytes(longest: usize) -> usize {
    longest + LINE_BYTES
}
