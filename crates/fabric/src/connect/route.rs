//! What a link runs through, for those who look for a slow or lossy one.

use std::net::{Ipv6Addr, TcpStream};
use std::path::Path;
use std::{fmt, fs};

use rustix::net::sockopt;
use serde::{Deserialize, Serialize};

use super::interfaces::Network;
use crate::Fabric;

/// An RDMA port's counters of packets that were lost, refused or sent again. Each driver has some.
const PORT_COUNTERS: [(&str, &[&str]); 2] = [
    (
        "hw_counters",
        &[
            // SoftRoCE, and `duplicate_request` on mlx5 too.
            "completer_retry_err",
            "retry_exceeded_err",
            "retry_rnr_exceeded_err",
            "rcvd_rnr_err",
            "send_rnr_err",
            "rcvd_seq_err",
            "out_of_seq_request",
            "duplicate_request",
            "send_err",
            // mlx5.
            "local_ack_timeout_err",
            "packet_seq_err",
            "implied_nak_seq_err",
            "out_of_sequence",
            "out_of_buffer",
            "rnr_nak_retry_err",
            "req_transport_retries_exceeded",
            "roce_adp_retrans",
            "req_cqe_error",
            "resp_cqe_error",
            "rx_icrc_encapsulated",
        ],
    ),
    (
        "counters",
        &[
            "symbol_error",
            "link_error_recovery",
            "link_downed",
            "port_rcv_errors",
            "port_rcv_remote_physical_errors",
            "port_xmit_discards",
            "local_link_integrity_errors",
            "excessive_buffer_overrun_errors",
        ],
    ),
];
const INTERFACE_COUNTERS: [&str; 4] = ["rx_errors", "rx_dropped", "tx_errors", "tx_dropped"];

/// One end of a link, as it was when the link was made. It prints as one line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Route {
    /// What carries the link.
    pub fabric: Fabric,
    /// This end's host name.
    pub host: String,
    /// The peer's host name.
    pub peer_host: String,
    /// The RDMA device, or for TCP the network interface that has this end's IP address.
    pub device: Option<String>,
    /// The RDMA device's port, from 1.
    pub port: Option<u8>,
    /// This end's GID.
    pub gid: Option<Ipv6Addr>,
    /// Its index in the port's table.
    pub gid_index: Option<u8>,
    /// The path's MTU.
    pub mtu_bytes: Option<u32>,
}

impl Route {
    pub(crate) fn new(fabric: Fabric) -> Self {
        let (host, peer_host, device, port, gid, gid_index, mtu_bytes) = Default::default();
        Self { fabric, host, peer_host, device, port, gid, gid_index, mtu_bytes }
    }

    pub(super) fn of_socket(socket: &TcpStream, network: &Network) -> Self {
        let interface = socket.local_addr().ok().and_then(|local| network.holder(local.ip()));
        Self {
            device: interface.map(|interface| interface.name.clone()),
            mtu_bytes: sockopt::ip_mtu(socket).or_else(|_| sockopt::ipv6_mtu(socket)).ok(),
            ..Self::new(Fabric::Tcp)
        }
    }

    /// Reads the retry and error counters of the device now, under the kernel's names. It makes
    /// sense only on this end's host. They count for all users of the device; `tcp_retransmits`
    /// counts for the whole host. Shared memory has none.
    pub fn retries(&self) -> Vec<(String, u64)> {
        let mut counters = self.device_counters(Path::new("/sys/class"));
        if self.fabric == Fabric::Tcp {
            counters.extend(tcp_retransmits().map(|count| ("tcp_retransmits".into(), count)));
        }
        counters
    }

    fn device_counters(&self, classes: &Path) -> Vec<(String, u64)> {
        let read = |folder: String, names: &[&str]| -> Vec<_> {
            let count = |name| {
                fs::read_to_string(classes.join(&folder).join(name)).ok()?.trim().parse().ok()
            };
            names.iter().filter_map(|&name| Some((name.into(), count(name)?))).collect()
        };
        match (&self.device, self.port) {
            (Some(device), Some(port)) => (PORT_COUNTERS.iter())
                .flat_map(|(kind, names)| {
                    read(format!("infiniband/{device}/ports/{port}/{kind}"), names)
                })
                .collect(),
            (Some(device), None) => read(format!("net/{device}/statistics"), &INTERFACE_COUNTERS),
            (None, _) => Vec::new(),
        }
    }
}

fn tcp_retransmits() -> Option<u64> {
    let table = fs::read_to_string("/proc/thread-self/net/snmp").ok()?;
    let mut rows = table.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
    rows.next()?.zip(rows.next()?).find(|(name, _)| *name == "RetransSegs")?.1.parse().ok()
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {} over {}", self.host, self.peer_host, self.fabric)?;
        self.device.iter().try_for_each(|device| write!(f, " on {device}"))?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))?;
        if let (Some(gid), Some(index)) = (self.gid, self.gid_index) {
            write!(f, ", GID {index} ({gid})")?;
        }
        self.mtu_bytes.iter().try_for_each(|mtu| write!(f, ", MTU {mtu}"))
    }
}
