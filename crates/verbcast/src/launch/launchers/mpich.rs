//! Hydra, the mpiexec of MPICH and Intel MPI.
//!
//! Its variables name neither the job nor rank 0's host. On one host, the proxy that started the
//! members stands for the job. Across hosts, rank 0 tells the others through [PMI](super::pmi).

use std::os::unix::process::parent_id;
use std::{fs, iter};

use super::{Job, Lookup, Site, host_name, number, place, placement, pmi, slurm};
use crate::{Error, Launcher};

/// A process that runs.
#[derive(Debug)]
pub(in crate::launch) struct Process {
    pub(super) id: u32,
    name: String,
    parent: u32,
    /// Tells it from earlier processes with its ID.
    start: u64,
}

impl Process {
    pub(super) fn find(id: u32) -> Option<Self> {
        let status = fs::read(format!("/proc/{id}/stat")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let (name, rest) = status.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<_> = rest.split_whitespace().collect();
        let (parent, start) = (fields.get(1)?.parse().ok()?, fields.get(19)?.parse().ok()?);
        Some(Self { id, name: name.into(), parent, start })
    }

    pub(super) fn label(&self) -> String {
        format!("{}-{}", self.id, self.start)
    }
}

pub(super) fn job(lookup: Lookup<'_>) -> Result<Option<Job>, Error> {
    let names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"];
    let is_hydra = lookup(names[2]).is_some();
    // `srun --mpi=pmi2` sets the first two as well.
    if !is_hydra && (lookup(names[0]).is_none() || slurm::step(lookup)?.is_some()) {
        return Ok(None);
    }
    let placement = placement(lookup, Launcher::Mpich, names)?;
    let ancestors = || iter::successors(Process::find(parent_id()), |it| Process::find(it.parent));
    let proxy = ancestors().find(|process| process.name == "hydra_pmi_proxy");
    let site = if placement.local_size == Some(placement.size) {
        let starter = proxy.or_else(|| ancestors().next());
        let label = starter.as_ref().map(Process::label).unwrap_or_default();
        Site::Known(Ok(place::on_loopback(&format!("mpiexec {label}"))))
    } else {
        // The name in mpiexec's list of hosts, which need not be the host's own.
        let names = ["MPIR_CVAR_CH3_INTERFACE_HOSTNAME", "PMI_HOSTNAME", "HYDRA_BSTRAP_LOCALHOST"];
        let is_reachable = |host: &String| place::at(host, 1).is_ok_and(|it| !it.is_loopback());
        let host =
            names.into_iter().filter_map(lookup).find(is_reachable).unwrap_or_else(host_name);
        Site::Pmi(pmi::Server { proxy, fd: number(lookup, "PMI_FD")?, host })
    };
    let name = lookup("I_MPI_HYDRA_UUID").map_or("mpiexec".into(), |id| format!("mpiexec {id}"));
    Ok(Some(Job { placement, name, site }))
}
