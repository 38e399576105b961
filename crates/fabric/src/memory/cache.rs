//! This machine's caches: their sizes, and fetching lines into them.

use std::sync::LazyLock;

/// A shorter copy does not make up for the start of a string instruction.
const OVERWRITTEN_BYTES: usize = 2 << 10;

/// A cache, and how many cores share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Cache {
    bytes: usize,
    cores: usize,
}

/// The sizes that decide how memory is best copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caches {
    /// The one before the last, which as a rule is a core's own.
    own: Cache,
    last: Cache,
}

static LISTED: LazyLock<Caches> = LazyLock::new(|| {
    Caches::among((0..).map_while(|index| {
        let folder = format!("/sys/devices/system/cpu/cpu0/cache/index{index}");
        let read = |name| std::fs::read_to_string(format!("{folder}/{name}")).ok();
        Cache::parse(&read("size")?, &read("shared_cpu_map")?)
    }))
});

impl Cache {
    /// From a size such as `512K`, and a hexadecimal mask of cores.
    fn parse(size: &str, mask: &str) -> Option<Self> {
        let bytes = size.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10;
        let digits = mask.chars().filter_map(|digit| digit.to_digit(16));
        Some(Self { bytes, cores: digits.map(u32::count_ones).sum::<u32>().max(1) as usize })
    }
}

impl Caches {
    /// Those that Linux lists. Where it lists none, those of a usual server.
    pub fn here() -> Self {
        *LISTED
    }

    fn among(all: impl Iterator<Item = Cache>) -> Self {
        let mut all: Vec<_> = all.collect();
        all.sort_unstable();
        let last = all.pop().unwrap_or(Cache { bytes: 32 << 20, cores: 8 });
        Self { last, own: all.pop().unwrap_or(Cache { bytes: 1 << 20, cores: 1 }) }
    }

    /// Whether it pays to keep an operation in the cache that touches `bytes` at each of so many
    /// `members`. Up to half as much again as fits, enough lines still hit.
    pub(super) fn hold(self, bytes: usize, members: usize) -> bool {
        let Cache { bytes: room, cores } = self.last;
        bytes.saturating_mul(members.clamp(1, cores)) <= room + room / 2
    }

    /// How much memory to go through before any is used again, where one core writes what another
    /// reads. By then a line has left the reader's own cache, from which it would be slow to take
    /// back, and is still in the one that they share. Work that `touches` more than a core's cache
    /// holds needs no lap, as it drives the lines out by itself.
    pub fn lap_bytes(self, touches: usize) -> usize {
        let lap = (3 * self.own.bytes).min(self.last.bytes / self.last.cores / 2);
        if touches > self.own.bytes { 0 } else { lap }
    }

    /// Whether a copy of `len` bytes replaces lines without fetching them from the core that has them.
    ///
    /// `rep movsb` does, but is slow to read another core's lines up to Zen 4. No flag tells of that,
    /// so one that came with Zen 5 stands in.
    #[inline]
    pub fn overwrites(len: usize) -> bool {
        #[cfg(target_arch = "x86_64")]
        let can = || is_x86_feature_detected!("ermsb") && is_x86_feature_detected!("avxvnni");
        #[cfg(not(target_arch = "x86_64"))]
        let can = || false;
        len >= OVERWRITTEN_BYTES && can()
    }

    /// Whether work that `touches` so much stays near enough to its core for a second copy to be cheap.
    pub fn affords_copy(self, touches: usize) -> bool {
        touches <= 4 * self.own.bytes
    }

    /// Starts to bring a line into this core's cache, and with `to_write` out of all others.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub fn prefetch(line: *const u8, to_write: bool) {
        // SAFETY: a prefetch changes no memory and never faults, and processors that lack one ignore it.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            use std::arch::{asm, x86_64 as x86};
            match to_write {
                true => {
                    asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
                }
                false => x86::_mm_prefetch::<{ x86::_MM_HINT_T0 }>(line.cast()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn caches(last: &str, mask: &str) -> Caches {
        let listed = [("32K\n", "1\n"), ("32K\n", "1\n"), ("1024K\n", "1\n"), (last, mask)];
        Caches::among(listed.into_iter().map(|(size, mask)| Cache::parse(size, mask).unwrap()))
    }

    #[test]
    fn only_the_members_that_can_share_a_cache_count_against_it() {
        let caches = caches("32768K\n", "00000000,000f000f\n");
        assert_eq!(caches.last, Cache { bytes: 32 << 20, cores: 8 });
        for (members, most) in [(1, 48 << 20), (2, 24 << 20), (8, 6 << 20), (500, 6 << 20)] {
            assert!(caches.hold(most, members) && !caches.hold(most + 1, members));
        }
    }

    #[test]
    fn a_lap_outlasts_a_cores_own_cache_within_its_share_of_the_last() {
        assert_eq!(caches("32768K", "3").lap_bytes(1 << 20), 3 << 20);
        assert_eq!(caches("32768K", "3").lap_bytes(2 << 20), 0);
        assert_eq!(caches("32768K", "ff").lap_bytes(1), 2 << 20);
        assert_eq!(Caches::among([].into_iter()).lap_bytes(1), 2 << 20);
    }
}
