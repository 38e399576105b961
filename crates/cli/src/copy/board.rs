//! What rank 0 knows of the other members.

use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use parking_lot::{Condvar, Mutex};
use verbcast::Address;

use super::line::Event;
use super::protocol::{Report, Set};
use super::pulse::{Pulse, TICK};
use super::show::{Progress, printable};

pub struct Board {
    state: Mutex<State>,
    changed: Condvar,
    pub progress: Progress,
}

struct State {
    /// From rank 1 on.
    members: Vec<Member>,
    /// Of the answers to the open question.
    union: Set,
}

struct Member {
    host: String,
    is_idle: bool,
    has_failed: bool,
    /// How far it is in the stream. One that is lost is not waited for.
    taken: Option<u64>,
    answers: usize,
}

impl Board {
    pub fn new(addresses: &[Address]) -> Self {
        let member = |address: &Address| Member {
            host: address.host().to_string(),
            is_idle: false,
            has_failed: false,
            taken: Some(0),
            answers: 0,
        };
        let members = addresses[1..].iter().map(member).collect();
        let state = Mutex::new(State { members, union: Set::default() });
        Self { state, changed: Condvar::new(), progress: Progress::new() }
    }

    pub fn hear(&self, event: Event) -> Result<ControlFlow<()>> {
        let (rank, report, is_lost) = match event {
            Event::Message(rank, it) => (rank, postcard::from_bytes(&it.payload)?, false),
            Event::Lost(rank, why) => (rank, Report::Failed(why), true),
        };
        ensure!(rank != 0, "the other members have lost rank 0");
        let State { members, union } = &mut *self.state.lock();
        let member = &mut members[rank - 1];
        match report {
            Report::HostName(name) => {
                member.host = format!("{}, {}", printable(&name), member.host)
            }
            Report::Idle => member.is_idle = true,
            Report::Taken(offset) => member.taken = member.taken.map(|it| it.max(offset)),
            Report::Answer(set) => {
                union.add(&set);
                member.answers += 1;
            }
            Report::Failed(_) if member.has_failed => {}
            Report::Failed(why) => {
                member.has_failed = true;
                self.progress.error(&format!("{}: {}", member.name(rank), printable(&why)));
            }
        }
        member.taken.take_if(|_| is_lost);
        self.changed.notify_all();
        Ok(ControlFlow::Continue(()))
    }

    /// Waits until all have taken the stream up to `offset`.
    pub fn await_taken(&self, offset: u64, pulse: &Pulse) -> Result<()> {
        self.wait(pulse, |member| member.taken.is_none_or(|taken| taken >= offset))
    }

    /// Waits until each writer has given `count` answers, and returns the union of the last.
    pub fn await_answers(&self, count: usize, pulse: &Pulse) -> Result<Set> {
        self.wait(pulse, |member| member.answers >= count || !member.is_at_work())?;
        Ok(std::mem::take(&mut self.state.lock().union))
    }

    fn wait(&self, pulse: &Pulse, is_there: impl Fn(&Member) -> bool) -> Result<()> {
        let mut state = self.state.lock();
        loop {
            pulse.beat()?;
            let members = || state.members.iter();
            ensure!(
                members().any(|it| !it.is_idle || it.has_failed),
                "the job has no member on another host; start one on each, or use --members N"
            );
            ensure!(members().any(Member::is_at_work), "no host is left to copy to");
            self.progress.reach(members().filter_map(|it| it.taken).min().unwrap_or(0));
            if members().all(&is_there) {
                return Ok(());
            }
            self.changed.wait_for(&mut state, TICK);
        }
    }

    /// How many writers have not failed, and the names of the members that have.
    pub fn tally(&self) -> (usize, Vec<String>) {
        let members = &self.state.lock().members;
        let failed = members.iter().zip(1..).filter(|(member, _)| member.has_failed);
        let failed = failed.map(|(member, rank)| member.name(rank)).collect();
        (members.iter().filter(|it| it.is_at_work()).count(), failed)
    }
}

impl Member {
    fn is_at_work(&self) -> bool {
        !self.is_idle && !self.has_failed
    }

    fn name(&self, rank: usize) -> String {
        format!("rank {rank} ({})", self.host)
    }
}
