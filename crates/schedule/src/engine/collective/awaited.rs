//! What a group's queued collectives are, and whom the first needs.

use super::{Call, Collectives, Queued, State};
use crate::engine::group::Roster;
use crate::engine::peers::Peers;
use crate::plan::Rank;

impl Collectives {
    /// The call that runs, with its sequence number.
    pub(in crate::engine) fn first(&self) -> Option<(u64, Call)> {
        self.queue.front().map(|first| (first.sequence, first.call))
    }

    /// The members from which that call needs something next.
    pub(in crate::engine) fn awaited(&self, roster: &Roster, peers: &Peers) -> Vec<Rank> {
        match self.queue.front() {
            Some(Queued { state: State::Lent(transfer), .. }) => transfer.awaited(roster, peers),
            Some(first) => match roster.stalled {
                Some((sequence, rank)) if sequence == first.sequence => vec![rank],
                _ => Vec::new(),
            },
            None => Vec::new(),
        }
    }

    /// The call of a ticket, in words.
    pub(in crate::engine) fn describe(&self, ticket: usize) -> Option<String> {
        let queued = self.queue.iter().find(|queued| queued.ticket == ticket)?;
        Some(queued.collective.signature().to_string())
    }
}
