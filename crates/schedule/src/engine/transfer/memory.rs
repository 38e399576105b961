//! Where a transfer's blocks lie at this member: in its loans or its caller's slices, and in
//! working memory from the pool.

use std::mem;
use std::ops::Range;

use verbcast_fabric::{Buffer, Loan, Pool, Sink, Source};

use super::Transfer;
use crate::engine::Error;
use crate::engine::group::Turn;
use crate::plan::{Place, from};

/// With this many spares that have rested and none that fits, the idle ones go back to the pool.
const SPARES: usize = 8;
/// The most spares of a lap, however short they are.
const LAP_SPARES: usize = 128;

/// The input and output of a call that borrows them, for the length of one turn.
pub(in crate::engine) struct Slices<'a> {
    pub(in crate::engine) ticket: usize,
    pub(in crate::engine) input: Source<'a>,
    pub(in crate::engine) output: Sink<'a>,
}

/// A group's stages and parcels between transfers. Peers may still be copying from parcels.
#[derive(Default)]
pub(in crate::engine) struct Spares {
    /// The one that was given back last is last.
    loans: Vec<Loan>,
    /// Whether one has been asked for since the last tick.
    wanted: bool,
    /// Is not idle while a peer has yet to read a tray.
    receipt: Option<Loan>,
}

impl Spares {
    /// One of `len` bytes that has rested while `lap` bytes of others were given back.
    pub(super) fn take(&mut self, lap: usize, len: usize, pool: &Pool) -> Result<Loan, Error> {
        self.wanted = true;
        let (mut rested, mut since) = (self.loans.len(), 0);
        while since < lap && rested > self.loans.len().saturating_sub(LAP_SPARES) {
            rested -= 1;
            since += self.loans[rested].len();
        }
        if let Some(index) =
            self.loans[..rested].iter().rposition(|it| it.len() == len && it.is_idle())
        {
            return Ok(self.loans.remove(index));
        }
        if rested >= SPARES {
            self.loans.extract_if(..rested, |loan| loan.is_idle()).for_each(drop);
        }
        Ok(pool.recycled(len)?.into())
    }

    pub(super) fn give(&mut self, loan: Loan) {
        self.loans.push(loan);
    }

    pub(super) fn receipt(&mut self) -> &Loan {
        self.receipt.get_or_insert_with(|| Buffer::default().into())
    }

    /// Whether no peer needs any of them, or a tray.
    pub(in crate::engine) fn are_idle(&self) -> bool {
        self.loans.iter().chain(&self.receipt).all(Loan::is_idle)
    }

    /// A group that has stopped using its spares gives them back.
    pub(in crate::engine) fn tick(&mut self) {
        if !mem::take(&mut self.wanted) {
            self.loans.retain(|loan| !loan.is_idle());
        }
    }
}

impl Transfer {
    /// Whether a block can be copied or folded in this turn. If not, arranges for another.
    pub(super) fn may_work(&self, turn: &mut Turn<'_>) -> bool {
        let lacks_slices = self.borrows && turn.slices.is_none();
        turn.needs_caller |= lacks_slices;
        turn.again |= turn.allowance == 0;
        !lacks_slices && turn.allowance != 0
    }

    /// The running step's bytes, in memory that holds the vector from `start` on.
    #[inline]
    pub(super) fn range(&self, start: usize) -> Range<usize> {
        from(start, &self.bytes)
    }

    /// The part of the vector that this member sends or copies of a block, or else that it receives.
    #[inline]
    pub(super) fn used(&self, block: u64, is_received: bool) -> Range<usize> {
        let most = self.job.plan.used_bytes(block)[usize::from(is_received)];
        let whole = self.job.layout.block(block);
        whole.start..whole.start + most.min(whole.len())
    }

    /// The loan of a local place, and the running step's range there.
    #[inline(always)]
    pub(super) fn lent(&self, place: Place) -> Option<(&Loan, Range<usize>)> {
        let (loan, start) = match place {
            Place::Input => (&self.loans[usize::from(self.job.in_place)], self.job.starts[0]),
            Place::Output => (&self.loans[1], self.job.starts[1]),
            Place::Scratch => (self.scratch.as_ref()?, 0),
            Place::Peer(_) => return None,
        };
        Some((loan, self.range(start)))
    }

    #[inline]
    pub(super) fn source<'a>(
        &'a self,
        place: Place,
        slices: Option<&Slices<'a>>,
    ) -> Option<Source<'a>> {
        let (loan, range) = self.lent(place)?;
        match place {
            Place::Input if self.borrows && !self.job.in_place => slices?.input.slice(range),
            Place::Input | Place::Output if self.borrows => slices?.output.source().slice(range),
            _ => loan.source(range),
        }
    }

    #[inline]
    pub(super) fn sink<'a>(
        &'a self,
        place: Place,
        slices: Option<&Slices<'a>>,
    ) -> Option<Sink<'a>> {
        let (loan, range) = self.lent(place)?;
        match place {
            Place::Output => self.output(range, slices),
            _ => loan.sink(range),
        }
    }

    #[inline]
    pub(super) fn output<'a>(
        &'a self,
        range: Range<usize>,
        slices: Option<&Slices<'a>>,
    ) -> Option<Sink<'a>> {
        if self.borrows { slices?.output.slice(range) } else { self.loans[1].sink(range) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn parcels_go_round_a_bounded_lap() {
        let cases: [(_, &[_], _); _] = [
            (0, &[4096], 1..2),
            (1 << 20, &[65_536], 17..18),
            (1 << 20, &[65_536, 32_768], 22..26),
            (1 << 20, &[64], LAP_SPARES + 1..LAP_SPARES + 2),
        ];
        let (pool, mut spares) = (Pool::new().unwrap(), Spares::default());
        for (lap, lens, count) in cases {
            let mut places = BTreeSet::new();
            for (index, &len) in lens.iter().cycle().take(1000).enumerate() {
                let parcel = spares.take(lap, len, &pool).unwrap();
                places.extend((index >= 500).then(|| parcel.source(0..len).unwrap().as_ptr()));
                spares.give(parcel);
            }
            assert!(count.contains(&places.len()), "{lens:?}: {}", places.len());
            assert!(spares.loans.len() < count.end + SPARES);
        }
    }
}
