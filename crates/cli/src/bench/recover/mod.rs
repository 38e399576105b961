//! `recover`: this process starts members, kills one, and times the others' way back.
//!
//! Each trial has new processes. They share this machine's clock, so their times compare with the
//! kill's.

pub mod member;

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};
use serde::de::DeserializeOwned;
use verbcast::{Key, Node};

use super::latency::Latency;
use super::output::{Row, fabrics_text};
use super::progress::Progress;
use super::{Args, Work, member_command, sweep};
use crate::run;
use member::Survival;

const FEW_TRIALS: u64 = 5;
/// The kill comes up to this long after all members are under way, so at any point of a message.
const SPREAD_US: u64 = 10_000;

pub fn run(args: &Args, work: &Work, members: u16) -> Result<()> {
    // This process alone measures and prints.
    let node = Node::builder().key(Key::generate()?).listen(([127, 0, 0, 1], 0).into()).build()?;
    let mut alone = node.join(0, 0, &[node.address().clone()])?;
    sweep(args, work, &mut alone, true, |_, bytes, progress| {
        measure(work, members, bytes, progress).map(Some)
    })?
    .into_result()
}

fn measure(work: &Work, members: u16, bytes: usize, progress: &Progress) -> Result<Row> {
    let (begun, size) = (Instant::now(), usize::from(members));
    let goes_on = |done: u64| match work.iters {
        Some(iters) => done < iters,
        None => done < FEW_TRIALS || begun.elapsed() < work.seconds,
    };
    let (mut times, mut all, mut verified) = (Vec::new(), Vec::new(), true);
    while goes_on(times.len() as u64) {
        progress.begin(format!("trial {}", times.len() + 1));
        let victim = victim(times.len(), size);
        let (killed, survivors) = trial(members, bytes, victim)?;
        times.push(survivors.iter().map(|it| it.running - killed).fold(0.0, f64::max));
        verified &= survivors.iter().all(|it| it.verified && it.departed == [victim]);
        all.extend(survivors);
    }
    let Latency { p50, p99, max, samples } = Latency::of(times.clone());
    let fabrics: BTreeSet<_> = all.iter().flat_map(|it| it.links.iter().cloned()).collect();
    Ok(Row {
        op: work.op,
        fabric: fabrics_text(fabrics),
        members: size,
        bytes,
        schedule: all[0].schedule.0.clone(),
        time_us: p50 * 1e6,
        gbit_s: 0.0,
        operations: times.len() as u64,
        verified,
        block_bytes: all[0].schedule.1,
        cpu_cores: all.iter().map(|it| it.cpu_seconds).sum::<f64>() / times.iter().sum::<f64>(),
        links: all.iter().map(|it| it.links.len()).max().unwrap_or(0),
        bidirectional: false,
        number: None,
        operator: None,
        in_place: false,
        logged: false,
        p50_us: p50 * 1e6,
        p99_us: p99 * 1e6,
        max_us: max * 1e6,
        samples,
        subject: format!("recover among {size} members"),
    })
}

/// Rank 0, then the middle rank, then the next after each.
fn victim(trial: usize, members: usize) -> usize {
    (trial / 2 + trial % 2 * (members / 2)) % members
}

/// When the victim was killed, and what each survivor found.
fn trial(members: u16, bytes: usize, victim: usize) -> Result<(f64, Vec<Survival>)> {
    let mut command = member_command(&["--recovering", &bytes.to_string()])?;
    let _reserved = run::describe_job(&mut command, members)?;
    let start = |rank: u16| {
        command.env("VERBCAST_RANK", rank.to_string()).stdin(Stdio::null()).stdout(Stdio::piped());
        let mut child = command.spawn().context("cannot start the members")?;
        let lines = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Process { rank, child, lines })
    };
    let mut processes = (0..members).map(start).collect::<Result<Vec<_>>>()?;
    processes.iter_mut().try_for_each(Process::hear::<()>)?;
    thread::sleep(Duration::from_micros(fastrand::u64(..SPREAD_US)));
    let (mut victim, killed) = (processes.remove(victim), now());
    victim.child.kill()?;
    Ok((killed, processes.iter_mut().map(Process::hear).collect::<Result<_>>()?))
}

/// In seconds, and the same in all processes of a machine.
fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// A member, which ends when this is dropped.
struct Process {
    rank: u16,
    child: Child,
    lines: BufReader<ChildStdout>,
}

impl Process {
    fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        self.lines.read_line(&mut line)?;
        serde_json::from_str(&line).ok().with_context(|| format!("member {} failed", self.rank))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rank_0_and_the_middle_die_first_and_all_in_turn() {
        assert!((0..8).map(|trial| victim(trial, 8)).eq([0, 4, 1, 5, 2, 6, 3, 7]));
        assert!((0..4).map(|trial| victim(trial, 3)).eq([0, 1, 1, 2]));
    }
}
