//! Hosts with several RDMA ports.

use std::net::Ipv4Addr;
use std::process::Command;

use verbcast_fabric::{Access, Loan, Route};
use verbcast_verbs::PortState;
use verbcast_verbs::fake::{self, Fake, PortConfig};

use super::hosts::ip;
use super::*;

/// A RoCE port at 10.0.`subnet`.`host`.
fn roce(subnet: u8, host: u8) -> PortConfig {
    let mut port = PortConfig::roce(host);
    for entry in &mut port.gids[2..] {
        entry.gid.0 = Ipv4Addr::new(10, 0, subnet, host).to_ipv6_mapped();
    }
    port
}

/// A node that has all ports, or those of one device. Without a fake, they are the system's.
fn node(fake: Option<&Fake>, local_rank: usize, device: Option<&str>) -> Endpoint {
    let endpoint = bind(|config| {
        (config.fabric, config.local_rank) = (Some(Fabric::Verbs), local_rank);
        (config.verbs.library, config.verbs.device) =
            (fake.map(Fake::library), device.map(Into::into));
    });
    endpoint.unwrap()
}

/// Links two nodes, writes through the link, and returns its two ends.
fn routes(from: &Endpoint, to: &Endpoint) -> [Route; 2] {
    let (mut near, mut far) = (dial(from, to).unwrap(), outcome(to, from).1.unwrap());
    let target = Loan::from(to.pool().zeroed(5).unwrap());
    let grant = far.grant(&target, Access::Write).unwrap();
    let tell = |sender: &mut Link, receiver: &mut Link| {
        sender.send(b"!").unwrap();
        until(&[from, to], || {
            sender.flush();
            sender.poll();
            receiver.poll();
            receiver.peek().map(drop)
        })
    };
    tell(&mut far, &mut near);
    near.write(&Loan::from(from.pool().copy_of(b"hello").unwrap()), 0..5, grant, 0).unwrap();
    near.release(grant);
    tell(&mut near, &mut far);
    assert_eq!(&target.into_buffer().unwrap()[..], b"hello");
    [near, far].map(|link| link.route().clone())
}

fn devices(from: &Endpoint, to: &Endpoint) -> [String; 2] {
    routes(from, to).map(|route| route.device.unwrap())
}

#[test]
fn local_ranks_spread_over_the_fastest_active_ports_and_stay_on_one_rail() {
    let port = |lid| PortConfig::infiniband(0, lid);
    let (slow, down) = (
        PortConfig { speed_code: 16, ..port(1) },
        PortConfig { state: PortState::Down, ..port(3) },
    );
    let fake = Fake::new(fake::Config::with_ports([slow, port(2), down, port(4)]));
    let between = |ranks: [usize; 2]| {
        let [from, to] = ranks.map(|rank| node(Some(&fake), rank, None));
        devices(&from, &to)
    };
    assert_eq!([[0; 2], [1; 2], [2; 2]].map(between), [["fake1"; 2], ["fake3"; 2], ["fake1"; 2]]);
    assert_eq!([[0, 1], [1, 0]].map(between), [["fake1"; 2], ["fake3"; 2]]);
    let [from, to] = [(); 2].map(|()| node(Some(&fake), 0, None));
    fake.change_port(1, 1, |port| port.state = PortState::Down);
    assert_eq!(devices(&from, &to), ["fake3"; 2]);
    assert_eq!(fake.violations(), [""; 0]);
}

#[test]
fn a_node_uses_for_each_peer_the_port_that_is_on_its_network() {
    let ports =
        [PortConfig::infiniband(0, 1), roce(1, 1), PortConfig::infiniband(7, 2), roce(2, 2)];
    let fake = Fake::new(fake::Config::with_ports(ports));
    let all = node(Some(&fake), 0, None);
    for device in ["fake3", "fake2", "fake1", "fake0"] {
        assert_eq!(devices(&node(Some(&fake), 0, Some(device)), &all), [device; 2]);
    }
    let [one, other] = ["fake1", "fake3"].map(|device| node(Some(&fake), 0, Some(device)));
    let [routed, _] = routes(&one, &other);
    assert!(
        routed.to_string().ends_with("over verbs on fake1:1, GID 5 (::ffff:10.0.1.1), MTU 4096")
    );
    let error = dial(&node(Some(&fake), 0, Some("fake0")), &one).unwrap_err().to_string();
    assert!(error.contains("(InfiniBand), and the peer ::ffff:10.0.1.1 (RoCE v2)"), "{error}");
    assert_eq!(fake.violations(), [""; 0]);
}

/// The second device is removed when this is dropped, since later tests expect one.
struct SecondDevice;

impl Drop for SecondDevice {
    fn drop(&mut self) {
        Command::new("rdma").args(["link", "delete", "rxe1"]).status().unwrap();
        ip("link delete rail1");
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn on_rxe_two_devices_share_the_local_ranks_and_have_counters() {
    ip("link add name rail1 mtu 1500 type dummy");
    let _second = SecondDevice;
    ip("address add 198.51.100.1/24 dev rail1");
    ip("link set dev rail1 up");
    let add = ["link", "add", "rxe1", "type", "rxe", "netdev", "rail1"];
    assert!(Command::new("rdma").args(add).status().unwrap().success());
    // The kernel adds the address to the GID table in the background.
    let library = verbcast_verbs::Library::system().unwrap();
    until(&[], || {
        let best = library.open(Some("rxe1"), None).ok()?.query_port().ok()?.preferred_gid?;
        best.gid.0.to_ipv4_mapped()
    });
    let mut used = [0, 1].map(|rank| devices(&node(None, rank, None), &node(None, rank, None)));
    used.sort();
    assert_eq!(used, [["rxe0"; 2], ["rxe1"; 2]]);
    let all = node(None, 0, None);
    assert_eq!(devices(&node(None, 0, Some("rxe0")), &all), ["rxe0"; 2]);
    let [_, route] = routes(&node(None, 0, Some("rxe1")), &all);
    assert_eq!(route.gid, Some(Ipv4Addr::new(198, 51, 100, 1).to_ipv6_mapped()));
    assert_eq!((route.device.as_deref(), route.mtu_bytes), (Some("rxe1"), Some(1024)));
    assert!(route.retries().contains(&("retry_exceeded_err".into(), 0)), "{:?}", route.retries());
}
