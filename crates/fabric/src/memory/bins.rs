//! A buffer in bins, to which threads append at the same time without a lock.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fmt, mem, ptr};

use super::Buffer;

/// A buffer cut into equal bins, each of which fills from its start.
pub struct Bins {
    buffer: Buffer,
    stride: usize,
    room: usize,
    used: Box<[Used]>,
}

/// On cache lines of its own, so that threads which fill different bins do not slow each other.
#[derive(Default)]
#[repr(align(128))]
struct Used(AtomicUsize);

impl Bins {
    /// `count` empty bins, which take up to `room` bytes each.
    ///
    /// # Panics
    /// If there are none, or the buffer is too short for them.
    pub fn new(buffer: Buffer, count: usize, room: usize) -> Self {
        let stride = buffer.len() / count;
        assert!(room <= stride);
        Self { buffer, stride, room, used: (0..count).map(|_| Used::default()).collect() }
    }

    /// Appends all of `bytes` to a bin, or else none, and then returns the room that is left.
    ///
    /// # Panics
    /// If there is no such bin.
    #[inline]
    pub fn append(&self, bin: usize, bytes: &[u8]) -> Result<(), usize> {
        // Only `&mut self` reads the bytes, and getting that orders it after these writes.
        let claim = |used| (bytes.len() <= self.room - used).then(|| used + bytes.len());
        let at = self.used[bin].0.try_update(Relaxed, Relaxed, claim);
        let at = bin * self.stride + at.map_err(|used| self.room - used)?;
        // SAFETY: the range lies within the bin, and the update gave it to this call alone. Nothing
        // refers to the buffer's bytes while `self` is shared.
        unsafe {
            let to = self.buffer.0.start.as_ptr().add(at);
            ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len());
        }
        Ok(())
    }

    /// How many bytes each bin holds.
    pub fn used(&mut self) -> impl Iterator<Item = usize> {
        self.used.iter_mut().map(|used| *used.0.get_mut())
    }

    /// Returns the buffer, after showing `visit` all of each bin and how much of it is used. From
    /// then on the bins lie in `next`, and are empty.
    ///
    /// # Panics
    /// If the two buffers differ in length.
    pub fn replace(&mut self, next: Buffer, mut visit: impl FnMut(&mut [u8], usize)) -> Buffer {
        assert_eq!(next.len(), self.buffer.len());
        let mut filled = mem::replace(&mut self.buffer, next);
        for (bin, used) in self.used.iter_mut().enumerate() {
            visit(&mut filled[bin * self.stride..][..self.stride], mem::take(used.0.get_mut()));
        }
        filled
    }
}

impl fmt::Debug for Bins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bins({} of {} bytes)", self.used.len(), self.room)
    }
}
