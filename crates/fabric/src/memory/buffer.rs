//! Buffers: a range of a region, either exclusive and writable or shared and frozen.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use super::pool::Claim;
use super::region::Region;

/// Initialised bytes, and a claim on the allocation that they lie in.
#[derive(Clone)]
pub(super) struct Span {
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
    claim: Option<Arc<Claim>>,
}

// SAFETY: a span is plain bytes kept alive by an `Arc`; its wrappers decide who may touch them.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Default for Span {
    fn default() -> Self {
        // Aligned like any other buffer, so that it can be cast to a slice of any element type.
        let start = NonNull::without_provenance(const { std::num::NonZero::new(64).unwrap() });
        Self { start, len: 0, claim: None }
    }
}

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        if let Some(claim) = self.claim.take_if(|claim| Arc::strong_count(claim) == 1) {
            Claim::give_back(claim);
        }
    }
}

impl Span {
    pub(super) fn region(&self) -> Option<&Region> {
        self.claim.as_ref().map(|claim| &*claim.0.region)
    }

    #[inline]
    fn narrow(&mut self, range: Range<usize>) {
        assert!(
            range.start <= range.end && range.end <= self.len,
            "range {range:?} lies outside a buffer of {} bytes",
            self.len
        );
        // SAFETY: the range was just checked to lie within the span.
        self.start = unsafe { self.start.add(range.start) };
        self.len = range.len();
    }
}

/// Bytes that links can send and receive without copying. It dereferences to `[u8]`.
///
/// An operation that outlives its call takes the buffer by value, so it cannot be touched or
/// freed while a peer or a device is using it.
#[derive(Default)]
pub struct Buffer(pub(super) Span);

/// A read-only [`Buffer`] that clones without copying, so that one message can be sent, relayed
/// and written to disk at the same time.
#[derive(Clone, Default)]
pub struct Frozen(pub(super) Span);

impl Buffer {
    pub(super) fn new(claim: Arc<Claim>, len: usize) -> Self {
        // SAFETY: an extent's offset lies within its region.
        let start = unsafe { claim.0.region.memory.start.add(claim.0.offset) };
        Self(Span { start, len, claim: Some(claim) })
    }

    /// Keeps the bytes before `at` and returns the rest, without copying.
    ///
    /// # Panics
    /// If `at` is beyond the length.
    #[must_use = "use `truncate` to drop the rest"]
    pub fn split_off(&mut self, at: usize) -> Self {
        let claim = self.0.claim.as_deref().cloned().map(Arc::new);
        let mut rest = Span { claim, ..self.0 };
        rest.narrow(at..self.0.len);
        self.0.len = at;
        Self(rest)
    }

    /// Shortens the buffer to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        self.0.len = self.0.len.min(len);
    }

    /// Makes the buffer read-only and cloneable.
    pub fn freeze(self) -> Frozen {
        Frozen(self.0)
    }

    /// Freezes the first `len` bytes and keeps the rest, without allocating. Pieces cut this way
    /// cannot [thaw](Frozen::thaw) while another of them, or this buffer, lives.
    ///
    /// # Panics
    /// If `len` is beyond the length.
    #[inline]
    pub fn freeze_front(&mut self, len: usize) -> Frozen {
        let mut front = self.0.clone();
        self.0.narrow(len..self.0.len);
        front.len = len;
        Frozen(front)
    }
}

impl Frozen {
    /// A part of these bytes, without copying.
    ///
    /// # Panics
    /// If the range lies outside the buffer.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Self {
        let mut part = self.0.clone();
        part.narrow(range);
        Self(part)
    }

    /// Shortens this view to `len` bytes, if it is longer.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.0.len = self.0.len.min(len);
    }

    /// Makes the bytes writable again, or returns `self` while a clone or a link still has them.
    pub fn thaw(mut self) -> Result<Buffer, Self> {
        match self.0.claim.as_mut().map(Arc::get_mut) {
            Some(None) => Err(self),
            _ => Ok(Buffer(self.0)),
        }
    }
}

impl From<Buffer> for Frozen {
    fn from(buffer: Buffer) -> Self {
        buffer.freeze()
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the span is live and initialised, and no other span overlaps a buffer's.
        unsafe { slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.len) }
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

macro_rules! readable {
    ($($name:ident),*) => {$(
        impl Deref for $name {
            type Target = [u8];

            #[inline]
            fn deref(&self) -> &[u8] {
                // SAFETY: the span is live and initialised, and is written only through
                // `&mut Buffer` or a writable loan, which both exclude this borrow.
                unsafe { slice::from_raw_parts(self.0.start.as_ptr(), self.0.len) }
            }
        }

        impl AsRef<[u8]> for $name {
            fn as_ref(&self) -> &[u8] {
                self
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({} bytes)", stringify!($name), self.0.len)
            }
        }
    )*};
}
readable!(Buffer, Frozen);
