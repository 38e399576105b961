//! Who drives the engine: a thread that waits, or else the node's background thread.

mod background;
mod patience;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
pub(crate) use patience::Patience;
use verbcast_fabric::{Endpoint, Fabric};
use verbcast_schedule::engine::{Engine, SMALL_BYTES};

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
/// A yield counts as one more idle turn for each of these that it takes. Where hundreds of members
/// share a core, they would otherwise spend it on yielding to each other.
const YIELD_PER_TURN: Duration = Duration::from_micros(8);
/// How often a collective looks at its link before it is queued: a few microseconds at most, and
/// less while that keeps failing, as it does when members share cores. On SoftRoCE a look yields
/// the core, and all take up to a millisecond and one more yield.
const SPINS: [u32; 2] = [8, 256];
const BRIEF_SPINS: u32 = 24;
/// How long a future's poll goes on turning while nothing moves, which is about what it takes to
/// sleep and be woken, and how long in all, which is what runtimes expect of a task.
const LINGER: [Duration; 2] = [Duration::from_micros(8), Duration::from_micros(100)];
/// While that keeps failing, up to this many polls do without it before one tries again.
const HASTY_POLLS: u32 = 255;

/// Says whether it has found what a caller waits for, and else registers the waker, if it gets one.
/// It keeps what it finds: to return that would cost a long copy in every idle turn.
pub(crate) trait Look: FnMut(&mut Engine, Option<&Waker>) -> bool {}

impl<F: FnMut(&mut Engine, Option<&Waker>) -> bool> Look for F {}

/// For how long a collective looks for its peers' messages, with the lock held.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Spinning {
    Never,
    /// For a caller that has other things to do.
    Brief,
    /// For less, while that keeps failing.
    Adaptive,
    /// It may take longer than any spin, so a stall says nothing.
    Fixed,
}

impl Spinning {
    /// For a caller that waits for a collective of `len` bytes.
    #[inline(always)]
    pub(crate) fn of(len: usize) -> Self {
        if len <= SMALL_BYTES { Self::Adaptive } else { Self::Fixed }
    }
}

pub(crate) struct Progress {
    core: Lock<Core>,
    flags: Flags,
    background: OnceLock<Thread>,
    pub(crate) endpoint: Endpoint,
}

/// What is read or written without the lock.
#[derive(Default)]
struct Flags {
    /// Set by each call, and cleared by the background thread.
    called: AtomicBool,
    /// Likewise, by each turn of a thread that waits.
    driven: AtomicBool,
    /// Whether the background thread has found the lock taken, and left its turn to the caller.
    owes_turn: AtomicBool,
    /// Whether a large payload was on its way after such a turn, or one of that thread's own.
    has_transfers: AtomicBool,
    /// Whether the last yield ran another thread, so that spinning only keeps it from its core.
    crowded: AtomicBool,
    /// Whether someone sleeps, and relies on the background thread.
    relied_on: AtomicBool,
    /// Whether a link shows its arrivals only through epoll.
    has_sockets: AtomicBool,
    /// Whether a link's device is software, which spinning keeps from its work.
    needs_cores: AtomicBool,
    /// Whether another's is not, so that looks at it do not yield, and keep others from the core.
    has_busy_looks: AtomicBool,
    closing: AtomicBool,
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
        Self { core, flags: Flags::default(), background: OnceLock::new(), endpoint }
    }

    /// Calls the engine. `work` must not run user code, or drop anything that does.
    #[inline(always)]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        let mut core = self.core.lock();
        let result = work(&mut core.engine);
        self.end_call(core);
        result
    }

    /// Like [`with`](Self::with), for a collective that may spin. `has_stalled` judges its result,
    /// if it has spun.
    #[inline(always)]
    pub(crate) fn with_spins<T>(
        &self,
        spinning: Spinning,
        work: impl FnOnce(&mut Engine, u32) -> T,
        has_stalled: impl FnOnce(&T) -> Option<bool>,
    ) -> T {
        let mut core = self.core.lock();
        let spins = match spinning {
            Spinning::Never => 0,
            Spinning::Adaptive if self.flags.has_busy_looks.load(Relaxed) => core.spins,
            Spinning::Adaptive => SPINS[1],
            Spinning::Brief | Spinning::Fixed if self.flags.crowded.load(Relaxed) => 0,
            Spinning::Brief => BRIEF_SPINS,
            Spinning::Fixed => SPINS[1],
        };
        let result = work(&mut core.engine, spins);
        if spinning == Spinning::Adaptive
            && let Some(has_stalled) = has_stalled(&result)
        {
            core.spins =
                if has_stalled { SPINS[0].max(spins / 2) } else { SPINS[1].min(spins + 4) };
        }
        self.end_call(core);
        result
    }

    #[inline(always)]
    fn end_call(&self, core: MutexGuard<'_, Core>) {
        self.flags.called.store(true, Relaxed);
        if core.asleep | core.engine.needs_owner() | self.flags.owes_turn.load(Relaxed) {
            self.end_call_slowly(core);
        } else {
            self.core.unlock(core);
        }
    }

    #[inline(never)]
    fn end_call_slowly(&self, mut core: MutexGuard<'_, Core>) {
        if self.flags.owes_turn.load(Relaxed) {
            self.background_turn(&mut core.engine);
        }
        self.unlock(core);
    }

    /// Unlocks, and does what the engine has left for its owner.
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
            if let Ok(link) = &outcome {
                self.flags.has_sockets.fetch_or(link.fabric() == Fabric::Tcp, Relaxed);
                self.flags.needs_cores.fetch_or(link.needs_cores(), Relaxed);
                self.flags.has_busy_looks.fetch_or(!link.needs_cores(), Relaxed);
            }
            engine.attach(&address, outcome);
        }
        engine.turn()
    }

    /// Makes one turn, then tries `look`. Returns whether anything moved, too.
    #[inline]
    fn turn_and<T>(&self, look_at_sockets: bool, look: impl FnOnce(&mut Engine) -> T) -> (bool, T) {
        if look_at_sockets || self.flags.has_sockets.load(Relaxed) {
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
        if self.poll(&mut look) || self.flags.has_sockets.load(Relaxed) {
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
        if !found && !self.flags.relied_on.swap(true, Relaxed) {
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
                self.flags.driven.store(true, Relaxed);
                let (moved, (found, paced)) = self
                    .turn_and(idle % 64 == 63, |engine| (look(engine, None), engine.is_paced()));
                if found || left() == Some(Duration::ZERO) {
                    return;
                } else if paced && !moved {
                    break;
                }
                let weight = if self.flags.has_sockets.load(Relaxed) { SOCKET_TURN } else { 1 };
                idle = if moved { 0 } else { idle + weight };
                let is_shared =
                    self.flags.crowded.load(Relaxed) || self.flags.needs_cores.load(Relaxed);
                if idle >= if is_shared { 1 } else { TURNS_TO_YIELD } {
                    self.flags.crowded.store(yield_core(&mut idle) >= CROWDED_YIELD, Relaxed);
                }
            }
            match (self.listen(waker.get_or_insert_with(waking::this_thread), &mut *look), left()) {
                (false, None) => thread::park(),
                (false, Some(left)) if !left.is_zero() => thread::park_timeout(left),
                _ => return,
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
