//! A group's collectives. They run one at a time, in the order that they were started.

mod awaited;
mod call;
mod exchange;
mod kind;
mod lane;
mod program;
mod small;

use std::collections::VecDeque;
use std::mem;

pub(super) use call::Call;
use call::{History, Signature};
use exchange::Exchange;
pub use exchange::Label;
pub(super) use kind::BROADCAST;
pub use kind::{Collective, Kernel, Kind, Method};
pub(super) use lane::Lane;
use small::{Attempt, Small};
use verbcast_fabric::{Buffer, Loan};

use super::group::{Roster, Turn};
use super::message::{Control, Fixed, GroupControl, Key, Open, grants_in};
use super::peers::Peers;
use super::transfer::{Job, Transfer};
use super::{Error, Outcome, Resources};
use crate::plan::{Rank, Shape};

/// The input and output of a collective. Where it has no input, that is empty.
pub enum Operands<'a> {
    /// Borrowed memory, which is copied if the call has to be queued.
    Slices(&'a [u8], &'a mut [u8]),
    /// Buffers, which are taken, and left empty, if the call has to be queued.
    Buffers(&'a mut Buffer, &'a mut Buffer),
}

struct Queued {
    sequence: u64,
    call: Call,
    collective: Collective,
    ticket: usize,
    state: State,
}

enum State {
    /// Small, or not yet begun. For a small one the next instruction, and for an exchange the next label.
    Owned([Buffer; 2], usize),
    Lent(Box<Transfer>),
}

#[derive(Default)]
pub(super) struct Collectives {
    history: History,
    queue: VecDeque<Queued>,
    small: Small,
}

/// The shape with one block for each share.
fn shape(collective: &Collective, roster: &Roster) -> Shape {
    let (members, root) = (roster.len(), collective.root);
    Shape { members, rank: roster.rank, root, blocks: collective.shares(members).into() }
}

impl Collectives {
    pub(super) fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    /// How many calls have ended.
    pub(super) fn finished(&self) -> u64 {
        self.queue.front().map_or(self.history.started(), |first| first.sequence)
    }

