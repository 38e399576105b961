//! Which members share a host, and the broadcast that brings each block into a host once.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use super::{Place, Plan, Rank, Schedule, Shape, Step};

/// A group's members, by host. Hosts are numbered in the order of their lowest ranks.
#[derive(Clone, Debug)]
pub struct Hosts {
    host_of: Arc<[u32]>,
    members: Arc<[Vec<Rank>]>,
}

impl Hosts {
    /// From anything that names each member's host, in rank order.
    pub fn new<H: Hash + Eq>(hosts: impl IntoIterator<Item = H>) -> Self {
        let (mut numbers, mut members) = (HashMap::new(), Vec::<Vec<Rank>>::new());
        let host_of = (0..).zip(hosts).map(|(rank, name)| {
            let host = *numbers.entry(name).or_insert(members.len());
            members.resize_with(members.len().max(host + 1), Vec::new);
            members[host].push(Rank(rank));
            host as u32
        });
        Self { host_of: host_of.collect(), members: members.into() }
    }

    /// How many hosts there are.
    pub fn count(&self) -> u32 {
        self.members.len() as u32
    }

    /// How many members there are.
    pub(crate) fn len(&self) -> u32 {
        self.host_of.len() as u32
    }

    /// The number of a member's host.
    pub fn of(&self, rank: Rank) -> u32 {
        self.host_of[rank.index()]
    }

    /// The members of each host, in rank order.
    pub fn members(&self) -> &[Vec<Rank>] {
        &self.members
    }

    /// How many lower ranks there are on a member's host.
    fn index_of(&self, rank: Rank) -> usize {
        self.members[self.of(rank) as usize].partition_point(|&other| other < rank)
    }

    /// How many take part in the schedule of [`broadcast`](Self::broadcast): one member of each
    /// host, or all members of the only one.
    pub fn parties(&self) -> u32 {
        if self.count() > 1 { self.count() } else { self.len() }
    }

    /// A plan in which `schedule` runs among one member of each host. That member passes each block
    /// down a tree of the others there, so the block enters the host once.
    pub fn broadcast(&self, schedule: Schedule, shape: Shape) -> Box<dyn Plan> {
        if self.parties() == shape.members {
            return schedule.plan(shape);
        }
        let host = self.of(shape.rank);
        let local = &self.members[host as usize];
        let speaker = self.index_of(shape.root);
        let position =
            (self.index_of(shape.rank) + local.len() - speaker % local.len()) % local.len();
        let at = |position: usize| local[(speaker + position) % local.len()];
        // A binomial tree: a position's parent lacks its highest bit.
        let children = (position.checked_ilog2().map_or(0, |bit| bit + 1)..u32::BITS - 1)
            .map(|bit| position + (1 << bit))
            .take_while(|&child| child < local.len());
        let (members, root) = (self.count(), Rank(self.of(shape.root)));
        Box::new(AcrossHosts {
            outer: schedule.plan(Shape { members, rank: Rank(host), root, blocks: shape.blocks }),
            hosts: self.clone(),
            shape,
            speaker,
            parent: position.checked_ilog2().map(|bit| at(position - (1 << bit))),
            children: children.map(at).map(Place::Peer).collect(),
            depth: position.count_ones().into(),
        })
    }
}

/// Every member walks its host's part in the outer plan, to learn the order of the blocks.
struct AcrossHosts {
    outer: Box<dyn Plan>,
    hosts: Hosts,
    shape: Shape,
    /// The root's place among its host's members. The member in that place speaks for each host,
    /// so links stay few and evenly spread, however many roots there are.
    speaker: usize,
    /// `None` at the member that speaks for its host.
    parent: Option<Rank>,
    children: Vec<Place>,
    depth: u64,
}

impl AcrossHosts {
    fn speaker(&self, host: Rank) -> Rank {
        let members = &self.hosts.members[host.index()];
        members[self.speaker % members.len()]
    }

    /// If an outer step brings a new block to this host's speaker: the round from which it can
    /// pass that on. A root sends its blocks in order, from round 0.
    fn news(&self, step: &Step) -> Option<u64> {
        let at_root = self.hosts.of(self.shape.rank) == self.hosts.of(self.shape.root);
        match step.result_from() {
            Some(_) => Some(step.round + 1),
            None => (at_root && step.round < self.shape.blocks).then_some(step.round),
        }
    }
}

impl Plan for AcrossHosts {
    fn next(&self, cursor: &mut u64, step: &mut Step) -> bool {
        // The lowest bit says that the outer step at the cursor is yet to be passed on.
        loop {
            let (mut outer, passes_on) = (*cursor >> 1, *cursor & 1 == 1);
            if !self.outer.next(&mut outer, step) {
                return false;
            }
            let (block, round) = (step.block, self.news(step).map(|round| round + self.depth));
            let returns = !passes_on && round.is_some() && !self.children.is_empty();
            *cursor = if returns { *cursor | 1 } else { outer << 1 };
            match (round, self.parent) {
                (Some(round), _) if passes_on => {
                    step.set(round, block, [Place::Output], self.children.iter().copied())
                }
                (Some(round), Some(parent)) => step.set_receive(round - 1, block, parent),
                (None, Some(_)) => continue,
                (_, None) => {
                    for place in step.sources.iter_mut().chain(&mut step.sinks) {
                        if let Place::Peer(host) = place {
                            *host = self.speaker(*host);
                        }
                    }
                }
            }
            return true;
        }
    }
}
