//! The multicast workload: rank 0 streams messages, and every other member receives each whole.

use std::collections::VecDeque;
use std::mem;

use anyhow::{Result, anyhow};
use verbcast::{Frozen, Group, Handle, Node, Outgoing, Pool, Rank, SMALL_BYTES, Until};

use super::data;
use super::method::Workload;
use super::{Buffers, Work};

/// Large messages in flight add up to about this, which hides each one's handshake.
const IN_FLIGHT_BYTES: usize = 2 << 20;

pub struct Multicast {
    pool: Pool,
    len: usize,
    plain: bool,
    touch: bool,
    /// What the sender sends, or what a receiver got last.
    payload: Frozen,
    /// The same in ordinary memory, for plain buffers.
    copy: Vec<u8>,
    wrong_len: bool,
}

impl Multicast {
    pub fn new(node: &Node, work: &Work, len: usize) -> Self {
        let (pool, plain) = (node.pool().clone(), work.buffers == Buffers::Plain);
        Self {
            pool,
            len,
            plain,
            touch: work.touch,
            payload: Frozen::default(),
            copy: Vec::new(),
            wrong_len: false,
        }
    }

    fn touch_payload(&mut self) -> Result<()> {
        if self.plain {
            data::store_lines(&mut self.copy);
        } else {
            let mut buffer = mem::take(&mut self.payload)
                .thaw()
                .map_err(|_| anyhow!("a sent payload is still in use"))?;
            data::store_lines(&mut buffer);
            self.payload = buffer.freeze();
        }
        Ok(())
    }

    /// Sends wait only until their payload is free: the batch ends when the receivers have all.
    fn send(&mut self, group: &Group, count: u64) -> Result<()> {
        // A small payload is free at once, and one that is touched must be before each send.
        let depth = if self.touch || self.len <= SMALL_BYTES {
            0
        } else {
            IN_FLIGHT_BYTES.div_ceil(self.len).min(32)
        };
        let mut in_flight = VecDeque::<Handle<()>>::new();
        for _ in 0..count {
            if self.touch {
                self.touch_payload()?;
            }
            let message =
                if self.plain { Outgoing::new(&self.copy) } else { Outgoing::new(&self.payload) }
                    .until(Until::Free);
            if depth == 0 {
                group.multicast(message)?;
                continue;
            }
            in_flight.push_back(group.start_multicast(message));
            in_flight.drain(..in_flight.len().saturating_sub(depth)).try_for_each(Handle::wait)?;
        }
        Ok(in_flight.into_iter().try_for_each(Handle::wait)?)
    }

    fn receive(&mut self, group: &Group, count: u64) -> Result<()> {
        for _ in 0..count {
            self.payload = group.recv()?.payload;
            self.wrong_len |= self.payload.len() != self.len;
            if self.plain {
                self.payload[..].clone_into(&mut self.copy);
            }
            if self.touch {
                data::load_lines(self.bytes());
            }
        }
        Ok(())
    }

    fn bytes(&self) -> &[u8] {
        if self.plain { &self.copy } else { &self.payload }
    }
}

impl Workload<Group> for Multicast {
    fn prepare(&mut self, group: &Group, batch: u64) -> Result<()> {
        self.payload = Frozen::default();
        if group.rank() == Rank(0) {
            let mut buffer = self.pool.recycled(self.len)?;
            data::fill(&mut buffer, batch);
            if self.plain {
                buffer[..].clone_into(&mut self.copy);
            }
            self.payload = buffer.freeze();
        }
        Ok(())
    }

    fn run(&mut self, group: &mut Group, count: u64) -> Result<()> {
        if group.rank() == Rank(0) { self.send(group, count) } else { self.receive(group, count) }
    }

    fn verify(&mut self, _: &mut Group, batch: u64) -> Result<bool> {
        Ok(!self.wrong_len && data::holds(self.bytes(), self.len, batch))
    }
}
