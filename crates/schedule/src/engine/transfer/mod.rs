//! Runs a plan over the blocks of a large payload, by one-sided writes.
//!
//! The two ends of each edge first exchange grants. From then on a block is a write followed by a
//! notice, or on a mapped link a notice alone. Steps are an order, not a barrier: each runs as soon
//! as its sources are here and its sinks have room, and receiving a result holds nothing up.

mod awaited;
mod edge;
mod handing;
mod inbound;
mod memory;
mod route;
mod shelf;
mod step;

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;
use edge::{Edge, Via};
use handing::Handing;
pub(super) use memory::{Slices, Spares};
use route::Route;
pub(super) use shelf::Shelf;
use verbcast_fabric::{Access, Buffer, Frozen, Loan, Stores};

use super::collective::{Call, Kernel};
use super::group::{Roster, Turn};
use super::message::{Fixed, Key, NO_GRANT, Open, Stage};
use super::peers::Peers;
use super::recovery::MAX_RUNS;
use super::{Error, Resources};
use crate::plan::{Cost, Layout, Place, Plan, Rank, Step};

/// A wire that takes this long for a block leaves time to sleep between two.
const PACED_STEP_S: f64 = 200e-6;

/// What a transfer is to do.
pub(super) struct Job {
    pub(super) plan: Box<dyn Plan>,
    pub(super) kernel: Kernel,
    pub(super) layout: Layout,
    /// Where in the vector the input and the output start.
    pub(super) starts: [usize; 2],
    /// How much memory it touches at a member.
    pub(super) touched_bytes: usize,
    /// Whether the output serves as the input too.
    pub(super) in_place: bool,
    /// Whether the output holds the payload from the start.
    pub(super) starts_full: bool,
    /// Whether this member sends to one other, and nobody else takes part.
    pub(super) sends_direct: bool,
}

/// Once it is over, it can do its job again on other memory, with nothing to plan or allocate.
pub(super) struct Transfer {
    job: Job,
    /// For outputs, by their size.
    stores: Stores,
    handing: Handing,
    paced: bool,
    key: Key,
    call: Call,
    /// Input and output.
    loans: [Loan; 2],
    /// Whether those are empty, and the caller has slices instead.
    borrows: bool,
    scratch: Option<Loan>,
    /// Pooled blocks for peers to copy from, the newest last.
    parcels: Vec<Loan>,
    /// Sorted by rank.
    edges: Vec<Edge>,
    cursor: u64,
    /// The step that is next, if `has_step`.
    step: Step,
    has_step: bool,
    /// The part of the vector that the running step sends or copies.
    bytes: Range<usize>,
    /// How it gets to each of the step's peers.
    routes: Vec<Route>,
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
    running: Option<Arc<()>>,
}

impl Transfer {
    /// A transfer that has no memory, and is yet to be [started](Self::start).
    pub(super) fn new(job: Job, roster: &Roster) -> Box<Self> {
        let (layout, touched_bytes) = (job.layout, job.touched_bytes);
        let mut step = Step::default();
        let edges = Edge::all_of(&*job.plan, &mut step);
        let words = if job.starts_full { 0 } else { job.layout.blocks().div_ceil(64) as usize };
        let mut transfer = Box::new(Self {
            stores: Stores::Cached,
            handing: Handing::default(),
            paced: false,
            job,
            key: Key::zeroed(),
            call: Call::zeroed(),
            loans: [(); 2].map(|()| Buffer::default().into()),
            borrows: false,
            scratch: None,
            parcels: Vec::new(),
            receivers: edges.iter().filter(|edge| edge.planned.to_send.results != 0).count() as u64,
            edges,
            cursor: 0,
            step,
            has_step: false,
            bytes: 0..0,
            routes: Vec::new(),
            late: VecDeque::new(),
            spare: Vec::new(),
            held: vec![0; words],
            missing: 0,
            running: None,
        });
        transfer.resize(layout, touched_bytes, roster);
        transfer
    }

    /// Changes the job's lengths, but not its number of blocks.
    pub(super) fn resize(&mut self, layout: Layout, touched_bytes: usize, roster: &Roster) {
        let (Cost { byte_s, cores, .. }, hosts) = (roster.planner.cost, &roster.planner.hosts);
        let neighbours = hosts.members()[hosts.of(roster.rank) as usize].len();
        self.job.layout = layout;
        self.stores = Stores::for_work(touched_bytes, neighbours);
        let has_own_core = roster.planner.cost.crowded(roster.len()).is_none();
        self.handing.resize(touched_bytes, layout.block_bytes(), has_own_core);
        self.paced = cores.is_none() && byte_s * layout.block_bytes() as f64 >= PACED_STEP_S;
    }

    /// The output, before the transfer starts or after it is over.
    pub(super) fn output_mut(&mut self) -> &mut Loan {
        &mut self.loans[1]
    }

