//! The sockets that a node listens on, and its one port.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::{fmt, iter};

use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use super::address::Place;
use super::interfaces::Network;
use crate::{Address, Config, Error};

const BACKLOG: i32 = 4096;
/// A port that the system finds free on one IP address may be taken on the next.
const FREE_PORT_TRIES: usize = 64;

/// The TCP ports that a node may listen on; it takes the first that is free, and needs no other.
///
/// As text it is `7400-7499` or `7400`. The default, `0`, leaves the choice to the system.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ports(RangeInclusive<u16>);

impl Ports {
    /// Refuses a range that is empty, or has port 0 beside others.
    pub fn new(range: RangeInclusive<u16>) -> Result<Self, Error> {
        match range.start() == range.end() || (1..*range.end()).contains(range.start()) {
            true => Ok(Self(range)),
            false => Err(Error::Invalid(format!("{range:?} is not a range of ports"))),
        }
    }

    /// The first port and the last.
    pub fn range(&self) -> RangeInclusive<u16> {
        self.0.clone()
    }
}

impl Default for Ports {
    fn default() -> Self {
        Self(0..=0)
    }
}

impl FromStr for Ports {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (first, last) = text.split_once(['-', '–', ':']).unwrap_or((text, text));
        let ends = first.trim().parse().ok().zip(last.trim().parse().ok());
        ends.and_then(|(first, last)| Self::new(first..=last).ok()).ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is not a port or a range of ports such as 7400 or 7400-7499"
            ))
        })
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.clone().into_inner() {
            (first, last) if first == last => first.fmt(f),
            (first, last) => f.pad(&format!("{first}-{last}")),
        }
    }
}

/// Non-blocking listeners on one port, and the address that leads to them.
pub(super) fn listen(
    config: &Config,
    network: &Network,
) -> Result<(Vec<TcpListener>, Address), Error> {
    let ip = config.listen.ip().to_canonical();
    let (mut places, sockets): (Vec<_>, Vec<_>) = if !ip.is_unspecified() {
        let socket = network.holder(ip).map_or(config.listen, |it| it.socket(ip, 0));
        (vec![Place::Ip(ip)], vec![socket])
    } else {
        let listed = network.listed(config.local_rank)?.into_iter();
        let (places, sockets) =
            listed.map(|it| (Place::Ip(it.net.addr()), it.socket(it.net.addr(), 0))).unzip();
        let anywhere = vec![(Ipv4Addr::UNSPECIFIED, 0).into(), (Ipv6Addr::UNSPECIFIED, 0).into()];
        (places, if config.interfaces.is_all() { anywhere } else { sockets })
    };
    if let Some(name) = &config.host_name {
        let place = name.trim().parse().ok().map(Place::Ip).or_else(|| Place::parse(name));
        places =
            vec![place.ok_or_else(|| {
                Error::Invalid(format!("{name:?} is not a host name such as node7"))
            })?];
    }
    let ports = match config.listen.port() {
        0 => config.ports.clone(),
        port => Ports(port..=port),
    };
    let tries = if ports == Ports::default() { FREE_PORT_TRIES } else { 1 };
    for port in iter::repeat_n(ports.0.clone(), tries).flatten() {
        match bind_all(&sockets, port, network) {
            Ok((listeners, port)) => return Ok((listeners, Address::new(places, port))),
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            Err(error) if error.kind() == ErrorKind::AddrNotAvailable => {
                return Err(Error::Invalid(format!(
                    "cannot listen on {ip}, which is no address of this host; give one that is, \
                     or 0.0.0.0 for all"
                )));
            }
            Err(error) => {
                return Err(Error::during(format!("listen on {}", SocketAddr::new(ip, port)))(
                    error,
                ));
            }
        }
    }
    let reason = match ports.0.len() {
        1 => "the port is in use; choose another",
        _ => "all of these ports are in use; each node on a host needs one, so widen the range",
    };
    Err(Error::System {
        action: format!("listen on {}:{ports}", Place::Ip(ip)),
        reason: reason.into(),
    })
}

fn bind_all(
    sockets: &[SocketAddr],
    mut port: u16,
    network: &Network,
) -> io::Result<(Vec<TcpListener>, u16)> {
    let mut listeners = Vec::new();
    for mut address in sockets.iter().copied() {
        let socket =
            match Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None) {
                // A host without IPv6 has no such interface to listen on.
                Err(error)
                    if address.ip().is_unspecified()
                        && Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT) =>
                {
                    continue;
                }
                socket => socket?,
            };
        socket.set_reuse_address(true)?;
        if address.ip() == Ipv6Addr::UNSPECIFIED {
            socket.set_only_v6(true)?;
        } else if address.is_ipv6() && network.holder(address.ip()).is_some() {
            // Or an address that is still being checked for duplicates is refused.
            socket.set_freebind_v6(true)?;
        }
        address.set_port(port);
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let listener = TcpListener::from(socket);
        port = listener.local_addr()?.port();
        listeners.push(listener);
    }
    Ok((listeners, port))
}
