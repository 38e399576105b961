//! From a TCP connection on which the key is proved to a link: version, identity, then the choice of fabric.

use std::fs;
use std::net::TcpStream;
use std::ops::RangeInclusive;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use socket2::SockRef;

use super::channel::{Channel, HANDSHAKE_TIME};
use super::interfaces::Network;
use super::key::random;
use super::peers::Peers;
#[cfg(feature = "verbs")]
use super::rails::Rails;
use super::{Address, Config, Key, Poller};
use crate::link::Gauge;
use crate::wire::{Burst, Pacer, shm, tcp};
use crate::{Error, Fabric, Link, Pool, Route};

/// The protocol versions that this build speaks.
pub(super) const VERSIONS: RangeInclusive<u16> = 8..=8;

/// What a node says about itself once the key is proved.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Hello {
    address: Address,
    /// Differs after a restart, where the address does not.
    incarnation: u64,
    /// Boot and network namespace: nodes with the same can share memory.
    host: Option<String>,
    host_name: String,
    /// The address that a dialler expects the listener to have, unless any will do.
    seeks: Option<Address>,
    forced: Option<Fabric>,
    /// Records are in the host's byte order.
    big_endian: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role<'a> {
    /// Unless it is `exact`, a dial is for whichever node listens there.
    Dialler {
        dialled: &'a Address,
        exact: bool,
    },
    Listener,
}

/// A connection to the right peer, which speaks a common version.
pub(super) struct Greeted {
    channel: Channel,
    dials: bool,
    /// Whether the dial was for whoever listens. Such a link only serves to meet.
    casual: bool,
    /// Its address is the one under which the link is known here.
    peer: Hello,
}

/// This node's side of every handshake.
pub(super) struct Handshake {
    pub(super) hello: Hello,
    pub(super) key: Key,
    pub(super) network: Network,
    gauge: Gauge,
    pub(super) pool: Pool,
    pub(super) poller: Arc<Poller>,
    pub(super) pacer: Arc<Pacer>,
    pub(super) peers: Peers,
    #[cfg(feature = "verbs")]
    rails: Result<Rails, String>,
}

impl Handshake {
    pub(super) fn new(config: Config, address: Address, network: Network) -> Result<Self, Error> {
        let unavailable =
            |fabric, reason: &str| Err(Error::Unavailable { fabric, reason: reason.into() });
        let (poller, pacer) = (Poller::new()?, Pacer::new(config.clock));
        let may_use_rdma = config.fabric.map_or(!address.is_loopback(), |it| it == Fabric::Verbs);
        // Whoever names a device or a port does not want TCP because of a typing error.
        let is_named = config.verbs.device.is_some() || config.verbs.ib_port.is_some();
        let needs_rdma = may_use_rdma && (config.fabric.is_some() || is_named);
        #[cfg(feature = "verbs")]
        let rails = match may_use_rdma {
            true => Rails::open(&config, needs_rdma, &poller),
            false => Err("the node does not use RDMA".into()),
        };
        #[cfg(not(feature = "verbs"))]
        let rails: Result<(), String> = Err(WITHOUT_VERBS.into());
        match (config.fabric, &rails) {
            (_, Err(reason)) if needs_rdma => return unavailable(Fabric::Verbs, reason),
            (Some(Fabric::Sim), _) => {
                return unavailable(Fabric::Sim, "only a simulation makes such links");
            }
            _ => {}
        }
        let hello = Hello {
            address,
            incarnation: u64::from_le_bytes(random()?),
            host: host(),
            host_name: rustix::system::uname().nodename().to_string_lossy().into(),
            seeks: None,
            forced: config.fabric,
            big_endian: cfg!(target_endian = "big"),
        };
        Ok(Self {
            hello,
            key: config.key,
            network,
            gauge: Gauge::default(),
            pool: config.pool.map_or_else(Pool::new, Ok)?,
            poller,
            pacer,
            peers: Peers::default(),
            #[cfg(feature = "verbs")]
            rails,
        })
    }

