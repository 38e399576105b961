//! Who drives the engine: a thread that waits, or else the node's background thread.
//!
//! While callers are about, the background thread stands by and leaves them the lock. When they
//! have gone, or one has gone to sleep, it takes over, and sleeps in the endpoint's epoll set
//! whenever nothing moves.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use verbcast_fabric::{Endpoint, Fabric};
use verbcast_schedule::engine::{Engine, TICK};

use crate::lock::Lock;
use crate::waking;

/// Idle turns that a waiter makes before it starts to yield its core, and before it sleeps. They
/// are counted, not timed, so that they scale with the machine.
const TURNS_TO_YIELD: u32 = 256;
const TURNS_TO_SLEEP: u32 = 640;
/// A turn that asks the kernel about sockets counts as this many.
const SOCKET_TURN: u32 = 5;
/// A yield that takes this long has run another thread.
const CROWDED_YIELD: Duration = Duration::from_micros(2);
const BACKGROUND_TURNS_TO_SLEEP: u32 = 50;
/// A yield counts as one more idle turn for each of these that it takes. Where hundreds of members
/// share a core, they would otherwise spend it on yielding to each other.
const YIELD_PER_TURN: Duration = Duration::from_micros(8);
/// How long the background thread stands by before it looks whether callers are still about.
const STANDBY: [Duration; 2] = [Duration::from_micros(500), Duration::from_millis(4)];
/// It starts again from this when a link begins to hold messages back, so the last of a burst wait
/// for about as long as the burst has lasted.
const BURST_STANDBY: Duration = Duration::from_micros(50);
/// How often a collective looks at its link before it is queued: a few microseconds at
/// most, and less while that keeps failing, as it does when members share cores.
const SPINS: [u32; 2] = [8, 256];
/// How long a future's poll goes on turning while nothing moves, which is about what it takes to
/// sleep and be woken, and how long in all, which is what runtimes expect of a task.
const LINGER: [Duration; 2] = [Duration::from_micros(8), Duration::from_micros(100)];
/// While that keeps failing, up to this many polls do without it before one tries again.
const HASTY_POLLS: u32 = 255;

/// Says whether it has found what a caller waits for, and else registers the waker, if it gets one.
/// It keeps what it finds: to return that would cost a long copy in every idle turn.
pub(crate) trait Look: FnMut(&mut Engine, Option<&Waker>) -> bool {}

impl<F: FnMut(&mut Engine, Option<&Waker>) -> bool> Look for F {}

pub(crate) struct Progress {
    core: Lock<Core>,
    /// Set by each call, and cleared by the background thread.
    called: AtomicBool,
    /// Likewise, by each turn of a thread that waits.
    driven: AtomicBool,
    /// Whether the last yield ran another thread, so that spinning only keeps it from its core.
    crowded: AtomicBool,
    /// Whether someone sleeps, and relies on the background thread.
    relied_on: AtomicBool,
    /// Whether a link shows its arrivals only through epoll.
    has_sockets: AtomicBool,
    closing: AtomicBool,
    background: OnceLock<Thread>,
    pub(crate) endpoint: Endpoint,
}

struct Core {
    engine: Engine,
    /// Whether the background thread is in epoll, having seen no work.
    asleep: bool,
    spins: u32,
    /// How many more polls do not linger, and how many did not after the last failure.
    hasty: (u32, u32),
}

impl Progress {
    pub(crate) fn new(engine: Engine, endpoint: Endpoint) -> Self {
        let core = Lock::new(Core { engine, asleep: false, spins: SPINS[1], hasty: (0, 0) });
        let (called, driven, crowded, relied_on, has_sockets, closing, background) =
            Default::default();
        Self {
            core,
            called,
            driven,
            crowded,
            relied_on,
            has_sockets,
            closing,
            background,
            endpoint,
        }
    }

