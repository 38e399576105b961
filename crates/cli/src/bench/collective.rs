//! The workloads of the collectives.

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use verbcast::{Group, Node, Rank, Sum};

use super::Work;
use super::data::{self, Memory};
use super::method::Workload;

const ROOT: Rank = Rank(0);

pub struct Broadcast {
    memory: Memory,
    touch: bool,
}

impl Broadcast {
    pub fn new(node: &Node, work: &Work, len: usize) -> Result<Self> {
        Ok(Self { memory: Memory::new(node.pool(), work.buffers, len)?, touch: work.touch })
    }
}

impl Workload<Group> for Broadcast {
    fn prepare(&mut self, group: &Group, batch: u64) -> Result<()> {
        data::fill(&mut self.memory, if group.rank() == ROOT { batch } else { !batch });
        Ok(())
    }

    fn run(&mut self, group: &mut Group, count: u64) -> Result<()> {
        for _ in 0..count {
            if self.touch && group.rank() == ROOT {
                data::store_lines(&mut self.memory);
            }
            match &mut self.memory {
                Memory::Registered(buffer) => group.broadcast_buffer(ROOT, buffer)?,
                plain => group.broadcast(ROOT, plain)?,
            }
            if self.touch && group.rank() != ROOT {
                data::load_lines(&self.memory);
            }
        }
        Ok(())
    }

    fn verify(&mut self, _: &Group, batch: u64) -> bool {
        data::holds(&self.memory, self.memory.len(), batch)
    }
}

pub struct Allreduce {
    input: Memory,
    output: Memory,
    touch: bool,
}

impl Allreduce {
    pub fn new(node: &Node, work: &Work, len: usize) -> Result<Self> {
        let memory = || Memory::new(node.pool(), work.buffers, len);
        Ok(Self { input: memory()?, output: memory()?, touch: work.touch })
    }
}

/// Rank `r` contributes this plus `r`. All sums are whole numbers that an f32 holds exactly.
fn base(index: usize, batch: u64) -> usize {
    (index + batch as usize) % 8191
}

impl Workload<Group> for Allreduce {
    fn prepare(&mut self, group: &Group, batch: u64) -> Result<()> {
        for (index, value) in cast_slice_mut::<_, f32>(&mut self.input).iter_mut().enumerate() {
            *value = (base(index, batch) + group.rank().index()) as f32;
        }
        self.output.fill(0xff);
        Ok(())
    }

    fn run(&mut self, group: &mut Group, count: u64) -> Result<()> {
        for _ in 0..count {
            if self.touch {
                data::store_lines(&mut self.input);
            }
            match (&mut self.input, &mut self.output) {
                (Memory::Registered(input), Memory::Registered(output)) => {
                    group.allreduce_buffers::<f32, _>(Sum, input, output)?
                }
                (input, output) => {
                    group.allreduce::<f32, _>(Sum, cast_slice(input), cast_slice_mut(output))?
                }
            }
            if self.touch {
                data::load_lines(&self.output);
            }
        }
        Ok(())
    }

    fn verify(&mut self, group: &Group, batch: u64) -> bool {
        let (members, sums) = (group.size(), cast_slice::<_, f32>(&self.output));
        sums.iter().enumerate().all(|(index, &sum)| {
            sum == (members * base(index, batch) + members * (members - 1) / 2) as f32
        })
    }
}
