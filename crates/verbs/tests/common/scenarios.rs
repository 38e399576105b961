//! What must hold on any device. Running these on SoftRoCE too keeps the fake honest.

use verbcast_verbs::{ConnectOptions, Status};

use super::*;

/// Passes the names of the scenarios to a macro that makes tests of them.
#[macro_export]
macro_rules! for_each_scenario {
    ($define:ident) => {
        $define! {
            scenarios:
            writes_of_every_size_land_whole
            messages_arrive_in_order_with_their_lengths
            a_sleeping_thread_is_woken
            only_a_completion_after_arming_wakes
            unsignalled_writes_never_fill_the_queue_for_good
            a_write_beyond_the_grant_fails_both_ends
            a_revoked_buffer_cannot_be_written
            a_message_longer_than_its_receive_fails_both_ends
            a_missing_receive_fails_in_finite_time
            only_the_writer_learns_that_its_peer_is_gone
            shutting_down_returns_every_buffer
            a_drain_ends_after_unsignalled_successes
            a_dropped_queue_pair_does_not_confuse_its_successor
            things_drop_in_any_order
        }
        $define! {
            fetches:
            reads_of_every_size_arrive_whole
            a_read_sees_earlier_requests_and_no_later_ones
            atomics_give_the_word_as_it_was
            fetch_adds_from_two_queue_pairs_never_give_one_number_twice
            an_atomic_on_anything_but_a_word_is_refused
            peers_can_do_only_what_they_were_granted
            shutting_down_ends_reads_and_atomics
        }
    };
}

pub fn failure_of(completion: Completion) -> Status {
    match completion {
        Completion::Failed { failure, .. } => failure.status,
        other => panic!("{other:?} is no failure"),
    }
}

pub fn writes_of_every_size_land_whole(device: &Device) {
    let (mut writer, mut reader) = connected(device, device, &depths(4, 1));
    for len in [0, 1, 96, 97, 220, 221, 4096, 4097, 1_000_003] {
        let target = Buffer::new(device, len + 2).unwrap().expose().unwrap();
        let inside = target.remote().slice(1..len as u64 + 1).unwrap();
        let sent = u32::MAX - len as u32;
        reader.expect_immediates(1).unwrap();
        writer.write_with_immediate(filled(device, &pattern(len)), inside, sent).unwrap();
        assert!(matches!(next(&mut writer), Completion::Sent(buffer) if *buffer == pattern(len)));
        let Completion::Written { immediate, len: landed, buffer: None } = next(&mut reader) else {
            panic!("the write of {len} bytes did not land");
        };
        assert_eq!((immediate, landed as usize), (sent, len));
        assert!(*target.revoke().unwrap() == [&[0], &*pattern(len), &[0]].concat());
    }
}

pub fn messages_arrive_in_order_with_their_lengths(device: &Device) {
    let (mut sender, mut receiver) = connected(device, device, &depths(8, 8));
    let lengths = [5, 0, 10_000, 200];
    for len in lengths {
        receiver.receive(Buffer::new(device, 10_000).unwrap()).unwrap();
        sender.send(filled(device, &pattern(len))).unwrap();
    }
    for len in lengths {
        assert!(matches!(next(&mut sender), Completion::Sent(buffer) if buffer.len() == len));
        let Completion::Received { buffer: Some(buffer), immediate: None } = next(&mut receiver)
        else {
            panic!("the message of {len} bytes did not arrive");
        };
        assert!(*buffer == pattern(len));
    }
    assert_eq!(sender.in_flight() + receiver.in_flight(), 0);
}

pub fn a_sleeping_thread_is_woken(device: &Device) {
    const ROUNDS: u8 = 100;
    let (mut ping, mut pong) = connected(device, device, &depths(ROUNDS.into(), ROUNDS.into()));
    let target = Buffer::new(device, 0).unwrap().expose().unwrap();
    let play = |pair: &mut QueuePair, serves: bool| {
        let start = Instant::now();
        for round in 0..u32::from(ROUNDS) {
            for hits in [serves, !serves] {
                if hits {
                    pair.write_with_immediate(filled(device, &[]), target.remote(), round).unwrap();
                    pair.flush().unwrap();
                } else {
                    let ball = std::iter::repeat_with(|| next(pair))
                        .find(|completion| !matches!(completion, Completion::Sent(_)));
                    assert!(
                        matches!(ball, Some(Completion::Written { immediate, .. }) if immediate == round)
                    );
                }
            }
        }
        // A lost wake-up costs a whole timeout.
        assert!(start.elapsed() < PATIENCE);
    };
    ping.expect_immediates(ROUNDS.into()).unwrap();
    pong.expect_immediates(ROUNDS.into()).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| play(&mut pong, false));
        play(&mut ping, true);
    });
    assert!(pong.failure().is_none() && ping.failure().is_none());
}

