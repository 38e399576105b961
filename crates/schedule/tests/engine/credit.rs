//! A slow receiver slows its own senders, and nobody else.

use std::time::Duration;

use verbcast_schedule::engine::{Outgoing, Settings, Until};

use crate::application::{Operation, output};
use crate::seeds::for_seeds;
use crate::world::World;

const WINDOW_BYTES: usize = 256 << 10;

fn count_done(world: &mut World, operations: &mut [Operation]) -> usize {
    operations.iter_mut().map(|operation| usize::from(operation.is_done(world))).sum()
}

#[test]
fn an_unread_group_stops_its_senders_and_delays_no_other() {
    for_seeds(6, |seed| {
        let settings = Settings { memory_budget: 4 * WINDOW_BYTES, ..Settings::default() };
        let mut world = World::with_settings(seed, 3, settings);
        let (unread, other) = (world.form(0, &[0, 1, 2]), world.form(1, &[0, 1, 2]));
        let len = [4000, 20_000][seed as usize % 2];
        let payloads: Vec<_> = (0..150).map(|_| world.bytes(len)).collect();
        let mut sends: Vec<_> =
            payloads.iter().map(|it| world.send(unread[0], None, Outgoing::new(it))).collect();
        world.pass(Duration::from_secs(15));
        assert!(
            (WINDOW_BYTES / 2..=WINDOW_BYTES).contains(&(count_done(&mut world, &mut sends) * len))
        );
        world.exercise(&other);
        let send = world.send(other[0], None, Outgoing::new(&payloads[0]));
        assert_eq!(world.error_of(send), None);
        let mut readers = [1, 2].map(|me| (unread[me].reader(), payloads.iter()));
        world.until(|world| {
            for (reader, expected) in &mut readers {
                if let Some(delivery) = reader.poll(world) {
                    assert!(*delivery.unwrap().payload.unwrap() == **expected.next().unwrap());
                }
            }
            readers.iter().all(|(_, expected)| expected.len() == 0)
        });
        world.succeed(sends);
    });
}

#[test]
fn a_group_that_is_left_returns_its_part_of_the_budget() {
    for_seeds(3, |seed| {
        let mut world = World::with_settings(
            seed,
            2,
            Settings { memory_budget: 80_000, ..Settings::default() },
        );
        let groups: Vec<_> = (0..5).map(|id| world.form(id, &[0, 1])).collect();
        let message = Outgoing::new(&[1; 20_000]).until(Until::AllHold);
        let fillers = groups[..4].iter().map(|group| world.send(group[0], None, message)).collect();
        world.succeed(fillers);
        let mut send = world.send(groups[4][0], None, message);
        world.pass(Duration::from_millis(200));
        assert!(!send.is_done(&mut world));
        world.leave(groups[0][1]);
        assert_eq!(world.error_of(send), None);
    });
}

#[test]
fn a_root_runs_only_a_window_ahead_of_its_receivers() {
    for_seeds(3, |seed| {
        let mut world = World::new(seed, 4);
        let group = world.form_all();
        let payloads: Vec<_> = (0..400).map(|_| world.bytes(2000)).collect();
        let start = |world: &mut World, me| -> Vec<_> {
            payloads.iter().map(|data| world.broadcast(&group, me, 0, data)).collect()
        };
        let mut calls = start(&mut world, 0);
        world.pass(Duration::from_secs(1));
        assert!(
            (WINDOW_BYTES / 2..=WINDOW_BYTES)
                .contains(&(count_done(&mut world, &mut calls) * 2000))
        );
        for me in [3, 1, 2] {
            calls.extend(start(&mut world, me));
            world.pass(Duration::from_millis(600));
        }
        for (outcome, data) in world.wait(calls).into_iter().zip(payloads.iter().cycle()) {
            assert!(*output(outcome) == **data);
        }
    });
}
