//! The method: warm up, time batches between two barriers, take the slowest member of each, and
//! report the median. Data changes with each batch, and is checked outside the timed part.

use std::time::Instant;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::Work;
use super::clock::Clock;
use super::latency::Latency;
use super::progress::Progress;
use super::team::Team;

const BATCHES: u64 = 7;
/// How many batches there are when operations are slow, or their number is given.
const FEW_BATCHES: u64 = 5;
/// Fewer operations than this hardly overlap, so they would not be back to back.
const SHORT_BATCH: u64 = 3;
/// The most operations timed one at a time in a batch, which must end before the clocks drift.
const LONG_BATCH: u64 = 1000;

/// One operation at one size.
pub trait Workload<T> {
    /// Makes the data of a batch.
    fn prepare(&mut self, team: &T, batch: u64) -> Result<()>;
    /// Does this member's part in `count` operations.
    fn run(&mut self, team: &mut T, count: u64) -> Result<()>;
    /// Whether this member has what the batch should have given it.
    fn verify(&mut self, team: &mut T, batch: u64) -> Result<bool>;
}

/// The same at every member.
pub struct Measured {
    /// For one operation.
    pub seconds: f64,
    /// How many were timed.
    pub operations: u64,
    /// The CPU time of all members, over the time that passed.
    pub cpu_cores: f64,
    pub latency: Latency,
    pub verified: bool,
}

/// The time that has passed, and the CPU time that all threads of this process have used.
pub struct Stopwatch(Instant, f64);

impl Stopwatch {
    pub fn start() -> Self {
        let cpu = cpu_seconds();
        Self(Instant::now(), cpu)
    }

    pub fn stop(self) -> Spent {
        Spent { wall: self.0.elapsed().as_secs_f64(), cpu: cpu_seconds() - self.1 }
    }
}

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// In seconds.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Spent {
    pub wall: f64,
    pub cpu: f64,
}

impl Spent {
    /// What two members spent side by side.
    pub fn beside(self, other: Self) -> Self {
        Self { wall: self.wall.max(other.wall), cpu: self.cpu + other.cpu }
    }

    /// How many cores were busy during these spans, which followed each other.
    pub fn cores(spans: impl Iterator<Item = Self> + Clone) -> f64 {
        spans.clone().map(|it| it.cpu).sum::<f64>() / spans.map(|it| it.wall).sum::<f64>()
    }
}

#[derive(Serialize, Deserialize)]
struct Batch {
    count: u64,
    spent: Spent,
    /// For operations timed alone: when the leader started each, and when the last member ended it.
    alone: Vec<(f64, f64)>,
    verified: bool,
}

impl Batch {
    /// `self` is nearer to the leader than `other`.
    fn merge(mut self, other: Self) -> Self {
        for ((_, end), (_, theirs)) in self.alone.iter_mut().zip(other.alone) {
            *end = end.max(theirs);
        }
        self.verified &= other.verified;
        Self { spent: self.spent.beside(other.spent), ..self }
    }

    /// Those of the operations that were timed alone.
    fn times(&self) -> impl Iterator<Item = f64> {
        self.alone.iter().map(|(start, end)| end - start)
    }

    /// For one operation.
    fn seconds(&self) -> f64 {
        let alone = self.times().reduce(|a, b| a + b);
        alone.unwrap_or(self.spent.wall) / self.count as f64
    }
}

pub fn measure<T: Team>(
    team: &mut T,
    workload: &mut impl Workload<T>,
    work: &Work,
    progress: &Progress,
) -> Result<Measured> {
    let (mut number, mut verified) = (0, true);
    let mut batch = |count: u64, one_at_a_time: bool| -> Result<Batch> {
        number += 1;
        workload.prepare(team, number)?;
        let clock = one_at_a_time.then(|| Clock::agree(team)).transpose()?;
        team.barrier()?;
        let (watch, mut alone) = (Stopwatch::start(), Vec::new());
        if let Some(clock) = clock {
            for _ in 0..count {
                let start = clock.now();
                workload.run(team, 1)?;
                alone.push((start, clock.now()));
                team.barrier()?;
            }
        } else {
            workload.run(team, count)?;
            team.barrier()?;
        }
        let spent = watch.stop();
        // Nobody checks data while another member's time still runs, perhaps on the same core.
        team.barrier()?;
        let mine = Batch { count, spent, alone, verified: workload.verify(team, number)? };
        let all = team.combine(mine, Batch::merge)?;
        verified &= all.verified;
        Ok(all)
    };
    // The first batch pays for connecting, registering and page faults.
    let mut usual = |count| batch(count, work.one_at_a_time);
    progress.begin("warming up");
    usual(1)?;
    let mut timed = match work.iters {
        Some(iters) => (0..FEW_BATCHES.min(iters))
            .inspect(|index| progress.step("batch", index + 1, FEW_BATCHES.min(iters)))
            .map(|index| usual((iters - index).div_ceil(FEW_BATCHES)))
            .collect::<Result<Vec<_>>>()?,
        None => {
            let step = |number, of| progress.step("batch", number, of);
            for_seconds(work.seconds.as_secs_f64(), work.one_at_a_time, step, usual)?
        }
    };
    timed.sort_by(|a, b| a.seconds().total_cmp(&b.seconds()));
    let mut times = Vec::from_iter(timed.iter().flat_map(Batch::times));
    if times.is_empty() {
        progress.begin("timing single operations");
        times = singly(&timed[timed.len() / 2], |count| batch(count, true))?;
    }
    Ok(Measured {
        seconds: timed[timed.len() / 2].seconds(),
        operations: timed.iter().map(|batch| batch.count).sum(),
        cpu_cores: Spent::cores(timed.iter().map(|batch| batch.spent)),
        latency: Latency::of(times),
        verified,
    })
}

