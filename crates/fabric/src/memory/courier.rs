//! Which stores bring bytes to another core sooner.
//!
//! A cached store must first take its line from the core that last read it. Between two chiplets
//! or sockets that takes several times as long as going through memory. Linux does not tell a guest
//! where its cores are, and nothing tells whether a peer has read a buffer, so both kinds are tried.

use std::mem;
use std::time::Instant;

use super::Stores;
use crate::Speed;

/// The runs of a trial with each kind. The faster counts, as the first meets what the other left.
const SAMPLES: u32 = 2;
/// The runs between two trials. While streaming wins they grow, since a cached run is then dear.
const REST: [u32; 2] = [16, 256];
/// How much of streaming's last time is still believed after each trial that has left it out.
const TRUST: f64 = 0.97;
/// What any byte takes at least, and what a streamed one costs a reader who comes to it later.
const BYTE_S: f64 = Speed::MEMORY.byte_s;
/// What it costs a reader who is waiting for it: the time in which one core loads it from memory.
const AWAITED_S: f64 = 0.1e-9;
/// Where streaming saves this much on a byte, memory is nearer than the other core.
const FAR_S: f64 = 0.5 * BYTE_S;

/// Where a reader is that holds on to the lines, so that it pays to stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distance {
    /// Behind the same last cache, through which lines that it does not hold come quickly.
    Near,
    /// Further than memory, so it had better read nothing where this core has left it.
    Far,
}

/// Chooses the stores for work that is done again and again, in *runs*, by timing a few of those.
#[derive(Debug)]
pub struct Courier {
    /// Streaming is best if there is one.
    distance: Option<Distance>,
    /// Counts the runs since the last trial began.
    run: u32,
    rest: u32,
    spent: Spent,
    /// The least time for a byte in this trial, with the best kind and with the other.
    least: [f64; 2],
    /// That of streaming when it last lost. It hardly depends on where the cores are.
    streamed_s: f64,
}

/// The sums of a run.
#[derive(Debug, Default)]
struct Spent {
    bytes: usize,
    seconds: f64,
    /// What streaming would add at the readers.
    reading_s: f64,
}

impl Default for Courier {
    fn default() -> Self {
        let least = [f64::INFINITY; 2];
        Self {
            distance: None,
            run: 0,
            rest: REST[0],
            spent: Spent::default(),
            least,
            streamed_s: 0.0,
        }
    }
}

impl Courier {
    /// The stores for this run.
    #[inline]
    pub fn stores(&self) -> Stores {
        match (self.run / SAMPLES, self.best()) {
            (1, Stores::Cached) => Stores::Streaming,
            (1, _) => Stores::Cached,
            (_, best) => best,
        }
    }

    #[inline]
    fn best(&self) -> Stores {
        self.distance.map_or(Stores::Cached, |_| Stores::Streaming)
    }

    /// What the last trial has shown.
    #[inline]
    pub fn distance(&self) -> Option<Distance> {
        self.distance
    }

    /// Whether this run is timed.
    #[inline]
    pub fn is_trying(&self) -> bool {
        self.run < 2 * SAMPLES
    }

    /// Begins a piece of this run's work. If that is to be timed, [`count`](Self::count) ends it.
    #[inline]
    pub fn begin(&self) -> Option<Instant> {
        self.is_trying().then(Instant::now)
    }

    /// Ends a piece of work that has stored `bytes` for another core, which may be waiting for them.
    #[inline]
    pub fn count(&mut self, begun: Option<Instant>, bytes: usize, is_awaited: bool) {
        if let Some(begun) = begun {
            self.spent.seconds += begun.elapsed().as_secs_f64();
            self.spent.reading_s += bytes as f64 * if is_awaited { AWAITED_S } else { BYTE_S };
            self.spent.bytes += bytes;
        }
    }

    /// Ends a run.
    #[inline]
    pub fn next_run(&mut self) {
        match self.run {
            run if run < 2 * SAMPLES => self.judge(),
            run => self.run = if run + 1 < 2 * SAMPLES + self.rest { run + 1 } else { 0 },
        }
    }

