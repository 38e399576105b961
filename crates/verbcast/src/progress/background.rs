//! The node's background thread.
//!
//! While callers are about, it stands by and leaves them the lock. When they have gone, or one has
//! gone to sleep, it takes over, and sleeps in the endpoint's epoll set whenever nothing moves.

use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use verbcast_schedule::engine::{Engine, TICK};

use super::{Progress, yield_core};
use crate::waking;

const TURNS_TO_SLEEP: u32 = 50;
/// How long it stands by before it looks whether callers are still about.
const STANDBY: [Duration; 2] = [Duration::from_micros(500), Duration::from_millis(4)];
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
            if stands_by {
                thread::park_timeout(standby);
                if self.endpoint.take_new_burst() {
                    standby = BURST_STANDBY;
                    thread::park_timeout(standby);
                }
            }
            standby = if stands_by { STANDBY[1].min(2 * standby) } else { STANDBY[0] };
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
