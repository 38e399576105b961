//! Slurm's srun.

use super::{Job, Lookup, missing, number, place, placement};
use crate::{Error, Launcher};

/// From here on, IDs are those of the batch script, of salloc's shell and the like.
const SPECIAL_STEPS: i64 = 0xffff_fff0;

/// The ID of the step that this process is a task of. A batch script has a rank too, and is none.
pub(super) fn step(lookup: Lookup<'_>) -> Result<Option<i64>, Error> {
    let step = number(lookup, "SLURM_STEP_ID")?.filter(|step| (0..SPECIAL_STEPS).contains(step));
    Ok(step.filter(|_| lookup("SLURM_PROCID").is_some()))
}

pub(super) fn job(lookup: Lookup<'_>) -> Result<Option<Job>, Error> {
    let Some(step) = step(lookup)? else { return Ok(None) };
    let either = |name, other| if lookup(name).is_some() { name } else { other };
    let size = either("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS");
    let names = ["SLURM_PROCID", size, "SLURM_LOCALID", ""];
    let mut placement = placement(lookup, Launcher::Slurm, names)?;
    let counts = lookup("SLURM_STEP_TASKS_PER_NODE").zip(number(lookup, "SLURM_NODEID")?);
    placement.local_size = counts.and_then(|(counts, node)| tasks_on(node, &counts));
    let name = format!("slurm {}.{step}", lookup("SLURM_JOB_ID").unwrap_or_default());
    Ok(Some(super::job(placement, name, |name| {
        let list = either("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST");
        let hosts = lookup(list).ok_or_else(|| missing(Launcher::Slurm, "SLURM_STEP_NODELIST"))?;
        let host = first_host(&hosts)
            .ok_or_else(|| Error::Invalid(format!("{list}: {hosts:?} is not a list of hosts")))?;
        let reserved = lookup("SLURM_STEP_RESV_PORTS");
        let port = reserved.and_then(|ports| ports.split(['-', ',']).next()?.parse().ok());
        place::at(&host, port.unwrap_or_else(|| place::port_for(name)))
    })))
}

/// The first of a list such as `rack[1-2]n[07-09,12],login`.
fn first_host(mut list: &str) -> Option<String> {
    let mut host = String::new();
    loop {
        let (plain, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        host += plain;
        let Some(rest) = rest.strip_prefix('[') else {
            return (!host.is_empty()).then_some(host);
        };
        let (numbers, rest) = rest.split_once(']')?;
        host += numbers.split(['-', ',']).next()?;
        list = rest;
    }
}

/// A node's entry in a list such as `2(x3),1`.
fn tasks_on(mut node: usize, counts: &str) -> Option<usize> {
    for run in counts.split(',') {
        let (tasks, nodes) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
        match node.checked_sub(nodes.parse().ok()?) {
            Some(further) => node = further,
            None => return tasks.parse().ok(),
        }
    }
    None
}
