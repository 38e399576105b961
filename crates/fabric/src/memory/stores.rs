//! Storing through the cache or past it, and which is faster on this machine.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;

use super::Caches;

/// A processor tells loads from earlier stores by so much of their addresses at first.
const COMPARED_BYTES: usize = 4096;
/// A loop's streaming stores are still under way when it has gone on by this much.
const PENDING_BYTES: usize = 768;

/// How a copy or a fold stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// Through the cache.
    Cached,
    /// Past the cache, which spares reading each line first. Faster once the data cannot stay there.
    Streaming,
    /// A fold's first sink through the cache, and the others past it. A copy has only the first.
    Mixed,
}

impl Stores {
    /// The faster kind for an operation that touches `bytes` at each of so many `members` of this host.
    pub fn for_work(bytes: usize, members: usize) -> Self {
        if Caches::here().hold(bytes, members) { Self::Cached } else { Self::Streaming }
    }

    /// Whether a loop that loads from each source and streams to each sink of these pairs had better
    /// start at their ends.
    ///
    /// A load waits for a pending store to the same place in any page. So where a sink lies just past
    /// a source, going forwards takes up to 13 times as long on Zen 3, and the same holds backwards.
    pub fn go_backwards(pairs: impl IntoIterator<Item = (*const u8, *mut u8)>) -> bool {
        let trails = |load: usize, store: usize| {
            isize::from((1..PENDING_BYTES).contains(&(store.wrapping_sub(load) % COMPARED_BYTES)))
        };
        let pairs = pairs.into_iter().map(|(source, sink)| (source.addr(), sink.addr()));
        pairs.map(|(source, sink)| trails(source, sink) - trails(sink, source)).sum::<isize>() > 0
    }

    /// Stores one cache line past the cache, where the processor can.
    ///
    /// # Safety
    /// `to` is aligned to 16 and valid for writing 64 bytes, and [`fence`](Self::fence) is called
    /// before anything else touches them.
    #[inline(always)]
    pub unsafe fn stream(to: *mut u8, line: [u8; 64]) {
        #[cfg(target_arch = "x86_64")]
        for (index, part) in bytemuck::cast::<_, [_; 4]>(line).into_iter().enumerate() {
            // SAFETY: the caller's promise; SSE2 is part of x86-64.
            unsafe { x86::_mm_stream_si128(to.add(16 * index).cast(), part) };
        }
        // SAFETY: the caller's promise.
        #[cfg(not(target_arch = "x86_64"))]
        unsafe {
            to.cast::<[u8; 64]>().write(line)
        };
    }

    /// Copies whole lines, and fences if they are streamed.
    ///
    /// # Safety
    /// Both are valid for so many lines and do not overlap, and `to` is aligned to a line.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub(super) unsafe fn copy_lines(
        self,
        from: *const [u8; 64],
        to: *mut [u8; 64],
        lines: usize,
        overwrites: bool,
    ) {
        // SAFETY: the caller's promise, and the processor has been asked for the instructions.
        unsafe {
            match self {
                // Its stores may land in any order, but all before any later one.
                #[cfg(target_arch = "x86_64")]
                Self::Cached | Self::Mixed if overwrites => std::arch::asm!(
                    "rep movsb",
                    inout("rsi") from => _,
                    inout("rdi") to => _,
                    inout("rcx") 64 * lines => _,
                    options(nostack, preserves_flags),
                ),
                #[cfg(target_arch = "x86_64")]
                _ if is_x86_feature_detected!("avx512f") => copy_avx512(from, to, lines, self),
                #[cfg(target_arch = "x86_64")]
                _ if is_x86_feature_detected!("avx") => copy_avx(from, to, lines, self),
                Self::Cached | Self::Mixed => to.copy_from_nonoverlapping(from, lines),
                Self::Streaming => {
                    (0..lines).for_each(|at| Self::stream(to.add(at).cast(), *from.add(at)))
                }
            }
        }
        if self == Self::Streaming {
            Self::fence();
        }
    }

    /// Orders streaming stores before an epoch word: a release store alone does not.
    #[inline]
    pub fn fence() {
        // SAFETY: SSE is part of x86-64.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            x86::_mm_sfence()
        };
    }
}

/// Defines a copy in the widest vectors, as a line that is stored in one piece leaves sooner. The C
/// library would use `rep movsb`, which pays only where it [overwrites](Caches::overwrites). On
/// Zen 3 it is ten times as slow if the sink lies just past the source within a page.
macro_rules! copy_in {
    ($name:ident, $feature:literal, $vector:ident, $stream:ident) => {
        /// # Safety
        /// As for [`Stores::copy_lines`], and a fence follows if it streams.
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = $feature)]
        unsafe fn $name(from: *const [u8; 64], to: *mut [u8; 64], lines: usize, how: Stores) {
            let is_backwards =
                how == Stores::Streaming && Stores::go_backwards([(from.cast(), to.cast())]);
            let (from, to) = (from.cast::<x86::$vector>(), to.cast::<x86::$vector>());
            let all = 0..lines * (64 / size_of::<x86::$vector>());
            // SAFETY: the caller's promise.
            unsafe {
                let load = |at: usize| from.add(at).read_unaligned();
                let stream = |at| x86::$stream(to.add(at), load(at));
                match how {
                    Stores::Streaming if is_backwards => all.rev().for_each(stream),
                    Stores::Streaming => all.for_each(stream),
                    // Volatile, or the compiler would make the loop a call to the C library.
                    _ => all.for_each(|at| to.add(at).write_volatile(load(at))),
                }
            }
        }
    };
}

copy_in!(copy_avx512, "avx512f", __m512i, _mm512_stream_si512);
copy_in!(copy_avx, "avx", __m256i, _mm256_stream_si256);

#[cfg(test)]
mod tests {
    use std::ptr::{without_provenance, without_provenance_mut};

    use super::*;

    #[test]
    fn a_loop_goes_backwards_where_that_spares_more_loads_a_wait() {
        let backwards = |gaps: &[isize]| {
            let sink = |&gap: &isize| without_provenance_mut((7usize << 20).strict_add_signed(gap));
            Stores::go_backwards(gaps.iter().map(|gap| (without_provenance(1 << 30), sink(gap))))
        };
        for gaps in [&[1][..], &[16], &[512], &[4096 + 64], &[64, 0], &[64, 128, -64]] {
            assert!(backwards(gaps), "{gaps:?}");
        }
        for gaps in [&[][..], &[0], &[-16], &[1024], &[4096], &[64, -64]] {
            assert!(!backwards(gaps), "{gaps:?}");
        }
    }
}
