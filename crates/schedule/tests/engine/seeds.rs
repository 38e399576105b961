//! Runs a test on many seeds, and names the one that fails.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// `0..count`, or the range in `VERBCAST_SEEDS`.
pub fn seeds(count: u64) -> Range<u64> {
    std::env::var("VERBCAST_SEEDS").map_or(0..count, |range| {
        let (start, end) = range.split_once("..").expect("VERBCAST_SEEDS is a range such as 0..9");
        start.parse().unwrap()..end.parse().unwrap()
    })
}

/// Calls its function if it is dropped by a panic.
pub struct OnPanic<F: Fn()>(pub F);

impl<F: Fn()> Drop for OnPanic<F> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0();
        }
    }
}

/// Runs `test` on [`seeds`], on all cores.
pub fn for_seeds(count: u64, test: impl Fn(u64) + Sync) {
    let seeds = seeds(count);
    let next = AtomicU64::new(seeds.start);
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Relaxed)).filter(|it| seeds.contains(it)) {
            let _report = OnPanic(|| {
                next.store(seeds.end, Relaxed);
                eprintln!("to reproduce: VERBCAST_SEEDS={seed}..{}", seed + 1);
            });
            test(seed);
        }
    };
    let cores = std::thread::available_parallelism().unwrap().get();
    std::thread::scope(|scope| (0..cores).for_each(|_| _ = scope.spawn(work)));
}
