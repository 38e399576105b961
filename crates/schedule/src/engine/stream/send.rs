//! A sender's messages on their way out: refused, posted at once, or queued until they can be.

use std::collections::VecDeque;

use verbcast_fabric::Frozen;

use super::awaited::Awaited;
use super::log::Log;
use super::post::Terms;
use super::{Outgoing, Payload, Streams, Until, credit};
use crate::engine::group::{Contact, Roster, Turn};
use crate::engine::message::{Fixed, Stable};
use crate::engine::peers::Peers;
use crate::engine::{Error, MAX_HEADER_BYTES, Outcome, Resources, SMALL_BYTES};
use crate::plan::Rank;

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
    pub(super) stable: Option<u64>,
    /// Why a multicast can never become stable.
    pub(super) stuck: Option<Error>,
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
