//! Where a node listens.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Error;

pub(super) const MAX_PLACES: usize = 16;
const MAX_TEXT_BYTES: usize = 1024;
const LOCALHOST: &str = "localhost";

/// Where a node can be reached, and its identity in a member list.
///
/// It prints, parses and serialises as text: `192.0.2.1:7400`, `[2001:db8::1]:7400`, `node7:7400`,
/// or up to 16 interfaces with the best first, as in `192.0.2.1+198.51.100.1:7400`. The scope of
/// `[fe80::1%eth0]:7400` is accepted and dropped, since it means nothing on another host: a dial
/// tries each link. A node that listens on a fixed port has the same address after a restart.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Address {
    places: Arc<[Place]>,
    port: u16,
}

/// One way to a host.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Place {
    Ip(IpAddr),
    /// In lower case.
    Name(Box<str>),
}

/// What the addresses of one host's nodes have in common: its name, or its set of IP addresses.
/// All loopback addresses are the host `localhost`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host(Arc<str>);

impl Address {
    /// There are from 1 to [`MAX_PLACES`] places.
    pub(super) fn new(places: impl IntoIterator<Item = Place>, port: u16) -> Self {
        Self { places: places.into_iter().collect(), port }
    }

    /// The node's host. It follows from the address alone, so all members agree on it.
    pub fn host(&self) -> Host {
        let text =
            |place: &Place| if place.is_loopback() { LOCALHOST.into() } else { place.to_string() };
        let places: BTreeSet<String> = self.places.iter().map(text).collect();
        Host(Vec::from_iter(places).join("+").into())
    }

    /// The TCP port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Whether only its own host can reach it.
    pub fn is_loopback(&self) -> bool {
        self.places.iter().all(Place::is_loopback)
    }

    pub(super) fn has_name(&self) -> bool {
        self.places.iter().any(|place| matches!(place, Place::Name(_)))
    }

    /// Every IP address, in order. It may block on a name server.
    pub(super) fn resolve(&self) -> Result<Vec<IpAddr>, Error> {
        let (mut ips, mut failure) = (Vec::new(), None);
        for place in self.places.iter() {
            match place {
                Place::Ip(ip) => ips.push(*ip),
                Place::Name(name) => match (&**name, self.port).to_socket_addrs() {
                    Ok(found) => ips.extend(found.map(|socket| socket.ip().to_canonical())),
                    Err(error) => failure = Some(Error::during(format!("find {name}"))(error)),
                },
            }
        }
        failure.filter(|_| ips.is_empty()).map_or(Ok(ips), Err)
    }
}

impl Place {
    fn is_loopback(&self) -> bool {
        match self {
            Self::Ip(ip) => ip.is_loopback(),
            Self::Name(name) => &**name == LOCALHOST,
        }
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        if let Some(inner) = text.strip_prefix('[') {
            let inner = inner.strip_suffix(']')?;
            let ip: Ipv6Addr =
                inner.split_once('%').map_or(inner, |(ip, _scope)| ip).parse().ok()?;
            return Some(Self::Ip(ip.to_canonical()));
        }
        if let Ok(ip) = text.parse() {
            return Some(Self::Ip(IpAddr::V4(ip)));
        }
        let name = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Digits and dots alone are a mistyped IP address.
        let is_name = name.len() <= 253
            && name.split('.').all(is_label)
            && name.bytes().any(|byte| !byte.is_ascii_digit() && byte != b'.');
        is_name.then(|| Self::Name(name.to_ascii_lowercase().into()))
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        Self::new([Place::Ip(socket.ip().to_canonical())], socket.port())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(IpAddr::V4(ip)) => write!(f, "{ip}"),
            Self::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]"),
            Self::Name(name) => f.write_str(name),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places: Vec<_> = self.places.iter().map(Place::to_string).collect();
        f.pad(&format!("{}:{}", places.join("+"), self.port))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({self})")
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let check = |text: &str| {
            if text.len() > MAX_TEXT_BYTES || text.split('+').count() > MAX_PLACES {
                return Err(Error::Invalid(format!(
                    "an address has at most {MAX_TEXT_BYTES} bytes and {MAX_PLACES} interfaces"
                )));
            }
            Ok(())
        };
        check(text)?;
        let parse = || {
            let (places, port) = text.rsplit_once(':')?;
            let places = places.split('+').map(Place::parse).collect::<Option<_>>()?;
            Some(Self { places, port: port.trim().parse().ok()? })
        };
        let address = parse().ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is not an address such as 192.0.2.1:7400, [2001:db8::1]:7400 or node7:7400"
            ))
        })?;
        // Peers parse what it prints, which can be longer.
        check(&address.to_string()).map(|()| address)
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl TryFrom<String> for Address {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}
