//! Operators: the trait, the built-in ones, and the ids by which members compare them.

use crate::Element;
use crate::element::Sealed;
use crate::kernel::{Isa, Line};

/// Implements a built-in operator for `$element`, which holds a `$number`.
macro_rules! built_in {
    (
        $operator:ident for $element:ty, $number:ty, $identity:expr,
        |$left:ident, $right:ident| $apply:expr
        $(, |$a:ident, $b:ident, $isa:ident| $lines:expr)?
    ) => {
        impl crate::Operator<$element> for crate::$operator {
            const NAME: &'static str = stringify!($operator);
            const COMMUTATIVE: bool = true;
            const IDENTITY: Option<$element> = Some($identity);
            const BUILT_IN: Option<super::BuiltIn> =
                Some(super::BuiltIn::new::<$number>(super::Code::$operator));

            #[inline(always)]
            fn apply($left: $element, $right: $element) -> $element {
                $apply
            }

            $(
                #[inline(always)]
                fn apply_lines($a: super::Line, $b: super::Line, $isa: super::Isa) -> super::Line {
                    $lines
                }
            )?
        }
    };
}

mod float;
mod integer;
mod located;

/// A way to combine two elements of type `T`. Implement it for an operator of your own:
///
/// ```
/// # use verbcast_reduce::Operator;
/// /// Composes maps `x -> a * x + b`, those of the lower ranks first.
/// struct Compose;
///
/// impl Operator<[u64; 2]> for Compose {
///     const NAME: &str = "compose";
///
///     fn apply([a, b]: [u64; 2], [c, d]: [u64; 2]) -> [u64; 2] {
///         [c.wrapping_mul(a), c.wrapping_mul(b).wrapping_add(d)]
///     }
/// }
/// assert_eq!(Compose::apply([2, 1], [3, 4]), [6, 7]);
/// ```
pub trait Operator<T: Element>: 'static {
    /// Members agree on a call only if their operators have the same name, and their types the
    /// same size and the same name without its path.
    const NAME: &'static str;

    /// Whether the operands may be swapped. If not, they are combined in rank order.
    const COMMUTATIVE: bool = false;

    /// The element that changes no other. Only an accumulator needs one.
    const IDENTITY: Option<T> = None;

    /// Combines two elements; `left` comes from the lower ranks.
    ///
    /// It must be associative (but for rounding), and quick, and must not call into verbcast: it
    /// runs inside the engine, on any thread. Members get the same bits only if it is a function
    /// of its operands' bits, which float arithmetic that yields a NaN is not. A panic fails the group.
    fn apply(left: T, right: T) -> T;

    #[doc(hidden)]
    const BUILT_IN: Option<BuiltIn> = None;

    /// [`apply`](Self::apply) on each element of a line, for types that divide one.
    #[doc(hidden)]
    #[inline(always)]
    fn apply_lines(left: Line, right: Line, _: Isa) -> Line {
        left.zip(right, Self::apply)
    }
}

/// Addition. Integers wrap. Floats round after each pair, and any NaN comes out as the type's `NAN`.
#[derive(Clone, Copy, Debug)]
pub struct Sum;

/// Multiplication. It wraps and rounds as [`Sum`] does.
#[derive(Clone, Copy, Debug)]
pub struct Product;

/// The least value. Among floats -0 is less than +0, and any NaN makes the result the type's `NAN`.
#[derive(Clone, Copy, Debug)]
pub struct Min;

/// The greatest value, with zeros and NaN as for [`Min`].
#[derive(Clone, Copy, Debug)]
pub struct Max;

/// Bitwise and, on integers.
#[derive(Clone, Copy, Debug)]
pub struct And;

/// Bitwise or, on integers.
#[derive(Clone, Copy, Debug)]
pub struct Or;

/// Bitwise exclusive or, on integers.
#[derive(Clone, Copy, Debug)]
pub struct Xor;

/// The [`Min`] of [`Located`](crate::Located) values, with the lowest location at which it occurs.
#[derive(Clone, Copy, Debug)]
pub struct MinLoc;

/// The [`Max`] of [`Located`](crate::Located) values, with the lowest location at which it occurs.
#[derive(Clone, Copy, Debug)]
pub struct MaxLoc;

enum Code {
    Sum = 1,
    Product,
    Min,
    Max,
    And,
    Or,
    Xor,
    MinLoc,
    MaxLoc,
}

/// The id of a built-in pair of type and operator. Other crates can neither name nor make one.
pub struct BuiltIn(u16);

impl BuiltIn {
    const fn new<T: Sealed>(operator: Code) -> Self {
        Self(u16::from_be_bytes([T::CODE, operator as u8]))
    }
}

/// Names `O` on `T` to other members, which may be other programs. Built-in pairs are below 2^16,
/// and all others have the top bit set.
#[inline]
pub fn id<T: Element, O: Operator<T>>() -> u32 {
    match O::BUILT_IN {
        Some(BuiltIn(id)) => id.into(),
        None => {
            let operator = const {
                let size = hash(FNV_BASIS, &(size_of::<T>() as u64).to_le_bytes());
                hash(hash(size, O::NAME.as_bytes()), &[O::COMMUTATIVE as u8])
            };
            hash_without_paths(operator, std::any::type_name::<T>()) | 1 << 31
        }
    }
}

const FNV_BASIS: u32 = 0x811c_9dc5;

#[inline(always)]
const fn mix(state: u32, byte: u8) -> u32 {
    (state ^ byte as u32).wrapping_mul(0x0100_0193)
}

/// FNV-1a, which can run at compile time.
const fn hash(mut state: u32, mut bytes: &[u8]) -> u32 {
    while let [byte, rest @ ..] = bytes {
        (state, bytes) = (mix(state, *byte), rest);
    }
    state
}

/// Hashes `a::Pair<b::c::Point, u8>` as `Pair<Point, u8>`.
///
/// The name is a constant, and in this form the compiler works the hash out.
#[inline(always)]
fn hash_without_paths(mut state: u32, name: &str) -> u32 {
    let mut before_word = state;
    for &byte in name.as_bytes() {
        state = if byte == b':' { before_word } else { mix(state, byte) };
        if matches!(byte, b'<' | b'>' | b'[' | b']' | b'(' | b')' | b';' | b',' | b' ') {
            before_word = state;
        }
    }
    state
}
