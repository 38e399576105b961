//! The workloads that fold or gather elements.

mod accumulate;
mod calls;
mod fold;
mod forms;
mod lagged;
mod values;

use std::ops::Range;

use anyhow::Result;
use verbcast::{Group, Rank};

use super::data::{self, Memory};
use super::method::Workload;
use super::{Op, Work};
pub use accumulate::Accumulate;
pub use fold::{Fold, Operator, Type};
use forms::Form;
pub use lagged::Lagged;
use values::{Tile, Values};

const ROOT: Rank = Rank(0);

/// A reduce, allreduce, reduce-scatter or allgather.
pub struct Reduction {
    op: Op,
    fold: Fold,
    form: Form,
    in_place: bool,
    touch: bool,
    /// Which bytes of the whole vector this member gives, and which it gets.
    gives: Range<usize>,
    gets: Range<usize>,
    /// Empty for a call in place, whose output is the whole vector.
    input: Memory,
    output: Memory,
    expected: Tile,
}

impl Reduction {
    pub fn new(group: &Group, work: &Work, len: usize) -> Result<Self> {
        let (fold, rank) = (work.fold(), group.rank());
        let share = group.share(rank, len / fold.element_bytes());
        let share = share.start * fold.element_bytes()..share.end * fold.element_bytes();
        let (gives, gets) = match work.op {
            Op::Reduce if rank != ROOT => (0..len, 0..0),
            Op::ReduceScatter => (0..len, share),
            Op::Allgather => (share, 0..len),
            _ => (0..len, 0..len),
        };
        let lens = if work.in_place { [0, len] } else { [gives.len(), gets.len()] };
        let [input, output] = lens.map(|len| Memory::new(group.node().pool(), work.buffers, len));
        Ok(Self {
            op: work.op,
            fold,
            form: Form::new(work.op, fold)?,
            in_place: work.in_place,
            touch: work.touch,
            gives,
            gets,
            input: input?,
            output: output?,
            expected: Tile::default(),
        })
    }

    fn given(&mut self) -> &mut [u8] {
        if self.in_place { &mut self.output[self.gives.clone()] } else { &mut self.input }
    }

    fn got(&self) -> &[u8] {
        if self.in_place { &self.output[self.gets.clone()] } else { &self.output }
    }
}

impl Workload<Group> for Reduction {
    fn prepare(&mut self, group: &Group, batch: u64) -> Result<()> {
        // A gathered vector is one contribution, which the members share out.
        let (member, members) =
            if self.op == Op::Allgather { (0, 1) } else { (group.rank().index(), group.size()) };
        let values = Values { fold: self.fold, members, batch };
        self.expected = values.tile(&self.gets, |index| values.result(index, 0));
        let start = if self.in_place { self.gets.start } else { 0 };
        self.expected.inverted().fill(&mut self.output[start..][..self.gets.len()]);
        values.tile(&self.gives, |index| values.contribution(member, index)).fill(self.given());
        Ok(())
    }

    fn run(&mut self, group: &mut Group, count: u64) -> Result<()> {
        for _ in 0..count {
            if self.touch {
                data::store_lines(self.given());
            }
            let input = (!self.in_place).then_some(&mut self.input);
            self.form.call(group, self.op, input, &mut self.output, !self.gets.is_empty())?;
            if self.touch {
                data::load_lines(self.got());
            }
        }
        Ok(())
    }

    fn verify(&mut self, group: &mut Group, batch: u64) -> Result<bool> {
        // Each call in place has folded the result of the one before, so floats are no longer exact.
        if self.in_place && self.op.folds() {
            self.prepare(group, batch)?;
            self.run(group, 1)?;
        }
        Ok(self.got().len() == self.gets.len() && self.expected.matches(self.got()))
    }
}
