//! The workloads of the collectives that have no elements.

use anyhow::Result;
use verbcast::{Group, Node, Rank};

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

    fn verify(&mut self, _: &mut Group, batch: u64) -> Result<bool> {
        Ok(data::holds(&self.memory, self.memory.len(), batch))
    }
}

pub struct Barrier;

impl Workload<Group> for Barrier {
    fn prepare(&mut self, _: &Group, _: u64) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, group: &mut Group, count: u64) -> Result<()> {
        Ok((0..count).try_for_each(|_| Group::barrier(group))?)
    }

    /// It carries no data.
    fn verify(&mut self, _: &mut Group, _: u64) -> Result<bool> {
        Ok(true)
    }
}
