//! Shrinking and rejoining, under the model application.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use verbcast_schedule::engine::{Outgoing, SMALL_BYTES, Tuning};
use verbcast_schedule::plan::Schedule;

use crate::application::{Member, Operation, name};
use crate::model::{Fault, Rare, Run};
use crate::seeds::{OnPanic, for_seeds, seeds};
use crate::world::World;

/// Kills each victim after its number of steps. With several, those count from the end of the join.
fn kill_after(seed: u64, members: usize, deaths: &[(usize, usize)]) -> Run {
    let salt = deaths.iter().fold(0, |salt, (victim, steps)| 301 * salt + 7 * steps + victim);
    let mut run = Run::new(seed, (members, members), salt);
    for (index, &(victim, steps)) in deaths.iter().enumerate() {
        if index == 0 && deaths.len() > 1 {
            run.form();
        }
        (0..steps).for_each(|_| run.step());
        run.inflict(Fault::Kill(victim));
    }
    run
}

#[test]
fn any_member_may_die_at_any_step() {
    for_seeds(4, |seed| {
        let members = 3 + seed as usize % 2;
        for death in (0..members).flat_map(|victim| (0..120).map(move |steps| (victim, steps))) {
            let _report = OnPanic(|| eprintln!("(victim, steps): {death:?}"));
            kill_after(seed + 2, members, &[death]).finish();
        }
    });
}

#[test]
fn a_second_member_may_die_at_any_step_of_the_recovery() {
    let stragglers = Mutex::new(0);
    for_seeds(4, |seed| {
        let first = (if seed % 2 == 0 { 0 } else { 2 }, 25);
        for victim in (0..5).filter(|&victim| victim != first.0) {
            for steps in 0.. {
                let _report = OnPanic(|| eprintln!("(victim, steps): {:?}", (victim, steps)));
                let run = kill_after(seed + 2, 5, &[first, (victim, steps)]);
                let is_last = run.recovered() == 3;
                *stragglers.lock().unwrap() += usize::from(run.finish().contains(&Rare::Straggler));
                if is_last {
                    break;
                }
            }
        }
    });
    assert!(seeds(4) != (0..4) || stragglers.into_inner().unwrap() != 0);
}

fn any_fault(run: &mut Run) -> Fault {
    let (alive, world) = (run.alive(), &mut run.world);
    let nodes = world.shuffled(world.nodes.len());
    match world.random.u32(..16) {
        0..3 => Fault::Kill(nodes[0]),
        3 => Fault::Restart(nodes[0]),
        4 => Fault::Leave(nodes[0]),
        5 => Fault::Stop(nodes[0]),
        6 => Fault::Evict(nodes[0], nodes[1]),
        7 => Fault::Supersede(nodes[0]),
        8 | 9 => Fault::Sever(nodes[0], nodes[1]),
        10 | 11 => Fault::Partition(nodes[..world.random.usize(1..=nodes.len() / 2)].into()),
        12 => Fault::Heal,
        _ => {
            let list =
                nodes.into_iter().filter(|it| alive.contains(it) || world.random.u32(..8) == 0);
            let list = Vec::from_iter(list);
            let len = list.len().saturating_sub(world.pick(&[0, 0, 1]));
            Fault::Decree(list[..len].into())
        }
    }
}

#[test]
fn random_faults_break_no_invariant() {
    let counts = Mutex::new(BTreeMap::new());
    for_seeds(3000, |seed| {
        let members = 2 + seed as usize / 16 % 5;
        let mut run = Run::new(seed, (members, members + usize::from(seed % 3 == 0)), 0);
        if seed % 7 != 0 {
            run.form();
        }
        for _ in 0..run.world.random.u32(1..=6) {
            // Most of what can go wrong does so while a generation has formed at some members only.
            let (most, formed) = (run.world.pick(&[3, 30, 60, 200]), run.formed());
            let (steps, is_aimed) = (run.world.random.u32(..most), run.world.random.bool());
            for _ in 0..steps {
                run.step();
                if is_aimed && run.formed() != formed {
                    break;
                }
            }
            let fault = any_fault(&mut run);
            run.inflict(fault);
        }
        for rare in run.finish() {
            *counts.lock().unwrap().entry(rare).or_insert(0) += 1;
        }
    });
    let counts = counts.into_inner().unwrap();
    println!("{counts:?}");
    assert!(seeds(3000).count() < 3000 || counts.len() == Rare::Bystanders as usize + 1);
}

