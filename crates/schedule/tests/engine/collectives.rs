//! Barriers and broadcasts.

use std::time::Duration;

use verbcast_schedule::engine::{Collective, Error, Operands, Tuning};
use verbcast_schedule::plan::Schedule;

use crate::application::{LENGTHS, Member, name, output};
use crate::seeds::for_seeds;
use crate::world::World;

#[test]
fn a_barrier_waits_for_the_last_member() {
    for_seeds(12, |seed| {
        let mut world = World::new(seed, 2 + seed as usize % 11);
        let group = world.form_all();
        let order = world.shuffled(group.len());
        let mut calls: Vec<_> = order[1..].iter().map(|&me| world.barrier(group[me])).collect();
        world.pass(Duration::from_millis(600));
        assert!(!calls.iter_mut().any(|call| call.is_done(&mut world)));
        calls.push(world.barrier(group[order[0]]));
        world.succeed(calls);
    });
}

#[test]
fn queued_broadcasts_arrive_on_every_schedule() {
    for_seeds(17, |seed| {
        let members = 1 + seed as usize % 17;
        let mut world = World::new(seed, members);
        for (id, schedule) in (0..).zip(Schedule::ALL) {
            let (tuning, nodes) =
                (Tuning { schedule, ..world.any_tuning() }, world.shuffled(members));
            let group = world.form_with(name(id, 0), &nodes, (tuning, false));
            let script = LENGTHS.map(|len| (world.random.usize(..members), world.bytes(len)));
            let (order, mut calls) = (world.shuffled(script.len()), Vec::new());
            for me in world.shuffled(members) {
                for (root, data) in order.iter().map(|&index| &script[index]) {
                    calls.push(world.broadcast(&group, me, *root, data));
                    world.steps(1);
                }
            }
            for (outcome, &index) in world.wait(calls).into_iter().zip(order.iter().cycle()) {
                assert!(*output(outcome) == *script[index].1, "{tuning:?}");
            }
        }
    });
}

#[test]
fn broadcasts_of_tiny_blocks_and_of_many_turns_arrive() {
    for_seeds(3, |seed| {
        let mut world = World::new(seed, 3);
        for (id, (block_bytes, len)) in (0..).zip([(Some(1), 8200), (None, (3 << 20) + 1)]) {
            let tuning = Tuning { block_bytes, ..world.any_tuning() };
            let (group, data) =
                (world.form_with(name(id, 0), &[0, 1, 2], (tuning, false)), world.bytes(len));
            let calls = (0..3).map(|me| world.broadcast(&group, me, 1, &data)).collect();
            world.wait(calls).into_iter().for_each(|outcome| assert!(*output(outcome) == *data));
        }
    });
}

#[test]
fn small_calls_that_are_hastened_end_in_order_without_a_turn() {
    let mut world = World::new(0, 2).gathered();
    let group = world.form_all();
    world.settle();
    let mut start = |member: Member| {
        let (barrier, nothing) = (Collective::barrier(), Operands::Slices(&[], &mut []));
        world.engine(member.node).start(member.group, &barrier, nothing, 0).unwrap()
    };
    let [first, second] = [(); 2].map(|()| start(group[0]).unwrap());
    assert_eq!(start(group[1]), None);
    let engine = world.engine(group[0].node);
    assert!(!engine.hasten(group[0].group, &second, 0));
    let first = engine.outcome(first, None).unwrap_err();
    assert!(engine.hasten(group[0].group, &first, 0));
    assert_eq!(engine.outcome(first, None).unwrap().error, None);
    // The end of the first has started the second.
    let nothing = Operands::Slices(&[], &mut []);
    let engine = world.engine(group[1].node);
    assert_eq!(engine.start(group[1].group, &Collective::barrier(), nothing, 0), Ok(None));
}

#[test]
fn a_refused_call_leaves_the_group_whole() {
    let mut world = World::new(0, 2);
    let group = world.form_all();
    let call = world.broadcast(&group, 0, 2, b"no such root");
    assert!(matches!(world.error_of(call), Some(Error::Invalid(_))));
    world.exercise(&group);
}

#[test]
fn a_large_group_needs_a_logarithmic_number_of_links() {
    let mut world = World::new(0, 64).spread();
    let group = world.form_with(name(0, 0), &Vec::from_iter(0..64), Default::default());
    let barriers = group.iter().map(|&member| world.barrier(member)).collect();
    world.succeed(barriers);
    (0..64).for_each(|node| assert!(world.engine(node).links() <= 2 * 6));
    // Broadcasts add links to the 4 other hosts, and up and down a tree of the 14 members of one.
    (0..3).for_each(|_| world.exercise(&group));
    (0..64).for_each(|node| assert!(world.engine(node).links() <= 2 * 6 + 4 + 2 * 4));
}
