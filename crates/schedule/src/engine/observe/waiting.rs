//! What an operation that is not over waits for.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::engine::group::{Contact, Group};
use crate::engine::peers::Peers;
use crate::engine::{Engine, GroupName, Inbox, Ticket, group_mut};
use crate::plan::Rank;

/// How many ranks are printed.
const SHOWN: usize = 16;

/// What an operation was waiting for when its time was up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Waiting {
    /// Its group. A queue has none.
    pub group: Option<GroupName>,
    /// The operation, in words.
    pub operation: String,
    /// The members that it waited for, in order. In a recovery, ranks are those of the new list.
    pub ranks: Vec<Rank>,
}

impl Waiting {
    fn new(group: Option<&Group>, operation: impl Into<String>, ranks: Vec<Rank>) -> Self {
        Self { group: group.map(|group| group.roster.name), operation: operation.into(), ranks }
    }
}

impl Engine {
    /// What the operation of a ticket that has no outcome yet waits for.
    pub fn waiting(&self, ticket: &Ticket) -> Waiting {
        let found = self.groups.iter().find_map(|(_, group)| group.waiting(ticket.0, &self.peers));
        let found = found.or_else(|| self.logged_waiting(ticket));
        found.unwrap_or_else(|| Waiting::new(None, "the return of a failed call's buffers", vec![]))
    }

    /// What a receive that has found nothing waits for: the senders of the messages that have been
    /// announced, or else any member.
    pub fn waiting_to_receive(&mut self, inbox: Inbox) -> Waiting {
        let Inbox::Group(id) = inbox else {
            return Waiting::new(None, "a receive from a queue", vec![]);
        };
        let Ok(group) = group_mut(&mut self.groups, id) else {
            return Waiting::new(None, "a receive", vec![]);
        };
        let (roster, announced) = (&group.roster, group.streams.announced(&group.roster));
        if announced.is_empty() {
            let stays = |it: &Rank| !matches!(roster.members[it.index()].contact, Contact::Gone(_));
            return Waiting::new(Some(group), "a receive", roster.others().filter(stays).collect());
        }
        Waiting::new(Some(group), "a receive of a message that is under way", announced)
    }
}

impl Group {
    fn waiting(&self, ticket: usize, peers: &Peers) -> Option<Waiting> {
        let Self { roster, streams, .. } = self;
        let (operation, ranks) = if let Some(forming) = &self.forming
            && forming.ticket == ticket
        {
            let operation = if forming.predecessor.is_some() { "a recovery" } else { "a join" };
            let unreported = || roster.others().filter(|&it| !streams.handover.has_ended(it));
            let ranks =
                if roster.surveyed { unreported().collect() } else { self.holding_up(peers) };
            (operation.into(), ranks)
        } else if let Some(operation) = self.collectives.describe(ticket) {
            (operation, self.holding_up(peers))
        } else if let Some(ranks) = streams.awaited_by_send(ticket, roster, peers) {
            // A recovered group sends nothing until its barrier has ended.
            ("a send".into(), if ranks.is_empty() { self.holding_up(peers) } else { ranks })
        } else {
            ("an accept".into(), streams.awaited_by_accept(ticket, roster, peers)?)
        };
        Some(Waiting::new(Some(self), operation, ranks))
    }
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} timed out", self.operation)?;
        let count = self.ranks.len();
        for (index, rank) in self.ranks.iter().enumerate().take(SHOWN) {
            let before = match index {
                0 if count == 1 => ", waiting for rank ",
                0 => ", waiting for ranks ",
                _ if index + 1 == count => " and ",
                _ => ", ",
            };
            write!(f, "{before}{rank}")?;
        }
        if count > SHOWN {
            write!(f, " and {} more", count - SHOWN)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_print_as_a_sentence_of_bounded_length() {
        let text = |count| Waiting::new(None, "a join", (0..count).map(Rank).collect()).to_string();
        assert_eq!(text(0), "a join timed out");
        assert_eq!(text(1), "a join timed out, waiting for rank 0");
        assert_eq!(text(3), "a join timed out, waiting for ranks 0, 1 and 2");
        assert!(text(16).ends_with(" 13, 14 and 15"));
        assert!(text(65_536).ends_with(" 14, 15 and 65520 more"));
    }
}
