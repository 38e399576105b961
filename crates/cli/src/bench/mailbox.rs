//! The mailbox's workload: supersteps in which every member fills a box for each other.

use anyhow::Result;
use verbcast::{Group, Inbox, Mailbox, Rank};

use super::Work;
use super::data::{self, Memory};
use super::method::Workload;

pub struct Supersteps {
    mailbox: Mailbox<u8>,
    /// The box for rank `r` is filled from byte `r` on, so that one at the wrong member shows.
    source: Memory,
    last: Option<Inbox<u8>>,
    touch: bool,
}

impl Supersteps {
    pub fn new(group: &Group, work: &Work, len: usize) -> Result<Self> {
        let mailbox = group.mailbox(len)?;
        let source = Memory::new(group.node().pool(), work.buffers, len + group.size())?;
        Ok(Self { mailbox, source, last: None, touch: work.touch })
    }

    fn fill(&mut self, sender: Rank, batch: u64) {
        data::fill(&mut self.source, u64::from(sender.0) << 32 | batch);
    }

    fn box_for(&self, to: Rank) -> &[u8] {
        &self.source[to.index()..][..self.mailbox.capacity()]
    }
}

impl Workload<Group> for Supersteps {
    fn prepare(&mut self, group: &Group, batch: u64) -> Result<()> {
        self.fill(group.rank(), batch);
        Ok(())
    }

    fn run(&mut self, group: &mut Group, count: u64) -> Result<()> {
        for _ in 0..count {
            if self.touch {
                data::store_lines(&mut self.source);
            }
            for to in group.ranks().filter(|&to| to != group.rank()) {
                self.mailbox.extend(to, self.box_for(to))?;
            }
            let inbox = self.last.insert(self.mailbox.exchange(true)?);
            if self.touch {
                inbox.iter().for_each(|(_, bytes)| data::load_lines(bytes));
            }
        }
        Ok(())
    }

    fn verify(&mut self, group: &mut Group, batch: u64) -> Result<bool> {
        let Some(inbox) = self.last.take() else { return Ok(false) };
        Ok(inbox.iter().all(|(sender, bytes)| {
            self.fill(sender, batch);
            if sender == group.rank() {
                bytes.is_empty()
            } else {
                bytes == self.box_for(group.rank())
            }
        }))
    }
}
