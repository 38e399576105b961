//! PyTorch's torchrun, and whatever else sets `RANK` and `WORLD_SIZE` as it does.

use super::{Job, Lookup, missing, number, place, placement};
use crate::{Error, Launcher};

pub(super) fn job(lookup: Lookup<'_>) -> Result<Option<Job>, Error> {
    let run = lookup("TORCHELASTIC_RUN_ID");
    // Batch scripts often export the size alone, and `RANK` alone could mean anything.
    if run.is_none() && (lookup("RANK").is_none() || lookup("WORLD_SIZE").is_none()) {
        return Ok(None);
    }
    let names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];
    let placement = placement(lookup, Launcher::Torchrun, names)?;
    // The run's ID is "none" by default, but no two jobs have their stores on one port.
    let store: Option<u16> = number(lookup, "MASTER_PORT")?;
    let mut name =
        format!("torchrun {} port {}", run.as_deref().unwrap_or("none"), store.unwrap_or(0));
    // Each host counts only the restarts that it caused, so across hosts the counts differ.
    if placement.local_size.is_none_or(|local| local == placement.size) {
        let restarts: u64 = number(lookup, "TORCHELASTIC_RESTART_COUNT")?.unwrap_or(0);
        name += &format!(" restart {restarts}");
    }
    Ok(Some(super::job(placement, name, |name| {
        let host =
            lookup("MASTER_ADDR").ok_or_else(|| missing(Launcher::Torchrun, "MASTER_ADDR"))?;
        let port = place::port_for(name);
        place::at(&host, port + u16::from(Some(port) == store))
    })))
}
