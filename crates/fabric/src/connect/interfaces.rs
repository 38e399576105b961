//! The host's network interfaces: which to listen on, and which way to dial first.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::str::FromStr;
use std::{fmt, fs};

use if_addrs::IfAddr;
use ipnet::IpNet;

use super::address::MAX_PLACES;
use super::config::spread;
use crate::{Address, Error};

/// Which network interfaces to use, best first. The default is all of them, fastest first.
///
/// As text it is a list of names, IP addresses and subnets, such as `ib0` or `eth1,10.1.0.0/16`.
/// Entries that match nothing are passed over, so that one list can serve different hosts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interfaces(Vec<Choice>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Choice {
    Name(String),
    Subnet(IpNet),
}

impl Interfaces {
    /// Whether this is the default, which leaves no interface out.
    pub(super) fn is_all(&self) -> bool {
        self.0.is_empty()
    }

    fn position(&self, interface: &Interface) -> Option<usize> {
        self.0.iter().position(|choice| match choice {
            Choice::Name(name) => *name == interface.name,
            Choice::Subnet(subnet) => subnet.contains(&interface.net.addr()),
        })
    }
}

impl FromStr for Interfaces {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let choice = |word: &str| {
            let ip = word.trim_matches(['[', ']']).parse::<IpAddr>();
            if let Ok(subnet) = ip.map(IpNet::from).or_else(|_| word.parse()) {
                Ok(Choice::Subnet(subnet))
            } else if word.len() < 16 && !word.contains('/') {
                Ok(Choice::Name(word.into()))
            } else {
                Err(Error::Invalid(format!(
                    "{word:?} is not an interface, IP address or subnet such as eth0 or 10.1.0.0/16"
                )))
            }
        };
        let words = text.split(|c: char| c == ',' || c.is_whitespace());
        words.filter(|word| !word.is_empty()).map(choice).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Interfaces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |choice: &Choice| match choice {
            Choice::Name(name) => name.clone(),
            Choice::Subnet(subnet) => subnet.to_string(),
        };
        f.pad(&self.0.iter().map(text).collect::<Vec<_>>().join(","))
    }
}

/// One IP address of an interface.
#[derive(Clone)]
pub(super) struct Interface {
    pub(super) name: String,
    pub(super) net: IpNet,
    index: u32,
    is_up: bool,
    /// 0 if the driver does not say.
    speed_mbit_s: u32,
}

/// The host's interfaces when the endpoint was made, and the caller's choice among them.
#[derive(Default)]
pub(super) struct Network {
    all: Vec<Interface>,
    chosen: Interfaces,
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl Interface {
    /// `ip` as reached through this interface.
    pub(super) fn socket(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip {
            IpAddr::V6(v6) if is_link_local(ip) => {
                SocketAddrV6::new(v6, port, 0, self.index).into()
            }
            _ => (ip, port).into(),
        }
    }
}

impl Network {
    pub(super) fn of_host(chosen: &Interfaces) -> Result<Self, Error> {
        let describe = |found: if_addrs::Interface| {
            let prefix = match &found.addr {
                IfAddr::V4(v4) => v4.prefixlen,
                IfAddr::V6(v6) => v6.prefixlen,
            };
            let speed = fs::read_to_string(format!("/sys/class/net/{}/speed", found.name));
            Some(Interface {
                net: IpNet::new(found.ip(), prefix).ok()?,
                index: found.index.unwrap_or(0),
                is_up: found.is_oper_up(),
                speed_mbit_s: speed.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0),
                name: found.name,
            })
        };
        let found =
            if_addrs::get_if_addrs().map_err(Error::during("list the network interfaces"))?;
        Ok(Self { all: found.into_iter().filter_map(describe).collect(), chosen: chosen.clone() })
    }

    /// The interface that has this IP address.
    pub(super) fn holder(&self, ip: IpAddr) -> Option<&Interface> {
        self.all.iter().find(|interface| interface.net.addr() == ip.to_canonical())
    }

