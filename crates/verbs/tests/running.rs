//! Posting, polling and failing, on a device that is stricter than SoftRoCE.

mod common;

use std::time::Duration;

use common::*;
use verbcast_verbs::fake::{Config, PortConfig};
use verbcast_verbs::raw::{self, Event, Local, Operation, Request};
use verbcast_verbs::*;

fn with_max_message(max_message_bytes: u32) -> PortConfig {
    PortConfig { max_message_bytes, ..PortConfig::roce(1) }
}

#[test]
fn bytes_and_plain_writes_land_in_any_order_until_an_immediate_vouches() {
    let (mut last_byte_early, mut overtaken) = (false, false);
    for seed in 0..16 {
        on_fake(Config { seed, ..Config::default() }, |fake| {
            let mut link = Loopback::new(&open(fake, 0), &depths(64, 1), 3000);
            fake.set_paused(true);
            link.pairs[1].post_empty_receives(1).unwrap();
            link.write(0, 1000, None).unwrap();
            link.write(1000, 1000, None).unwrap();
            link.write(2000, 1000, Some(1)).unwrap();
            link.pairs[0].ring().unwrap();
            while link.poll().is_empty() {
                assert!(fake.step());
                let landed = link.target.contents();
                last_byte_early |= landed[999] != 0 && landed[0] == 0;
                overtaken |= !landed[1000..2000].contains(&0) && landed[..1000].contains(&0);
            }
            assert_eq!(link.target.contents(), pattern(3000));
        });
    }
    assert!(last_byte_early && overtaken);
}

#[test]
fn each_immediate_uses_a_receive_and_keeps_its_own_value_across_the_wrap() {
    on_fake(Config::default(), |fake| {
        let mut link = Loopback::new(&open(fake, 0), &depths(64, 4), 8);
        let values = [u32::MAX - 1, u32::MAX, 0, 1];
        link.pairs[1].post_empty_receives(4).unwrap();
        assert_eq!(link.pairs[1].post_empty_receives(1), Err(PostError::Full));
        values.into_iter().for_each(|value| link.write(0, 8, Some(value)).unwrap());
        link.pairs[0].ring().unwrap();
        assert_eq!(
            link.events(4),
            values.map(|immediate| Event::Written { id: 0, len: 8, immediate })
        );
        assert_eq!(link.pairs[1].free_receive_slots(), 4);
        assert_eq!(fake.counters().receive_doorbells, 1);
    });
}

#[test]
fn writes_are_split_at_the_smaller_limit_and_give_one_immediate() {
    for limits in [[1000, 1 << 20], [1 << 20, 1000]] {
        on_fake(Config::with_ports(limits.map(with_max_message)), |fake| {
            let (a, b) = (open(fake, 0), open(fake, 1));
            let (mut writer, mut reader) = connected(&a, &b, &depths(16, 2));
            let target = Buffer::new(&b, 4001).unwrap().expose().unwrap();
            reader.expect_immediates(2).unwrap();
            writer.write_with_immediate(filled(&a, &pattern(4001)), target.remote(), 9).unwrap();
            assert!(matches!(next(&mut writer), Completion::Sent(_)));
            assert!(matches!(next(&mut reader), Completion::Written { immediate: 9, .. }));
            assert!(reader.poll().unwrap().is_none());
            assert_eq!(*target.revoke().unwrap(), pattern(4001));
            assert_eq!(fake.counters().work_requests, 5);
            let refused = writer.send(filled(&a, &pattern(1001))).unwrap_err();
            assert_eq!(refused.error, PostError::TooLong { len: 1001, max: 1000 });
        });
    }
}

#[test]
fn a_split_write_is_queued_whole_or_not_at_all() {
    on_fake(Config::with_ports([with_max_message(10)]), |fake| {
        let mut link = Loopback::new(&open(fake, 0), &depths(16, 0), 200);
        assert_eq!(link.write(0, 131, None), Err(PostError::TooLong { len: 131, max: 130 }));
        link.write(0, 70, None).unwrap();
        assert_eq!(link.write(70, 130, None), Err(PostError::Full));
        assert_eq!(link.pairs[0].queued(), 7);
        link.pairs[0].ring().unwrap();
        link.poll_until(|link, _| link.pairs[0].free_send_slots() >= link.pairs[0].slots_for(130));
        link.write(70, 130, None).unwrap();
        link.signal_and_ring();
        assert_eq!(link.events(1), [Event::Sent { id: 70 }]);
        assert_eq!(link.target.contents(), pattern(200));
    });
}

