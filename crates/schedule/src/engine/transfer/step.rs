//! One step of a transfer: wait for its sources and sinks, fold in one pass, then send.

use std::mem;
use std::ops::Range;

use smallvec::SmallVec;
use verbcast_fabric::{Grant, Sink, Source};

use super::edge::{Edge, Via};
use super::{Transfer, peers_in};
use crate::engine::group::{Roster, Turn};
use crate::engine::message::{Fixed, Folded, NO_GRANT, Notice};
use crate::engine::peers::Peers;
use crate::engine::{Error, Traffic};
use crate::plan::{Place, Rank};

/// How many relaying steps later ones may pass.
const LATE_STEPS: usize = 16;

/// How a step's value gets to one of its peers.
struct Route {
    edge: usize,
    via: Via,
    carrier: Carrier,
}

enum Carrier {
    /// The peer reads it where it is.
    Peer,
    /// The fold stores it into the peer's mapped memory.
    Fold(Grant, usize),
    /// The link writes it, after the fold.
    Link(Grant, usize, Origin),
}

#[derive(Clone, Copy)]
enum Origin {
    /// The transfer's own memory.
    Local(Place),
    /// The edge's outgoing stage, at the same offset as in the peer's.
    Outgoing,
}

impl Route {
    /// Whether it carries a result that this member does not keep, and no mapping takes.
    fn needs_scratch(&self) -> bool {
        matches!(self.carrier, Carrier::Link(.., Origin::Local(Place::Scratch)))
    }
}

type Routes = SmallVec<[Route; 2]>;

impl Transfer {
    /// Runs steps until one has to wait. Returns whether the plan has ended.
    pub(super) fn run_steps(
        &mut self,
        roster: &Roster,
        turn: &mut Turn<'_>,
    ) -> Result<bool, Error> {
        loop {
            let ready = self.late.iter().position(|late| self.holds(late.block));
            if let Some(mut late) = ready.and_then(|index| self.late.remove(index)) {
                mem::swap(&mut self.step, &mut late);
                let ran = self.run_step(roster, turn);
                mem::swap(&mut self.step, &mut late);
                if ran? {
                    self.spare.push(late);
                    continue;
                }
                self.late.insert(ready.unwrap_or_default(), late);
                return Ok(false);
            }
            if !self.has_step && !self.job.plan.next(&mut self.cursor, &mut self.step) {
                return Ok(self.late.is_empty());
            }
            self.has_step = self.step.result_from().is_none();
            if !self.has_step {
                continue;
            } else if self.may_be_late() {
                let spare = self.spare.pop().unwrap_or_default();
                self.late.push_back(mem::replace(&mut self.step, spare));
            } else if !self.run_step(roster, turn)? {
                return Ok(false);
            }
            self.has_step = false;
        }
    }

    /// Whether the step only relays a block that is not here yet, while a later one may be.
    /// Waiting for it would leave the link idle, and that time never comes back.
    fn may_be_late(&self) -> bool {
        self.step.sources == [Place::Output]
            && !self.holds(self.step.block)
            && self.late.len() < LATE_STEPS
            && self.edges.iter().filter(|edge| edge.to_hear.results != 0).nth(1).is_some()
    }

    /// Runs the step, or returns `false` if it has to wait.
    fn run_step(&mut self, roster: &Roster, turn: &mut Turn<'_>) -> Result<bool, Error> {
        let mut routes = Routes::new();
        if !(self.has_sources() && self.route(&mut routes, roster, turn)) {
            return Ok(false);
        }
        self.provide_memory(&routes, turn)?;
        self.fold(&routes, roster, turn.peers)?;
        self.send(&routes, roster, turn)?;
        Ok(true)
    }

    fn index_of(&self, rank: Rank) -> usize {
        self.edges.partition_point(|edge| edge.rank < rank)
    }

    /// Where the `count`th staged partial of an edge lies in a stage of so many `blocks`.
    fn stage_range(&self, count: u64, blocks: u64) -> Range<usize> {
        let start = (count % blocks) as usize * self.job.layout.block_bytes();
        start..start + self.range(self.step.block, 0).len()
    }

