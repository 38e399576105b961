//! The built-in operators on integers.

macro_rules! integers {
    ($($t:ty),*) => {$(
        built_in!(Sum for $t, $t, 0, |left, right| left.wrapping_add(right));
        built_in!(Product for $t, $t, 1, |left, right| left.wrapping_mul(right));
        built_in!(Min for $t, $t, <$t>::MAX, |left, right| left.min(right));
        built_in!(Max for $t, $t, <$t>::MIN, |left, right| left.max(right));
        built_in!(And for $t, $t, !0, |left, right| left & right);
        built_in!(Or for $t, $t, 0, |left, right| left | right);
        built_in!(Xor for $t, $t, 0, |left, right| left ^ right);
    )*};
}

integers!(u8, u16, u32, u64, i8, i16, i32, i64);
