//! The sending side of a group's streams.

use std::collections::VecDeque;

use verbcast_fabric::Frozen;

use super::awaited::{Awaited, Wait};
use super::log::Log;
use super::{Lane, Outgoing, Payload, Streams, Until, credit};
use crate::engine::group::{Contact, Member, Roster, Turn};
use crate::engine::message::{Answer, Fixed, Post, Stable, Status};
use crate::engine::peers::Peers;
use crate::engine::{Error, MAX_HEADER_BYTES, Outcome, Resources, SMALL_BYTES, Traffic};
use crate::plan::{Choice, Rank, Schedule};

/// Who a message is for, and what its sender waits for.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub(super) to: Option<Rank>,
    pub(super) until: Until,
}

/// A message that waits for credit or for a link.
pub(super) struct Queued {
    pub(super) terms: Terms,
    pub(super) header: Frozen,
    pub(super) payload: Frozen,
    /// `None` once the group has failed, and the message waits for the next generation.
    pub(super) ticket: Option<usize>,
    /// Whether it comes from an earlier generation, whose error said that it would be finished.
    pub(super) is_resumed: bool,
}

#[derive(Default)]
pub(super) struct Sender {
    pub(super) last_id: u64,
    /// Whether it waits for the other members to take over their streams.
    pub(super) paused: bool,
    /// Messages of earlier generations that some receiver lacks. They go before the queue.
    pub(super) unfinished: VecDeque<(u64, Option<Rank>)>,
    pub(super) queue: VecDeque<Queued>,
    pub(super) awaited: Awaited,
    /// Its multicasts.
    pub(super) log: Log,
    /// The last multicast that all hold, until they have been told.
    stable: Option<u64>,
    /// Why a multicast can never become stable.
    stuck: Option<Error>,
}

impl Terms {
    #[inline]
    pub(super) fn receivers(self, roster: &Roster) -> impl Iterator<Item = Rank> + Clone + use<> {
        let (me, ranks) = (roster.rank.0, self.to.map_or(0..roster.len(), |to| to.0..to.0 + 1));
        ranks.filter(move |&rank| rank != me).map(Rank)
    }

    #[inline]
    fn count(self, roster: &Roster) -> usize {
        if self.to.is_some() { 1 } else { roster.members.len() - 1 }
    }

    /// Whether every receiver has a link, and credit for a message of this cost.
    #[inline]
    pub(super) fn can_post(
        receivers: impl Iterator<Item = Rank>,
        cost: u64,
        roster: &mut Roster,
        peers: &mut Peers,
    ) -> Result<bool, Error> {
        let mut ready = true;
        for rank in receivers {
            ready &= roster.reach(rank, peers)?
                && roster.members[rank.index()].stream.outbound.affords(cost);
        }
        Ok(ready)
    }
}

