//! Waiting for one link alone, without an endpoint's poller.

use std::time::{Duration, Instant};
use std::{hint, thread};

use super::Link;

/// A yield counts as one more look for each of these that it takes.
const LOOK: Duration = Duration::from_micros(4);

impl Link {
    /// A [`poll`](Self::poll) for a caller that waits for this link alone. It asks the kernel about a
    /// socket itself, and so needs no [`Endpoint::wait`](crate::Endpoint::wait) before it.
    pub fn poll_alone(&mut self) {
        self.wire.nudge();
        self.poll();
    }

    /// Lets a moment pass between two looks at this link alone, and polls it as often as pays.
    /// Returns how many of the caller's `looks` are left.
    #[inline(always)]
    pub fn pause(&mut self, looks: u32) -> u32 {
        if self.needs_cores {
            return looks
                .saturating_sub((1.0 + self.poll_or_yield().div_duration_f32(LOOK)) as u32);
        }
        // Looking less often leaves the line with the peer while it writes.
        hint::spin_loop();
        if looks % 16 == 1 {
            self.poll_alone();
        }
        looks.saturating_sub(1)
    }

    /// Returns for how long the core was given up.
    #[inline(never)]
    fn poll_or_yield(&mut self) -> Duration {
        if self.poll() {
            return Duration::ZERO;
        }
        let start = Instant::now();
        thread::yield_now();
        self.poll();
        start.elapsed()
    }
}
