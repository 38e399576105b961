//! Which RDMA port each end of a link uses.
//!
//! A port's *rail* is its place among the host's ports. On hosts that are built alike, ports of one
//! rail are on one network, even where nothing in their addresses says so.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use verbcast_verbs::{GidEntry, GidKind};

use super::config::spread;
use super::interfaces::Network;
use super::{Channel, Poller};
use crate::wire::verbs::Nic;
use crate::{Config, Error};

/// A port offers its best GIDs only: a host of containers can have hundreds.
const GIDS_PER_PORT: usize = 8;
const MAX_SOURCES: usize = 256;

/// A node's RDMA ports, by rail.
pub(super) struct Rails {
    nics: Vec<Arc<Nic>>,
    local_rank: usize,
}

/// A port and one of its GIDs, from which a link could start.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Source {
    rail: usize,
    /// The port's place in its node's order of preference.
    turn: usize,
    rate_mbit_s: u32,
    entry: GidEntry,
    subnet: IpNet,
}

impl Rails {
    pub(super) fn open(
        config: &Config,
        forced: bool,
        poller: &Arc<Poller>,
    ) -> Result<Self, String> {
        Ok(Self {
            nics: Nic::open_all(&config.verbs, forced, poller)?,
            local_rank: config.local_rank,
        })
    }

    pub(super) fn log_journals(&self) {
        self.nics.iter().for_each(|nic| nic.journal.log());
    }

    /// This end's port and GID index. The inner error says why there are none; both ends know then.
    pub(super) fn agree<'a>(
        rails: &'a Result<Self, String>,
        network: &Network,
        channel: &mut Channel,
        dials: bool,
    ) -> Result<Result<(&'a Arc<Nic>, u8), String>, Error> {
        let rails = rails.as_ref().map_err(String::clone);
        let mine = rails.clone().and_then(|rails| rails.sources(network));
        let theirs = channel.swap(&mine)?.map_err(|reason| format!("at the peer, {reason}"));
        Ok(rails.and_then(|rails| {
            let (mine, theirs) = (mine?, theirs?);
            let chosen = if dials {
                pair(&mine, &theirs).map(|it| it.0)
            } else {
                pair(&theirs, &mine).map(|it| it.1)
            };
            let source = chosen.ok_or_else(|| {
                format!(
                    "no two ports are on one kind of network: this end has {}, and the peer {}",
                    describe(&mine),
                    describe(&theirs)
                )
            })?;
            Ok((&rails.nics[source.rail], source.entry.index))
        }))
    }

    /// What the ports can do now: one may have gone down, and its GIDs may have moved.
    fn sources(&self, network: &Network) -> Result<Vec<Source>, String> {
        let (mut ports, mut problems) = (Vec::new(), Vec::new());
        for (rail, nic) in self.nics.iter().enumerate() {
            let usable = nic.device.query_port().and_then(|port| {
                Ok((
                    rail,
                    port.rate_mbit_s,
                    port.source_gids(nic.device.name(), nic.connect.gid_index)?,
                ))
            });
            match usable {
                Ok(port) => ports.push(port),
                Err(problem) => problems.push(problem.to_string()),
            }
        }
        if ports.is_empty() {
            return Err(problems.join("; "));
        }
        spread(&mut ports, self.local_rank, |(_, rate_mbit_s, _)| *rate_mbit_s);
        let sources =
            ports.into_iter().enumerate().flat_map(|(turn, (rail, rate_mbit_s, gids))| {
                let source = move |entry| Source {
                    rail,
                    turn,
                    rate_mbit_s,
                    entry,
                    subnet: subnet(entry, network),
                };
                gids.into_iter().take(GIDS_PER_PORT).map(source)
            });
        Ok(sources.take(MAX_SOURCES).collect())
    }
}

/// On InfiniBand it is a GID's upper half, and on RoCE that of the port's interface. Where that is
/// in another network namespace, it is taken to have the usual size.
fn subnet(entry: GidEntry, network: &Network) -> IpNet {
    let ip = IpAddr::from(entry.gid.0).to_canonical();
    let usual = IpNet::new_assert(ip, if ip.is_ipv4() { 24 } else { 64 });
    network.holder(ip).filter(|_| entry.kind != GidKind::InfiniBand).map_or(usual, |it| it.net)
}

/// How sure it is that two sources reach each other; less is surer. `None` if they cannot.
fn doubt(a: &Source, b: &Source) -> Option<u8> {
    let [ip_a, ip_b] = [a, b].map(|source| source.subnet.addr());
    let near = a.subnet.contains(&ip_b) && b.subnet.contains(&ip_a);
    let routable = !a.entry.gid.is_link_local() && !b.entry.gid.is_link_local();
    let alike = a.entry.kind == b.entry.kind && ip_a.is_ipv4() == ip_b.is_ipv4();
    alike.then_some(match a.entry.kind {
        GidKind::InfiniBand if near => 0,
        GidKind::RoceV2 if routable => u8::from(!near),
        GidKind::RoceV1 | GidKind::RoceV2 if near => 2,
        _ => 3,
    })
}

/// The best two sources. Both ends call it with the same arguments, and so agree.
fn pair<'a>(dialler: &'a [Source], listener: &'a [Source]) -> Option<(&'a Source, &'a Source)> {
    let pairs = dialler.iter().flat_map(|a| listener.iter().map(move |b| (a, b)));
    let rank = |a: &Source, b: &Source| {
        let rate = Reverse(a.rate_mbit_s.min(b.rate_mbit_s));
        Some((doubt(a, b)?, rate, a.rail != b.rail, a.turn.saturating_add(b.turn)))
    };
    pairs.filter_map(|(a, b)| Some((rank(a, b)?, (a, b)))).min_by_key(|it| it.0).map(|it| it.1)
}

/// Each port's best GID.
fn describe(sources: &[Source]) -> String {
    let best = sources.chunk_by(|a, b| a.rail == b.rail).map(|port| port[0].entry);
    best.map(|entry| format!("{} ({})", entry.gid, entry.kind)).collect::<Vec<_>>().join(" and ")
}
