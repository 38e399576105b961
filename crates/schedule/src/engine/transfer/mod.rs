//! Runs a plan over the blocks of a large payload, by one-sided writes.
//!
//! The two ends of each edge first exchange grants. From then on a block is a write followed by a
//! notice, or on a mapped link a notice alone. Steps are an order, not a barrier: each runs as soon
//! as its sources are here and its sinks have room, and receiving a result holds nothing up.

mod awaited;
mod edge;
mod step;

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

pub(super) use edge::Via;
use edge::{Edge, SPARE_ROUNDS, STAGE_BLOCKS};
use verbcast_fabric::{Access, Frozen, Loan, Sink, Source, Stores};

use super::collective::{Call, Kernel};
use super::group::{Roster, Turn};
use super::message::{Fixed, Key, NO_GRANT, Notice, Open, Stage};
use super::peers::Peers;
use super::recovery::MAX_RUNS;
use super::{Error, Resources};
use crate::plan::{Cost, Layout, Place, Plan, Rank, Step};

/// A wire that takes this long for a block leaves time to sleep between two.
const PACED_STEP_S: f64 = 200e-6;

/// What a transfer is to do.
pub(super) struct Job {
    pub(super) key: Key,
    pub(super) call: Call,
    pub(super) plan: Box<dyn Plan>,
    pub(super) kernel: Kernel,
    pub(super) layout: Layout,
    /// Where in the vector the input and the output start.
    pub(super) starts: [usize; 2],
    /// Whether the output serves as the input too.
    pub(super) in_place: bool,
    /// Whether the output holds the payload from the start.
    pub(super) starts_full: bool,
    /// Whether this member sends to one other, and nobody else takes part.
    pub(super) sends_direct: bool,
}

pub(super) struct Transfer {
    job: Job,
    /// Input and output.
    loans: [Loan; 2],
    scratch: Option<Loan>,
    /// Sorted by rank.
    edges: Vec<Edge>,
    cursor: u64,
    /// The step that is next, if `has_step`.
    step: Step,
    has_step: bool,
    /// Relaying steps whose blocks were not here in their turn, oldest first.
    late: VecDeque<Step>,
    /// Those that have run since, for their allocations.
    spare: Vec<Step>,
    /// A bit for each block that is in the output, unless all were from the start.
    held: Vec<u64>,
    /// How many results have yet to reach the output.
    missing: u64,
    /// How many peers get results from this member.
    receivers: u64,
    _running: Arc<()>,
}

impl Transfer {
    pub(super) fn new(job: Job, loans: [Loan; 2], roster: &Roster, resources: &Resources) -> Self {
        let Cost { byte_s, cores, .. } = roster.planner.cost;
        let paced = cores.is_none() && byte_s * job.layout.block_bytes() as f64 >= PACED_STEP_S;
        let (mut cursor, mut step, mut edges, mut missing) = (0, Step::default(), Vec::new(), 0);
        let lead = job.plan.lead();
        while job.plan.next(&mut cursor, &mut step) {
            if let Some(rank) = step.result_from() {
                edge_to(&mut edges, rank).to_hear.results += 1;
                missing += 1;
                continue;
            }
            for rank in peers_in(&step.sources) {
                let edge = edge_to(&mut edges, rank);
                let (round, folds) = &mut edge.last_round;
                *folds = 1 + if mem::replace(round, step.round) == step.round { *folds } else { 0 };
                let wanted = if lead == 0 { 0 } else { *folds * (lead + SPARE_ROUNDS) };
                edge.stage_blocks = edge.stage_blocks.max(wanted).max(STAGE_BLOCKS);
                edge.to_hear.partials += 1;
            }
            for rank in peers_in(&step.sinks) {
                let edge = edge_to(&mut edges, rank);
                if step.sends_result() {
                    edge.to_send.results += 1;
                } else {
                    edge.to_send.partials += 1;
                    edge.computes_partials |= step.sources != [Place::Input];
                }
            }
        }
        edges
            .iter_mut()
            .for_each(|edge| edge.stage_blocks = edge.stage_blocks.min(edge.to_hear.partials));
        let held =
            vec![0; if job.starts_full { 0 } else { job.layout.blocks().div_ceil(64) as usize }];
        Self {
            job,
            loans,
            scratch: None,
            receivers: edges.iter().filter(|edge| edge.to_send.results != 0).count() as u64,
            edges,
            cursor: 0,
            step,
            has_step: false,
            late: VecDeque::new(),
            spare: Vec::new(),
            held,
            missing,
            _running: resources.transfers[usize::from(paced)].clone(),
        }
    }

    pub(super) fn key(&self) -> Key {
        self.job.key
    }

    pub(super) fn sends_direct(&self) -> bool {
        self.job.sends_direct
    }

    pub(super) fn edge_count(&self) -> usize {
        self.edges.len()
    }