/// The next generation of all but one node.
fn shrink(world: &mut World, group: &[Member], without: usize) -> Vec<Member> {
    let start = |&Member { node, group }| {
        let (group, ticket) = world.engine(node).shrink(group).unwrap();
        (Member { node, group }, Operation::new(node, Err(ticket)))
    };
    let (next, joins) = group.iter().filter(|it| it.node != without).map(start).unzip();
    world.succeed(joins);
    next
}

#[test]
fn messages_that_wait_for_credit_outlast_a_member_that_leaves_the_next_generation() {
    for_seeds(6, |seed| {
        let mut world = World::new(seed, 4);
        let group = world.form_all();
        let payloads = Vec::from_iter((0..100).map(|_| world.bytes(SMALL_BYTES)));
        let sends = payloads.iter().map(|it| world.send(group[0], None, it.into())).collect();
        world.settle();
        world.kill(3);
        assert!(world.wait(sends).iter().all(|it| it.error.is_none() || it.kept));
        let next = shrink(&mut world, &group, 3);
        world.settle();
        world.leave(next[2]);
        world.settle();
        let mut reader = shrink(&mut world, &next, 2)[1].reader();
        for payload in payloads {
            assert!(*reader.next(&mut world).unwrap().payload.unwrap() == *payload);
        }
    });
}

#[test]
fn a_member_that_hears_of_a_failure_late_blames_nobody_who_has_left_since() {
    for_seeds(6, |seed| {
        let mut world = World::new(seed, 8).spread();
        let group = world.form_all();
        world.settle();
        // Ranks 0 and 3 have had no contact, and only a link between them is made in time.
        (1..8).for_each(|node| world.sim.partition(0, node, true));
        world.kill(5);
        let error = group[3].reader().next(&mut world).unwrap_err();
        world.leave(group[3]);
        let send = world.send(group[0], Some(3), Outgoing::new("late"));
        assert_eq!(world.error_of(send), Some(error));
    });
}

#[test]
fn blocks_that_all_survivors_hold_are_not_sent_again() {
    const BLOCK: usize = 4096;
    for_seeds(12, |seed| {
        let mut world = World::new(seed, 4).spread();
        let schedule = [Schedule::Chain, Schedule::Binomial][seed as usize % 2];
        let tuning = Tuning { schedule, block_bytes: Some(BLOCK), stable: seed % 4 < 2 };
        let group = world.form_with(name(0, 0), &[0, 1, 2, 3], (tuning, false));
        let (payload, victim) = (world.bytes(1024 * BLOCK), 1 + seed as usize % 3);
        let len = payload.len() as u64;
        world.send(group[0], None, Outgoing::new(&payload));
        // Until all three have about three quarters. What fits in a link's window is lost.
        world.until(|world| world.sim.written() > 3 * len * 3 / 4);
        world.kill(victim);
        world.pass(Duration::from_millis(3));

        let before = world.sim.written();
        let next = shrink(&mut world, &group, victim);
        let mut least = u64::MAX;
        for member in &next[1..] {
            least =
                least.min(world.engine(member.node).recovered(member.group).unwrap().3.kept_blocks);
            assert!(*member.reader().next(&mut world).unwrap().payload.unwrap() == *payload);
        }
        let (again, lacking) = (world.sim.written() - before, len - least * BLOCK as u64);
        // Each receiver lacks a few blocks that the other has.
        assert!(again < 2 * len * 3 / 4 && again <= 2 * (lacking + 64 * BLOCK as u64), "{again}");
    });
}
