//! The built-in operators on values with a location.

use std::hint::black_box;

use bytemuck::{Zeroable, bytes_of};
use half::{bf16, f16};

use crate::kernel::Line;
use crate::{Located, Max, Min, Number, Operator};

/// The value that `O` picks, at the lowest location that has it.
#[inline(always)]
fn locate<T: Number, O: Operator<T>>(left: Located<T>, right: Located<T>) -> Located<T> {
    let value = O::apply(left.value, right.value);
    // Applying `O` to a value and itself makes a NaN canonical.
    let has_it = |it: T| bytes_of(&O::apply(it, it)) == bytes_of(&value);
    let takes_left = has_it(left.value) & (!has_it(right.value) | (left.location < right.location));
    Located::new(value, if takes_left { left.location } else { right.location })
}

/// [`locate`] without taking the pairs apart: each stage treats values and locations alike, and
/// half of what it yields means nothing. `black_box` keeps the compiler from leaving that half out,
/// after which it would no longer use vectors. `mask` is a value's bits in its half.
#[inline(always)]
fn locate_lines<T: Number, O: Operator<T>>(left: Line, right: Line, mask: T::Location) -> Line {
    let best = black_box(left.zip(right, O::apply));
    let left = rule_out::<T, O>(left, best, mask);
    let first = black_box(left.zip(rule_out::<T, O>(right, best, mask), T::Location::min));
    best.zip(first, |[value, _]: [T::Location; 2], [_, location]| [value & mask, location])
}

/// Gives the highest location there is to each value of `line` that is not the `best`.
#[inline(always)]
fn rule_out<T: Number, O: Operator<T>>(line: Line, best: Line, mask: T::Location) -> Line {
    let zero = T::Location::zeroed();
    let differ = |a: T::Location, b| if (a ^ b) & mask == zero { zero } else { !zero };
    let lost = line.map(|it| O::apply(it, it)).zip(best, differ);
    let lost = black_box(lost).map(|[lost, _]: [T::Location; 2]| [lost, lost]);
    line.zip(lost, |a: T::Location, b| a | b)
}

macro_rules! located {
    ($($t:ty),*) => {$(
        located!(@ MinLoc, Min, $t);
        located!(@ MaxLoc, Max, $t);
    )*};
    (@ $operator:ident, $by:ty, $t:ty) => {
        built_in!(
            $operator for Located<$t>, $t,
            Located::new(<$by as Operator<$t>>::IDENTITY.unwrap(), !0),
            |left, right| locate::<$t, $by>(left, right),
            |left, right, _isa| {
                let ones = Located::<$t>::new(bytemuck::cast([!0u8; size_of::<$t>()]), 0);
                locate_lines::<$t, $by>(left, right, bytemuck::cast::<_, [_; 2]>(ones)[0])
            }
        );
    };
}

located!(u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64);
