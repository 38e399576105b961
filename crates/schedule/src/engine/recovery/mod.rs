//! How a generation forms: from nothing, or from an earlier one whose streams it carries on.
//!
//! A member *commits* a generation once it knows that all have entered it, and has all their
//! reports. Only then do its streams move, so an attempt that fails loses nothing.

mod handover;
mod lineage;
mod shrink;

pub(super) use handover::{Entry, Handover, Legacy, MAX_RUNS, Origin};
pub(super) use lineage::{Edition, Lineage, Suspicions};
use verbcast_fabric::{Address, Frozen};

use super::group::{Group, Life};
use super::{
    Collective, Engine, Error, Generation, GroupId, GroupName, Outcome, Ticket, group_mut,
};
use crate::plan::Rank;

/// A join that has yet to end.
pub(super) struct Forming {
    pub(super) ticket: usize,
    /// The generation whose streams this one is to carry on.
    pub(super) predecessor: Option<GroupId>,
    /// Whether an attempt that fails is followed by another.
    shrinks: bool,
    has_reported: bool,
}

/// What became of the streams of the generation before.
#[derive(Debug, Default)]
pub struct Recovery {
    /// Whether this member's streams go on. They do not if it has missed a generation.
    pub carried_on: bool,
    /// The members whose streams have ended.
    pub departed: Vec<Departure>,
    /// This member's unfinished messages, in order.
    pub resumed: Vec<Resumption>,
    /// How many blocks of the others' unfinished messages were here, and have been kept.
    pub kept_blocks: u64,
}

/// A member that is not in the new generation, or is there as a new process.
#[derive(Debug)]
pub struct Departure {
    /// Its rank in the generation before.
    pub rank: Rank,
    /// For each survivor, by its new rank: it holds all of the member's messages up to this ID.
    pub held: Vec<(Rank, u64)>,
}

/// A message that is being finished.
#[derive(Debug)]
pub struct Resumption {
    /// Its header.
    pub header: Frozen,
    /// Its one receiver, by its new rank.
    pub to: Option<Rank>,
    /// Completes once the survivors hold it.
    pub ticket: Ticket,
}

fn succeeded() -> Error {
    Error::Invalid("this generation has a successor already; go on from that one".into())
}

impl Engine {
    /// Starts joining a later generation with a list from an authority, and carries the streams of
    /// `old` on. The ticket completes once it has formed; [`recovered`](Self::recovered) then
    /// tells the rest. New members call [`join`](Self::join).
    pub fn rejoin(
        &mut self,
        old: GroupId,
        generation: Generation,
        members: &[Address],
    ) -> Result<(GroupId, Ticket), Error> {
        let Group { roster, lineage, .. } = group_mut(&mut self.groups, old)?;
        let (name, earlier) =
            (GroupName { generation, ..roster.name }, lineage.clone().ok_or_else(succeeded)?);
        // Attempts to shrink use generations up, but what they formed is no authority's concern.
        if generation <= roster.name.generation {
            let current = roster.name.generation.0;
            return Err(Error::Invalid(format!(
                "generation {} is not after {current}, which the group is in; give a later one",
                generation.0
            )));
        }
        let tuning = roster.planner.tuning;
        let rank = self.check_join(name, members, &tuning)?;
        self.supersede(old)?;
        self.groups[old.index].lineage =
            Some(Lineage::new(name, members, rank.index()).succeeding(&earlier));
        let group = self.successor(old.index, self.groups.vacant_key(), name, members)?;
        Ok(self.start_forming(group, Some(old), false))
    }

    /// The name, rank and members of a generation that has formed, and once, what it has inherited.
    pub fn recovered(
        &mut self,
        id: GroupId,
    ) -> Result<(GroupName, Rank, Vec<Address>, Recovery), Error> {
        let Group { roster, recovery, .. } = group_mut(&mut self.groups, id)?;
        Ok((roster.name, roster.rank, roster.addresses(&self.peers), std::mem::take(recovery)))
    }

    /// Ends a generation, so that another can follow.
    fn supersede(&mut self, old: GroupId) -> Result<(), Error> {
        let group = group_mut(&mut self.groups, old)?;
        if group.roster.joining.is_some() {
            return Err(Error::Invalid("the group has not formed".into()));
        } else if group.lineage.is_none() || self.successor_of(old.index).is_some() {
            return Err(succeeded());
        }
        self.fail(old.index, Error::Superseded);
        Ok(())
    }

    /// The group that is forming to succeed group `old`.
    fn successor_of(&self, old: usize) -> Option<usize> {
        let old = Some(GroupId { index: old, serial: self.groups[old].serial });
        let follows =
            |group: &Group| group.forming.as_ref().is_some_and(|it| it.predecessor == old);
        self.groups.iter().find_map(|(index, group)| follows(group).then_some(index))
    }

    /// A group with the settings of group `old`, which this member is about to enter.
    fn successor(
        &mut self,
        old: usize,
        channel: usize,
        name: GroupName,
        members: &[Address],
    ) -> Result<Group, Error> {
        let Group { roster, streams, .. } = &self.groups[old];
        let (tuning, own_buffers) = (roster.planner.tuning, streams.receiver.waits_for_buffers);
        let mut group = self.new_group(channel, name, members, tuning, own_buffers)?;
        group.roster.recovers = true;
        let edition = (name.generation, group.roster.digest);
        self.groups[old].lineage.iter_mut().for_each(|lineage| lineage.entered.push(edition));
        Ok(group)
    }

