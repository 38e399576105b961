//! What a group's members have agreed on, and the plans that follow from it.

use bytemuck::{Pod, Zeroable};
use verbcast_fabric::{Sink, Source, Speed, Stores};

use super::group::Roster;
use super::peers::Peers;
use super::{Kind, OwnPlan, SMALL_BYTES, Settings, Tuning};
use crate::plan::{Choice, Cost, Hosts, Plan, Schedule, Shape, doublings, overlay};

/// The longest small collective on wires.
const WIRED_SMALL_BYTES: usize = 64 << 10;
/// A small collective's longest message among members that map each other's memory.
const MAPPED_PIECE_BYTES: usize = 32 << 10;
/// One member may have to send it to all others, and these copies may have so much in all. Where
/// it may also have to fold all of their vectors, it is half as much.
const SMALL_COPIES_BYTES: usize = 128 << 10;
/// On wires the copies may also take no longer than the handshake that they spare.
const HANDSHAKE_HOPS: f64 = 2.0;
/// What a byte then takes besides, into one ring and out of the other.
const RINGS_BYTE_S: f64 = 0.1e-9;

/// Everything but the call itself that a plan may depend on. It is the same at every member.
#[derive(Clone, Debug)]
pub struct Planner {
    /// The group's explicit settings.
    pub tuning: Tuning,
    /// Which members share a host. It follows from the member list.
    pub hosts: Hosts,
    /// The links between hosts, or within the only one, as measured when the group was
    /// made. It may change how bytes travel, and never the order of a fold.
    pub cost: Cost,
    /// The application's plans, which calls name by their digests.
    pub own: Vec<OwnPlan>,
}

impl Planner {
    /// Whether all members can map each other's buffers.
    #[inline]
    pub(super) fn is_in_memory(&self) -> bool {
        self.hosts.count() == 1 && self.cost.fetched
    }

    /// Whether a collective of `len` bytes goes whole through the rings. Above [`SMALL_BYTES`] a fold
    /// takes a group of one team for that, in which the small and the large plans have the same order.
    #[inline]
    pub fn is_small(&self, kind: Kind, len: usize) -> bool {
        len <= SMALL_BYTES || len <= self.longest_small(kind)
    }

    pub(super) fn longest_small(&self, kind: Kind) -> usize {
        let (members, is_broadcast) = (self.hosts.len(), kind == Kind::Broadcast);
        if self.tuning.block_bytes.is_some() || !(is_broadcast || self.hosts.parties() == members) {
            return SMALL_BYTES;
        }
        let copies = (1 + usize::from(kind == Kind::Allreduce)) * (members as usize - 1);
        if self.is_in_memory() {
            return (SMALL_COPIES_BYTES / copies.max(1)).max(SMALL_BYTES);
        }
        let Cost { block_s, byte_s, hop_s, .. } = self.cost;
        let spared_s = HANDSHAKE_HOPS * (block_s + hop_s);
        let bytes = SMALL_COPIES_BYTES.min((spared_s / (byte_s + RINGS_BYTE_S)) as usize);
        let copies = if is_broadcast { doublings(members) as usize } else { copies };
        (bytes / copies.max(1)).clamp(SMALL_BYTES, WIRED_SMALL_BYTES)
    }

    /// The most of a small collective that one message may have.
    #[inline]
    pub(super) fn piece_bytes(&self) -> usize {
        if self.is_in_memory() { MAPPED_PIECE_BYTES } else { SMALL_BYTES }
    }

    /// How `len` bytes are broadcast or multicast in blocks.
    pub fn choose(&self, members: u32, len: usize) -> Choice {
        let Tuning { schedule, block_bytes, .. } = self.tuning;
        let parties = if schedule == Schedule::Auto { self.hosts.parties() } else { members };
        self.cost.choose(schedule, block_bytes, parties, len)
    }

    /// How `len` bytes are broadcast as one block. All lengths with as many bits go alike, so
    /// that they can share a compiled plan.
    pub fn choose_whole(&self, members: u32, len: usize) -> Choice {
        let len = len.next_power_of_two();
        let tuning = Tuning { block_bytes: Some(len), ..self.tuning };
        Self { tuning, cost: Cost { fetched: false, ..self.cost }, ..self.clone() }
            .choose(members, len)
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

    /// Takes all members' surveys, merged. Returns whether any member brings streams.
    pub(super) fn agree(&mut self, merged: &[u8]) -> bool {
        let Ok(Survey { seconds, unmapped, recovers, cores }) =
            bytemuck::try_pod_read_unaligned(merged)
        else {
            return false;
        };
        // A member that is alone has no links.
        let seconds = seconds.map(|time| if time.is_finite() { time } else { 0.0 });
        let ([block_s, byte_s, hop_s, queue_s], cores) =
            (seconds, cores.map(u64::count_ones).iter().sum());
        let cores = Some(cores).filter(|&cores| self.hosts.count() == 1 && cores != 0);
        self.cost = Cost { block_s, byte_s, hop_s, queue_s, cores, fetched: unmapped == 0 };
        recovers != 0
    }
}

/// What the call that ends a join gathers. Merging one in twice changes nothing.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Survey {
    seconds: [f64; 4],
    /// Whether any link cannot map.
    unmapped: u32,
    /// Whether any member brings streams from an earlier generation.
    recovers: u32,
    cores: [u64; 16],
}

