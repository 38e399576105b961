//! Hosts with several interfaces, which are network namespaces that reach only each other.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::process::{self, Command};

use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::*;

/// Runs the calling test again in a process and a network of its own, and `test` only there.
pub fn isolated(test: impl FnOnce()) {
    const INSIDE: &str = "VERBCAST_TEST_ISOLATED";
    if std::env::var_os(INSIDE).is_some() {
        ip("link set lo up");
        return test();
    }
    let output = Command::new("unshare")
        .args(["--map-root-user", "--net"])
        .arg(std::env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact"])
        .env(INSIDE, "1")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

pub fn ip(arguments: &str) {
    assert!(
        Command::new("ip").args(arguments.split(' ')).status().unwrap().success(),
        "{arguments}"
    );
}

struct Host(File);

impl Host {
    fn new() -> Self {
        // SAFETY: the table of descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
        ip("link set lo up");
        Self(File::open("/proc/thread-self/ns/net").unwrap())
    }

    /// Moves this thread here, with the threads and programs that it starts.
    fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), None).unwrap();
    }

    /// Joins this host to `other`, by an interface called `name` at both ends.
    fn cable(&self, other: &Self, name: &str, subnets: [&str; 2]) {
        self.enter();
        let far = format!("/proc/{}/fd/{}", process::id(), other.0.as_raw_fd());
        ip(&format!("link add name {name} type veth peer name {name} netns {far}"));
        for (host, subnet) in [self, other].into_iter().zip(subnets) {
            host.enter();
            ip(&format!("link set dev {name} addrgenmode none"));
            let nodad = if subnet.contains(':') { " nodad" } else { "" };
            ip(&format!("address add {subnet} dev {name}{nodad}"));
            ip(&format!("link set dev {name} up"));
        }
        // The kernel marks an interface as running in the background.
        for host in [self, other] {
            until(&[], || host.try_bind(|it| it.interfaces = name.parse().unwrap()).ok());
        }
    }

    /// An interface on which whatever is sent is lost.
    fn dead_end(&self, name: &str, subnet: &str) -> Self {
        let nowhere = Self::new();
        self.cable(&nowhere, name, [subnet, "203.0.113.1/32"]);
        self.enter();
        ip(&format!("link set dev {name} arp off"));
        nowhere
    }

    fn try_bind(&self, adjust: impl FnOnce(&mut Config)) -> Result<Endpoint, Error> {
        self.enter();
        bind(|config| {
            config.listen = "0.0.0.0:0".parse().unwrap();
            config.ports = "7400-7403".parse().unwrap();
            adjust(config);
        })
    }

    fn bind(&self, interfaces: &str) -> Endpoint {
        self.try_bind(|config| config.interfaces = interfaces.parse().unwrap()).unwrap()
    }

    /// The interface that a link from this host goes through.
    fn way(&self, from: &Endpoint, to: &Endpoint) -> String {
        self.enter();
        dial_as(from, to, to.address()).unwrap().route().device.clone().unwrap()
    }
}

fn two_hosts_with_two_networks() -> [Host; 2] {
    let [a, b] = [Host::new(), Host::new()];
    a.cable(&b, "net0", ["192.0.2.1/24", "192.0.2.2/24"]);
    a.cable(&b, "net1", ["198.51.100.1/24", "198.51.100.2/24"]);
    [a, b]
}

#[test]
fn local_ranks_spread_over_interfaces_and_take_the_first_free_ports() {
    isolated(|| {
        let [a, b] = two_hosts_with_two_networks();
        let from = a.bind("");
        let nodes = [0, 1, 2, 3].map(|rank| b.try_bind(|it| it.local_rank = rank).unwrap());
        assert_eq!(nodes[0].address().to_string(), "192.0.2.2+198.51.100.2:7400");
        assert_eq!(nodes[3].address().to_string(), "198.51.100.2+192.0.2.2:7403");
        assert_eq!(nodes[0].address().host(), nodes[3].address().host());
        let full = b.try_bind(|_| ()).unwrap_err().to_string();
        assert!(full.contains("7400-7403") && full.contains("widen the range"), "{full}");
        assert_eq!(nodes.each_ref().map(|to| a.way(&from, to)), ["net0", "net1", "net0", "net1"]);
        b.enter();
        assert_eq!(dial(&nodes[0], &nodes[1]).unwrap().fabric(), Fabric::Shm);
    });
}

