//! A large message at its receiver: offered, then accepted into the pool or the application's
//! buffer, then landed.

use std::mem;
use std::ops::Range;

use verbcast_fabric::{Buffer, Frozen, Loan};

use super::Receiver;
use crate::engine::group::Roster;
use crate::engine::message::Post;
use crate::engine::stream::{ById, Streams};
use crate::engine::transfer::Transfer;
use crate::engine::{Error, MAX_BLOCK_BYTES, MAX_BLOCKS, Outcome, Resources};
use crate::plan::{Rank, Schedule};

pub(in crate::engine::stream) struct Large {
    pub(super) post: Post,
    pub(super) header: Frozen,
    pub(super) state: State,
}

pub(super) enum State {
    Offered,
    /// On its way into a pooled buffer, which is charged to the budget.
    Pooled(Claim),
    /// The group failed when these runs of blocks were in the pooled buffer.
    Interrupted(Loan, Vec<Range<u64>>, Claim),
    /// On its way into the application's buffer, which the ticket hands back.
    Own(usize),
    /// Whole, and charged until it is taken.
    Landed(Frozen),
}

/// What the application has said about a message that is on its way into the pool.
pub(super) enum Claim {
    None,
    /// It accepted the offer, too late for its buffer to be written directly.
    CopyTo(usize, Buffer),
    /// It dropped the offer. Other members may still need this one to relay the message.
    Discard,
}

impl Large {
    pub(super) fn is_possible(post: &Post) -> bool {
        (1..=MAX_BLOCK_BYTES).contains(&(post.block_bytes as usize))
            && post.len.div_ceil(post.block_bytes.into()) <= MAX_BLOCKS
            && usize::try_from(post.len).is_ok()
            && usize::from(post.schedule) < Schedule::ALL.len()
    }

    pub(super) fn is_held(&self) -> bool {
        matches!(self.state, State::Landed(_))
    }

    /// The ticket of the accept that waits for it.
    pub(in crate::engine::stream) fn ticket(&self) -> Option<usize> {
        match self.state {
            State::Own(ticket) | State::Pooled(Claim::CopyTo(ticket, _)) => Some(ticket),
            _ => None,
        }
    }

    /// The runs of blocks that are here, unless the whole message is.
    pub(in crate::engine::stream) fn partly_held(&self) -> Option<Vec<Range<u64>>> {
        match &self.state {
            State::Landed(_) => None,
            State::Interrupted(_, runs, _) => Some(runs.clone()),
            _ => Some(Vec::new()),
        }
    }

    /// The group has failed, and the message's transfer has stopped with `held` blocks here. An
    /// accept fails, so the next generation offers the message again.
    pub(in crate::engine::stream) fn interrupt(
        &mut self,
        loans: [Loan; 2],
        held: Vec<Range<u64>>,
        error: &Error,
        resources: &mut Resources,
    ) {
        match mem::replace(&mut self.state, State::Offered) {
            State::Own(ticket) => resources.tickets.fail_after_drain(ticket, error.clone(), loans),
            State::Pooled(mut claim) => {
                if let Claim::CopyTo(ticket, buffer) = claim {
                    hand_back(ticket, buffer, Err(error.clone()), resources);
                    claim = Claim::None;
                }
                let [_, loan] = loans;
                self.state = State::Interrupted(loan, held, claim);
            }
            other => self.state = other,
        }
    }
}

/// Ends an accept that did not write the application's buffer directly.
fn hand_back(
    ticket: usize,
    buffer: Buffer,
    payload: Result<Frozen, Error>,
    resources: &mut Resources,
) {
    let (buffers, error) = (Some([Buffer::default(), buffer]), payload.as_ref().err().cloned());
    resources
        .tickets
        .finish(ticket, Outcome { error, buffers, payload: payload.ok(), kept: false });
}

impl Streams {
    /// Starts receiving a message into what `lend` makes of its argument.
    pub(super) fn begin_receiving(
        &mut self,
        roster: &Roster,
        sender: Rank,
        post: &Post,
        lend: impl FnOnce(&mut Loan),
        resources: &Resources,
    ) -> Result<(), Error> {
        let only = (post.flags & Post::DIRECT != 0).then_some(roster.rank);
        self.begin(roster, (sender, only), post, lend, resources)
    }

    /// Starts receiving a message into the pool, if it is still only offered.
    pub(super) fn accept_into_pool(
        &mut self,
        roster: &mut Roster,
        sender: Rank,
        id: u64,
        resources: &mut Resources,
    ) -> Result<(), Error> {
        let Some(&mut Large { post, state: ref mut state @ State::Offered, .. }) =
            roster.members[sender.index()].stream.large.get_mut(id)
        else {
            return Ok(());
        };
        let buffer = resources.pool.recycled(post.len as usize)?;
        self.receiver.charged += buffer.len();
        resources.charged += buffer.len();
        *state = State::Pooled(Claim::None);
        self.begin_receiving(roster, sender, &post, |it| it.renew(buffer), resources)
    }

