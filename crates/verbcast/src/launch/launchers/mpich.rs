//! Hydra, the mpiexec of MPICH and Intel MPI.

use super::{Job, Lookup, no_rendezvous, placement, slurm};
use crate::{Error, Launcher};

pub(super) fn job(lookup: Lookup<'_>) -> Result<Option<Job>, Error> {
    let names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"];
    // `srun --mpi=pmi2` sets the first two as well.
    if lookup(names[0]).is_none() || (lookup(names[2]).is_none() && slurm::step(lookup)?.is_some())
    {
        return Ok(None);
    }
    let placement = placement(lookup, Launcher::Mpich, names)?;
    Ok(super::job(placement, "mpiexec".into(), |_| {
        Err(no_rendezvous(Launcher::Mpich, "-genv VERBCAST_RENDEZVOUS "))
    }))
}
