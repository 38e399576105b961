//! How groups form, and how they fail to.

use std::time::Duration;

use verbcast_schedule::engine::{Cause, Error, Outgoing, Settings, Tuning};

use crate::application::{name, rank};
use crate::seeds::for_seeds;
use crate::world::World;

#[test]
fn overlapping_groups_form_at_once_in_any_order() {
    for_seeds(9, |seed| {
        let mut world = World::new(seed, 8);
        let lists: Vec<_> = (1..=8).map(|members| world.shuffled(8)[..members].to_vec()).collect();
        let mut places: Vec<_> = (0..8).flat_map(|id| (0..=id).map(move |me| (id, me))).collect();
        world.random.shuffle(&mut places);
        let (mut groups, mut joins) = (vec![[None; 8]; 8], Vec::new());
        for (id, me) in places {
            let (member, join) =
                world.join(lists[id][me], name(id as u64, 0), &lists[id], Default::default());
            groups[id][me] = Some(member);
            joins.push(join);
            world.steps(4);
        }
        world.succeed(joins);
        groups
            .iter()
            .for_each(|group| world.exercise(&Vec::from_iter(group.iter().flatten().copied())));
    });
}

#[test]
fn an_absent_member_is_named() {
    for_seeds(12, |seed| {
        let (members, join_timeout) = (2 + seed as usize % 11, Duration::from_secs(2));
        let mut world =
            World::with_settings(seed, members, Settings { join_timeout, ..Settings::default() });
        let (absent, nodes) = (world.random.usize(..members), Vec::from_iter(0..members));
        if seed % 2 == 0 {
            world.kill(absent);
        }
        let present = nodes.iter().filter(|&&node| node != absent);
        let mut joins: Vec<_> = present
            .map(|&node| world.join(node, name(0, 0), &nodes, Default::default()).1)
            .collect();
        world.pass(join_timeout / 2);
        assert!(!joins.iter_mut().any(|join| join.is_done(&mut world)));
        for outcome in world.wait_within(join_timeout, joins) {
            match outcome.error {
                Some(
                    Error::Failed { rank: named, cause: Cause::Absent }
                    | Error::Unreachable { rank: named, .. },
                ) => assert_eq!(named, rank(absent)),
                other => panic!("{other:?}"),
            }
        }
    });
}

#[test]
fn different_lists_or_settings_fail_every_join_at_once() {
    for_seeds(36, |seed| {
        let members = 2 + seed as usize % 11;
        let mut world = World::new(seed, members);
        let (outsider, mut joins) = (world.random.usize(..members), Vec::new());
        for node in world.shuffled(members) {
            let (mut list, mut tuning) = (Vec::from_iter(0..members), Tuning::default());
            match node == outsider {
                true if seed % 2 == 0 => list.swap(0, 1),
                true => tuning.block_bytes = Some(512),
                false => {}
            }
            joins.push(world.join(node, name(0, 0), &list, (tuning, false)).1);
            world.steps(20);
        }
        for outcome in world.wait(joins) {
            assert!(matches!(outcome.error, Some(Error::Mismatch { .. })), "{outcome:?}");
        }
    });
}

#[test]
fn latecomers_hear_that_others_have_disagreed_and_all_can_try_again() {
    for_seeds(24, |seed| {
        let members = 3 + seed as usize % 6;
        let (mut world, nodes) = (World::new(seed, members), Vec::from_iter(0..members));
        let odd = Tuning { block_bytes: Some(512), ..Tuning::default() };
        let mut try_joining = |joiners: &[usize]| {
            let tuning = |node| if node == 0 { odd } else { Tuning::default() };
            let join = |&node| world.join(node, name(0, 0), &nodes, (tuning(node), false));
            let (group, joins): (Vec<_>, Vec<_>) = joiners.iter().map(join).unzip();
            for outcome in world.wait_within(Duration::from_secs(1), joins) {
                assert!(matches!(outcome.error, Some(Error::Mismatch { .. })), "{outcome:?}");
            }
            group.into_iter().for_each(|member| world.leave(member));
            world.pass(Duration::from_secs(3));
        };
        try_joining(&[0, 1]);
        nodes[2..].chunks(1 + seed as usize % 3).for_each(try_joining);

        let mut joins = Vec::new();
        for node in world.shuffled(members) {
            joins.push(world.join(node, name(0, 0), &nodes, Default::default()).1);
            world.pass(Duration::from_millis(100));
        }
        world.succeed(joins);
    });
}

#[test]
fn generations_do_not_hear_each_other() {
    for_seeds(6, |seed| {
        let mut world = World::new(seed, 3);
        let old = world.form_all();
        let new = world.form_with(name(0, 1), &[2, 1, 0], Default::default());
        let sends = vec![
            world.send(old[0], None, "old".into()),
            world.send(new[2], None, Outgoing::new("new")),
        ];
        world.succeed(sends);
        for (member, expected) in [(new[1], b"new"), (old[1], b"old")] {
            assert_eq!(*member.reader().next(&mut world).unwrap().payload.unwrap(), *expected);
            assert!(member.reader().poll(&mut world).is_none());
        }
    });
}
