//! What one transfer has to do with one peer.

use std::collections::VecDeque;
use std::mem;

use verbcast_fabric::{Access, Distance, Grant, Link, Loan};

use super::peers_in;
use crate::engine::Error;
use crate::engine::message::{NO_GRANT, Open};
use crate::plan::{Place, Plan, Rank, Step};

/// A stage holds at least this many partials, and those of this many more rounds than the plan needs.
const STAGE_BLOCKS: u64 = 4;
const SPARE_ROUNDS: u64 = 2;

/// How a block travels. The sender chooses, and says so in its notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Via {
    /// A result, written into the receiver's output.
    Written,
    /// A result, for the receiver to copy from the sender's output, or from a parcel or tray.
    Fetched,
    /// A partial, written into the receiver's stage.
    Staged,
    /// A partial, for the receiver to fold from the sender's input, or from a tray.
    InPlace,
}

impl Via {
    pub(super) const ALL: [Self; 4] = [Self::Written, Self::Fetched, Self::Staged, Self::InPlace];
}

/// The blocks that have yet to travel in one direction.
#[derive(Clone, Copy, Default)]
pub(super) struct Due {
    pub(super) results: u64,
    pub(super) partials: u64,
}

impl Due {
    pub(super) fn any(self) -> bool {
        self.results != 0 || self.partials != 0
    }

    fn blocks(self) -> u64 {
        self.results + self.partials
    }
}

/// What the plan says of an edge.
#[derive(Clone, Copy, Default)]
pub(super) struct Planned {
    pub(super) to_send: Due,
    to_hear: Due,
    /// Whether a result to send is the output as it is.
    relays: bool,
    /// Whether a partial to send is the input as it is, and whether one is anything else.
    passes_input: bool,
    computes_partials: bool,
    /// How many blocks a stage holds. To find that: the last round with a fold, and how many.
    pub(super) stage_blocks: u64,
    last_round: (u64, u64),
}

#[derive(Default)]
pub(super) struct Edge {
    pub(super) rank: Rank,
    pub(super) planned: Planned,
    pub(super) to_send: Due,
    pub(super) to_hear: Due,
    /// What this end granted, once it has opened the edge.
    pub(super) mine: Option<Open>,
    /// What the peer granted, less what has been released.
    pub(super) theirs: Option<Open>,
    /// Whether the peer said in the last run that it is far. An end that hands nothing over cannot tell.
    is_far: bool,
    /// Partials that are ready to be folded, in order, each with its tray if it has one.
    pub(super) partials: VecDeque<(u64, Via, Grant)>,
    /// Results that are yet to be copied from the peer, each with its parcel or tray if it has one.
    pub(super) fetches: VecDeque<(u64, Grant)>,
    /// Where the peer's staged partials land, and how many of them have been folded.
    pub(super) stage: Option<Loan>,
    pub(super) stage_folded: u64,
    /// The peer's stage, how many partials were sent there, and how many of those it has folded.
    pub(super) their_stage: Option<Grant>,
    pub(super) their_stage_blocks: u64,
    pub(super) staged: u64,
    pub(super) staged_folded: u64,
    /// A stage that was asked for must be released, even if trays have done its work.
    pub(super) has_heard_of_stage: bool,
    /// Where computed partials wait to be sent, if the peer's stage cannot be mapped.
    pub(super) outgoing: Option<Loan>,
}

impl Edge {
    /// The edges of a plan, sorted by rank.
    pub(super) fn all_of(plan: &dyn Plan, step: &mut Step) -> Vec<Self> {
        fn to(edges: &mut Vec<Edge>, rank: Rank) -> &mut Planned {
            let index = edges.binary_search_by_key(&rank, |edge| edge.rank).unwrap_or_else(|at| {
                edges.insert(at, Edge { rank, ..Edge::default() });
                at
            });
            &mut edges[index].planned
        }
        let (mut cursor, mut edges, lead) = (0, Vec::new(), plan.lead());
        while plan.next(&mut cursor, step) {
            if let Some(rank) = step.result_from() {
                to(&mut edges, rank).to_hear.results += 1;
                continue;
            }
            for rank in peers_in(&step.sources) {
                let edge = to(&mut edges, rank);
                let (round, folds) = &mut edge.last_round;
                *folds = 1 + if mem::replace(round, step.round) == step.round { *folds } else { 0 };
                let wanted = if lead == 0 { 0 } else { *folds * (lead + SPARE_ROUNDS) };
                edge.stage_blocks = edge.stage_blocks.max(wanted).max(STAGE_BLOCKS);
                edge.to_hear.partials += 1;
            }
            for rank in peers_in(&step.sinks) {
                let edge = to(&mut edges, rank);
                if step.sends_result() {
                    edge.to_send.results += 1;
                    edge.relays |= step.sources == [Place::Output];
                } else {
                    edge.to_send.partials += 1;
                    edge.passes_input |= step.sources == [Place::Input];
                    edge.computes_partials |= step.sources != [Place::Input];
                }
            }
        }
        for Self { planned, .. } in &mut edges {
            planned.stage_blocks = planned.stage_blocks.min(planned.to_hear.partials);
        }
        edges
    }

