//! A group's collectives. They run one at a time, in the order that they were started.

mod awaited;
mod call;
mod exchange;
mod kind;
mod lane;
mod large;
mod program;
mod rings;
mod small;

use std::collections::VecDeque;
use std::mem;

use call::History;
pub(super) use call::{Call, Signature};
use exchange::Exchange;
pub use exchange::Label;
pub(super) use kind::BROADCAST;
pub use kind::{Collective, Kernel, Kind, Method};
pub(super) use lane::Lane;
use large::Large;
use rings::Rings;
use small::{Attempt, Small};
use verbcast_fabric::{Buffer, Loan};

use super::group::{Roster, Turn};
use super::message::{Control, GroupControl, Key, grants_in};
use super::peers::Peers;
use super::transfer::Transfer;
use super::{Error, Outcome, Resources};
use crate::plan::{Rank, Shape};

/// Where members share cores, the one that is awaited is seldom running.
const CROWDED_SPINS: u32 = 4;

/// The input and output of a collective. Where it has no input, that is empty.
pub enum Operands<'a> {
    /// Borrowed memory, which is copied if the call has to be queued.
    Slices(&'a [u8], &'a mut [u8]),
    /// Borrowed memory, which is never copied whole. The call is queued, and moves only while it is
    /// [resumed](super::Engine::resume). Only where that is its [passage](super::Engine::passage).
    Borrowed(&'a [u8], &'a mut [u8]),
    /// Buffers, which are taken, and left empty, if the call has to be queued.
    Buffers(&'a mut Buffer, &'a mut Buffer),
}

struct Queued {
    sequence: u64,
    call: Call,
    collective: Collective,
    ticket: usize,
    /// Whether its operands are borrowed, and its buffers empty.
    borrows: bool,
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
    large: Large,
    /// For the first call, in the next turn.
    spins: u32,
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
        operands: &mut Operands<'_>,
        spins: u32,
        roster: &mut Roster,
        peers: &mut Peers,
        resources: &mut Resources,
    ) -> Result<Option<usize>, Error> {
        let (sequence, call) = self.history.next(collective.signature());
        let mut next = 0;
        if self.queue.is_empty() && collective.is_small(&roster.planner) {
            let (input, output) = operands.as_slices();
            let attempt = Attempt { sequence, call, collective, input, output, next: &mut next };
            if self.small.run(attempt, Rings { roster, peers, spins })? {
                return Ok(None);
            }
        }
        let borrows = matches!(operands, Operands::Borrowed(..));
        let state = State::Owned(operands.reborrow().take_buffers(resources)?, next);
        let (ticket, collective) = (resources.tickets.issue(), *collective);
        self.queue.push_back(Queued { sequence, call, collective, ticket, borrows, state });
        Ok(Some(ticket))
    }

    /// If `ticket` is the first call's, lets that spin in the next turn.
    #[inline]
    pub(super) fn hasten(&mut self, ticket: usize, spins: u32) -> bool {
        let is_first = self.queue.front().is_some_and(|first| first.ticket == ticket);
        self.spins = if is_first { spins } else { 0 };
        is_first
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
            borrows: false,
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
        let slices = turn.slices;
        while let Some(first) = self.queue.front_mut() {
            let Queued { sequence, call, ref collective, ticket, borrows, ref mut state } = *first;
            let spins = mem::take(&mut self.spins);
            let lend = |mut transfer: Box<Transfer>, buffers: &mut _, turn: &Turn<'_>| {
                transfer.swap(buffers);
                transfer.start(Key::collective(sequence), call, borrows, turn.resources);
                State::Lent(transfer)
            };
            let finished = match state {
                State::Owned([input, output], next) if collective.is_small(&roster.planner) => {
                    if turn.allowance == 0 {
                        turn.again = true;
                        break;
                    }
                    let before = *next;
                    let attempt = Attempt { sequence, call, collective, input, output, next };
                    let finished =
                        self.small.run(attempt, Rings { roster, peers: turn.peers, spins })?;
                    if *next != before {
                        turn.allowance = turn.allowance.saturating_sub(collective.len);
                        turn.moved = true;
                    }
                    finished
                }
                State::Owned(buffers, next) if collective.kind == Kind::Exchange => {
                    let [input, output] = buffers;
                    let mut exchange = Exchange { sequence, call, input, output };
                    let swapped = exchange.swap_labels(next, spins, roster, turn)?;
                    if swapped && let Some(job) = exchange.rest(roster) {
                        *state = lend(Transfer::new(job, roster), buffers, turn);
                        continue;
                    }
                    swapped
                }
                State::Owned(buffers, _) => {
                    *state = lend(self.large.take(&call, collective, roster), buffers, turn);
                    continue;
                }
                State::Lent(transfer) => {
                    turn.slices = slices.filter(|slices| slices.ticket == ticket);
                    large::take_stashed(transfer, &call, roster)?;
                    transfer.advance(roster, turn)?
                }
            };
            if !finished {
                if turn.needs_caller {
                    turn.resources.tickets.rouse(ticket);
                }
                break;
            }
            turn.moved = true;
            self.finish_first(roster, turn.resources);
        }
        Ok(())
    }

    fn finish_first(&mut self, roster: &mut Roster, resources: &mut Resources) {
        let Some(Queued { call, collective, ticket, state, .. }) = self.queue.pop_front() else {
            return;
        };
        let buffers = match state {
            State::Owned(buffers, _) => buffers,
            State::Lent(mut transfer) => {
                let mut buffers = Default::default();
                transfer.swap(&mut buffers);
                // An exchange's plan follows from what the boxes hold.
                if collective.kind != Kind::Exchange {
                    self.large.keep(&call, &collective, transfer);
                }
                buffers
            }
        };
        // The first call of all is the one that ends the join.
        if !mem::replace(&mut roster.surveyed, true) {
            roster.recovers = roster.planner.agree(&buffers[1]);
            if roster.planner.cost.crowded(roster.len()).is_some() {
                roster.most_spins = CROWDED_SPINS;
            }
        }
        resources.tickets.finish(ticket, Outcome { buffers: Some(buffers), ..Outcome::default() });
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
            roster.members[rank.index()].calls.counters = lane.counters;
        }
    }
}

impl Operands<'_> {
    /// The same operands, to pass to a function that is not inlined. The original can then stay in registers.
    #[inline(always)]
    pub fn reborrow(&mut self) -> Operands<'_> {
        match self {
            Self::Slices(input, output) => Operands::Slices(input, output),
            Self::Borrowed(input, output) => Operands::Borrowed(input, output),
            Self::Buffers(input, output) => Operands::Buffers(input, output),
        }
    }

    #[inline]
    pub(super) fn as_slices(&mut self) -> (&[u8], &mut [u8]) {
        match self {
            Self::Slices(input, output) | Self::Borrowed(input, output) => (input, output),
            Self::Buffers(input, output) => (input, output),
        }
    }

    #[inline(never)]
    pub(super) fn take_buffers(&mut self, resources: &Resources) -> Result<[Buffer; 2], Error> {
        Ok(match self {
            Self::Slices(input, output) => {
                [resources.pool.copy_of(input)?, resources.pool.copy_of(output)?]
            }
            Self::Borrowed(..) => Default::default(),
            Self::Buffers(input, output) => [mem::take(*input), mem::take(*output)],
        })
    }
}
