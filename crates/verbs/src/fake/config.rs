//! What the fake devices are like.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::{Gid, GidEntry, GidKind, LinkLayer, PortState};

/// A fake host. The default has one RoCE device, `fake0`, and no limit on locked memory.
#[derive(Clone, Debug)]
pub struct Config {
    /// Its devices.
    pub devices: Vec<DeviceConfig>,
    /// The bytes that regions and completion queues may lock together.
    pub memlock_limit: Option<u64>,
    /// Whether registered memory needs `ibv_fork_init`, as before Linux 5.9.
    pub needs_fork_init: bool,
    /// Decides the order in which bytes land.
    pub seed: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self::with_ports([PortConfig::roce(1)])
    }
}

impl Config {
    /// A host with one device for each port, named `fake0`, `fake1` and so on.
    pub fn with_ports(ports: impl IntoIterator<Item = PortConfig>) -> Self {
        let device = |(index, port)| DeviceConfig {
            name: format!("fake{index}"),
            transport: Transport::Verbs,
            max_inline_bytes: 96,
            atomics: true,
            ports: vec![port],
        };
        let devices = ports.into_iter().enumerate().map(device).collect();
        Self { devices, memlock_limit: None, needs_fork_init: true, seed: 1 }
    }
}

/// A fake device.
#[derive(Clone, Debug)]
pub struct DeviceConfig {
    /// Its name.
    pub name: String,
    /// What kind of NIC it claims to be.
    pub transport: Transport,
    /// Asking for more than this fails the creation of a queue pair. It is at most 256.
    pub max_inline_bytes: u32,
    /// Whether it has fetch-add and compare-swap.
    pub atomics: bool,
    /// Its ports, from port 1.
    pub ports: Vec<PortConfig>,
}

/// A kind of NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// InfiniBand or RoCE.
    Verbs,
    /// iWARP.
    Iwarp,
    /// Amazon's Elastic Fabric Adapter.
    Efa,
}

/// A fake port. The fields mean what those of [`PortInfo`](crate::PortInfo) do.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct PortConfig {
    pub state: PortState,
    pub link_layer: LinkLayer,
    pub mtu_bytes: u32,
    pub max_message_bytes: u32,
    /// A lane's speed as verbs encodes it: 32 is 25 Gbit/s, and each next bit is twice as fast.
    pub speed_code: u8,
    pub lid: u16,
    pub grh_required: bool,
    pub gids: Vec<GidEntry>,
}

impl PortConfig {
    /// An active RoCE port at 192.0.2.`host`. It reports a LID, and its GID table has holes.
    pub fn roce(host: u8) -> Self {
        let link_local = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, host.into());
        let ipv4 = Ipv4Addr::new(192, 0, 2, host).to_ipv6_mapped();
        let gids = [
            (0, link_local, GidKind::RoceV1),
            (1, link_local, GidKind::RoceV2),
            (4, ipv4, GidKind::RoceV1),
            (5, ipv4, GidKind::RoceV2),
        ];
        Self {
            link_layer: LinkLayer::Ethernet,
            gids: gids.map(|(index, gid, kind)| GidEntry { index, gid: Gid(gid), kind }).into(),
            ..Self::infiniband(0, host.into())
        }
    }

    /// An active InfiniBand port.
    pub fn infiniband(subnet: u16, lid: u16) -> Self {
        let gid = Gid(Ipv6Addr::new(0xfe80, 0, 0, subnet, 2, 0, 0, lid));
        Self {
            state: PortState::Active,
            link_layer: LinkLayer::InfiniBand,
            mtu_bytes: 4096,
            max_message_bytes: 1 << 30,
            speed_code: 32,
            lid,
            grh_required: false,
            gids: vec![GidEntry { index: 0, gid, kind: GidKind::InfiniBand }],
        }
    }
}
