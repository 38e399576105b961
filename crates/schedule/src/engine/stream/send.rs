//! The sending side of a group's streams.

use std::collections::{BTreeMap, VecDeque};

use smallvec::SmallVec;
use verbcast_fabric::Frozen;

use super::{Outgoing, Payload, Streams, Until, credit};
use crate::engine::group::{Contact, Member, Roster, Turn};
use crate::engine::message::{Answer, Fixed, Post, Status};
use crate::engine::peers::Peers;
use crate::engine::{Error, MAX_HEADER_BYTES, Outcome, Resources, SMALL_BYTES};
use crate::plan::{Choice, Rank, Schedule};

/// Who a message is for, and what its sender waits for.
#[derive(Clone, Copy)]
struct Terms {
    to: Option<Rank>,
    until: Until,
}

/// A message that waits for credit or for a link.
struct Queued {
    terms: Terms,
    header: Vec<u8>,
    payload: Frozen,
    ticket: usize,
}

/// A message that has been posted, and is not complete.
struct Awaited {
    ticket: usize,
    /// Whether `wanted` counts acknowledgements, as against holders.
    answers: bool,
    wanted: usize,
    got: usize,
    /// The receivers that may yet count, sorted.
    open: SmallVec<[Rank; 4]>,
    /// Whether it also waits for the end of the payload's transfer.
    sending: bool,
}

#[derive(Default)]
pub(super) struct Sender {
    last_id: u64,
    queue: VecDeque<Queued>,
    awaited: BTreeMap<u64, Awaited>,
}

impl Terms {
    #[inline]
    fn receivers(self, roster: &Roster) -> impl Iterator<Item = Rank> + Clone + use<> {
        let (me, ranks) = (roster.rank.0, self.to.map_or(0..roster.len(), |to| to.0..to.0 + 1));
        ranks.filter(move |&rank| rank != me).map(Rank)
    }

    #[inline]
    fn count(self, roster: &Roster) -> usize {
        if self.to.is_some() { 1 } else { roster.members.len() - 1 }
    }

    /// Whether every receiver has a link, and credit for a message of this cost.
    #[inline]
    fn can_post(self, cost: u64, roster: &mut Roster, peers: &mut Peers) -> Result<bool, Error> {
        let mut ready = true;
        for rank in self.receivers(roster) {
            ready &= roster.reach(rank, peers)?
                && roster.members[rank.index()].stream.outbound.affords(cost);
        }
        Ok(ready)
    }
}

impl Streams {
    /// Refuses a message that breaks a limit, or needs a member that is gone.
    #[inline]
    pub(in crate::engine) fn check(
        to: Option<Rank>,
        message: &Outgoing<'_>,
        roster: &Roster,
    ) -> Result<(), Error> {
        let terms = Terms { to, until: message.until };
        if let Some(to) = to {
            roster.check_rank(to)?;
            if to == roster.rank {
                return Err(Error::Invalid(format!(
                    "rank {to} is this member, which cannot send to itself"
                )));
            }
        }
        if message.header.len() > MAX_HEADER_BYTES {
            let len = message.header.len();
            return Err(Error::Invalid(format!(
                "the header has {len} bytes, and may have {MAX_HEADER_BYTES}"
            )));
        }
        if let Until::Held(wanted) | Until::Acknowledged(wanted) = terms.until
            && wanted > terms.count(roster)
        {
            let count = terms.count(roster);
            return Err(Error::Invalid(format!(
                "cannot wait for {wanted} receivers of a message that has {count}"
            )));
        }
        for rank in terms.receivers(roster).take_while(|_| roster.gone != 0) {
            if let Contact::Gone(error) = &roster.members[rank.index()].contact {
                return Err(Error::clone(error));
            }
        }
        roster.planner.tuning.check_len(message.bytes().len())
    }

