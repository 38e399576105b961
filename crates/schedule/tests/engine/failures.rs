//! Members that die or fall silent.

use std::time::Duration;

use verbcast_schedule::engine::{Cause, Error, Outgoing, Settings};
use verbcast_schedule::plan::overlay;

use crate::application::{name, rank};
use crate::folds::{allreduce, fold};
use crate::seeds::for_seeds;
use crate::world::World;

const SECOND: Duration = Duration::from_secs(1);

#[track_caller]
fn assert_names(error: &Error, victim: usize) {
    let named = match error {
        Error::Failed { rank, cause: Cause::Died } | Error::Unreachable { rank, .. } => Some(*rank),
        _ => None,
    };
    assert_eq!(named, Some(rank(victim)), "{error}");
}

#[test]
fn a_death_ends_every_collective_and_gives_its_buffers_back() {
    for_seeds(90, |seed| {
        let members = 3 + seed as usize % 5;
        let (mut world, victim) = (World::new(seed, members), seed as usize / 5 % members);
        let survivors: Vec<_> = (0..members).filter(|&node| node != victim).collect();
        let (group, other) = (world.form_all(), world.form(1, &survivors));
        let (len, root) = (world.pick(&[100, 60_000, 140_000]), world.random.usize(..members));
        let inputs: Vec<_> = (0..members).map(|_| world.bytes(len)).collect();
        let (method, mut calls) = (world.random.usize(..3), Vec::new());
        for me in 0..members {
            calls.push(world.broadcast(&group, me, root, &inputs[root]));
            calls.push(world.start(group[me], allreduce(method, len), [&inputs[me], &inputs[0]]));
        }
        let most = world.pick(&[3, 20, 80]);
        world.steps(most);
        world.kill(victim);
        calls.retain(|call| call.node != victim);
        let barriers = survivors.iter().map(|&me| world.barrier(group[me])).collect();
        let expected = [inputs[root].clone(), fold(&inputs)];
        for (outcome, expected) in world.wait(calls).into_iter().zip(expected.iter().cycle()) {
            let [_, output] = outcome.buffers.expect("the buffers come back");
            match outcome.error {
                Some(error) => assert_names(&error, victim),
                None => assert!(*output == **expected),
            }
        }
        world.wait(barriers).into_iter().for_each(|it| assert_names(&it.error.unwrap(), victim));
        world.exercise(&other);
        survivors.iter().map(|&me| group[me]).chain(other).for_each(|it| world.leave(it));
        world.within(SECOND, |world| survivors.iter().all(|&node| world.engine(node).is_empty()));
    });
}

#[test]
fn a_death_ends_every_stream_after_a_true_prefix() {
    for_seeds(60, |seed| {
        let members = 2 + seed as usize % 5;
        let (mut world, victim) = (World::new(seed, members), seed as usize / 5 % members);
        let group = world.form_all();
        let payloads = [10, 50_000, 0, 9000].map(|len| world.bytes(len));
        let mut pending = Vec::new();
        for (member, payload) in group.iter().flat_map(|it| payloads.iter().map(move |p| (it, p))) {
            pending.push(world.send(*member, None, Outgoing::new(payload)));
        }
        let most = world.pick(&[3, 20, 80]);
        world.steps(most);
        world.kill(victim);
        pending.retain(|send| send.node != victim);
        for member in group.iter().filter(|member| member.node != victim) {
            let (mut reader, mut taken) = (member.reader(), vec![0; members]);
            let error = loop {
                match reader.next(&mut world) {
                    Ok(delivery) => {
                        let taken = &mut taken[delivery.sender.index()];
                        assert!(*delivery.payload.unwrap() == *payloads[*taken]);
                        *taken += 1;
                    }
                    Err(error) => break error,
                }
            };
            assert_names(&error, victim);
        }
        world.wait(pending).iter().flat_map(|it| &it.error).for_each(|it| assert_names(it, victim));
    });
}

#[test]
fn a_death_gives_back_a_buffer_that_an_offer_was_accepted_into() {
    for_seeds(18, |seed| {
        let mut world = World::new(seed, 3);
        let settings = (world.any_tuning(), seed % 2 == 0);
        let (group, data) =
            (world.form_with(name(0, 0), &[0, 1, 2], settings), world.bytes(200_000));
        world.send(group[0], None, Outgoing::new(&data));
        let mut accepts = Vec::new();
        for me in [1, 2] {
            let offer = group[me].offers().next(&mut world).unwrap();
            accepts.extend(offer.payload.is_none().then(|| world.accept(me, &offer)));
        }
        world.steps(10);
        world.kill(0);
        for outcome in world.wait(accepts) {
            let [_, buffer] = outcome.buffers.expect("the buffer comes back");
            match outcome.error {
                Some(error) => assert_names(&error, 0),
                None => {
                    assert!(outcome.payload.as_deref().unwrap_or(&buffer[..data.len()]) == data)
                }
            }
        }
    });
}

