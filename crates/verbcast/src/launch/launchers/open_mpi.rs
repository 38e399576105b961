//! Open MPI's mpirun.
//!
//! Its variables do not say where rank 0 is, but they do say where mpirun is, and as a rule that is
//! the same host. Where it is not, rank 0 can tell, and its error ends the job.

use super::{Job, Lookup, host_name, no_rendezvous, place, placement};
use crate::{Error, Launcher, Rank};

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
    let namespace = lookup("PMIX_NAMESPACE").unwrap_or_default();
    let (name, mpirun) = match lookup("OMPI_MCA_orte_hnp_uri") {
        // Version 4 has only 16 bits of its own in the namespace, so mpirun's ports go with it.
        Some(uri) => {
            let is_here = lookup("OMPI_MCA_orte_local_daemon_uri").as_ref() == Some(&uri);
            (format!("mpirun {namespace} at {uri}"), Some((hosts_in_uri(&uri), is_here)))
        }
        None => {
            let here = lookup("PMIX_HOSTNAME").unwrap_or_else(host_name);
            let is_here = |host: &str| host.split('.').next() == here.split('.').next();
            let mpirun = host_in_namespace(&namespace).map(|host| (host.into(), is_here(host)));
            (format!("mpirun {namespace}"), mpirun)
        }
    };
    let is_first = placement.rank == Rank(0);
    Ok(Some(super::job(placement, name, |name| {
        let host = mpirun.filter(|(_, is_here)| *is_here || !is_first);
        let place = host.and_then(|(host, _)| place::at(&host, place::port_for(name)).ok());
        place.ok_or_else(|| {
            no_rendezvous("rank 0 is not known to be on mpirun's host", "-x VERBCAST_RENDEZVOUS=")
        })
    })))
}

/// The addresses in `7.0;tcp://192.0.2.1,198.51.100.1:5000;tcp6://[2001:db8::1]:5001`.
fn hosts_in_uri(uri: &str) -> String {
    let lists = uri.split(';').filter_map(|way| Some(way.split_once("://")?.1.rsplit_once(':')?.0));
    let ips = lists.flat_map(|list| list.split(',')).map(|ip| ip.trim_matches(['[', ']']));
    // An address holds 16.
    let hosts = ips.take(16).map(|ip| if ip.contains(':') { format!("[{ip}]") } else { ip.into() });
    hosts.collect::<Vec<_>>().join("+")
}

/// The host in version 5's `prterun-HOST-PID@1`.
fn host_in_namespace(namespace: &str) -> Option<&str> {
    Some(namespace.split_once('-')?.1.rsplit_once('-')?.0)
}
