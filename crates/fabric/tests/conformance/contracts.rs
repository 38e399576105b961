//! What every fabric promises.

use std::time::{Duration, Instant};

use verbcast_fabric::{
    Access, Buffer, Error, Fabric, Grant, Loan, MAX_MAPPED_MESSAGE, MAX_MESSAGE, Sink,
};

use crate::rig::Rig;

fn contents(loan: &Loan, range: std::ops::Range<usize>) -> Vec<u8> {
    let mut bytes = vec![0; range.len()];
    Sink::from(&mut bytes[..]).copy_from(loan.source(range).unwrap());
    bytes
}

/// End 1 grants `buffer` to end 0.
fn granted(rig: &mut Rig, buffer: Buffer, access: Access) -> (Loan, Grant) {
    let loan = Loan::from(buffer);
    let grant = rig.link(1).grant(&loan, access).unwrap();
    rig.mark(1);
    (loan, grant)
}

pub fn messages_arrive_whole_in_order_and_once(rig: &mut Rig) {
    let lens = [0, 1, 3, 4, 47, 48, 49, MAX_MESSAGE - 1, MAX_MESSAGE];
    let mut sent = [Vec::new(), Vec::new()];
    // Several laps of any ring before anything is read, in both directions at once.
    for index in 0..600 {
        let len = lens
            .get(index / 2)
            .copied()
            .unwrap_or_else(|| rig.random.usize(..=MAX_MESSAGE) >> rig.random.u32(..8));
        let message = rig.bytes(len);
        rig.link(index % 2).send(&message).unwrap();
        if rig.random.bool() {
            rig.link(index % 2).flush();
        }
        sent[index % 2].push(message);
    }
    for (end, messages) in sent.iter().enumerate() {
        for message in messages {
            assert_eq!(&rig.receive(1 - end), message);
        }
        rig.mark(end);
    }
    assert!(matches!(rig.link(0).send(&[0; MAX_MESSAGE + 1]), Err(Error::Invalid(_))));
}

pub fn long_messages_arrive_whole_wherever_they_lie(rig: &mut Rig) {
    let most = if rig.link(0).maps() { MAX_MAPPED_MESSAGE } else { MAX_MESSAGE };
    assert!(rig.link(0).carries(most) && !rig.link(0).carries(most + 1));
    rig.link(0).set_links(1);
    // Bursts that wrap the ring at every slot, and two that overflow it.
    for burst in (1..20).chain([70, 70]) {
        // Now and then trays go back.
        let (mut sent, end) = (Vec::new(), usize::from(burst % 3 == 2));
        for _ in 0..burst {
            let any = rig.random.usize(..=most);
            let len = [most, most / 2, 1024, 4096 + 28, any, any >> 5][rig.random.usize(..6)];
            let (message, split) = (rig.bytes(len), rig.random.usize(..=len.min(40)));
            let (header, payload) = message.split_at(split);
            match rig.random.u32(..4) {
                0 if len <= MAX_MESSAGE => rig.link(end).send(&message).unwrap(),
                _ => {
                    rig.link(end).send_parts(split, |it| it.copy_from_slice(header), payload.into())
                }
            }
            if rig.random.bool() {
                rig.link(end).flush();
            }
            sent.push(message);
        }
        sent.iter().for_each(|message| assert!(rig.receive(1 - end) == *message));
    }
}

pub fn payload_that_looks_like_an_epoch_is_not_one(rig: &mut Rig) {
    for slot in 0..200u64 {
        let epochs: Vec<u8> =
            (0..1000).flat_map(|word| ((1 << 32) + slot + word % 70).to_ne_bytes()).collect();
        let message = &epochs[..if slot / 64 % 2 == 0 { 7996 } else { 4 }];
        rig.link(0).send(message).unwrap();
        assert_eq!(rig.receive(1), message);
        assert_eq!(rig.link(1).peek(), None);
    }
}