    /// Less is better.
    fn rank(&self, interface: &Interface) -> (usize, Reverse<u32>) {
        (self.chosen.position(interface).unwrap_or(usize::MAX), Reverse(interface.speed_mbit_s))
    }

    /// What a node's address lists, best first. The local rank changes only the order.
    pub(super) fn listed(&self, local_rank: usize) -> Result<Vec<&Interface>, Error> {
        let is_chosen = |it: &Interface| self.chosen.is_all() || self.chosen.position(it).is_some();
        let mut listed: Vec<_> = self.all.iter().filter(|it| it.is_up && is_chosen(it)).collect();
        // Link-local and loopback addresses serve only where there are none that reach further.
        let nearness = |it: &Interface| (it.net.addr().is_loopback(), is_link_local(it.net.addr()));
        let Some(furthest) = listed.iter().map(|it| nearness(it)).min() else {
            let describe = |it: &Interface| {
                format!("{} ({}{})", it.name, it.net, if it.is_up { "" } else { ", down" })
            };
            let has: Vec<_> = self.all.iter().map(describe).collect();
            return Err(Error::Invalid(if self.chosen.is_all() || has.is_empty() {
                "no network interface is up and has an IP address".into()
            } else {
                format!(
                    "no interface that is up matches {}; this host has {}",
                    self.chosen,
                    has.join(", ")
                )
            }));
        };
        listed.retain(|it| nearness(it) == furthest);
        let worth = |it: &&Interface| (self.rank(it), it.net.addr().is_ipv6());
        listed.sort_by_key(|it| (worth(it), &it.name, it.net));
        let mut seen = HashSet::new();
        listed.retain(|it| seen.insert(it.net.addr()));
        listed.truncate(MAX_PLACES);
        spread(&mut listed, local_rank, worth);
        Ok(listed)
    }

    /// Where to dial, best first. It may block on a name server.
    pub(super) fn ways_to(&self, address: &Address) -> Result<Vec<SocketAddr>, Error> {
        let mut ips = address.resolve()?;
        let is_own = |ip: &IpAddr| ip.is_loopback() || self.holder(*ip).is_some();
        // Another host's list may share an address with this host, such as a container bridge's.
        if !address.has_name() && !ips.iter().all(is_own) {
            ips.retain(|ip| !is_own(ip));
        }
        let mut ways = Vec::new();
        for ip in ips {
            let near = self.all.iter().filter(|it| it.is_up && it.net.contains(&ip));
            let mut near =
                near.map(|it| (Some(self.rank(it)), it.socket(ip, address.port()))).peekable();
            match near.peek() {
                Some(_) => ways.extend(near),
                None => ways.push((None, (ip, address.port()).into())),
            }
        }
        // Among equals the peer's own order holds, which has its faster interfaces first.
        ways.sort_by_key(|(rank, way)| (is_own(&way.ip()), rank.is_none(), *rank));
        let mut seen = HashSet::new();
        Ok(ways.into_iter().map(|(_, way)| way).filter(|way| seen.insert(*way)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faster_interfaces_come_first_and_shared_subnets_before_others() {
        let all = [("10.0.0.1/24", 1000), ("10.0.1.1/24", 100_000), ("10.0.2.1/24", 100_000)];
        let all = all.map(|(net, speed_mbit_s)| Interface {
            name: net.into(),
            net: net.parse().unwrap(),
            index: 0,
            is_up: true,
            speed_mbit_s,
        });
        let network = Network { all: all.into(), ..Network::default() };
        let listed: Vec<_> = network.listed(1).unwrap().iter().map(|it| &it.name).collect();
        assert_eq!(listed, ["10.0.2.1/24", "10.0.1.1/24", "10.0.0.1/24"]);
        let peer = "10.9.9.9+10.0.0.2+10.0.2.2+10.0.1.2+10.0.1.1:1".parse().unwrap();
        let ways: Vec<_> =
            network.ways_to(&peer).unwrap().iter().map(SocketAddr::to_string).collect();
        assert_eq!(ways, ["10.0.2.2:1", "10.0.1.2:1", "10.0.0.2:1", "10.9.9.9:1"]);
    }
}
