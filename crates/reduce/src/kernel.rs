//! The fold: one pass that loads every source and stores to every sink, a cache line at a time.

use std::ops::Range;

use verbcast_fabric::{Sink, Source, Stores};

use crate::{Element, Operator};

const LINE_BYTES: usize = 64;

/// A [`Kernel`](verbcast_schedule::engine::Kernel). Views need no alignment.
pub(crate) fn fold<T: Element, O: Operator<T>>(
    sources: &[Source<'_>],
    sinks: &[Sink<'_>],
    stores: Stores,
) -> bool {
    // A small allreduce comes this way, and has no time for loops over the views.
    match (sources, sinks) {
        (&[a, b], &[x]) if a.len() < LINE_BYTES => fold_views::<T, O>(&[a, b], &[x], stores),
        _ => fold_any::<T, O>(sources, sinks, stores),
    }
    true
}

#[inline(never)]
fn fold_any<T: Element, O: Operator<T>>(
    sources: &[Source<'_>],
    sinks: &[Sink<'_>],
    stores: Stores,
) {
    fold_views::<T, O>(sources, sinks, stores);
}

#[inline(always)]
fn fold_views<T: Element, O: Operator<T>>(
    sources: &[Source<'_>],
    sinks: &[Sink<'_>],
    stores: Stores,
) {
    const {
        assert!(size_of::<T::Line>() == LINE_BYTES && LINE_BYTES.is_multiple_of(size_of::<T>()));
    }
    let len = sources[0].len();
    let same_len =
        sources.iter().all(|it| it.len() == len) && sinks.iter().all(|it| it.source().len() == len);
    assert!(same_len && len.is_multiple_of(size_of::<T>()));
    let lines = len - len % LINE_BYTES;
    if lines != 0 {
        // SAFETY: every view has `lines` bytes or more.
        unsafe { fold_lines::<T, O>(sources, sinks, lines, stores) };
    }
    // SAFETY: every view has `len` bytes, and both ends are whole elements.
    unsafe {
        sweep(sources, sinks, lines..len, O::apply, |to, element: T| {
            to.cast::<T>().write_unaligned(element)
        })
    };
}

/// # Safety
/// `len` is whole lines, and every view has at least that many bytes.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
unsafe fn fold_lines<T: Element, O: Operator<T>>(
    sources: &[Source<'_>],
    sinks: &[Sink<'_>],
    len: usize,
    stores: Stores,
) {
    let streams = stores == Stores::Streaming
        && sinks.iter().all(|sink| sink.as_ptr().addr().is_multiple_of(16));
    // SAFETY: the caller's promise. Arrays for the common counts keep the pointers in registers.
    unsafe {
        match (sources, sinks) {
            (&[a, b], &[x]) => lines::<T, O>(&[a, b], &[x], len, streams),
            (&[a, b], &[x, y]) => lines::<T, O>(&[a, b], &[x, y], len, streams),
            _ => lines::<T, O>(sources, sinks, len, streams),
        }
    }
}

/// # Safety
/// As for [`fold_lines`]; with `streams`, every sink is aligned to 16.
#[inline(always)]
unsafe fn lines<T: Element, O: Operator<T>>(
    sources: &[Source<'_>],
    sinks: &[Sink<'_>],
    len: usize,
    streams: bool,
) {
    let apply = |mut left: T::Line, right: T::Line| {
        left.as_mut()
            .iter_mut()
            .zip(right.as_ref())
            .for_each(|(left, right)| *left = O::apply(*left, *right));
        left
    };
    // SAFETY: the caller's promise, and the fence follows the streaming stores.
    unsafe {
        if streams {
            sweep(sources, sinks, 0..len, apply, |to, line| {
                Stores::stream(to, bytemuck::cast(line))
            });
            Stores::fence();
        } else {
            sweep(sources, sinks, 0..len, apply, |to, line| {
                to.cast::<T::Line>().write_unaligned(line)
            });
        }
    }
}

/// Folds `range` in units of `U`. All loads of a unit precede its stores, so a sink may be a source.
///
/// # Safety
/// `range` is whole units, and lies within every view.
#[inline(always)]
unsafe fn sweep<U: bytemuck::Pod>(
    sources: &[Source<'_>],
    sinks: &[Sink<'_>],
    range: Range<usize>,
    apply: impl Fn(U, U) -> U,
    store: impl Fn(*mut u8, U),
) {
    let mut at = range.start;
    while at < range.end {
        // SAFETY: the unit lies within the view, and any bytes are a `U`.
        let load =
            |source: &Source<'_>| unsafe { source.as_ptr().add(at).cast::<U>().read_unaligned() };
        let mut value = load(&sources[0]);
        for source in &sources[1..] {
            value = apply(value, load(source));
        }
        for sink in sinks {
            store(sink.as_ptr().wrapping_add(at), value);
        }
        at += size_of::<U>();
    }
}
