//! Shrinking and rejoining, under the model application.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use verbcast_schedule::engine::{Outgoing, Tuning};
use verbcast_schedule::plan::Schedule;

use crate::application::{Member, Operation, name};
use crate::model::{Fault, Rare, Run};
use crate::world::{OnPanic, World, for_seeds, seeds};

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

        let (before, mut next, mut joins) = (world.sim.written(), Vec::new(), Vec::new());
        for Member { node, group } in group.into_iter().filter(|it| it.node != victim) {
            let (group, ticket) = world.engine(node).shrink(group).unwrap();
            next.push(Member { node, group });
            joins.push(Operation::new(node, Err(ticket)));
        }
        world.succeed(joins);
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