fn write_and_check(rig: &mut Rig, wrap: impl Fn(&Rig, usize, Vec<u8>) -> Buffer) {
    let len = 600_011;
    let bytes = rig.bytes(len);
    let source = Loan::from(wrap(rig, 0, bytes.clone()));
    let target = wrap(rig, 1, vec![0; len + 2]);
    let (target, grant) = granted(rig, target, Access::Write);
    let mut cuts: Vec<_> = (0..30).map(|_| rig.random.usize(..len)).chain([0, 0, len]).collect();
    cuts.sort_unstable();
    for cut in cuts.windows(2) {
        rig.link(0).write(&source, cut[0]..cut[1], grant, 1 + cut[0]).unwrap();
        rig.link(0).send(b"landed").unwrap();
        rig.link(0).flush();
    }
    for cut in cuts.windows(2) {
        rig.receive(1);
        assert!(contents(&target, 1..1 + cut[1]) == bytes[..cut[1]], "bytes before {}", cut[1]);
    }
    assert_eq!([contents(&target, 0..1), contents(&target, len + 1..len + 2)], [[0], [0]]);
    rig.until(|_| source.is_idle().then_some(()));
}

pub fn a_message_vouches_for_the_writes_before_it(rig: &mut Rig) {
    write_and_check(rig, |rig, end, bytes| rig.pools[end].copy_of(&bytes).unwrap());
}

pub fn adopted_memory_works_at_either_end(rig: &mut Rig) {
    for adopted in [[true, false], [false, true], [true, true]] {
        write_and_check(rig, |rig, end, bytes| match adopted[end] {
            true => rig.pools[end].adopt(bytes),
            false => rig.pools[end].copy_of(&bytes).unwrap(),
        });
    }
}

pub fn many_tiny_writes_all_land(rig: &mut Rig) {
    let bytes = rig.bytes(2000);
    let source = Loan::from(rig.pools[0].copy_of(&bytes).unwrap());
    let (target, grant) = granted(rig, rig.pools[1].zeroed(2000).unwrap(), Access::Write);
    (0..2000).for_each(|at| rig.link(0).write(&source, at..at + 1, grant, at).unwrap());
    rig.mark(0);
    assert_eq!(contents(&target, 0..2000), bytes);
}

pub fn a_granted_buffer_comes_back_only_after_its_release(rig: &mut Rig) {
    let (target, grant) = granted(rig, rig.pools[1].zeroed(100_000).unwrap(), Access::Write);
    let mut target = target.into_buffer().unwrap_err();
    assert!(target.freeze().is_none());
    // The source is dropped with its write in flight, and the pool must not hand it out again.
    let source = Loan::from(rig.pools[0].copy_of(&[7; 100_000]).unwrap());
    rig.link(0).write(&source, 0..100_000, grant, 0).unwrap();
    drop(source);
    let _next = rig.pools[0].copy_of(&[9; 100_000]).unwrap();
    rig.link(0).release(grant);
    rig.until(|_| target.is_idle().then_some(()));
    assert!(target.into_buffer().unwrap()[..] == [7; 100_000]);
}

pub fn nothing_is_written_outside_a_grant(rig: &mut Rig) {
    let source = Loan::from(rig.pools[0].copy_of(&[1; 16]).unwrap());
    let (target, grant) = granted(rig, rig.pools[1].zeroed(8).unwrap(), Access::Write);
    let (readable, read_only) = granted(rig, rig.pools[1].zeroed(8).unwrap(), Access::Read);
    let attempts = [
        (0..9, grant, 0),
        (0..1, grant, 8),
        (0..1, grant, usize::MAX),
        (15..17, grant, 0),
        (0..1, read_only, 0),
        (0..1, Grant(99), 0),
    ];
    for (range, grant, offset) in attempts {
        assert_eq!(rig.link(0).write(&source, range, grant, offset), Err(Error::BadGrant));
    }
    assert!(
        rig.link(0).map_mut(read_only, 0..1).is_none() && rig.link(0).map(grant, 0..9).is_none()
    );
    rig.link(0).release(grant);
    assert_eq!(rig.link(0).write(&source, 0..1, grant, 0), Err(Error::BadGrant));
    let frozen = Loan::from(rig.pools[1].zeroed(8).unwrap().freeze());
    assert_eq!(rig.link(1).grant(&frozen, Access::Write), Err(Error::BadGrant));
    rig.mark(0);
    assert_eq!([contents(&target, 0..8), contents(&readable, 0..8)], [[0; 8]; 2]);
}

