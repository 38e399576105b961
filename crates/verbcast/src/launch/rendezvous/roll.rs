//! Rank 0's record of who has come, and its verdict on each arrival.

use super::Arrival;
use crate::{Address, Error, Rank};

/// The most runs of missing ranks that a message lists.
const MAX_RUNS: usize = 32;

#[derive(Debug, PartialEq)]
pub(in crate::launch) enum Refusal {
    /// It is not of this job, which goes on.
    Stranger(Error),
    /// It is of this job, which therefore cannot start.
    Fatal(Error),
}

pub(in crate::launch) struct Roll {
    job: String,
    addresses: Vec<Option<Address>>,
    present: usize,
}

impl Roll {
    pub(in crate::launch) fn new(first: Arrival) -> Self {
        let mut addresses = vec![None; first.size];
        addresses[0] = Some(first.address);
        Self { job: first.job, addresses, present: 1 }
    }

    pub(in crate::launch) fn admit(&mut self, arrival: Arrival) -> Result<(), Refusal> {
        let (Arrival { job, rank, size, address }, ours) = (arrival, self.addresses.len());
        let mismatch = |detail| Error::Mismatch { ranks: (Rank(0), rank), detail };
        if job != self.job {
            return Err(Refusal::Stranger(mismatch(format!(
                "the rendezvous is that of another job, {:?}, and not of {job:?}; give each job a \
                 rendezvous of its own",
                self.job
            ))));
        }
        let error = match self.addresses.get_mut(rank.index()) {
            _ if size != ours => {
                mismatch(format!("the job's size is {ours} for rank 0, and {size} for rank {rank}"))
            }
            None => Error::Invalid(format!("rank {rank} is out of range for a job of size {size}")),
            Some(Some(first)) => Error::Invalid(format!(
                "duplicate rank {rank}: the members at {first} and at {address} both have it"
            )),
            Some(seat) => {
                *seat = Some(address);
                self.present += 1;
                return Ok(());
            }
        };
        Err(Refusal::Fatal(error))
    }

    /// All addresses, once everyone has come.
    pub(in crate::launch) fn list(&self) -> Option<Vec<Address>> {
        let is_full = self.present == self.addresses.len();
        is_full.then(|| self.addresses.iter().flatten().cloned().collect())
    }

    /// The first rank that is missing, and all of them in words, such as `ranks 2, 5-7`.
    pub(in crate::launch) fn missing(&self) -> Option<(Rank, String)> {
        let ranks = (0..).zip(&self.addresses).filter(|(_, address)| address.is_none());
        let ranks: Vec<u32> = ranks.map(|(rank, _)| rank).collect();
        let mut runs = ranks.chunk_by(|a, b| a + 1 == *b);
        let words = runs.by_ref().take(MAX_RUNS).map(|run| match run {
            [first, _, .., last] if run.len() > 3 => format!("{first}-{last}"),
            _ => run.iter().map(u32::to_string).collect::<Vec<_>>().join(", "),
        });
        let words = words.collect::<Vec<_>>().join(", ");
        let words = match (ranks.len(), runs.map(<[u32]>::len).sum()) {
            (1, _) => format!("rank {words}"),
            (_, 0) => format!("ranks {words}"),
            (_, more) => format!("ranks {words} and {more} more"),
        };
        Some((Rank(*ranks.first()?), words))
    }
}
