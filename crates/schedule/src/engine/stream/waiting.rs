//! Whom a group's sends and receives wait for.

use super::awaited::Wait;
use super::{Streams, credit};
use crate::engine::group::{Contact, Roster};
use crate::engine::message::Key;
use crate::engine::peers::Peers;
use crate::plan::Rank;

impl Streams {
    /// The receivers that have no credit for the next message in the queue.
    pub(in crate::engine) fn without_credit(&self, roster: &Roster) -> Vec<Rank> {
        let Some(first) = self.sender.queue.front() else { return Vec::new() };
        let cost = credit::cost(first.header.len(), first.payload.len() as u64);
        let receivers = first.terms.receivers(roster);
        receivers.filter(|it| !roster.members[it.index()].stream.outbound.affords(cost)).collect()
    }

    /// The receivers that the oldest posted send waits for.
    pub(in crate::engine) fn behind(&self, roster: &Roster) -> Vec<Rank> {
        let oldest = self.sender.awaited.iter().next();
        oldest.map_or_else(Vec::new, |(id, wait)| self.lacking(id, wait, roster))
    }

    /// The receivers that could still count for a send, or else those that do not hold it.
    fn lacking(&self, id: u64, wait: &Wait, roster: &Roster) -> Vec<Rank> {
        if wait.got < wait.wanted {
            return wait.open.to_vec();
        }
        // A payload is kept until its sender's earlier ones are held too.
        let is_multicast = self.sender.log.position(id).is_some();
        let lacks = |rank: &Rank| {
            let lane = &roster.members[rank.index()].stream;
            lane.held < id && (is_multicast || lane.log.position(id).is_some())
        };
        roster.others().filter(lacks).collect()
    }

    /// Whom the send of `ticket` waits for, if that is one of this group's.
    pub(in crate::engine) fn awaited_by_send(
        &self,
        ticket: usize,
        roster: &Roster,
        peers: &Peers,
    ) -> Option<Vec<Rank>> {
        if let Some((id, wait)) = self.sender.awaited.iter().find(|(_, it)| it.ticket == ticket) {
            let mut ranks = self.lacking(id, wait, roster);
            if ranks.is_empty() {
                ranks = self.awaited_by_transfer(Key::message(roster.rank, id), roster, peers);
            }
            return Some(ranks);
        }
        self.sender.queue.iter().find(|queued| queued.ticket == Some(ticket))?;
        let mut ranks = self.without_credit(roster);
        let receivers = self.sender.queue.front()?.terms.receivers(roster);
        ranks.extend(
            receivers.filter(|it| matches!(roster.members[it.index()].contact, Contact::Dialling)),
        );
        ranks.sort_unstable();
        Some(ranks)
    }

    /// Likewise for an accept.
    pub(in crate::engine) fn awaited_by_accept(
        &self,
        ticket: usize,
        roster: &Roster,
        peers: &Peers,
    ) -> Option<Vec<Rank>> {
        roster.others().find_map(|sender| {
            let mut large = roster.members[sender.index()].stream.large.iter();
            let (id, _) = large.find(|(_, large)| large.ticket() == Some(ticket))?;
            Some(self.awaited_by_transfer(Key::message(sender, id), roster, peers))
        })
    }

    fn awaited_by_transfer(&self, key: Key, roster: &Roster, peers: &Peers) -> Vec<Rank> {
        let transfer = self.transfers.iter().map(|it| &it.0).find(|transfer| transfer.key() == key);
        transfer.map_or_else(Vec::new, |transfer| transfer.awaited(roster, peers))
    }

    /// The senders of the messages that have been announced, and not taken.
    pub(in crate::engine) fn announced(&self, roster: &Roster) -> Vec<Rank> {
        roster
            .others()
            .filter(|it| !roster.members[it.index()].stream.arrivals.is_empty())
            .collect()
    }
}
