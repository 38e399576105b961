//! `write --pattern`: streams between the members of a group, each timed by its sender.
//!
//! A stream lasts for a time, not for a count, so that a slow link holds up no round for long.

mod end;
mod report;
mod rounds;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use anyhow::{Context, Result};
use futures::executor::block_on;
use futures::future::{try_join, try_join_all};
use serde::{Deserialize, Serialize};
use verbcast::{Frozen, Group, Outgoing, Rank};

use super::method::{Spent, Stopwatch};
use super::progress::Progress;
use super::team::{OUT_OF_STEP, Team};
use super::work::Pattern;
use super::{Work, data};
use end::End;
use report::{Flow, Report};
use rounds::{Round, rounds};

/// A sender's messages in flight add up to about this, which hides each one's handshake.
const IN_FLIGHT_BYTES: usize = 2 << 20;
/// The header of a stream's last message.
const LAST: &[u8] = b"last";

#[derive(Serialize, Deserialize)]
struct Sent {
    count: u64,
    /// Until the receiver held the last message.
    seconds: f64,
}

#[derive(Serialize, Deserialize)]
struct Received {
    count: u64,
    verified: bool,
}

/// What members saw of each stream, by sender and receiver, and what they spent on each round.
#[derive(Default, Serialize, Deserialize)]
struct Log {
    sent: BTreeMap<(usize, usize), (Sent, End)>,
    received: BTreeMap<(usize, usize), (Received, End)>,
    spent: Vec<Spent>,
}

impl Log {
    fn merge(mut self, other: Self) -> Self {
        self.sent.extend(other.sent);
        self.received.extend(other.received);
        self.spent.iter_mut().zip(other.spent).for_each(|(all, more)| *all = all.beside(more));
        self
    }
}

/// Only the leader gets the report, whose size is the square of the group's.
pub fn measure(
    group: &mut Group,
    work: &Work,
    pattern: Pattern,
    len: usize,
    progress: &Progress,
) -> Result<Option<Report>> {
    let (me, members, mut log) = (group.index(), group.size(), Log::default());
    let mut buffer = group.node().pool().recycled(len)?;
    let seed = |round: usize, sender: usize| (round * members + sender) as u64;
    let rounds = rounds(pattern, work.bidirectional, me, members);
    for (number, round) in rounds.iter().enumerate() {
        progress.step("round", number as u64 + 1, rounds.len() as u64);
        data::fill(&mut buffer, seed(number, me));
        let payload = buffer.freeze();
        Group::barrier(group)?;
        // The first messages pay for connecting, registering and page faults.
        let depth = depth(len, round) as u64;
        exchange(group, round, &payload, |count, _| count >= depth)?;
        let ends = || round.targets.iter().chain(&round.sources).map(|&peer| End::of(group, peer));
        let before = ends().collect::<Result<Vec<_>>>()?;
        Group::barrier(group)?;
        let watch = Stopwatch::start();
        let (sent, arrived) = exchange(group, round, &payload, |count, start| match work.iters {
            Some(iters) => count >= iters,
            None => start.elapsed() >= work.seconds,
        })?;
        log.spent.push(watch.stop());
        let ends = ends().zip(&before).map(|(after, before)| Ok(after?.since(before)));
        let mut ends = ends.collect::<Result<Vec<_>>>()?.into_iter();
        for ((&to, sent), end) in round.targets.iter().zip(sent).zip(&mut ends) {
            log.sent.insert((me, to), (sent, end));
        }
        for (&from, end) in round.sources.iter().zip(ends) {
            let (count, last) = arrived.get(&from).context(OUT_OF_STEP)?;
            let verified = data::holds(last, len, seed(number, from));
            log.received.insert((from, me), (Received { count: *count, verified }, end));
        }
        buffer = payload.thaw().ok().context("a sent payload is still in use")?;
    }
    let Some(mut log) = group.fold(log, Log::merge)? else { return Ok(None) };
    let flows = log.sent.into_iter().map(|((from, to), (sent, sender))| {
        let (received, receiver) = log.received.remove(&(from, to)).context(OUT_OF_STEP)?;
        let seconds = sent.seconds / sent.count as f64;
        Ok(Flow {
            from,
            to,
            time_us: seconds * 1e6,
            gbit_s: len as f64 * 8e-9 / seconds,
            operations: sent.count,
            verified: received.verified && received.count == sent.count,
            slow: false,
            sender,
            receiver,
        })
    });
    Ok(Some(Report::new(work, pattern, members, len, flows.collect::<Result<_>>()?, &log.spent)))
}

/// How many messages each stream keeps in flight.
fn depth(len: usize, round: &Round) -> usize {
    (IN_FLIGHT_BYTES / (len * round.targets.len()).max(1)).clamp(2, 32)
}

/// How many messages came from each sender, and the last of them.
type Arrived = BTreeMap<usize, (u64, Frozen)>;

/// Runs all streams of a round, each until `is_last` says so of its count and its start.
fn exchange(
    group: &Group,
    round: &Round,
    payload: &Frozen,
    is_last: impl Fn(u64, Instant) -> bool,
) -> Result<(Vec<Sent>, Arrived)> {
    let send = async |to: usize| {
        let (start, mut count, mut in_flight) = (Instant::now(), 0, VecDeque::new());
        let mut ended = false;
        while !ended {
            count += 1;
            ended = is_last(count, start);
            let message = Outgoing::new(payload).header(if ended { LAST } else { &[] });
            in_flight.push_back(group.start_send_to(Rank(to as u32), message));
            let keep = if ended { 0 } else { depth(payload.len(), round) - 1 };
            for handle in in_flight.drain(..in_flight.len().saturating_sub(keep)) {
                handle.await?;
            }
        }
        anyhow::Ok(Sent { count, seconds: start.elapsed().as_secs_f64() })
    };
    let receive = async {
        let (mut arrived, mut open) = (Arrived::new(), round.sources.len());
        while open > 0 {
            let message = group.start_recv().await.map_err(verbcast::Error::from)?;
            let (count, last) = arrived.entry(message.sender.index()).or_default();
            *count += 1;
            if *message.header == *LAST {
                (*last, open) = (message.payload, open - 1);
            }
        }
        Ok(arrived)
    };
    let done = block_on(try_join(try_join_all(round.targets.iter().map(|&to| send(to))), receive))?;
    group.barrier()?;
    Ok(done)
}
