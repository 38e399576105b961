//! Exchanges of boxes.

use verbcast_schedule::engine::{Collective, Error, Label, SMALL_BYTES};

use crate::application::{LENGTHS, output};
use crate::seeds::for_seeds;
use crate::world::World;

const LABEL_BYTES: usize = size_of::<Label>();
/// What an output holds beforehand.
const STALE: u8 = 0xee;

/// Random bytes, of which a random part is used.
fn any_box(world: &mut World, room: usize) -> Vec<u8> {
    let (mut whole, used) = (world.bytes(room + LABEL_BYTES), room.min(world.pick(&LENGTHS)));
    Label { used: used as u64, flags: world.random.u64(..) }.put_on(&mut whole);
    whole
}

#[test]
fn queued_exchanges_deliver_the_labels_and_the_used_parts_alone() {
    for_seeds(12, |seed| {
        let members = 1 + seed as usize % 7;
        let mut world = World::new(seed, members);
        let group = world.form_all();
        let rooms = [0, 100, SMALL_BYTES + 1, 50_001];
        // By call, then sender and receiver.
        let boxes = rooms
            .map(|room| Vec::from_iter((0..members * members).map(|_| any_box(&mut world, room))));
        let (mut calls, mut expected) = (Vec::new(), Vec::new());
        for me in world.shuffled(members) {
            for boxes in &boxes {
                let input = boxes[me * members..][..members].concat();
                let (call, stale) = (Collective::exchange(input.len()), vec![STALE; input.len()]);
                calls.push(world.start(group[me], call, [&input, &stale]));
                expected.push(Vec::from_iter(boxes[me..].iter().step_by(members).flat_map(
                    |sent| {
                        let (mut whole, used) = (sent.clone(), Label::of(sent).used as usize);
                        whole[used..sent.len() - LABEL_BYTES].fill(STALE);
                        whole
                    },
                )));
                world.steps(2);
            }
        }
        for (outcome, expected) in world.wait(calls).into_iter().zip(expected) {
            assert!(*output(outcome) == *expected);
        }
        world.exercise(&group);
    });
}

#[test]
fn exchanges_return_their_credit() {
    let mut world = World::new(0, 2);
    let (group, mut whole) = (world.form_all(), vec![0; SMALL_BYTES + LABEL_BYTES]);
    Label { used: SMALL_BYTES as u64, flags: 0 }.put_on(&mut whole);
    let boxes = whole.repeat(2);
    let call = Collective::exchange(boxes.len());
    let calls = (0..200).map(|at| world.start(group[at % 2], call, [&boxes; 2])).collect();
    world.succeed(calls);
}

#[test]
fn an_exchange_that_meets_another_call_is_a_mismatch() {
    for (seed, other) in (0..).zip([Collective::exchange(128), Collective::barrier()]) {
        let mut world = World::new(seed, 2);
        let group = world.form_all();
        let calls = [Collective::exchange(64), other].into_iter().zip(group);
        let calls: Vec<_> =
            calls.map(|(call, me)| world.start(me, call, [&[0; 128][..call.len]; 2])).collect();
        for outcome in world.wait(calls) {
            assert!(matches!(outcome.error, Some(Error::Mismatch { .. })), "{:?}", outcome.error);
        }
    }
}
