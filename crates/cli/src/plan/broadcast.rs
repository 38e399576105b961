//! All members' plans for one broadcast, merged into its transfers.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::{fmt, iter};

use verbcast::plan::{Hosts, Shape, Step};
use verbcast::{Rank, Schedule};

use crate::units::counted;

pub struct Broadcast {
    pub schedule: Schedule,
    pub members: u32,
    pub root: Rank,
    pub blocks: u64,
    /// If given, the schedule runs among the hosts, as it does under `auto`.
    pub hosts: Option<Hosts>,
}

/// Transfers are ordered by step, and then by receiver.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Transfer {
    pub step: u64,
    pub to: Rank,
    pub from: Rank,
    pub block: u64,
}

impl Broadcast {
    /// How many take part in the schedule.
    pub fn parties(&self) -> u32 {
        self.hosts.as_ref().map_or(self.members, Hosts::parties)
    }

    /// The schedule's steps. Passing the last block on within a host takes a few more.
    pub fn outer_steps(&self) -> u64 {
        self.schedule.steps(self.parties(), self.blocks)
    }

    /// Every transfer, in order. Only the next one of each member is held.
    pub fn transfers(&self) -> impl Iterator<Item = Transfer> {
        let Self { schedule, members, root, blocks, .. } = *self;
        let plan = |rank| {
            let shape = Shape { members, rank: Rank(rank), root, blocks };
            let hosts = self.hosts.as_ref();
            (hosts.map_or_else(|| schedule.plan(shape), |it| it.broadcast(schedule, shape)), 0)
        };
        let (mut plans, mut step) = ((0..members).map(plan).collect::<Vec<_>>(), Step::default());
        let mut next_to = move |to: Rank| {
            let (plan, cursor) = &mut plans[to.index()];
            while plan.next(cursor, &mut step) {
                if let Some(from) = step.result_from() {
                    return Some(Reverse(Transfer {
                        step: step.round,
                        to,
                        from,
                        block: step.block,
                    }));
                }
            }
            None
        };
        let receivers = (0..members).map(Rank).filter(|&rank| rank != root);
        let mut due: BinaryHeap<_> = receivers.filter_map(&mut next_to).collect();
        iter::from_fn(move || {
            let Reverse(transfer) = due.pop()?;
            due.extend(next_to(transfer.to));
            Some(transfer)
        })
    }
}

impl fmt::Display for Broadcast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (blocks, members) = (counted(self.blocks, "block"), counted(self.members, "member"));
        write!(f, "{}: {blocks}, {members}", self.schedule)?;
        self.hosts.iter().try_for_each(|hosts| write!(f, " on {}", counted(hosts.count(), "host")))
    }
}
