//! A member of one trial: it multicasts until the group fails, shrinks, and checks every stream.

use std::io::{self, Write};

use anyhow::Result;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};
use verbcast::{Error, Group, Handle, Message, NodeBuilder, Outgoing};

use crate::bench::data;
use crate::bench::method::Stopwatch;
use crate::bench::rows::multicast_schedule;
use crate::bench::team::Team;

/// After this many rounds the links are made and the memory is touched.
const WARM_ROUNDS: u64 = 2;

/// What a survivor tells the process that started it.
#[derive(Serialize, Deserialize)]
pub struct Survival {
    /// When it had finished its first operation in the new generation.
    pub running: f64,
    /// What it used from its first error until then.
    pub cpu_seconds: f64,
    pub departed: Vec<usize>,
    pub verified: bool,
    /// The fabric of each.
    pub links: Vec<String>,
    /// With its block size.
    pub schedule: (String, Option<usize>),
}

/// A message's header: its sender's first rank, its number, and 1 if it is the last.
type Label = [u64; 3];

/// All members' messages, as this member has seen them.
struct Streams {
    me: usize,
    bytes: usize,
    /// How many each member has sent, by its first rank.
    counts: Vec<u64>,
    /// How many streams have had their last message.
    ended: usize,
    verified: bool,
}

pub fn run(node: NodeBuilder, bytes: usize) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let old = node.join_job()?;
    let (me, counts) = (old.rank().index(), vec![0; old.size()]);
    let mut streams = Streams { me, bytes, counts, ended: 0, verified: true };
    (0..WARM_ROUNDS).try_for_each(|_| streams.round(&old, false))?;
    let schedule = multicast_schedule(&old, bytes);
    say(&())?;
    while streams.round(&old, false).is_ok() {}

    let stopwatch = Stopwatch::start();
    let next = old.shrink()?;
    next.group.barrier()?;
    let (running, cpu_seconds) = (super::now(), stopwatch.stop().cpu);
    // The checks must not take the cores from those that are still on their way.
    next.group.barrier()?;

    next.departed.iter().flat_map(|it| &it.messages).for_each(|message| streams.check(message));
    streams.round(&next.group, true)?;
    let survival = Survival {
        running,
        cpu_seconds,
        departed: next.departed.iter().map(|it| it.rank.index()).collect(),
        verified: streams.verified,
        links: next.group.links().iter().map(ToString::to_string).collect(),
        schedule,
    };
    next.group.close()?;
    say(&survival)
}

fn say(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?)
}

fn seed([sender, number, _]: Label) -> u64 {
    (sender << 32) + number
}

impl Streams {
    /// Multicasts one message, and receives until every other member has got as far.
    fn round(&mut self, group: &Group, last: bool) -> Result<(), Error> {
        let number = self.counts[self.me] + 1;
        let sending = self.send(group, [self.me as u64, number, last.into()])?;
        let mut received = Ok(());
        while received.is_ok() && self.awaits(group, number, last) {
            received = group.recv().map(|message| self.check(&message));
        }
        let sent = sending.wait();
        if sent.as_ref().err().is_none_or(|failure| failure.resumable) {
            self.counts[self.me] = number;
        }
        received.and(Ok(sent?))
    }

    fn awaits(&self, group: &Group, number: u64, last: bool) -> bool {
        let behind = |(rank, &count): (usize, &u64)| rank != self.me && count < number;
        if last {
            self.ended + 1 < group.size()
        } else {
            self.counts.iter().enumerate().any(behind)
        }
    }

    fn send(&self, group: &Group, label: Label) -> Result<Handle<()>, Error> {
        let mut payload = group.node().pool().recycled(self.bytes)?;
        data::fill(&mut payload, seed(label));
        let payload = payload.freeze();
        Ok(group.start_multicast(Outgoing::new(&payload).header(bytemuck::bytes_of(&label))))
    }

    /// Each stream must be whole, in order and without repeats.
    fn check(&mut self, message: &Message) {
        let label: Label = bytemuck::try_pod_read_unaligned(&message.header).unwrap_or_default();
        let [sender, number, last] = label;
        let before = self.counts.get_mut(sender as usize).map(|it| std::mem::replace(it, number));
        self.verified &= before.is_some_and(|before| before + 1 == number)
            && data::holds(&message.payload, self.bytes, seed(label));
        self.ended += usize::from(last == 1);
    }
}
