//! What each launcher's variables say about a job.

mod mpich;
mod open_mpi;
pub(super) mod pmi;
mod slurm;
#[cfg(test)]
mod tests;
mod torchrun;

use std::num::ParseIntError;
use std::str::FromStr;

use super::place;
use super::placement::{Job, Site};
use crate::parse::parse_whole;
use crate::{Address, Error, Launcher, Placement, Rank};

/// Gives a variable's value.
pub(super) type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The job of the innermost launcher. Variables are inherited, so this goes by how launchers nest:
/// any of them may start torchrun, and an MPI launcher starts its daemons through Slurm.
pub(super) fn find(lookup: Lookup<'_>) -> Result<Option<Job>, Error> {
    let launchers = [torchrun::job, open_mpi::job, mpich::job, slurm::job];
    launchers.iter().find_map(|job| job(lookup).transpose()).transpose()
}

fn number<T: FromStr<Err = ParseIntError>>(
    lookup: Lookup<'_>,
    name: &str,
) -> Result<Option<T>, Error> {
    let parse = |text: String| {
        parse_whole(&text).map_err(|mistake| Error::Invalid(format!("{name}: {mistake}")))
    };
    lookup(name).map(parse).transpose()
}

fn missing(launcher: Launcher, name: &str) -> Error {
    Error::Invalid(format!(
        "some variables of {launcher} are set, and {name} is not; pass it on to this process, or \
         set VERBCAST_RANK, VERBCAST_SIZE and VERBCAST_RENDEZVOUS"
    ))
}

/// Reads the variables that hold the rank, the size, the local rank and the local size.
fn placement(lookup: Lookup<'_>, launcher: Launcher, names: [&str; 4]) -> Result<Placement, Error> {
    let [rank, size, local_rank, local_size] = names;
    Ok(Placement {
        rank: Rank(number(lookup, rank)?.ok_or_else(|| missing(launcher, rank))?),
        size: number(lookup, size)?.ok_or_else(|| missing(launcher, size))?,
        local_rank: number(lookup, local_rank)?,
        local_size: number(lookup, local_size)?,
        launcher,
    })
}

/// A job that meets on loopback if it has one host, and otherwise where `across_hosts` says.
fn job(
    placement: Placement,
    name: String,
    across_hosts: impl FnOnce(&str) -> Result<Address, Error>,
) -> Job {
    let is_local = placement.local_size == Some(placement.size);
    let place = if is_local { Ok(place::on_loopback(&name)) } else { across_hosts(&name) };
    Job { placement, name, site: Site::Known(place) }
}

/// `option` is how the launcher passes a variable to all members.
fn no_rendezvous(why: &str, option: &str) -> Error {
    Error::Invalid(format!(
        "{why}; pass the launcher `{option}HOST:PORT`, with rank 0's host and a free port"
    ))
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}