    /// The peer of edge `index`, if its opening has yet to come.
    pub(super) fn unopened_by_peer(&self, index: usize) -> Option<Rank> {
        self.edges.get(index).filter(|edge| edge.theirs.is_none()).map(|edge| edge.rank)
    }

    fn edge(&mut self, rank: Rank) -> Result<&mut Edge, Error> {
        match self.edges.binary_search_by_key(&rank, |edge| edge.rank) {
            Ok(index) => Ok(&mut self.edges[index]),
            Err(_) => Err(Error::protocol(rank, "it is not in the plan")),
        }
    }

    pub(super) fn on_open(&mut self, from: Rank, open: Open) -> Result<(), Error> {
        match &mut self.edge(from)?.theirs {
            Some(_) => return Err(Error::protocol(from, "it opened an edge twice")),
            unopened => *unopened = Some(open),
        }
        Ok(())
    }

    pub(super) fn on_stage(&mut self, from: Rank, stage: Stage) -> Result<(), Error> {
        let edge = self.edge(from)?;
        // The peer's word sizes memory here, so it counts for no more than will be sent.
        edge.their_stage_blocks = edge.to_send.partials.min(stage.blocks.into());
        edge.their_stage = Some(stage.grant);
        Ok(())
    }

    pub(super) fn on_folded(&mut self, from: Rank) -> Result<(), Error> {
        self.edge(from)?.staged_folded += 1;
        Ok(())
    }

    pub(super) fn on_notice(&mut self, from: Rank, notice: Notice) -> Result<(), Error> {
        let unexpected = || Error::protocol(from, "it sent a block that the plan does not have");
        let inside = notice.block < self.job.layout.blocks();
        let via = *Via::ALL.get(notice.via as usize).filter(|_| inside).ok_or_else(unexpected)?;
        let edge = self.edge(from)?;
        let due = match via {
            Via::Written | Via::Fetched => &mut edge.to_hear.results,
            Via::Staged | Via::InPlace => &mut edge.to_hear.partials,
        };
        *due = due.checked_sub(1).ok_or_else(unexpected)?;
        match via {
            Via::Written => return self.arrived(from, notice.block),
            Via::Fetched => edge.fetches.push_back(notice.block),
            Via::Staged | Via::InPlace => edge.partials.push_back((notice.block, via)),
        }
        Ok(())
    }

    fn arrived(&mut self, from: Rank, block: u64) -> Result<(), Error> {
        if self.holds(block) {
            return Err(Error::protocol(from, "it sent a block twice"));
        }
        self.hold(block);
        self.missing -= 1;
        Ok(())
    }

    fn holds(&self, block: u64) -> bool {
        self.held.get((block / 64) as usize).is_none_or(|word| word >> (block % 64) & 1 == 1)
    }

