//! What members settle before they measure: that they do the same work, and on which cores.

use std::fs;

use anyhow::{Context, Result, bail};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};
use verbcast::{NodeBuilder, Schedule};

use super::Work;
use super::team::Team;
use crate::settings::Settings;

/// Fails at every member if one has other flags than the leader. They compare them in a group of
/// its own, which forms whatever OP, schedule and block size each was given.
pub fn agree(node: NodeBuilder, work: &Work, settings: &Settings) -> Result<()> {
    let mut group = node.schedule(Schedule::Auto).block_size(1 << 16).join_job()?;
    let mine = [work.flags()?, settings.shared()].concat();
    let leaders = group.spread(mine.clone())?;
    let differing = mine.into_iter().zip(leaders).find(|(mine, leaders)| mine != leaders);
    let differing = differing.map(|flags| (group.index(), flags));
    let first = group.combine(differing, |a, b| a.into_iter().chain(b).min())?;
    group.close()?;
    let Some((rank, ((flag, theirs), (_, leaders)))) = first else { return Ok(()) };
    bail!(
        "the members differ in {flag}: rank 0 has {leaders}, and rank {rank} has {theirs}; \
         give all of them the same flags"
    )
}

/// The client's work. A limit is never dropped in silence: the stricter of the two applies.
pub fn follow_client(team: &mut impl Team, work: Work) -> Result<Work> {
    let stricter = |a: Option<f64>, b| a.into_iter().chain(b).reduce(f64::max);
    Ok(Work { min_gbit_s: team.combine(work.min_gbit_s, stricter)?, ..team.spread(work)? })
}

/// Where a member may run.
#[derive(Clone, Serialize, Deserialize)]
struct Seat {
    /// The kernel's boot ID, which all namespaces and containers of a machine share.
    machine: String,
    cores: Vec<usize>,
}

/// Pins the calling thread to a core of its own, where that is sure to help.
pub fn pin(team: &mut impl Team) -> Result<()> {
    const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
    let allowed = sched_getaffinity(None)?;
    let seats = team.gather(Seat {
        machine: fs::read_to_string(BOOT_ID).with_context(|| format!("cannot read {BOOT_ID}"))?,
        cores: (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect(),
    })?;
    if let Some(core) = core_of(team.index(), &seats) {
        let mut own = CpuSet::new();
        own.set(core);
        sched_setaffinity(None, &own)?;
    }
    Ok(())
}

/// None if the machine has too few, or if its members' cores differ because a launcher chose them.
fn core_of(index: usize, seats: &[Seat]) -> Option<usize> {
    let mine = &seats[index];
    let local = || seats.iter().enumerate().filter(|(_, seat)| seat.machine == mine.machine);
    let free = local().all(|(_, seat)| seat.cores == mine.cores);
    let local_rank = local().position(|(other, _)| other == index)?;
    (free && local().count() <= mine.cores.len()).then(|| mine.cores[local_rank])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cores(seats: &[(&str, &[usize])]) -> Vec<Option<usize>> {
        let seat = |&(machine, cores): &(&str, &[usize])| Seat {
            machine: machine.into(),
            cores: cores.into(),
        };
        let seats: Vec<_> = seats.iter().map(seat).collect();
        (0..seats.len()).map(|index| core_of(index, &seats)).collect()
    }

    #[test]
    fn members_get_a_core_each_unless_they_are_crowded_or_pinned() {
        let (a, b): ((_, &[_]), (_, &[_])) = (("a", &[2, 5]), ("b", &[0, 1]));
        assert_eq!(cores(&[a, b, a, b]), [Some(2), Some(0), Some(5), Some(1)]);
        assert_eq!(cores(&[a, a, b, a]), [None, None, Some(0), None]);
        assert_eq!(cores(&[("a", &[0, 1]), ("a", &[2, 3])]), [None, None]);
    }
}
