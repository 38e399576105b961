//! Instruction sets: which the processor has, the fold compiled for each, and what
//! the compiler cannot do by itself: streaming stores, converting `f16`, and the extremes of floats.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;
use std::ops::Range;
use std::sync::LazyLock;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use verbcast_fabric::{Sink, Source, Stores};

use super::{Line, fold_lines};
use crate::{Element, Operator};

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(Level);

#[derive(Clone, Copy, Debug)]
enum Level {
    /// What the whole program is compiled for: at least NEON on 64-bit Arm, and SSE2 on x86-64.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// Defines `$name` as the fold for `$level`, and `$detect` as whether it can run here.
macro_rules! compile_for {
    ($level:ident, $name:ident, $detect:ident: $($feature:tt),*) => {
        #[cfg(target_arch = "x86_64")]
        #[inline]
        fn $detect() -> bool {
            $(is_x86_feature_detected!($feature))&&*
        }

        #[cfg(target_arch = "x86_64")]
        $(#[target_feature(enable = $feature)])*
        unsafe fn $name<T: Element, O: Operator<T>>(
            sources: &[Source<'_>],
            sinks: &[Sink<'_>],
            range: Range<usize>,
            stores: Stores,
        ) {
            // SAFETY: the caller's promise.
            unsafe { fold_lines::<T, O>(Isa(Level::$level), sources, sinks, range, stores) }
        }
    };
}

compile_for!(Avx2, fold_avx2, has_avx2: "avx2", "f16c");
compile_for!(Avx512, fold_avx512, has_avx512: "avx512f", "avx512bw", "avx512dq", "avx512vl");

/// What AVX-512's range instruction is to pick. Either takes -0 to be less than +0.
pub(crate) const LEAST: i32 = 0b0100;
pub(crate) const GREATEST: i32 = 0b0101;

/// Defines `$name`, which picks among the `$t`s of two lines as `apply` does.
macro_rules! extreme_of {
    ($name:ident, $t:ty: $range:ident, $compare:ident, $blend:ident, $splat:ident) => {
        #[inline(always)]
        pub(crate) fn $name<const PICK: i32>(
            self,
            a: Line,
            b: Line,
            apply: impl Fn($t, $t) -> $t,
        ) -> Line {
            match self.0 {
                // SAFETY: the level includes AVX-512F and DQ.
                #[cfg(target_arch = "x86_64")]
                Level::Avx512 => unsafe {
                    let nans = x86::$compare::<{ x86::_CMP_UNORD_Q }>(cast(a), cast(b));
                    cast(x86::$blend(
                        nans,
                        x86::$range::<PICK>(cast(a), cast(b)),
                        x86::$splat(<$t>::NAN),
                    ))
                },
                _ => a.zip(b, apply),
            }
        }
    };
}

impl Isa {
    extreme_of!(extreme_f32, f32: _mm512_range_ps, _mm512_cmp_ps_mask, _mm512_mask_blend_ps, _mm512_set1_ps);
    extreme_of!(extreme_f64, f64: _mm512_range_pd, _mm512_cmp_pd_mask, _mm512_mask_blend_pd, _mm512_set1_pd);

    /// All that this processor has, from the widest down.
    #[inline]
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            has_avx512().then_some(Level::Avx512),
            #[cfg(target_arch = "x86_64")]
            has_avx2().then_some(Level::Avx2),
            Some(Level::Baseline),
        ];
        levels.into_iter().flatten().map(Self)
    }

    #[inline]
    pub(super) fn best() -> Self {
        static BEST: LazyLock<Isa> =
            LazyLock::new(|| Isa::all().next().unwrap_or(Isa(Level::Baseline)));
        *BEST
    }

    /// # Safety
    /// As for [`fold_lines`].
    #[inline(always)]
    pub(super) unsafe fn fold_lines<T: Element, O: Operator<T>>(
        self,
        sources: &[Source<'_>],
        sinks: &[Sink<'_>],
        range: Range<usize>,
        stores: Stores,
    ) {
        // SAFETY: the caller's promise, and the processor has the instructions of any `Isa`.
        unsafe {
            match self.0 {
                Level::Baseline => fold_lines::<T, O>(self, sources, sinks, range, stores),
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 => fold_avx2::<T, O>(sources, sinks, range, stores),
                #[cfg(target_arch = "x86_64")]
                Level::Avx512 => fold_avx512::<T, O>(sources, sinks, range, stores),
            }
        }
    }

    /// Stores a line past the cache, in vectors as wide as those that computed it.
    ///
    /// # Safety
    /// As for [`Stores::stream`], and `to` is aligned to a line.
    #[inline(always)]
    pub(super) unsafe fn stream(self, to: *mut u8, line: Line) {
        // SAFETY: the caller's promise, and the processor has the instructions of any `Isa`.
        unsafe {
            match self.0 {
                Level::Baseline => Stores::stream(to, cast(line)),
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 => {
                    let [low, high] = cast::<_, [_; 2]>(line);
                    x86::_mm256_stream_si256(to.cast(), low);
                    x86::_mm256_stream_si256(to.add(32).cast(), high);
                }
                #[cfg(target_arch = "x86_64")]
                Level::Avx512 => x86::_mm512_stream_si512(to.cast(), cast(line)),
            }
        }
    }

    /// Converts a line of `f16` to two of `f32`.
    #[inline(always)]
    pub(crate) fn widen(self, line: Line) -> [Line; 2] {
        match self.0 {
            Level::Baseline => {
                let mut wide = [line; 2];
                cast_slice::<_, f16>(&[line]).convert_to_f32_slice(cast_slice_mut(&mut wide));
                wide
            }
            // SAFETY: the level includes F16C.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe {
                use x86::_mm256_cvtph_ps as widen;
                let [a, b, c, d] = cast::<_, [_; 4]>(line);
                cast([widen(a), widen(b), widen(c), widen(d)])
            },
            // SAFETY: the level includes AVX-512F.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe {
                let [a, b] = cast::<_, [_; 2]>(line);
                cast([x86::_mm512_cvtph_ps(a), x86::_mm512_cvtph_ps(b)])
            },
        }
    }

    /// Rounds two lines of `f32` to one of `f16`: to the nearest, and ties to even.
    #[inline(always)]
    pub(crate) fn narrow(self, wide: [Line; 2]) -> Line {
        match self.0 {
            Level::Baseline => {
                let mut line = [f16::ZERO; 32];
                line.convert_from_f32_slice(cast_slice(&wide));
                cast(line)
            }
            // SAFETY: the level includes F16C.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe {
                let narrow = x86::_mm256_cvtps_ph::<{ x86::_MM_FROUND_TO_NEAREST_INT }>;
                let [a, b, c, d] = cast::<_, [_; 4]>(wide);
                cast([narrow(a), narrow(b), narrow(c), narrow(d)])
            },
            // SAFETY: the level includes AVX-512F.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe {
                let narrow = x86::_mm512_cvtps_ph::<{ x86::_MM_FROUND_TO_NEAREST_INT }>;
                let [a, b] = cast::<_, [_; 2]>(wide);
                cast([narrow(a), narrow(b)])
            },
        }
    }
}
