//! What the two ends of a connection tell each other, and the path that follows from it.

use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};

use crate::{ConnectOptions, Device, Error, Gid, GidKind, LinkLayer, Result, sys};

/// Queue pair numbers and packet sequence numbers have 24 bits.
const MAX_NUMBER: u32 = (1 << 24) - 1;
/// 40.96 ms.
const RNR_TIMER_CODE: u8 = 24;
const HOP_LIMIT: u8 = 255;
/// What common NICs allow.
const MAX_READS: i32 = 16;

/// All that a peer needs to connect to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// The queue pair's number on its device.
    pub qp_number: u32,
    /// The sequence number of the first packet that it sends.
    pub psn: u32,
    /// The kind of network.
    pub link_layer: LinkLayer,
    /// The port's address on InfiniBand.
    pub lid: u16,
    /// The port's address on RoCE, and between InfiniBand subnets.
    pub gid: Gid,
    /// The protocol of `gid`.
    pub gid_kind: GidKind,
    /// Whether the port needs a global route header even within its subnet.
    pub grh_required: bool,
    /// The port's active MTU.
    pub mtu_bytes: u32,
    /// The longest message that the port takes.
    pub max_message_bytes: u32,
    /// How many reads and atomics it has in flight at most, in either direction.
    pub max_reads: u8,
}

impl Endpoint {
    /// The port's part of an endpoint, as it is now. The queue pair's number is left at 0.
    pub(crate) fn local(device: &Device, options: &ConnectOptions) -> Result<Self> {
        let port = device.query_port()?;
        let source = port.source_gid(device.name(), options.gid_index)?;
        let limits = &device.context().limits;
        Ok(Self {
            qp_number: 0,
            // Random, so that stray packets for an earlier holder of the number do not match.
            psn: RandomState::new().hash_one(0) as u32 & MAX_NUMBER,
            link_layer: port.link_layer,
            lid: port.lid,
            gid: source.gid,
            gid_kind: source.kind,
            grh_required: port.grh_required,
            mtu_bytes: port.mtu_bytes,
            max_message_bytes: port.max_message_bytes,
            max_reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(0, MAX_READS)
                as u8,
        })
    }

    /// The attributes that connect this endpoint to `peer`.
    pub(crate) fn path_to(
        &self,
        peer: &Self,
        device: &Device,
        options: &ConnectOptions,
    ) -> Result<sys::ibv_qp_attr> {
        self.check_reaches(peer).map_err(Error::Incompatible)?;
        let mut address = sys::ibv_ah_attr {
            sl: options.service_level,
            port_num: device.port(),
            ..Default::default()
        };
        if self.link_layer == LinkLayer::InfiniBand {
            address.dlid = peer.lid;
        }
        let sgid_index = self.present_gid_index(device, options)?;
        if self.grh_required || peer.grh_required || self.gid.subnet() != peer.gid.subnet() {
            address.is_global = 1;
            address.grh = sys::ibv_global_route {
                dgid: sys::ibv_gid { raw: peer.gid.0.octets() },
                flow_label: 0,
                sgid_index,
                hop_limit: HOP_LIMIT,
                traffic_class: options.traffic_class,
            };
        }
        let reads = self.max_reads.min(peer.max_reads);
        Ok(sys::ibv_qp_attr {
            ah_attr: address,
            path_mtu: (self.mtu_bytes.min(peer.mtu_bytes) / 128).ilog2(),
            dest_qp_num: peer.qp_number,
            rq_psn: peer.psn,
            sq_psn: self.psn,
            max_rd_atomic: reads,
            max_dest_rd_atomic: reads,
            min_rnr_timer: RNR_TIMER_CODE,
            timeout: options.timeout_code(),
            retry_cnt: options.retries,
            rnr_retry: options.rnr_retries,
            ..Default::default()
        })
    }

    fn check_reaches(&self, peer: &Self) -> Result<(), String> {
        if !matches!(peer.mtu_bytes, 256 | 512 | 1024 | 2048 | 4096)
            || peer.max_message_bytes == 0
            || peer.qp_number.max(peer.psn) > MAX_NUMBER
        {
            Err(format!("its endpoint is malformed: {peer:?}"))
        } else if self.link_layer != peer.link_layer {
            Err(format!(
                "this port is on {} and the peer's on {}; choose ports on one network",
                self.link_layer, peer.link_layer
            ))
        } else if (self.gid_kind, self.gid.is_ipv4()) != (peer.gid_kind, peer.gid.is_ipv4()) {
            Err(format!(
                "this end uses {} ({}) and the peer {} ({}); choose GID indexes of one kind",
                self.gid, self.gid_kind, peer.gid, peer.gid_kind
            ))
        } else {
            Ok(())
        }
    }

    /// Where the GID that the peer was told of is now: a link flap moves entries.
    fn present_gid_index(&self, device: &Device, options: &ConnectOptions) -> Result<u8> {
        let port = device.query_port()?;
        port.source_gid(device.name(), None)?;
        let same = port.gids.iter().filter(|e| (e.gid, e.kind) == (self.gid, self.gid_kind));
        // VLANs of one interface can share an address, so the index that was asked for wins.
        let entry = same.min_by_key(|entry| Some(entry.index) != options.gid_index);
        entry.map(|entry| entry.index).ok_or_else(|| Error::NoGid {
            device: device.name().into(),
            port: port.number,
            reason: format!("{} has left its table; make a new queue pair", self.gid),
        })
    }
}
