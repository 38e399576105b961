//! What a peer sends while a link is made, and on it. Each harness talks to sockets of its own.

use std::io::Write;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use verbcast_fabric::fuzzing::{self as door, FIRST_EPOCH};
use verbcast_fabric::sim::Sim;
use verbcast_fabric::{Access, Error, Grant, Link, Loan, Pool};

use crate::{Decoder, joined, link_after, messages};

const GRANTED_BYTES: usize = 64;

/// Ring slots and the link's records in them, as a peer on shared memory stores them.
pub const SLOTS: Decoder = Decoder {
    samples: || {
        // One of the peer's trays, and a message in another.
        let tray = |index: u32, rest: &[u32]| {
            [(1 << 31) + index]
                .iter()
                .chain(rest)
                .flat_map(|word| word.to_ne_bytes())
                .collect::<Vec<_>>()
        };
        vec![joined(&slots()), joined(&[slot(&[(4, &tray(4, &[])), (5, &tray(7, &[36, 300]))])])]
    },
    decode: |bytes| {
        let pools = [(); 2].map(|()| Pool::new().unwrap());
        // What the peer's grants may name.
        let _theirs = pools[1].recycled(1 << 19).unwrap();
        let (link, _peer) = Sim::shared_memory_link(&pools[0], &pools[1]).unwrap();
        with_grant(link, |link| {
            let mut slots = (FIRST_EPOCH..).zip(messages(bytes)).take(8);
            slots.all(|(epoch, slot)| door::store_slot(link, epoch, slot) && read_all(link))
        })
    },
};

/// The frames of a link on TCP.
pub const FRAMES: Decoder = Decoder {
    samples: || {
        let frame = |is_slot: u32, position: u64, body: &[u8]| {
            let (start, len) = ([is_slot, 0].map(u32::to_ne_bytes), body.len() as u64);
            [start.as_flattened(), &position.to_ne_bytes(), &len.to_ne_bytes(), body].concat()
        };
        let slot = |(epoch, slot): (u64, Vec<u8>)| {
            frame(1, epoch, &[&slot[..], &epoch.to_ne_bytes()].concat())
        };
        let slots = (FIRST_EPOCH..).zip(slots()).flat_map(slot);
        vec![frame(0, 8, b"a write").into_iter().chain(slots).collect()]
    },
    decode: |bytes| {
        let (socket, _peer) = socket_after(bytes);
        with_grant(door::tcp_link(socket).unwrap(), |link| {
            while link.failure().is_none() {
                link.poll_alone();
                read_all(link);
            }
            link.failure() == Some(&Error::Closed)
        })
    },
};

/// The immediates of a link on verbs. A message is one, and the slot that came with it.
pub const IMMEDIATES: Decoder = Decoder {
    samples: || {
        let write = |(epoch, slot)| [door::immediate(epoch).to_ne_bytes().to_vec(), slot].concat();
        vec![joined(&Vec::from_iter((FIRST_EPOCH..).zip(slots()).map(write)))]
    },
    decode: |bytes| {
        with_grant(Sim::new(0).link(0, 1).unwrap().0, |link| {
            (FIRST_EPOCH..).zip(messages(bytes)).take(8).all(|(epoch, write)| {
                let Some((&immediate, slot)) = write.split_first_chunk() else { return false };
                door::store_slot(link, epoch, slot);
                door::land(link, u32::from_ne_bytes(immediate)).is_ok() && read_all(link)
            })
        })
    },
};

/// The proof of the key, at both ends. Accepted means that it got as far as comparing proofs.
pub const PROOF: Decoder = Decoder {
    samples: || vec![[&b"verbcast"[..], &[1; 65]].concat()],
    decode: |bytes| {
        let outcomes = [true, false].map(|dials| {
            let (socket, mut peer) = UnixStream::pair().unwrap();
            peer.write_all(bytes).and_then(|()| peer.shutdown(Shutdown::Write)).unwrap();
            refusal(door::prove(socket, dials).expect_err("it got in without the key"))
        });
        outcomes == [Error::WrongKey, Error::WrongKey]
    },
};

