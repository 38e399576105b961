//! Rings of slots, which carry a link's small messages.
//!
//! A slot holds a batch of records, packed from its end towards its start:
//!
//! ```text
//! | unused | record 2 | head 2 | record 1 | head 1 | used: u32 | epoch word: u64 |
//! ```
//!
//! So the epoch word has a fixed place that never holds payload, a short message shares a cache
//! line with it, and what is used of a slot is one contiguous write. If the lowest bit of `used` is
//! set, the records start below that line.

#[cfg(test)]
mod model;
mod protocol;
mod reader;
mod writer;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub(crate) use protocol::{Epoch, Want, announce_sleep, must_wake};
pub(crate) use reader::{Next, Reader};
pub(crate) use writer::Writer;

use crate::Error;
use crate::memory::{Mapping, Sink, memfd};

/// The longest small message: 8 KiB, and room for headers.
pub const MAX_MESSAGE: usize = 8192 + 512;

/// An odd number of cache lines, so that the slots' ends spread over all cache sets.
const SLOT_BYTES: usize = 137 * LINE_BYTES;
const LINE_BYTES: usize = 64;
const TRAILER_BYTES: usize = 12;
const HEAD_BYTES: usize = 4;
const CAPACITY: usize = SLOT_BYTES - TRAILER_BYTES;
/// The room for records in the line that a waiting reader polls.
const POLLED_BYTES: usize = LINE_BYTES - TRAILER_BYTES;
/// In the count of used bytes: those of the polled line are counted, and hold no record.
const SKIPPED: u32 = 1;
const _: () = assert!(MAX_MESSAGE + HEAD_BYTES <= CAPACITY);

/// Before the slots: the credit word and the sleeping word, each on its own pair of cache lines.
const CREDIT_OFFSET: usize = 0;
const SLEEPING_OFFSET: usize = 128;
const SLOTS_OFFSET: usize = 256;

/// The memory of one direction of a link: the reader's ring, or the writer's mirror of it.
#[derive(Clone)]
pub(crate) struct Ring {
    mapping: Arc<Mapping>,
    start: *mut u8,
    slots: u64,
}

// SAFETY: `start` points into `mapping`, which any thread may use.
unsafe impl Send for Ring {}

impl Ring {
    /// Makes a ring, and returns its file too, for a peer to map. `slots` is a power of two.
    pub(crate) fn create(slots: u64) -> Result<(Self, OwnedFd), Error> {
        let file = memfd("verbcast-ring", Self::bytes(slots) as u64)
            .map_err(Error::during("create a ring"))?;
        let ring = Self::open(&file, slots)?;
        Epoch::ORIGIN.publish(ring.credit());
        Ok((ring, file))
    }

    pub(crate) fn open(file: impl AsFd, slots: u64) -> Result<Self, Error> {
        assert!(slots.is_power_of_two());
        let mapping = Mapping::new(file, 0, Self::bytes(slots), false)
            .map_err(Error::during("map a ring"))?;
        Ok(Self { start: mapping.start().as_ptr(), mapping: Arc::new(mapping), slots })
    }

    /// If this ring has that many slots and no clone, starts it afresh and returns a clone.
    pub(crate) fn renew(&mut self, slots: u64) -> Option<Self> {
        Arc::get_mut(&mut self.mapping).filter(|_| self.slots == slots)?;
        (0..slots).for_each(|index| Epoch(0).publish(self.slot(Epoch(index)).word()));
        Epoch::ORIGIN.publish(self.credit());
        Some(self.clone())
    }

    fn bytes(slots: u64) -> usize {
        SLOTS_OFFSET + slots as usize * SLOT_BYTES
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

    /// The offset just past the slot of `epoch`.
    #[inline]
    fn slot_end(&self, epoch: Epoch) -> usize {
        SLOTS_OFFSET + ((epoch.0 & (self.slots - 1)) as usize + 1) * SLOT_BYTES
    }

    /// The last `len` bytes of the slot of `epoch`, if a slot can have that length.
    ///
    /// # Safety
    /// The view is written only while the reader neither has, nor can get, a record of that slot.
    pub(crate) unsafe fn slot_tail(&self, epoch: Epoch, len: usize) -> Option<Sink<'_>> {
        (TRAILER_BYTES..=SLOT_BYTES).contains(&len).then(|| {
            // SAFETY: the range lies within one slot; the caller rules out references to it.
            unsafe { Sink::from_raw(self.start.add(self.slot_end(epoch) - len), len) }
        })
    }

    /// The slot of `epoch`. Its holder keeps the ring, too.
    #[inline]
    fn slot(&self, epoch: Epoch) -> Slot {
        Slot { epoch, trailer: self.start.wrapping_add(self.slot_end(epoch) - TRAILER_BYTES) }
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
    /// Where the records end, and the count of used bytes starts. Aligned to 4.
    trailer: *mut u8,
}

// SAFETY: it points into a ring, which any thread may use.
unsafe impl Send for Slot {}

impl Slot {
    #[inline]
    fn word(&self) -> &AtomicU64 {
        // SAFETY: the word follows the count, aligned, in a ring that the slot's holder keeps.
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

    /// The lines that `used` bytes take besides the polled one.
    #[inline(always)]
    fn further_lines(self, used: usize) -> impl Iterator<Item = *mut u8> {
        let lines = (used + TRAILER_BYTES - 1) / LINE_BYTES;
        (1..lines + 1).map(move |line| self.trailer.wrapping_sub(line * LINE_BYTES))
    }
}

/// Starts to bring a line into this core's cache, and with `to_write` out of all others.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn prefetch(line: *const u8, to_write: bool) {
    // SAFETY: a prefetch changes no memory and never faults, and processors that lack one ignore it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::asm;
        match to_write {
            true => {
                asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
            }
            false => {
                asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
            }
        }
    }
}

/// How much of a slot a record of `len` bytes takes.
#[inline]
fn footprint(len: usize) -> usize {
    HEAD_BYTES + ((len + 3) & !3)
}
