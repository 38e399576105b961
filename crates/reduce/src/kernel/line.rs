//! A cache line of elements: the unit that the compiler turns into vectors.

use bytemuck::{Pod, Zeroable};

/// 64 bytes, to be read as any type whose size divides that.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line([u8; 64]);

impl Line {
    /// Combines the elements of two lines, place by place.
    #[inline(always)]
    pub(crate) fn zip<T: Pod>(mut self, other: Self, apply: impl Fn(T, T) -> T) -> Self {
        let (left, right) = ((&raw mut self).cast::<T>(), (&raw const other).cast::<T>());
        let mut at = 0;
        while at < const { size_of::<Self>() / size_of::<T>() } {
            // SAFETY: the element lies within both lines, whose size and so alignment is no less
            // than its own, and any bytes are a `T`.
            unsafe { *left.add(at) = apply(*left.add(at), *right.add(at)) };
            at += 1;
        }
        self
    }

    /// Changes each element.
    #[inline(always)]
    pub(crate) fn map<T: Pod>(self, apply: impl Fn(T) -> T) -> Self {
        self.zip(
            self,
            #[inline(always)]
            |element, _| apply(element),
        )
    }
}