    /// Posts a small message at once if it can go, or else queues the message. Returns its
    /// ticket, or `None` if it is complete. After an error nothing has been sent.
    #[inline]
    pub(in crate::engine) fn send(
        &mut self,
        to: Option<Rank>,
        message: &Outgoing<'_>,
        roster: &mut Roster,
        peers: &mut Peers,
        resources: &mut Resources,
    ) -> Result<Option<usize>, Error> {
        let (terms, bytes) = (Terms { to, until: message.until }, message.bytes());
        let cost = credit::cost(message.header.len(), bytes.len() as u64);
        if bytes.len() <= SMALL_BYTES
            && self.sender.queue.is_empty()
            && terms.can_post(cost, roster, peers)?
        {
            let post = self.sender.post(terms, message.header, bytes, (0, 0), roster, peers);
            if terms.until == Until::Free {
                return Ok(None);
            }
            let ticket = resources.tickets.issue();
            self.sender.await_post(terms, &post, ticket, roster, resources);
            return Ok(Some(ticket));
        }
        let payload = match message.payload {
            Payload::Slice(bytes) => resources.pool.copy_of(bytes)?.freeze(),
            Payload::Frozen(frozen) => frozen.clone(),
        };
        let ticket = resources.tickets.issue();
        self.sender.queue.push_back(Queued {
            terms,
            header: message.header.to_vec(),
            payload,
            ticket,
        });
        Ok(Some(ticket))
    }

    pub(super) fn post_queued(
        &mut self,
        roster: &mut Roster,
        turn: &mut Turn<'_>,
    ) -> Result<(), Error> {
        while let Some(first) = self.sender.queue.front() {
            let ready = first.terms.can_post(
                credit::cost(first.header.len(), first.payload.len() as u64),
                roster,
                turn.peers,
            );
            if ready == Ok(false) {
                break;
            }
            let Some(Queued { terms, header, payload, ticket }) = self.sender.queue.pop_front()
            else {
                break;
            };
            turn.moved = true;
            if let Err(error) = ready {
                turn.resources
                    .tickets
                    .finish(ticket, Outcome { error: Some(error), ..Outcome::default() });
                continue;
            }
            let Choice { schedule, block_bytes } = match terms.to {
                None => roster.planner.choose(roster.len(), payload.len()),
                Some(_) => roster.planner.choose_direct(payload.len()),
            };
            let schedule = Schedule::ALL.iter().position(|&it| it == schedule).unwrap_or_default();
            let post = self.sender.post(
                terms,
                &header,
                &payload,
                (block_bytes as u32, schedule as u8),
                roster,
                turn.peers,
            );
            self.sender.await_post(terms, &post, ticket, roster, turn.resources);
            if payload.len() > SMALL_BYTES {
                self.begin(
                    roster,
                    roster.rank,
                    terms.to.unwrap_or_default(),
                    &post,
                    payload.into(),
                    turn.resources,
                )?;
            }
        }
        Ok(())
    }

    pub(in crate::engine) fn on_status(
        &mut self,
        member: &mut Member,
        from: Rank,
        status: Status,
        resources: &mut Resources,
    ) -> Result<(), Error> {
        let lane = &mut member.stream;
        if status.held < lane.held
            || status.held > self.sender.last_id
            || status.taken_bytes < lane.outbound.taken
        {
            return Err(Error::protocol(from, "its status is impossible"));
        }
        lane.outbound.taken = status.taken_bytes;
        let mut next = std::mem::replace(&mut lane.held, status.held) + 1;
        while let Some((&id, awaited)) =
            self.sender.awaited.range(next..).next().filter(|(id, _)| **id <= status.held)
        {
            if !awaited.answers {
                self.sender.count(id, from, Ok(()), resources);
            }
            next = id + 1;
        }
        Ok(())
    }

    pub(in crate::engine) fn on_answer(
        &mut self,
        from: Rank,
        answer: Answer,
        resources: &mut Resources,
    ) {
        if let Some(&Awaited { wanted, answers: true, .. }) = self.sender.awaited.get(&answer.id) {
            let word = if answer.acknowledged != 0 {
                Ok(())
            } else {
                Err(Error::Unacknowledged { wanted, rank: from })
            };
            self.sender.count(answer.id, from, word, resources);
        }
    }
}

