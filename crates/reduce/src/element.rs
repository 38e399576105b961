//! What can be reduced.

use std::fmt::{self, Debug};

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

/// A type that can be reduced: any plain data. Derive [`Pod`] for a type of your own.
pub trait Element: Pod {}

impl<T: Pod> Element for T {}

/// The integers of 8 to 64 bits, and the floats `f16`, `bf16`, `f32` and `f64`.
pub trait Number: Pod + Debug + PartialOrd + Send + Sync + Sealed {
    /// What a [`Located`] keeps beside it: `u64` for the 64-bit types, and `u32` for the others.
    type Location: Pod + Debug + Ord + From<u32> + Into<u64> + Send + Sync;
}

/// The part of a [`Number`] that only this crate sees.
pub trait Sealed {
    /// Names the type in an operator's id.
    const CODE: u8;
    /// The bytes between a value and its location.
    type Fill: Pod + Send + Sync;
}

macro_rules! numbers {
    ($($code:literal: $number:ty, $location:ty;)*) => {$(
        impl Number for $number {
            type Location = $location;
        }

        impl Sealed for $number {
            const CODE: u8 = $code;
            type Fill = [u8; size_of::<$location>() - size_of::<$number>()];
        }

        const _: () = assert!(size_of::<Located<$number>>() == 2 * size_of::<$location>());
    )*};
}

numbers! {
    1: f32, u32; 2: f64, u64; 3: f16, u32; 4: bf16, u32;
    5: u8, u32; 6: u16, u32; 7: u32, u32; 8: u64, u64;
    9: i8, u32; 10: i16, u32; 11: i32, u32; 12: i64, u64;
}

/// A value and where it was found: the element of [`MinLoc`](crate::MinLoc) and
/// [`MaxLoc`](crate::MaxLoc). The value starts the first half of its bytes, and the location is
/// the second half.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Located<T: Number> {
    /// What is compared.
    pub value: T,
    fill: T::Fill,
    /// A rank, an index, or whatever else tells the values apart.
    pub location: T::Location,
}

// SAFETY: every field is `Zeroable`.
unsafe impl<T: Number> Zeroable for Located<T> {}
// SAFETY: every field is `Pod`, and `numbers!` asserts for each `T` that their sizes leave no padding.
unsafe impl<T: Number> Pod for Located<T> {}

impl<T: Number> Located<T> {
    /// `value`, found at `location`.
    pub const fn new(value: T, location: T::Location) -> Self {
        Self { value, fill: bytemuck::zeroed(), location }
    }
}

impl<T: Number> PartialEq for Located<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.value, self.location) == (other.value, other.location)
    }
}

impl<T: Number> Debug for Located<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {:?}", self.value, self.location)
    }
}