#[test]
fn silence_fails_the_group_within_the_timeout_and_a_new_generation_connects_again() {
    for_seeds(6, |seed| {
        let (members, timeout) = (2 + seed as usize % 5, 2 * SECOND);
        let settings = Settings { heartbeat_timeout: timeout, ..Settings::default() };
        let mut world = World::with_settings(seed, members, settings).spread();
        let group = world.form_all();
        world.pass(2 * timeout);
        world.exercise(&group);
        let (cut, data) = (world.random.usize(1..members), world.bytes(50_000));
        world.sim.partition(cut - 1, cut, true);
        let mut calls: Vec<_> =
            (0..members).map(|me| world.broadcast(&group, me, 0, &data)).collect();
        let mut readers: Vec<_> = group.iter().map(|member| member.reader()).collect();
        world.within(timeout + SECOND, |world| {
            readers.retain_mut(|reader| {
                let Some(found) = reader.poll(world) else { return true };
                let silent = |at| Error::Failed { rank: rank(at), cause: Cause::Silent };
                assert!([silent(cut - 1), silent(cut)].contains(&found.unwrap_err().error));
                false
            });
            readers.is_empty() && calls.iter_mut().all(|call| call.is_done(world))
        });
        world.sim.partition(cut - 1, cut, false);
        let next = world.form_with(name(0, 1), &Vec::from_iter(0..members), Default::default());
        world.exercise(&next);
    });
}

#[test]
fn a_restarted_process_comes_back_in_a_new_generation() {
    for_seeds(12, |seed| {
        let mut world = World::new(seed, 4);
        let (old, victim) = (world.form_all(), seed as usize % 4);
        world.send(old[victim], None, Outgoing::new(&[1; 30_000]));
        world.steps(5);
        world.kill(victim);
        world.steps(2);
        world.restart(victim);
        let new = world.form_with(name(0, 1), &[0, 1, 2, 3], Default::default());
        world.exercise(&new);
        assert!(new.iter().all(|member| member.offers().poll(&mut world).is_none()));
        let barrier = world.barrier(old[(victim + 1) % 4]);
        assert_names(&world.error_of(barrier).unwrap(), victim);
    });
}

#[test]
fn a_silent_link_fails_only_the_groups_that_use_it() {
    let settings = Settings { heartbeat_timeout: SECOND, ..Settings::default() };
    let mut world = World::with_settings(0, 12, settings).spread();
    let far = (1..12).find(|&it| !overlay(12, rank(0)).any(|near| near == rank(it))).unwrap();
    let (group, pair) = (world.form_all(), world.form(1, &[0, far]));
    world.sim.partition(0, far, true);
    world.pass(2 * SECOND);
    let error = pair[0].reader().next(&mut world).unwrap_err();
    assert_eq!(error, Error::Failed { rank: rank(1), cause: Cause::Silent });
    let send = world.send(group[0], Some(far), "on a new link".into());
    assert_eq!(world.error_of(send), None);
}

#[test]
fn a_death_during_the_join_leaves_nobody_waiting() {
    for_seeds(24, |seed| {
        let (members, join_timeout) = (2 + seed as usize % 11, SECOND);
        let mut world =
            World::with_settings(seed, members, Settings { join_timeout, ..Settings::default() });
        let (victim, nodes) = (world.random.usize(..members), Vec::from_iter(0..members));
        let join = |&node| world.join(node, name(0, 0), &nodes, Default::default());
        let (mut group, mut joins): (Vec<_>, Vec<_>) = nodes.iter().map(join).unzip();
        world.steps(25);
        world.kill(victim);
        drop((group.remove(victim), joins.remove(victim)));
        world.wait_within(2 * join_timeout, joins);
        world.settle();
        for member in group {
            match member.reader().next(&mut world).unwrap_err() {
                Error::Failed { rank: named, cause: Cause::Absent } => {
                    assert_eq!(named, rank(victim))
                }
                error => assert_names(&error, victim),
            }
        }
    });
}