impl Survey {
    const NOTHING: Self =
        Self { seconds: [f64::INFINITY; 4], unmapped: 0, recovers: 0, cores: [0; 16] };

    /// What this member knows of its links and cores, once its neighbours are linked.
    pub(super) fn of(roster: &Roster, peers: &Peers, settings: &Settings) -> Self {
        let (hosts, mut survey) =
            (&roster.planner.hosts, Self { recovers: roster.recovers.into(), ..Self::NOTHING });
        for rank in overlay(roster.len(), roster.rank) {
            if let Some(link) = roster.mapping(rank, peers)
                && (hosts.count() == 1 || hosts.of(rank) != hosts.of(roster.rank))
            {
                let Speed { block_s, byte_s, hop_s, queue_s } = link.speed();
                survey.merge(&Self {
                    seconds: [block_s, byte_s, hop_s, queue_s],
                    unmapped: (!link.maps()).into(),
                    cores: settings.cores,
                    recovers: 0,
                });
            }
        }
        survey
    }

    /// The least times count, since whatever else runs can only slow a measurement down.
    fn merge(&mut self, other: &Self) {
        self.seconds.iter_mut().zip(other.seconds).for_each(|(own, other)| *own = own.min(other));
        self.unmapped |= other.unmapped;
        self.recovers |= other.recovers;
        self.cores.iter_mut().zip(other.cores).for_each(|(own, other)| *own |= other);
    }

    /// A [`Kernel`](super::Kernel).
    pub(super) fn fold(sources: &[Source<'_>], sinks: &[Sink<'_>], _: Stores) -> bool {
        let [mut merged, mut next] = [Self::NOTHING; 2];
        for &source in sources {
            Sink::from(bytemuck::bytes_of_mut(&mut next)).copy_from(source);
            merged.merge(&next);
        }
        sinks.iter().for_each(|sink| sink.copy_from(bytemuck::bytes_of(&merged).into()));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For a broadcast, a reduce and an allreduce, in KiB.
    fn longest(hosts: impl IntoIterator<Item = u32>, gbit_s: f64, hop_us: f64) -> [usize; 3] {
        let cost = Cost { byte_s: 8e-9 / gbit_s, hop_s: hop_us * 1e-6, ..Cost::default() };
        let planner =
            Planner { tuning: Tuning::default(), hosts: Hosts::new(hosts), cost, own: Vec::new() };
        [Kind::Broadcast, Kind::Reduce, Kind::Allreduce].map(|it| planner.longest_small(it) >> 10)
    }

    #[test]
    fn in_memory_a_call_is_small_while_a_members_copies_are_short() {
        let longest = |members| {
            let (hosts, cost) =
                (Hosts::new(vec![0; members]), Cost { fetched: true, ..Cost::default() });
            let planner = Planner { tuning: Tuning::default(), hosts, cost, own: Vec::new() };
            [Kind::Broadcast, Kind::Allgather, Kind::Allreduce]
                .map(|it| planner.longest_small(it) >> 10)
        };
        assert_eq!([2, 4, 9, 40].map(longest), [[128, 128, 64], [42, 42, 21], [16, 16, 8], [8; 3]]);
    }

    #[test]
    fn on_wires_a_call_is_small_while_its_bytes_take_less_than_a_handshake() {
        assert_eq!(longest(0..2, 10.0, 100.0), [64, 64, 64]);
        assert_eq!(longest(0..5, 10.0, 100.0), [42, 32, 16]);
        assert_eq!(longest(0..64, 10.0, 100.0), [21, 8, 8]);
        assert_eq!(longest(0..2, 100.0, 2.0), [21, 21, 10]);
        assert_eq!(longest(0..2, 0.2, 100.0), [8, 8, 8]);
        // Here all pairs would fold in another order than the teams.
        assert_eq!(longest([0, 1, 0, 1], 10.0, 100.0), [64, 8, 8]);
    }
}
