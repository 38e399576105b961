//! The receiving side of a group's streams: posts come in, and the application takes messages.

mod large;
mod resume;

use std::collections::VecDeque;

pub(super) use large::Large;
use large::State;
use verbcast_fabric::{Buffer, Frozen};

use super::{Lane, Streams, credit};
use crate::engine::group::{Contact, Roster};
use crate::engine::message::{Fixed, Post, Status};
use crate::engine::peers::Peers;
use crate::engine::queue::Listeners;
use crate::engine::{Error, GroupId, GroupName, MAX_HEADER_BYTES, Resources, Traffic};
use crate::plan::{Rank, overlay};

/// Small messages are cut from buffers of this size, so that they need no allocation each.
const CHUNK_BYTES: usize = 32 << 10;

/// A message, or the offer of one, for the application.
#[derive(Debug)]
pub struct Delivery {
    /// The group that it came in.
    pub group: GroupId,
    /// What the application calls that group.
    pub name: GroupName,
    /// Who sent it.
    pub sender: Rank,
    /// Counts the sender's messages, to anyone and in all generations, from 1.
    pub id: u64,
    /// Its header.
    pub header: Frozen,
    /// The length of its payload.
    pub len: u64,
    /// The payload. An offer may lack it, and must then be accepted or discarded.
    pub payload: Option<Frozen>,
    /// Whether the sender waits for an answer.
    pub wants_answer: bool,
}

pub(super) struct Arrival {
    post: Post,
    header: Frozen,
    /// `None` for a large message, which is in the lane's `large`.
    payload: Option<Frozen>,
    /// The credit that taking it returns. One from an earlier generation has cost nothing in this.
    cost: u64,
}

#[derive(Default)]
pub(in crate::engine) struct Receiver {
    /// Whether large payloads wait for the application, so that it can give its own buffers.
    pub(in crate::engine) waits_for_buffers: bool,
    pub(in crate::engine) listeners: Listeners,
    /// The senders that have arrivals. They take turns.
    senders: VecDeque<Rank>,
    /// The senders that may be due a status.
    to_report: Vec<Rank>,
    /// Large messages that nobody has accepted, oldest first.
    offered: VecDeque<(Rank, u64)>,
    /// This group's part of the node's memory budget.
    charged: usize,
    chunk: Buffer,
}

impl Streams {
    #[inline]
    pub(in crate::engine) fn on_post(
        &mut self,
        roster: &mut Roster,
        from: Rank,
        post: Post,
        bytes: &[u8],
        resources: &mut Resources,
    ) -> Result<(), Error> {
        let member = &mut roster.members[from.index()];
        member.counters.received(Traffic::message(bytes.len()));
        let (lane, receiver) = (&mut member.stream, &mut self.receiver);
        let (header_len, small) = (usize::from(post.header_len), post.is_small());
        let cost = credit::cost(header_len, post.len);
        let fits = header_len <= MAX_HEADER_BYTES
            && bytes.len() == header_len + if small { post.len as usize } else { 0 };
        if !(fits
            && post.id > lane.seen
            && lane.inbound.affords(cost)
            && (small || Large::is_possible(&post)))
        {
            return Err(Error::protocol(
                from,
                "a post is malformed, out of order or without credit",
            ));
        }
        resources.settings.check_payload(post.len)?;
        let (header, payload) = bytes.split_at(header_len);
        let header = receiver.keep(header, resources)?;
        let payload = if small { Some(receiver.keep(payload, resources)?) } else { None };
        lane.inbound.post(cost);
        lane.seen = post.id;
        if !small {
            lane.large
                .insert(post.id, Large { post, header: header.clone(), state: State::Offered });
            receiver.offered.push_back((from, post.id));
        }
        if post.flags & Post::REPORT != 0 {
            lane.to_report = lane.to_report.max(post.id);
            receiver.may_report(from);
        }
        if lane.arrivals.is_empty() {
            receiver.senders.push_back(from);
            receiver.notify(resources);
        }
        lane.arrivals.push_back(Arrival { post, header, payload, cost });
        Ok(())
    }