#[test]
fn interfaces_restrict_and_order_and_an_error_lists_what_there_is() {
    isolated(|| {
        let [a, b] = two_hosts_with_two_networks();
        let (from, both, one) = (a.bind("net1,net0"), b.bind(""), b.bind("ib0,192.0.2.0/24"));
        assert_eq!(from.address().to_string(), "198.51.100.1+192.0.2.1:7400");
        assert_eq!(one.address().to_string(), "192.0.2.2:7401");
        assert_eq!([a.way(&from, &both), a.way(&from, &one)], ["net1", "net0"]);
        assert!(TcpStream::connect("198.51.100.2:7401").is_err());
        let error =
            a.try_bind(|it| it.interfaces = "ib0".parse().unwrap()).unwrap_err().to_string();
        assert!(
            error.contains("matches ib0") && error.contains("net1 (198.51.100.1/24)"),
            "{error}"
        );
        assert_eq!(Host::new().bind("").address().host().to_string(), "localhost");
    });
}

#[test]
fn neither_a_bridge_that_every_host_has_nor_a_dead_network_gets_in_the_way() {
    isolated(|| {
        let [a, b] = two_hosts_with_two_networks();
        let _ends = [(&a, "10.9.0.1/16"), (&b, "10.9.0.2/16")].map(|(host, subnet)| {
            [host.dead_end("bridge0", "172.17.0.1/16"), host.dead_end("dead0", subnet)]
        });
        let from = a.bind("");
        let address = b.bind("").address().clone();
        assert_eq!(address.to_string(), "172.17.0.1+10.9.0.2+192.0.2.2+198.51.100.2:7400");
        // The peer comes late, while the attempt on the dead network is still open.
        a.enter();
        from.dial(&address, Duration::from_secs(60));
        from.wait(Duration::from_millis(300));
        let to = b.bind("");
        let route = outcome(&from, &to).1.unwrap().route().clone();
        assert!(route.device.as_ref().unwrap().starts_with("net"), "{route}");
        assert_eq!((route.fabric, route.mtu_bytes), (Fabric::Tcp, Some(1500)));
        assert!(route.retries().iter().any(|(name, _)| name == "tcp_retransmits"));
        assert_eq!(from.refusals(), [], "it dialled itself");
        assert_eq!(a.way(&a.bind(""), &to), "net0");
        let stranger = a.try_bind(|it| it.key = Key::from([2; 32])).unwrap();
        assert_eq!(dial_as(&stranger, &to, &address).unwrap_err(), Error::WrongKey);
    });
}

#[test]
fn another_node_at_one_of_the_ips_is_passed_over() {
    isolated(|| {
        let [a, b, c] = [(); 3].map(|()| Host::new());
        a.cable(&c, "net0", ["10.9.0.1/16", "10.9.0.2/16"]);
        let _end = b.dead_end("net0", "10.9.0.2/16");
        a.cable(&b, "net1", ["192.0.2.1/24", "192.0.2.2/24"]);
        let (from, to, other) = (a.bind(""), b.bind(""), c.bind(""));
        assert_eq!(answering(&other, || a.way(&from, &to)), "net1");
        let refusal = until(&[&other], || other.refusals().pop());
        assert!(matches!(refusal.reason, Error::WrongPeer { .. }));
    });
}

#[test]
fn ipv6_works_be_it_global_or_link_local() {
    isolated(|| {
        for (ips, listed) in [
            (["2001:db8::1/64", "2001:db8::2/64"], "[2001:db8::2]:7400"),
            (["fe80::1/64", "fe80::2/64"], "[fe80::2]:7400"),
        ] {
            let [a, b] = [Host::new(), Host::new()];
            // The link has another index on each host, and is not the dialler's first.
            let _end = a.dead_end("dead0", "fe80::9/64");
            a.cable(&b, "net0", ips);
            let (from, to) = (a.bind(""), b.bind("net0"));
            assert_eq!(to.address().to_string(), listed);
            assert_eq!(a.way(&from, &to), "net0");
        }
    });
}

#[test]
fn callers_from_two_hosts_may_have_one_loopback_address() {
    isolated(|| {
        let [a, b, c] = [(); 3].map(|()| Host::new());
        a.cable(&b, "net0", ["192.0.2.1/24", "192.0.2.2/24"]);
        a.cable(&c, "net1", ["198.51.100.1/24", "198.51.100.2/24"]);
        let to = a.bind("");
        let _links = [(&b, "192.0.2.1:7400"), (&c, "198.51.100.1:7400")].map(|(host, dialled)| {
            let from = host.try_bind(|it| it.listen = "127.0.0.1:1".parse().unwrap()).unwrap();
            let link = answering(&to, || from.connect(&dialled.parse().unwrap(), Duration::ZERO));
            (link.unwrap(), outcome(&to, &to).1.unwrap())
        });
    });
}
