//! The trust contract, and how endpoints find each other.

mod addresses;
mod hosts;
#[cfg(feature = "verbs")]
mod rails;
mod strangers;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use verbcast_fabric::{Address, Config, Endpoint, Error, Fabric, Key, Link};

/// Its address is new. Linux may give a port out again, and few listeners here take their links,
/// so one could still hold a link to the port's last owner.
fn endpoint(key: u8, fabric: Option<Fabric>) -> Endpoint {
    static USED: Mutex<Vec<Address>> = Mutex::new(Vec::new());
    loop {
        let endpoint = bind(|it| (it.key, it.fabric) = (Key::from([key; 32]), fabric)).unwrap();
        let mut used = USED.lock();
        if !used.contains(endpoint.address()) {
            used.push(endpoint.address().clone());
            return endpoint;
        }
    }
}

/// An endpoint with key 1.
fn bind(adjust: impl FnOnce(&mut Config)) -> Result<Endpoint, Error> {
    let mut config = Config::new(Key::from([1; 32]));
    adjust(&mut config);
    Endpoint::bind(config)
}

/// The next outcome at `endpoint`, while `other` answers too.
fn outcome(endpoint: &Endpoint, other: &Endpoint) -> (Address, Result<Link, Error>) {
    until(&[endpoint, other], || endpoint.outcome())
}

fn until<T>(endpoints: &[&Endpoint], mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        endpoints.iter().for_each(|endpoint| _ = endpoint.wait(Duration::from_millis(1)));
    }
}

/// Dials `address` exactly and without patience, while `to` answers.
fn dial_as(from: &Endpoint, to: &Endpoint, address: &Address) -> Result<Link, Error> {
    from.dial(address, Duration::ZERO);
    let (peer, outcome) = outcome(from, to);
    assert_eq!(peer, *address);
    outcome
}

/// Runs `work` while `listener` answers.
fn answering<T: Send>(listener: &Endpoint, work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let worker = scope.spawn(work);
        while !worker.is_finished() {
            listener.wait(Duration::from_millis(2));
        }
        worker.join().unwrap()
    })
}

fn dial(from: &Endpoint, to: &Endpoint) -> Result<Link, Error> {
    answering(to, || from.connect(to.address(), Duration::ZERO))
}

#[test]
fn one_host_means_shared_memory_unless_either_end_forces_otherwise() {
    let tcp = Some(Fabric::Tcp);
    for (a, b, expected) in
        [(None, None, Fabric::Shm), (tcp, None, Fabric::Tcp), (None, tcp, Fabric::Tcp)]
    {
        assert_eq!(dial(&endpoint(1, a), &endpoint(1, b)).unwrap().fabric(), expected);
    }
}

#[test]
fn an_address_that_is_used_again_gets_a_link_once_the_old_one_is_dropped() {
    // No other test can take the port here, or hold on to it in a process that it is starting.
    hosts::isolated(|| {
        let at = |listen| bind(|config| config.listen = listen).unwrap();
        let (listener, first) = (endpoint(1, None), at("127.0.0.78:0".parse().unwrap()));
        let listen = first.address().to_string().parse().unwrap();
        dial(&first, &listener).unwrap();
        drop(first);
        drop(outcome(&listener, &listener));
        dial(&at(listen), &listener).unwrap();
    });
}

#[test]
fn a_forced_fabric_never_falls_back() {
    let outcome = dial(&endpoint(1, Some(Fabric::Shm)), &endpoint(1, Some(Fabric::Tcp)));
    assert_eq!(outcome.unwrap_err().to_string(), "cannot use shm: the peer is forced to tcp");
    let mut config = Config::new(Key::from([1; 32]));
    (config.fabric, config.verbs.device) = (Some(Fabric::Verbs), Some("absent0".into()));
    assert!(matches!(
        Endpoint::bind(config),
        Err(Error::Unavailable { fabric: Fabric::Verbs, .. })
    ));
}