pub fn only_a_completion_after_arming_wakes(device: &Device) {
    let mut link = Loopback::new(device, &depths(4, 0), 8);
    link.write(0, 4, None).unwrap();
    link.signal_and_ring();
    assert_eq!(link.events(1), [Event::Sent { id: 0 }]);
    link.queue.arm().unwrap();
    assert!(!readable(&link.queue, Duration::ZERO));
    assert_eq!(link.queue.take_events().unwrap(), 0);

    link.write(4, 4, None).unwrap();
    link.signal_and_ring();
    assert!(readable(&link.queue, PATIENCE));
    assert_eq!(link.queue.take_events().unwrap(), 1);
    assert!(!readable(&link.queue, Duration::ZERO));
    assert_eq!(link.events(1), [Event::Sent { id: 4 }]);
}

pub fn unsignalled_writes_never_fill_the_queue_for_good(device: &Device) {
    for depth in [1, 2, 7, 16] {
        let mut link = Loopback::new(device, &depths(depth, 0), 100);
        for offset in 0..100 {
            if link.pairs[0].free_send_slots() == 0 {
                assert_eq!(link.write(offset, 1, None), Err(PostError::Full));
                link.pairs[0].ring().unwrap();
                assert_eq!(link.poll_until(|link, _| link.pairs[0].free_send_slots() > 0), []);
            }
            link.write(offset, 1, None).unwrap();
        }
        link.signal_and_ring();
        assert_eq!(link.events(1), [Event::Sent { id: 99 }]);
        assert_eq!(link.pairs[0].free_send_slots(), depth as usize);
        assert_eq!(link.target.contents(), pattern(100));
    }
}

pub fn a_write_beyond_the_grant_fails_both_ends(device: &Device) {
    let mut link = Loopback::new(device, &depths(4, 2), 8);
    for pair in &mut link.pairs {
        pair.post_empty_receives(2).unwrap();
    }
    let (operation, from) = (Operation::Write(link.target.remote(1)), link.source.local(0, 8));
    // SAFETY: the source does not change, and is dropped after the queue pairs.
    unsafe { link.pairs[0].queue(&Request { operation, from, id: 9, signalled: false }).unwrap() };
    link.pairs[0].ring().unwrap();
    let events = link.poll_until(|link, _| link.pairs.iter().all(raw::QueuePair::is_drained));
    assert_eq!(events.len(), 5);
    assert!(
        events.iter().any(|e| matches!(e, Event::Failed { id: 9, queue: raw::Queue::Send, .. }))
    );
    let failure = link.pairs[0].failure().unwrap();
    assert_eq!(failure.status, Status::REMOTE_ACCESS);
    assert_eq!(link.write(0, 1, None), Err(PostError::Failed(failure)));
    assert_eq!(link.target.contents(), [0; 8]);
}

pub fn a_revoked_buffer_cannot_be_written(device: &Device) {
    let (mut writer, _reader) = connected(device, device, &depths(4, 0));
    let exposed = filled(device, b"keep").expose().unwrap();
    let (range, kept) = (exposed.remote(), exposed.revoke().unwrap());
    writer.write(filled(device, b"lose"), range).unwrap();
    assert_eq!(failure_of(next(&mut writer)), Status::REMOTE_ACCESS);
    assert_eq!(&*kept, b"keep");
}

pub fn a_message_longer_than_its_receive_fails_both_ends(device: &Device) {
    let (mut sender, mut receiver) = connected(device, device, &depths(4, 1));
    receiver.receive(Buffer::new(device, 4).unwrap()).unwrap();
    sender.send(filled(device, b"too long")).unwrap();
    assert_ne!(failure_of(next(&mut sender)), Status::FLUSHED);
    assert_ne!(failure_of(next(&mut receiver)), Status::FLUSHED);
}

pub fn a_missing_receive_fails_in_finite_time(device: &Device) {
    let (mut writer, _reader) = connected(device, device, &depths(4, 1));
    let target = Buffer::new(device, 1).unwrap().expose().unwrap();
    writer.write_with_immediate(filled(device, &[1]), target.remote(), 0).unwrap();
    assert_eq!(failure_of(next(&mut writer)), Status::RECEIVER_NOT_READY);
}

