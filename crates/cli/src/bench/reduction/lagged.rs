//! The lagged allreduce's workload: each sweep contributes, and reads the result of the one before.

use anyhow::Result;
use verbcast::Group;

use super::calls::{self, Sweeps};
use super::{Fold, Tile, Values};
use crate::bench::Work;
use crate::bench::data::{self, Memory};
use crate::bench::method::Workload;

pub struct Lagged {
    sweeps: Box<dyn Sweeps>,
    fold: Fold,
    touch: bool,
    vector: Memory,
    expected: Tile,
}

impl Lagged {
    pub fn new(group: &Group, work: &Work, len: usize) -> Result<Self> {
        let (fold, vector) = (work.fold(), Memory::new(group.node().pool(), work.buffers, len)?);
        let sweeps = (calls::find(fold)?.lagged)(group, len / fold.element_bytes())?;
        Ok(Self { sweeps, fold, touch: work.touch, vector, expected: Tile::default() })
    }
}

impl Workload<Group> for Lagged {
    fn prepare(&mut self, group: &Group, batch: u64) -> Result<()> {
        let (values, whole) =
            (Values { fold: self.fold, members: group.size(), batch }, 0..self.vector.len());
        values
            .tile(&whole, |index| values.contribution(group.rank().index(), index))
            .fill(&mut self.vector);
        self.expected = values.tile(&whole, |index| values.result(index, 0));
        Ok(())
    }

    fn run(&mut self, _: &mut Group, count: u64) -> Result<()> {
        for _ in 0..count {
            if self.touch {
                data::store_lines(&mut self.vector);
            }
            self.sweeps
                .sweep(&self.vector)?
                .filter(|_| self.touch)
                .into_iter()
                .for_each(data::load_lines);
        }
        Ok(())
    }

    /// One more sweep gives the result of the last that was timed.
    fn verify(&mut self, _: &mut Group, _: u64) -> Result<bool> {
        let result = self.sweeps.sweep(&self.vector)?;
        Ok(result.is_some_and(|it| it.len() == self.vector.len() && self.expected.matches(it)))
    }
}