    /// Runs a collective as far as it goes at once, and queues the rest. Returns its ticket, or
    /// `None` if it is complete. An error fails the group.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        collective: &Collective,
        mut operands: Operands<'_>,
        spins: u32,
        roster: &mut Roster,
        peers: &mut Peers,
        resources: &mut Resources,
    ) -> Result<Option<usize>, Error> {
        let (sequence, call) = self.history.next(collective.signature());
        let mut next = 0;
        if self.queue.is_empty() && collective.is_small() {
            let (input, output) = operands.as_slices();
            let attempt = Attempt { sequence, call, collective, input, output, next: &mut next };
            if self.small.run(attempt, spins, roster, peers)? {
                return Ok(None);
            }
        }
        let state = State::Owned(operands.into_buffers(resources)?, next);
        let ticket = resources.tickets.issue();
        self.queue.push_back(Queued { sequence, call, collective: *collective, ticket, state });
        Ok(Some(ticket))
    }

    /// Queues a call of the engine's own.
    pub(super) fn enqueue(
        &mut self,
        collective: Collective,
        buffers: [Buffer; 2],
        resources: &mut Resources,
    ) {
        let ticket = resources.tickets.issue_abandoned();
        let (sequence, call) = self.history.next(collective.signature());
        self.queue.push_back(Queued {
            sequence,
            call,
            collective,
            ticket,
            state: State::Owned(buffers, 0),
        });
    }

    pub(super) fn transfer(&mut self, key: Key) -> Option<&mut Transfer> {
        match self.queue.front_mut()? {
            Queued { state: State::Lent(transfer), sequence, .. } if *sequence == key.id => {
                Some(transfer)
            }
            _ => None,
        }
    }

    pub(super) fn advance(
        &mut self,
        roster: &mut Roster,
        turn: &mut Turn<'_>,
    ) -> Result<(), Error> {
        while let Some(first) = self.queue.front_mut() {
            let Queued { sequence, call, collective, .. } = *first;
            let finished = match &mut first.state {
                State::Owned([input, output], next) if collective.is_small() => {
                    let before = *next;
                    let attempt =
                        Attempt { sequence, call, collective: &collective, input, output, next };
                    let finished = self.small.run(attempt, 0, roster, turn.peers)?;
                    turn.moved |= *next != before;
                    finished
                }
                State::Owned(buffers, next) if collective.kind == Kind::Exchange => {
                    let [input, output] = buffers;
                    let mut exchange = Exchange { sequence, call, input, output };
                    let swapped = exchange.swap_labels(next, roster, turn)?;
                    if swapped && let Some(job) = exchange.rest(roster) {
                        let loans = mem::take(buffers).map(Loan::from);
                        let transfer = Transfer::new(job, loans, roster, turn.resources);
                        first.state = State::Lent(Box::new(transfer));
                        continue;
                    }
                    swapped
                }
                State::Owned(buffers, _) => {
                    let loans = mem::take(buffers).map(Loan::from);
                    let shape = shape(&collective, roster);
                    let (plan, layout) =
                        (collective.method.large)(&roster.planner, &collective, shape);
                    let job = Job {
                        key: Key::collective(sequence),
                        call,
                        plan,
                        kernel: collective.method.kernel,
                        layout,
                        starts: collective
                            .extents(roster.rank, roster.len())
                            .map(|extent| extent.start),
                        in_place: collective.in_place,
                        starts_full: collective.starts_full(roster.rank),
                        sends_direct: false,
                    };
                    first.state =
                        State::Lent(Box::new(Transfer::new(job, loans, roster, turn.resources)));
                    continue;
                }
                State::Lent(transfer) => {
                    take_openings(transfer, &call, roster)?;
                    transfer.advance(roster, turn)?
                }
            };
            if !finished {
                break;
            }
            turn.moved = true;
            match self.queue.pop_front().map(|first| (first.ticket, first.state)) {
                Some((ticket, State::Owned(buffers, _))) => {
                    // The first call of all is the one that ends the join.
                    if !mem::replace(&mut roster.surveyed, true) {
                        roster.recovers = roster.planner.agree(&buffers[1]);
                    }
                    turn.resources
                        .tickets
                        .finish(ticket, Outcome { buffers: Some(buffers), ..Outcome::default() });
                }
                Some((ticket, State::Lent(transfer))) => {
                    turn.resources.tickets.finish_with(ticket, None, transfer.into_loans())
                }
                None => {}
            }
        }
        Ok(())
    }

    pub(super) fn on_pending(
        &self,
        roster: &Roster,
        from: Rank,
        sequence: u64,
        call: &Call,
        peers: &mut Peers,
    ) -> Result<(), Error> {
        if let Some(first) = self.queue.front().filter(|first| first.sequence == sequence) {
            return first.call.agree(call, roster.rank, from);
        }
        if sequence < self.finished()
            && let Some(link) = roster.sending(from, peers)
        {
            Control::Group(GroupControl::Passed { sequence }).send(link, roster.channel);
        }
        Ok(())
    }

    /// Fails all queued calls, and gives back the grants that they and the stashes hold.
    pub(super) fn abort(
        &mut self,
        error: &Error,
        roster: &mut Roster,
        peers: &mut Peers,
        resources: &mut Resources,
    ) {
        for Queued { ticket, state, .. } in self.queue.drain(..) {
            let loans = match state {
                State::Owned(buffers, _) => buffers.map(Loan::from),
                State::Lent(transfer) => transfer.abort(roster, peers),
            };
            resources.tickets.fail_after_drain(ticket, error.clone(), loans);
        }
        for rank in roster.others() {
            let mut lane = mem::take(&mut roster.members[rank.index()].calls);
            while let Some((message, link)) =
                lane.front().and_then(|it| Some((it, roster.granting(rank, peers)?)))
            {
                grants_in(message).into_iter().for_each(|grant| link.release(grant));
                lane.pop();
            }
            roster.members[rank.index()].calls.tally = lane.tally;
        }
    }
}

/// Hands the transfer the peers' openings, which may have come before it began.
fn take_openings(transfer: &mut Transfer, call: &Call, roster: &mut Roster) -> Result<(), Error> {
    for index in 0..transfer.edge_count() {
        let Some(from) = transfer.unopened_by_peer(index) else { continue };
        let lane = &mut roster.members[from.index()].calls;
        let Some(message) = lane.front() else { continue };
        match Open::parse(message) {
            Some((open, _)) if open.call == *call => transfer.on_open(from, open)?,
            _ => return Err(small::unexpected(message, *call, roster.rank, from)),
        }
        lane.pop();
    }
    Ok(())
}

impl Operands<'_> {
    #[inline]
    pub(super) fn as_slices(&mut self) -> (&[u8], &mut [u8]) {
        match self {
            Self::Slices(input, output) => (input, output),
            Self::Buffers(input, output) => (input, output),
        }
    }

    #[inline(never)]
    fn into_buffers(self, resources: &Resources) -> Result<[Buffer; 2], Error> {
        Ok(match self {
            Self::Slices(input, output) => {
                [resources.pool.copy_of(input)?, resources.pool.copy_of(output)?]
            }
            Self::Buffers(input, output) => [mem::take(input), mem::take(output)],
        })
    }
}
