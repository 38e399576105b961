//! The group through all its generations. Members keep the ranks that they had in the first.

use std::ops::ControlFlow;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
use verbcast::{Address, Error, Group, Message, Outgoing, Pool, Rank, Until};

use super::pulse::{Pulse, TICK};

pub struct Line {
    pub rank: usize,
    pub members: Vec<Address>,
    pub pool: Pool,
    pub pulse: Pulse,
    /// `None` once this member has left, or cannot go on.
    group: Mutex<Option<Group>>,
    /// Whether the listener has ended, so that no further generation will come.
    is_last: AtomicBool,
}

pub enum Event {
    Message(usize, Message),
    /// The others go on without this member, for this reason.
    Lost(usize, String),
}

impl Line {
    pub fn new(group: Group) -> Self {
        Self {
            rank: group.rank().index(),
            members: group.members().into(),
            pool: group.node().pool().clone(),
            pulse: Pulse::default(),
            group: Mutex::new(Some(group)),
            is_last: false.into(),
        }
    }

    fn group(&self) -> Result<Group> {
        self.group.lock().clone().context("the group has ended")
    }

    pub fn leave(&self) {
        let group = self.group.lock().take();
        drop(group);
    }

    /// Starts a message from rank 0 to all, or from another member to rank 0. Once a generation has
    /// taken it on, the later ones finish it.
    pub fn send(&self, message: Outgoing<'_>) -> Result<()> {
        let message = message.until(Until::Free);
        loop {
            let handle = match self.rank {
                0 => self.group()?.start_multicast(message),
                _ => self.group()?.start_send_to(Rank(0), message),
            };
            match handle.try_wait() {
                Ok(Err(failure)) if !failure.resumable => match failure.error {
                    Error::Invalid(_) | Error::System(_) | Error::Left { .. } => {
                        return Err(failure.error.into());
                    }
                    error if self.is_last.load(Relaxed) => return Err(error.into()),
                    // The listener is finding the next generation.
                    _ => thread::sleep(TICK),
                },
                _ => return Ok(()),
            }
            self.pulse.tick();
        }
    }

    /// The listener will find no further generation, so no send may wait for one.
    pub fn end_generations(&self) {
        self.is_last.store(true, Relaxed);
    }

    /// Receives, and shrinks the group whenever it fails, until `hear` has had enough or this
    /// member is alone. After an error the member has left.
    pub fn listen(&self, hear: impl FnMut(Event) -> Result<ControlFlow<()>>) -> Result<()> {
        let outcome = self.follow(hear);
        self.end_generations();
        outcome.inspect_err(|error| {
            self.pulse.stop(format_args!("{error:#}"));
            self.leave();
        })
    }

    fn follow(&self, mut hear: impl FnMut(Event) -> Result<ControlFlow<()>>) -> Result<()> {
        let mut group = self.group()?;
        let mut ranks: Vec<usize> = (0..group.size()).collect();
        loop {
            let error = match group.recv() {
                Ok(message) => {
                    match hear(Event::Message(ranks[message.sender.index()], message))? {
                        ControlFlow::Continue(()) => continue,
                        ControlFlow::Break(()) => return Ok(()),
                    }
                }
                Err(Error::Alone) if self.rank == 0 => return Ok(()),
                Err(error) => error,
            };
            let (blamed, why) = match &error {
                Error::Failed { rank, cause } => (Some(*rank), cause.to_string()),
                Error::Unreachable { rank, reason } => (Some(*rank), reason.clone()),
                _ => (None, error.to_string()),
            };
            if let Some(rank) = blamed {
                _ = hear(Event::Lost(ranks[rank.index()], why.clone()))?;
            } else if matches!(error, Error::Invalid(_) | Error::System(_) | Error::Alone) {
                bail!(error);
            }
            let next = group.shrink().map_err(|error| anyhow!("cannot go on: {error}"))?;
            for departed in next.departed.iter().filter(|it| Some(it.rank) != blamed) {
                let why = "it failed, or was cut off".into();
                _ = hear(Event::Lost(ranks[departed.rank.index()], why))?;
            }
            ranks.retain(|&rank| next.group.members().contains(&self.members[rank]));
            group = next.group;
            let old = self.group.lock().as_mut().map(|it| std::mem::replace(it, group.clone()));
            drop(old);
        }
    }
}
