//! The shipped reduction plans: teams, rings and shares, in place or not.

use std::time::Duration;

use bytemuck::cast_slice;
use verbcast_reduce::{Sum, allgather, allreduce, reduce, reduce_scatter};
use verbcast_schedule::engine::{Collective, Error, Kind, Tuning};

use crate::application::{Member, Operation, name, output, rank};
use crate::seeds::for_seeds;
use crate::world::World;

/// Nodes lie on up to five hosts, so the last count makes a ring.
const COUNTS: [usize; 8] = [0, 3, 2048, 2049, 4099, 16_383, 30_011, 5 * 32_768 + 7];

fn input(member: usize, count: usize) -> Vec<u32> {
    (0..count as u32).map(|at| (at + 1).wrapping_mul(0x9e37_79b9) >> member).collect()
}

/// Starts one call at every member, and returns each with the output that it should give.
fn start(world: &mut World, group: &[Member], count: usize) -> Vec<(Operation, Vec<u32>)> {
    let (members, len) = (group.len(), 4 * count);
    let add = |a: Vec<u32>, b: Vec<u32>| a.iter().zip(b).map(|(a, b)| a.wrapping_add(b)).collect();
    let sum = (0..members).map(|member| input(member, count)).reduce(add).unwrap();
    let root = rank(world.random.usize(..members));
    let call = world.pick(&[
        allreduce::<u32, Sum>(len),
        reduce::<u32, Sum>(root, len),
        reduce_scatter::<u32, Sum>(len),
        allgather::<u32>(len),
    ]);
    let start = |me: usize| {
        let share = allgather::<u8>(count).layout(members as u32).share(me);
        let (own, part) = (input(me, count), sum[share.clone()].to_vec());
        let mixed = [&own[..share.start], &part, &own[share.end..]].concat();
        let in_place = world.random.bool();
        let (given, wanted) = match (call.kind, in_place) {
            (Kind::Reduce, true) if rank(me) != root => (own.clone(), own),
            (Kind::Reduce, false) if rank(me) != root => (own, Vec::new()),
            (Kind::ReduceScatter, true) => (own, mixed),
            (Kind::ReduceScatter, false) => (own, part),
            (Kind::Allgather, true) => (mixed, sum.clone()),
            (Kind::Allgather, false) => (part, sum.clone()),
            _ => (own, sum.clone()),
        };
        let blank = vec![0xee; 4 * wanted.len()];
        let data =
            if in_place { [&[], cast_slice(&given)] } else { [cast_slice(&given), &blank[..]] };
        world.steps(2);
        (world.start(group[me], Collective { in_place, ..call }, data), wanted)
    };
    (0..members).rev().map(start).collect()
}

fn form(seed: u64) -> (World, Vec<Member>) {
    let mut world = World::new(seed, 1 + seed as usize * 7 % if seed % 6 == 4 { 5 } else { 13 });
    let mut block_bytes = world.pick(&[None, Some(5000), Some(30_000)]);
    let mut nodes = world.shuffled(world.nodes.len());
    // With one member on each host, longer calls may be small too.
    if seed % 6 == 3 {
        nodes.retain(|node| node % 2 == 0 && *node < 10);
        block_bytes = None;
    }
    let tuning = Tuning { block_bytes, ..Tuning::default() };
    let group = world.form_with(name(0, 0), &nodes, (tuning, false));
    (world, group)
}

#[test]
fn every_member_gets_its_part_of_the_sum() {
    for_seeds(36, |seed| {
        let (mut world, group) = form(seed);
        let (calls, wanted): (Vec<_>, Vec<_>) =
            COUNTS.into_iter().flat_map(|count| start(&mut world, &group, count)).unzip();
        for (outcome, wanted) in world.wait(calls).into_iter().zip(wanted) {
            assert!(*output(outcome) == *cast_slice(&wanted));
        }
    });
}

#[test]
fn after_a_death_each_call_ends_rightly_or_with_an_error() {
    for_seeds(24, |seed| {
        let (mut world, group) = form(seed);
        let count = world.pick(&COUNTS[3..]);
        let mut started = start(&mut world, &group, count);
        world.steps(60);
        let (victim, _) = started.swap_remove(world.random.usize(..group.len()));
        world.kill(victim.node);
        let (calls, wanted): (Vec<_>, Vec<_>) = started.into_iter().unzip();
        for (outcome, wanted) in
            world.wait_within(Duration::from_secs(1), calls).into_iter().zip(wanted)
        {
            match outcome.error {
                None => assert!(*output(outcome) == *cast_slice(&wanted)),
                Some(Error::Failed { rank, .. } | Error::Unreachable { rank, .. }) => {
                    assert_eq!(group[rank.index()].node, victim.node)
                }
                Some(other) => panic!("{other}"),
            }
        }
    });
}
