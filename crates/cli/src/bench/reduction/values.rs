//! What members contribute, and what must come of it, for every type and operator.
//!
//! Values are whole numbers whose fold is exact in any order and bracketing. Where a type has too
//! few bits for all members to count in one element, they take turns from element to element.

use std::ops::Range;

use bytemuck::bytes_of;
use verbcast::{bf16, f16};

use super::{Fold, Operator, Type};

/// Vectors repeat after this many elements. It is a prime, so a misplaced block shows.
const PERIOD: usize = 1031;

/// A number, which an integer type cuts to its width, and the member that gave it.
#[derive(Clone, Copy)]
pub struct Value(i64, usize);

/// The values of one batch.
#[derive(Clone, Copy)]
pub struct Values {
    pub fold: Fold,
    pub members: usize,
    pub batch: u64,
}

impl Values {
    /// Of a float's significand.
    fn precision(self) -> Option<u32> {
        match self.fold.number {
            Type::F16 => Some(f16::MANTISSA_DIGITS),
            Type::Bf16 => Some(bf16::MANTISSA_DIGITS),
            Type::F32 => Some(f32::MANTISSA_DIGITS),
            Type::F64 => Some(f64::MANTISSA_DIGITS),
            _ => None,
        }
    }

    fn random(self, member: usize, index: usize) -> i64 {
        let seed = self.batch << 40 ^ (member as u64) << 16 ^ index as u64;
        (fastrand::Rng::with_seed(seed).u64(..) >> 1) as i64
    }

    /// For a minimum or maximum: one of the better 50 values, or of the worse 50.
    fn ordered(self, random: i64, wins: bool) -> i64 {
        let low = wins == matches!(self.fold.operator, Operator::Min | Operator::Minloc);
        let unsigned = matches!(self.fold.number, Type::U8 | Type::U16 | Type::U32 | Type::U64);
        random % 50 + if low { 0 } else { 50 } - if unsigned { 0 } else { 75 }
    }

    /// What a member gives out of its turn. Any number of these fold exactly.
    pub fn filler(self, member: usize, index: usize) -> Value {
        let random = self.random(member, index);
        let number = match (self.fold.operator, self.precision()) {
            (Operator::Sum, Some(_)) | (Operator::Or, _) => 0,
            (Operator::Product, Some(_)) | (Operator::And, _) => -1,
            // Odd, so that a product never comes to 0, and not 1.
            (Operator::Sum | Operator::Product | Operator::Xor, None) => random | 3,
            _ => self.ordered(random, false),
        };
        Value(number, member)
    }

    pub fn contribution(self, member: usize, index: usize) -> Value {
        let (random, bits) = (self.random(member, index), 8 * self.fold.number.bytes() as u64);
        let turn = (self.batch + (member + index) as u64) % self.members as u64;
        let own_bit = 1 << ((self.random(0, index) as u64 + turn) % bits);
        let (turns, number) = match (self.fold.operator, self.precision()) {
            (Operator::Sum, Some(precision)) => (1 << (precision - 4), 1 + random % 8),
            // The product stays within an f16's range.
            (Operator::Product, Some(_)) => (7, [2, -2, 4, -4][(random % 4) as usize]),
            (Operator::Sum | Operator::Product | Operator::Xor, None) => (0, 0),
            (Operator::Or, _) => (bits / 2, own_bit),
            (Operator::And, _) => (bits / 2, !own_bit),
            _ => (1, self.ordered(random, true)),
        };
        if turn < turns { Value(number, member) } else { self.filler(member, index) }
    }

    fn apply(self, left: Value, right: Value) -> Value {
        let (a, b) = (left.0, right.0);
        let number = match self.fold.operator {
            Operator::Sum => a.wrapping_add(b),
            Operator::Product => a.wrapping_mul(b),
            Operator::Min | Operator::Minloc => a.min(b),
            Operator::Max | Operator::Maxloc => a.max(b),
            Operator::And => a & b,
            Operator::Or => a | b,
            Operator::Xor => a ^ b,
        };
        Value(number, if number == a { left.1 } else { right.1 })
    }

    /// The fold of every member's contribution, and of its filler `fillers` times.
    pub fn result(self, index: usize, fillers: u64) -> Value {
        let all_of = |member| {
            let (mut all, mut power) =
                (self.contribution(member, index), self.filler(member, index));
            for bit in 0..u64::BITS - fillers.leading_zeros() {
                if fillers >> bit & 1 == 1 {
                    all = self.apply(all, power);
                }
                power = self.apply(power, power);
            }
            all
        };
        (1..self.members).map(all_of).fold(all_of(0), |left, right| self.apply(left, right))
    }

    /// These `bytes` of the vector that has `value` at each index.
    pub fn tile(self, bytes: &Range<usize>, value: impl Fn(usize) -> Value) -> Tile {
        let size = self.fold.element_bytes();
        let mut tile = vec![0; bytes.len().min(PERIOD * size)];
        for (element, index) in tile.chunks_mut(size).zip(bytes.start / size..) {
            let Value(number, member) = value(index % PERIOD);
            put(self.fold.number, number, element);
            if self.fold.is_located() {
                let location = if size == 16 { Type::U64 } else { Type::U32 };
                put(location, member as i64, &mut element[size / 2..]);
            }
        }
        Tile(tile)
    }
}