pub fn only_shared_memory_maps(rig: &mut Rig) {
    let mut whole = rig.pools[1].copy_of(b"0123456789").unwrap();
    let (loan, grant) = granted(rig, whole.split_off(3), Access::Read);
    let shared = rig.link(1).fabric() == Fabric::Shm;
    assert_eq!(rig.link(1).shares(&loan), shared);
    let mut seen = [0; 4];
    let mapped = rig.link(0).map(grant, 1..5).map(|view| Sink::from(&mut seen[..]).copy_from(view));
    assert_eq!(mapped.map(|()| seen), shared.then_some(*b"4567"));
    assert_eq!(rig.link(0).tray(1).is_some(), shared);
}

pub fn a_dead_peer_is_reported_and_memory_comes_back(rig: &mut Rig) {
    let (target, grant) = granted(rig, rig.pools[1].zeroed(4 << 20).unwrap(), Access::Write);
    let source = Loan::from(rig.pools[0].zeroed(4 << 20).unwrap());
    rig.link(0).write(&source, 0..4 << 20, grant, 0).unwrap();
    rig.link(0).flush();
    rig.links[0] = None;
    assert!(source.is_idle());
    assert_eq!(rig.until(|rig| rig.link(1).failure().cloned()), Error::Closed);
    rig.link(1).send(b"into the void").unwrap();
    rig.link(1).flush();
    rig.links[1] = None;
    assert!(target.into_buffer().is_ok());
}

pub fn a_fenced_peer_cannot_write_into_memory_that_came_back(rig: &mut Rig) {
    let (target, grant) = granted(rig, rig.pools[1].zeroed(4096).unwrap(), Access::Write);
    let shared = rig.link(1).fabric() == Fabric::Shm;
    rig.links[1] = None;
    rig.pools[1].sweep();
    // A peer on shared memory cannot be stopped, so the pages are retired until it goes.
    assert_eq!(target.is_idle(), !shared);
    let source = Loan::from(rig.pools[0].copy_of(&[1; 4096]).unwrap());
    rig.link(0).write(&source, 0..4096, grant, 0).unwrap();
    rig.until(|rig| rig.link(0).failure().cloned());
    rig.links[0] = None;
    rig.until(|_| target.is_idle().then_some(()));
    assert_eq!(contents(&target, 0..4096), [u8::from(shared); 4096]);
}

/// Sleeps as a node does until the next message, and fails if a wake-up is lost.
fn sleep_for_message(
    link: &mut verbcast_fabric::Link,
    endpoint: &verbcast_fabric::Endpoint,
) -> Vec<u8> {
    const LOST: Duration = Duration::from_secs(30);
    loop {
        link.poll();
        if let Some(message) = link.peek().map(<[u8]>::to_vec) {
            link.consume();
            return message;
        }
        assert_eq!(link.failure(), None);
        let start = Instant::now();
        if link.arm() {
            endpoint.wait(LOST);
        }
        assert!(start.elapsed() < LOST, "a wake-up was lost");
    }
}

pub fn sleepers_wake_for_messages_and_for_room(rig: &mut Rig) {
    let [Some(mut asker), Some(mut answerer)] = std::mem::take(&mut rig.links) else {
        panic!("links are missing")
    };
    let ends = [0, 1].map(|end| rig.endpoint(end).unwrap());
    // A burst of 200 overfills the ring, so the asker has to be woken for room.
    let bursts = || (0..60).map(|round| if round % 20 == 0 { 200 } else { 1 });
    std::thread::scope(|scope| {
        let answering = scope.spawn(move || {
            for burst in bursts() {
                let bytes: usize =
                    (0..burst).map(|_| sleep_for_message(&mut answerer, ends[1]).len()).sum();
                answerer.send(&bytes.to_le_bytes()).unwrap();
                answerer.flush();
            }
            sleep_for_message(&mut answerer, ends[1]);
            answerer
        });
        for burst in bursts() {
            (0..burst).for_each(|_| asker.send(&[0; 5000]).unwrap());
            asker.flush();
            assert_eq!(sleep_for_message(&mut asker, ends[0]), (burst * 5000usize).to_le_bytes());
        }
        asker.send(b"end").unwrap();
        while !answering.is_finished() {
            asker.poll();
        }
    });
}
