//! The plan for what is left of a message: some of its blocks, among some of the members.

use std::ops::Range;

use crate::engine::group::Roster;
use crate::engine::message::Post;
use crate::engine::recovery::Handover;
use crate::plan::{Hosts, Place, Plan, Rank, Schedule, Shape, Step};

pub(super) struct Rest {
    plan: Box<dyn Plan>,
    /// The sender, and the receivers that lack the message.
    ranks: Vec<Rank>,
    /// The runs of blocks that all of those hold, in order.
    pub(super) held: Vec<Range<u64>>,
}

fn overlap(a: &[Range<u64>], b: &[Range<u64>]) -> Vec<Range<u64>> {
    let pairs = a.iter().flat_map(|a| b.iter().map(|b| a.start.max(b.start)..a.end.min(b.end)));
    pairs.filter(|run| !run.is_empty()).collect()
}

impl Rest {
    /// `None` unless `root` posted the message in an earlier generation. `only` is the receiver
    /// of a direct one.
    pub(super) fn new(
        handover: &Handover,
        roster: &Roster,
        (root, only): (Rank, Option<Rank>),
        post: &Post,
        blocks: u64,
    ) -> Option<Self> {
        let origin = handover.legacy(root).filter(|legacy| post.id <= legacy.last_id)?.origin;
        let (mut ranks, mut held) = (vec![root], Vec::from_iter(Some(0..blocks)));
        for rank in only.map_or(0..roster.len(), |only| only.0..only.0 + 1).map(Rank) {
            if let Some(runs) = handover.lacks(rank, origin, post.id) {
                ranks.push(rank);
                held = overlap(&held, runs);
            }
        }
        let rank = Rank(ranks.iter().position(|&rank| rank == roster.rank)? as u32);
        let blocks = blocks - held.iter().map(|run| run.end - run.start).sum::<u64>();
        let shape = Shape { members: ranks.len() as u32, rank, root: Rank(0), blocks };
        let hosts = Hosts::new(ranks.iter().map(|&rank| roster.planner.hosts.of(rank)));
        let plan = hosts.broadcast(Schedule::ALL[post.schedule as usize], shape);
        Some(Self { plan, ranks, held })
    }
}

impl Plan for Rest {
    fn next(&self, cursor: &mut u64, step: &mut Step) -> bool {
        if !self.plan.next(cursor, step) {
            return false;
        }
        for run in &self.held {
            step.block += if run.start <= step.block { run.end - run.start } else { 0 };
        }
        for place in step.sources.iter_mut().chain(&mut step.sinks) {
            if let Place::Peer(index) = place {
                *index = self.ranks[index.index()];
            }
        }
        true
    }
}