/// Sends a post to one receiver, with the two parts that follow it.
#[inline]
pub(super) fn send_post(
    post: &Post,
    [first, second]: [&[u8]; 2],
    to: Rank,
    roster: &mut Roster,
    peers: &mut Peers,
) {
    let member = &mut roster.members[to.index()];
    member.stream.outbound.post(credit::cost(post.header_len.into(), post.len));
    member.tally.sent(Traffic::message(first.len() + second.len()));
    if let Some(link) = roster.sending(to, peers) {
        let parts =
            post.send(link, roster.channel, first.len() + second.len()).split_at_mut(first.len());
        parts.0.copy_from_slice(first);
        parts.1.copy_from_slice(second);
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
            && self.sender.is_clear()
            && Terms::can_post(terms.receivers(roster), cost, roster, peers)?
        {
            let post = self.sender.post(terms, [message.header, bytes], None, roster, peers);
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
        let header = resources.pool.copy_of(message.header)?.freeze();
        let ticket = Some(resources.tickets.issue());
        self.sender.queue.push_back(Queued { terms, header, payload, ticket, is_resumed: false });
        Ok(ticket)
    }

    pub(super) fn post_queued(
        &mut self,
        roster: &mut Roster,
        turn: &mut Turn<'_>,
    ) -> Result<(), Error> {
        self.sender.stuck.take().map_or(Ok(()), Err)?;
        if let Some(id) = self.sender.stable.take() {
            for rank in roster.others() {
                roster
                    .sending(rank, turn.peers)
                    .into_iter()
                    .for_each(|link| _ = Stable { id }.send(link, roster.channel, 0));
            }
        }
        if !self.repost(roster, turn)? {
            return Ok(());
        }
        while let Some(first) = self.sender.queue.front() {
            let cost = credit::cost(first.header.len(), first.payload.len() as u64);
            let ready = Terms::can_post(first.terms.receivers(roster), cost, roster, turn.peers);
            // Only the next generation can bring such a message to those that still need it.
            if let Err(error) = &ready
                && first.is_resumed
                && (first.terms.to.is_none() || !matches!(error, Error::Left { .. }))
            {
                return Err(error.clone());
            }
            let next = (ready != Ok(false)).then(|| self.sender.queue.pop_front()).flatten();
            let Some(Queued { terms, header, payload, ticket: Some(ticket), .. }) = next else {
                break;
            };
            turn.moved = true;
            if let Err(error) = ready {
                turn.resources
                    .tickets
                    .finish(ticket, Outcome { error: Some(error), ..Outcome::default() });
                continue;
            }
            let large = (payload.len() > SMALL_BYTES).then_some(&payload);
            let inline = if large.is_some() { &[] } else { &payload[..] };
            let post = self.sender.post(terms, [&header, inline], large, roster, turn.peers);
            self.sender.await_post(terms, &post, ticket, roster, turn.resources);
            if large.is_some() {
                self.begin(
                    roster,
                    (roster.rank, terms.to),
                    &post,
                    |it| it.renew_frozen(payload),
                    turn.resources,
                )?;
            }
        }
        Ok(())
    }

    pub(in crate::engine) fn on_status(
        &mut self,
        roster: &mut Roster,
        from: Rank,
        status: Status,
        resources: &mut Resources,
    ) -> Result<(), Error> {
        let lane = &mut roster.members[from.index()].stream;
        if status.held < lane.held
            || status.held > self.sender.last_id
            || status.taken_bytes < lane.outbound.taken
        {
            return Err(Error::protocol(from, "its status is impossible"));
        }
        lane.outbound.taken = status.taken_bytes;
        self.sender.awaited.on_held(from, lane.held, status.held, resources);
        self.sender.release(lane, status.held, roster.planner.tuning.stable, resources);
        Ok(())
    }

    pub(in crate::engine) fn on_answer(
        &mut self,
        from: Rank,
        answer: Answer,
        resources: &mut Resources,
    ) {
        self.sender.awaited.on_answer(from, answer.id, answer.acknowledged != 0, resources);
    }

    /// A member of a running group is gone. Only one that has left needs no message any more.
    pub(in crate::engine) fn on_gone(
        &mut self,
        roster: &mut Roster,
        rank: Rank,
        error: &Error,
        resources: &mut Resources,
    ) {
        let (Member { stream: lane, .. }, sender) =
            (&mut roster.members[rank.index()], &mut self.sender);
        let stable = roster.planner.tuning.stable;
        sender.awaited.on_gone(rank, error, resources);
        match error {
            Error::Left { .. } => sender.release(lane, sender.last_id, stable, resources),
            _ if stable && !sender.log.messages.is_empty() => sender.stuck = Some(error.clone()),
            _ => {}
        }
        self.receiver.notify(resources);
    }
}

impl Sender {
    /// Whether a new message would be the next to be posted.
    #[inline]
    pub(super) fn is_clear(&self) -> bool {
        !self.paused && self.unfinished.is_empty() && self.queue.is_empty()
    }

    /// Whether all have been told of every multicast that they hold it.
    pub(super) fn is_settled(&self) -> bool {
        self.log.messages.is_empty() && self.stable.is_none()
    }

    #[inline]
    fn post(
        &mut self,
        terms: Terms,
        inline: [&[u8]; 2],
        large: Option<&Frozen>,
        roster: &mut Roster,
        peers: &mut Peers,
    ) -> Post {
        self.last_id += 1;
        // A large payload is kept, and a multicast is not stable, until all say that they hold it.
        let reports = matches!(terms.until, Until::Held(_) | Until::AllHold)
            || large.is_some()
            || roster.planner.tuning.stable;
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let mut post = Post {
            id: self.last_id,
            len: inline[1].len() as u64,
            block_bytes: 0,
            header_len: inline[0].len() as u16,
            schedule: 0,
            flags: flag(Post::REPORT, reports)
                | flag(Post::ANSWER, matches!(terms.until, Until::Acknowledged(_)))
                | flag(Post::DIRECT, terms.to.is_some()),
        };
        if let Some(payload) = large {
            let Choice { schedule, block_bytes } = match terms.to {
                None => roster.planner.choose(roster.len(), payload.len()),
                Some(_) => roster.planner.choose_direct(payload.len()),
            };
            let schedule = Schedule::ALL.iter().position(|&it| it == schedule).unwrap_or_default();
            (post.len, post.block_bytes, post.schedule) =
                (payload.len() as u64, block_bytes as u32, schedule as u8);
        }
        terms.receivers(roster).for_each(|rank| send_post(&post, inline, rank, roster, peers));
        let lacking = terms.count(roster) as u32;
        if lacking != 0 {
            let log =
                terms.to.map_or(&mut self.log, |to| &mut roster.members[to.index()].stream.log);
            log.keep(post, inline, large.cloned().unwrap_or_default(), lacking);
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
        let users =
            if frees && !post.is_small() { 1 + u8::from(terms.count(roster) != 0) } else { 0 };
        let answers = post.flags & Post::ANSWER != 0;
        self.awaited.insert(
            post.id,
            Wait { ticket, answers, wanted, got: 0, open, users },
            resources,
        );
    }

    /// A receiver needs no message up to ID `held` any more. The logs drop what none needs.
    fn release(&mut self, lane: &mut Lane, held: u64, stable: bool, resources: &mut Resources) {
        let before = std::mem::replace(&mut lane.held, held);
        for log in [&mut lane.log, &mut self.log] {
            log.credit(before, held);
            while let Some(post) = log.pop() {
                if !post.is_small() {
                    self.awaited.on_released(post.id, resources);
                }
                if stable && post.flags & Post::DIRECT == 0 {
                    self.stable = Some(post.id);
                }
            }
        }
    }

    /// Fails every send. The messages stay, for the next generation.
    pub(super) fn abort(&mut self, error: &Error, resources: &mut Resources) {
        self.awaited.abort(error, resources);
        for ticket in self.queue.iter_mut().filter_map(|queued| queued.ticket.take()) {
            resources.tickets.finish(
                ticket,
                Outcome { error: Some(error.clone()), kept: true, ..Outcome::default() },
            );
        }
    }
}
