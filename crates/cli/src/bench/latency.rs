//! The spread of the times of single operations.

/// In seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latency {
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
    pub samples: usize,
}

impl Latency {
    /// A percentile is the least time that so many in a hundred do not exceed. There is at least one time.
    pub fn of(mut times: Vec<f64>) -> Self {
        times.sort_by(f64::total_cmp);
        let [p50, p99, max] = [50, 99, 100].map(|it| times[(times.len() * it).div_ceil(100) - 1]);
        Self { p50, p99, max, samples: times.len() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_times_that_were_measured() {
        for (samples, [p50, p99, max]) in [
            (1, [1.0; 3]),
            (3, [2.0, 3.0, 3.0]),
            (100, [50.0, 99.0, 100.0]),
            (1000, [500.0, 990.0, 1000.0]),
        ] {
            let times = (1..=samples).rev().map(|time| time as f64).collect();
            assert_eq!(Latency::of(times), Latency { p50, p99, max, samples });
        }
    }
}
