//! The command line, and the role that it gives this process.

use std::env;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use verbcast::{NodeBuilder, parse_size};

use super::output::Format;
use super::work::{Buffers, Op, Work, parse_sizes};
use crate::plot;
use crate::settings::Settings;

/// How many members a local group has by default.
const FEW_MEMBERS: u16 = 2;
/// perftest's port.
const PORT: u16 = 18515;
/// A server waits for a person to start the client.
const SERVER_PATIENCE: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    work: Work,
    /// For write and latency: the name or address of the host that runs --listen
    #[arg(conflicts_with_all = ["members", "rank", "rendezvous", "pattern"])]
    host: Option<String>,
    /// Alone, for write and latency: waits for a client, whose flags then apply. With an address: the setting
    #[arg(long, value_name = "ADDRESS", conflicts_with = "members", value_parser = parse_listen)]
    listen: Option<Option<SocketAddr>>,
    /// The TCP port at which client and server meet [default: 18515]
    #[arg(short, long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// How many local processes to start [default: 2, unless this process is a member of a job]
    #[arg(long, value_name = "N", conflicts_with_all = ["rank", "rendezvous"], value_parser = clap::value_parser!(u16).range(1..=1024))]
    members: Option<u16>,
    /// Beside --rank, how many members the job has. Otherwise the same as --sizes, as in perftest
    #[arg(long, value_name = "N")]
    size: Option<String>,
    #[arg(long, default_value = "table", ignore_case = true)]
    pub format: Format,
    /// Also draws bandwidth against size
    #[arg(long, value_name = "FILE.svg", value_parser = plot::parse_path)]
    pub plot: Option<PathBuf>,
    /// This process is one of those that --members starts.
    #[arg(long, hide = true)]
    pub supervised: bool,
    /// This process is a member in one trial of `recover`, with payloads of this size.
    #[arg(long, hide = true, requires = "supervised")]
    pub recovering: Option<usize>,
    #[command(flatten)]
    pub settings: Settings,
}

pub enum Role {
    /// It starts this many local members.
    Supervisor(u16),
    Member(NodeBuilder),
    /// With where it waits.
    Server(NodeBuilder, String),
    Client(NodeBuilder),
}

fn parse_listen(text: &str) -> Result<SocketAddr, String> {
    verbcast::parse_listen(text).map_err(|error| format!("{error}; or put --listen after OP"))
}

/// A name, an IPv4 address or an IPv6 address, with its own port if it has one.
fn with_port(host: &str, port: u16) -> String {
    let host = host.trim();
    match host.trim_matches(['[', ']']).parse::<Ipv6Addr>() {
        Ok(ip) => format!("[{ip}]:{port}"),
        Err(_) if host.contains(':') => host.into(),
        Err(_) => format!("{host}:{port}"),
    }
}

impl Args {
    /// Finds the mistakes that no single flag shows.
    pub fn check(&self) -> Result<(), String> {
        self.resolve()?;
        if self.supervised { Ok(()) } else { self.settings.check() }
    }

    pub fn resolve(&self) -> Result<(Work, Role), String> {
        let (mut work, mut node) = (self.work.clone(), self.settings.builder());
        match &self.size {
            None => {}
            Some(size) if self.settings.rank.is_some() => {
                node = node.size(size.trim().parse().map_err(|_| {
                    format!("beside --rank, --size is the number of members; use --sizes {size}")
                })?);
            }
            Some(_) if work.sizes.is_some() || work.all => {
                return Err("without --rank, --size is the payload's size, as --sizes and --all \
                            are; give one of them, or --rank too"
                    .into());
            }
            Some(sizes) => work.sizes = Some(parse_sizes(sizes).map_err(|it| it.to_string())?),
        }
        // After `-s 4 KiB` or `-s 4k 8k`, the last word stands where the host does.
        if let (Some(word), Some(_)) = (&self.host, &work.sizes)
            && word.len() > 1
            && parse_size(&format!("1{word}")).is_ok()
            && word.ends_with(char::is_alphabetic)
        {
            return Err(format!(
                "{word:?} is taken for a host; write sizes without spaces, as in 4KiB,8KiB, or the \
                 host with its port"
            ));
        }
        let (role, members) = self.role(node)?;
        let meets = matches!(role, Role::Server(..) | Role::Client(_));
        if meets && !work.is_bare() {
            return Err("HOST and --listen pair two hosts for write or latency; the members of a \
                        group take --rank, --size and --rendezvous"
                .into());
        } else if !meets && self.port.is_some() {
            return Err("--port is where a client meets a server; give HOST or --listen too".into());
        }
        work.check(members)?;
        if work.op == Op::Recover && self.recovering.is_none() {
            self.check_recover(&role)?;
        }
        Ok((work, role))
    }