/// The times of operations alone: no more than a `usual` batch has, and for about as long.
fn singly(usual: &Batch, mut batch: impl FnMut(u64) -> Result<Batch>) -> Result<Vec<f64>> {
    let (most, mut times, mut wall) = (usual.count.min(LONG_BATCH), Vec::new(), 0.0);
    let mut count = 1;
    while count != 0 {
        let batch = batch(count)?;
        times.extend(batch.times());
        wall += batch.spent.wall;
        let fit = (usual.spent.wall - wall) * count as f64 / batch.spent.wall;
        count = (fit as u64).min(most - times.len() as u64);
    }
    Ok(times)
}

/// Finds how many operations fill a batch, and times such batches.
fn for_seconds(
    seconds: f64,
    one_at_a_time: bool,
    step: impl Fn(u64, u64),
    mut batch: impl FnMut(u64) -> Result<Batch>,
) -> Result<Vec<Batch>> {
    let most = if one_at_a_time { LONG_BATCH } else { u64::MAX };
    let is_short =
        |it: &Batch| it.spent.wall < seconds / (4 * (BATCHES + 1)) as f64 && it.count < most;
    let mut trial = batch(1)?;
    loop {
        while is_short(&trial) {
            trial = batch(most.min(4 * trial.count))?;
        }
        let fit = seconds * trial.count as f64 / trial.spent.wall;
        let (batches, count) = layout(fit, one_at_a_time);
        let count = count.min(most);
        let mut timed = if trial.count == count { vec![trial] } else { Vec::new() };
        while (timed.len() as u64) < batches {
            step(timed.len() as u64 + 1, batches);
            timed.push(batch(count)?);
        }
        // After a trial that stalled, the batches are so short that their barriers would be timed.
        timed.sort_by(|a, b| a.spent.wall.total_cmp(&b.spent.wall));
        if !is_short(&timed[timed.len() / 2]) {
            return Ok(timed);
        }
        trial = timed.swap_remove(timed.len() / 2);
    }
}

/// How many batches of how many operations, if `fit` operations take all of the time.
fn layout(fit: f64, one_at_a_time: bool) -> (u64, u64) {
    let least = if one_at_a_time { 1 } else { (fit as u64).clamp(1, SHORT_BATCH) };
    match (fit / (BATCHES + 1) as f64) as u64 {
        count @ SHORT_BATCH.. => (BATCHES, count),
        _ => (FEW_BATCHES, least.max((fit / (FEW_BATCHES + 1) as f64) as u64)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_operations_get_few_batches_that_are_still_back_to_back() {
        let layouts = [0.0, 0.5, 2.9, 3.0, 23.0, 24.0, 8000.0].map(|fit| layout(fit, false));
        assert_eq!(layouts, [(5, 1), (5, 1), (5, 2), (5, 3), (5, 3), (7, 3), (7, 1000)]);
        assert_eq!([0.5, 3.0, 12.0].map(|fit| layout(fit, true)), [(5, 1), (5, 1), (5, 2)]);
    }

    #[test]
    fn a_stall_in_any_one_batch_does_not_change_the_result() {
        for stalled in 1..20 {
            let mut number = 0;
            let batch = |count| {
                number += 1;
                let wall = count as f64 * 1e-6 + 1e-4 + f64::from(number == stalled);
                Ok(Batch {
                    count,
                    spent: Spent { wall, cpu: 0.0 },
                    alone: Vec::new(),
                    verified: true,
                })
            };
            let timed = for_seconds(1.0, false, |_, _| {}, batch).unwrap();
            assert!((1e-6..1.01e-6).contains(&timed[timed.len() / 2].seconds()), "{stalled}");
        }
    }

    #[test]
    fn single_operations_take_about_as_long_as_a_batch_and_are_no_more() {
        let batch = |count: u64, each: f64| Batch {
            count,
            spent: Spent { wall: count as f64 * each, cpu: 0.0 },
            alone: vec![(0.0, each); count as usize],
            verified: true,
        };
        let samples =
            |count, alone| singly(&batch(count, 1.0), |it| Ok(batch(it, alone))).unwrap().len();
        assert_eq!(
            [samples(1, 5.0), samples(3, 0.5), samples(400, 4.0), samples(9000, 2.0)],
            [1, 3, 100, 1000]
        );
    }

    #[test]
    fn an_operation_alone_lasts_from_the_leaders_start_to_the_last_end() {
        let batch = |alone: [(f64, f64); 2]| Batch {
            count: 2,
            spent: Spent { wall: 20.0, cpu: 5.0 },
            alone: alone.into(),
            verified: true,
        };
        let all = batch([(1.0, 2.0), (10.0, 15.0)]).merge(batch([(3.0, 4.0), (9.0, 11.0)]));
        assert_eq!((all.seconds(), Spent::cores([all.spent].into_iter())), (4.0, 0.5));
    }
}