#[test]
fn the_inline_size_comes_down_to_what_the_device_takes() {
    for (limit, expected) in [(0, 0), (101, 96), (4096, 220)] {
        let mut config = Config::default();
        config.devices[0].max_inline_bytes = limit;
        on_fake(config, |fake| {
            let mut link = Loopback::new(&open(fake, 0), &depths(4, 0), 256);
            assert_eq!(link.pairs[0].inline_bytes(), expected);
            link.write(0, expected, None).unwrap();
            link.write(0, expected + 1, None).unwrap();
            link.pairs[0].ring().unwrap();
            assert_eq!(fake.counters().inline_requests, u64::from(expected > 0));
        });
    }
}

#[test]
fn inline_bytes_need_no_region_and_are_free_after_the_doorbell() {
    on_fake(Config::default(), |fake| {
        let mut link = Loopback::new(&open(fake, 0), &depths(4, 0), 8);
        let mut bytes = [7u8; 8];
        let from = Local { addr: bytes.as_ptr() as u64, len: 8, lkey: 0 };
        let operation = Operation::Write(link.target.remote(0));
        // SAFETY: the bytes are inline, and unchanged until the doorbell.
        unsafe {
            link.pairs[0].queue(&Request { operation, from, id: 1, signalled: true }).unwrap()
        };
        link.pairs[0].ring().unwrap();
        std::hint::black_box(&mut bytes).fill(0);
        assert_eq!(link.events(1), [Event::Sent { id: 1 }]);
        assert_eq!(link.target.contents(), [7; 8]);
    });
}

#[test]
fn a_chain_costs_one_doorbell_and_one_completion() {
    on_fake(Config::default(), |fake| {
        let device = open(fake, 0);
        let (mut writer, _reader) = connected(&device, &device, &depths(128, 0));
        let target = Buffer::new(&device, 20).unwrap().expose().unwrap();
        for index in 0..20 {
            let to = target.remote().slice(index..index + 1).unwrap();
            writer.write(filled(&device, &[index as u8 + 1]), to).unwrap();
        }
        for index in 0..20 {
            assert!(
                matches!(next(&mut writer), Completion::Sent(buffer) if *buffer == [index + 1])
            );
        }
        let counters = fake.counters();
        assert_eq!((counters.work_requests, counters.doorbells, counters.completions), (20, 1, 1));
        let mut tail = [0; 15];
        target.read(5, &mut tail);
        assert_eq!(tail, pattern(20)[5..]);
    });
}

#[test]
fn a_partly_posted_chain_goes_on_where_it_stopped() {
    on_fake(Config::default(), |fake| {
        let mut link = Loopback::new(&open(fake, 0), &depths(64, 5), 5);
        fake.reject_post_after(3);
        let result = link.pairs[1].post_empty_receives(5);
        assert!(matches!(result, Err(PostError::Rejected { posted: 3, .. })));
        link.pairs[1].post_empty_receives(2).unwrap();

        (0..5).for_each(|offset| link.write(offset, 1, Some(offset as u32)).unwrap());
        fake.reject_post_after(2);
        assert!(matches!(link.pairs[0].ring(), Err(PostError::Rejected { posted: 2, .. })));
        assert_eq!((link.pairs[0].queued(), link.poll().len()), (3, 2));
        link.pairs[0].ring().unwrap();
        assert_eq!(
            link.poll(),
            [2, 3, 4].map(|immediate| Event::Written { id: 0, len: 1, immediate })
        );
        assert_eq!((link.target.contents(), fake.counters().work_requests), (pattern(5), 5));
    });
}

