//! The fold: one pass that loads every source and stores to every sink, a cache line at a time.

mod isa;
mod line;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use isa::Isa;
pub use line::Line;
use verbcast_fabric::{Sink, Source, Stores};

use crate::{Element, Operator};

const LINE_BYTES: usize = size_of::<Line>();

/// The [`Kernel`](verbcast_schedule::engine::Kernel) of `O` on `T`. Views need no alignment.
///
/// # Panics
/// Unless all views have one length, which is whole elements.
pub fn fold<T: Element, O: Operator<T>>(
    sources: &[Source<'_>],
    sinks: &[Sink<'_>],
    stores: Stores,
) -> bool {
    // A small allreduce comes this way, and has no time for loops over the views.
    match (sources, sinks) {
        (&[a, b], &[x]) if a.len() < LINE_BYTES => fold_views::<T, O>(&[a, b], &[x], None),
        _ => fold_any::<T, O>(sources, sinks, stores, Isa::best()),
    }
}

#[inline(never)]
fn fold_any<T: Element, O: Operator<T>>(
    sources: &[Source<'_>],
    sinks: &[Sink<'_>],
    stores: Stores,
    isa: Isa,
) -> bool {
    fold_views::<T, O>(sources, sinks, Some((isa, stores)))
}

/// Folds whole lines as `lines` says, and the rest element by element.
#[inline(always)]
fn fold_views<T: Element, O: Operator<T>>(
    sources: &[Source<'_>],
    sinks: &[Sink<'_>],
    lines: Option<(Isa, Stores)>,
) -> bool {
    const { assert!(size_of::<T>() != 0, "a type without bytes cannot be reduced") };
    let len = sources[0].len();
    let same_len =
        sources.iter().all(|it| it.len() == len) && sinks.iter().all(|it| it.source().len() == len);
    assert!(same_len && len.is_multiple_of(size_of::<T>()));
    guard::<T, O>(
        #[inline(always)]
        || {
            let mut done = 0;
            if const { LINE_BYTES.is_multiple_of(size_of::<T>()) }
                && let Some((isa, stores)) = lines
                && len >= LINE_BYTES
            {
                done = len - len % LINE_BYTES;
                // SAFETY: every view has `done` bytes or more.
                unsafe { isa.fold_lines::<T, O>(sources, sinks, done, stores) };
            }
            // SAFETY: every view has `len` bytes, and both ends are whole elements.
            unsafe {
                sweep(sources, sinks, done..len, O::apply, |to, element: T| {
                    to.cast::<T>().write_unaligned(element)
                })
            };
        },
    )
}

/// Runs `work`, and says whether the operator got through it without a panic.
#[inline(always)]
fn guard<T: Element, O: Operator<T>>(work: impl FnOnce()) -> bool {
    if const { O::BUILT_IN.is_some() } {
        work();
        return true;
    }
    // The panic may have come between streaming stores and their fence.
    catch_unwind(AssertUnwindSafe(work)).inspect_err(|_| Stores::fence()).is_ok()
}

/// The loop that is compiled for each instruction set.
///
/// # Safety
/// `len` is whole lines, and every view has at least that many bytes.
#[inline(always)]
unsafe fn fold_lines<T: Element, O: Operator<T>>(
    isa: Isa,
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
            (&[a, b], &[x]) => lines::<T, O>(isa, &[a, b], &[x], len, streams),
            (&[a, b], &[x, y]) => lines::<T, O>(isa, &[a, b], &[x, y], len, streams),
            _ => lines::<T, O>(isa, sources, sinks, len, streams),
        }
    }
    if streams {
        Stores::fence();
    }
}

/// # Safety
/// As for [`fold_lines`]; with `streams`, every sink is aligned to 16, and a fence follows.
#[inline(always)]
unsafe fn lines<T: Element, O: Operator<T>>(
    isa: Isa,
    sources: &[Source<'_>],
    sinks: &[Sink<'_>],
    len: usize,
    streams: bool,
) {
    // SAFETY: the caller's promise.
    unsafe {
        sweep(
            sources,
            sinks,
            0..len,
            #[inline(always)]
            |left, right| O::apply_lines(left, right, isa),
            #[inline(always)]
            |to, line: Line| match streams {
                true => Stores::stream(to, bytemuck::cast(line)),
                false => to.cast::<Line>().write_unaligned(line),
            },
        );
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
