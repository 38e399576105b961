//! What the built-in operators should give, worked out on bit patterns and with none of their code.

use std::cmp::Ordering;

use fastrand::Rng;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Unsigned,
    Signed,
    /// With this many bits of fraction.
    Float(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub kind: Kind,
    pub bits: u32,
}

impl Format {
    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    fn sign(self) -> u64 {
        1 << (self.bits - 1)
    }

    fn infinity(self, fraction: u32) -> u64 {
        (self.sign() - 1) >> fraction << fraction
    }

    /// Bits that are often extreme, zero, subnormal or NaN, and often close to the last ones.
    pub fn pick(self, rng: &mut Rng, last: u64) -> u64 {
        let fraction = if let Kind::Float(fraction) = self.kind { fraction } else { 0 };
        let (infinity, near) = (self.infinity(fraction), rng.u64(..) >> rng.u32(40..64));
        let bits = match rng.u8(..12) {
            0 => 0,
            1 => infinity,
            2 => infinity ^ near,
            3 => infinity - 1,
            4 => near,
            5 => last,
            6 => last ^ near,
            7 | 8 => last ^ rng.u64(..8 << fraction),
            _ => rng.u64(..),
        };
        (bits ^ if rng.bool() { self.sign() } else { 0 }) & self.mask()
    }

    /// The value of a positive pattern, taking infinity for the next power of two.
    fn magnitude(self, bits: u64, fraction: u32) -> f64 {
        let bias = (self.infinity(fraction) >> fraction) as i32 / 2;
        let (exponent, digits) = ((bits >> fraction) as i32, bits % (1 << fraction));
        let digits = if exponent == 0 { digits } else { digits + (1 << fraction) };
        digits as f64
            * f64::from_bits(((exponent.max(1) - bias - fraction as i32 + 1023) as u64) << 52)
    }

    fn decode(self, bits: u64, fraction: u32) -> f64 {
        let magnitude = match (bits & !self.sign()).cmp(&self.infinity(fraction)) {
            _ if self.bits == 64 => return f64::from_bits(bits),
            Ordering::Less => self.magnitude(bits & !self.sign(), fraction),
            Ordering::Equal => f64::INFINITY,
            Ordering::Greater => f64::NAN,
        };
        if bits & self.sign() == 0 { magnitude } else { -magnitude }
    }

    /// The nearest pattern, and of two the even one.
    fn encode(self, value: f64, fraction: u32) -> u64 {
        if value.is_nan() {
            return self.infinity(fraction) | 1 << (fraction - 1);
        } else if self.bits == 64 {
            return value.to_bits();
        }
        let (mut low, mut high) = (0, self.infinity(fraction));
        while high - low > 1 {
            let middle = (low + high) / 2;
            *if self.magnitude(middle, fraction) <= value.abs() { &mut low } else { &mut high } =
                middle;
        }
        let between = (self.magnitude(low, fraction) + self.magnitude(high, fraction)) / 2.0;
        let nearest = match value.abs().total_cmp(&between) {
            Ordering::Less => low,
            Ordering::Equal => low + low % 2,
            Ordering::Greater => high,
        };
        nearest | if value.is_sign_negative() { self.sign() } else { 0 }
    }

    pub fn apply(self, operator: &str, left: u64, right: u64) -> u64 {
        if let Kind::Float(fraction) = self.kind {
            let [a, b] = [left, right].map(|bits| self.decode(bits, fraction));
            let value = match operator {
                _ if a.is_nan() || b.is_nan() => f64::NAN,
                "Sum" => a + b,
                "Product" => a * b,
                "Min" => std::cmp::min_by(a, b, f64::total_cmp),
                "Max" => std::cmp::max_by(a, b, f64::total_cmp),
                other => panic!("{other} is not for floats"),
            };
            return self.encode(value, fraction);
        }
        let [a, b] = [left, right].map(|bits| match self.kind {
            Kind::Signed if bits >= self.sign() => i128::from(bits) - (1 << self.bits),
            _ => i128::from(bits),
        });
        let value = match operator {
            "Sum" => a + b,
            "Product" => a.wrapping_mul(b),
            "Min" => a.min(b),
            "Max" => a.max(b),
            "And" => a & b,
            "Or" => a | b,
            "Xor" => a ^ b,
            other => panic!("{other} is not for integers"),
        };
        value as u64 & self.mask()
    }

    /// Folds values with locations all at once: the extreme value, and the first place of it.
    pub fn locate(self, operator: &str, pairs: &[[u64; 2]]) -> [u64; 2] {
        let values = pairs.iter().map(|&[value, _]| value);
        let best = values.reduce(|a, b| self.apply(operator, a, b)).unwrap();
        let is_best = |value| match self.kind {
            Kind::Float(fraction) if self.decode(value, fraction).is_nan() => true,
            _ => value == best,
        };
        [best, pairs.iter().filter(|pair| is_best(pair[0])).map(|pair| pair[1]).min().unwrap()]
    }
}
