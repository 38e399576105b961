//! Frames, cut up by a relay between two links.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::time::Instant;

use super::*;
use crate::wire::Pacer;
use crate::{Access, Loan, Pool};

/// A link, and the other end of its socket.
fn end() -> (Link, TcpStream) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let far = listener.accept().unwrap().0;
    [&socket, &far].iter().for_each(|it| it.set_nodelay(true).unwrap());
    let burst = Burst::new(&Pacer::new(Instant::now));
    (link(socket, &Poller::new().unwrap(), burst).unwrap(), far)
}

/// Passes on what has come, in pieces of any length, each of which `link` reads by itself.
fn relay(random: &mut fastrand::Rng, from: &TcpStream, (link, to): (&mut Link, &TcpStream)) {
    let most = 2 << random.u32(..16);
    let (mut from, mut to, mut bytes) = (from, to, vec![0; random.usize(1..most)]);
    from.set_nonblocking(true).unwrap();
    let count = from.read(&mut bytes).unwrap_or(0);
    to.write_all(&bytes[..count]).unwrap();
    link.poll_alone();
}

#[test]
fn frames_arrive_whole_wherever_the_reads_cut_them() {
    for seed in 0..30 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let ((mut sender, sent), (mut receiver, received)) = (end(), end());
        let bytes = Vec::from_iter((0..6000).map(|_| random.u8(..)));
        let pool = Pool::new().unwrap();
        let [source, target] =
            [pool.copy_of(&bytes), pool.zeroed(6000)].map(|it| Loan::from(it.unwrap()));
        let grant = receiver.grant(&target, Access::Write).unwrap();
        receiver.send(&[]).unwrap();
        receiver.flush();
        while sender.peek().is_none() {
            relay(random, &received, (&mut sender, &sent));
        }
        // There are more slots than the ring has, and after the grant's end reads go far ahead.
        let lens = Vec::from_iter((0..120).map(|_| random.usize(..6000) >> random.u32(..10)));
        for (index, &len) in lens.iter().enumerate() {
            match index {
                ..60 => sender
                    .write(&source, 100 * index..100 * index + 100, grant, 100 * index)
                    .unwrap(),
                60 => sender.release(grant),
                _ => {}
            }
            sender.send(&bytes[..len]).unwrap();
            sender.poll_alone();
        }
        for &len in &lens {
            while receiver.peek().is_none() || random.bool() {
                sender.poll_alone();
                relay(random, &sent, (&mut receiver, &received));
                assert_eq!(receiver.failure(), None, "seed {seed}");
            }
            assert_eq!(receiver.peek(), Some(&bytes[..len]), "seed {seed}");
            receiver.consume();
        }
        assert!(target.into_buffer().ok().unwrap()[..] == bytes, "seed {seed}");
    }
}
