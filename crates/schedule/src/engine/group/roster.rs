//! A group's members, and how far contact with each has come.

use std::time::Duration;

use verbcast_fabric::{Address, Link, Route};

use crate::engine::message::{Control, Hello};
use crate::engine::observe::Counters;
use crate::engine::peers::{Dial, Peers};
use crate::engine::recovery::{Origin, Suspicions};
use crate::engine::transfer::Spares;
use crate::engine::{Error, GroupName, Planner, check_rank, collective, stream};
use crate::plan::Rank;

/// Members are contacted when first needed, so a group has only the links that its plans use.
pub(in crate::engine) enum Contact {
    None,
    Dialling,
    /// This end's `Hello` has been sent, so messages can follow.
    Greeted,
    /// It has left or cannot be reached. That fails the group only when an operation needs it.
    Gone(Box<Error>),
}

pub(in crate::engine) struct Member {
    pub(in crate::engine) peer: usize,
    pub(in crate::engine) origin: Origin,
    pub(in crate::engine) contact: Contact,
    /// The member's own channel for the group, while the link that it said so on lives.
    pub(in crate::engine) channel: Option<u32>,
    /// A call that the member has finished, though this one may be waiting for it there.
    pub(in crate::engine) passed: Option<u64>,
    pub(in crate::engine) calls: collective::Lane,
    pub(in crate::engine) stream: stream::Lane,
    pub(in crate::engine) counters: Counters,
}

pub(in crate::engine) struct Roster {
    pub(in crate::engine) name: GroupName,
    pub(in crate::engine) digest: [u8; 16],
    pub(in crate::engine) channel: u32,
    pub(in crate::engine) rank: Rank,
    pub(in crate::engine) members: Vec<Member>,
    pub(in crate::engine) planner: Planner,
    pub(in crate::engine) spares: Spares,
    /// How often a call may look at a link before it is queued.
    pub(in crate::engine) most_spins: u32,
    /// How long the other members still have to join. `None` once all have.
    pub(in crate::engine) joining: Option<Duration>,
    /// Whether the call that shows that all have joined has ended.
    pub(in crate::engine) surveyed: bool,
    /// Whether this member brings streams from an earlier generation; after that call, whether any does.
    pub(in crate::engine) recovers: bool,
    /// How the list came about, if no authority gave it.
    pub(in crate::engine) shrunk: Option<(GroupName, Suspicions)>,
    /// Whether all members are known to listen, so that one which does not has died.
    pub(in crate::engine) listening: bool,
    /// How many members are gone.
    pub(in crate::engine) gone: usize,
    /// The last collective that had to wait, and for whom.
    pub(in crate::engine) stalled: Option<(u64, Rank)>,
}

impl Member {
    pub(in crate::engine) fn new(peer: usize, origin: Origin) -> Self {
        let (calls, stream, counters) = Default::default();
        Self {
            peer,
            origin,
            contact: Contact::None,
            channel: None,
            passed: None,
            calls,
            stream,
            counters,
        }
    }
}

impl Roster {
    #[inline]
    pub(in crate::engine) fn len(&self) -> u32 {
        self.members.len() as u32
    }

    #[inline]
    pub(in crate::engine) fn others(&self) -> impl Iterator<Item = Rank> + Clone + use<> {
        let me = self.rank;
        (0..self.len()).map(Rank).filter(move |&rank| rank != me)
    }

    #[inline]
    pub(in crate::engine) fn check_rank(&self, rank: Rank) -> Result<(), Error> {
        check_rank(rank, self.members.len())
    }

    pub(in crate::engine) fn addresses(&self, peers: &Peers) -> Vec<Address> {
        self.members.iter().map(|member| peers.all[member.peer].address.clone()).collect()
    }

    pub(in crate::engine) fn rank_of(&self, peer: usize) -> Option<Rank> {
        self.others().find(|rank| self.members[rank.index()].peer == peer)
    }

