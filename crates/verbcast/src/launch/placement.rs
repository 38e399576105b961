//! A process's place in a job, from its settings or from its launcher.

use std::fmt;

use verbcast_schedule::engine::MAX_MEMBERS;

use super::launchers::{self, Lookup, pmi};
use super::place;
use crate::{Address, Error, NodeBuilder, Rank};

/// Where a process stands in its job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// Its rank among all members.
    pub rank: Rank,
    /// How many members the job has.
    pub size: usize,
    /// Its position among the members on this host, if that is known.
    pub local_rank: Option<usize>,
    /// How many members this host has, if that is known.
    pub local_size: Option<usize>,
    /// What placed it.
    pub launcher: Launcher,
}

/// What has placed a process in a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// The settings `rank` and `size`, as `verbcast run` gives them.
    Settings,
    /// Slurm's `srun`.
    Slurm,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// The `mpiexec` of MPICH, and of those built on it, such as Intel MPI.
    Mpich,
    /// PyTorch's `torchrun`.
    Torchrun,
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Settings => "the settings",
            Self::Slurm => "srun",
            Self::OpenMpi => "mpirun",
            Self::Mpich => "mpiexec",
            Self::Torchrun => "torchrun",
        })
    }
}

#[derive(Debug)]
pub(super) struct Job {
    pub(super) placement: Placement,
    pub(super) name: String,
    pub(super) site: Site,
}

/// How a member finds the rendezvous.
#[derive(Debug)]
pub(super) enum Site {
    /// The settings give it.
    Set(Address),
    /// It follows from the launcher's variables, or else the error says what to set.
    Known(Result<Address, Error>),
    /// The launcher has to be asked.
    Pmi(pmi::Server),
}

impl Job {
    pub(super) fn find(settings: &NodeBuilder, lookup: Lookup<'_>) -> Result<Option<Self>, Error> {
        let place = settings.rendezvous.as_deref().map(place::parse).transpose()?;
        let mut job = match (settings.rank, settings.size) {
            (Some(rank), Some(size)) => Self::from_settings(rank, size, place.as_ref()),
            (Some(_), None) => return Err(half("a rank and no size", "VERBCAST_SIZE")),
            (None, Some(_)) => return Err(half("a size and no rank", "VERBCAST_RANK")),
            (None, None) => match launchers::find(lookup)? {
                Some(job) => job,
                None if place.is_none() => return Ok(None),
                None => {
                    let missing = "VERBCAST_RANK and VERBCAST_SIZE";
                    return Err(half("a rendezvous and no rank", missing));
                }
            },
        };
        let Placement { rank, size, launcher, .. } = job.placement;
        if !(1..=MAX_MEMBERS).contains(&size) {
            return Err(Error::Invalid(format!(
                "the size from {launcher} is {size}, and must be from 1 to {MAX_MEMBERS}"
            )));
        }
        if rank.index() >= size {
            return Err(Error::Invalid(format!(
                "rank {rank} from {launcher} is out of range: a job of size {size} has ranks 0 to {}",
                size - 1
            )));
        }
        job.name = settings.job.clone().unwrap_or(job.name);
        job.site = place.map_or(job.site, Site::Set);
        Ok(Some(job))
    }

    fn from_settings(rank: Rank, size: usize, place: Option<&Address>) -> Self {
        let is_local = size == 1 || place.is_some_and(Address::is_loopback);
        let placement = Placement {
            rank,
            size,
            local_rank: is_local.then_some(rank.index()),
            local_size: is_local.then_some(size),
            launcher: Launcher::Settings,
        };
        let missing = "VERBCAST_RENDEZVOUS to the host:port where rank 0 is to listen";
        let site = Site::Known(Err(half("a rank and no rendezvous", missing)));
        Self { placement, name: String::new(), site }
    }
}

fn half(has: &str, missing: &str) -> Error {
    Error::Invalid(format!("this process has {has}; set {missing}"))
}
