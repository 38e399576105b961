//! What the application asks of a group.

use std::collections::HashSet;
use std::task::Waker;
use std::time::Duration;

use verbcast_fabric::{Address, Buffer, Route};

use super::group::{Group, Life, Member, Roster};
use super::message::{Answer, Fixed, MAX_CHANNELS};
use super::recovery::Origin;
use super::stream::Streams;
use super::{
    Delivery, Ended, Engine, Error, GroupId, GroupName, MAX_MEMBERS, Outcome, Outgoing, Planner,
    Ticket, Tuning, find_group, group_mut,
};
use crate::plan::{Cost, Hosts, Rank};

/// A group that is being joined.
#[derive(Debug)]
pub struct Joining {
    /// The group. It must be [left](Engine::leave) in the end, even if the join fails.
    pub group: GroupId,
    /// This member's rank.
    pub rank: Rank,
    /// Completes once all members have joined.
    pub ticket: Ticket,
}

impl Engine {
    /// Starts joining a group. With `own_buffers`, large payloads wait for the application to
    /// accept them even while the memory budget has room.
    pub fn join(
        &mut self,
        name: GroupName,
        members: &[Address],
        tuning: Tuning,
        own_buffers: bool,
    ) -> Result<Joining, Error> {
        let group = self.new_group(self.groups.vacant_key(), name, members, tuning, own_buffers)?;
        let rank = group.roster.rank;
        let (group, ticket) = self.start_forming(group, None, false);
        Ok(Joining { group, rank, ticket })
    }

    /// A group that is to be put at `index`, and then [announced](Self::announce).
    pub(super) fn new_group(
        &mut self,
        index: usize,
        name: GroupName,
        members: &[Address],
        tuning: Tuning,
        own_buffers: bool,
    ) -> Result<Group, Error> {
        let rank = self.check_join(name, members, &tuning)?;
        let mut digest = blake3::Hasher::new();
        members.iter().for_each(|address| _ = digest.update(format!("{address} ").as_bytes()));
        let Tuning { schedule, block_bytes, stable } = tuning;
        digest.update(format!("{schedule} {} {stable}", block_bytes.unwrap_or(0)).as_bytes());
        let member = |(rank, address)| {
            Member::new(self.peers.know(address), Origin(name.generation, Rank(rank)))
        };
        let list = (0..).zip(members).map(member).collect();
        let roster = Roster {
            name,
            digest: std::array::from_fn(|at| digest.finalize().as_bytes()[at]),
            channel: index as u32,
            rank,
            members: list,
            planner: Planner {
                tuning,
                hosts: Hosts::new(members.iter().map(Address::host)),
                cost: Cost::default(),
                own: Vec::new(),
            },
            spares: Default::default(),
            most_spins: u32::MAX,
            joining: Some(self.resources.settings.join_timeout),
            surveyed: false,
            recovers: false,
            shrunk: None,
            listening: false,
            gone: 0,
            stalled: None,
        };
        let mut streams = Streams::default();
        streams.receiver.waits_for_buffers = own_buffers && !stable;
        Ok(Group {
            serial: self.next_serial(),
            roster,
            life: Life::Greeting,
            forming: None,
            lineage: None,
            recovery: Default::default(),
            collectives: Default::default(),
            streams,
            watch: Default::default(),
            leaving: None,
            active: false,
        })
    }

    /// Makes a new group known by its name, and hands it the greetings that came before.
    pub(super) fn announce(&mut self, index: usize) {
        let name = self.groups[index].roster.name;
        self.names.insert(name, index);
        for peer in self.peers.linked.clone() {
            let early: Vec<_> = self.peers.all[peer]
                .early
                .extract_if(.., |(_, hello)| hello.name == name)
                .collect();
            early.into_iter().for_each(|(channel, hello)| self.on_hello(peer, channel, hello));
        }
    }

    pub(super) fn check_join(
        &self,
        name: GroupName,
        members: &[Address],
        tuning: &Tuning,
    ) -> Result<Rank, Error> {
        let invalid = |message| Err(Error::Invalid(message));
        tuning.check()?;
        if members.len() > MAX_MEMBERS {
            return invalid(format!(
                "the list has {} members, and may have {MAX_MEMBERS}",
                members.len()
            ));
        }
        if self.groups.len() == MAX_CHANNELS {
            return invalid(format!("a node can be in at most {MAX_CHANNELS} groups"));
        }
        if self.names.contains_key(&name) {
            let GroupName { id, generation } = name;
            return invalid(format!(
                "this node is already in generation {} of group {id}",
                generation.0
            ));
        }
        let mut seen = HashSet::new();
        if let Some(twice) = members.iter().find(|address| !seen.insert(*address)) {
            return invalid(format!("{twice} is in the member list twice"));
        }
        match members.iter().position(|address| *address == self.address) {
            Some(rank) => Ok(Rank(rank as u32)),
            None => invalid(format!(
                "this node's address, {}, is not in the member list; list each node by what \
                     `Node::address` gives, which the settings `host_name` and `ports` decide",
                self.address
            )),
        }
    }

    /// Leaves a group, once what has been started in it is done or has stopped moving.
    pub fn leave(&mut self, id: GroupId) {
        if id.is_logged() {
            self.leave_logged(id);
        } else if let Ok(group) = group_mut(&mut self.groups, id) {
            group.streams.receiver.close(&mut self.resources);
            group.leaving = Some(Duration::ZERO);
            self.run_now(id.index);
        }
    }

