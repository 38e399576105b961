//! What has travelled to and from each member, and how long each has been waited for.

use std::cell::Cell;
use std::fmt;
use std::ops::Add;
use std::time::Duration;

use serde::Serialize;
use verbcast_fabric::{Address, Fabric};

use crate::engine::group::Member;
use crate::engine::{Engine, Error, GroupId, GroupName, group_mut};
use crate::plan::Rank;

/// What has travelled in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Traffic {
    /// The bytes of blocks and messages, relayed ones included, without the protocol's own.
    pub bytes: u64,
    /// The blocks of collectives and of payloads above 8 KiB.
    pub blocks: u64,
    /// The messages. A large one is counted between its sender and its receiver, and its blocks
    /// where they travel.
    pub messages: u64,
}

/// A snapshot of a group's counters at one member, since the generation began. It prints as a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Statistics {
    /// The group.
    pub group: GroupName,
    /// The member that took it.
    pub rank: Rank,
    /// The other members, in rank order.
    pub members: Vec<MemberStatistics>,
}

/// What one member has had to do with another, within a group. Times are sampled every 50 ms.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MemberStatistics {
    /// The other member.
    pub rank: Rank,
    /// The fabric of the link to it, while there is one.
    pub fabric: Option<Fabric>,
    /// What went to it.
    pub sent: Traffic,
    /// What came from it.
    pub received: Traffic,
    /// How long a send or a collective has waited for it, for any reason.
    pub waited: Duration,
    /// The part of that in which nothing could be sent to it, because it had not read enough.
    pub waited_for_credit: Duration,
}

/// A snapshot of one link's counters: the sums over all groups, present and past, that have had
/// its peer as a member. Times are sampled every 50 ms.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LinkStatistics {
    /// The node at the other end.
    pub peer: Address,
    /// What carries the link.
    pub fabric: Fabric,
    /// What went to the peer.
    pub sent: Traffic,
    /// What came from it.
    pub received: Traffic,
    /// How long groups have had no credit with it, added up.
    pub waited_for_credit: Duration,
    /// How long the link itself has had no room for more.
    pub full: Duration,
}

/// The running counts for one member or peer.
#[derive(Clone, Default)]
pub(in crate::engine) struct Counters {
    sent: Cell<Traffic>,
    received: Cell<Traffic>,
    pub(super) waited: Duration,
    pub(super) waited_for_credit: Duration,
}

impl Add for Traffic {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.wrapping_add(other.bytes),
            blocks: self.blocks.wrapping_add(other.blocks),
            messages: self.messages.wrapping_add(other.messages),
        }
    }
}

impl Traffic {
    #[inline]
    pub(in crate::engine) fn block(bytes: usize) -> Self {
        Self { bytes: bytes as u64, blocks: 1, messages: 0 }
    }

    #[inline]
    pub(in crate::engine) fn message(bytes: usize) -> Self {
        Self { bytes: bytes as u64, blocks: 0, messages: 1 }
    }
}

impl Counters {
    #[inline]
    pub(in crate::engine) fn sent(&self, traffic: Traffic) {
        self.sent.set(self.sent.get() + traffic);
    }

    #[inline]
    pub(in crate::engine) fn received(&self, traffic: Traffic) {
        self.received.set(self.received.get() + traffic);
    }

    /// Adds all that was counted for `member`.
    pub(in crate::engine) fn absorb(&mut self, member: &Member) {
        for counters in [&member.counters, &member.calls.counters] {
            self.sent(counters.sent.get());
            self.received(counters.received.get());
            self.waited += counters.waited;
            self.waited_for_credit += counters.waited_for_credit;
        }
    }
}

impl Engine {
    /// A snapshot of a group's counters.
    pub fn statistics(&mut self, id: GroupId) -> Result<Statistics, Error> {
        if id.is_logged() {
            return self.logged_statistics(id);
        }
        let roster = &group_mut(&mut self.groups, id)?.roster;
        let members = roster.others().map(|rank| {
            let mut counters = Counters::default();
            counters.absorb(&roster.members[rank.index()]);
            MemberStatistics {
                rank,
                fabric: roster.route(rank, &self.peers).map(|route| route.fabric),
                sent: counters.sent.get(),
                received: counters.received.get(),
                waited: counters.waited,
                waited_for_credit: counters.waited_for_credit,
            }
        });
        Ok(Statistics { group: roster.name, rank: roster.rank, members: members.collect() })
    }

    /// A snapshot of each link's counters.
    pub fn link_statistics(&self) -> Vec<LinkStatistics> {
        let mut counters: slab::Slab<_> =
            self.peers.all.iter().map(|(index, peer)| (index, peer.past.clone())).collect();
        for member in self.groups.iter().flat_map(|(_, group)| &group.roster.members) {
            counters[member.peer].absorb(member);
        }
        let links = self.peers.all.iter().filter_map(|(index, peer)| {
            Some(LinkStatistics {
                fabric: peer.link.as_ref()?.fabric(),
                peer: peer.address.clone(),
                sent: counters[index].sent.get(),
                received: counters[index].received.get(),
                waited_for_credit: counters[index].waited_for_credit,
                full: peer.full,
            })
        });
        links.collect()
    }
}

impl Statistics {
    /// The member that has been waited for longest, if any has been.
    pub fn slowest(&self) -> Option<&MemberStatistics> {
        let waited_for = self.members.iter().filter(|member| !member.waited.is_zero());
        waited_for.max_by_key(|member| (member.waited, member.waited_for_credit))
    }
}

impl fmt::Display for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            " rank  fabric      bytes sent      blocks  bytes received      blocks  waited (s)  for credit"
        )?;
        for MemberStatistics { rank, fabric, sent, received, waited, waited_for_credit } in
            &self.members
        {
            let fabric = fabric.map_or("-".into(), |fabric| fabric.to_string());
            write!(f, "\n{rank:>5}  {fabric:<6}")?;
            [sent, received]
                .iter()
                .try_for_each(|it| write!(f, "{:>16}{:>12}", it.bytes, it.blocks))?;
            [waited, waited_for_credit]
                .iter()
                .try_for_each(|it| write!(f, "{:>12.2}", it.as_secs_f64()))?;
        }
        Ok(())
    }
}
