//! A port's addresses, and which of them to use.

use std::fmt;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

/// A global identifier. On RoCE it is an IP address of the port's network interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gid(pub Ipv6Addr);

impl Gid {
    pub(crate) fn is_ipv4(self) -> bool {
        self.0.to_ipv4_mapped().is_some()
    }

    /// Whether, as an IP address, it is one that no router forwards.
    pub fn is_link_local(self) -> bool {
        self.0.to_ipv4_mapped().map_or(self.0.is_unicast_link_local(), |ipv4| ipv4.is_link_local())
    }

    /// The upper half, which on InfiniBand names the subnet.
    pub(crate) fn subnet(self) -> u64 {
        (self.0.to_bits() >> 64) as u64
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The protocol that a GID is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GidKind {
    /// Native InfiniBand.
    InfiniBand,
    /// RoCE in Ethernet frames, which no router forwards.
    RoceV1,
    /// RoCE in UDP.
    RoceV2,
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GidEntry {
    /// Its place in the table, which may change when the link goes down and up.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// The protocol.
    pub kind: GidKind,
}

impl GidEntry {
    /// Less is better: RoCE v2 before v1; within each IPv4, then global IPv6, then link-local;
    /// then the lowest index.
    pub(crate) fn rank(&self) -> impl Ord + use<> {
        let reach = match self.kind {
            GidKind::InfiniBand => 0,
            _ if self.gid.is_link_local() => 2,
            _ => u8::from(!self.gid.is_ipv4()),
        };
        (self.kind == GidKind::RoceV1, reach, self.index)
    }
}