    /// Fails if the group has.
    pub fn check(&mut self, id: GroupId) -> Result<(), Error> {
        group_mut(&mut self.groups, id)?.check_running()
    }

    /// What the members of a group have agreed on, once it has formed.
    pub fn planner(&mut self, id: GroupId) -> Result<&Planner, Error> {
        if id.is_logged() {
            return self.logged_planner(id);
        }
        Ok(&group_mut(&mut self.groups, id)?.roster.planner)
    }

    /// The route of the link to a member, if there is a link.
    pub fn route(&mut self, id: GroupId, rank: Rank) -> Option<&Route> {
        if id.is_logged() {
            return self.logged_route(id, rank);
        }
        group_mut(&mut self.groups, id).ok()?.roster.route(rank, &self.peers)
    }

    #[cold]
    pub(super) fn fail(&mut self, index: usize, error: Error) -> Error {
        self.groups[index].fail(error.clone(), &mut self.peers, &mut self.resources);
        self.peers.flush();
        error
    }

    /// Sends a message to one member, or to all others. Returns `None` if the send is complete.
    #[inline]
    pub fn send(
        &mut self,
        id: GroupId,
        to: Option<Rank>,
        message: &Outgoing<'_>,
    ) -> Result<Option<Ticket>, Error> {
        let group = group_mut(&mut self.groups, id)?;
        group.check_running()?;
        Streams::check(to, message, &group.roster)?;
        self.resources.settings.check_payload(message.bytes().len() as u64)?;
        let ticket = group.streams.send(
            to,
            message,
            &mut group.roster,
            &mut self.peers,
            &mut self.resources,
        );
        match group.streams.is_idle(&group.roster) {
            true => self.peers.flush(),
            false => self.run_now(id.index),
        }
        Ok(ticket?.map(Ticket))
    }

    #[inline]
    pub(super) fn receive_in(
        &mut self,
        id: GroupId,
        offers: bool,
    ) -> Option<Result<Delivery, Ended>> {
        let Some(group) = find_group(&mut self.groups, id) else {
            return self.logged_name(id).map(|group| Err(Ended { group, error: id.refusal() }));
        };
        let (name, running) = (group.roster.name, !matches!(group.life, Life::Failed(_)));
        let ended = |error| Some(Err(Ended { group: name, error }));
        match (
            group.streams.take(id, offers, running, &mut group.roster, &mut self.resources),
            &group.life,
        ) {
            (Err(error), _) => ended(self.fail(id.index, error)),
            (Ok(None), Life::Failed(error)) => ended(error.clone()),
            (Ok(None), _) if group.streams.is_alone(&mut group.roster, &mut self.peers) => {
                ended(Error::Alone)
            }
            (Ok(delivery), _) => {
                if group.streams.owes_status() {
                    self.run_now(id.index);
                } else if group.streams.has_work() {
                    self.activate(id.index);
                }
                self.peers.flush();
                delivery.map(Ok)
            }
        }
    }

    /// Receives an offer that came without its payload into `buffer`, or with `None` discards it.
    /// The outcome hands the buffer back as the output.
    ///
    /// # Panics
    /// If the buffer is shorter than the payload.
    pub fn accept(&mut self, offer: &Delivery, buffer: Option<Buffer>) -> Option<Ticket> {
        assert!(buffer.as_ref().is_none_or(|buffer| buffer.len() as u64 >= offer.len));
        let into = buffer.map(|buffer| (self.resources.tickets.issue(), buffer));
        let ticket = into.as_ref().map(|(ticket, _)| Ticket(*ticket));
        match (group_mut(&mut self.groups, offer.group), into) {
            (Ok(group), into) => {
                let failure = group.check_running().err();
                let key = (offer.sender, offer.id);
                match group.streams.accept(
                    &mut group.roster,
                    key,
                    into,
                    failure.as_ref(),
                    &mut self.resources,
                ) {
                    Ok(()) => self.run_now(offer.group.index),
                    Err(error) => drop(self.fail(offer.group.index, error)),
                }
            }
            (Err(error), Some((ticket, buffer))) => {
                let outcome = Outcome {
                    error: Some(error),
                    buffers: Some([Buffer::default(), buffer]),
                    ..Outcome::default()
                };
                self.resources.tickets.finish(ticket, outcome);
            }
            (Err(_), None) => {}
        }
        ticket
    }

    /// Tells the sender of a message that wants an answer whether it has been acknowledged.
    pub fn answer(&mut self, group: GroupId, sender: Rank, id: u64, acknowledged: bool) {
        if let Ok(Group { roster, life: Life::Running, .. }) = group_mut(&mut self.groups, group)
            && let Some(link) = roster.sending(sender, &mut self.peers)
        {
            Answer { id, acknowledged: acknowledged.into() }.send(link, roster.channel, 0);
            self.peers.flush();
        }
    }

    /// The outcome of an operation, or the ticket back. `waker` is then woken when there is one.
    #[inline]
    pub fn outcome(&mut self, ticket: Ticket, waker: Option<&Waker>) -> Result<Outcome, Ticket> {
        self.resources.tickets.take(ticket, waker)
    }

    /// Gives up on the outcome. The operation goes on.
    pub fn abandon(&mut self, ticket: Ticket) {
        self.resources.tickets.abandon(ticket);
    }
}
