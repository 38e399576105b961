//! All members' steps, written down, and the rules that each member must keep on its own.

use std::ops::Range;

use super::{Fault, FaultKind, Goal};
use crate::plan::{Place, Plan, Rank, Shape, Step};

/// Far more than any useful plan takes, at one member, for each member and block.
const STEP_ALLOWANCE: u64 = 64;

/// A recorded [`Step`]. Its places lie in the script's one list, which spares two allocations.
pub(super) struct Line {
    pub rank: Rank,
    pub round: u64,
    pub block: u64,
    pub result_from: Option<Rank>,
    pub sends_result: bool,
    sources: Range<usize>,
    sinks: Range<usize>,
}

impl Line {
    pub fn fault(&self, kind: FaultKind) -> Fault {
        Fault { rank: self.rank, round: self.round, block: self.block, kind }
    }
}

pub(super) struct Script {
    pub goal: Goal,
    pub members: u32,
    pub root: Rank,
    pub blocks: u64,
    /// Every step, by rank and then in the plan's order.
    pub lines: Vec<Line>,
    /// Where each member's lines start, and where the last member's end.
    starts: Vec<usize>,
    places: Vec<Place>,
    /// For each cell, the line that stores its output.
    stores: Vec<Option<usize>>,
    /// Each member's [`Plan::lead`].
    leads: Vec<u64>,
}

impl Script {
    pub fn record(
        goal: Goal,
        Shape { members, root, blocks, .. }: Shape,
        plan: impl Fn(Shape) -> Box<dyn Plan>,
        mut show: impl FnMut(Rank, &Step),
    ) -> Result<Self, Fault> {
        let mut script = Self {
            goal,
            members,
            root,
            blocks,
            lines: Vec::new(),
            starts: vec![0],
            places: Vec::new(),
            stores: Vec::new(),
            leads: Vec::new(),
        };
        script.stores = vec![None; script.cells()];
        let allowance = (script.cells().max(1) as u64).saturating_mul(STEP_ALLOWANCE);
        let mut step = Step::default();
        for rank in script.ranks() {
            let plan = plan(Shape { members, rank, root, blocks });
            script.leads.push(plan.lead());
            let mut scratch_stored = vec![false; blocks as usize];
            let (mut cursor, mut taken, mut round) = (0, 0, 0);
            while plan.next(&mut cursor, &mut step) {
                let verdict = if taken == allowance {
                    Err(FaultKind::Endless)
                } else if step.round < round {
                    Err(FaultKind::RoundFalls)
                } else {
                    script.push(rank, &step, &mut scratch_stored)
                };
                (taken, round) = (taken + 1, step.round);
                verdict.map_err(|kind| Fault { rank, round, block: step.block, kind })?;
                show(rank, &step);
            }
            script.starts.push(script.lines.len());
        }
        Ok(script)
    }

    fn push(&mut self, rank: Rank, step: &Step, scratch: &mut [bool]) -> Result<(), FaultKind> {
        if step.block >= self.blocks {
            return Err(FaultKind::NoSuchBlock);
        }
        self.check_list(rank, &step.sources)?;
        self.check_list(rank, &step.sinks)?;
        let scratch = &mut scratch[step.block as usize];
        for source in &step.sources {
            match source {
                Place::Input if !self.has_input(rank, step.block) => {
                    return Err(FaultKind::NoInput);
                }
                Place::Output if !self.can_read(rank, step) => {
                    return Err(FaultKind::ForwardedEarly);
                }
                Place::Scratch if !*scratch => return Err(FaultKind::ScratchUnset),
                _ => {}
            }
        }
        for sink in &step.sinks {
            match sink {
                Place::Input => return Err(FaultKind::InputStored),
                Place::Output if !self.has_output(rank, step.block) => {
                    return Err(FaultKind::NoOutput);
                }
                Place::Output => {
                    let cell = self.cell(rank, step.block);
                    let earlier = self.stores[cell].replace(self.lines.len());
                    if earlier.is_some() || self.starts_with_output(rank) {
                        return Err(FaultKind::StoredTwice);
                    }
                }
                Place::Scratch => *scratch = true,
                Place::Peer(_) => {}
            }
        }
        let mut keep = |places: &[Place]| {
            self.places.extend_from_slice(places);
            self.places.len() - places.len()..self.places.len()
        };
        self.lines.push(Line {
            rank,
            round: step.round,
            block: step.block,
            result_from: step.result_from(),
            sends_result: step.sends_result(),
            sources: keep(&step.sources),
            sinks: keep(&step.sinks),
        });
        Ok(())
    }