    fn has_sources(&self) -> bool {
        self.step.sources.iter().all(|&source| match source {
            Place::Output => self.holds(self.step.block),
            Place::Peer(rank) => !self.edges[self.index_of(rank)].partials.is_empty(),
            Place::Input | Place::Scratch => true,
        })
    }

    /// Chooses the routes, or returns `false` if a sink is not ready.
    fn route(&self, routes: &mut Routes, roster: &Roster, turn: &mut Turn<'_>) -> bool {
        let step = &self.step;
        for rank in peers_in(&step.sinks) {
            let index = self.index_of(rank);
            let edge = &self.edges[index];
            let (Some(mine), Some(theirs), Some(link)) =
                (edge.mine, edge.theirs, roster.mapping(rank, turn.peers))
            else {
                return false;
            };
            if !link.has_room() {
                turn.again = true;
                return false;
            }
            let carrier =
                |grant, range: Range<usize>, origin| match link.map_mut(grant, range.clone()) {
                    Some(_) => Carrier::Fold(grant, range.start),
                    None => Carrier::Link(grant, range.start, origin),
                };
            let (via, carrier) = match (&step.sources[..], step.sends_result()) {
                // On mapped links a sender copies as much as each receiver, so all cores are at work.
                ([Place::Output], _)
                    if mine.read_output != NO_GRANT
                        && !(step.block + 1).is_multiple_of(self.receivers + 1) =>
                {
                    (Via::Fetched, Carrier::Peer)
                }
                (sources, true) => {
                    let range = self.range(step.block, theirs.starts[1] as usize);
                    let kept = match sources {
                        _ if !step.delivers => Place::Output,
                        [Place::Input] => Place::Input,
                        _ => Place::Scratch,
                    };
                    (Via::Written, carrier(theirs.write, range, Origin::Local(kept)))
                }
                ([Place::Input], _) if mine.read_input != NO_GRANT => (Via::InPlace, Carrier::Peer),
                (sources, _) => {
                    let has_room =
                        edge.staged.saturating_sub(edge.staged_folded) < edge.their_stage_blocks;
                    let Some(stage) = edge.their_stage.filter(|_| has_room) else { return false };
                    let origin = if sources == [Place::Input] {
                        Origin::Local(Place::Input)
                    } else {
                        Origin::Outgoing
                    };
                    (
                        Via::Staged,
                        carrier(
                            stage,
                            self.stage_range(edge.staged, edge.their_stage_blocks),
                            origin,
                        ),
                    )
                }
            };
            routes.push(Route { edge: index, via, carrier });
        }
        turn.again |= turn.allowance == 0;
        turn.allowance != 0
    }

    fn provide_memory(&mut self, routes: &Routes, turn: &Turn<'_>) -> Result<(), Error> {
        let pool = &turn.resources.pool;
        if self.scratch.is_none()
            && (self.step.sinks.contains(&Place::Scratch)
                || routes.iter().any(Route::needs_scratch))
        {
            self.scratch = Some(pool.recycled(self.job.layout.bytes())?.into());
        }
        for route in routes {
            let edge = &mut self.edges[route.edge];
            if let (Carrier::Link(.., Origin::Outgoing), None) = (&route.carrier, &edge.outgoing) {
                let len = edge.their_stage_blocks as usize * self.job.layout.block_bytes();
                edge.outgoing = Some(pool.recycled(len)?.into());
            }
        }
        Ok(())
    }