/// Writes a number at the start of `to`.
fn put(kind: Type, number: i64, to: &mut [u8]) {
    let mut put = |bytes: &[u8]| to[..bytes.len()].copy_from_slice(bytes);
    match kind {
        Type::U8 | Type::I8 => put(&[number as u8]),
        Type::U16 | Type::I16 => put(bytes_of(&(number as u16))),
        Type::U32 | Type::I32 => put(bytes_of(&(number as u32))),
        Type::U64 | Type::I64 => put(bytes_of(&number)),
        Type::F16 => put(bytes_of(&f16::from_f32(number as f32))),
        Type::Bf16 => put(bytes_of(&bf16::from_f32(number as f32))),
        Type::F32 => put(bytes_of(&(number as f32))),
        Type::F64 => put(bytes_of(&(number as f64))),
    }
}

/// The bytes that a vector repeats.
#[derive(Default)]
pub struct Tile(Vec<u8>);

impl Tile {
    pub fn fill(&self, vector: &mut [u8]) {
        for piece in vector.chunks_mut(self.0.len().max(1)) {
            piece.copy_from_slice(&self.0[..piece.len()]);
        }
    }

    pub fn matches(&self, vector: &[u8]) -> bool {
        vector.chunks(self.0.len().max(1)).all(|piece| self.0.starts_with(piece))
    }

    /// One that differs in every bit.
    pub fn inverted(&self) -> Self {
        Self(self.0.iter().map(|byte| !byte).collect())
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::{Pod, pod_read_unaligned};
    use verbcast::{And, Located, Max, MaxLoc, Min, MinLoc, Or, Product, Sum, Xor};

    use super::*;

    /// Folds with the library's operator, in a random order and bracketing.
    fn fold<T: Pod, O: verbcast::Operator<T>>(mut vectors: Vec<Vec<u8>>) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(vectors.len() as u64);
        while vectors.len() > 1 {
            let right = vectors.swap_remove(random.usize(..vectors.len()));
            let left = random.choice(&mut vectors).unwrap();
            for (a, b) in left.chunks_mut(size_of::<T>()).zip(right.chunks(size_of::<T>())) {
                let folded = O::apply(pod_read_unaligned(a), pod_read_unaligned(b));
                a.copy_from_slice(bytes_of(&folded));
            }
        }
        vectors.remove(0)
    }

    fn check<T: Pod, O: verbcast::Operator<T>>(number: Type, operator: Operator) {
        for members in [2, 7, 300] {
            let values = Values { fold: Fold { number, operator }, members, batch: 9 };
            let (bytes, case) = (0..300 * size_of::<T>(), (values.fold, members));
            let given = |values: Values, member| {
                values.tile(&bytes, |index| values.contribution(member, index)).0
            };
            let all: Vec<_> = (0..members).map(|member| given(values, member)).collect();
            let right = |fillers, vectors| {
                let expected = values.tile(&bytes, |index| values.result(index, fillers));
                expected.matches(&fold::<T, O>(vectors))
            };
            assert!(right(0, all.clone()), "{case:?}");
            let fillers =
                (0..5 * members).map(|at| values.tile(&bytes, |i| values.filler(at / 5, i)).0);
            assert!(right(5, fillers.chain(all.clone()).collect()), "{case:?}");
            let (first, others) = (&all[..1], &all[1..]);
            let stale = [given(Values { batch: 8, ..values }, 0)];
            assert!(!right(0, others.into()) && !right(0, [&stale, others].concat()), "{case:?}");
            // The other operators give the same if a contribution counts twice.
            if matches!(operator, Operator::Sum | Operator::Product | Operator::Xor) {
                assert!(!right(0, [first, &all].concat()), "{case:?}");
            }
        }
    }

    #[test]
    fn the_narrowest_types_fold_exactly_and_show_a_missing_stale_or_doubled_contribution() {
        check::<bf16, Sum>(Type::Bf16, Operator::Sum);
        check::<f16, Sum>(Type::F16, Operator::Sum);
        check::<f16, Product>(Type::F16, Operator::Product);
        check::<u8, Sum>(Type::U8, Operator::Sum);
        check::<i8, Product>(Type::I8, Operator::Product);
        check::<i8, Min>(Type::I8, Operator::Min);
        check::<u8, Max>(Type::U8, Operator::Max);
        check::<u8, And>(Type::U8, Operator::And);
        check::<i8, Or>(Type::I8, Operator::Or);
        check::<u8, Xor>(Type::U8, Operator::Xor);
        check::<Located<bf16>, MinLoc>(Type::Bf16, Operator::Minloc);
        check::<Located<u8>, MaxLoc>(Type::U8, Operator::Maxloc);
    }
}
