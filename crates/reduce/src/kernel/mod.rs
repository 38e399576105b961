//! The fold: one pass that loads every source and stores to every sink, a cache line at a time.

mod isa;
mod line;
#[cfg(test)]
mod tests;

use std::hint::black_box;
use std::iter::repeat;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use isa::Isa;
pub(crate) use isa::{GREATEST, LEAST};
pub use line::Line;
use verbcast_fabric::{Caches, Sink, Source, Stores};

use crate::{Element, Operator, Or};

const LINE_BYTES: usize = size_of::<Line>();
/// How far ahead a fold asks for lines. The processor's own guesses stop at each page.
const AHEAD_BYTES: usize = 2048;

/// The [`Kernel`](verbcast_schedule::engine::Kernel) of `O` on `T`. Views need no alignment.
///
/// # Panics
/// Unless there are a source and a sink or more, all of one length, which is whole elements.
pub fn fold<T: Element, O: Operator<T>>(
    sources: &[Source<'_>],
    sinks: &[Sink<'_>],
    stores: Stores,
) -> bool {
    // A small allreduce comes this way, and has no time for loops over the views.
    match (sources, sinks) {
        (&[a, b], &[x]) if a.len() < LINE_BYTES => {
            let len = common_len::<T>(&[a, b], &[x]);
            // SAFETY: every view has `len` bytes, which are whole elements.
            guard::<T, O>(|| unsafe { fold_elements::<T, O>(&[a, b], &[x], 0..len) })
        }
        ([_], _) => copy(sources, sinks, stores),
        _ => fold_any::<T, O>(sources, sinks, stores, Isa::best()),
    }
}

/// The kernel of a call that folds nothing. It too stores to all sinks in one pass.
pub(crate) fn copy(sources: &[Source<'_>], sinks: &[Sink<'_>], stores: Stores) -> bool {
    fold_any::<u8, Or>(&[sources[0]; 2], sinks, stores, Isa::best())
}

/// Folds whole lines in vectors, and the elements before and after them one by one.
#[inline(never)]
fn fold_any<T: Element, O: Operator<T>>(
    sources: &[Source<'_>],
    sinks: &[Sink<'_>],
    stores: Stores,
    isa: Isa,
) -> bool {
    if const { !LINE_BYTES.is_multiple_of(size_of::<T>()) } {
        // LLVM passes poison for unused arguments, and across codegen units has then taken the call
        // for unreachable (Rust 1.90 and 1.94, on Arm).
        black_box((stores, isa));
    }
    let len = common_len::<T>(sources, sinks);
    let (lines, stores) = whole_lines(sinks, len, size_of::<T>(), stores);
    // SAFETY: every view has `len` bytes, and all these ranges start and end between elements.
    // `whole_lines` has checked the alignment for streaming, and the fence follows.
    let folded = guard::<T, O>(|| unsafe {
        if const { LINE_BYTES.is_multiple_of(size_of::<T>()) } && !lines.is_empty() {
            isa.fold_lines::<T, O>(sources, sinks, lines.clone(), stores);
        }
        for rest in [0..lines.start, lines.end..len] {
            fold_elements::<T, O>(sources, sinks, rest);
        }
    });
    if stores != Stores::Cached {
        Stores::fence();
    }
    folded
}

#[inline(always)]
fn common_len<T>(sources: &[Source<'_>], sinks: &[Sink<'_>]) -> usize {
    const { assert!(size_of::<T>() != 0, "a type without bytes cannot be reduced") };
    let len = sources[0].len();
    let same_len =
        sources.iter().all(|it| it.len() == len) && sinks.iter().all(|it| it.source().len() == len);
    assert!(same_len && len.is_multiple_of(size_of::<T>()));
    len
}

/// The part of the views to fold by lines, and how it can be stored. Streaming takes aligned
/// lines, so the part then starts where every sink that streams has one, if an element starts there.
#[inline]
fn whole_lines(
    sinks: &[Sink<'_>],
    len: usize,
    element_bytes: usize,
    stores: Stores,
) -> (Range<usize>, Stores) {
    if !LINE_BYTES.is_multiple_of(element_bytes) {
        return (0..0, Stores::Cached);
    }
    let head = |sink: &Sink<'_>| sink.as_ptr().addr().wrapping_neg() % LINE_BYTES;
    let aligned = |sinks: &[Sink<'_>]| {
        sinks.first().map(head).filter(|&start| {
            start <= len
                && start.is_multiple_of(element_bytes)
                && sinks.iter().all(|sink| head(sink) == start)
        })
    };
    let all = || aligned(sinks).map(|start| (start, Stores::Streaming));
    let others = || aligned(sinks.get(1..)?).map(|start| (start, Stores::Mixed));
    let found = match stores {
        Stores::Cached => None,
        // The first may be a slice, which need not be aligned as the pool's memory is.
        Stores::Streaming => all().or_else(others),
        Stores::Mixed => others(),
    };
    let (start, stores) = found.unwrap_or((0, Stores::Cached));
    (start..len - (len - start) % LINE_BYTES, stores)
}

/// Whether the sinks that stream lie so that their lines had better be folded from the last on.
#[inline(never)]
fn goes_backwards(sources: &[Source<'_>], sinks: &[Sink<'_>], stores: Stores) -> bool {
    let streamed = &sinks[usize::from(stores == Stores::Mixed)..];
    let pairs = |sink: &Sink<'_>| sources.iter().map(|it| it.as_ptr()).zip(repeat(sink.as_ptr()));
    Stores::go_backwards(streamed.iter().flat_map(pairs))
}

/// The offsets of a fold's units: from `first` by `step`s, which may wrap, until just before `end`.
#[derive(Clone, Copy)]
struct Walk {
    first: usize,
    end: usize,
    step: usize,
}

/// Runs `work`, and says whether the operator got through it without a panic.
#[inline(always)]
fn guard<T: Element, O: Operator<T>>(work: impl FnOnce()) -> bool {
    if const { O::BUILT_IN.is_some() } {
        work();
        return true;
    }
    catch_unwind(AssertUnwindSafe(work)).is_ok()
}

/// # Safety
/// `range` is whole elements, and lies within every view.
#[inline(always)]
unsafe fn fold_elements<T: Element, O: Operator<T>>(
    sources: &[Source<'_>],
    sinks: &[Sink<'_>],
    range: Range<usize>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        sweep(
            sources,
            split(sinks),
            Walk { first: range.start, end: range.end, step: size_of::<T>() },
            |_| (),
            O::apply,
            |to, it, _| to.cast::<T>().write_unaligned(it),
        )
    }
}

/// The loop that is compiled for each instruction set.
///
/// # Safety
/// `range` is one whole line or more, and lies within every view. Those are aligned in every sink that
/// streams, and a fence follows.
#[inline(always)]
unsafe fn fold_lines<T: Element, O: Operator<T>>(
    isa: Isa,
    sources: &[Source<'_>],
    sinks: &[Sink<'_>],
    range: Range<usize>,
    stores: Stores,
) {
    let (last_sink, last_line) = (sinks[sinks.len() - 1], range.end - LINE_BYTES);
    let inputs = [sources[0], sources[1]];
    let walk = if stores != Stores::Cached && goes_backwards(sources, sinks, stores) {
        let step = LINE_BYTES.wrapping_neg();
        Walk { first: last_line, end: range.start.wrapping_add(step), step }
    } else {
        Walk { first: range.start, end: range.end, step: LINE_BYTES }
    };
    let ahead = walk.step.wrapping_mul(AHEAD_BYTES / LINE_BYTES);
    // A macro, because only a closure that is an argument can be told to inline.
    macro_rules! sweep_lines {
        ($sources:expr, $sinks:expr) => {
            sweep(
                $sources,
                $sinks,
                walk,
                #[inline(always)]
                |at| match stores {
                    // A peer's sink is last, and stores take its lines only one by one. Those past
                    // the end may be in the peer's use.
                    Stores::Cached => Caches::prefetch(
                        last_sink.as_ptr().wrapping_add(last_line.min(at + AHEAD_BYTES)),
                        true,
                    ),
                    Stores::Streaming => {
                        for input in inputs {
                            Caches::prefetch(
                                input.as_ptr().wrapping_add(ahead).wrapping_add(at),
                                false,
                            )
                        }
                    }
                    Stores::Mixed => {}
                },
                #[inline(always)]
                |left, right| O::apply_lines(left, right, isa),
                #[inline(always)]
                |to, line: Line, is_first| match (stores, is_first) {
                    (Stores::Cached, _) | (Stores::Mixed, true) => {
                        to.cast::<Line>().write_unaligned(line)
                    }
                    _ => isa.stream(to, line),
                },
            )
        };
    }
    // SAFETY: the caller's promise. The commonest counts get a loop with no others inside it.
    unsafe {
        match (sources, sinks) {
            (&[a, b], &[x] | &[x, _]) => sweep_lines!(&[a, b], (x, sinks.get(1).copied())),
            _ => sweep_lines!(sources, split(sinks)),
        }
    }
}

#[inline(always)]
fn split<'a>(sinks: &[Sink<'a>]) -> (Sink<'a>, impl Iterator<Item = Sink<'a>> + Clone) {
    (sinks[0], sinks[1..].iter().copied())
}

/// Folds units of `U`. All loads of a unit precede its stores, so a sink may be a source.
/// `store` is told whether it has the first sink.
///
/// The views that every fold has stay in registers. `black_box` keeps the compiler from unrolling
/// the short loops over the others.
///
/// # Safety
/// The walk reaches its end, and each unit on it lies within every view.
#[inline(always)]
unsafe fn sweep<'a, U: bytemuck::Pod>(
    sources: &[Source<'_>],
    (sink, more_sinks): (Sink<'a>, impl IntoIterator<Item = Sink<'a>> + Clone),
    Walk { first: mut at, end, step }: Walk,
    look_ahead: impl Fn(usize),
    apply: impl Fn(U, U) -> U,
    store: impl Fn(*mut u8, U, bool),
) {
    let &[first, second, ref more_sources @ ..] = sources else {
        panic!("a fold needs two sources")
    };
    while at != end {
        // SAFETY: the unit lies within the view, and any bytes are a `U`.
        let load =
            |source: Source<'_>| unsafe { source.as_ptr().add(at).cast::<U>().read_unaligned() };
        look_ahead(at);
        let mut value = apply(load(first), load(second));
        for &source in more_sources {
            black_box(());
            value = apply(value, load(source));
        }
        store(sink.as_ptr().wrapping_add(at), value, true);
        for sink in more_sinks.clone() {
            black_box(());
            store(sink.as_ptr().wrapping_add(at), value, false);
        }
        at = at.wrapping_add(step);
    }
}