    /// The partial that is next on `edge`, if it is the step's block and can be read.
    fn partial<'a>(
        &'a self,
        edge: &'a Edge,
        roster: &Roster,
        peers: &'a Peers,
    ) -> Option<Source<'a>> {
        match *edge.partials.front().filter(|(block, _)| *block == self.step.block)? {
            (_, Via::Staged) => {
                edge.stage.as_ref()?.source(self.stage_range(edge.stage_folded, edge.stage_blocks))
            }
            (block, _) => {
                let (link, theirs) = (roster.mapping(edge.rank, peers)?, edge.theirs?);
                link.map(theirs.read_input, self.range(block, theirs.starts[0] as usize))
            }
        }
    }

    /// Folds the sources into every sink that is memory of this host.
    fn fold(&self, routes: &Routes, roster: &Roster, peers: &Peers) -> Result<(), Error> {
        let (block, range) = (self.step.block, self.range(self.step.block, 0));
        let unfit =
            || Error::Invalid(format!("the plan's step does not fit its buffers: {:?}", self.step));
        let mut sinks = SmallVec::<[Sink<'_>; 4]>::new();
        let kept = self.step.sinks.iter().filter(|place| !matches!(place, Place::Peer(_)));
        for &place in kept.chain(routes.iter().any(Route::needs_scratch).then_some(&Place::Scratch))
        {
            sinks.push(self.sink(place, block).ok_or_else(unfit)?);
        }
        for Route { edge, carrier, .. } in routes {
            let edge = &self.edges[*edge];
            let sink = match *carrier {
                Carrier::Fold(grant, at) => roster
                    .mapping(edge.rank, peers)
                    .and_then(|link| link.map_mut(grant, at..at + range.len())),
                Carrier::Link(_, at, Origin::Outgoing) => {
                    edge.outgoing.as_ref().and_then(|loan| loan.sink(at..at + range.len()))
                }
                _ => continue,
            };
            sinks.push(sink.ok_or_else(unfit)?);
        }
        if sinks.is_empty() {
            return Ok(());
        }
        let mut sources = SmallVec::<[Source<'_>; 8]>::new();
        for &place in &self.step.sources {
            sources.push(match place {
                Place::Peer(rank) => {
                    self.partial(&self.edges[self.index_of(rank)], roster, peers).ok_or_else(
                        || Error::protocol(rank, "its partial is not the one that the plan has"),
                    )?
                }
                _ => self.source(place, block).ok_or_else(unfit)?,
            });
        }
        match sources[..] {
            [source] => sinks.iter().for_each(|sink| sink.store_from(source, self.stores())),
            _ => Error::unless_folded((self.job.kernel)(&sources, &sinks, self.stores()))?,
        }
        Ok(())
    }

    /// After the fold: writes and notices, and word that the partials are used up.
    fn send(&mut self, routes: &Routes, roster: &Roster, turn: &mut Turn<'_>) -> Result<(), Error> {
        let (key, block, range) = (self.job.key, self.step.block, self.range(self.step.block, 0));
        if self.step.sinks.contains(&Place::Output) {
            self.hold(block);
        }
        for rank in peers_in(&self.step.sources) {
            let index = self.index_of(rank);
            let edge = &mut self.edges[index];
            if let Some((_, Via::Staged)) = edge.partials.pop_front() {
                edge.stage_folded += 1;
                if let Some(link) =
                    roster.sending(rank, turn.peers).filter(|_| edge.to_hear.partials != 0)
                {
                    Folded { key }.send(link, roster.channel, 0);
                }
            }
        }
        for Route { edge, via, carrier } in routes {
            let (index, edge) = (*edge, &self.edges[*edge]);
            let link =
                roster.sending(edge.rank, turn.peers).ok_or(Error::Left { rank: edge.rank })?;
            if let Carrier::Link(grant, at, origin) = *carrier {
                let from = match origin {
                    Origin::Local(place) => {
                        self.loan(place).map(|(loan, start)| (loan, self.range(block, start)))
                    }
                    Origin::Outgoing => {
                        edge.outgoing.as_ref().map(|loan| (loan, at..at + range.len()))
                    }
                };
                from.and_then(|(loan, range)| link.write(loan, range, grant, at).ok()).ok_or_else(
                    || Error::protocol(edge.rank, "its grant does not cover a block"),
                )?;
            }
            let edge = &mut self.edges[index];
            match via {
                Via::Written | Via::Fetched => edge.to_send.results -= 1,
                Via::Staged | Via::InPlace => edge.to_send.partials -= 1,
            }
            edge.staged += u64::from(*via == Via::Staged);
            // Before the notice, so that the last one finds the peer's buffer free.
            edge.release(false, link);
            Notice { key, block, via: *via as u32, bytes: range.len() as u32 }.send(
                link,
                roster.channel,
                0,
            );
            roster.members[edge.rank.index()].tally.sent(Traffic::block(range.len()));
            if !matches!(carrier, Carrier::Link(..)) {
                // The peer can work on this block while this end copies the next.
                link.flush();
            }
        }
        (turn.allowance, turn.moved) = (turn.allowance.saturating_sub(range.len().max(1024)), true);
        Ok(())
    }
}