    /// The first runs of blocks that have come.
    pub(super) fn held_runs(&self) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        let blocks = if self.job.starts_full { 0 } else { self.job.layout.blocks() };
        for block in (0..blocks).filter(|&block| self.holds(block)) {
            match (runs.len(), runs.last_mut()) {
                (_, Some(last)) if last.end == block => last.end += 1,
                (MAX_RUNS, _) => break,
                _ => runs.push(block..block + 1),
            }
        }
        runs
    }

    pub(super) fn hold(&mut self, block: u64) {
        if let Some(word) = self.held.get_mut((block / 64) as usize) {
            *word |= 1 << (block % 64);
        }
    }

    /// A block's bytes in memory that holds the vector from `start` on. If that memory lacks the
    /// block, the range is one that no memory has.
    fn range(&self, block: u64, start: usize) -> Range<usize> {
        let Range { start: first, end } = self.job.layout.block(block);
        let end = first + self.job.plan.sent_bytes(block).min(end - first);
        first.wrapping_sub(start)..end.wrapping_sub(start)
    }

    /// The memory of a local place, and where in the vector it starts.
    fn loan(&self, place: Place) -> Option<(&Loan, usize)> {
        match place {
            Place::Input => Some((&self.loans[usize::from(self.job.in_place)], self.job.starts[0])),
            Place::Output => Some((&self.loans[1], self.job.starts[1])),
            Place::Scratch => Some((self.scratch.as_ref()?, 0)),
            Place::Peer(_) => None,
        }
    }

    fn source(&self, place: Place, block: u64) -> Option<Source<'_>> {
        self.loan(place).and_then(|(loan, start)| loan.source(self.range(block, start)))
    }

    fn sink(&self, place: Place, block: u64) -> Option<Sink<'_>> {
        self.loan(place).and_then(|(loan, start)| loan.sink(self.range(block, start)))
    }

    fn stores(&self) -> Stores {
        Stores::for_len(self.job.layout.bytes())
    }

    /// Does what can be done now. Returns whether the transfer is over and its loans are idle.
    pub(super) fn advance(
        &mut self,
        roster: &mut Roster,
        turn: &mut Turn<'_>,
    ) -> Result<bool, Error> {
        self.open_edges(roster, turn)?;
        let stepped = self.run_steps(roster, turn)?;
        self.fetch(roster, turn)?;
        let stepped = stepped || self.run_steps(roster, turn)?;
        let sequence = self.job.key.sender().is_none().then_some(self.job.key.id);
        for edge in &mut self.edges {
            if let Some(link) = roster.granting(edge.rank, turn.peers) {
                edge.release(false, link);
            }
            if edge.needs_peer() {
                roster.await_member(edge.rank, sequence, turn.peers)?;
            }
        }
        let idle = stepped && self.missing == 0 && self.loans.iter().all(Loan::is_idle);
        // Links take releases in by themselves, so no message will say that the loans are free.
        turn.again |= !idle && self.missing == 0;
        Ok(idle)
    }

    fn open_edges(&mut self, roster: &mut Roster, turn: &mut Turn<'_>) -> Result<(), Error> {
        let Job { key, call, layout, starts, in_place, .. } = self.job;
        let loans = [&self.loans[usize::from(in_place)], &self.loans[1]];
        for edge in &mut self.edges {
            if edge.mine.is_none()
                && roster.reach(edge.rank, turn.peers)?
                && let Some(link) = roster.sending(edge.rank, turn.peers)
            {
                let bare = Open {
                    key,
                    call,
                    write: NO_GRANT,
                    read_output: NO_GRANT,
                    read_input: NO_GRANT,
                    stages: 0,
                    starts: starts.map(|start| start as u64),
                };
                edge.open(bare, loans, link)?.send(link, roster.channel, 0);
                turn.moved = true;
            }
            if edge.stage.is_none()
                && edge.theirs.is_some_and(|theirs| theirs.stages != 0)
                && let Some(link) = roster.sending(edge.rank, turn.peers)
            {
                let stage = Loan::from(
                    turn.resources
                        .pool
                        .recycled(edge.stage_blocks as usize * layout.block_bytes())?,
                );
                Stage {
                    key,
                    grant: link.grant(&stage, Access::Write)?,
                    blocks: edge.stage_blocks as u32,
                }
                .send(link, roster.channel, 0);
                edge.stage = Some(stage);
            }
        }
        Ok(())
    }

    /// Copies the results that peers have left for this end to copy.
    fn fetch(&mut self, roster: &Roster, turn: &mut Turn<'_>) -> Result<(), Error> {
        for index in 0..self.edges.len() {
            while let Some(&block) = self.edges[index].fetches.front() {
                if turn.allowance == 0 {
                    turn.again = true;
                    return Ok(());
                }
                let Edge { rank, theirs, .. } = self.edges[index];
                let source =
                    roster.mapping(rank, turn.peers).zip(theirs).and_then(|(link, theirs)| {
                        link.map(theirs.read_output, self.range(block, theirs.starts[1] as usize))
                    });
                let both =
                    self.sink(Place::Output, block).zip(source).filter(|_| !self.holds(block));
                let (sink, source) = both.ok_or_else(|| {
                    Error::protocol(rank, "it offered a block that cannot be copied")
                })?;
                sink.store_from(source, self.stores());
                (turn.allowance, turn.moved) = (turn.allowance.saturating_sub(source.len()), true);
                self.edges[index].fetches.pop_front();
                self.arrived(rank, block)?;
            }
        }
        Ok(())
    }

    /// The payload, once all of it is here and no peer can write it any more. Relaying goes on.
    pub(super) fn freeze(&mut self) -> Option<Frozen> {
        (self.missing == 0).then(|| self.loans[1].freeze())?
    }

    pub(super) fn into_loans(self) -> [Loan; 2] {
        self.loans
    }

    /// Stops, and releases the peers' grants. That follows all writes made so far, so it is the
    /// marker up to which a surviving link drains.
    pub(super) fn abort(mut self, roster: &Roster, peers: &mut Peers) -> [Loan; 2] {
        for edge in &mut self.edges {
            if let Some(link) = roster.granting(edge.rank, peers) {
                edge.release(true, link);
            }
        }
        self.loans
    }
}

fn peers_in(places: &[Place]) -> impl Iterator<Item = Rank> {
    places.iter().filter_map(|place| match place {
        Place::Peer(rank) => Some(*rank),
        _ => None,
    })
}

fn edge_to(edges: &mut Vec<Edge>, rank: Rank) -> &mut Edge {
    let index = edges.binary_search_by_key(&rank, |edge| edge.rank).unwrap_or_else(|index| {
        edges.insert(index, Edge { rank, ..Edge::default() });
        index
    });
    &mut edges[index]
}
