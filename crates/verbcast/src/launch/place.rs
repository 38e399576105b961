//! Where a job's rendezvous is.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;

use crate::Error;

/// Ports that follow from a job's name: below torchrun's, and those that the kernel hands out.
const PORTS: Range<u16> = 20_000..29_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Place {
    /// A name, or an IP address without brackets.
    pub(super) host: String,
    pub(super) port: u16,
}

impl Place {
    pub(super) fn parse(text: &str) -> Result<Self, Error> {
        let parse = |text: &str| {
            let (host, port) = text.rsplit_once(':')?;
            let is_name = |it: char| it.is_ascii_alphanumeric() || "-._".contains(it);
            let is_host = text.parse::<SocketAddr>().is_ok() || host.chars().all(is_name);
            let place = Self::new(host, port.parse().ok()?);
            let is_wildcard = place.ip().is_some_and(|ip| ip.is_unspecified());
            (is_host && !host.is_empty() && !is_wildcard && place.port != 0).then_some(place)
        };
        parse(text.trim().trim_start_matches("tcp://")).ok_or_else(|| {
            Error::Invalid(format!(
                "the rendezvous is {text:?}, and must be rank 0's host and a port, such as \
                 node1:7400, 192.0.2.1:7400 or [2001:db8::1]:7400"
            ))
        })
    }

    pub(super) fn new(host: &str, port: u16) -> Self {
        let host = host.trim_matches(['[', ']']).to_ascii_lowercase();
        Self {
            host: if host == "localhost" { Ipv4Addr::LOCALHOST.to_string() } else { host },
            port,
        }
    }

    /// A port on `host` that all members of the job work out alike.
    pub(super) fn on_host(host: &str, job: &str) -> Self {
        let [low, high, ..] = *blake3::hash(job.as_bytes()).as_bytes();
        Self::new(host, PORTS.start + u16::from_le_bytes([low, high]) % (PORTS.end - PORTS.start))
    }

    /// For a job on one host. All of 127.0.0.0/8 is loopback, so each job gets an address of its own.
    pub(super) fn on_loopback(job: &str) -> Self {
        let [.., b, c, d] = *blake3::hash(job.as_bytes()).as_bytes();
        Self::on_host(&Ipv4Addr::new(127, b.clamp(1, 254), c, d).to_string(), job)
    }

    pub(super) fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    /// No name counts but `localhost`: many a host resolves its own name to a loopback address.
    pub(super) fn is_loopback(&self) -> bool {
        self.ip().is_some_and(|ip| ip.to_canonical().is_loopback())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}
