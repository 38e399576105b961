//! What peers tell a transfer, and the results that it copies from them.

use super::{Edge, Transfer, Via};
use crate::engine::Error;
use crate::engine::group::{Roster, Turn};
use crate::engine::message::{NO_GRANT, Notice, Open, Stage};
use crate::plan::{Rank, from};

impl Transfer {
    /// The peer of edge `index`, and whether its opening has come.
    pub(in crate::engine) fn peer(&self, index: usize) -> Option<(Rank, bool)> {
        self.edges.get(index).map(|edge| (edge.rank, edge.theirs.is_some()))
    }

    fn edge(&mut self, rank: Rank) -> Result<&mut Edge, Error> {
        match self.edges.binary_search_by_key(&rank, |edge| edge.rank) {
            Ok(index) => Ok(&mut self.edges[index]),
            Err(_) => Err(Error::protocol(rank, "it is not in the plan")),
        }
    }

    pub(in crate::engine) fn on_open(&mut self, from: Rank, open: Open) -> Result<(), Error> {
        match &mut self.edge(from)?.theirs {
            Some(_) => return Err(Error::protocol(from, "it opened an edge twice")),
            unopened => *unopened = Some(open),
        }
        Ok(())
    }

    /// Right after the start: takes each peer's opening from `early`, if it has come.
    pub(in crate::engine) fn take_openings(&mut self, mut early: impl FnMut(Rank) -> Option<Open>) {
        self.edges.iter_mut().for_each(|edge| edge.theirs = early(edge.rank));
    }

    pub(in crate::engine) fn on_stage(&mut self, from: Rank, stage: Stage) -> Result<(), Error> {
        let edge = self.edge(from)?;
        // The peer's word sizes memory here, so it counts for no more than will be sent.
        edge.their_stage_blocks = edge.to_send.partials.min(stage.blocks.into());
        (edge.their_stage, edge.has_heard_of_stage) = (Some(stage.grant), true);
        Ok(())
    }

    pub(in crate::engine) fn on_folded(&mut self, from: Rank) -> Result<(), Error> {
        self.edge(from)?.staged_folded += 1;
        Ok(())
    }

    #[inline(always)]
    pub(in crate::engine) fn on_notice(&mut self, from: Rank, notice: Notice) -> Result<(), Error> {
        let unexpected = || Error::protocol(from, "it sent a block that the plan does not have");
        let block = u64::from(notice.block);
        let inside = block < self.job.layout.blocks();
        let via = *Via::ALL.get(notice.via as usize).filter(|_| inside).ok_or_else(unexpected)?;
        let edge = self.edge(from)?;
        let was_granted = edge.mine.as_ref().is_some_and(|mine| mine.write != NO_GRANT);
        let due = match via {
            Via::Written if !was_granted => return Err(unexpected()),
            Via::Written | Via::Fetched => &mut edge.to_hear.results,
            Via::Staged | Via::InPlace => &mut edge.to_hear.partials,
        };
        *due = due.checked_sub(1).ok_or_else(unexpected)?;
        match via {
            Via::Written => return self.arrived(from, block),
            Via::Fetched => edge.fetches.push_back((block, notice.parcel)),
            Via::Staged | Via::InPlace => edge.partials.push_back((block, via, notice.parcel)),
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

    /// Copies the results that peers have left for this end to copy. Returns whether there were any.
    pub(super) fn fetch(&mut self, roster: &Roster, turn: &mut Turn<'_>) -> Result<bool, Error> {
        let missing = self.missing;
        for index in 0..self.edges.len() {
            while let Some(&(block, parcel)) = self.edges[index].fetches.front()
                && self.may_work(turn)
            {
                turn.peers.flush_mapped();
                let Edge { rank, ref theirs, .. } = self.edges[index];
                let link = roster.mapping(rank, turn.peers);
                let bytes = self.used(block, true);
                let received = |start| from(start, &bytes);
                let range = received(self.job.starts[1]);
                let source = link.zip(theirs.as_ref()).and_then(|(link, theirs)| match parcel {
                    NO_GRANT => link.map(theirs.read_output, received(theirs.starts[1] as usize)),
                    _ => link.map(parcel, 0..range.len()),
                });
                let sink = self.output(range, turn.slices);
                let (sink, source) =
                    sink.zip(source).filter(|_| !self.holds(block)).ok_or_else(|| {
                        Error::protocol(rank, "it offered a block that cannot be copied")
                    })?;
                sink.store_from(source, self.stores);
                (turn.allowance, turn.moved) = (turn.allowance.saturating_sub(source.len()), true);
                if parcel != NO_GRANT
                    && let Some(link) = roster.granting(rank, turn.peers)
                {
                    link.release(parcel);
                }
                self.edges[index].fetches.pop_front();
                self.arrived(rank, block)?;
            }
        }
        Ok(self.missing != missing)
    }
}
