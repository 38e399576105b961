use std::net::TcpListener;

use super::*;

impl Handshake {
    fn of(config: Config, address: Address) -> Self {
        Self::new(config, address, Network::default()).unwrap()
    }

    fn run(&self, socket: TcpStream, role: Role<'_>) -> Result<Option<(Address, Link)>, Error> {
        self.finish(self.greet(socket, role)?)
    }
}

#[test]
fn a_listener_makes_no_link_that_the_dialler_declines() {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let listening = socket.local_addr().unwrap();
    let [dialler, listener] = ["127.0.0.1:1".parse().unwrap(), listening.into()].map(|name| {
        let config = Config { fabric: Some(Fabric::Tcp), ..Config::new(Key::from([1; 32])) };
        Handshake::of(config, name)
    });
    let _crossed = dialler.peers.claim(listener.address(), false).unwrap();
    std::thread::scope(|scope| {
        let answer = scope.spawn(|| listener.run(socket.accept().unwrap().0, Role::Listener));
        let connection = TcpStream::connect(listening).unwrap();
        assert!(
            dialler
                .run(connection, Role::Dialler { dialled: listener.address(), exact: true })
                .unwrap()
                .is_none()
        );
        assert!(answer.join().unwrap().unwrap().is_none());
    });
}

#[test]
fn the_newest_common_version_is_chosen() {
    assert_eq!(agree_on_version(&(1..=9)), Ok(8));
    assert!(matches!(agree_on_version(&(9..=10)), Err(Error::Incompatible(_))));
    assert!(matches!(agree_on_version(&(1..=7)), Err(Error::Incompatible(_))));
}

#[test]
fn a_peer_with_no_common_version_is_told_so_and_remembered() {
    let key = Key::from([1; 32]);
    let listener = crate::Endpoint::bind(Config::new(key.clone())).unwrap();
    let place = listener.address().to_string();
    let old = std::thread::spawn(move || {
        let mut channel = Channel::new(TcpStream::connect(&place).unwrap());
        channel.prove(&key, &place, true).unwrap();
        channel.swap(&(1..=1)).unwrap()
    });
    while !old.is_finished() {
        listener.wait(std::time::Duration::from_millis(1));
    }
    assert_eq!(old.join().unwrap(), VERSIONS);
    let start = std::time::Instant::now();
    while listener.refusals().is_empty() && start.elapsed() < HANDSHAKE_TIME {
        std::thread::yield_now();
    }
    let said = listener.refusals()[0].to_string();
    assert!(said.ends_with("no common protocol version: this node speaks 8..=8, the peer 1..=1"));
}

/// The fabric that each end gets between two hosts, of which each may have a fake NIC. The
/// addresses are only names: the connection is on the loopback interface.
#[cfg(feature = "verbs")]
fn between_hosts(forced: Option<Fabric>, has_nic: [bool; 2]) -> [Result<Fabric, Error>; 2] {
    use verbcast_verbs::fake::{self, Fake};

    let (with, without) = (Fake::default(), Fake::new(fake::Config::with_ports([])));
    let [dialler, listener] = [0, 1].map(|end| {
        let mut config = Config::new(Key::from([1; 32]));
        config.fabric = forced.filter(|_| end == 0);
        config.verbs.library = Some(if has_nic[end] { &with } else { &without }.library());
        let name = format!("192.0.2.{}:7400", end + 1).parse().unwrap();
        let mut handshake = Handshake::of(config, name);
        handshake.hello.host = Some(end.to_string());
        handshake
    });
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let connection = TcpStream::connect(socket.local_addr().unwrap()).unwrap();
    std::thread::scope(|scope| {
        let answer = scope.spawn(|| listener.run(socket.accept().unwrap().0, Role::Listener));
        let dialled =
            dialler.run(connection, Role::Dialler { dialled: listener.address(), exact: true });
        [dialled, answer.join().unwrap()].map(|outcome| Ok(outcome?.unwrap().1.fabric()))
    })
}

#[cfg(feature = "verbs")]
#[test]
fn two_hosts_use_verbs_if_both_have_a_port_and_else_tcp() {
    assert_eq!(between_hosts(None, [true, true]), [Ok(Fabric::Verbs), Ok(Fabric::Verbs)]);
    for has_nic in [[true, false], [false, true], [false, false]] {
        assert_eq!(between_hosts(None, has_nic), [Ok(Fabric::Tcp), Ok(Fabric::Tcp)]);
    }
}

#[cfg(feature = "verbs")]
#[test]
fn between_hosts_a_forced_fabric_that_cannot_be_had_fails_at_both_ends() {
    for (forced, reason) in [(Fabric::Verbs, "no RDMA device"), (Fabric::Shm, "another host")] {
        for outcome in between_hosts(Some(forced), [true, false]) {
            assert!(outcome.unwrap_err().to_string().contains(reason));
        }
    }
}
