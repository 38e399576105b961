//! What a group's members have agreed on, and the plans that follow from it.

use bytemuck::{Pod, Zeroable};
use verbcast_fabric::{Sink, Source, Speed, Stores};

use super::group::Roster;
use super::peers::Peers;
use super::{Settings, Tuning};
use crate::plan::{Choice, Cost, Hosts, Plan, Schedule, Shape, overlay};

/// Everything but the call itself that a plan may depend on. It is the same at every member.
#[derive(Clone, Debug)]
pub struct Planner {
    /// The group's explicit settings.
    pub tuning: Tuning,
    /// Which members share a host. It follows from the member list.
    pub hosts: Hosts,
    /// The slowest links between hosts, or within the only one, as measured when the group was
    /// made. It may change how bytes travel, and never the order of a fold.
    pub cost: Cost,
}

impl Planner {
    /// How `len` bytes are broadcast.
    pub fn choose(&self, members: u32, len: usize) -> Choice {
        let Tuning { schedule, block_bytes } = self.tuning;
        let parties = if schedule == Schedule::Auto { self.hosts.parties() } else { members };
        self.cost.choose(schedule, block_bytes, parties, len)
    }

    /// How `len` bytes are broadcast as one block. All lengths with as many bits go alike, so
    /// that they can share a compiled plan.
    pub fn choose_whole(&self, members: u32, len: usize) -> Choice {
        let (len, tuning) = (len.next_power_of_two(), self.tuning);
        let whole = Self { tuning: Tuning { block_bytes: Some(len), ..tuning }, ..self.clone() };
        whole.choose(members, len)
    }

    /// How `len` bytes are sent to one member.
    pub(super) fn choose_direct(&self, len: usize) -> Choice {
        self.cost.choose(Schedule::Sequential, self.tuning.block_bytes, 2, len)
    }

    /// The plan for a chosen schedule. One that was forced runs among all members, wherever they are.
    pub fn broadcast(&self, schedule: Schedule, shape: Shape) -> Box<dyn Plan> {
        match self.tuning.schedule {
            Schedule::Auto => self.hosts.broadcast(schedule, shape),
            _ => schedule.plan(shape),
        }
    }

    /// Takes all members' surveys, merged.
    pub(super) fn agree(&mut self, merged: &[u8]) {
        let Ok(Survey { seconds, cores }) = bytemuck::try_pod_read_unaligned(merged) else {
            return;
        };
        let ([block_s, byte_s, hop_s], cores) = (seconds, cores.map(u64::count_ones).iter().sum());
        let cores = Some(cores).filter(|&cores| self.hosts.count() == 1 && cores != 0);
        self.cost = Cost { block_s, byte_s, hop_s, cores };
    }
}

/// What the call that ends a join gathers. Merging one in twice changes nothing.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Survey {
    seconds: [f64; 3],
    cores: [u64; 16],
}

impl Survey {
    /// What this member knows of its links and cores, once its neighbours are linked.
    pub(super) fn of(roster: &Roster, peers: &Peers, settings: &Settings) -> Self {
        let (hosts, mut survey) = (&roster.planner.hosts, Self::zeroed());
        for rank in overlay(roster.len(), roster.rank) {
            if let Some(link) = roster.mapping(rank, peers)
                && (hosts.count() == 1 || hosts.of(rank) != hosts.of(roster.rank))
            {
                let Speed { block_s, byte_s, hop_s } = link.speed();
                survey.merge(&Self { seconds: [block_s, byte_s, hop_s], cores: settings.cores });
            }
        }
        survey
    }

    fn merge(&mut self, other: &Self) {
        self.seconds.iter_mut().zip(other.seconds).for_each(|(own, other)| *own = own.max(other));
        self.cores.iter_mut().zip(other.cores).for_each(|(own, other)| *own |= other);
    }

    /// A [`Kernel`](super::Kernel).
    pub(super) fn fold(sources: &[Source<'_>], sinks: &[Sink<'_>], _: Stores) -> bool {
        let [mut merged, mut next] = [Self::zeroed(); 2];
        for &source in sources {
            Sink::from(bytemuck::bytes_of_mut(&mut next)).copy_from(source);
            merged.merge(&next);
        }
        sinks.iter().for_each(|sink| sink.copy_from(bytemuck::bytes_of(&merged).into()));
        true
    }
}
