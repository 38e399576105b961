//! Open MPI's mpirun.

use super::{Job, Lookup, no_rendezvous, placement};
use crate::{Error, Launcher};

pub(super) fn job(lookup: Lookup<'_>) -> Result<Option<Job>, Error> {
    let names = [
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ];
    if lookup(names[0]).is_none() {
        return Ok(None);
    }
    let placement = placement(lookup, Launcher::OpenMpi, names)?;
    let name = format!("mpirun {}", lookup("PMIX_NAMESPACE").unwrap_or_default());
    Ok(super::job(placement, name, |_| {
        Err(no_rendezvous(Launcher::OpenMpi, "-x VERBCAST_RENDEZVOUS="))
    }))
}
