//! The node's settings as flags. One that is not given is read from its `VERBCAST_*` variable.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use verbcast::{
    Error, Fabric, Interfaces, Key, Node, NodeBuilder, Ports, Schedule, parse_seconds, parse_size,
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum FabricChoice {
    Auto,
    Verbs,
    Shm,
    Tcp,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Node settings (each is also a VERBCAST_* variable)")]
pub struct Settings {
    /// This member's rank in its job, from 0; it goes with --size [default: the launcher's]
    #[arg(long)]
    pub rank: Option<u32>,
    /// Where rank 0 listens for the job's other members [default: from the launcher]
    #[arg(long, value_name = "HOST:PORT")]
    rendezvous: Option<String>,
    /// The job's name, which keeps out the members of other jobs [default: the launcher's]
    #[arg(long, value_name = "NAME")]
    pub job: Option<String>,
    /// The file that holds the job's key [default: the one that `verbcast key` writes]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// The network interfaces to use, best first, such as ib0 or eth1,10.1.0.0/16 [default: all]
    #[arg(long, value_name = "LIST")]
    interfaces: Option<Interfaces>,
    /// The TCP ports to choose from, such as 7400-7499 [default: any]
    #[arg(long, value_name = "RANGE")]
    ports: Option<Ports>,
    /// The name or address that others dial this member by [default: its interfaces' addresses]
    #[arg(long, value_name = "NAME")]
    host_name: Option<String>,
    /// This member's number on its host, to spread members over ports [default: the launcher's]
    #[arg(long, value_name = "N")]
    local_rank: Option<usize>,
    /// What carries the links; a forced fabric never falls back [default: auto]
    #[arg(long, ignore_case = true)]
    fabric: Option<FabricChoice>,
    /// auto, sequential, chain, tree or binomial [default: auto]
    #[arg(long, value_name = "NAME")]
    schedule: Option<Schedule>,
    /// The block size for payloads above 8 KiB [default: from length and members]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    block_size: Option<usize>,
    /// The RDMA device; implies --fabric verbs
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// The RDMA device's port, from 1
    #[arg(short, long, value_name = "PORT", value_parser = clap::value_parser!(u8).range(1..))]
    ib_port: Option<u8>,
    /// The index into the port's GID table; implies --fabric verbs
    #[arg(short = 'x', long, value_name = "INDEX")]
    gid_index: Option<u8>,
    /// The InfiniBand service level [default: 0]
    #[arg(short = 'S', long, value_name = "LEVEL", value_parser = clap::value_parser!(u8).range(..16))]
    service_level: Option<u8>,
    /// The traffic class [default: 0]
    #[arg(long, value_name = "CLASS")]
    traffic_class: Option<u8>,
    /// The index into the port's partition key table [default: 0]
    #[arg(long, value_name = "INDEX")]
    pkey_index: Option<u16>,
    /// How long a member may be silent [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub heartbeat_timeout: Option<Duration>,
    /// How long to wait for the other members [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub join_timeout: Option<Duration>,
    /// The most bytes of messages taken in ahead of the reader [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory_budget: Option<usize>,
    /// The longest payload of a message [default: this machine's memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_payload: Option<usize>,
    /// The most bytes in the log of --logged [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    log_size: Option<usize>,
}

impl Settings {
    fn implies_verbs(&self) -> bool {
        self.device.is_some() || self.gid_index.is_some()
    }

    pub fn check(&self) -> Result<(), String> {
        if self.implies_verbs()
            && matches!(self.fabric, Some(FabricChoice::Shm | FabricChoice::Tcp))
        {
            return Err(
                "--device and --gid-index imply --fabric verbs; drop them, or the other fabric"
                    .into(),
            );
        }
        // The library knows the limits, and reads the variables. Members report its other errors.
        match Key::generate().map(|key| self.builder().key(key).endpoint()) {
            Ok(Err(Error::Invalid(mistake))) => Err(mistake),
            _ => Ok(()),
        }
    }

    /// The flags on which the members of a group must agree, with their values in words.
    pub fn shared(&self) -> Vec<(String, String)> {
        let variable = |name| env::var(name).unwrap_or_default();
        let schedule = self.schedule.or(variable("VERBCAST_SCHEDULE").trim().parse().ok());
        let block_size = self.block_size.or(parse_size(&variable("VERBCAST_BLOCK_SIZE")).ok());
        vec![
            ("--schedule".into(), schedule.unwrap_or_default().to_string()),
            ("--block-size".into(), block_size.map_or("none".into(), |bytes| bytes.to_string())),
        ]
    }

    /// All but `size` and `listen`, whose flags have a second meaning.
    pub fn builder(&self) -> NodeBuilder {
        let fabric = if self.implies_verbs() { Some(FabricChoice::Verbs) } else { self.fabric };
        let mut builder = match fabric {
            None => Node::builder(),
            Some(FabricChoice::Auto) => Node::builder().fabric(None),
            Some(FabricChoice::Verbs) => Node::builder().fabric(Fabric::Verbs),
            Some(FabricChoice::Shm) => Node::builder().fabric(Fabric::Shm),
            Some(FabricChoice::Tcp) => Node::builder().fabric(Fabric::Tcp),
        };
        macro_rules! pass_on {
            ($($name:ident),*) => {$(
                if let Some(value) = &self.$name {
                    builder = builder.$name(value.to_owned());
                }
            )*};
        }
        pass_on!(
            schedule,
            block_size,
            device,
            ib_port,
            gid_index,
            service_level,
            traffic_class,
            pkey_index
        );
        pass_on!(heartbeat_timeout, join_timeout, memory_budget, max_payload, log_size);
        pass_on!(rank, rendezvous, job, key_file, interfaces, ports, host_name, local_rank);
        builder
    }
}