    fn check_list(&self, rank: Rank, places: &[Place]) -> Result<(), FaultKind> {
        if places.is_empty() {
            return Err(FaultKind::EmptyStep);
        }
        for peer in peers(places) {
            if peer.0 >= self.members {
                return Err(FaultKind::NoSuchPeer(peer));
            }
            if peer == rank {
                return Err(FaultKind::OwnPeer);
            }
        }
        if places.len() > 1 {
            let mut sorted: Vec<_> = peers(places).collect();
            sorted.sort_unstable();
            if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
                return Err(FaultKind::PeerRepeated(pair[0]));
            }
        }
        Ok(())
    }

    /// Whether the steps recorded so far put the block in the output in time for `step`.
    fn can_read(&self, rank: Rank, step: &Step) -> bool {
        match self.store(rank, step.block) {
            Some(store) => store.result_from.is_none() || store.round < step.round,
            None => self.starts_with_output(rank),
        }
    }

    /// Whose share a block is in.
    pub fn owner(&self, block: u64) -> Rank {
        Rank((block / self.blocks.div_ceil(self.members.into())) as u32)
    }

    fn has_input(&self, rank: Rank, block: u64) -> bool {
        self.goal != Goal::Broadcast && (self.goal != Goal::Allgather || self.owner(block) == rank)
    }

    pub fn has_output(&self, rank: Rank, block: u64) -> bool {
        match self.goal {
            Goal::Reduce { .. } => rank == self.root,
            Goal::ReduceScatter { .. } => rank == self.owner(block),
            _ => true,
        }
    }

    /// How many unfolded partials from `from` find room at `to`.
    pub fn room(&self, from: Rank, to: Rank) -> usize {
        let folds = |line: &&Line| {
            line.result_from.is_none() && self.sources(line).contains(&Place::Peer(from))
        };
        let rounds: Vec<_> =
            self.lines_of(to).iter().filter(folds).map(|line| line.round).collect();
        let most = rounds.chunk_by(u64::eq).map(<[_]>::len).max().unwrap_or(0);
        most.saturating_mul(self.leads[to.index()] as usize).max(1)
    }

    pub fn starts_with_output(&self, rank: Rank) -> bool {
        self.goal == Goal::Broadcast && rank == self.root
    }

    pub fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.members).map(Rank)
    }

    /// How many cells there are: one for each member and block.
    pub fn cells(&self) -> usize {
        (self.members as usize).saturating_mul(self.blocks as usize)
    }

    pub fn cell(&self, rank: Rank, block: u64) -> usize {
        rank.index() * self.blocks as usize + block as usize
    }

    pub fn lines_of(&self, rank: Rank) -> &[Line] {
        &self.lines[self.starts[rank.index()]..self.starts[rank.index() + 1]]
    }

    /// The line that stores a block of a member's output.
    pub fn store(&self, rank: Rank, block: u64) -> Option<&Line> {
        self.stores[self.cell(rank, block)].map(|line| &self.lines[line])
    }

    pub fn sources(&self, line: &Line) -> &[Place] {
        &self.places[line.sources.clone()]
    }

    pub fn sinks(&self, line: &Line) -> &[Place] {
        &self.places[line.sinks.clone()]
    }

    /// A fault in what a member is left with, laid to the step that stored it if there is one.
    pub fn fault_at_end(&self, rank: Rank, block: u64, kind: FaultKind) -> Fault {
        let line = self.store(rank, block).or(self.lines_of(rank).last());
        Fault { rank, round: line.map_or(0, |line| line.round), block, kind }
    }
}

pub(super) fn peers(places: &[Place]) -> impl Iterator<Item = Rank> {
    places.iter().filter_map(|place| match place {
        Place::Peer(peer) => Some(*peer),
        _ => None,
    })
}
