//! The scenarios of reads and atomics.

use verbcast_verbs::{RemoteRange, Status};

use super::scenarios::failure_of;
use super::*;

pub fn bytes_of(completion: Completion) -> Vec<u8> {
    match completion {
        Completion::Read(buffer) => buffer.to_vec(),
        other => panic!("{other:?} is no read"),
    }
}

pub fn word_of(completion: Completion) -> u64 {
    match completion {
        Completion::Fetched(word) => word,
        other => panic!("{other:?} is no atomic"),
    }
}

pub fn reads_of_every_size_arrive_whole(device: &Device) {
    let (mut reader, _peer) = connected(device, device, &depths(4, 0));
    let source = filled(device, &pattern(300_004)).publish().unwrap();
    for len in [0, 1, 96, 97, 4096, 4097, 300_003] {
        let mut buffer = Buffer::new(device, len + 1).unwrap();
        buffer.set_len(len);
        reader.read(buffer, source.remote().slice(1..300_004).unwrap()).unwrap();
        let Completion::Read(mut buffer) = next(&mut reader) else {
            panic!("the read of {len} bytes failed");
        };
        assert_eq!(buffer.len(), len);
        buffer.set_len(len + 1);
        assert!(*buffer == [&source[1..=len], &[0]].concat());
    }
    let refused = reader.read(filled(device, b"abc"), source.remote().slice(0..2).unwrap());
    assert_eq!(refused.unwrap_err().error, PostError::TooLong { len: 3, max: 2 });
}

pub fn a_read_sees_earlier_requests_and_no_later_ones(device: &Device) {
    const LEN: usize = 20_000;
    let (mut pair, _peer) = connected(device, device, &depths(32, 0));
    let shared = Buffer::new(device, LEN).unwrap().expose_fully().unwrap();
    for round in 1..=8 {
        pair.write(filled(device, &[round; LEN]), shared.remote()).unwrap();
        pair.read(Buffer::new(device, LEN).unwrap(), shared.remote()).unwrap();
        if round % 2 == 0 {
            pair.fetch_add(shared.remote(), 1).unwrap();
        }
    }
    for round in 1..=8 {
        assert!(matches!(next(&mut pair), Completion::Sent(_)));
        assert!(bytes_of(next(&mut pair)) == [round; LEN], "round {round}");
        if round % 2 == 0 {
            assert_eq!(word_of(next(&mut pair)), u64::from_ne_bytes([round; 8]));
        }
    }
}

pub fn atomics_give_the_word_as_it_was(device: &Device) {
    // Its bytes all differ, so that a wrong byte order shows.
    const FIRST: u64 = 0x0102_0304_0506_07ff;
    let (mut pair, _peer) = connected(device, device, &depths(8, 0));
    let shared = filled(device, &[9; 24]).expose_fully().unwrap();
    shared.write(8, &FIRST.to_ne_bytes());
    let word = shared.remote().slice(8..24).unwrap();
    pair.fetch_add(word, 1).unwrap();
    pair.compare_swap(word, FIRST, 5).unwrap();
    pair.compare_swap(word, FIRST + 1, u64::MAX).unwrap();
    pair.fetch_add(word, 3).unwrap();
    assert_eq!([(); 4].map(|()| word_of(next(&mut pair))), [FIRST, FIRST + 1, FIRST + 1, u64::MAX]);
    assert_eq!(*shared.revoke().unwrap(), [[9; 8], 2u64.to_ne_bytes(), [9; 8]].concat());
}

/// More are in flight than a device serves at once, and their results' places are used again.
pub fn fetch_adds_from_two_queue_pairs_never_give_one_number_twice(device: &Device) {
    const EACH: usize = 100;
    let counter = Buffer::new(device, 8).unwrap().expose_fully().unwrap();
    let draw = || {
        let (mut pair, _peer) = connected(device, device, &depths(37, 0));
        let mut drawn = Vec::new();
        while drawn.len() < EACH {
            while drawn.len() + pair.in_flight() < EACH
                && pair.fetch_add(counter.remote(), 1).is_ok()
            {}
            drawn.push(word_of(next(&mut pair)));
        }
        assert!(drawn.is_sorted());
        drawn
    };
    let mut drawn = std::thread::scope(|scope| {
        let other = scope.spawn(draw);
        [draw(), other.join().unwrap()].concat()
    });
    drawn.sort_unstable();
    assert_eq!(drawn, Vec::from_iter(0..2 * EACH as u64));
}

pub fn an_atomic_on_anything_but_a_word_is_refused(device: &Device) {
    let (mut pair, _peer) = connected(device, device, &depths(4, 0));
    let shared = Buffer::new(device, 16).unwrap().expose_fully().unwrap();
    for range in [4..12, 8..15, 0..0] {
        let range = shared.remote().slice(range).unwrap();
        assert_eq!(pair.fetch_add(range, 1), Err(PostError::NotAWord));
        assert_eq!(pair.compare_swap(range, 0, 1), Err(PostError::NotAWord));
    }
    pair.fetch_add(shared.remote(), 1).unwrap();
    assert_eq!((word_of(next(&mut pair)), pair.in_flight()), (0, 0));
}

pub fn peers_can_do_only_what_they_were_granted(device: &Device) {
    let secret = || filled(device, b"a secret");
    let (writable, readable) = (secret().expose().unwrap(), secret().publish().unwrap());
    let revoked = secret().publish().unwrap();
    let (stale, _kept) = (revoked.remote(), revoked.revoke().unwrap());
    type Attempt<'a> = &'a dyn Fn(&mut QueuePair, RemoteRange);
    let read: Attempt = &|pair, at| pair.read(filled(device, &[0; 8]), at).unwrap();
    let write: Attempt = &|pair, at| pair.write(filled(device, &[0; 8]), at).unwrap();
    let add: Attempt = &|pair, at| pair.fetch_add(at, 1).unwrap();
    for (attempt, at) in [
        (read, writable.remote()),
        (add, writable.remote()),
        (write, readable.remote()),
        (add, readable.remote()),
        (read, stale),
    ] {
        let (mut pair, _peer) = connected(device, device, &depths(4, 0));
        attempt(&mut pair, at);
        let Completion::Failed { buffer, failure } = next(&mut pair) else {
            panic!("it was allowed");
        };
        assert_eq!(failure.status, Status::REMOTE_ACCESS);
        assert!(buffer.is_none_or(|buffer| *buffer == [0; 8]));
    }
    assert_eq!([&*writable.revoke().unwrap(), &*readable], [b"a secret"; 2]);
}

pub fn shutting_down_ends_reads_and_atomics(device: &Device) {
    // The peer never connects, so nothing can succeed.
    let peer = QueuePair::new(device, &depths(1, 0)).unwrap();
    let mut pair = QueuePair::new(device, &depths(4, 0)).unwrap();
    let shared = Buffer::new(device, 8).unwrap().expose_fully().unwrap();
    pair.connect(&peer.endpoint()).unwrap();
    pair.fetch_add(shared.remote(), 1).unwrap();
    pair.read(filled(device, &[7]), shared.remote()).unwrap();
    pair.flush().unwrap();
    pair.shut_down().unwrap();
    assert_eq!(failure_of(next(&mut pair)), Status::FLUSHED);
    assert!(matches!(next(&mut pair), Completion::Failed { buffer: Some(it), .. } if *it == [7]));
    assert_eq!(pair.in_flight(), 0);
}
