//! Silent, slow and junk connections, and crowds of real ones.

use std::io::ErrorKind;
use std::net::TcpListener;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::hosts::isolated;
use super::*;

fn stranger(listener: &Endpoint) -> TcpStream {
    let socket = TcpStream::connect(listener.address().to_string()).unwrap();
    socket.set_nonblocking(true).unwrap();
    listener.wait(Duration::ZERO);
    socket
}

fn is_open(mut socket: &TcpStream) -> bool {
    loop {
        match socket.read(&mut [0; 64]) {
            Ok(1..) => {}
            other => return other.is_err_and(|error| error.kind() == ErrorKind::WouldBlock),
        }
    }
}

fn count(folder: &str) -> usize {
    std::fs::read_dir(folder).unwrap().count()
}

fn limit_descriptors(current: Option<u64>) {
    setrlimit(Resource::Nofile, Rlimit { current, ..getrlimit(Resource::Nofile) }).unwrap();
}

#[test]
fn thousands_of_silent_connections_get_no_thread_few_descriptors_and_delay_nobody() {
    isolated(|| {
        limit_descriptors(Some(1024));
        let listener = endpoint(1, None);
        limit_descriptors(getrlimit(Resource::Nofile).maximum);
        let (threads, descriptors) = (count("/proc/self/task"), count("/proc/self/fd"));
        let silent: Vec<_> = (0..3000).map(|_| stranger(&listener)).collect();
        assert_eq!(count("/proc/self/task"), threads);
        assert!(count("/proc/self/fd") <= descriptors + silent.len() + 256);
        dial(&endpoint(1, None), &listener).unwrap();
        // The link did not have to wait for the silent ones to time out.
        assert!(!is_open(&silent[0]) && is_open(&silent[2999]));
        assert_eq!(listener.refusals(), []);
    });
}

#[test]
fn junk_is_refused_at_once_and_drips_delay_nobody() {
    let (listener, mut random) = (endpoint(1, None), fastrand::Rng::with_seed(1));
    for len in 1..100 {
        let (mut socket, mut junk) = (stranger(&listener), vec![b'G'; len]);
        random.fill(&mut junk[1..]);
        socket.write_all(&junk).unwrap();
        until(&[&listener], || (!is_open(&socket)).then_some(()));
    }
    let mut drips: Vec<_> = (0..20).map(|_| stranger(&listener)).collect();
    for (sent, byte) in [&b"verbcast"[..], &[7; 63]].concat().into_iter().enumerate() {
        drips.iter_mut().for_each(|drip| drip.write_all(&[byte]).unwrap());
        listener.wait(Duration::ZERO);
        if sent % 30 == 0 {
            dial(&endpoint(1, None), &listener).unwrap();
        }
    }
    assert!(drips.iter().all(is_open));
    drips[0].write_all(&[7]).unwrap();
    until(&[&listener], || (!is_open(&drips[0])).then_some(()));
    let reasons: Vec<_> = listener.refusals().into_iter().map(|it| it.reason).collect();
    let junk = Error::Incompatible("what connected is not a verbcast node".into());
    assert_eq!(reasons, [junk, Error::WrongKey]);
}

#[test]
fn a_dialler_that_was_turned_away_dials_again_even_without_patience() {
    // No other test can take the port here, or hold on to it in a process that it is starting.
    isolated(|| {
        let (from, door) = (endpoint(1, None), TcpListener::bind("127.0.0.79:0").unwrap());
        let listen = door.local_addr().unwrap();
        from.dial(&listen.into(), Duration::ZERO);
        drop(door.accept().unwrap());
        let second = door.accept().unwrap();
        drop(door);
        let to = bind(|config| config.listen = listen).unwrap();
        drop(second);
        outcome(&from, &to).1.unwrap();
    });
}

#[test]
fn a_burst_of_diallers_gets_through_a_lobby_that_is_smaller() {
    isolated(|| {
        limit_descriptors(Some(256));
        let listener = endpoint(1, Some(Fabric::Tcp));
        limit_descriptors(getrlimit(Resource::Nofile).maximum);
        let diallers: Vec<_> = (0..255).map(|_| endpoint(1, None)).collect();
        diallers.iter().for_each(|it| it.dial(listener.address(), Duration::from_secs(60)));
        let links: Vec<_> = diallers.iter().map(|_| outcome(&listener, &listener)).collect();
        assert!(links.iter().all(|(_, link)| link.is_ok()));
        for dialler in &diallers {
            outcome(dialler, &listener).1.unwrap();
        }
    });
}

#[test]
fn a_listener_that_is_no_node_is_named_as_such() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let from = endpoint(1, None);
    from.dial(&server.local_addr().unwrap().into(), Duration::from_secs(3600));
    let (mut socket, _) = server.accept().unwrap();
    socket.write_all(b"SSH").unwrap();
    let error = outcome(&from, &from).1.unwrap_err();
    assert_eq!(error.to_string(), "what listens there is not a verbcast node");
}