    pub(super) fn address(&self) -> &Address {
        &self.hello.address
    }

    pub(super) fn greet(&self, socket: TcpStream, role: Role<'_>) -> Result<Greeted, Error> {
        socket
            .set_nodelay(true)
            .and_then(|()| socket.set_nonblocking(false))
            .map_err(Error::on_socket)?;
        let from = Address::from(socket.peer_addr().or(Err(Error::Closed))?);
        let mut channel = Channel::new(socket);
        agree_on_version(&channel.swap(&VERSIONS)?)?;
        let mut hello = self.hello.clone();
        if let Role::Dialler { dialled, exact: true } = role {
            hello.seeks = Some(dialled.clone());
        }
        let mut peer = channel.swap(&hello)?;
        if peer.big_endian != hello.big_endian {
            return Err(Error::Incompatible("the peer has another byte order".into()));
        }
        for (dialler, listener) in [(&hello, &peer), (&peer, &hello)] {
            if let Some(dialled) = dialler.seeks.clone().filter(|it| *it != listener.address) {
                return Err(Error::WrongPeer { dialled, found: listener.address.clone() });
            }
        }
        match role {
            Role::Dialler { dialled, .. } => peer.address = dialled.clone(),
            // Callers on different hosts may well have the same loopback address.
            Role::Listener
                if peer.seeks.is_none() && peer.address.is_loopback() && !from.is_loopback() =>
            {
                peer.address = from
            }
            Role::Listener => {}
        }
        let casual = hello.seeks.is_none() && peer.seeks.is_none();
        Ok(Greeted { channel, dials: role != Role::Listener, casual, peer })
    }

    /// Returns `None` if the two nodes have, or are making, another link.
    pub(super) fn finish(&self, greeted: Greeted) -> Result<Option<(Address, Link)>, Error> {
        let Greeted { mut channel, dials, casual, peer } = greeted;
        let claim = if !dials {
            // When dials cross, that of the lower address wins.
            let claim = self.peers.claim(&peer.address, self.hello.address < peer.address);
            channel.send(&claim.is_some())?;
            // The dialler may have accepted another connection since it dialled. A link that
            // only this end made would look like the peer's death.
            if claim.is_some() && channel.receive()? { claim } else { None }
        } else if channel.receive()? {
            let claim = self.peers.claim(&peer.address, false);
            channel.send(&claim.is_some())?;
            claim
        } else {
            None
        };
        let Some(claim) = claim else { return Ok(None) };
        let mut link = self.link(channel, &peer, dials)?;
        if !casual && !self.shares_host(&peer) {
            self.gauge.tune(&mut link, dials, HANDSHAKE_TIME)?;
        }
        link.route.host.clone_from(&self.hello.host_name);
        link.route.peer_host = peer.host_name;
        tracing::debug!(target: crate::LOG, peer = %peer.address, peer.incarnation, route = %link.route, "linked");
        claim.made();
        link.keep(claim);
        Ok(Some((peer.address, link)))
    }

    /// Logs what the links have had to keep to themselves.
    pub(super) fn log_journals(&self) {
        #[cfg(feature = "verbs")]
        self.rails.iter().for_each(Rails::log_journals);
    }

    fn shares_host(&self, peer: &Hello) -> bool {
        peer.host.is_some() && peer.host == self.hello.host
    }

