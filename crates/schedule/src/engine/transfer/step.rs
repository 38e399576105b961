//! One step of a transfer: wait for its sources and sinks, fold in one pass, then send.

use std::mem;

use verbcast_fabric::{Access, Caches, Sink, Source, Stores};

use super::route::{Carrier, Needs, Origin, Route};
use super::{Edge, Transfer, Via, peers_in};
use crate::engine::group::{Roster, Turn};
use crate::engine::message::{Fixed, Folded, NO_GRANT, Notice};
use crate::engine::peers::Peers;
use crate::engine::{Error, Traffic};
use crate::plan::{Place, Rank};

/// How many relaying steps later ones may pass.
const LATE_STEPS: usize = 16;

/// Places for a fold's views, on the stack if they are few. A `SmallVec` takes more instructions.
struct Room<T, const FEW: usize>([T; FEW], Vec<T>);

impl<T: Copy, const FEW: usize> Room<T, FEW> {
    fn new(filler: T) -> Self {
        Self([filler; FEW], Vec::new())
    }

    #[inline(always)]
    fn take(&mut self, len: usize) -> &mut [T] {
        if len <= FEW {
            return &mut self.0[..len];
        }
        self.1 = vec![self.0[0]; len];
        &mut self.1
    }
}

impl Transfer {
    /// Runs steps until one has to wait. Returns whether the plan has ended.
    pub(super) fn run_steps(
        &mut self,
        roster: &mut Roster,
        turn: &mut Turn<'_>,
    ) -> Result<bool, Error> {
        loop {
            let ready = self.late.iter().position(|late| self.holds(late.block));
            match ready {
                Some(index) => mem::swap(&mut self.step, &mut self.late[index]),
                None if !self.next_step() => return Ok(self.late.is_empty()),
                None => {}
            }
            let ran = self.run_step(roster, turn);
            if let Some(index) = ready {
                mem::swap(&mut self.step, &mut self.late[index]);
            }
            match (ran?, ready) {
                (false, _) => return Ok(false),
                (true, Some(index)) => self.spare.extend(self.late.remove(index)),
                (true, None) => self.has_step = false,
            }
        }
    }

