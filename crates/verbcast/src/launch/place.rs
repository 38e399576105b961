//! Where a job's rendezvous is.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;

use crate::{Address, Error, Ports};

/// Ports that follow from a job's name: below torchrun's, and those that the kernel hands out.
const PORTS: Range<u16> = 20_000..29_000;

/// Reads the `rendezvous` setting.
pub(super) fn parse(text: &str) -> Result<Address, Error> {
    let is_dialable = |place: &Address| {
        place.port() != 0 && !socket(place).is_some_and(|it| it.ip().is_unspecified())
    };
    let place = text.trim().trim_start_matches("tcp://").parse().ok().filter(is_dialable);
    place.ok_or_else(|| {
        Error::Invalid(format!(
            "the rendezvous is {text:?}, and must be rank 0's host and a port, such as \
             node1:7400, 192.0.2.1:7400 or [2001:db8::1]:7400"
        ))
    })
}

/// `host` is a name, an IP address, or several as in an [`Address`].
pub(super) fn at(host: &str, port: u16) -> Result<Address, Error> {
    match host.parse() {
        Ok(ip) => Ok(SocketAddr::new(ip, port).into()),
        Err(_) => parse(&format!("{host}:{port}")),
    }
}

/// A port that all members of a job work out alike.
pub(super) fn port_for(job: &str) -> u16 {
    let [low, high, ..] = *blake3::hash(job.as_bytes()).as_bytes();
    PORTS.start + u16::from_le_bytes([low, high]) % (PORTS.end - PORTS.start)
}

/// For a job on one host. All of 127.0.0.0/8 is loopback, so each job gets an address of its own.
pub(super) fn on_loopback(job: &str) -> Address {
    let [.., b, c, d] = *blake3::hash(job.as_bytes()).as_bytes();
    SocketAddr::from(([127, b.clamp(1, 254), c, d], port_for(job))).into()
}

/// What rank 0 binds. A name means all interfaces: on its own host it often resolves to loopback.
pub(super) fn listener(place: &Address) -> SocketAddr {
    let ip = if place.is_loopback() { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
    socket(place).unwrap_or((ip, place.port()).into())
}

fn socket(place: &Address) -> Option<SocketAddr> {
    place.to_string().parse().ok()
}

/// Moves a launcher's rendezvous to the last of `ports`, since a firewall may pass no other.
pub(super) fn within(place: Address, ports: &Ports) -> Result<Address, Error> {
    match *ports.range().end() {
        last @ 1.. if !place.is_loopback() => at(&place.host().to_string(), last),
        _ => Ok(place),
    }
}

/// The ports that are left for nodes: the longer side of the rendezvous's port.
pub(super) fn beside(place: &Address, ports: Ports) -> Result<Ports, Error> {
    let port = place.port();
    let left = match ports.range().into_inner() {
        _ if !ports.range().contains(&port) => return Ok(ports),
        (first, last) if first == last => {
            return Err(Error::Invalid(format!(
                "port {port} cannot serve both the rendezvous and a node; widen the range of ports"
            )));
        }
        (first, last) if port - first > last - port => first..=port - 1,
        (_, last) => port + 1..=last,
    };
    Ok(Ports::new(left)?)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_rendezvous_is_a_host_that_can_be_dialled_and_a_port() {
        for (text, binds) in [
            (" Node1:7400\r", "0.0.0.0:7400"),
            ("tcp://192.0.2.1:7400", "192.0.2.1:7400"),
            ("localhost:7400", "127.0.0.1:7400"),
            ("[::1]:7400", "[::1]:7400"),
        ] {
            assert_eq!(listener(&parse(text).unwrap()).to_string(), binds);
        }
        for text in
            ["node1", ":7400", "node1:0", "node1:70000", "0.0.0.0:7400", "[::]:1", "::1:7400"]
        {
            assert!(parse(text).unwrap_err().to_string().contains("rank 0's host"), "{text}");
        }
        assert_eq!(at("2001:db8::1", 7), parse("[2001:db8::1]:7"));
    }

    #[test]
    fn jobs_on_one_host_get_loopback_addresses_of_their_own() {
        let places: HashSet<_> =
            (0..20_000).map(|job| on_loopback(&format!("slurm {job}.0"))).collect();
        assert_eq!(places.len(), 20_000);
        assert!(places.iter().all(|place| place.is_loopback() && PORTS.contains(&place.port())));
    }

    #[test]
    fn nodes_leave_the_rendezvous_its_port() {
        let ports = |text: &str| text.parse::<Ports>().unwrap();
        let left = |port, range| beside(&at("node1", port).unwrap(), ports(range));
        assert_eq!(left(7400, "7400-7409"), Ok(ports("7401-7409")));
        assert_eq!(left(7409, "7400-7409"), Ok(ports("7400-7408")));
        assert_eq!(left(7402, "7400-7409"), Ok(ports("7403-7409")));
        assert_eq!(left(7399, "7400-7409"), Ok(ports("7400-7409")));
        assert!(left(7400, "7400").is_err());
        assert_eq!(within(at("node1", 20_000).unwrap(), &ports("7400-7409")), at("node1", 7409));
        assert_eq!(within(on_loopback("a"), &ports("7400-7409")), Ok(on_loopback("a")));
    }
}
