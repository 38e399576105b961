//! The node's background thread.
//!
//! While callers are about, it stands by and leaves them the lock. When they have gone, or one has
//! gone to sleep, it takes over, and sleeps in the endpoint's epoll set whenever nothing moves.

use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use verbcast_schedule::engine::{Engine, TICK};

use super::{Progress, yield_core};
use crate::waking;

const TURNS_TO_SLEEP: u32 = 50;
/// How long it stands by before it looks whether callers are still about.
const STANDBY: [Duration; 2] = [Duration::from_micros(500), Duration::from_millis(4)];
/// On a slow machine it stands by for longer: so many times what sleeping and waking take of a core.
const STANDBY_WAKES: u32 = 300;
/// It starts again from this when a link begins to hold messages back, so the last of a burst wait
/// for about as long as the burst has lasted.
const BURST_STANDBY: Duration = Duration::from_micros(50);

impl Progress {
    /// Asks the background thread to finish what has been started, say goodbye, and end.
    pub(crate) fn close(&self, background: &Thread) {
        self.flags.closing.store(true, Relaxed);
        background.unpark();
        self.endpoint.wake();
    }

    /// A turn that no caller waits for. Returns whether anything moved.
    pub(super) fn background_turn(&self, engine: &mut Engine) -> bool {
        self.flags.owes_turn.store(false, Relaxed);
        let moved = self.turn(engine);
        self.flags.has_transfers.store(engine.has_transfers(), Relaxed);
        moved
    }

    /// Sleeps for the `standby`, or `until_tick`. Returns the next standby.
    fn stand_by(&self, standby: Duration, until_tick: Duration) -> Duration {
        let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let before = used();
        thread::park_timeout(standby.min(until_tick));
        if self.endpoint.take_new_burst() {
            thread::park_timeout(BURST_STANDBY);
            return 2 * BURST_STANDBY;
        }
        lengthen(standby, used().saturating_sub(before))
    }

    /// The background thread.
    pub(crate) fn run(&self) {
        self.background.get_or_init(thread::current);
        self.endpoint.mind_bursts();
        let (start, mut next_tick) = (Instant::now(), Duration::ZERO);
        let (mut idle, mut standby, mut has_woken) = (0u32, STANDBY[0], false);
        loop {
            let closing = self.flags.closing.load(Relaxed);
            // Calls that come and go do not move a large payload; only a thread that waits does.
            let called =
                self.flags.called.swap(false, Relaxed) && !self.flags.has_transfers.load(Relaxed);
            let attended = self.flags.driven.swap(false, Relaxed) || called;
            let stands_by = attended && !(closing || self.flags.relied_on.load(Relaxed));
            standby = match stands_by {
                true => self.stand_by(standby, next_tick.saturating_sub(start.elapsed())),
                false => STANDBY[0],
            };
            if !std::mem::take(&mut has_woken) || stands_by {
                self.endpoint.wait(Duration::ZERO);
            }

            // Even on standby: callers that never have to wait do not turn the other groups. To take
            // the lock from one would stall it until this thread has woken, so it makes the turn.
            let may_leave_it = stands_by && start.elapsed() < next_tick;
            self.flags.owes_turn.store(may_leave_it, Relaxed);
            let core = if may_leave_it { self.core.try_lock() } else { Some(self.core.lock()) };
            let Some(mut core) = core else { continue };
            idle = if self.background_turn(&mut core.engine) { 0 } else { idle.saturating_add(1) };
            let now = start.elapsed();
            let ticks = now >= next_tick;
            if ticks {
                core.engine.tick(now);
                next_tick = now + TICK;
            }
            if closing && core.engine.close() {
                return self.unlock(core);
            }
            self.flags.relied_on.store(core.engine.has_sleepers(), Relaxed);
            let turns_to_sleep = if core.engine.is_paced() { 0 } else { TURNS_TO_SLEEP };
            let may_sleep = idle >= turns_to_sleep && !stands_by && !ticks;
            if may_sleep && core.engine.arm() && !core.engine.needs_owner() {
                core.asleep = true;
                drop(core);
                self.endpoint.wait(next_tick - now);
                self.core.lock().asleep = false;
                has_woken = true;
                continue;
            }
            self.unlock(core);
            if ticks {
                waking::contain(|| self.endpoint.pool().sweep());
            } else if idle != 0 && !stands_by {
                yield_core(&mut idle);
            }
        }
    }
}

/// The standby after one whose sleeping and waking took `wake` of a core.
fn lengthen(standby: Duration, wake: Duration) -> Duration {
    (STANDBY_WAKES * wake).clamp(STANDBY[1], TICK).min(2 * standby)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_standby_outgrows_its_usual_limit_only_while_waking_is_slow() {
        let after = |wakes_us: &[u64]| {
            let wakes = wakes_us.iter().copied().map(Duration::from_micros);
            wakes.fold(STANDBY[0], lengthen).as_millis()
        };
        assert_eq!([after(&[7; 20]), after(&[100; 20]), after(&[900; 20])], [4, 30, 50]);
        assert_eq!([after(&[7, 7, 7, 900]), after(&[7, 7, 7, 900, 7])], [8, 4]);
    }
}
