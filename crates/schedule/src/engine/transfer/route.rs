//! How a step's value gets to each of its peers, and the working memory that this takes.

use std::ops::Range;

use verbcast_fabric::{Distance, Grant, Link, Loan};

use super::{Edge, Transfer, Via, peers_in};
use crate::engine::Error;
use crate::engine::group::{Roster, Turn};
use crate::engine::message::NO_GRANT;
use crate::plan::Place;

/// How many blocks of a collective a peer is told of before it has begun, and so has to stash.
const EARLY_BLOCKS: u64 = 16;
/// How many parcels of one transfer may wait to be copied.
const PARCELS: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) edge: usize,
    pub(super) via: Via,
    pub(super) carrier: Carrier,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Carrier {
    /// The peer reads it where it is.
    Peer,
    /// The fold stores it into a parcel, and the peer reads it there.
    Parcel,
    /// The fold stores it into a tray, which is passed to the peer.
    Tray(Grant),
    /// The fold stores it into the peer's mapped memory.
    Fold(Grant, usize),
    /// The link writes it, after the fold.
    Link(Grant, usize, Origin),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// The transfer's own memory.
    Local(Place),
    /// The edge's outgoing stage, at the same offset as in the peer's.
    Outgoing,
}

/// What the routes of a step ask of its fold. Each holds if it does for any of them.
#[derive(Clone, Copy, Default)]
pub(super) struct Needs {
    /// A result that this member does not keep, and no mapping takes.
    pub(super) scratch: bool,
    pub(super) parcel: bool,
    pub(super) outgoing: bool,
    /// The fold stores it where the peer reads it.
    pub(super) handing: bool,
    /// It does so in the way that the courier chooses.
    pub(super) courier: bool,
}

impl Needs {
    fn add(&mut self, carrier: Carrier) {
        self.parcel |= carrier == Carrier::Parcel;
        self.handing |= matches!(carrier, Carrier::Parcel | Carrier::Tray(_) | Carrier::Fold(..));
        self.courier |= matches!(carrier, Carrier::Parcel | Carrier::Fold(..));
        if let Carrier::Link(.., origin) = carrier {
            self.scratch |= origin == Origin::Local(Place::Scratch);
            self.outgoing |= origin == Origin::Outgoing;
        }
    }

    pub(super) fn any(self) -> bool {
        self.scratch | self.outgoing | self.handing
    }
}

impl Transfer {
    /// Where the `count`th staged partial of an edge lies in a stage of so many `blocks`.
    pub(super) fn stage_range(&self, count: u64, blocks: u64) -> Range<usize> {
        let start = (count % blocks) as usize * self.job.layout.block_bytes();
        start..start + self.bytes.len()
    }

    /// Chooses the routes, unless a sink is not ready.
    pub(super) fn route(&mut self, roster: &Roster, turn: &mut Turn<'_>) -> Option<Needs> {
        self.routes.clear();
        let mut needs = Needs::default();
        for rank in peers_in(&self.step.sinks) {
            let index = self.index_of(rank);
            let edge = &self.edges[index];
            let may_be_early = || self.key.sender().is_none() && edge.sent() < EARLY_BLOCKS;
            let link = roster.mapping(rank, turn.peers);
            let link = link.filter(|_| edge.theirs.is_some() || may_be_early())?;
            let (via, carrier) = self.choose(edge, link)?;
            let has_parcel =
                || self.parcels.len() < PARCELS || self.parcels.iter().any(Loan::is_idle);
            if !link.has_room() || (carrier == Carrier::Parcel && !has_parcel()) {
                turn.again = true;
                return None;
            }
            needs.add(carrier);
            self.routes.push(Route { edge: index, via, carrier });
        }
        Some(needs)
    }

