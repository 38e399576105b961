//! Each built-in kernel's bytes per second as a share of f32 sum's, with two sources and one sink.
//!
//!     cargo bench -p verbcast-reduce

use std::hint::black_box;
use std::time::Instant;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};
use verbcast_fabric::{Buffer, Pool, Sink, Source, Stores};
use verbcast_reduce::*;
use verbcast_schedule::engine::Kernel;

/// Three views of this size outgrow any first-level cache, and fit in a second level of 512 KiB.
const CACHED_BYTES: usize = 64 << 10;
/// Each view from memory is the next piece of this many bytes, so no cache has it any more.
const MEMORY_BYTES: usize = 256 << 20;
const SAMPLE_BYTES: usize = 4 << 20;
const PAIRS: usize = 15;
const OPERATORS: [&str; 9] =
    ["Sum", "Product", "Min", "Max", "And", "Or", "Xor", "MinLoc", "MaxLoc"];

struct Memory {
    views: [Buffer; 3],
    next: usize,
    /// Every sample of f32 sum, from cache and from memory.
    baseline: [Vec<f64>; 2],
}

impl Memory {
    fn new() -> Self {
        let pool = Pool::new().unwrap();
        let mut views = [(); 3].map(|()| pool.zeroed(MEMORY_BYTES).unwrap());
        // As any float these are near 1, of either sign: subnormals are slow on some processors.
        let mut rng = fastrand::Rng::with_seed(1);
        for view in &mut views[..2] {
            cast_slice_mut(view)
                .fill_with(|| rng.u64(..) & 0x83ff_83ff_83ff_83ff | 0x3c00_3c00_3c00_3c00);
        }
        Self { views, next: 0, baseline: Default::default() }
    }

    /// The seconds that `kernel` takes for a sample.
    fn time(&mut self, kernel: Kernel, cached: bool) -> f64 {
        let (range, stores) = if cached {
            (0..CACHED_BYTES, Stores::Cached)
        } else {
            self.next = (self.next + SAMPLE_BYTES) % MEMORY_BYTES;
            (self.next..self.next + SAMPLE_BYTES, Stores::Streaming)
        };
        let [a, b, output] = self.views.each_mut().map(|view| &mut view[range.clone()]);
        let (sources, sinks) = ([Source::from(&*a), Source::from(&*b)], [Sink::from(output)]);
        let start = Instant::now();
        for _ in 0..SAMPLE_BYTES / range.len() {
            assert!(black_box(kernel)(&sources, &sinks, stores));
        }
        start.elapsed().as_secs_f64()
    }

    /// The median ratio of samples that take turns with f32 sum's, which cancels drift.
    fn ratios(&mut self, kernel: Kernel) -> [f64; 2] {
        [true, false].map(|cached| {
            let pair = |_| {
                let baseline = self.time(fold::<f32, Sum>, cached);
                self.baseline[usize::from(!cached)].push(baseline);
                baseline / self.time(kernel, cached)
            };
            median((0..PAIRS).map(pair).collect())
        })
    }

    fn cell<T: Element, O: Operator<T>>(&mut self) -> (&'static str, [f64; 2]) {
        let ratios = self.ratios(fold::<T, O>);
        // Only an optimised build is vectorised, so the results are checked here too.
        for start in [0, self.next] {
            let [a, b, output] = self
                .views
                .each_ref()
                .map(|view| cast_slice::<_, T>(&view[start..][..CACHED_BYTES]));
            let right = |at: usize| bytes_of(&O::apply(a[at], b[at])) == bytes_of(&output[at]);
            assert!((0..a.len()).all(right), "{} gives wrong results", O::NAME);
        }
        (O::NAME, ratios)
    }
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn print_row(name: &str, cells: &[(&str, [f64; 2])]) {
    let cells = OPERATORS.map(|operator| match cells.iter().find(|cell| cell.0 == operator) {
        Some((_, [cached, memory])) => format!("  {cached:.2} {memory:.2}"),
        None => format!("{:>11}", "-"),
    });
    println!("{name:<4}{}", cells.concat());
}

fn main() {
    let mut memory = Memory::new();
    macro_rules! rows {
        ($($t:ident),*; $more:tt) => { $(rows!(@ $t, $more);)* };
        (@ $t:ident, [$($more:ty),*]) => {
            print_row(stringify!($t), &[
                memory.cell::<$t, Sum>(),
                memory.cell::<$t, Product>(),
                memory.cell::<$t, Min>(),
                memory.cell::<$t, Max>(),
                $(memory.cell::<$t, $more>(),)*
                memory.cell::<Located<$t>, MinLoc>(),
                memory.cell::<Located<$t>, MaxLoc>(),
            ])
        };
    }
    println!("Bytes per second as a share of f32 sum's: from cache, then from memory.");
    println!("    {}", OPERATORS.map(|operator| format!("{operator:>11}")).concat());
    rows!(u8, u16, u32, u64, i8, i16, i32, i64; [And, Or, Xor]);
    rows!(f16, bf16, f32, f64; []);
    let [cached, far] = memory.baseline.map(|samples| SAMPLE_BYTES as f64 / median(samples) / 1e9);
    println!("f32 sum yields {cached:.1} GB/s from cache, and {far:.1} GB/s from memory.");
}
