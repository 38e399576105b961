//! The cost model, from which `auto` takes its schedule and block size.
//!
//! It uses only arithmetic that IEEE 754 rounds exactly, so all members choose alike.

use std::time::Duration;

use super::Schedule;
use super::circulant::doublings;
use super::layout::LINE_BYTES;

/// Below this, a block's headers outweigh what a fuller pipeline gains.
const MIN_BLOCK_BYTES: usize = 4 << 10;
/// Above this a block gains nothing, and holds other traffic up.
const MAX_BLOCK_BYTES: usize = 512 << 10;
/// Likewise on a slow link, above this time.
const LONGEST_STEP_S: f64 = 0.01;
/// Each step of a chain between hosts wakes every member. To spare the cores, its steps take up to
/// this long, while filling the chain adds no more than this share to the payload's time.
const CALM_STEP_S: f64 = 2.3e-3;
const CALM_FILL: f64 = 0.045;

/// What moving blocks costs on a group's links. All times are in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// How long a block keeps its sender busy, apart from its bytes.
    pub block_s: f64,
    /// The same for each of its bytes.
    pub byte_s: f64,
    /// How long a block then takes to arrive, while its sender goes on.
    pub hop_s: f64,
    /// How long a block waits behind each other link on which its sender is busy.
    pub queue_s: f64,
    /// How many blocks can move at once in the whole group, where members share cores.
    pub cores: Option<u32>,
    /// Whether receivers copy a block's bytes themselves, so that those keep no sender busy.
    pub fetched: bool,
}

/// How a payload is broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The plan. It is never [`Schedule::Auto`].
    pub schedule: Schedule,
    /// The length of each block but the last.
    pub block_bytes: usize,
}

/// How long a broadcast takes, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    /// From its start until the last member has the payload.
    pub alone_s: f64,
    /// For each of a long run of broadcasts, which overlap.
    pub back_to_back_s: f64,
}

impl Cost {
    /// Links on which every step takes `latency` and the time of a block's bytes.
    pub fn new(latency: Duration, bytes_per_s: f64) -> Self {
        Self { block_s: latency.as_secs_f64(), byte_s: 1.0 / bytes_per_s, ..Self::default() }
    }

    /// The cores, if there are fewer than `members`.
    pub fn crowded(&self, members: u32) -> Option<u32> {
        self.cores.filter(|&cores| members > cores)
    }

    /// The time that `len` bytes take to reach all `members`.
    pub fn predict(&self, choice: Choice, members: u32, len: usize) -> Prediction {
        let Choice { schedule, block_bytes } = choice;
        let blocks = len.div_ceil(block_bytes.max(1)).max(1) as u64;
        let step = self.block_s + self.byte_s * len as f64 / blocks as f64;
        let (others, levels) = (members.saturating_sub(1), doublings(members));
        let steps = schedule.steps(members, blocks);
        // The root's steps, the hops to the farthest member, and the pairs that exchange blocks.
        let (sent, hops, edges) = match schedule {
            Schedule::Sequential => (steps, others.min(1), 1),
            Schedule::Chain => (steps.min(blocks), others, 1),
            Schedule::Tree => (steps, levels, 1),
            Schedule::Auto | Schedule::Binomial => {
                (steps, levels, blocks.min(levels.max(1).into()))
            }
        };
        // Only in the binomial pipeline does a relay feed several links at once.
        let queued = (edges - 1) as f64 * self.queue_s.min(step * blocks as f64 / edges as f64);
        let (alone, busy) = match self.fetched {
            false => (steps as f64 * step, sent as f64 * step),
            true => {
                let (notices, copies) = (sent as f64 * self.block_s, blocks as f64 * step);
                (notices + copies + f64::from(hops.saturating_sub(1)) * step, notices.max(copies))
            }
        };
        let waits = f64::from(hops) * self.hop_s;
        // Where members share cores, all of their work takes its turn, and so does each wait.
        let work = f64::from(others) * (blocks as f64 * step + edges as f64 * 2.0 * self.hop_s);
        let shared = self.crowded(members).map_or(0.0, |cores| work / f64::from(cores) + waits);
        Prediction {
            alone_s: shared.max(alone + waits + queued),
            back_to_back_s: shared.max(busy + self.hop_s + queued),
        }
    }