    /// `None` if the way depends on something that the peer has yet to say.
    fn choose(&self, edge: &Edge, link: &Link) -> Option<(Via, Carrier)> {
        let (step, mine, theirs) = (&self.step, edge.mine.as_ref()?, edge.theirs.as_ref());
        let carrier = |grant, range: Range<usize>, origin| match link.map_mut(grant, range.clone())
        {
            Some(_) => Carrier::Fold(grant, range.start),
            None => Carrier::Link(grant, range.start, origin),
        };
        let fetches_all = theirs.is_some_and(|theirs| theirs.write == NO_GRANT);
        // On mapped links a sender copies as much as each receiver, so all cores are at work.
        let shares = self.handing.has_own_core && !fetches_all;
        let is_own_part = || shares && (step.block + 1).is_multiple_of(self.receivers + 1);
        let (detour, tray) =
            (self.handing.detour, || edge.tray(self.bytes.len(), step.sources.len() > 1, link));
        // Several peers share one parcel, where each would need a tray of its own.
        let result_tray = || {
            // A far peer reads a copy sooner from memory, in its own output, than from a tray.
            let is_streamed = detour == Some(Distance::Far) && step.sources.len() == 1;
            let is_copied = (detour.is_some() && !is_streamed) || self.borrows || fetches_all;
            (is_copied && peers_in(&step.sinks).nth(1).is_none()).then(tray)?
        };
        Some(match (&step.sources[..], step.sends_result()) {
            ([Place::Output], _) if mine.read_output != NO_GRANT && !is_own_part() => {
                (Via::Fetched, Carrier::Peer)
            }
            (sources, true) => {
                if let Some(tray) = result_tray() {
                    return Some((Via::Fetched, Carrier::Tray(tray)));
                }
                let is_spared = sources.len() == 1 && detour == Some(Distance::Near) && link.maps();
                if is_spared || self.borrows || fetches_all {
                    return Some((Via::Fetched, Carrier::Parcel));
                }
                let range = self.range(theirs?.starts[1] as usize);
                let kept = match sources {
                    _ if !step.delivers => Place::Output,
                    [Place::Input] => Place::Input,
                    _ => Place::Scratch,
                };
                (Via::Written, carrier(theirs?.write, range, Origin::Local(kept)))
            }
            ([Place::Input], _) if mine.read_input != NO_GRANT => (Via::InPlace, Carrier::Peer),
            (sources, _) => {
                if let Some(tray) = tray() {
                    return Some((Via::InPlace, Carrier::Tray(tray)));
                }
                let in_stage = edge.staged.saturating_sub(edge.staged_folded);
                let stage = edge.their_stage.filter(|_| in_stage < edge.their_stage_blocks)?;
                let origin = match sources {
                    [Place::Input] => Origin::Local(Place::Input),
                    _ => Origin::Outgoing,
                };
                let range = self.stage_range(edge.staged, edge.their_stage_blocks);
                (Via::Staged, carrier(stage, range, origin))
            }
        })
    }

    pub(super) fn provide_memory(
        &mut self,
        needs: Needs,
        roster: &mut Roster,
        turn: &Turn<'_>,
    ) -> Result<(), Error> {
        let (pool, block_bytes) = (&turn.resources.pool, self.job.layout.block_bytes());
        if (needs.scratch || self.step.sinks.contains(&Place::Scratch)) && self.scratch.is_none() {
            self.scratch = Some(pool.recycled(self.job.layout.bytes())?.into());
        }
        if needs.parcel {
            self.parcels.extract_if(.., |it| it.is_idle()).for_each(|it| roster.spares.give(it));
            self.parcels.push(roster.spares.take(self.handing.lap_bytes, block_bytes, pool)?);
        }
        if !needs.outgoing {
            return Ok(());
        }
        for route in &self.routes {
            let edge = &mut self.edges[route.edge];
            if let (Carrier::Link(.., Origin::Outgoing), None) = (&route.carrier, &edge.outgoing) {
                let len = edge.their_stage_blocks as usize * block_bytes;
                edge.outgoing = Some(roster.spares.take(0, len, pool)?);
            }
        }
        Ok(())
    }
}