    #[cold]
    fn judge(&mut self) {
        let (Spent { bytes, seconds, reading_s }, stores) =
            (mem::take(&mut self.spent), self.stores());
        let [byte_s, reading_s] = [seconds, reading_s].map(|all| all / bytes as f64);
        let least = &mut self.least[(self.run / SAMPLES) as usize];
        *least = least.min(byte_s + if stores == Stores::Streaming { reading_s } else { 0.0 });
        self.run += 1;
        let [best, other] = self.least;
        let may_lose = best > self.streamed_s.max(BYTE_S + reading_s) && bytes != 0;
        if self.run == SAMPLES && self.distance.is_none() && !may_lose {
            self.streamed_s *= TRUST;
        } else if self.run < 2 * SAMPLES {
            return;
        } else {
            let [cached_s, streamed_s] =
                if self.distance.is_none() { [best, other] } else { [other, best] };
            self.conclude(cached_s, streamed_s);
        }
        (self.run, self.least) = (2 * SAMPLES, [f64::INFINITY; 2]);
    }

    fn conclude(&mut self, cached_s: f64, streamed_s: f64) {
        // Runs may have had nothing to time, and then there is no case for streaming.
        if (cached_s + streamed_s).is_infinite() {
            return (self.distance, self.rest) = (None, REST[0]);
        }
        let distance = if cached_s - streamed_s > FAR_S { Distance::Far } else { Distance::Near };
        let distance = (streamed_s < cached_s).then_some(distance);
        let is_confirmed = distance.is_some() && distance == self.distance;
        self.rest = if is_confirmed { REST[1].min(4 * self.rest) } else { REST[0] };
        // A time that was measured while the thread was stopped must not last.
        (self.distance, self.streamed_s) = (distance, streamed_s.min(2.0 * cached_s));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of so many runs stream, if a byte takes these nanoseconds cached and streamed.
    fn streamed(courier: &mut Courier, runs: usize, mut ns: impl FnMut() -> [f64; 2]) -> usize {
        let run = |_: &usize| {
            let streams = courier.stores() == Stores::Streaming;
            let seconds = ns()[usize::from(streams)] * 1e-6;
            if courier.begin().is_some() {
                courier.spent = Spent { bytes: 1000, seconds, reading_s: 1000.0 * BYTE_S };
            }
            courier.next_run();
            streams
        };
        (0..runs).filter(run).count()
    }

    #[test]
    fn the_faster_kind_is_kept_and_follows_the_machine() {
        let mut courier = Courier::default();
        for (ns, streams) in [([0.4, 0.04], true), ([0.1, 0.09], false), ([0.12, 0.03], true)] {
            streamed(&mut courier, (REST[1] + 4 * SAMPLES) as usize, || ns);
            let count = streamed(&mut courier, 2000, || ns);
            assert!(count.abs_diff(2000 * usize::from(streams)) <= 2000 / 50, "{ns:?}: {count}");
        }
    }

    #[test]
    fn a_reader_that_moves_away_is_noticed_within_one_short_rest() {
        let mut courier = Courier::default();
        for (cached, distance) in [(0.11, Distance::Near), (0.15, Distance::Far)] {
            streamed(&mut courier, 1000, || [0.08, 0.07]);
            assert_eq!(courier.distance, None);
            streamed(&mut courier, (REST[0] + 4 * SAMPLES) as usize, || [cached, 0.07]);
            assert_eq!(courier.distance, Some(distance));
        }
    }

    #[test]
    fn nothing_is_tried_while_the_cache_is_quick_or_nothing_is_stored() {
        assert_eq!(streamed(&mut Courier::default(), 1000, || [0.03, 0.001]), 0);
        let mut idle = Courier::default();
        for _ in 0..1000 {
            assert_eq!(idle.stores(), Stores::Cached);
            idle.next_run();
        }
    }

    #[test]
    fn runs_with_nothing_to_time_do_no_lasting_harm() {
        for before in 0..50 {
            let mut courier = Courier::default();
            streamed(&mut courier, before, || [0.4, 0.03]);
            (0..1000).for_each(|_| courier.next_run());
            assert_eq!(courier.distance, None);
            streamed(&mut courier, (REST[0] + 4 * SAMPLES) as usize, || [0.4, 0.03]);
            assert_eq!(courier.distance, Some(Distance::Far));
        }
    }

    #[test]
    fn interrupted_runs_seldom_mislead() {
        let mut random = fastrand::Rng::with_seed(1);
        let ns = || [0.1, 0.2].map(|ns| if random.u32(..10) == 0 { 100.0 * ns } else { ns });
        assert!(streamed(&mut Courier::default(), 100_000, ns) < 100_000 / 40);
    }
}
