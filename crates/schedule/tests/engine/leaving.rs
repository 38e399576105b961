//! Leaving is not failing.

use std::time::Duration;

use verbcast_schedule::engine::{Error, Outgoing, Settings, Tuning, Until};
use verbcast_schedule::plan::Schedule;

use crate::application::{Member, Operation, name, output, rank};
use crate::folds::{allreduce, fold};
use crate::seeds::for_seeds;
use crate::world::World;

/// Ends the processes of those `closing` nodes whose engines have closed.
fn close(world: &mut World, closing: &[Member]) -> bool {
    for member in closing {
        if world.is_alive(member.node) && world.engine(member.node).close() {
            world.kill(member.node);
        }
    }
    closing.iter().all(|member| !world.is_alive(member.node))
}

#[test]
fn members_leave_and_close_right_after_their_last_call() {
    for_seeds(60, |seed| {
        let members = 2 + seed as usize % 11;
        let mut world = World::new(seed, members);
        let (group, len) = (world.form_all(), world.pick(&[8, 140_000]));
        let inputs: Vec<_> = (0..members).map(|_| world.bytes(len)).collect();
        let (method, root) = (world.random.usize(..6), world.random.usize(..members));
        let expected = if method < 3 { fold(&inputs) } else { inputs[root].clone() };
        let (mut late, mut calls, mut closing) = (world.shuffled(members), Vec::new(), Vec::new());
        world.until(|world| {
            calls.extend(late.pop().map(|me| match method {
                0..3 => world.start(group[me], allreduce(method, len), [&inputs[me], &inputs[0]]),
                _ => world.broadcast(&group, me, root, &inputs[root]),
            }));
            for call in calls.extract_if(.., |call| call.is_done(world)).collect::<Vec<_>>() {
                world.leave(group[call.node]);
                closing.push(group[call.node]);
                assert!(*output(call.outcome()) == *expected);
            }
            close(world, &closing) && closing.len() == members
        });
    });
}

#[test]
fn a_member_that_is_slow_to_copy_outlasts_those_that_leave_and_close() {
    for_seeds(120, |seed| {
        let members = 2 + seed as usize % 2;
        let mut world = World::new(seed, members).gathered();
        let (group, len) = (world.form_all(), world.pick(&[70_000, 100_000]));
        let inputs: Vec<_> = (0..members).map(|_| world.bytes(len)).collect();
        let call = allreduce(world.random.usize(..3), len);
        let start = |me: usize| world.start(group[me], call, [&inputs[me], &inputs[0]]);
        let (mut calls, mut closing) = (Vec::from_iter((0..members).map(start)), Vec::new());
        // A call on slices moves only when it is asked, while its engine takes in all messages.
        world.within(Duration::from_secs(20), |world| {
            let asked = world.random.u32(..30) == 0;
            let is_done = |call: &mut Operation| (asked || call.node != 0) && call.is_done(world);
            for call in calls.extract_if(.., is_done).collect::<Vec<_>>() {
                world.leave(group[call.node]);
                closing.push(group[call.node]);
                assert!(*output(call.outcome()) == *fold(&inputs));
            }
            close(world, &closing) && closing.len() == members
        });
    });
}

#[test]
fn what_leavers_sent_arrives_and_then_the_last_member_is_alone() {
    for_seeds(36, |seed| {
        let members = 1 + seed as usize % 13;
        let mut world = World::new(seed, members);
        let (group, len) = (world.form_all(), world.pick(&[8, 40_000]));
        let (data, mut senders) = (world.bytes(len), Vec::new());
        for &member in &group[1..] {
            if world.random.bool() {
                world.send(member, Some(0), Outgoing::new(&data).until(Until::Free));
                senders.push(rank(member.node));
            }
            world.leave(member);
            world.steps(3);
        }
        let (mut reader, closes) = (group[0].reader(), seed % 2 == 0);
        world.until(|world| {
            close(world, if closes { &group[1..] } else { &[] });
            match reader.poll(world) {
                Some(Ok(delivery)) => {
                    assert!(*delivery.payload.unwrap() == *data);
                    senders.remove(senders.binary_search(&delivery.sender).unwrap());
                    false
                }
                Some(Err(ended)) => {
                    assert_eq!((ended.error, &senders[..]), (Error::Alone, &[][..]));
                    true
                }
                None => false,
            }
        });
    });
}

#[test]
fn a_collective_that_needs_a_leaver_fails() {
    for_seeds(24, |seed| {
        let members = 2 + seed as usize % 11;
        let mut world = World::new(seed, members);
        let (group, leaver) = (world.form_all(), world.random.usize(..members));
        let (len, others) = (world.pick(&[8, 140_000]), (0..members).filter(|&me| me != leaver));
        let calls = others.map(|me| world.broadcast(&group, me, leaver, &vec![0; len])).collect();
        world.steps(10);
        world.leave(group[leaver]);
        for outcome in world.wait(calls) {
            assert_eq!(outcome.error, Some(Error::Left { rank: rank(leaver) }));
            assert!(outcome.buffers.is_some());
        }
    });
}

