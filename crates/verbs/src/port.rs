//! What a port says about itself.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::sys::{self, ibv_port_state as state};
use crate::{Error, GidEntry, Result};

/// The kind of network that a port is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkLayer {
    /// InfiniBand, addressed by LID.
    InfiniBand,
    /// Ethernet, which is RoCE, addressed by GID.
    Ethernet,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "Ethernet",
        })
    }
}

/// Whether a port can carry traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PortState {
    /// There is no link.
    Down,
    /// There is a link, which no subnet manager has activated.
    Initializing,
    /// It can.
    Active,
}

impl PortState {
    pub(crate) fn remedy(self) -> &'static str {
        match self {
            Self::Initializing => "start a subnet manager, such as opensm",
            _ => "check the cable, and that its network interface is up",
        }
    }
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Down => "down",
            Self::Initializing => "initializing",
            Self::Active => "active",
        })
    }
}

/// A port at the time it was queried.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its number on the device, from 1.
    pub number: u8,
    /// Whether it can carry traffic.
    pub state: PortState,
    /// InfiniBand or Ethernet.
    pub link_layer: LinkLayer,
    /// The active MTU.
    pub mtu_bytes: u32,
    /// The longest single message.
    pub max_message_bytes: u32,
    /// The link's nominal rate, or 0 if it is unknown. Lanes faster than 100 Gbit/s count as that.
    pub rate_mbit_s: u32,
    /// The local identifier, which has a meaning only on InfiniBand.
    pub lid: u16,
    /// Whether packets need a global route header even within the subnet.
    pub grh_required: bool,
    /// The entries of the GID table that are in use.
    pub gids: Vec<GidEntry>,
    /// The entry that a connection uses unless it is told otherwise.
    pub preferred_gid: Option<GidEntry>,
}

impl PortInfo {
    pub(crate) fn new(number: u8, attr: &sys::ibv_port_attr, gids: Vec<GidEntry>) -> Self {
        // Old InfiniBand drivers leave the link layer unspecified.
        let link_layer = match u32::from(attr.link_layer) {
            sys::IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
            _ => LinkLayer::InfiniBand,
        };
        Self {
            number,
            state: match attr.state {
                state::IBV_PORT_ACTIVE | state::IBV_PORT_ACTIVE_DEFER => PortState::Active,
                state::IBV_PORT_INIT | state::IBV_PORT_ARMED => PortState::Initializing,
                _ => PortState::Down,
            },
            link_layer,
            mtu_bytes: 128 << attr.active_mtu.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096),
            max_message_bytes: attr.max_msg_sz,
            rate_mbit_s: rate_mbit_s(attr.active_width, attr.active_speed),
            lid: attr.lid,
            grh_required: link_layer == LinkLayer::Ethernet
                || attr.flags & sys::IBV_QPF_GRH_REQUIRED != 0,
            preferred_gid: gids.iter().copied().min_by_key(GidEntry::rank),
            gids,
        }
    }

    /// The GIDs that a connection can start from, best first, or only the one at `index`. If
    /// there is none, the error says why, and calls the device `device`.
    pub fn source_gids(&self, device: &str, index: Option<u8>) -> Result<Vec<GidEntry>> {
        let best = self.source_gid(device, index)?;
        let mut gids = if index.is_some() { vec![best] } else { self.gids.clone() };
        gids.sort_by_key(GidEntry::rank);
        Ok(gids)
    }

    /// The GID to connect from, or why this port cannot connect.
    pub(crate) fn source_gid(&self, device: &str, index: Option<u8>) -> Result<GidEntry> {
        let port = self.number;
        if self.state != PortState::Active {
            return Err(Error::PortDown { device: device.into(), port, state: self.state });
        }
        let no_gid = |reason| Error::NoGid { device: device.into(), port, reason };
        let preferred = self.preferred_gid.ok_or_else(|| {
            no_gid("its table is empty; give its network interface an IP address".into())
        })?;
        let Some(index) = index else {
            return Ok(preferred);
        };
        self.gids.iter().copied().find(|entry| entry.index == index).ok_or_else(|| {
            let describe = |e: &GidEntry| format!("{} ({}, {})", e.index, e.gid, e.kind);
            let choices: Vec<_> = self.gids.iter().map(describe).collect();
            no_gid(format!("index {index} is empty; choose one of: {}", choices.join(", ")))
        })
    }
}

fn rate_mbit_s(width: u8, speed: u8) -> u32 {
    let lanes = match width {
        1 => 1,
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 0,
    };
    let lane_mbit_s = match speed {
        1 => 2_500,
        2 => 5_000,
        4 | 8 => 10_000,
        16 => 14_000,
        32 => 25_000,
        64 => 50_000,
        128 => 100_000,
        _ => 0,
    };
    lanes * lane_mbit_s
}