impl Sender {
    pub(super) fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    #[inline]
    fn post(
        &mut self,
        terms: Terms,
        header: &[u8],
        payload: &[u8],
        (block_bytes, schedule): (u32, u8),
        roster: &mut Roster,
        peers: &mut Peers,
    ) -> Post {
        self.last_id += 1;
        let wish = match terms.until {
            Until::Free => 0,
            Until::Held(_) | Until::AllHold => Post::REPORT,
            Until::Acknowledged(_) => Post::ANSWER,
        };
        let flags = wish | if terms.to.is_some() { Post::DIRECT } else { 0 };
        let post = Post {
            id: self.last_id,
            len: payload.len() as u64,
            block_bytes,
            header_len: header.len() as u16,
            schedule,
            flags,
        };
        let inline = if payload.len() <= SMALL_BYTES { payload } else { &[] };
        for rank in terms.receivers(roster) {
            roster.members[rank.index()].stream.outbound.post(credit::cost(header.len(), post.len));
            if let Some(link) = roster.sending(rank, peers) {
                let (first, second) = post
                    .send(link, roster.channel, header.len() + inline.len())
                    .split_at_mut(header.len());
                first.copy_from_slice(header);
                second.copy_from_slice(inline);
            }
        }
        post
    }

    fn await_post(
        &mut self,
        terms: Terms,
        post: &Post,
        ticket: usize,
        roster: &Roster,
        resources: &mut Resources,
    ) {
        let (wanted, frees) = match terms.until {
            Until::Free => (0, true),
            Until::AllHold => (terms.count(roster), true),
            Until::Held(wanted) | Until::Acknowledged(wanted) => (wanted, false),
        };
        let open = terms.receivers(roster).filter(|_| wanted != 0).collect();
        let (answers, sending) =
            (post.flags & Post::ANSWER != 0, frees && post.len > SMALL_BYTES as u64);
        self.awaited.insert(post.id, Awaited { ticket, answers, wanted, got: 0, open, sending });
        self.settle(post.id, None, resources);
    }

    /// Counts a receiver for a message, or with an error rules it out.
    fn count(&mut self, id: u64, from: Rank, word: Result<(), Error>, resources: &mut Resources) {
        if let Some(awaited) = self.awaited.get_mut(&id)
            && let Ok(index) = awaited.open.binary_search(&from)
        {
            awaited.open.remove(index);
            awaited.got += usize::from(word.is_ok());
            let error = word.err().filter(|_| awaited.got + awaited.open.len() < awaited.wanted);
            self.settle(id, error, resources);
        }
    }

    /// Completes a send if there is an error, or nothing more to wait for.
    pub(super) fn settle(&mut self, id: u64, error: Option<Error>, resources: &mut Resources) {
        if let Some(awaited) = self.awaited.get(&id)
            && (error.is_some() || (awaited.got >= awaited.wanted && !awaited.sending))
        {
            resources.tickets.finish(awaited.ticket, Outcome { error, ..Outcome::default() });
            self.awaited.remove(&id);
        }
    }

    pub(super) fn on_sent(&mut self, id: u64, resources: &mut Resources) {
        self.awaited.entry(id).and_modify(|awaited| awaited.sending = false);
        self.settle(id, None, resources);
    }

    pub(super) fn on_gone(&mut self, rank: Rank, error: &Error, resources: &mut Resources) {
        for id in self.awaited.keys().copied().collect::<Vec<_>>() {
            self.count(id, rank, Err(error.clone()), resources);
        }
    }

    pub(super) fn abort(&mut self, error: &Error, resources: &mut Resources) {
        let posted = std::mem::take(&mut self.awaited).into_values().map(|awaited| awaited.ticket);
        for ticket in posted.chain(self.queue.drain(..).map(|queued| queued.ticket)) {
            resources
                .tickets
                .finish(ticket, Outcome { error: Some(error.clone()), ..Outcome::default() });
        }
    }
}
