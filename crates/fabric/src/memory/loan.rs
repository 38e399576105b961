//! The ownership contract: memory in flight is counted, and comes back only at a count of zero.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{self, AtomicUsize, Ordering};

use super::buffer::Span;
use super::region::Region;
use super::{Buffer, Frozen, Sink, Source};

/// A buffer that links may read and write. It gives out no reference to its bytes.
///
/// A link keeps the memory alive for each write and each grant, so dropping or forgetting a loan
/// is safe at any time. The buffer itself is out of reach:
///
/// ```compile_fail,E0382
/// # use verbcast_fabric::{Buffer, Loan};
/// let mut buffer = Buffer::default();
/// let loan = Loan::from(buffer);
/// buffer.fill(1);
/// ```
pub struct Loan {
    lent: Arc<Lent>,
    writable: bool,
    /// Views write through `&self`, so two threads must not share a loan.
    _not_sync: PhantomData<Cell<u8>>,
}

struct Lent {
    span: Span,
    writers: AtomicUsize,
}

/// A link's claim on a loan, for one grant or one write.
pub(crate) struct Hold {
    lent: Arc<Lent>,
    writes: bool,
}

impl Loan {
    fn new(span: Span, writable: bool) -> Self {
        let lent = Arc::new(Lent { span, writers: AtomicUsize::new(0) });
        Self { lent, writable, _not_sync: PhantomData }
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.lent.span.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether no link, peer or device has any use of the memory left.
    pub fn is_idle(&self) -> bool {
        let idle = Arc::strong_count(&self.lent) == 1;
        // The count is read without ordering, and the last link may be on another thread.
        atomic::fence(Ordering::Acquire);
        idle
    }

    /// A view for reading, if the range lies within the loan.
    #[inline]
    pub fn source(&self, range: Range<usize>) -> Option<Source<'_>> {
        self.lent.whole().source().slice(range)
    }

    /// A view for writing, if the range lies within the loan and the loan is not frozen.
    #[inline]
    pub fn sink(&self, range: Range<usize>) -> Option<Sink<'_>> {
        self.lent.whole().slice(range).filter(|_| self.writable)
    }

    /// Makes the loan read-only and shares its bytes, unless a peer may still write them. Links
    /// can go on reading it.
    pub fn freeze(&mut self) -> Option<Frozen> {
        (self.lent.writers.load(Ordering::Acquire) == 0).then(|| {
            self.writable = false;
            Frozen(self.lent.span.clone())
        })
    }

    /// Ends the loan, or returns it while it is not idle or its bytes are shared.
    pub fn into_buffer(self) -> Result<Buffer, Self> {
        match Arc::try_unwrap(self.lent) {
            Ok(lent) if self.writable => Ok(Buffer(lent.span)),
            Ok(lent) => Frozen(lent.span).thaw().map_err(Self::from),
            Err(lent) => Err(Self { lent, ..self }),
        }
    }

    /// Gives the buffer back and lends `other` instead, without allocating. Returns `false`, and
    /// does nothing, while the loan is frozen or not idle.
    #[inline]
    pub fn swap(&mut self, other: &mut Buffer) -> bool {
        let lent = Arc::get_mut(&mut self.lent).filter(|_| self.writable);
        lent.map(|lent| std::mem::swap(&mut lent.span, &mut other.0)).is_some()
    }

    /// Becomes a loan of `buffer`. If it is idle, that allocates nothing.
    pub fn renew(&mut self, buffer: Buffer) {
        self.lend(buffer.0, true);
    }

    /// Like [`renew`](Self::renew), for bytes that can only be read.
    pub fn renew_frozen(&mut self, frozen: Frozen) {
        self.lend(frozen.0, false);
    }

    fn lend(&mut self, span: Span, writable: bool) {
        match Arc::get_mut(&mut self.lent) {
            Some(lent) => (lent.span, self.writable) = (span, writable),
            None => *self = Self::new(span, writable),
        }
    }

    /// A claim for a link to read the memory.
    pub(crate) fn hold(&self) -> Hold {
        Hold { lent: self.lent.clone(), writes: false }
    }

    /// A claim for a peer to write the memory, unless the loan is frozen.
    pub(crate) fn hold_for_writing(&self) -> Option<Hold> {
        self.writable.then(|| {
            self.lent.writers.fetch_add(1, Ordering::Relaxed);
            Hold { lent: self.lent.clone(), writes: true }
        })
    }
}

impl From<Buffer> for Loan {
    fn from(buffer: Buffer) -> Self {
        Self::new(buffer.0, true)
    }
}

impl From<Frozen> for Loan {
    fn from(frozen: Frozen) -> Self {
        Self::new(frozen.0, false)
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Loan({} bytes)", self.len())
    }
}

impl Lent {
    #[inline]
    fn whole(&self) -> Sink<'_> {
        // SAFETY: the span lives as long as `self`. Callers pass a sink on only while the loan is
        // writable or held for writing, when no reference to its bytes exists.
        unsafe { Sink::from_raw(self.span.start.as_ptr(), self.span.len) }
    }
}

impl Hold {
    pub(crate) fn source(&self) -> Source<'_> {
        self.lent.whole().source()
    }

    /// The whole loan, if it is held for writing.
    pub(crate) fn sink(&self) -> Option<Sink<'_>> {
        self.writes.then(|| self.lent.whole())
    }

    /// The region that the memory lies in; an empty buffer may have none.
    pub(crate) fn region(&self) -> Option<&Region> {
        self.lent.span.region()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.writes {
            self.lent.writers.fetch_sub(1, Ordering::Release);
        }
    }
}
