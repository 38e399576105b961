//! A node's settings, from the caller or from `VERBCAST_*` variables.

use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use verbcast_fabric::{Config, Endpoint};
use verbcast_schedule::engine::{Distances, Settings, TICK, Tuning};

use crate::launch::{key_file, variable};
use crate::parse::{parse_fabric, parse_listen, parse_seconds, parse_size, parse_whole};
use crate::{Error, Fabric, Interfaces, Key, Node, Pool, Ports, Rank, Schedule};

/// The caller's value, or else that of the variable.
fn setting<T, E: Display>(
    given: Option<T>,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>, Error> {
    let name = format!("VERBCAST_{}", name.to_uppercase());
    match (given, variable(&name)) {
        (given @ Some(_), _) | (given, None) => Ok(given),
        (None, Some(text)) => {
            parse(&text).map(Some).map_err(|error| Error::Invalid(format!("{name}: {error}")))
        }
    }
}

macro_rules! settings {
    (@argument fabric $type:ty) => { impl Into<$type> };
    (@argument device $type:ty) => { impl Into<$type> };
    (@argument key_file $type:ty) => { impl Into<$type> };
    (@argument rank $type:ty) => { impl Into<$type> };
    (@argument rendezvous $type:ty) => { impl Into<$type> };
    (@argument host_name $type:ty) => { impl Into<$type> };
    (@argument job $type:ty) => { impl Into<$type> };
    (@argument $name:ident $type:ty) => { $type };
    ($($(#[$doc:meta])* $name:ident: $type:ty = $parse:expr,)*) => {
        /// The settings of a [`Node`]. One that is not set here is read from the variable of the
        /// same name, such as `VERBCAST_GID_INDEX` for [`gid_index`](Self::gid_index).
        #[derive(Clone, Debug, Default)]
        #[must_use]
        pub struct NodeBuilder {
            $(pub(crate) $name: Option<$type>,)*
        }

        impl NodeBuilder {
            $($(#[$doc])*
            pub fn $name(mut self, $name: settings!(@argument $name $type)) -> Self {
                self.$name = Some($name.into());
                self
            })*

            pub(crate) fn with_variables(self) -> Result<Self, Error> {
                let has_only_a_file = self.key.is_none() && self.key_file.is_some();
                let this = Self { $($name: setting(self.$name, stringify!($name), $parse)?,)* };
                // The caller's file goes before VERBCAST_KEY.
                Ok(if has_only_a_file { Self { key: None, ..this } } else { this })
            }
        }
    };
}

settings! {
    /// The job's key, which every member must hold. The default is the one in the
    /// [key file](Self::key_file).
    key: Key = FromStr::from_str,
    /// The file that holds the key, which only its owner may read. The default is
    /// `verbcast/key` in `$XDG_CONFIG_HOME`, or else in `~/.config`.
    key_file: PathBuf = FromStr::from_str,
    /// This process's rank in its [job](Self::join_job). The default is the launcher's.
    rank: Rank = |text| parse_whole(text).map(Rank),
    /// How many members the job has, up to 65,536. The default is the launcher's number.
    size: usize = parse_whole,
    /// The `host:port` where rank 0 listens for the job's other members. The default follows from
    /// the launcher's variables.
    rendezvous: String = FromStr::from_str,
    /// The job's name, which keeps out the members of other jobs that hold the same key. The
    /// default is the launcher's job ID, or else empty.
    job: String = FromStr::from_str,
    /// Where to listen, which becomes the node's address; `0.0.0.0` stands for all
    /// [`interfaces`](Self::interfaces), and port 0 for one of the [`ports`](Self::ports). The
    /// default is the loopback interface, which only this host can reach, unless the node has
    /// `interfaces` or a `host_name`, or its job spans hosts.
    listen: SocketAddr = parse_listen,
    /// The network interfaces to use, best first, such as `ib0` or `eth1,10.1.0.0/16`. The default
    /// is all that are up, fastest first.
    interfaces: Interfaces = FromStr::from_str,
    /// The TCP ports to choose from, such as `7400-7499`. By default the system chooses.
    ports: Ports = FromStr::from_str,
    /// The name or IP address that the node goes by in member lists, in place of the addresses of
    /// its interfaces.
    host_name: String = FromStr::from_str,
    /// The node's number on its host, by which nodes spread over equally good interfaces and RDMA
    /// ports. In a job the default is the launcher's number, or else the rank; otherwise it is 0.
    local_rank: usize = parse_whole,
    /// Forces every link onto one fabric, without falling back. With `None`, the default, each
    /// link picks its own.
    fabric: Option<Fabric> = parse_fabric,
    /// The RDMA device. A node that other hosts can reach does not start if it cannot use this
    /// one. The default is the best one that has an active port.
    device: String = FromStr::from_str,
    /// The RDMA device's port, from 1.
    ib_port: u8 = parse_whole,
    /// The index into the port's GID table. The default prefers RoCE v2 over IPv4.
    gid_index: u8 = parse_whole,
    /// The InfiniBand service level. The default is 0.
    service_level: u8 = parse_whole,
    /// The traffic class, which RoCE v2 sends as DSCP and ECN bits. The default is 0.
    traffic_class: u8 = parse_whole,
    /// The index into the port's partition key table. The default is 0.
    pkey_index: u16 = parse_whole,
    /// How long a peer may be silent before it counts as failed: at least 0.5 s, by default 10 s.
    heartbeat_timeout: Duration = parse_seconds,
    /// How long a join waits for the other members. The default is 60 s.
    join_timeout: Duration = parse_seconds,
    /// The most bytes of large messages that are taken in before the application asks for them;
    /// one group may use a quarter. As much again of freed buffers is kept for reuse. The default
    /// is 1 GiB.
    memory_budget: usize = parse_size,
    /// The longest payload of a message that the node sends or takes. A longer one from a peer
    /// fails the group before any memory is set aside. The default is this machine's memory.
    max_payload: usize = parse_size,
    /// The most bytes in the log of a [logged](Self::join_logged_job) group. Past it the oldest
    /// entries go. The default is 1 GiB.
    log_size: usize = parse_size,
    /// How many of a [logged](Self::join_logged_job) job's last ranks are spares. The default is 0.
    spares: usize = parse_whole,
    /// The plan for the broadcasts and multicasts of this node's groups.
    schedule: Schedule = FromStr::from_str,
    /// The block size for payloads above 8 KiB, from 1 byte to 64 MiB. By default it follows from
    /// the length and the number of members.
    block_size: usize = parse_size,
}

impl NodeBuilder {
    /// Starts the node: it listens, and has its background thread.
    pub fn build(self) -> Result<Node, Error> {
        let this = self.with_variables()?;
        let (settings, tuning) = this.settings()?;
        Node::start(this.bind(&settings)?, settings, tuning)
    }

    /// An endpoint with these settings and no node, for using [links](crate::fabric::Link) directly.
    pub fn endpoint(self) -> Result<Endpoint, Error> {
        let this = self.with_variables()?;
        let (settings, _) = this.settings()?;
        this.bind(&settings)
    }

    pub(crate) fn settings(&self) -> Result<(Settings, Tuning), Error> {
        let tuning = Tuning {
            schedule: self.schedule.unwrap_or_default(),
            block_bytes: self.block_size,
            stable: false,
        };
        tuning.check()?;
        let default = Settings::default();
        let heartbeat_timeout = self.heartbeat_timeout.unwrap_or(default.heartbeat_timeout);
        if heartbeat_timeout < 10 * TICK {
            return Err(Error::Invalid(format!(
                "the heartbeat timeout is {heartbeat_timeout:?}, and must be at least 0.5 s"
            )));
        }
        let settings = Settings {
            heartbeat_timeout,
            join_timeout: self.join_timeout.unwrap_or(default.join_timeout),
            memory_budget: self.memory_budget.unwrap_or(default.memory_budget),
            max_payload: self.max_payload.unwrap_or_else(Pool::longest),
            log_bytes: self.log_size.unwrap_or(default.log_bytes),
            cores: verbcast_fabric::allowed_cores(),
            distances: Distances::Measured,
        };
        Ok((settings, tuning))
    }

    pub(crate) fn bind(self, settings: &Settings) -> Result<Endpoint, Error> {
        let mut config = Config::new(self.find_key()?.ok_or_else(key_file::no_key)?);
        let is_public = self.interfaces.is_some() || self.host_name.is_some();
        config.listen = self.listen.unwrap_or(default_listen(is_public));
        config.interfaces = self.interfaces.unwrap_or_default();
        config.ports = self.ports.unwrap_or_default();
        config.host_name = self.host_name;
        config.local_rank = self.local_rank.unwrap_or_default();
        config.fabric = self.fabric.flatten();
        config.pool = Some(Pool::with_cache(settings.memory_budget)?);
        config.verbs.device = self.device;
        config.verbs.ib_port = self.ib_port;
        config.verbs.gid_index = self.gid_index;
        config.verbs.service_level = self.service_level.unwrap_or_default();
        config.verbs.traffic_class = self.traffic_class.unwrap_or_default();
        config.verbs.pkey_index = self.pkey_index.unwrap_or_default();
        Ok(Endpoint::bind(config)?)
    }
}

/// Any port, on all interfaces or on loopback.
pub(crate) fn default_listen(is_public: bool) -> SocketAddr {
    (if is_public { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST }, 0).into()
}