    pub(super) fn start_forming(
        &mut self,
        mut group: Group,
        predecessor: Option<GroupId>,
        shrinks: bool,
    ) -> (GroupId, Ticket) {
        let (ticket, Group { roster, serial, .. }) = (self.resources.tickets.issue(), &group);
        let id = GroupId { index: roster.channel as usize, serial: *serial };
        if predecessor.is_none() {
            let mut lineage =
                Lineage::new(roster.name, &roster.addresses(&self.peers), roster.rank.index());
            lineage.entered.push((roster.name.generation, roster.digest));
            group.lineage = Some(lineage);
        }
        group.forming = Some(Forming { ticket, predecessor, shrinks, has_reported: false });
        self.groups.insert(group);
        self.announce(id.index);
        self.run_now(id.index);
        (id, Ticket(ticket))
    }

    /// Whether this member has entered that generation and gone on to another attempt. Those
    /// that formed it hear so from their neighbours, and must not take the member to have left.
    pub(super) fn has_moved_on(&self, name: GroupName) -> bool {
        let lineages = self.groups.iter().filter_map(|(_, group)| group.lineage.as_ref());
        let mut entered = lineages.filter(|it| it.base.id == name.id).flat_map(|it| &it.entered);
        entered.any(|(generation, _)| *generation == name.generation)
    }

    /// Takes a join as far as it goes. Returns whether that gave the group more to do.
    pub(super) fn form(&mut self, index: usize) -> bool {
        let Group { forming: Some(forming), life, roster, leaving, .. } = &self.groups[index]
        else {
            return false;
        };
        let old = forming.predecessor.map(|old| {
            (old.index, self.groups.get(old.index).is_some_and(|it| it.serial == old.serial))
        });
        let ended = match (life, old) {
            (
                Life::Failed(
                    Error::Failed { .. }
                    | Error::Unreachable { .. }
                    | Error::Left { .. }
                    | Error::Superseded,
                ),
                Some((old, true)),
            ) if forming.shrinks && leaving.is_none() => match self.try_again(index, old) {
                Ok(()) => return true,
                Err(error) => Err(error),
            },
            (Life::Failed(error), _) => {
                let error = error.clone();
                old.filter(|old| old.1).into_iter().for_each(|(old, _)| self.blame(index, old));
                Err(error)
            }
            (_, Some((_, false))) => Err(Error::Left { rank: roster.rank }),
            _ if !roster.surveyed => return false,
            _ if !roster.recovers => Ok(()),
            _ => match self.hand_over(index, old.map(|old| old.0)).transpose() {
                None => return false,
                Some(ended) => ended,
            },
        };
        let group = &mut self.groups[index];
        match &ended {
            Ok(()) => {
                group.roster.joining = None;
                self.resources.events.formed(&group.roster);
            }
            Err(error) => group.fail(error.clone(), &mut self.peers, &mut self.resources),
        }
        if let Some(Forming { ticket, .. }) = group.forming.take() {
            self.resources
                .tickets
                .finish(ticket, Outcome { error: ended.err(), ..Outcome::default() });
        }
        true
    }

    /// Reports, and commits once all others have.
    fn hand_over(&mut self, index: usize, old: Option<usize>) -> Result<Option<()>, Error> {
        let (group, mut old) = match old.and_then(|old| self.groups.get2_mut(index, old)) {
            Some((group, old)) => (group, Some(old)),
            None => (&mut self.groups[index], None),
        };
        let Group { roster, streams, forming, collectives, .. } = group;
        if forming.as_mut().is_some_and(|it| !std::mem::replace(&mut it.has_reported, true)) {
            let report = old.as_deref().map_or_else(|| vec![Entry::End(None)], Group::report);
            streams.handover.send(&report, roster, &mut self.peers)?;
        }
        if !streams.handover.settle() {
            return Ok(None);
        }
        if let Some(old) = &mut old {
            group.lineage = old.lineage.take();
            group
                .lineage
                .iter_mut()
                .for_each(|lineage| lineage.commit(roster.addresses(&self.peers)));
        }
        // Nothing is posted until all have committed, which this barrier shows.
        collectives.enqueue(Collective::barrier(), Default::default(), &mut self.resources);
        let old = old.map(|old| (&mut old.streams, &mut old.roster));
        if let Err(error) = streams.inherit(roster, old, &mut group.recovery, &mut self.resources) {
            group.fail(error, &mut self.peers, &mut self.resources);
        }
        Ok(Some(()))
    }
}

impl Group {
    /// What this generation leaves to the next.
    fn report(&self) -> Vec<Entry> {
        let Self { roster, streams, lineage, .. } = self;
        let entered =
            lineage.iter().flat_map(|lineage| &lineage.entered).copied().map(Entry::Entered);
        let (origin, committed) =
            (roster.members[roster.rank.index()].origin, (roster.name.generation, roster.digest));
        let legacy = Legacy { origin, committed, last_id: streams.last_id() };
        let struck = streams.handover.struck.iter().copied().map(Entry::Struck);
        entered
            .chain(struck)
            .chain(streams.holdings(roster))
            .chain([Entry::End(Some(legacy))])
            .collect()
    }
}