    fn link(&self, mut channel: Channel, peer: &Hello, dials: bool) -> Result<Link, Error> {
        let same_host = self.shares_host(peer);
        let forced = match (self.hello.forced, peer.forced) {
            (Some(fabric), Some(other)) if fabric != other => {
                return Err(Error::Unavailable {
                    fabric,
                    reason: format!("the peer is forced to {other}"),
                });
            }
            (mine, theirs) => mine.or(theirs),
        };
        match forced.unwrap_or(if same_host { Fabric::Shm } else { Fabric::Verbs }) {
            Fabric::Shm if same_host => return self.shm(channel, dials),
            Fabric::Verbs => match self.verbs(&mut channel, dials)? {
                Ok(link) => return Ok(link),
                Err(reason) if forced.is_some() => {
                    return Err(Error::Unavailable { fabric: Fabric::Verbs, reason });
                }
                Err(reason) if self.has_nic() => {
                    tracing::warn!(target: crate::LOG, peer = %peer.address, reason, "using TCP, not RDMA")
                }
                Err(_) => {}
            },
            Fabric::Tcp => {}
            fabric => {
                return Err(Error::Unavailable {
                    fabric,
                    reason: "the peer is on another host".into(),
                });
            }
        }
        let socket = channel.socket.into();
        let route = Route::of_socket(&socket, &self.network);
        let mut link = tcp::link(socket, &self.poller, Burst::new(&self.pacer))?;
        *link.route = route;
        Ok(link)
    }

    /// Moves to a Unix socket, which can pass files. Any local process can see its name, so the
    /// key is proved there too.
    fn shm(&self, mut channel: Channel, dials: bool) -> Result<Link, Error> {
        let address = |name: u128| SocketAddr::from_abstract_name(format!("verbcast-{name:032x}"));
        let (socket, name) = if !dials {
            let name = u128::from_le_bytes(random()?);
            let listener = address(name)
                .and_then(|it| UnixListener::bind_addr(&it))
                .map_err(Error::on_socket)?;
            SockRef::from(&listener)
                .set_read_timeout(Some(HANDSHAKE_TIME))
                .map_err(Error::on_socket)?;
            channel.send(&name)?;
            // Said once the dialler has connected; if it has died, this ends the wait at once.
            channel.receive::<()>()?;
            (listener.accept().map_err(Error::on_socket)?.0, name)
        } else {
            let name = channel.receive()?;
            let socket = address(name).and_then(|it| UnixStream::connect_addr(&it));
            let socket = socket.map_err(Error::on_socket)?;
            channel.send(&())?;
            (socket, name)
        };
        let mut local = Channel::new(socket);
        local.prove(&self.key, &name.to_string(), dials)?;
        shm::Offered::new(local.socket.into(), &self.pool)?.finish(Some(&self.poller))
    }
}

/// The inner error of `verbs` says why RDMA cannot be used; both ends then know it.
#[cfg(feature = "verbs")]
impl Handshake {
    fn has_nic(&self) -> bool {
        self.rails.is_ok()
    }

    fn verbs(&self, channel: &mut Channel, dials: bool) -> Result<Result<Link, String>, Error> {
        match Rails::agree(&self.rails, &self.network, channel, dials)? {
            Ok((nic, gid_index)) => crate::wire::verbs::link(
                nic,
                gid_index,
                channel,
                &self.poller,
                Burst::new(&self.pacer),
            ),
            Err(reason) => Ok(Err(reason)),
        }
    }
}

#[cfg(not(feature = "verbs"))]
const WITHOUT_VERBS: &str = "verbcast was built without its `verbs` feature";

#[cfg(not(feature = "verbs"))]
impl Handshake {
    fn has_nic(&self) -> bool {
        false
    }

    fn verbs(&self, channel: &mut Channel, _dials: bool) -> Result<Result<Link, String>, Error> {
        channel.swap(&Err::<(), _>(WITHOUT_VERBS.to_owned()))?.ok();
        Ok(Err(WITHOUT_VERBS.into()))
    }
}

/// The newest version that both ends speak.
fn agree_on_version(theirs: &RangeInclusive<u16>) -> Result<u16, Error> {
    let version = *VERSIONS.end().min(theirs.end());
    if VERSIONS.contains(&version) && theirs.contains(&version) {
        return Ok(version);
    }
    Err(Error::Incompatible(format!(
        "no common protocol version: this node speaks {VERSIONS:?}, the peer {theirs:?}"
    )))
}

fn host() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::read_link("/proc/thread-self/ns/net").ok()?;
    Some(format!("{} {}", boot.trim(), namespace.display()))
}

#[cfg(test)]
mod tests;