    /// The next message that is whole, or with `offers` the next that has been announced.
    ///
    /// Asking for whole messages accepts each sender's first, whatever the budget: other members
    /// may need this one as a relay for any of them. An error here fails the group.
    #[inline]
    pub(in crate::engine) fn take(
        &mut self,
        group: GroupId,
        offers: bool,
        running: bool,
        roster: &mut Roster,
        resources: &mut Resources,
    ) -> Result<Option<Delivery>, Error> {
        for _ in 0..self.receiver.senders.len() {
            let Some(sender) = self.receiver.senders.pop_front() else { break };
            let lane = &mut roster.members[sender.index()].stream;
            let Some(first) = lane.arrivals.front_mut() else { continue };
            let id = first.post.id;
            let is_direct = first.post.flags & Post::DIRECT != 0;
            let is_due = !roster.planner.tuning.stable || is_direct || id <= lane.stable;
            if is_due && first.payload.is_none() {
                first.payload = self.receiver.take_landed(&mut lane.large, id, resources);
            }
            if !is_due || (first.payload.is_none() && !(offers && running)) {
                self.receiver.senders.push_back(sender);
                if running {
                    self.accept_into_pool(roster, sender, id, resources)?;
                }
                continue;
            }
            let Some(Arrival { post, header, payload, cost }) = lane.arrivals.pop_front() else {
                continue;
            };
            if !lane.arrivals.is_empty() {
                self.receiver.senders.push_back(sender);
            }
            if lane.inbound.take(cost) {
                self.receiver.may_report(sender);
            }
            let wants_answer = post.flags & Post::ANSWER != 0;
            return Ok(Some(Delivery {
                group,
                name: roster.name,
                sender,
                id,
                header,
                len: post.len,
                payload,
                wants_answer,
            }));
        }
        Ok(None)
    }

    /// All members hold the multicasts of `from` up to ID `id`.
    pub(in crate::engine) fn on_stable(
        &mut self,
        roster: &mut Roster,
        from: Rank,
        id: u64,
        resources: &mut Resources,
    ) {
        let lane = &mut roster.members[from.index()].stream;
        lane.stable = lane.stable.max(id);
        self.receiver.notify(resources);
    }

    /// Whether a sender may be waiting for credit.
    #[inline]
    pub(in crate::engine) fn owes_status(&self) -> bool {
        !self.receiver.to_report.is_empty()
    }

    /// Whether the group needs a turn after [`take`](Self::take).
    #[inline]
    pub(in crate::engine) fn has_work(&self) -> bool {
        !(self.receiver.offered.is_empty() && self.transfers.is_empty())
    }

    /// Whether no message is here and none can come. A leave is told only to members in contact,
    /// so once all neighbours have left, this asks the others.
    pub(in crate::engine) fn is_alone(&self, roster: &mut Roster, peers: &mut Peers) -> bool {
        let gone = |roster: &Roster, rank: Rank| {
            matches!(roster.members[rank.index()].contact, Contact::Gone(_))
        };
        if roster.gone != 0 && overlay(roster.len(), roster.rank).all(|rank| gone(roster, rank)) {
            roster.others().for_each(|rank| _ = roster.reach(rank, peers));
        }
        roster.gone + 1 == roster.members.len() && self.receiver.senders.is_empty()
    }
}

impl Receiver {
    #[inline]
    fn keep(&mut self, bytes: &[u8], resources: &Resources) -> Result<Frozen, Error> {
        if bytes.is_empty() {
            return Ok(Frozen::default());
        }
        // Whole cache lines, so that a payload is aligned like any other buffer.
        let room = bytes.len().next_multiple_of(64);
        if self.chunk.len() < room {
            self.chunk = resources.pool.recycled(CHUNK_BYTES)?;
        }
        self.chunk[..bytes.len()].copy_from_slice(bytes);
        let mut kept = self.chunk.freeze_front(room);
        kept.truncate(bytes.len());
        Ok(kept)
    }

    #[inline]
    fn may_report(&mut self, sender: Rank) {
        if !self.to_report.contains(&sender) {
            self.to_report.push(sender);
        }
    }

    /// Sends one status for all that has happened since the last.
    pub(super) fn report(&mut self, roster: &mut Roster, peers: &mut Peers) {
        self.to_report.retain(|&sender| {
            // A message from an earlier generation may land before its sender has made contact.
            if roster.reach(sender, peers) == Ok(false) {
                return true;
            }
            if let Some(status) = roster.members[sender.index()].stream.status()
                && let Some(link) = roster.sending(sender, peers)
            {
                status.send(link, roster.channel, 0);
            }
            false
        });
    }

    /// Says that [`Streams::take`] may have something new.
    #[inline]
    pub(in crate::engine) fn notify(&mut self, resources: &mut Resources) {
        self.listeners.notify(&mut resources.queues, &mut resources.tickets.wakers);
    }
}

impl Lane {
    /// This member holds all of the other's messages to it up to this ID.
    pub(super) fn held_here(&self) -> u64 {
        let first = self.large.iter().find(|(_, large)| !large.is_held());
        first.map_or(self.seen, |(id, _)| id - 1)
    }

    /// The status to send, if the sender is waiting for one.
    fn status(&mut self) -> Option<Status> {
        let held = self.held_here();
        let news = held > self.reported && self.to_report > self.reported;
        (news || self.inbound.take(0)).then(|| {
            self.reported = held;
            Status { held, taken_bytes: self.inbound.report() }
        })
    }
}