pub fn only_the_writer_learns_that_its_peer_is_gone(device: &Device) {
    let connect = ConnectOptions { timeout: Duration::from_millis(10), ..Default::default() };
    let (mut survivor, gone) =
        connected(device, device, &QueuePairOptions { connect, ..depths(4, 1) });
    let target = Buffer::new(device, 1).unwrap().expose().unwrap();
    survivor.expect_immediates(1).unwrap();
    drop(gone);
    assert!(survivor.wait(Duration::from_millis(20)).unwrap().is_none());
    survivor.write(filled(device, &[1]), target.remote()).unwrap();
    assert_eq!(failure_of(next(&mut survivor)), Status::RETRIES_EXCEEDED);
}

pub fn shutting_down_returns_every_buffer(device: &Device) {
    // The peer never connects, so nothing can succeed.
    let peer = QueuePair::new(device, &depths(1, 0)).unwrap();
    let mut pair = QueuePair::new(device, &depths(4, 2)).unwrap();
    pair.receive(filled(device, &[4])).unwrap();
    pair.connect(&peer.endpoint()).unwrap();
    pair.send(filled(device, &[1])).unwrap();
    pair.send(filled(device, &[2])).unwrap();
    pair.flush().unwrap();
    pair.send(filled(device, &[3])).unwrap();
    pair.shut_down().unwrap();
    for expected in 1..=4 {
        let Completion::Failed { buffer: Some(buffer), failure } = next(&mut pair) else {
            panic!("buffer {expected} did not come back");
        };
        assert_eq!((buffer[0], failure.status), (expected, Status::FLUSHED));
    }
    assert_eq!(pair.in_flight(), 0);
    assert!(matches!(pair.send(filled(device, &[])).unwrap_err().error, PostError::Failed(_)));
}

pub fn a_drain_ends_after_unsignalled_successes(device: &Device) {
    let mut link = Loopback::new(device, &depths(64, 1), 8);
    link.pairs[1].post_empty_receives(1).unwrap();
    link.write(0, 4, None).unwrap();
    link.write(4, 4, Some(1)).unwrap();
    link.pairs[0].ring().unwrap();
    assert_eq!(link.events(1), [Event::Written { id: 0, len: 4, immediate: 1 }]);
    link.pairs[0].shut_down().unwrap();
    assert!(!link.pairs[0].is_drained());
    link.poll_until(|link, _| link.pairs[0].is_drained());
    assert_eq!(link.pairs[0].free_send_slots(), 64);
}

pub fn a_dropped_queue_pair_does_not_confuse_its_successor(device: &Device) {
    let options = depths(1, 4);
    let queue = raw::CompletionQueue::new(device, 2 * options.completions()).unwrap();
    let mut old = raw::QueuePair::new(&queue, 7, &options).unwrap();
    old.post_empty_receives(4).unwrap();
    drop(old);
    let mut new = raw::QueuePair::new(&queue, 7, &options).unwrap();
    new.post_empty_receives(4).unwrap();
    assert_eq!(queue.available(), options.completions() - 4);
    for completion in queue.poll(&mut [raw::Completion::default(); 8]).unwrap() {
        assert_eq!((completion.tag(), new.complete(completion)), (7, None));
    }
    assert_eq!(queue.available(), options.completions());
    assert_eq!((new.failure(), new.free_receive_slots()), (None, 0));
}

pub fn things_drop_in_any_order(device: &Device) {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let (mut writer, mut reader) = connected(device, device, &depths(4, 1));
        let target = Buffer::new(device, 1 << 18).unwrap().expose().unwrap();
        reader.receive(Buffer::new(device, 1 << 18).unwrap()).unwrap();
        writer.write(Buffer::new(device, 1 << 18).unwrap(), target.remote()).unwrap();
        writer.send(Buffer::new(device, 1 << 18).unwrap()).unwrap();
        writer.flush().unwrap();
        assert_eq!(writer.in_flight() + reader.in_flight(), 3);
        let mut things: [Option<Box<dyn Send>>; 3] =
            [Some(Box::new(writer)), Some(Box::new(reader)), Some(Box::new(target))];
        order.into_iter().for_each(|index| things[index] = None);
    }
    messages_arrive_in_order_with_their_lengths(device);
}
