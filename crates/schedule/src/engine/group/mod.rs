//! One group's state, and the messages and work that concern it alone.

mod membership;
mod roster;

use std::time::Duration;

pub(super) use roster::{Contact, Member, Roster};

use super::collective::Collectives;
use super::message::{
    Answer, Credit, Data, Fixed, Folded, Key, Notice, Open, Post, Stable, Stage, Status,
};
use super::observe::{Traffic, Watch};
use super::peers::Peers;
use super::recovery::{Forming, Lineage, Recovery};
use super::stream::Streams;
use super::transfer::{Slices, Transfer};
use super::{Error, Resources};
use crate::plan::Rank;

/// Where a group is in its life.
pub(super) enum Life {
    /// Waiting for the neighbours' greetings.
    Greeting,
    /// From the barrier that ends the join on.
    Running,
    Failed(Error),
}

pub(super) struct Group {
    pub(super) serial: u64,
    pub(super) roster: Roster,
    pub(super) life: Life,
    pub(super) forming: Option<Forming>,
    /// `None` while its predecessor has it, and once its successor does.
    pub(super) lineage: Option<Lineage>,
    /// What it has inherited, until the application asks.
    pub(super) recovery: Recovery,
    pub(super) collectives: Collectives,
    pub(super) streams: Streams,
    pub(super) watch: Watch,
    /// Once the application has let go: for how long the remaining work has not moved.
    pub(super) leaving: Option<Duration>,
    /// Whether the group is in the engine's list of those with work.
    pub(super) active: bool,
}

/// What one turn of a group may do, and what came of it.
pub(super) struct Turn<'a> {
    pub(super) peers: &'a mut Peers,
    pub(super) resources: &'a mut Resources,
    /// The bytes that may still be copied or sent.
    pub(super) allowance: usize,
    pub(super) moved: bool,
    /// Whether something waits for a link or for its allowance, which no message will announce.
    pub(super) again: bool,
    /// What a call that borrows has been resumed with.
    pub(super) slices: Option<&'a Slices<'a>>,
    /// Whether such a call could go on if it were.
    pub(super) needs_caller: bool,
}

impl Group {
    /// Takes note of a message. What it makes possible happens in [`advance`](Self::advance).
    #[inline]
    pub(super) fn receive(
        &mut self,
        from: Rank,
        tag: u8,
        message: &[u8],
        resources: &mut Resources,
    ) -> Result<(), Error> {
        fn parse<T: Fixed>(from: Rank, message: &[u8]) -> Result<(T, &[u8]), Error> {
            T::parse(message).ok_or_else(|| Error::protocol(from, "a message is too short"))
        }
        let member = &mut self.roster.members[from.index()];
        let stray = || Error::protocol(from, "a message names no running transfer");
        let has_stash = member.calls.front().is_some();
        let follows_opening = |key: Key| has_stash && key.sender().is_none();
        match tag {
            Data::TAG => member.calls.stash(from, message),
            Credit::TAG => member.calls.take_credit(from, parse::<Credit>(from, message)?.0),
            Post::TAG => {
                let (post, bytes) = parse::<Post>(from, message)?;
                match self.leaving {
                    None => self.streams.on_post(&mut self.roster, from, post, bytes, resources),
                    Some(_) => Ok(()),
                }
            }
            Status::TAG => self.streams.on_status(
                &mut self.roster,
                from,
                parse::<Status>(from, message)?.0,
                resources,
            ),
            Stable::TAG => {
                let id = parse::<Stable>(from, message)?.0.id;
                self.streams.on_stable(&mut self.roster, from, id, resources);
                Ok(())
            }
            Answer::TAG => {
                self.streams.on_answer(from, parse::<Answer>(from, message)?.0, resources);
                Ok(())
            }
            Open::TAG => {
                let open = parse::<Open>(from, message)?.0;
                match open.key.sender() {
                    None => member.calls.stash(from, message),
                    Some(_) => self.streams.on_open(from, open),
                }
            }
            Stage::TAG => {
                let stage = parse::<Stage>(from, message)?.0;
                match follows_opening(stage.key) {
                    true => member.calls.stash(from, message),
                    false => self.transfer(stage.key).ok_or_else(stray)?.on_stage(from, stage),
                }
            }
            Notice::TAG => {
                let notice = parse::<Notice>(from, message)?.0;
                member.counters.received(Traffic::block(notice.bytes as usize));
                let taken = match follows_opening(notice.key) {
                    true => member.calls.stash(from, message),
                    false => self.transfer(notice.key).ok_or_else(stray)?.on_notice(from, notice),
                };
                // A block that is written takes no turn here, and is progress all the same.
                self.note_progress();
                taken
            }
            // The transfer may have sent its last partial, and ended.
            Folded::TAG => self
                .transfer(parse::<Folded>(from, message)?.0.key)
                .map_or(Ok(()), |it| it.on_folded(from)),
            _ => Err(Error::protocol(from, "a message has an unknown tag")),
        }
    }

    fn transfer(&mut self, key: Key) -> Option<&mut Transfer> {
        match key.sender() {
            None => self.collectives.transfer(key),
            Some(_) => self.streams.transfer(key),
        }
    }

    /// Does what can be done now.
    pub(super) fn advance(&mut self, turn: &mut Turn<'_>) {
        if let Err(error) = self.try_advance(turn) {
            self.fail(error, turn.peers, turn.resources);
            turn.moved = true;
        }
        if turn.moved {
            self.note_progress();
        }
    }

    fn note_progress(&mut self) {
        if let Some(stuck) = &mut self.leaving {
            *stuck = Duration::ZERO;
        }
    }

    fn try_advance(&mut self, turn: &mut Turn<'_>) -> Result<(), Error> {
        if let Life::Greeting = self.life {
            self.greet(turn.peers, turn.resources)?;
        }
        if let Life::Running = self.life {
            // Each kind of work has its own allowance, so that neither starves the other.
            let allowance = turn.allowance;
            self.collectives.advance(&mut self.roster, turn)?;
            // After a handover, the second call is the barrier which shows that all have committed.
            if self.collectives.finished() > 1 {
                self.streams.unpause();
            }
            let left = std::mem::replace(&mut turn.allowance, allowance);
            self.streams.advance(&mut self.roster, turn)?;
            turn.allowance = turn.allowance.min(left);
        }
        Ok(())
    }

    /// Fails if the group cannot take new work.
    #[inline(always)]
    pub(super) fn check_running(&self) -> Result<(), Error> {
        match &self.life {
            Life::Running if self.roster.joining.is_none() => Ok(()),
            _ => Err(self.refusal()),
        }
    }

    #[cold]
    fn refusal(&self) -> Error {
        match &self.life {
            Life::Failed(error) => error.clone(),
            _ => Error::Invalid("the group has not formed yet".into()),
        }
    }
}