#[test]
fn a_message_to_a_leaver_fails_alone() {
    for_seeds(12, |seed| {
        let mut world = World::new(seed, 3);
        let group = world.form_with(name(0, 0), &[0, 1, 2], (Tuning::default(), true));
        let (data, left) = (world.bytes(40_000), Some(Error::Left { rank: rank(2) }));
        let sends = [Until::Free, Until::AllHold, Until::Acknowledged(1)]
            .map(|until| world.send(group[0], Some(2), Outgoing::new(&data).until(until)));
        world.steps(10);
        world.leave(group[2]);
        world.wait(sends.into()).into_iter().for_each(|outcome| assert_eq!(outcome.error, left));
        let multicast = world.send(group[0], None, "to all".into());
        assert_eq!(world.error_of(multicast), left);
        let send = world.send(group[0], Some(1), Outgoing::new(&data));
        assert!(*group[1].reader().next(&mut world).unwrap().payload.unwrap() == *data);
        assert_eq!(world.error_of(send), None);
    });
}

#[test]
fn the_next_group_of_a_leaver_is_not_mistaken_for_the_one_it_left() {
    for_seeds(12, |seed| {
        let mut world = World::new(seed, 2);
        let old = world.form_all();
        world.leave(old[0]);
        // It takes the old group's channel, and its first call is the same.
        let new = world.form(1, &[0, 1]);
        world.settle();
        let sent = world.broadcast(&new, 0, 0, b"new");
        let stray = world.broadcast(&old, 1, 0, b"old");
        assert_eq!(world.error_of(stray), Some(Error::Left { rank: rank(0) }));
        let calls = vec![sent, world.broadcast(&new, 1, 0, b"new")];
        world.wait(calls).into_iter().for_each(|outcome| assert_eq!(*output(outcome), *b"new"));
    });
}

#[test]
fn a_group_can_be_joined_again_under_its_name() {
    for_seeds(24, |seed| {
        let members = 2 + seed as usize % 11;
        let mut world = World::new(seed, members);
        let (nodes, settings) = (Vec::from_iter(0..members), (world.any_tuning(), false));
        let join = |world: &mut World, node| world.join(node, name(0, 0), &nodes, settings);
        let mut first: Vec<_> = nodes.iter().map(|&node| join(&mut world, node)).collect();
        let mut second = Vec::new();
        world.until(|world| {
            for (member, joined) in
                first.extract_if(.., |it| it.1.is_done(world)).collect::<Vec<_>>()
            {
                assert_eq!(joined.outcome().error, None);
                world.leave(member);
                second.push(join(world, member.node));
            }
            first.is_empty()
        });
        second.sort_by_key(|(member, _)| member.node);
        let (group, joins): (Vec<_>, _) = second.into_iter().unzip();
        world.succeed(joins);
        world.exercise(&group);
    });
}

#[test]
fn a_leave_gives_up_only_on_work_that_has_stopped_moving() {
    let timeout = Duration::from_millis(200);
    let settings = Settings { heartbeat_timeout: timeout, ..Settings::default() };
    let mut world = World::with_settings(0, 2, settings);
    let tuning = Tuning { block_bytes: Some(1), ..Tuning::default() };
    let (slow, stuck) =
        (world.form_with(name(0, 0), &[0, 1], (tuning, false)), world.form(1, &[0, 1]));
    let (data, start) = (world.bytes(200_000), world.sim.now());
    let calls = (0..2).map(|me| world.broadcast(&slow, me, 0, &data)).collect();
    world.leave(slow[1]);
    world.wait(calls).into_iter().for_each(|outcome| assert!(*output(outcome) == *data));
    assert!(world.sim.now() - start > timeout, "the broadcast outlasted the timeout");

    let barrier = world.barrier(stuck[1]);
    world.leave(stuck[1]);
    let outcome = world.wait_within(2 * timeout, vec![barrier]).remove(0);
    assert_eq!(outcome.error, Some(Error::Left { rank: rank(1) }));
    world.until(|world| close(world, &stuck[1..]));
}

#[test]
fn the_death_of_a_leaver_fails_nobody() {
    for_seeds(22, |seed| {
        let (mut world, leaver) = (World::new(seed, 12), 2 + seed as usize / 2 % 10);
        let group = world.form_all();
        world.form(1, &[0, leaver]);
        world.leave(group[leaver]);
        world.settle();
        // Unless it is a neighbour, rank 0 has not been told, and may be greeting it just now.
        let data = vec![1; world.pick(&[1, 40_000])];
        let stray =
            (seed % 2 == 0).then(|| world.send(group[0], Some(leaver), Outgoing::new(&data)));
        world.kill(leaver);
        assert!(stray.is_none_or(|stray| world.error_of(stray).is_some()));
        world.settle();
        let send = world.send(group[0], Some(1), "still here".into());
        assert_eq!(world.error_of(send), None);
    });
}

#[test]
fn a_call_that_needs_shared_memory_fails_if_a_leavers_address_has_gone_to_another_fabric() {
    let (mut world, tuning) = (
        World::new(0, 8).gathered(),
        Tuning { schedule: Schedule::Sequential, ..Tuning::default() },
    );
    let group = world.form_with(name(0, 0), &Vec::from_iter(0..8), (tuning, false));
    let is_linked =
        |world: &mut World, to| world.engine(0).route(group[0].group, rank(to)).is_some();
    let leaver = (1..8).find(|&to| !is_linked(&mut world, to)).expect("not all are neighbours");
    world.leave(group[leaver]);
    world.settle();
    world.kill(leaver);
    world.nodes[leaver].host = 1;
    world.restart(leaver);
    let call = world.broadcast(&group, 0, 0, &[1; 16_384]);
    let error = world.error_of(call).unwrap();
    assert!(error.to_string().contains("no longer shares memory"), "{error}");
}