#[test]
fn a_wrong_key_gets_no_link() {
    let listener = endpoint(2, None);
    assert_eq!(dial(&endpoint(1, None), &listener).unwrap_err(), Error::WrongKey);
    assert!(listener.outcome().is_none());
    let refusals: Vec<_> = listener.refusals().iter().map(ToString::to_string).collect();
    assert_eq!(refusals, ["a connection from 127.0.0.1 had the wrong key"]);
}

#[test]
fn a_proof_that_is_passed_on_to_another_member_gets_nobody_in() {
    let (listener, relay) =
        (endpoint(1, None), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let (relayed, target) =
        (Address::from(relay.local_addr().unwrap()), listener.address().to_string());
    thread::spawn(move || {
        let (near, far) = (relay.accept().unwrap().0, TcpStream::connect(target).unwrap());
        thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &near, &mut &far));
            std::io::copy(&mut &far, &mut &near)
        })
    });
    let outcome = answering(&listener, || endpoint(1, None).connect(&relayed, Duration::ZERO));
    assert_eq!(outcome.unwrap_err(), Error::WrongKey);
    assert!(listener.outcome().is_none());
}

#[test]
fn a_caller_without_the_key_sees_only_a_challenge() {
    let listener = endpoint(1, None);
    let heard = answering(&listener, || {
        let mut socket = TcpStream::connect(listener.address().to_string()).unwrap();
        socket.write_all(&[&b"verbcast"[..], &[0; 64]].concat()).unwrap();
        let mut heard = Vec::new();
        socket.read_to_end(&mut heard).unwrap();
        heard
    });
    assert_eq!((&heard[..8], &heard[40..]), (&b"verbcast"[..], &[0][..]));
}

#[test]
fn crossed_dials_make_one_link_and_it_can_be_made_again() {
    let ends = [endpoint(1, None), endpoint(1, None)];
    for round in 0..50u8 {
        let [mut a, mut b] = thread::scope(|scope| {
            let ends = &ends;
            let dial = |end: usize| {
                scope.spawn(move || ends[end].connect(ends[1 - end].address(), Duration::ZERO))
            };
            [0, 1].map(dial).map(|thread| thread.join().unwrap().unwrap())
        });
        a.send(&[round]).unwrap();
        a.flush();
        assert_eq!(b.peek(), Some(&[round][..]));
        assert!(ends.iter().all(|end| end.outcome().is_none()));
    }
}

#[test]
fn connecting_again_fails_until_the_first_link_is_dropped() {
    let (from, to) = (endpoint(1, None), endpoint(1, None));
    let first = dial(&from, &to).unwrap();
    assert!(matches!(dial(&from, &to), Err(Error::Invalid(_))));
    drop((first, to.connect(from.address(), Duration::ZERO).unwrap()));
    dial(&from, &to).unwrap();
}

#[test]
fn a_patient_dial_waits_for_a_late_peer_and_an_impatient_one_does_not() {
    // An address of its own on the loopback network, so that no other test can take the port.
    let mut config = Config::new(Key::from([1; 32]));
    config.listen = "127.0.0.77:0".parse().unwrap();
    let address = Endpoint::bind(config.clone()).unwrap().address().clone();
    let early = endpoint(1, None);
    let start = Instant::now();
    assert!(early.connect(&address, Duration::ZERO).unwrap_err().to_string().contains("refused"));
    assert!(start.elapsed() < Duration::from_secs(5));
    early.dial(&address, Duration::from_secs(30));
    config.listen = address.to_string().parse().unwrap();
    let late = Endpoint::bind(config).unwrap();
    answering(&late, || early.connect(&address, Duration::ZERO)).unwrap();
}

#[test]
fn keys_and_addresses_go_through_text() {
    let key = Key::generate().unwrap();
    let typed = format!("  {}\r\n", key.to_hex().to_uppercase());
    assert_eq!(typed.parse::<Key>().unwrap().to_hex(), key.to_hex());
    assert_eq!(format!("{key:?}"), "Key(..)");
    assert!("secret".parse::<Key>().unwrap_err().to_string().contains("64 hexadecimal digits"));
    assert_eq!(" [::1]:7400\n".parse::<Address>().unwrap().to_string(), "[::1]:7400");
    assert!("7400".parse::<Address>().is_err());
}