    /// If it `borrows`, it moves only in turns that have the caller's slices, and all of its links
    /// must map.
    pub(super) fn start(&mut self, key: Key, call: Call, borrows: bool, resources: &Resources) {
        (self.key, self.call, self.borrows, self.cursor) = (key, call, borrows, 0);
        self.edges.iter_mut().for_each(Edge::start);
        self.handing.start(resources.settings.distances, borrows);
        self.missing = self.edges.iter().map(|edge| edge.to_hear.results).sum();
        // The C library's fill is slow at the dangling address of an empty vector.
        if !self.held.is_empty() {
            self.held.fill(0);
        }
        self.running = Some(resources.transfers[usize::from(self.paced)].clone());
    }

    /// Exchanges the input and output, before the transfer starts or after it is over.
    pub(super) fn swap(&mut self, buffers: &mut [Buffer; 2]) {
        for (loan, buffer) in self.loans.iter_mut().zip(buffers) {
            assert!((loan.is_empty() && buffer.is_empty()) || loan.swap(buffer));
        }
    }

    pub(super) fn key(&self) -> Key {
        self.key
    }

    pub(super) fn sends_direct(&self) -> bool {
        self.job.sends_direct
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

    /// Does what can be done now. Returns whether the transfer is over and its loans are idle.
    pub(super) fn advance(
        &mut self,
        roster: &mut Roster,
        turn: &mut Turn<'_>,
    ) -> Result<bool, Error> {
        self.open_edges(roster, turn)?;
        let mut stepped = self.run_steps(roster, turn)?;
        if self.fetch(roster, turn)? && !stepped {
            stepped = self.run_steps(roster, turn)?;
        }
        let sequence = self.key.sender().is_none().then_some(self.key.id);
        let mut done = stepped && self.missing == 0;
        for edge in &mut self.edges {
            if edge.has_served_grants()
                && let Some(link) = roster.granting(edge.rank, turn.peers)
            {
                edge.release(false, link);
            }
            if edge.needs_peer() {
                done = false;
                roster.await_member(edge.rank, sequence, turn.peers)?;
            }
        }
        let over = done && self.loans.iter().all(Loan::is_idle);
        // Links take releases in by themselves, so no message will say that the loans are free.
        turn.again |= !over && self.missing == 0;
        if over {
            (self.running, self.scratch) = (None, None);
            self.handing.end_run();
            let stages = self.edges.iter_mut().flat_map(|it| [it.stage.take(), it.outgoing.take()]);
            stages.flatten().chain(self.parcels.drain(..)).for_each(|it| roster.spares.give(it));
        }
        Ok(over)
    }

    fn open_edges(&mut self, roster: &mut Roster, turn: &mut Turn<'_>) -> Result<(), Error> {
        let Job { layout, starts, in_place, .. } = &self.job;
        let (key, loans) = (self.key, [&self.loans[usize::from(*in_place)], &self.loans[1]]);
        for edge in &mut self.edges {
            if edge.mine.is_none()
                && roster.reach(edge.rank, turn.peers)?
                && let Some(link) = roster.sending(edge.rank, turn.peers)
            {
                let mut open = Open {
                    key,
                    call: self.call,
                    write: NO_GRANT,
                    read_output: NO_GRANT,
                    read_input: NO_GRANT,
                    stages: 0,
                    is_far: self.handing.is_far.into(),
                    starts: [starts[0] as u64, starts[1] as u64],
                };
                edge.open(&mut open, loans, self.handing.detour, layout.block_bytes(), link)?;
                open.send(link, roster.channel, 0);
                turn.moved = true;
            }
            // A peer that cannot map needs a stage for any partial, so its asking would only cost a hop.
            let is_needed = || match &edge.theirs {
                Some(theirs) => theirs.stages != 0,
                None => {
                    edge.mine.is_some()
                        && roster.mapping(edge.rank, turn.peers).is_some_and(|link| !link.maps())
                }
            };
            if edge.stage.is_none()
                && edge.planned.stage_blocks != 0
                && is_needed()
                && let Some(link) = roster.sending(edge.rank, turn.peers)
            {
                let blocks = edge.planned.stage_blocks;
                let len = blocks as usize * layout.block_bytes();
                let lap = if link.maps() { self.handing.lap_bytes } else { 0 };
                let stage = roster.spares.take(lap, len, &turn.resources.pool)?;
                let grant = link.grant(&stage, Access::Write)?;
                Stage { key, grant, blocks: blocks as u32 }.send(link, roster.channel, 0);
                edge.stage = Some(stage);
            }
        }
        Ok(())
    }

    /// The payload, once all of it is here and no peer can write it any more. Relaying goes on.
    pub(super) fn freeze(&mut self) -> Option<Frozen> {
        (self.missing == 0).then(|| self.loans[1].freeze())?
    }

    /// Stops, and releases the peers' grants. That follows all writes made so far, so it is the
    /// marker up to which a surviving link drains.
    pub(super) fn abort(mut self, roster: &mut Roster, peers: &mut Peers) -> [Loan; 2] {
        for edge in &mut self.edges {
            if let Some(link) = roster.granting(edge.rank, peers) {
                edge.release(true, link);
            }
        }
        mem::take(&mut self.parcels).into_iter().for_each(|parcel| roster.spares.give(parcel));
        self.loans
    }
}

fn peers_in(places: &[Place]) -> impl Iterator<Item = Rank> {
    places.iter().filter_map(|place| match place {
        Place::Peer(rank) => Some(*rank),
        _ => None,
    })
}