    /// Moves on to a step that is to run now, or returns `false` at the plan's end.
    fn next_step(&mut self) -> bool {
        while self.has_step || self.job.plan.next_work(&mut self.cursor, &mut self.step) {
            self.has_step = !self.may_be_late();
            if self.has_step {
                return true;
            }
            let spare = self.spare.pop().unwrap_or_default();
            self.late.push_back(mem::replace(&mut self.step, spare));
        }
        false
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
    fn run_step(&mut self, roster: &mut Roster, turn: &mut Turn<'_>) -> Result<bool, Error> {
        if !self.has_sources() {
            return Ok(false);
        }
        self.bytes = self.used(self.step.block, false);
        let Some(needs) = self.route(roster, turn).filter(|_| self.may_work(turn)) else {
            return Ok(false);
        };
        if needs.any() || self.routes.len() != self.step.sinks.len() {
            // Peers can work on earlier blocks while this end is busy with this one.
            turn.peers.flush_mapped();
            self.provide_memory(needs, roster, turn)?;
            let len = self.bytes.len();
            let begun = needs.courier.then(|| self.handing.begin(len)).flatten();
            self.fold(needs, begun.is_some(), roster, turn)?;
            if needs.handing {
                self.handing.count(begun, len);
            }
        }
        self.send(roster, turn)?;
        Ok(true)
    }

    #[inline]
    pub(super) fn index_of(&self, rank: Rank) -> usize {
        self.edges.partition_point(|edge| edge.rank < rank)
    }

    fn has_sources(&self) -> bool {
        self.step.sources.iter().all(|&source| match source {
            Place::Peer(rank) => !self.edges[self.index_of(rank)].partials.is_empty(),
            _ => self.holds(self.step.block) || source != Place::Output,
        })
    }

    /// The partial that is next on `edge`, if it is the step's block and can be read.
    fn partial<'a>(
        &'a self,
        edge: &'a Edge,
        roster: &Roster,
        peers: &'a Peers,
    ) -> Option<Source<'a>> {
        match *edge.partials.front().filter(|(block, ..)| *block == self.step.block)? {
            (_, Via::Staged, _) => {
                let range = self.stage_range(edge.stage_folded, edge.planned.stage_blocks);
                edge.stage.as_ref()?.source(range)
            }
            (.., NO_GRANT) => {
                let (link, theirs) = (roster.mapping(edge.rank, peers)?, edge.theirs.as_ref()?);
                link.map(theirs.read_input, self.range(theirs.starts[0] as usize))
            }
            (.., tray) => roster.mapping(edge.rank, peers)?.map(tray, 0..self.bytes.len()),
        }
    }

    /// Fills `room` with every sink that is memory of this host, of which each of the step's gives
    /// one at most. Returns those that are stored through the cache, and then all.
    fn sinks<'a>(
        &'a self,
        room: &mut [Sink<'a>],
        needs: Needs,
        overwrites: bool,
        roster: &Roster,
        turn: &'a Turn<'_>,
    ) -> Option<(usize, usize)> {
        let (len, is_huge) = (self.bytes.len(), self.stores == Stores::Streaming);
        let [streams_to_peer, streams_to_parcel] = self.handing.streams(overwrites);
        let (mut cached, mut all) = (0, 0);
        let mut add = |sink: Option<Sink<'a>>, streams: bool| {
            if !streams && cached != all {
                room[all] = room[cached];
            }
            room[if streams { all } else { cached }] = sink?;
            (cached, all) = (cached + usize::from(!streams), all + 1);
            Some(())
        };
        let is_there = self.job.in_place && self.step.sources == [Place::Input];
        for &place in &self.step.sinks {
            match place {
                Place::Peer(_) => {}
                Place::Output if is_there => {}
                _ => add(self.sink(place, turn.slices), place == Place::Output && is_huge)?,
            }
        }
        if needs.scratch {
            add(self.sink(Place::Scratch, turn.slices), false)?;
        }
        if needs.parcel {
            add(self.parcels.last()?.sink(0..len), streams_to_parcel)?;
        }
        for Route { edge, via, carrier } in &self.routes {
            let edge = &self.edges[*edge];
            match *carrier {
                Carrier::Fold(grant, at) => {
                    let link = roster.mapping(edge.rank, turn.peers)?;
                    add(
                        link.map_mut(grant, at..at + len),
                        streams_to_peer || (*via == Via::Written && is_huge),
                    )?
                }
                Carrier::Tray(tray) => {
                    add(roster.mapping(edge.rank, turn.peers)?.map_mut(tray, 0..len), false)?
                }
                Carrier::Link(_, at, Origin::Outgoing) => {
                    add(edge.outgoing.as_ref()?.sink(at..at + len), false)?
                }
                _ => {}
            }
        }
        Some((cached, all))
    }

    /// Folds the sources into every sink that is memory of this host.
    fn fold(
        &self,
        needs: Needs,
        is_timed: bool,
        roster: &Roster,
        turn: &Turn<'_>,
    ) -> Result<(), Error> {
        let unfit =
            || Error::Invalid(format!("the plan's step does not fit its buffers: {:?}", self.step));
        let nothing = Sink::from(&mut [][..]);
        let (mut sinks, mut sources) =
            (Room::<_, 4>::new(nothing), Room::<_, 8>::new(nothing.source()));
        let (sinks, sources) =
            (sinks.take(self.step.sinks.len()), sources.take(self.step.sources.len()));
        let overwrites =
            !is_timed && self.step.sources.len() == 1 && Caches::overwrites(self.bytes.len());
        let (cached, all) = self.sinks(sinks, needs, overwrites, roster, turn).ok_or_else(unfit)?;
        let sinks = &sinks[..all];
        for (source, &place) in sources.iter_mut().zip(&self.step.sources) {
            *source = match place {
                Place::Peer(rank) => {
                    self.partial(&self.edges[self.index_of(rank)], roster, turn.peers).ok_or_else(
                        || Error::protocol(rank, "its partial is not the one that the plan has"),
                    )?
                }
                _ => self.source(place, turn.slices).ok_or_else(unfit)?,
            };
        }
        let store = |sources: &[Source<'_>], sinks: &[Sink<'_>], stores| match (sources, sinks) {
            (_, []) => Ok(()),
            (&[source], _) if overwrites && stores == Stores::Cached => {
                sinks.iter().for_each(|sink| sink.store_from(source, stores));
                Ok(())
            }
            (&[source], [sink]) => {
                sink.store_by_lines_from(source, stores);
                Ok(())
            }
            _ => Error::unless_folded((self.job.kernel)(sources, sinks, stores)),
        };
        match sinks.split_at(cached) {
            ([], _) => store(sources, sinks, Stores::Streaming),
            (_, []) => store(sources, sinks, Stores::Cached),
            // In one pass, the waits for the sources and for the sinks overlap.
            ([_], _) => store(sources, sinks, Stores::Mixed),
            (cached @ [first, ..], streamed) => {
                store(sources, cached, Stores::Cached)?;
                store(&[first.source()], streamed, Stores::Streaming)
            }
        }
    }

    /// After the fold: writes and notices, and word that the partials are used up.
    fn send(&mut self, roster: &mut Roster, turn: &mut Turn<'_>) -> Result<(), Error> {
        let (key, block, len) = (self.key, self.step.block, self.bytes.len());
        if self.step.sinks.contains(&Place::Output) {
            self.hold(block);
        }
        for rank in peers_in(&self.step.sources) {
            let index = self.index_of(rank);
            let edge = &mut self.edges[index];
            match edge.partials.pop_front() {
                Some((_, Via::Staged, _)) => {
                    edge.stage_folded += 1;
                    if edge.to_hear.partials != 0
                        && let Some(link) = roster.sending(rank, turn.peers)
                    {
                        Folded { key }.send(link, roster.channel, 0);
                    }
                }
                None | Some((.., NO_GRANT)) => {}
                Some((.., tray)) => roster
                    .granting(rank, turn.peers)
                    .into_iter()
                    .for_each(|link| link.release(tray)),
            }
        }
        for &Route { edge: index, via, carrier } in &self.routes {
            let edge = &self.edges[index];
            let Some(link) = roster.sending(edge.rank, turn.peers) else {
                return Err(Error::Left { rank: edge.rank });
            };
            if let Carrier::Link(grant, at, origin) = carrier {
                let from = match origin {
                    Origin::Local(place) => self.lent(place),
                    Origin::Outgoing => edge.outgoing.as_ref().map(|loan| (loan, at..at + len)),
                };
                from.and_then(|(loan, range)| link.write(loan, range, grant, at).ok()).ok_or_else(
                    || Error::protocol(edge.rank, "its grant does not cover a block"),
                )?;
            }
            let parcel = match (carrier, self.parcels.last()) {
                (Carrier::Parcel, Some(parcel)) => link.grant(parcel, Access::Read)?,
                (Carrier::Tray(tray), _) => link.pass(tray, roster.spares.receipt())?,
                _ => NO_GRANT,
            };
            let edge = &mut self.edges[index];
            let left = match via {
                Via::Written | Via::Fetched => &mut edge.to_send.results,
                Via::Staged | Via::InPlace => &mut edge.to_send.partials,
            };
            *left -= 1;
            edge.staged += u64::from(via == Via::Staged);
            // Before the notice, so that the last one finds the peer's buffer free.
            if *left == 0 {
                edge.release(false, link);
            }
            let notice =
                Notice { key, block: block as u32, via: via as u32, bytes: len as u32, parcel };
            notice.send(link, roster.channel, 0);
            roster.members[edge.rank.index()].counters.sent(Traffic::block(len));
        }
        (turn.allowance, turn.moved) = (turn.allowance.saturating_sub(len.max(1024)), true);
        Ok(())
    }
}
