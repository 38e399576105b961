//! An endpoint's settings.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Instant;

use crate::{Fabric, Interfaces, Key, Pool, Ports};

/// How to make an [`Endpoint`](crate::Endpoint).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The job's key.
    pub key: Key,
    /// Where to listen; by default a free port on the loopback interface. An unspecified IP
    /// address, `0.0.0.0` or `::`, means all of `interfaces`, and port 0 one of `ports`.
    pub listen: SocketAddr,
    /// The interfaces to listen on if `listen` names none, and those to dial through first.
    pub interfaces: Interfaces,
    /// The ports to choose from if `listen` names none.
    pub ports: Ports,
    /// The host name or IP address that the node goes by. Its address is then this and its port.
    pub host_name: Option<String>,
    /// The node's number on its host. Nodes spread over equally good interfaces and RDMA ports by it.
    pub local_rank: usize,
    /// The fabric of every link. By default each link picks its own.
    pub fabric: Option<Fabric>,
    /// The pool that peers on this host can map; by default a new one.
    pub pool: Option<Pool>,
    /// Settings for RDMA.
    pub verbs: VerbsConfig,
    /// What tells links how quickly messages follow each other.
    #[doc(hidden)]
    pub clock: fn() -> Instant,
}

/// Which RDMA port to use, and how. What is not set is chosen from the ports that are up.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct VerbsConfig {
    /// The device, such as `mlx5_0`. An endpoint that may use RDMA fails if it cannot use this one.
    pub device: Option<String>,
    /// The device's port, from 1.
    pub ib_port: Option<u8>,
    /// The index into the port's GID table.
    pub gid_index: Option<u8>,
    /// The InfiniBand service level.
    pub service_level: u8,
    /// The traffic class, which RoCE v2 sends as DSCP and ECN bits.
    pub traffic_class: u8,
    /// The index into the port's partition key table.
    pub pkey_index: u16,
    /// The library to use in place of the system's.
    #[cfg(feature = "verbs")]
    #[doc(hidden)]
    pub library: Option<verbcast_verbs::Library>,
}

impl Config {
    /// The defaults, with this key.
    pub fn new(key: Key) -> Self {
        Self {
            key,
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            interfaces: Interfaces::default(),
            ports: Ports::default(),
            host_name: None,
            local_rank: 0,
            fabric: None,
            pool: None,
            verbs: VerbsConfig::default(),
            clock: Instant::now,
        }
    }
}

/// Turns each run of equally good things, so that each local rank starts at another.
pub(super) fn spread<T, K: PartialEq>(
    sorted: &mut [T],
    local_rank: usize,
    worth: impl Fn(&T) -> K,
) {
    for equals in sorted.chunk_by_mut(|a, b| worth(a) == worth(b)) {
        equals.rotate_left(local_rank % equals.len());
    }
}
