//! Whom a transfer waits for.

use super::{Edge, Transfer};
use crate::engine::group::Roster;
use crate::engine::peers::Peers;
use crate::plan::Rank;

impl Transfer {
    /// The peers that have yet to begin; or else those with whom blocks have yet to travel; or else
    /// those that may still be using this member's memory.
    pub(in crate::engine) fn awaited(&self, roster: &Roster, peers: &Peers) -> Vec<Rank> {
        let borrows = |edge: &Edge| roster.mapping(edge.rank, peers).is_some_and(|it| it.lends());
        let reasons: [&dyn Fn(&Edge) -> bool; 3] =
            [&|edge| edge.theirs.is_none(), &Edge::needs_peer, &borrows];
        let reason = reasons.into_iter().find(|reason| self.edges.iter().any(reason));
        let edges = self.edges.iter().filter(|edge| reason.is_some_and(|reason| reason(edge)));
        edges.map(|edge| edge.rank).collect()
    }
}