    /// The best block size for `schedule`.
    ///
    /// A pipeline that takes `fill` more steps than it has blocks runs for
    /// `(len / block + fill) * (block_s + block * byte_s)`, which is least at
    /// `block = sqrt(len * block_s / (fill * byte_s))`.
    pub fn block_bytes(&self, schedule: Schedule, members: u32, len: usize) -> usize {
        let fill = match schedule {
            Schedule::Sequential | Schedule::Tree => 0,
            pipeline => pipeline.steps(members, 1).saturating_sub(1),
        };
        // Within a host the two ends share the work, and no more runs at once than there are cores.
        // Receivers that fetch keep all of those busy as it is.
        let fill = match self.cores {
            _ if self.fetched && self.crowded(members).is_some() => 0,
            Some(cores) => fill.min((cores / 2).into()).max(1),
            None => fill,
        };
        // Back to back a chain stays full, and within a host the fill is a guess. Both lean to
        // longer blocks, which also leave more of the cores to the application. Elsewhere this
        // rounds to the nearest power of two.
        let lean = if schedule == Schedule::Chain || self.cores.is_some() { 2.0 } else { 0.5 };
        let best = (lean * len as f64 * self.block_s / (fill as f64 * self.byte_s)).sqrt();
        let most = (100.0 * self.block_s).max(LONGEST_STEP_S) / self.byte_s;
        let limited =
            |bytes: f64| (bytes.min(most) as usize).clamp(MIN_BLOCK_BYTES, MAX_BLOCK_BYTES);
        if !self.fetched {
            let calm = match (schedule, self.cores) {
                (Schedule::Chain, None) => {
                    limited((CALM_FILL * len as f64 / fill as f64).min(CALM_STEP_S / self.byte_s))
                }
                _ => 0,
            };
            return limited(best).next_power_of_two().max(calm - calm % MIN_BLOCK_BYTES);
        }
        // Where each member copies its part, one block for each is enough, and all get as many.
        let part = len.div_ceil(members.max(1) as usize).max(1);
        match limited(best.max(part as f64)) {
            longer if longer > 2 * part => longer.next_power_of_two(),
            bytes => part.div_ceil(part.div_ceil(bytes)).next_multiple_of(LINE_BYTES),
        }
    }

    /// Fills in what is not forced: the schedule if it is [`Auto`](Schedule::Auto), and the
    /// block size if there is none.
    ///
    /// A caller may wait for each broadcast or run many, so both times count alike. The
    /// sequential plan is taken only while the root's links stay within 4·ceil(log2 n).
    pub fn choose(
        &self,
        schedule: Schedule,
        block_bytes: Option<usize>,
        members: u32,
        len: usize,
    ) -> Choice {
        let choice = |schedule| Choice {
            schedule,
            block_bytes: block_bytes.unwrap_or_else(|| self.block_bytes(schedule, members, len)),
        };
        if schedule != Schedule::Auto {
            return choice(schedule);
        }
        let few = members <= 4 * doublings(members) + 1;
        // The first of equals wins, and the binomial pipeline needs no links but the overlay's.
        let rated = [Schedule::Binomial, Schedule::Tree, Schedule::Chain, Schedule::Sequential]
            .into_iter()
            .filter(|&schedule| schedule != Schedule::Sequential || few)
            .map(choice)
            .map(|choice| {
                let Prediction { alone_s, back_to_back_s } = self.predict(choice, members, len);
                (alone_s * back_to_back_s, choice)
            });
        rated.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(choice(Schedule::Binomial), |best| best.1)
    }
}
