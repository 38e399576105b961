//! The built-in operators on values with a location.

use bytemuck::bytes_of;
use half::{bf16, f16};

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

/// How the bits of a type are ordered, when they are at the top of a word.
#[derive(Clone, Copy)]
enum Order {
    Unsigned,
    Signed,
    Float { infinity: i64, nan: i64 },
}

/// [`locate`] for pairs that are one little-endian word. It makes one key of value and location,
/// and so keeps each pair in its own lane of a vector.
#[derive(Clone, Copy)]
struct Words {
    order: Order,
    /// How many bits of a word are not the value's.
    spare: usize,
    greatest_wins: bool,
}

impl Words {
    /// The value, with a NaN made canonical, and a key that is least for the pair that wins.
    #[inline(always)]
    fn rank(self, pair: u64) -> (i64, i64) {
        let value = (pair << self.spare) as i64;
        let key = |it: i64| (if self.greatest_wins { !it } else { it }) & !0 << self.spare;
        let (value, key) = match self.order {
            Order::Unsigned => (value, key(value ^ i64::MIN)),
            Order::Signed => (value, key(value)),
            Order::Float { infinity, nan } if value & i64::MAX > infinity => (nan, i64::MIN),
            Order::Float { .. } => (value, key(if value < 0 { value ^ i64::MAX } else { value })),
        };
        (value, key | (pair >> 32) as i64)
    }

    #[inline(always)]
    fn locate(self, left: u64, right: u64) -> u64 {
        let ((a, a_key), (b, b_key)) = (self.rank(left), self.rank(right));
        (if a_key < b_key { a } else { b }) as u64 >> self.spare | (a_key.min(b_key) as u64) << 32
    }
}

macro_rules! located {
    ($($t:ty: $order:expr),*) => {$(
        located!(@ MinLoc, Min, false, $t, $order);
        located!(@ MaxLoc, Max, true, $t, $order);
    )*};
    (@ $operator:ident, $by:ty, $greatest_wins:literal, $t:ty, $order:expr) => {
        built_in!(
            $operator for Located<$t>, $t,
            Located::new(<$by as Operator<$t>>::IDENTITY.unwrap(), !0),
            |left, right| locate::<$t, $by>(left, right),
            |left, right, _isa| {
                const SPARE: usize = 64 - 8 * size_of::<$t>();
                const WORDS: Words =
                    Words { order: $order, spare: SPARE, greatest_wins: $greatest_wins };
                match SPARE >= 32 && cfg!(target_endian = "little") {
                    true => left.zip(right, #[inline(always)] |a, b| WORDS.locate(a, b)),
                    false => left.zip(right, locate::<$t, $by>),
                }
            }
        );
    };
}

macro_rules! float {
    ($t:ty) => {{
        let [infinity, nan] = [<$t>::INFINITY.to_bits() as i64, <$t>::NAN.to_bits() as i64];
        let spare = 64 - 8 * size_of::<$t>();
        Order::Float { infinity: infinity << spare, nan: nan << spare }
    }};
}

located!(u8: Order::Unsigned, u16: Order::Unsigned, u32: Order::Unsigned, u64: Order::Unsigned);
located!(i8: Order::Signed, i16: Order::Signed, i32: Order::Signed, i64: Order::Signed);
located!(f16: float!(f16), bf16: float!(bf16), f32: float!(f32), f64: float!(f64));
