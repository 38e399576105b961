//! The built-in operators on values with a location.

use half::{bf16, f16};

use crate::{Located, Max, Min, Number, Operator};

/// The value that `O` picks, at the lowest location that has it.
#[inline(always)]
fn locate<T: Number, O: Operator<T>>(left: Located<T>, right: Located<T>) -> Located<T> {
    let value = O::apply(left.value, right.value);
    // Applying `O` to a value and itself makes a NaN canonical.
    let has_it = |it: T| bytemuck::bytes_of(&O::apply(it, it)) == bytemuck::bytes_of(&value);
    let takes_left = has_it(left.value) & (!has_it(right.value) | (left.location < right.location));
    Located::new(value, if takes_left { left.location } else { right.location })
}

macro_rules! located {
    ($($t:ty),*) => {$(
        locating!(MinLoc, Min, $t);
        locating!(MaxLoc, Max, $t);
    )*};
}

macro_rules! locating {
    ($operator:ident, $by:ty, $t:ty) => {
        built_in!(
            $operator for Located<$t>, $t,
            Located::new(<$by as Operator<$t>>::IDENTITY.unwrap(), !0),
            |left, right| locate::<$t, $by>(left, right)
        );
    };
}

located!(u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64);