    pub(super) fn start(&mut self) {
        (self.to_send, self.to_hear) = (self.planned.to_send, self.planned.to_hear);
        self.is_far = self.theirs.is_some_and(|theirs| theirs.is_far != 0);
        (self.mine, self.theirs, self.their_stage) = (None, None, None);
        self.has_heard_of_stage = false;
        (self.stage_folded, self.their_stage_blocks, self.staged, self.staged_folded) =
            (0, 0, 0, 0);
    }

    /// Grants what the peer needs of `[input, output]`, and completes `open` with it.
    pub(super) fn open(
        &mut self,
        open: &mut Open,
        [input, output]: [&Loan; 2],
        detour: Option<Distance>,
        block_bytes: usize,
        link: &mut Link,
    ) -> Result<(), Error> {
        // Where a peer on this host cannot map the output, this end copies all results itself.
        if self.to_hear.results != 0 && (!link.maps() || link.shares(output)) {
            open.write = link.grant(output, Access::Write)?;
        }
        if self.planned.relays && detour.is_none() && link.shares(output) {
            open.read_output = link.grant(output, Access::Read)?;
        }
        let hides_input = || match detour {
            Some(Distance::Near) if self.tray(block_bytes, true, link).is_some() => true,
            _ => self.is_far || (detour.is_some() && open.is_far != 0),
        };
        if self.planned.passes_input && !hides_input() && link.shares(input) {
            open.read_input = link.grant(input, Access::Read)?;
        }
        open.stages = (self.to_send.partials != 0
            && (self.planned.computes_partials || open.read_input == NO_GRANT))
            .into();
        self.mine = Some(*open);
        Ok(())
    }

    /// An empty tray for `len` bytes, on an edge that can bring it back. Where fewer come than go,
    /// they are kept for folds, which gain more.
    #[inline]
    pub(super) fn tray(&self, len: usize, is_folded: bool, link: &Link) -> Option<Grant> {
        let Planned { to_send, to_hear, .. } = self.planned;
        let needed = if is_folded { 1 } else { to_send.blocks() };
        link.tray(len).filter(|_| to_hear.blocks() >= needed)
    }

    /// How many blocks have been sent.
    pub(super) fn sent(&self) -> u64 {
        self.planned.to_send.blocks() - self.to_send.blocks()
    }

    /// Whether the peer still has a part to play.
    pub(super) fn needs_peer(&self) -> bool {
        let awaits_stage =
            !self.has_heard_of_stage && self.mine.as_ref().is_some_and(|it| it.stages != 0);
        self.to_send.any() || self.to_hear.any() || self.theirs.is_none() || awaits_stage
    }

    /// Whether each of [`Open::grants`] has served its purpose.
    fn served(&self) -> [bool; 3] {
        [
            self.to_send.results == 0,
            self.to_hear.results == 0 && self.fetches.is_empty(),
            self.to_hear.partials == 0 && self.partials.is_empty(),
        ]
    }

    /// Whether [`release`](Self::release) has anything to do.
    pub(super) fn has_served_grants(&self) -> bool {
        let grants = self.theirs.as_ref().map_or([NO_GRANT; 3], Open::grants);
        (self.their_stage.is_some() && self.to_send.partials == 0)
            || grants.into_iter().zip(self.served()).any(|(it, served)| served && it != NO_GRANT)
    }

    /// Releases each of the peer's grants that has served its purpose, or all of them.
    pub(super) fn release(&mut self, all: bool, link: &mut Link) {
        if let Some(stage) = self.their_stage.take_if(|_| all || self.to_send.partials == 0) {
            link.release(stage);
        }
        if all {
            self.fetches.drain(..).for_each(|(_, parcel)| link.release(parcel));
            self.partials.drain(..).for_each(|(.., tray)| link.release(tray));
        }
        let served = self.served();
        let Some(Open { write, read_output, read_input, .. }) = &mut self.theirs else { return };
        for (grant, served) in [write, read_output, read_input].into_iter().zip(served) {
            if (all || served) && *grant != NO_GRANT {
                link.release(mem::replace(grant, NO_GRANT));
            }
        }
    }
}