    /// Calls the engine. `work` must not run user code, or drop anything that does.
    #[inline(always)]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        let mut core = self.core.lock();
        let result = work(&mut core.engine);
        self.end_call(core);
        result
    }

    /// Like [`with`](Self::with), for work that may spin, and that gives `Ok(Some(_))` if it stalled.
    /// Unless it `is_small`, it may take longer than any spin, so a stall says nothing.
    #[inline(always)]
    pub(crate) fn with_spins<T, E>(
        &self,
        is_small: bool,
        work: impl FnOnce(&mut Engine, u32) -> Result<Option<T>, E>,
    ) -> Result<Option<T>, E> {
        let mut core = self.core.lock();
        let spins = match is_small {
            true => core.spins,
            false if self.crowded.load(Relaxed) => 0,
            false => SPINS[1],
        };
        let result = work(&mut core.engine, spins);
        if is_small {
            let completed = matches!(result, Ok(None));
            core.spins = if completed { SPINS[1].min(spins + 4) } else { SPINS[0].max(spins / 2) };
        }
        self.end_call(core);
        result
    }

    #[inline(always)]
    fn end_call(&self, core: MutexGuard<'_, Core>) {
        self.called.store(true, Relaxed);
        if core.asleep || core.engine.needs_owner() {
            self.unlock(core);
        } else {
            self.core.unlock(core);
        }
    }

    /// Unlocks, and does what the engine has left for its owner.
    #[inline(never)]
    fn unlock(&self, mut core: MutexGuard<'_, Core>) {
        // A call may have left work that no link will announce.
        let was_asleep = std::mem::take(&mut core.asleep);
        let dials: Vec<_> = std::iter::from_fn(|| core.engine.next_dial()).collect();
        let (wakers, events) = (core.engine.take_wakers(), core.engine.take_events());
        self.core.unlock(core);
        if was_asleep {
            self.endpoint.wake();
        }
        events.into_iter().for_each(|event| waking::contain(|| event.log()));
        dials.iter().for_each(|dial| self.endpoint.dial(&dial.address, dial.patience));
        wakers.into_iter().for_each(Waker::wake);
    }

    #[inline]
    fn turn(&self, engine: &mut Engine) -> bool {
        while let Some((address, outcome)) = self.endpoint.outcome() {
            self.has_sockets
                .fetch_or(outcome.as_ref().is_ok_and(|link| link.fabric() == Fabric::Tcp), Relaxed);
            engine.attach(&address, outcome);
        }
        engine.turn()
    }

    /// Makes one turn, then tries `look`. Returns whether anything moved, too.
    #[inline]
    fn turn_and<T>(&self, look_at_sockets: bool, look: impl FnOnce(&mut Engine) -> T) -> (bool, T) {
        if look_at_sockets || self.has_sockets.load(Relaxed) {
            self.endpoint.wait(Duration::ZERO);
        }
        self.with(|engine| (self.turn(engine), look(engine)))
    }

    /// Tries `look`, before and after one turn.
    pub(crate) fn poll(&self, mut look: impl Look) -> bool {
        self.with(|engine| look(engine, None))
            || self.turn_and(false, |engine| look(engine, None)).1
    }

    /// Like [`poll`](Self::poll), but for a few microseconds, as long as that tends to pay.
    pub(crate) fn linger(&self, mut look: impl Look) {
        if self.poll(&mut look) || self.has_sockets.load(Relaxed) {
            return;
        }
        if let (left @ 1.., _) = &mut self.core.lock().hasty {
            *left -= 1;
            return;
        }
        let start = Instant::now();
        let (mut now, mut end, mut found) = (Duration::ZERO, LINGER[0], false);
        while !found && now < end {
            let moved;
            (moved, found) = self.turn_and(false, |engine| look(engine, None));
            now = start.elapsed();
            end = if moved { LINGER[1].min(now + LINGER[0]) } else { end };
        }
        let hasty = &mut self.core.lock().hasty;
        let polls = if found { 0 } else { HASTY_POLLS.min(2 * hasty.1 + 1) };
        *hasty = (polls, polls);
    }

    /// Tries `look`. If that fails, `look` registers `waker`, and the background thread takes over.
    pub(crate) fn listen(&self, waker: &Waker, mut look: impl Look) -> bool {
        let found = self.with(|engine| look(engine, Some(waker)));
        if !found && !self.relied_on.swap(true, Relaxed) {
            self.background.get().into_iter().for_each(Thread::unpark);
        }
        found
    }

    /// Drives the engine until `look` finds something, or the deadline has passed.
    #[inline]
    pub(crate) fn block_on(&self, deadline: Option<Instant>, mut look: impl Look) {
        if !self.with(|engine| look(engine, None)) {
            self.drive(deadline, &mut look);
        }
    }

    fn drive(&self, deadline: Option<Instant>, look: &mut dyn Look) {
        let left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let mut waker = None;
        loop {
            let mut idle = 0;
            while idle < TURNS_TO_SLEEP {
                self.driven.store(true, Relaxed);
                let (moved, (found, paced)) = self
                    .turn_and(idle % 64 == 63, |engine| (look(engine, None), engine.is_paced()));
                if found || left() == Some(Duration::ZERO) {
                    return;
                } else if paced && !moved {
                    break;
                }
                let weight = if self.has_sockets.load(Relaxed) { SOCKET_TURN } else { 1 };
                idle = if moved { 0 } else { idle + weight };
                if idle >= if self.crowded.load(Relaxed) { 1 } else { TURNS_TO_YIELD } {
                    self.crowded.store(yield_core(&mut idle) >= CROWDED_YIELD, Relaxed);
                }
            }
            match (self.listen(waker.get_or_insert_with(waking::this_thread), &mut *look), left()) {
                (false, None) => thread::park(),
                (false, Some(left)) if !left.is_zero() => thread::park_timeout(left),
                _ => return,
            }
        }
    }

    /// Asks the background thread to finish what has been started, say goodbye, and end.
    pub(crate) fn close(&self, background: &Thread) {
        self.closing.store(true, Relaxed);
        background.unpark();
        self.endpoint.wake();
    }

    /// The background thread.
    pub(crate) fn run(&self) {
        self.background.get_or_init(thread::current);
        self.endpoint.mind_bursts();
        let (start, mut next_tick) = (Instant::now(), Duration::ZERO);
        let (mut idle, mut standby, mut has_transfers, mut has_woken) =
            (0u32, STANDBY[0], false, false);
        loop {
            let closing = self.closing.load(Relaxed);
            // Calls that come and go do not move a large payload; only a thread that waits does.
            let called = self.called.swap(false, Relaxed) && !has_transfers;
            let attended = self.driven.swap(false, Relaxed) || called;
            let stands_by = attended && !(closing || self.relied_on.load(Relaxed));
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

            // Even on standby: callers that never have to wait do not turn the other groups.
            let mut core = self.core.lock();
            idle = if self.turn(&mut core.engine) { 0 } else { idle.saturating_add(1) };
            let now = start.elapsed();
            let ticks = now >= next_tick;
            if ticks {
                core.engine.tick(now);
                next_tick = now + TICK;
            }
            if closing && core.engine.close() {
                return self.unlock(core);
            }
            self.relied_on.store(core.engine.has_sleepers(), Relaxed);
            has_transfers = core.engine.has_transfers();
            let turns_to_sleep = if core.engine.is_paced() { 0 } else { BACKGROUND_TURNS_TO_SLEEP };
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

/// Adds to the count of `idle` turns, and returns how long it took.
fn yield_core(idle: &mut u32) -> Duration {
    let before = Instant::now();
    thread::yield_now();
    let took = before.elapsed();
    *idle = idle.saturating_add(took.div_duration_f32(YIELD_PER_TURN) as u32);
    took
}
