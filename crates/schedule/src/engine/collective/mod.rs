//! A group's collectives. They run one at a time, in the order that they were started.

mod call;
mod lane;
mod small;

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use call::History;
pub(super) use call::{BROADCAST, Call};
pub use call::{Collective, Kernel, Method, Signature};
pub(super) use lane::Lane;
use small::{Program, Run};
use verbcast_fabric::{Buffer, Loan, Sink};

use super::group::{Roster, Turn};
use super::message::{Control, Fixed, GroupControl, Key, Open, grants_in};
use super::peers::Peers;
use super::transfer::{Job, Transfer};
use super::{Error, Outcome, Resources, SMALL_BYTES};
use crate::plan::{Rank, Shape};

/// How many compiled plans a group keeps.
const PROGRAMS: usize = 64;
/// How often a call that waits tells the other members what it is.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);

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
    /// Small, or not yet begun. For a small one, the next instruction.
    Owned([Buffer; 2], usize),
    Lent(Box<Transfer>),
}

#[derive(Default)]
pub(super) struct Collectives {
    history: History,
    queue: VecDeque<Queued>,
    small: Small,
    /// The call that was first in the queue at the last tick, and for how long it has been.
    waiting: (u64, Duration),
}

/// What small collectives keep between calls.
#[derive(Default)]
struct Small {
    /// By the signature, with its length rounded up to a power of two. Newest last.
    programs: Vec<((u64, usize), Program)>,
    /// Scratch and spare.
    memory: Vec<u8>,
}

/// A small collective, and how far it has come.
struct Attempt<'a> {
    sequence: u64,
    call: Call,
    method: &'static Method,
    input: &'a [u8],
    output: &'a mut [u8],
    next: &'a mut usize,
}

fn shape(signature: &Signature, roster: &Roster) -> Shape {
    Shape { members: roster.len(), rank: roster.rank, root: Rank(signature.root), blocks: 1 }
}

impl Small {
    #[inline(always)]
    fn run(
        &mut self,
        attempt: Attempt<'_>,
        spins: u32,
        roster: &mut Roster,
        peers: &mut Peers,
    ) -> Result<bool, Error> {
        let Attempt { sequence, call, method, input, output, next } = attempt;
        let (key, len) = ((call.shape_key, output.len().next_power_of_two()), output.len());
        let known = self.programs.iter().rposition(|(known, _)| *known == key);
        let index = known.unwrap_or_else(|| self.compile(call, method, roster));
        if self.memory.len() < 2 * len {
            self.memory.resize(2 * len, 0);
        }
        let (scratch, spare) = self.memory[..2 * len].split_at_mut(len);
        let sinks = [output, scratch, spare].map(Sink::from);
        let mut run =
            Run { sequence, call, kernel: method.kernel, input: input.into(), sinks, spins };
        self.programs[index].1.run(next, &mut run, roster, peers)
    }

    #[cold]
    fn compile(&mut self, call: Call, method: &Method, roster: &Roster) -> usize {
        if self.programs.len() == PROGRAMS {
            self.programs.remove(0);
        }
        let len = (call.len as usize).next_power_of_two();
        let plan = (method.small)(&roster.planner, shape(&call.signature(), roster), len);
        self.programs.push(((call.shape_key, len), Program::compile(&*plan)));
        self.programs.len() - 1
    }
}

impl Collectives {
    pub(super) fn is_idle(&self) -> bool {
        self.queue.is_empty()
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
        let (sequence, call) = self.history.next(collective.signature);
        let mut next = 0;
        if self.queue.is_empty() && collective.signature.len <= SMALL_BYTES as u64 {
            let (input, output) = operands.as_slices();
            let attempt = Attempt {
                sequence,
                call,
                method: collective.method,
                input,
                output,
                next: &mut next,
            };
            if self.small.run(attempt, spins, roster, peers)? {
                return Ok(None);
            }
        }
        let state = State::Owned(operands.into_buffers(resources)?, next);
        let ticket = resources.tickets.issue();
        self.queue.push_back(Queued { sequence, call, collective: *collective, ticket, state });
        Ok(Some(ticket))
    }

    pub(super) fn enqueue(&mut self, collective: Collective, ticket: usize, buffers: [Buffer; 2]) {
        let (sequence, call) = self.history.next(collective.signature);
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
                State::Owned([input, output], next) if output.len() <= SMALL_BYTES => {
                    let before = *next;
                    let attempt =
                        Attempt { sequence, call, method: collective.method, input, output, next };
                    let finished = self.small.run(attempt, 0, roster, turn.peers)?;
                    turn.moved |= *next != before;
                    finished
                }
                State::Owned(buffers, _) => {
                    let loans = mem::take(buffers).map(Loan::from);
                    let len = loans[1].len();
                    let shape = shape(&collective.signature, roster);
                    let (plan, block_bytes) =
                        (collective.method.large)(&roster.planner, shape, len);
                    let job = Job {
                        key: Key::collective(sequence),
                        call,
                        plan,
                        kernel: collective.method.kernel,
                        len,
                        block_bytes,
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
                    if roster.joining.take().is_some() {
                        roster.planner.agree(&buffers[1]);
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

    /// Members that disagree may all wait and send nothing, so a call that waits says what it is.
    pub(super) fn probe(&mut self, elapsed: Duration, roster: &Roster, peers: &mut Peers) {
        let Some(&Queued { sequence, call, .. }) = self.queue.front() else { return };
        let waited =
            if self.waiting.0 == sequence { self.waiting.1 + elapsed } else { Duration::ZERO };
        self.waiting = (sequence, waited);
        if waited >= PROBE_INTERVAL {
            self.waiting.1 = Duration::ZERO;
            roster.tell_all(&Control::Group(GroupControl::Pending { sequence, call }), peers);
        }
    }

    pub(super) fn on_pending(
        &self,
        roster: &Roster,
        from: Rank,
        sequence: u64,
        call: &Call,
        peers: &mut Peers,
    ) -> Result<(), Error> {
        let first = self.queue.front();
        if let Some(first) = first.filter(|first| first.sequence == sequence) {
            return first.call.agree(call, roster.rank, from);
        }
        if sequence < first.map_or(self.history.started(), |first| first.sequence)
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
