//! Measures a new link between hosts, since no interface can be trusted to know what its path gives.
//!
//! Each end in turn times round trips, and then bursts that the other answers. A node sends bursts
//! on only one link of each fabric, and its other links wait for that, so that they do not compete.

use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Link;
use crate::{Error, Fabric, MAX_MESSAGE};

/// A burst this long outlasts the credit of a shaper, and the slow start of TCP.
const LONG_BURST: Duration = Duration::from_millis(4);
const BURST_BYTES: [usize; 2] = [32 << 10, 4 << 20];
const PINGS: usize = 8;
/// How long a link waits for the measurement of another, before it makes its own.
const TURN_TIME: Duration = Duration::from_millis(500);
const SPIN_TIME: Duration = Duration::from_micros(200);

/// A message's first byte.
const FILLER: u8 = 0;
const QUESTION: u8 = 1;
const ANSWER: u8 = 2;
const OVER: u8 = 3;

/// The time of a byte on each fabric that a node has measured.
#[derive(Default)]
pub(crate) struct Gauge(Mutex<Vec<(Fabric, f64)>>);

impl Gauge {
    /// Tunes `link` to its speed. Both ends call this, and one of them `leads`.
    pub(crate) fn tune(&self, link: &mut Link, leads: bool, within: Duration) -> Result<(), Error> {
        let mut trial = Trial { link, deadline: Instant::now() + within };
        if !leads {
            trial.answer()?;
        }
        let (fabric, mut known) = (trial.link.fabric(), self.0.try_lock_for(TURN_TIME));
        let round_trip = trial.round_trip()?;
        let byte_s = match known.iter().flat_map(|known| known.iter()).find(|it| it.0 == fabric) {
            Some(&(_, byte_s)) => byte_s,
            None => {
                let byte_s = trial.byte_s(round_trip)?;
                known.iter_mut().for_each(|known| known.push((fabric, byte_s)));
                byte_s
            }
        };
        drop(known);
        let speed = trial.link.speed().across(byte_s, round_trip.as_secs_f64() / 2.0);
        tracing::debug!(target: crate::LOG, %fabric, ?speed, "measured a link");
        trial.say(OVER)?;
        if leads {
            trial.answer()?;
        }
        link.wire.tune(speed)
    }
}

struct Trial<'a> {
    link: &'a mut Link,
    deadline: Instant,
}

impl Trial<'_> {
    fn until<T>(&mut self, mut look: impl FnMut(&mut Link) -> Option<T>) -> Result<T, Error> {
        let mut moved = Instant::now();
        loop {
            if let Some(found) = look(self.link) {
                return Ok(found);
            } else if let Some(failure) = self.link.failure() {
                return Err(failure.clone());
            }
            let (now, heard) = (Instant::now(), self.link.heard());
            // A burst may have filled the ring with slots that have not been started.
            self.link.flush();
            self.link.poll_alone();
            if now >= self.deadline {
                return Err(Error::TimedOut);
            } else if self.link.heard() != heard {
                moved = now;
            } else if now - moved < SPIN_TIME {
                thread::yield_now();
            } else {
                thread::sleep(SPIN_TIME / 4);
            }
        }
    }

    fn say(&mut self, word: u8) -> Result<(), Error> {
        self.link.send(&[word])?;
        self.link.flush();
        // The last word must not wait for the link's owner to poll.
        self.until(|link| (!link.has_backlog() && !link.ends.outbox.writer.is_open()).then_some(()))
    }

    fn hear(&mut self) -> Result<Option<u8>, Error> {
        let word = self.until(|link| link.peek().map(|message| message.first().copied()))?;
        self.link.consume();
        Ok(word)
    }

    fn answer(&mut self) -> Result<(), Error> {
        loop {
            match self.hear()? {
                Some(FILLER) => {}
                Some(QUESTION) => self.say(ANSWER)?,
                Some(OVER) => return Ok(()),
                _ => return Err(Error::Protocol("it is out of step in measuring the link")),
            }
        }
    }

    /// The time until about `bytes` have arrived and been answered.
    fn burst(&mut self, bytes: usize) -> Result<Duration, Error> {
        let start = Instant::now();
        for _ in 0..bytes / MAX_MESSAGE {
            self.until(|link| link.can_reserve(MAX_MESSAGE).then_some(()))?;
            self.link.reserve(MAX_MESSAGE).fill(FILLER);
        }
        self.say(QUESTION)?;
        self.hear()?;
        Ok(start.elapsed())
    }

    fn round_trip(&mut self) -> Result<Duration, Error> {
        let (mut round_trip, start) = (self.burst(0)?, Instant::now());
        for _ in (1..PINGS).take_while(|_| start.elapsed() < LONG_BURST) {
            round_trip = round_trip.min(self.burst(0)?);
        }
        Ok(round_trip)
    }

    fn byte_s(&mut self, round_trip: Duration) -> Result<f64, Error> {
        let ([mut bytes, most], long) =
            (BURST_BYTES, (4 * round_trip).clamp(LONG_BURST, 4 * LONG_BURST));
        loop {
            // The better of two, because anything else that runs can only slow a burst down.
            let time = match self.burst(bytes)? {
                time if time >= long || bytes == most => time.min(self.burst(bytes)?),
                time => time,
            };
            if time >= long || bytes == most {
                // Every error here makes the link look slower, so the best of many is the truest.
                return Ok(time.as_secs_f64() / (bytes - bytes % MAX_MESSAGE) as f64);
            }
            bytes *= 2;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Config, Endpoint, Key};

    const PATIENCE: Duration = Duration::from_secs(30);

    /// Runs `test` on the two ends of a link of each fabric that is measured.
    fn on_links(test: impl Fn([Link; 2])) {
        let on = |fabric| Config { fabric: Some(fabric), ..Config::new(Key::from([1; 32])) };
        #[cfg(feature = "verbs")]
        let fake = verbcast_verbs::fake::Fake::default();
        let configs = [
            on(Fabric::Tcp),
            #[cfg(feature = "verbs")]
            Config {
                verbs: crate::VerbsConfig { library: Some(fake.library()), ..Default::default() },
                ..on(Fabric::Verbs)
            },
        ];
        for config in configs {
            let [a, b] = [config.clone(), config].map(|config| Endpoint::bind(config).unwrap());
            test(thread::scope(|scope| {
                let other = scope.spawn(|| b.connect(a.address(), PATIENCE));
                [a.connect(b.address(), PATIENCE), other.join().unwrap()].map(Result::unwrap)
            }));
        }
    }

    /// Only a fast link gets this far, so a whole measurement would not be sure to.
    #[test]
    fn the_longest_burst_goes_round_the_ring() {
        on_links(|[mut a, mut b]| {
            let deadline = Instant::now() + PATIENCE;
            thread::scope(|scope| {
                scope.spawn(|| Trial { link: &mut b, deadline }.answer().unwrap());
                let mut trial = Trial { link: &mut a, deadline };
                trial.burst(BURST_BYTES[1]).and_then(|_| trial.say(OVER)).unwrap();
            });
        });
    }

    #[test]
    fn a_peer_that_stalls_times_out_and_leaves_no_speed_behind() {
        on_links(|[mut a, _stalled]| {
            let gauge = Gauge::default();
            for leads in [false, true] {
                assert_eq!(gauge.tune(&mut a, leads, LONG_BURST), Err(Error::TimedOut));
                assert!(gauge.0.try_lock().unwrap().is_empty());
            }
        });
    }
}
