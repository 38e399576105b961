//! Finding the next list without an authority.
//!
//! Each attempt is an ordinary join whose greetings carry the sender's suspicions. Whoever learns
//! of a new one fails its attempt, which floods the news, and enters the next.

use super::{Forming, Lineage, Suspicions};
use crate::engine::group::{Contact, Group, Life};
use crate::engine::message::Control;
use crate::engine::{Cause, Engine, Error, GroupId, GroupName, Ticket, find_group};
use crate::plan::Rank;

impl Engine {
    /// Fails the group in the name of `rank`, so that the next [`shrink`](Self::shrink) leaves it out.
    pub fn evict(&mut self, id: GroupId, rank: Rank) -> Result<(), Error> {
        let Group { roster, lineage, .. } = crate::engine::group_mut(&mut self.groups, id)?;
        roster.check_rank(rank)?;
        let (address, by) =
            (&self.peers.all[roster.members[rank.index()].peer].address, roster.rank);
        lineage.as_mut().ok_or_else(super::succeeded)?.suspect(address);
        self.fail(id.index, Error::Failed { rank, cause: Cause::Evicted { by } });
        self.doubt_successor(id.index);
        Ok(())
    }

    /// Starts finding the next generation of a group among its survivors. The ticket completes
    /// once it has formed; [`recovered`](Self::recovered) then tells the rest.
    pub fn shrink(&mut self, old: GroupId) -> Result<(GroupId, Ticket), Error> {
        self.supersede(old)?;
        self.blame(old.index, old.index);
        let next = self.attempt(old.index, self.groups.vacant_key());
        self.peers.flush();
        Ok(self.start_forming(next?, Some(old), true))
    }

    /// Replaces an attempt that has failed by the next.
    pub(super) fn try_again(&mut self, index: usize, old: usize) -> Result<(), Error> {
        self.blame(index, old);
        let mut next = self.attempt(old, index)?;
        let failed = &mut self.groups[index];
        (next.serial, next.active, next.forming) =
            (failed.serial, failed.active, failed.forming.take());
        next.forming.iter_mut().for_each(|forming| forming.has_reported = false);
        let failed = std::mem::replace(failed, next);
        self.release(index, failed);
        self.announce(index);
        Ok(())
    }

    /// Makes the lineage of group `old` suspect those whom group `failed` has lost or blamed.
    pub(super) fn blame(&mut self, failed: usize, old: usize) {
        let Group { roster, life, .. } = &self.groups[failed];
        let blamed = match life {
            Life::Failed(
                Error::Failed { rank, .. } | Error::Unreachable { rank, .. } | Error::Left { rank },
            ) => Some(rank.index()),
            _ => None,
        };
        let suspects = roster.members.iter().enumerate().filter(|(rank, member)| {
            blamed == Some(*rank) || matches!(member.contact, Contact::Gone(_))
        });
        for peer in suspects.map(|(_, member)| member.peer).collect::<Vec<_>>() {
            let address = &self.peers.all[peer].address;
            self.groups[old].lineage.iter_mut().for_each(|lineage| lineage.suspect(address));
        }
    }

    /// The next attempt to succeed group `old`. If there is none, all peers are told not to wait.
    fn attempt(&mut self, old: usize, channel: usize) -> Result<Group, Error> {
        let lineage = self.groups[old].lineage.as_mut().ok_or_else(super::succeeded)?;
        let (next, base, suspicions) = (lineage.next(), lineage.base, lineage.news());
        let attempt = next.and_then(|(name, list)| self.successor(old, channel, name, &list));
        match (attempt, &mut self.groups[old].lineage) {
            (Ok(mut group), _) => {
                group.roster.shrunk = Some((base, suspicions));
                self.resources.events.attempt(&group.roster);
                Ok(group)
            }
            (Err(error), lineage) => {
                lineage.iter_mut().for_each(|lineage| lineage.out = Some(error.clone()));
                let news = lineage.as_ref().map(Lineage::news);
                for peer in self.peers.linked.clone() {
                    self.tell(peer, base, news.clone());
                }
                Err(error)
            }
        }
    }

    /// Leaves a group, and tells those who have begun to shrink it not to wait for this member.
    pub(in crate::engine) fn renounce(&mut self, id: GroupId) {
        let lineage = find_group(&mut self.groups, id).and_then(|group| group.lineage.as_ref());
        let base = lineage.map(|lineage| lineage.base);
        for peer in self.peers.linked.clone() {
            let mut greetings = self.peers.all[peer].early.iter();
            let waits = |&base: &_| {
                greetings.any(|(_, it)| it.shrunk.as_ref().is_some_and(|it| it.0 == base))
            };
            if let Some(base) = base.filter(waits) {
                self.tell(peer, base, None);
            }
        }
        self.leave(id);
    }

    fn tell(&mut self, peer: usize, base: GroupName, suspicions: Option<Suspicions>) {
        if let Some(link) = self.peers.sending(peer) {
            Control::Suspicions(base, suspicions).send(link, 0);
        }
    }

    /// Takes a peer's suspicions, or with `None` its word that it is not of that lineage. Only a
    /// greeting is always answered, so that two members do not answer each other for ever.
    pub(in crate::engine) fn on_suspicions(
        &mut self,
        peer: usize,
        base: GroupName,
        theirs: Option<&Suspicions>,
        greets: bool,
    ) {
        let from = &self.peers.all[peer].address;
        let holder = self.groups.iter_mut().find_map(|(index, group)| {
            Some((index, group.lineage.as_mut().filter(|lineage| lineage.base == base)?))
        });
        let Some((index, lineage)) = holder else {
            if greets {
                self.tell(peer, base, None);
            }
            return;
        };
        // With another list, its suspicions would never come to equal these.
        let theirs = theirs.filter(|theirs| lineage.fits(theirs));
        let (before, listens) =
            (lineage.suspicions.clone(), lineage.out.is_none() && lineage.trusts(from));
        match theirs {
            Some(theirs) if listens => lineage.merge(from, theirs),
            None if listens => lineage.suspect(from),
            _ => {}
        }
        let (changed, news) = (lineage.suspicions != before, lineage.news());
        if (greets || listens) && theirs.is_some_and(|theirs| *theirs != news) {
            self.tell(peer, base, Some(news));
        }
        if changed {
            self.doubt(index, index);
            self.doubt_successor(index);
        }
    }

    fn doubt_successor(&mut self, old: usize) {
        if let Some(index) = self.successor_of(old)
            && matches!(self.groups[index].forming, Some(Forming { shrinks: true, .. }))
        {
            self.doubt(index, old);
        }
    }

    /// Fails group `index`, which the suspicions in the lineage of group `old` have outdated.
    fn doubt(&mut self, index: usize, old: usize) {
        let (roster, lineage) = (&self.groups[index].roster, &self.groups[old].lineage);
        let trusted =
            |peer| lineage.as_ref().is_some_and(|it| it.trusts(&self.peers.all[peer].address));
        let error = match roster.members.iter().position(|member| !trusted(member.peer)) {
            Some(rank) => Error::Failed { rank: Rank(rank as u32), cause: Cause::Suspected },
            None => Error::Superseded,
        };
        self.fail(index, error);
        self.activate(index);
    }
}
