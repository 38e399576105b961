//! Views of memory that may be a peer's, or on loan: what copies and kernels work on.
//!
//! Like `&[Cell<u8>]`, views may overlap and stay on one thread. Which bytes a peer or device
//! touches at the same moment is up to the protocol; a mistake there yields wrong bytes, and never
//! a reference to memory that is changing.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr;

use super::{Caches, Stores};

/// From this length on, a copy gains by going line by line.
const LINES_BYTES: usize = 2048;

/// Bytes that can be read.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    start: *const u8,
    len: usize,
    _memory: PhantomData<&'a [u8]>,
}

/// Bytes that can be read and written.
#[derive(Clone, Copy, Debug)]
pub struct Sink<'a> {
    start: *mut u8,
    len: usize,
    _memory: PhantomData<&'a [u8]>,
}

impl<'a> Source<'a> {
    /// The address of the first byte. All of the view can be read through it while `'a` lasts.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// The length in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// A part of the view, if the range lies within it.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Option<Self> {
        (range.start <= range.end && range.end <= self.len).then(|| Self {
            start: self.start.wrapping_add(range.start),
            len: range.end - range.start,
            ..self
        })
    }
}

impl<'a> Sink<'a> {
    /// # Safety
    /// The range stays allocated and initialised during `'a`, and no reference to a byte of it
    /// exists when that byte is written.
    #[inline]
    pub(crate) unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self { start, len, _memory: PhantomData }
    }

    /// The address of the first byte. All of the view can be written through it while `'a` lasts.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// The same bytes, for reading.
    #[inline]
    pub fn source(self) -> Source<'a> {
        Source { start: self.start, len: self.len, _memory: PhantomData }
    }

    /// A part of the view, if the range lies within it.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Option<Self> {
        let part = self.source().slice(range)?;
        Some(Self { start: part.start.cast_mut(), len: part.len, ..self })
    }

    /// Copies `source` here. The two may overlap. Unlike that of `copy_from_slice`, the time of a
    /// long copy does not depend on where in their pages they lie.
    ///
    /// # Panics
    /// If the lengths differ.
    #[inline]
    pub fn copy_from(self, source: Source<'_>) {
        match self.len {
            ..LINES_BYTES => self.move_from(source),
            len => self.store_long(source, Stores::for_work(2 * len, 1), true),
        }
    }

    #[inline(always)]
    fn move_from(self, source: Source<'_>) {
        assert_eq!(self.len, source.len);
        // SAFETY: both views are valid for `len` bytes, and each arm's word fits in its lengths.
        unsafe {
            // For a number or two, a call would take longer than the copy.
            match self.len {
                8..=16 => self.move_ends::<u64>(source),
                4..8 => self.move_ends::<u32>(source),
                len => ptr::copy(source.start, self.start, len),
            }
        }
    }

    /// Copies the first and the last word. Both loads precede the stores, so the views may overlap.
    ///
    /// # Safety
    /// Both views have the same length, of one word or more.
    #[inline(always)]
    unsafe fn move_ends<Word: bytemuck::Pod>(self, source: Source<'_>) {
        let ends = [0, self.len - size_of::<Word>()];
        // SAFETY: both words lie within both views, and any bytes are a word.
        unsafe {
            let words = ends.map(|at| source.start.add(at).cast::<Word>().read_unaligned());
            self.start.cast::<Word>().write_unaligned(words[0]);
            self.start.add(ends[1]).cast::<Word>().write_unaligned(words[1]);
        }
    }

    /// Copies `source` here with the given kind of stores.
    ///
    /// # Panics
    /// If the lengths differ.
    #[inline]
    pub fn store_from(self, source: Source<'_>, stores: Stores) {
        self.store(source, stores, true);
    }

    /// Like [`store_from`](Self::store_from), but never [overwrites](Caches::overwrites). So it is
    /// as slow as a fold where another core has the lines, and its time tells whether one does.
    #[inline]
    pub fn store_by_lines_from(self, source: Source<'_>, stores: Stores) {
        self.store(source, stores, false);
    }

    #[inline]
    fn store(self, source: Source<'_>, stores: Stores, may_overwrite: bool) {
        match stores {
            Stores::Cached if self.len < LINES_BYTES => self.move_from(source),
            _ => self.store_long(source, stores, may_overwrite),
        }
    }

    fn store_long(self, source: Source<'_>, stores: Stores, may_overwrite: bool) {
        assert_eq!(self.len, source.len);
        let apart = self.start.addr().abs_diff(source.start.addr()) >= self.len;
        let head = self.start.align_offset(64);
        if !apart || head > self.len {
            return self.move_from(source);
        }
        let (from, lines) = (source.start, (self.len - head) / 64);
        let tail = head + 64 * lines;
        // SAFETY: all three parts lie within both views, which do not overlap, and the middle one
        // is whole aligned lines of the sink.
        unsafe {
            ptr::copy_nonoverlapping(from, self.start, head);
            let overwrites = may_overwrite && Caches::overwrites(self.len);
            stores.copy_lines(
                from.add(head).cast(),
                self.start.add(head).cast(),
                lines,
                overwrites,
            );
            ptr::copy_nonoverlapping(from.add(tail), self.start.add(tail), self.len - tail);
        }
    }
}

impl<'a> From<&'a [u8]> for Source<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), _memory: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for Sink<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the exclusive borrow lasts for `'a`, so no other reference can be used.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len()) }
    }
}
