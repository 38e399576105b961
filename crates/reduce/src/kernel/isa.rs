//! Instruction sets: which the processor has, the fold compiled for each, and what
//! the compiler cannot do by itself: streaming stores, and converting `f16`.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;
use std::ops::Range;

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

impl Isa {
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

    pub(super) fn best() -> Self {
        Self::all().next().unwrap_or(Self(Level::Baseline))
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
