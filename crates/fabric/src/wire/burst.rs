//! When small messages wait for each other, to share a system call or a doorbell.
//!
//! They do so only in a *burst*: a long run of flushes with less time between them than a send
//! takes. A sender that is slower, or that polls in between, is not held back. One that slows down
//! within a burst is noticed at the next reading of the clock.

use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

/// So many quick flushes make a burst. One that is not quick undoes `SETBACK` of twice as many.
const BURST: u32 = 16;
const SETBACK: u32 = 4;
/// While messages are held, the clock is read once in so many flushes.
const STRIDE: u32 = 8;
/// A send that seems to take longer has lost its core. A longer pause ends a burst for its minder.
const LONG: Duration = Duration::from_micros(100);
/// A message waits for the time of so many sends at most, and no longer than `LONGEST_HOLD`.
const HELD_SENDS: u32 = 32;
const LONGEST_HOLD: Duration = Duration::from_micros(500);

/// What all of a node's links share.
pub(crate) struct Pacer {
    clock: fn() -> Instant,
    origin: Instant,
    /// The time of all sends that were timed. It is no part of a pause, on any link.
    sending_ns: AtomicU64,
    has_new_burst: AtomicBool,
    /// Who is unparked for that.
    pub(crate) minder: OnceLock<Thread>,
}

impl Pacer {
    pub(crate) fn new(clock: fn() -> Instant) -> Arc<Self> {
        let (sending_ns, has_new_burst, minder) = Default::default();
        Arc::new(Self { clock, origin: clock(), sending_ns, has_new_burst, minder })
    }

    pub(crate) fn take_new_burst(&self) -> bool {
        self.has_new_burst.swap(false, Ordering::Relaxed)
    }
}

/// One link's pace. Its times leave out the node's sends.
pub(crate) struct Burst {
    pacer: Arc<Pacer>,
    score: u32,
    was_polled: bool,
    is_minded: bool,
    /// How many flushes have held since the clock was read, that one included.
    held: u32,
    flushed_at: Duration,
    sent_at: Duration,
    send_time: Duration,
    /// The start of the send that is being timed.
    sending: Option<Instant>,
}

impl Burst {
    pub(crate) fn new(pacer: &Arc<Pacer>) -> Self {
        Self {
            pacer: pacer.clone(),
            score: 0,
            was_polled: false,
            is_minded: false,
            held: 0,
            flushed_at: Duration::ZERO,
            sent_at: Duration::ZERO,
            send_time: Duration::ZERO,
            sending: None,
        }
    }

    /// The owner waits for something, so the next flush holds nothing back.
    #[inline]
    pub(crate) fn on_poll(&mut self) {
        self.was_polled = true;
    }

    /// In a flush that finds the slot open: whether it stays so. If not, a send must follow, and
    /// then [`on_sent`](Self::on_sent).
    pub(crate) fn holds(&mut self, may_hold: bool) -> bool {
        let held = mem::take(&mut self.held);
        // Ends that take turns read no clock.
        if mem::take(&mut self.was_polled) {
            self.score = self.score.saturating_sub(SETBACK);
            return false;
        } else if may_hold && (1..STRIDE).contains(&held) {
            self.held = held + 1;
            return true;
        }
        let Pacer { clock, origin, sending_ns, has_new_burst, minder } = &*self.pacer;
        let (instant, sending) = (clock(), sending_ns.load(Ordering::Relaxed));
        let now = (instant - *origin).saturating_sub(Duration::from_nanos(sending));
        let pause = now.saturating_sub(mem::replace(&mut self.flushed_at, now));
        let is_quick = pause <= held.max(1) * self.send_time;
        self.score = match is_quick {
            true => (self.score + held.max(1)).min(2 * BURST),
            false => self.score.saturating_sub(SETBACK),
        };
        self.is_minded &= is_quick || pause <= LONG;
        let has_time = now <= self.sent_at + LONGEST_HOLD.min(HELD_SENDS * self.send_time);
        if !(may_hold && is_quick && has_time && self.score >= BURST) {
            (self.sending, self.sent_at) = (Some(instant), now);
            return false;
        }
        if !mem::replace(&mut self.is_minded, true) {
            has_new_burst.store(true, Ordering::Relaxed);
            minder.get().into_iter().for_each(Thread::unpark);
        }
        self.held = 1;
        true
    }

    pub(crate) fn on_sent(&mut self) {
        if let Some(start) = self.sending.take() {
            let took = (self.pacer.clock)() - start;
            self.pacer.sending_ns.fetch_add(took.as_nanos() as u64, Ordering::Relaxed);
            self.send_time = took.min(LONG);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const SEND_US: u64 = 5;

    thread_local!(static NOW: Cell<Instant> = Cell::new(Instant::now()));

    fn pass(us: u64) {
        NOW.set(NOW.get() + Duration::from_micros(us));
    }

    fn links<const N: usize>() -> [Burst; N] {
        let pacer = Pacer::new(|| NOW.get());
        [(); N].map(|()| Burst::new(&pacer))
    }

    /// Flushes a message on each link, `count` times. Returns which of the flushes sent.
    fn sends(links: &mut [Burst], count: usize, pause_us: u64) -> Vec<usize> {
        let mut sent = Vec::new();
        for index in 0..count {
            pass(pause_us);
            for link in &mut *links {
                if !link.holds(true) {
                    pass(SEND_US);
                    link.on_sent();
                    sent.push(index);
                }
            }
        }
        sent
    }

    #[test]
    fn a_slow_sender_short_runs_and_one_that_polls_are_never_held_back() {
        let links = &mut links::<1>();
        assert_eq!(sends(links, 1000, SEND_US + 1).len(), 1000);
        for _ in 0..100 {
            pass(50);
            assert_eq!(sends(links, 5, 0).len(), 5);
        }
        for _ in 0..100 {
            links[0].on_poll();
            assert_eq!(sends(links, 1, 0).len(), 1);
        }
        assert!(!links[0].pacer.take_new_burst());
    }

    #[test]
    fn a_burst_shares_sends_on_any_number_of_links_and_no_message_waits_long() {
        let first = Vec::from_iter(0..16);
        let all = [first, vec![176, 337, 498]].concat();
        assert_eq!(sends(&mut links::<1>(), 500, 1), all);
        let thrice = Vec::from_iter(all.iter().flat_map(|&index| [index; 3]));
        assert_eq!(sends(&mut links::<3>(), 500, 1), thrice);
    }

    #[test]
    fn a_poll_or_other_work_ends_a_hold_and_only_a_long_pause_calls_the_minder_again() {
        let links = &mut links::<1>();
        sends(links, 100, 1);
        assert!(links[0].pacer.take_new_burst());
        assert!(!links[0].holds(false));
        for (pause_us, is_new) in [(0, false), (80, false), (110, true)] {
            links[0].on_poll();
            assert_eq!(sends(links, 1, pause_us), [0]);
            assert!(sends(links, 20, 1).len() <= 1);
            assert_eq!(links[0].pacer.take_new_burst(), is_new);
        }
    }

    #[test]
    fn a_sender_that_slows_down_is_soon_held_back_no_more() {
        for count in 100..120 {
            let links = &mut links::<1>();
            sends(links, count, 1);
            let sent = sends(links, 100, 50);
            assert!(sent[0] < STRIDE as usize && sent.len() == 100 - sent[0], "{sent:?}");
        }
    }
}