    /// Takes in offered messages, oldest first, while the budget has room for them.
    pub(in crate::engine::stream) fn accept_within_budget(
        &mut self,
        roster: &mut Roster,
        resources: &mut Resources,
    ) -> Result<(), Error> {
        while let Some(&(sender, id)) = self.receiver.offered.front() {
            if let Some(Large { post, state: State::Offered, .. }) =
                roster.members[sender.index()].stream.large.get(id)
                && !self.receiver.waits_for_buffers
            {
                let budget = resources.settings.memory_budget;
                let room = budget
                    .saturating_sub(resources.charged)
                    .min((budget / 4).saturating_sub(self.receiver.charged));
                if post.len > room as u64 {
                    break;
                }
                self.accept_into_pool(roster, sender, id, resources)?;
            }
            self.receiver.offered.pop_front();
        }
        Ok(())
    }

    /// Whether offers wait for room in the budget, which other groups may have made.
    pub(in crate::engine) fn retry_offers(&self) -> bool {
        !self.receiver.offered.is_empty()
    }

    /// The application's answer to an offer: a ticket and a buffer that is long enough, or `None`
    /// to discard the message. An error fails the group, which then finishes the ticket.
    pub(in crate::engine) fn accept(
        &mut self,
        roster: &mut Roster,
        (sender, id): (Rank, u64),
        into: Option<(usize, Buffer)>,
        failure: Option<&Error>,
        resources: &mut Resources,
    ) -> Result<(), Error> {
        let lane = &mut roster.members[sender.index()].stream;
        let payload = self.receiver.take_landed(&mut lane.large, id, resources);
        let large = lane.large.get_mut(id).map(|large| (large.post, &mut large.state));
        match (large, into) {
            (Some((post, state @ State::Offered)), Some((ticket, buffer))) if failure.is_none() => {
                *state = State::Own(ticket);
                return self.begin_receiving(
                    roster,
                    sender,
                    &post,
                    |it| it.renew(buffer),
                    resources,
                );
            }
            (Some((_, State::Offered)), None) if failure.is_none() => {
                self.accept_into_pool(roster, sender, id, resources)?;
                return self.accept(roster, (sender, id), None, failure, resources);
            }
            (Some((_, State::Pooled(claim))), into) => {
                *claim =
                    into.map_or(Claim::Discard, |(ticket, buffer)| Claim::CopyTo(ticket, buffer))
            }
            (_, Some((ticket, buffer))) => {
                let error = failure.cloned().unwrap_or(Error::Left { rank: roster.rank });
                hand_back(ticket, buffer, payload.ok_or(error), resources);
            }
            (_, None) => {}
        }
        Ok(())
    }
}

impl Receiver {
    fn uncharge(&mut self, len: usize, resources: &mut Resources) {
        self.charged -= len;
        resources.charged -= len;
    }

    pub(super) fn take_landed(
        &mut self,
        large: &mut ById<Large>,
        id: u64,
        resources: &mut Resources,
    ) -> Option<Frozen> {
        let Some(Large { state: State::Landed(payload), .. }) =
            large.get(id).is_some_and(Large::is_held).then(|| large.remove(id))?
        else {
            return None;
        };
        self.uncharge(payload.len(), resources);
        Some(payload)
    }

    /// Delivers a pooled message as soon as it is whole, while it is still being relayed.
    /// Returns whether that has just happened.
    pub(in crate::engine::stream) fn check_landed(
        &mut self,
        roster: &mut Roster,
        sender: Rank,
        transfer: &mut Transfer,
        resources: &mut Resources,
    ) -> bool {
        let (id, lane) = (transfer.key().id, &mut roster.members[sender.index()].stream);
        let Some(Large { state: state @ State::Pooled(_), .. }) = lane.large.get_mut(id) else {
            return false;
        };
        let Some(payload) = transfer.freeze() else { return false };
        match mem::replace(state, State::Landed(payload.clone())) {
            State::Pooled(Claim::CopyTo(ticket, buffer)) => {
                self.take_landed(&mut lane.large, id, resources);
                hand_back(ticket, buffer, Ok(payload), resources);
            }
            State::Pooled(Claim::Discard) => drop(self.take_landed(&mut lane.large, id, resources)),
            _ => self.notify(resources),
        }
        self.may_report(sender);
        true
    }

    /// A transfer has ended, relaying included, so the application's buffer can go back.
    pub(in crate::engine::stream) fn on_over(
        &mut self,
        roster: &mut Roster,
        sender: Rank,
        transfer: &mut Transfer,
        resources: &mut Resources,
    ) {
        let (id, mut buffers) = (transfer.key().id, Default::default());
        let large = &mut roster.members[sender.index()].stream.large;
        if let Some(&Large { state: State::Own(ticket), .. }) = large.get(id) {
            large.remove(id);
            transfer.swap(&mut buffers);
            resources
                .tickets
                .finish(ticket, Outcome { buffers: Some(buffers), ..Outcome::default() });
            self.may_report(sender);
        }
    }

    /// The group has failed.
    pub(in crate::engine::stream) fn abort(&mut self, resources: &mut Resources) {
        self.to_report.clear();
        self.close(resources);
    }

    /// The application has let go of the group: no more is taken in.
    pub(in crate::engine) fn close(&mut self, resources: &mut Resources) {
        self.offered.clear();
        self.notify(resources);
    }

    /// Returns what the group still has of the budget.
    pub(in crate::engine) fn release_budget(&mut self, resources: &mut Resources) {
        self.uncharge(self.charged, resources);
    }
}
