//! The built-in operators on floats, written without branches so that they vectorise.
//!
//! Which NaN an instruction yields depends on the processor and on the compiler's order of operands,
//! and members must get the same bits, so every NaN becomes the type's `NAN`.

use std::ops::{Add, Mul};

use half::{bf16, f16};

use crate::Operator;
use crate::kernel::{GREATEST, Isa, LEAST, Line};

macro_rules! canonical {
    ($t:ty, $value:expr) => {{
        let value: $t = $value;
        if value.is_nan() { <$t>::NAN } else { value }
    }};
}

/// The operand that `$wins`. Asking both ways round gives both of two equal operands, and `$merge`
/// picks the sign if those are zeros.
macro_rules! extreme {
    ($t:ty, $left:ident $wins:tt $right:ident, $merge:tt) => {{
        let one = if $left $wins $right { $left } else { $right };
        let other = if $right $wins $left { $right } else { $left };
        let merged = <$t>::from_bits(one.to_bits() $merge other.to_bits());
        if $left.is_nan() | $right.is_nan() { <$t>::NAN } else { merged }
    }};
}

macro_rules! floats {
    ($($t:ty: $extreme:ident),*) => {$(
        built_in!(Sum for $t, $t, -0.0, |left, right| canonical!($t, left + right));
        built_in!(Product for $t, $t, 1.0, |left, right| canonical!($t, left * right));
        built_in!(
            Min for $t, $t, <$t>::INFINITY, |left, right| extreme!($t, left < right, |),
            |a, b, isa| isa.$extreme::<LEAST>(a, b, <Self as Operator<$t>>::apply)
        );
        built_in!(
            Max for $t, $t, <$t>::NEG_INFINITY, |left, right| extreme!($t, left > right, &),
            |a, b, isa| isa.$extreme::<GREATEST>(a, b, <Self as Operator<$t>>::apply)
        );
    )*};
}

floats!(f32: extreme_f32, f64: extreme_f64);

/// The 16-bit floats compute in `f32`. That has over twice their precision, so rounding twice gives
/// what rounding once would.
trait Half: Sized {
    fn compute(self, other: Self, operation: impl Fn(f32, f32) -> f32) -> Self;
    fn compute_lines(a: Line, b: Line, isa: Isa, operation: impl Fn(f32, f32) -> f32) -> Line;
}

impl Half for f16 {
    #[inline(always)]
    fn compute(self, other: Self, operation: impl Fn(f32, f32) -> f32) -> Self {
        canonical!(f16, Self::from_f32(operation(self.to_f32(), other.to_f32())))
    }

    #[inline(always)]
    fn compute_lines(a: Line, b: Line, isa: Isa, operation: impl Fn(f32, f32) -> f32) -> Line {
        let ([a, c], [b, d]) = (isa.widen(a), isa.widen(b));
        isa.narrow([a.zip(b, &operation), c.zip(d, &operation)]).map(
            #[inline(always)]
            |value| canonical!(f16, value),
        )
    }
}

/// A `bf16` is the upper half of an `f32`. Computes on two such, and rounds the upper half to even.
#[inline(always)]
fn compute_upper(left: u32, right: u32, operation: impl Fn(f32, f32) -> f32) -> u32 {
    // No NaN carries out of the lower half: it is an operand's or the default one, with zeros there.
    let bits = operation(f32::from_bits(left), f32::from_bits(right)).to_bits();
    bits.wrapping_add(0x7fff + (bits >> 16 & 1))
}

impl Half for bf16 {
    #[inline(always)]
    fn compute(self, other: Self, operation: impl Fn(f32, f32) -> f32) -> Self {
        let [left, right] = [self, other].map(|it| u32::from(it.to_bits()) << 16);
        canonical!(bf16, Self::from_bits((compute_upper(left, right, operation) >> 16) as u16))
    }

    /// Two elements to a word, which needs no shuffles.
    #[inline(always)]
    fn compute_lines(a: Line, b: Line, _: Isa, operation: impl Fn(f32, f32) -> f32) -> Line {
        const UPPER: u32 = 0xffff_0000;
        let words = a.zip(
            b,
            #[inline(always)]
            |a: u32, b: u32| {
                compute_upper(a & UPPER, b & UPPER, &operation) & UPPER
                    | compute_upper(a << 16, b << 16, &operation) >> 16
            },
        );
        words.map(
            #[inline(always)]
            |value| canonical!(bf16, value),
        )
    }
}

/// `$pick`s among the bits of two 16-bit floats, as signed integers, unless one is a NaN. Those are
/// ordered as the floats are, except that two negative ones are ordered the other way.
macro_rules! extreme_half {
    ($t:ty, $left:ident, $right:ident, $pick:ident, $pick_negative:ident) => {{
        let (a, b) = ($left.to_bits() as i16, $right.to_bits() as i16);
        let picked = if a & b < 0 { a.$pick_negative(b) } else { a.$pick(b) };
        let nan = (a & i16::MAX).max(b & i16::MAX) > <$t>::INFINITY.to_bits() as i16;
        if nan { <$t>::NAN } else { <$t>::from_bits(picked as u16) }
    }};
}

macro_rules! halves {
    ($($t:ty),*) => {$(
        built_in!(
            Sum for $t, $t, <$t>::NEG_ZERO, |a, b| a.compute(b, Add::add),
            |a, b, isa| <$t>::compute_lines(a, b, isa, Add::add)
        );
        built_in!(
            Product for $t, $t, <$t>::ONE, |a, b| a.compute(b, Mul::mul),
            |a, b, isa| <$t>::compute_lines(a, b, isa, Mul::mul)
        );
        built_in!(Min for $t, $t, <$t>::INFINITY, |a, b| extreme_half!($t, a, b, min, max));
        built_in!(Max for $t, $t, <$t>::NEG_INFINITY, |a, b| extreme_half!($t, a, b, max, min));
    )*};
}

halves!(f16, bf16);
