//! One suite of contracts, which every fabric passes.

mod bursts;
mod contracts;
mod rig;

use rig::Rig;
use verbcast_fabric::{Access, Fabric, Loan};

/// Makes a module of tests, each of which hands a contract to `$run`.
macro_rules! suite {
    ($(#[$attribute:meta])? $fabric:ident, $run:path $(, $extra:ident)*) => {
        suite!(@each ($(#[$attribute])?) $fabric, $run,
            messages_arrive_whole_in_order_and_once,
            long_messages_arrive_whole_wherever_they_lie,
            payload_that_looks_like_an_epoch_is_not_one,
            a_message_vouches_for_the_writes_before_it,
            adopted_memory_works_at_either_end,
            many_tiny_writes_all_land,
            a_granted_buffer_comes_back_only_after_its_release,
            nothing_is_written_outside_a_grant,
            only_shared_memory_maps,
            a_dead_peer_is_reported_and_memory_comes_back,
            a_fenced_peer_cannot_write_into_memory_that_came_back
            $(, $extra)*
        );
    };
    (@each $attribute:tt $fabric:ident, $run:path, $($contract:ident),*) => {
        mod $fabric {
            use super::*;
            $(suite!(@one $attribute $contract, $run);)*
        }
    };
    (@one ($(#[$attribute:meta])?) $contract:ident, $run:path) => {
        #[test]
        $(#[$attribute])?
        fn $contract() {
            $run(contracts::$contract);
        }
    };
}

fn on_shm(contract: fn(&mut Rig)) {
    contract(&mut Rig::real(Fabric::Shm, |_| ()));
}
suite!(shm, on_shm, sleepers_wake_for_messages_and_for_room);

fn on_tcp(contract: fn(&mut Rig)) {
    contract(&mut Rig::real(Fabric::Tcp, |_| ()));
}
suite!(tcp, on_tcp, sleepers_wake_for_messages_and_for_room);

#[test]
fn a_long_write_over_tcp_is_heard_before_any_message_can_pass_it() {
    let rig = &mut Rig::real(Fabric::Tcp, |_| ());
    let [source, target] = [0, 1].map(|end| Loan::from(rig.pools[end].zeroed(1 << 20).unwrap()));
    let grant = rig.link(1).grant(&target, Access::Write).unwrap();
    rig.mark(1);
    let before = rig.link(1).heard();
    rig.link(0).write(&source, 0..1 << 20, grant, 0).unwrap();
    rig.until(|rig| (rig.link(1).heard() > before).then_some(()));
    assert_eq!(rig.link(1).peek(), None);
}

#[test]
fn an_end_that_comes_right_behind_the_last_bytes_over_tcp_needs_no_wake_up_of_its_own() {
    let rig = &mut Rig::real(Fabric::Tcp, |_| ());
    rig.mark(0);
    rig.link(0).send(b"last").unwrap();
    rig.link(0).flush();
    rig.links[0] = None;
    assert_eq!(rig.until(|rig| rig.link(1).failure().cloned()), verbcast_fabric::Error::Closed);
    assert_eq!(rig.link(1).peek(), Some(&b"last"[..]));
}

fn on_sim(contract: fn(&mut Rig)) {
    for seed in 0..20 {
        println!("seed {seed}");
        contract(&mut Rig::simulated(seed));
    }
}
suite!(sim, on_sim);

#[cfg(feature = "verbs")]
mod verbs {
    use std::time::Duration;

    use verbcast_verbs::PortState;
    use verbcast_verbs::fake::{Config, Fake, PortConfig};

    use super::*;

    fn on_rxe(contract: fn(&mut Rig)) {
        contract(&mut Rig::real(Fabric::Verbs, |_| ()));
    }
    suite!(
        #[ignore = "needs an RDMA device: run scripts/test"]
        rxe,
        on_rxe,
        sleepers_wake_for_messages_and_for_room
    );

    fn with_fake(config: Config, contract: impl FnOnce(&mut Rig, &Fake)) {
        let fake = Fake::new(config);
        contract(
            &mut Rig::real(Fabric::Verbs, |config| config.verbs.library = Some(fake.library())),
            &fake,
        );
        assert_eq!(fake.violations(), [""; 0]);
    }

    fn on_fake(contract: fn(&mut Rig)) {
        let port = PortConfig { max_message_bytes: 4096, ..PortConfig::roce(1) };
        with_fake(Config::with_ports([port]), |rig, _| contract(rig));
    }
    suite!(fake, on_fake, sleepers_wake_for_messages_and_for_room);

    /// The four rings fit within the limit, and no arena does.
    fn on_fake_with_little_locked_memory(contract: fn(&mut Rig)) {
        with_fake(Config { memlock_limit: Some(1400 << 10), ..Config::default() }, |rig, _| {
            contract(rig)
        });
    }
    suite!(fake_with_little_locked_memory, on_fake_with_little_locked_memory);

    #[test]
    fn a_small_message_and_its_epoch_word_are_one_work_request() {
        with_fake(Config::default(), |rig, fake| {
            let before = fake.counters();
            rig.link(0).send(&[1; 5000]).unwrap();
            rig.link(0).flush();
            let after = fake.counters();
            assert_eq!(
                (after.work_requests - before.work_requests, after.doorbells - before.doorbells),
                (1, 1)
            );
        });
    }

    #[test]
    fn an_event_left_from_an_earlier_sleep_does_not_cost_the_next_wake_up() {
        with_fake(Config::default(), |rig, _| {
            while !rig.link(1).arm() {}
            rig.link(0).send(b"first").unwrap();
            rig.link(0).flush();
            // The message is found by polling, and its event is noticed only afterwards.
            rig.link(1).poll();
            assert_eq!(rig.link(1).peek(), Some(&b"first"[..]));
            rig.link(1).consume();
            assert!(rig.endpoint(1).unwrap().wait(Duration::ZERO));
            while !rig.link(1).arm() {}
            rig.link(0).send(b"second").unwrap();
            rig.link(0).flush();
            rig.link(0).poll();
            assert!(rig.endpoint(1).unwrap().wait(Duration::ZERO), "the wake-up was lost");
        });
    }

    #[test]
    fn credit_costs_no_work_request_while_messages_go_both_ways() {
        with_fake(Config::default(), |rig, fake| {
            let before = fake.counters().work_requests;
            (0..200).for_each(|turn| rig.mark(turn % 2));
            assert_eq!(fake.counters().work_requests - before, 200);
        });
    }

    #[test]
    fn the_doorbell_is_silent_only_while_a_request_is_overdue() {
        with_fake(Config::default(), |rig, fake| {
            for (paused, doorbells) in [(false, 12), (true, 5), (false, 12), (true, 5)] {
                fake.set_paused(paused);
                let before = fake.counters().doorbells;
                for index in 0..12 {
                    rig.link(0).poll();
                    rig.link(0).tick();
                    rig.link(0).send(&[index]).unwrap();
                    rig.link(0).flush();
                    while !paused && fake.step() {}
                }
                assert_eq!(fake.counters().doorbells - before, doorbells);
                fake.set_paused(false);
                (0..12).for_each(|index| assert_eq!(rig.receive(1), [index]));
                while fake.step() {}
            }
        });
    }

    fn failure(rig: &mut Rig, end: usize) -> String {
        rig.until(|rig| rig.link(end).failure().map(ToString::to_string))
    }

    #[test]
    fn a_failed_device_wakes_and_ends_its_links_though_nothing_completes() {
        with_fake(Config::default(), |rig, fake| {
            while rig.endpoint(0).unwrap().wait(Duration::ZERO) | !rig.link(0).arm() {}
            fake.break_devices();
            assert!(rig.endpoint(0).unwrap().wait(Duration::ZERO));
            for end in [0, 1] {
                assert!(failure(rig, end).contains("on fake0, the device failed"));
            }
        });
    }

    #[test]
    fn a_queue_pair_that_the_device_stops_names_the_cause_and_spares_the_other_end() {
        with_fake(Config::default(), |rig, fake| {
            fake.break_queue_pair(fake.queue_pairs()[0]);
            // No poller has announced the event yet.
            let ends = [0, 1].map(|end| (rig.link(end).poll(), rig.link(end).failure().cloned()));
            let [failure] = &Vec::from_iter(ends.into_iter().filter_map(|end| end.1))[..] else {
                panic!("not exactly one end has failed");
            };
            assert!(failure.to_string().contains("the device stopped the queue pair"), "{failure}");
        });
    }

    #[test]
    fn a_port_that_goes_down_ends_only_a_link_that_needs_it_meanwhile_and_is_named() {
        with_fake(Config::default(), |rig, fake| {
            for state in [PortState::Down, PortState::Active] {
                fake.change_port(0, 1, |port| port.state = state);
                rig.endpoint(0).unwrap().wait(Duration::ZERO);
                rig.link(0).poll();
            }
            rig.mark(0);
            fake.change_port(0, 1, |port| port.state = PortState::Down);
            rig.link(0).send(b"lost").unwrap();
            assert!(failure(rig, 0).contains("port 1 of fake0 is down; check the cable"));
        });
    }

    #[test]
    fn an_epoch_word_is_not_trusted_before_its_completion() {
        with_fake(Config::default(), |rig, fake| {
            fake.set_paused(true);
            let message = rig.bytes(8000);
            rig.link(0).send(&message).unwrap();
            rig.link(0).flush();
            while fake.step() {
                rig.link(1).poll();
                assert!(rig.link(1).peek().is_none_or(|seen| seen == message));
            }
            assert_eq!(rig.receive(1), message);
        });
    }
}