    fn check_recover(&self, role: &Role) -> Result<(), String> {
        let Work { buffers, touch, one_at_a_time, min_gbit_s, .. } = self.work;
        let has_method = buffers == Buffers::Plain || touch || one_at_a_time;
        Err(if !matches!(role, Role::Supervisor(3..)) {
            "recover kills a local member, and a majority must be left; give --members 3 or more"
        } else if has_method || min_gbit_s.is_some() || self.plot.is_some() {
            "recover has no bandwidth; drop --buffers, --touch, --one-at-a-time, --min-gbit-s and --plot"
        } else {
            return Ok(());
        }
        .into())
    }

    /// With how many members there are.
    fn role(&self, mut node: NodeBuilder) -> Result<(Role, usize), String> {
        let (port, address) = (self.port.unwrap_or(PORT), self.listen.flatten());
        // Two launchers would give two names.
        let job = self.settings.job.clone().unwrap_or("bench".into());
        let end = |node: NodeBuilder, rank: u32, host: &str| {
            let node = node.rank(rank).size(2).job(&job).rendezvous(with_port(host, port));
            node.placement().map(|_| node).map_err(|error| error.to_string())
        };
        if let (Some(members), false) = (self.members, self.supervised) {
            return Ok((Role::Supervisor(members), members.into()));
        }
        if self.listen == Some(None) && (self.host.is_some() || self.settings.rank.is_some()) {
            return Err("--listen makes this the server; drop HOST and --rank".into());
        }
        let listening = address.into_iter().fold(node.clone(), NodeBuilder::listen);
        if let Some(host) = &self.host {
            return Ok((Role::Client(end(listening, 1, host)?), 2));
        }
        if self.listen != Some(None) {
            match listening.placement() {
                Ok(Some(placement)) => return Ok((Role::Member(listening), placement.size)),
                Ok(None) if address.is_some() => {}
                Ok(None) => return Ok((Role::Supervisor(FEW_MEMBERS), FEW_MEMBERS.into())),
                Err(error) if self.size.is_some() && self.settings.rank.is_none() => {
                    return Err(format!("{error} (without --rank, --size is the payload's size)"));
                }
                Err(error) => return Err(error.to_string()),
            }
        }
        if self.settings.join_timeout.is_none() && env::var_os("VERBCAST_JOIN_TIMEOUT").is_none() {
            node = node.join_timeout(SERVER_PATIENCE);
        }
        let host = match address.filter(|it| !it.ip().is_unspecified()) {
            // A name stands for all interfaces.
            None => rustix::system::uname().nodename().to_string_lossy().into_owned(),
            Some(address) => {
                node = node.listen((address.ip(), 0).into());
                address.ip().to_string()
            }
        };
        let port = address.map(|it| it.port()).filter(|&port| port != 0).unwrap_or(port);
        let place = with_port(&host, port);
        Ok((Role::Server(end(node, 0, &place)?, place), 2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_a_name_or_an_address_with_or_without_a_port() {
        for (host, expected) in [
            (" node1 ", "node1:7"),
            ("node1:8", "node1:8"),
            ("192.0.2.1", "192.0.2.1:7"),
            ("2001:db8::1", "[2001:db8::1]:7"),
            ("[2001:db8::1]", "[2001:db8::1]:7"),
            ("[2001:db8::1]:8", "[2001:db8::1]:8"),
        ] {
            assert_eq!(with_port(host, 7), expected);
        }
    }
}