#[test]
fn a_completion_queue_holds_a_flush_of_everything_and_refuses_more() {
    on_fake(Config::default(), |fake| {
        let options = depths(16, 8);
        let mut link = Loopback::new(&open(fake, 0), &options, 16);
        let error = raw::QueuePair::new(&link.queue, 2, &options).unwrap_err();
        assert!(matches!(error, Error::CompletionQueueFull { needed: 25, available: 0 }));

        fake.set_paused(true);
        link.write(0, 1, None).unwrap();
        link.pairs[0].signal_last();
        (1..16).for_each(|offset| link.write(offset, 1, None).unwrap());
        link.pairs[0].ring().unwrap();
        for pair in &mut link.pairs {
            pair.post_empty_receives(8).unwrap();
            pair.shut_down().unwrap();
        }
        assert_eq!(link.poll().len(), 32);
        assert!(link.pairs.iter().all(raw::QueuePair::is_drained));
        assert_eq!(fake.counters().work_requests, 17, "the queue was full, yet the marker fitted");
        drop(link.pairs);
        assert_eq!(link.queue.available(), 50);
    });
}

#[test]
fn the_first_real_error_is_reported_even_if_unknown_and_behind_flushes() {
    on_fake(Config::default(), |fake| {
        let mut link = Loopback::new(&open(fake, 0), &depths(64, 1), 2);
        fake.fail_next(link.pairs[0].endpoint().qp_number, Status(999));
        link.pairs[0].post_empty_receives(1).unwrap();
        (0..2).for_each(|offset| link.write(offset, 1, None).unwrap());
        link.signal_and_ring();
        let failed = |id, queue, status| Event::Failed {
            id,
            queue,
            failure: Failure { status, vendor_error: 0 },
        };
        let expected = [
            failed(0, raw::Queue::Receive, Status::FLUSHED),
            failed(0, raw::Queue::Send, Status(999)),
            failed(1, raw::Queue::Send, Status(999)),
        ];
        assert_eq!(link.poll(), expected);
        assert_eq!(link.pairs[0].failure().unwrap().to_string(), "work completion status 999");
    });
}

#[test]
fn asynchronous_events_wake_their_descriptor_and_are_acknowledged() {
    on_fake(Config::default(), |fake| {
        let device = open(fake, 0);
        let mut link = Loopback::new(&device, &depths(4, 0), 8);
        assert!(!readable(device.async_fd(), Duration::ZERO));
        let operation = Operation::Write(link.source.remote(0));
        let request = Request { operation, from: link.source.local(0, 1), id: 0, signalled: true };
        // SAFETY: the source does not change, and is dropped after the queue pairs.
        unsafe { link.pairs[0].queue(&request).unwrap() };
        link.pairs[0].ring().unwrap();
        link.poll();
        fake.change_port(0, 1, |port| port.state = PortState::Down);
        fake.change_port(0, 1, |port| port.state = PortState::Active);
        fake.change_port(0, 1, |port| port.gids.truncate(1));

        for expected in [
            AsyncEvent::QueuePairFailed {
                qp_number: link.pairs[1].endpoint().qp_number,
                tag: 1,
                fault: Fault::Access,
            },
            AsyncEvent::PortDown(1),
            AsyncEvent::PortActive(1),
            AsyncEvent::AddressChanged(1),
        ] {
            assert!(readable(device.async_fd(), Duration::ZERO));
            assert_eq!(device.next_async_event().unwrap(), Some(expected));
        }
        assert_eq!(device.next_async_event().unwrap(), None);
    });
}

#[test]
fn posting_and_polling_do_not_allocate() {
    on_fake(Config::default(), |fake| {
        let device = open(fake, 0);
        let (mut writer, mut reader) = connected(&device, &device, &depths(4, 4));
        let target = Buffer::new(&device, 1000).unwrap().expose_fully().unwrap();
        let mut buffer = Buffer::new(&device, 1000).unwrap();
        let rounds = move || {
            for round in 0..100 {
                reader.expect_immediates(1).unwrap();
                writer.write_with_immediate(buffer, target.remote(), round).unwrap();
                let Completion::Sent(returned) = next(&mut writer) else {
                    panic!("the write failed")
                };
                assert!(matches!(next(&mut reader), Completion::Written { .. }));
                writer.read(returned, target.remote()).unwrap();
                writer.fetch_add(target.remote(), 1).unwrap();
                let Completion::Read(returned) = next(&mut writer) else {
                    panic!("the read failed")
                };
                assert!(matches!(next(&mut writer), Completion::Fetched(_)));
                buffer = returned;
            }
        };
        assert_eq!(allocation_counter::measure(rounds).count_total, 0);
    });
}
