//! Storing through the cache or past it, and which is faster on this machine.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;
use std::sync::LazyLock;

/// How a copy or a fold stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// Through the cache.
    Cached,
    /// Past the cache, which spares reading each line first. Faster once the data cannot stay there.
    Streaming,
}

/// A cache, and how many cores share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Cache {
    bytes: usize,
    cores: usize,
}

/// The largest that Linux lists. Where it lists none, that of a usual server.
static LAST_CACHE: LazyLock<Cache> = LazyLock::new(|| {
    let listed = (0..).map_while(|index| {
        let folder = format!("/sys/devices/system/cpu/cpu0/cache/index{index}");
        let read = |name| std::fs::read_to_string(format!("{folder}/{name}")).ok();
        Cache::parse(&read("size")?, &read("shared_cpu_map")?)
    });
    listed.max().unwrap_or(Cache { bytes: 32 << 20, cores: 8 })
});

impl Cache {
    /// From a size such as `512K`, and a hexadecimal mask of cores.
    fn parse(size: &str, mask: &str) -> Option<Self> {
        let bytes = size.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10;
        let digits = mask.chars().filter_map(|digit| digit.to_digit(16));
        Some(Self { bytes, cores: digits.map(u32::count_ones).sum::<u32>() as usize })
    }

    /// Up to half as much again as fits, enough lines still hit to make the cache worth it.
    fn stores(self, bytes: usize, members: usize) -> Stores {
        match bytes.saturating_mul(members.min(self.cores).max(1)) > self.bytes + self.bytes / 2 {
            true => Stores::Streaming,
            false => Stores::Cached,
        }
    }
}

impl Stores {
    /// The faster kind for an operation that touches `bytes` at each of so many `members` of this host.
    pub fn for_work(bytes: usize, members: usize) -> Self {
        LAST_CACHE.stores(bytes, members)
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

    /// Copies whole lines past the cache, and fences.
    ///
    /// # Safety
    /// Both are valid for so many lines and do not overlap, and `to` is aligned to a line.
    pub(super) unsafe fn stream_lines(from: *const [u8; 64], to: *mut [u8; 64], lines: usize) {
        // SAFETY: the caller's promise, and the processor has been asked for the instructions.
        unsafe {
            match () {
                #[cfg(target_arch = "x86_64")]
                () if is_x86_feature_detected!("avx512f") => stream_in_one_piece(from, to, lines),
                () => (0..lines).for_each(|at| Self::stream(to.add(at).cast(), *from.add(at))),
            }
        }
        Self::fence();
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

/// A line that is stored by one instruction leaves sooner than one that is put together.
///
/// # Safety
/// As for [`Stores::stream_lines`], and a fence follows.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
unsafe fn stream_in_one_piece(from: *const [u8; 64], to: *mut [u8; 64], lines: usize) {
    for at in 0..lines {
        // SAFETY: the caller's promise.
        unsafe {
            x86::_mm512_stream_si512(
                to.add(at).cast(),
                x86::_mm512_loadu_si512(from.add(at).cast()),
            )
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_members_that_can_share_a_cache_count_against_it() {
        let cache = Cache::parse("32768K\n", "00000000,000f000f\n").unwrap();
        assert_eq!(cache, Cache { bytes: 32 << 20, cores: 8 });
        for (members, most) in [(1, 48 << 20), (2, 24 << 20), (8, 6 << 20), (500, 6 << 20)] {
            assert_eq!(cache.stores(most, members), Stores::Cached);
            assert_eq!(cache.stores(most + 1, members), Stores::Streaming);
        }
    }
}