/// The handshake after the proof, at both ends.
pub const HANDSHAKE: Decoder = Decoder {
    samples: || vec![door::greeting()],
    decode: |bytes| {
        let linked = [true, false].map(|dials| {
            let (socket, _peer) = socket_after(bytes);
            door::shake_hands(socket, dials).map_err(refusal) == Ok(true)
        });
        linked == [true; 2]
    },
};

/// The measuring of a link, at both ends. Accepted means that only the peer's going ended it.
pub const GAUGE: Decoder = Decoder {
    samples: || {
        vec![
            joined(&[[0], [1], [1], [3]]),
            joined(&[[3]].into_iter().chain([[2]; 24]).collect::<Vec<_>>()),
        ]
    },
    decode: |bytes| {
        let outcomes = [true, false].map(|leads| {
            let mut link = link_after(bytes);
            let outcome = door::measure(&mut link, leads).map_err(refusal);
            assert!(link.speed().byte_s.is_finite());
            outcome
        });
        matches!(outcomes[1], Ok(()) | Err(Error::Closed))
    },
};

/// The peer has said all that it will, so nothing may wait for a timeout.
fn refusal(error: Error) -> Error {
    assert_ne!(error, Error::TimedOut);
    error
}

/// A slot without its epoch word, from each record's kind and body.
fn slot(records: &[(u32, &[u8])]) -> Vec<u8> {
    let record = |&(kind, body): &(u32, &[u8])| {
        assert!(body.len().is_multiple_of(4));
        [body, &((body.len() as u32) << 8 | kind).to_ne_bytes()].concat()
    };
    let records: Vec<_> = records.iter().rev().flat_map(record).collect();
    [&records[..], &(records.len() as u32).to_ne_bytes()].concat()
}

/// Two slots that hold a record of each kind that all fabrics have.
fn slots() -> [Vec<u8>; 2] {
    // Grant 0, writable and direct: 64 bytes at offset 128 of an arena of one page.
    let (flags, place) =
        ([0, 0, 1, 1].map(u16::to_ne_bytes), [64, 0, 4096, 128].map(u64::to_ne_bytes));
    let terms = [flags.as_flattened(), place.as_flattened()].concat();
    let piece = [&[0; 4][..], &56u64.to_ne_bytes(), b"the last"].concat();
    [slot(&[(1, &terms), (0, b"word"), (3, &piece)]), slot(&[(2, &[0; 4]), (0, b"")])]
}

/// Reads every message, and uses the peer's first grant. Returns whether the link is still up.
fn read_all(link: &mut Link) -> bool {
    while let Some(message) = link.peek() {
        std::hint::black_box(message.to_vec());
        link.consume();
    }
    link.map_mut(Grant(0), 56..64).into_iter().for_each(|it| it.copy_from(b"anything"[..].into()));
    link.failure().is_none()
}

/// Runs `feed` while the peer has a grant, and checks that the memory after that is left alone.
fn with_grant(mut link: Link, feed: impl FnOnce(&mut Link) -> bool) -> bool {
    let mut granted = Pool::new().unwrap().adopt(vec![0; 2 * GRANTED_BYTES]);
    let beyond = granted.split_off(GRANTED_BYTES);
    link.grant(&Loan::from(granted), Access::Write).unwrap();
    let accepted = feed(&mut link);
    assert_eq!(beyond[..], [0; GRANTED_BYTES]);
    accepted
}

/// A connection on loopback whose peer has sent `bytes` and will send no more, and that peer.
fn socket_after(bytes: &[u8]) -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (socket, _) = listener.accept().unwrap();
    // Or closed connections would use up the ports.
    set_socket_linger(&socket, Some(Duration::ZERO)).unwrap();
    peer.write_all(bytes).and_then(|()| peer.shutdown(Shutdown::Write)).unwrap();
    (socket, peer)
}
