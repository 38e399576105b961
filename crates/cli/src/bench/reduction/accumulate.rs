//! The accumulator's workload: all other members add to the total of rank 0.

use std::time::Duration;

use anyhow::Result;
use verbcast::Group;
use verbcast::accumulator::Flush;

use super::calls::{self, End};
use super::{Fold, Values};
use crate::bench::Work;
use crate::bench::data::{self, Memory};
use crate::bench::method::Workload;

pub struct Accumulate {
    end: End,
    fold: Fold,
    touch: bool,
    /// What a sender adds first in a batch, or the reader's total.
    vector: Memory,
    /// What a sender adds after that, which keeps the total exact however long the batch is.
    filler: Memory,
    /// By each sender, in this batch.
    additions: u64,
}

impl Accumulate {
    pub fn new(group: &Group, work: &Work, len: usize) -> Result<Self> {
        let (fold, memory) = (work.fold(), || Memory::new(group.node().pool(), work.buffers, len));
        let (vector, filler) = (memory()?, memory()?);
        let end = (calls::find(fold)?.accumulator)(group, len / fold.element_bytes())?;
        Ok(Self { end, fold, touch: work.touch, vector, filler, additions: 0 })
    }

    fn values(&self, group: &Group, batch: u64) -> Values {
        Values { fold: self.fold, members: group.size() - 1, batch }
    }
}

impl Workload<Group> for Accumulate {
    fn prepare(&mut self, group: &Group, batch: u64) -> Result<()> {
        let (values, whole) = (self.values(group, batch), 0..self.vector.len());
        if let Some(sender) = group.rank().index().checked_sub(1) {
            values.tile(&whole, |index| values.contribution(sender, index)).fill(&mut self.vector);
            values.tile(&whole, |index| values.filler(sender, index)).fill(&mut self.filler);
        }
        self.additions = 0;
        Ok(())
    }

    fn run(&mut self, _: &mut Group, count: u64) -> Result<()> {
        let additions = self.additions..self.additions + count;
        self.additions = additions.end;
        let End::Sender(sender) = &self.end else { return Ok(()) };
        for addition in additions {
            let vector = if addition == 0 { &mut self.vector } else { &mut self.filler };
            if self.touch {
                data::store_lines(vector);
            }
            sender.add(vector)?;
        }
        // A slow link is no failure, and heartbeats find a dead reader.
        while sender.flush(Duration::from_secs(60))? == Flush::TimedOut {}
        Ok(())
    }

    fn verify(&mut self, group: &mut Group, batch: u64) -> Result<bool> {
        let End::Reader(reader) = &self.end else { return Ok(true) };
        let (values, whole) = (self.values(group, batch), 0..self.vector.len());
        let expected = values.tile(&whole, |index| values.result(index, self.additions - 1));
        let additions = reader.withdraw(&mut self.vector)?;
        Ok(additions == self.additions * values.members as u64 && expected.matches(&self.vector))
    }
}