    /// Whether messages can be sent to `rank` now. If not, contact is being made, and the group
    /// is woken when that has happened.
    #[inline]
    pub(in crate::engine) fn reach(
        &mut self,
        rank: Rank,
        peers: &mut Peers,
    ) -> Result<bool, Error> {
        match self.members[rank.index()].contact {
            Contact::Greeted => Ok(true),
            _ => self.make_contact(rank, peers),
        }
    }

    #[cold]
    fn make_contact(&mut self, rank: Rank, peers: &mut Peers) -> Result<bool, Error> {
        let member = &mut self.members[rank.index()];
        if let Contact::Gone(error) = &member.contact {
            return Err(Error::clone(error));
        }
        if let Some(link) = peers.sending(member.peer) {
            let hello = Hello {
                name: self.name,
                digest: self.digest,
                tuning: self.planner.tuning,
                rank: self.rank,
                formed: self.joining.is_none(),
                shrunk: self.shrunk.clone().filter(|_| self.joining.is_some()),
            };
            Control::Hello(hello).send(link, self.channel);
            member.contact = Contact::Greeted;
            return Ok(true);
        }
        if matches!(member.contact, Contact::None) {
            member.contact = Contact::Dialling;
            let address = peers.all[member.peer].address.clone();
            // A survivor is listening already.
            let patience = self
                .joining
                .filter(|_| self.shrunk.is_none() && !self.listening)
                .unwrap_or_default();
            peers.dials.push(Dial { address, patience });
        }
        Ok(false)
    }

    /// Fails if waiting for `rank` would be in vain. `sequence` is that of the waiting collective.
    pub(in crate::engine) fn await_member(
        &mut self,
        rank: Rank,
        sequence: Option<u64>,
        peers: &mut Peers,
    ) -> Result<(), Error> {
        self.reach(rank, peers)?;
        self.stalled = sequence.map(|sequence| (sequence, rank)).or(self.stalled);
        match sequence {
            Some(sequence) if self.members[rank.index()].passed == Some(sequence) => {
                Err(Error::Mismatch {
                    ranks: (self.rank, rank),
                    detail: format!(
                        "the second finished call {sequence} without the first, so their calls differ"
                    ),
                })
            }
            _ => Ok(()),
        }
    }

    /// The link on which `rank` has been greeted. It is flushed at the end of the engine's call.
    #[inline]
    pub(in crate::engine) fn sending<'a>(
        &self,
        rank: Rank,
        peers: &'a mut Peers,
    ) -> Option<&'a mut Link> {
        let member = &self.members[rank.index()];
        matches!(member.contact, Contact::Greeted).then(|| peers.sending(member.peer))?
    }

    /// The link on which the grants of `rank` came. A later link to the same peer is not it.
    pub(in crate::engine) fn granting<'a>(
        &self,
        rank: Rank,
        peers: &'a mut Peers,
    ) -> Option<&'a mut Link> {
        let member = &self.members[rank.index()];
        member.channel.and_then(|_| peers.sending(member.peer))
    }

    /// Like [`granting`](Self::granting), for mapping.
    #[inline]
    pub(in crate::engine) fn mapping<'a>(&self, rank: Rank, peers: &'a Peers) -> Option<&'a Link> {
        let member = &self.members[rank.index()];
        member.channel.and_then(|_| peers.link(member.peer))
    }

    pub(in crate::engine) fn route<'a>(&self, rank: Rank, peers: &'a Peers) -> Option<&'a Route> {
        peers.link(self.members.get(rank.index())?.peer).map(Link::route)
    }

    /// Sends to every member that has been greeted. Returns `false` if the message is too long.
    pub(in crate::engine) fn tell_all(&self, control: &Control, peers: &mut Peers) -> bool {
        self.others().all(|rank| {
            self.sending(rank, peers).is_none_or(|link| control.send(link, self.channel))
        })
    }
}
