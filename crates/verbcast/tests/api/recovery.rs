//! Groups that go on after a member's process is killed, stopped, evicted or gone.

use std::time::{Duration, Instant};
use std::{hint, process, thread};

use rustix::process::Signal;
use verbcast::{Cause, Error, Group, GroupOptions, Rank};

use crate::child::{self, Child};
use crate::pattern;
use crate::rig::{Rig, addresses, each, join, nodes};
use crate::talker::Talker;

on_fabrics!(
    streams_go_on_when_rank_0_is_killed,
    streams_go_on_when_a_middle_rank_is_killed,
    stable_survivors_end_a_killed_senders_stream_alike,
    a_restarted_process_and_a_new_member_are_taken_in,
    a_member_that_wakes_after_it_was_declared_dead_harms_nobody,
    a_slow_reader_is_evicted,
    streams_go_on_when_a_member_leaves,
    a_member_that_computes_on_a_crowded_machine_is_alive,
);

fn talker(rig: &Rig, group: &Group) -> Talker {
    Talker::new(group.clone(), rig.large() / 3)
}

/// Talks until the group fails in the name of `victim`. The last rank calls `strike` in mid-round.
fn suffer(talker: &mut Talker, victim: Rank, strike: impl FnOnce()) -> Cause {
    let mut struck = Ok(());
    if talker.group.rank().index() == talker.group.size() - 1 {
        (0..2).for_each(|_| talker.round(|| ()).unwrap());
        struck = talker.round(strike);
    }
    match struck.err().unwrap_or_else(|| talker.talk()) {
        Error::Failed { rank, cause } if rank == victim => cause,
        other => panic!("the victim is not named: {other:?}"),
    }
}

/// Shrinks the group, which must lose `victim` alone. Returns where its stream has ended.
fn shrink(talker: &mut Talker, victim: Rank) -> u64 {
    let (next, mut survivors) = (talker.group.shrink().unwrap(), talker.group.members().to_vec());
    survivors.remove(victim.index());
    assert_eq!((next.group.members(), next.carried_on), (&survivors[..], true));
    let [(rank, end)] = talker.go_on(next)[..] else { panic!("not one member has departed") };
    assert_eq!(rank, victim);
    end
}

/// Returns where the victim's stream has ended at each survivor.
fn kill_and_shrink(rig: &Rig, victim: Rank, options: &GroupOptions) -> Vec<u64> {
    if child::is_child() {
        panic!(
            "the victim got an error: {}",
            talker(rig, &child::join_with(rig, options).1).talk()
        );
    }
    let (nodes, mut child) = (rig.nodes(rig.scaled(4, 2)), Child::spawn(rig));
    let (groups, bystanders) = (child.join_as(victim, &nodes, options), join(&nodes, 2));
    thread::scope(|scope| {
        // A group of the same nodes, on the same links, talks all the while.
        let listening = scope.spawn(|| each(bystanders.clone(), |it| talker(rig, it).talk()));
        let ends = scope.spawn(|| {
            each(groups, |group| {
                let mut talker = talker(rig, group);
                suffer(&mut talker, victim, || child.signal(Signal::KILL));
                let end = shrink(&mut talker, victim);
                talker.finish();
                end
            })
        });
        let ends = ends.join();
        bystanders[0].evict(0).unwrap();
        let ended = Error::Failed { rank: Rank(0), cause: Cause::Evicted { by: Rank(0) } };
        assert_eq!(listening.join().unwrap(), vec![ended; nodes.len()]);
        ends.unwrap()
    })
}

fn streams_go_on_when_rank_0_is_killed(rig: &Rig) {
    kill_and_shrink(rig, Rank(0), &GroupOptions::default());
}

fn streams_go_on_when_a_middle_rank_is_killed(rig: &Rig) {
    kill_and_shrink(rig, Rank(rig.scaled(2, 1)), &GroupOptions::default());
}

fn stable_survivors_end_a_killed_senders_stream_alike(rig: &Rig) {
    let ends = kill_and_shrink(rig, Rank(1), &GroupOptions::default().stable(true));
    assert!(ends[0] > 0 && ends.iter().all(|end| *end == ends[0]), "{ends:?}");
}

fn a_restarted_process_and_a_new_member_are_taken_in(rig: &Rig) {
    const VICTIM: Rank = Rank(1);
    if child::is_child() {
        let mut talker = talker(rig, &child::join(rig).1);
        return match talker.group.name().generation.0 {
            0 => panic!("the victim got an error: {}", talker.talk()),
            _ => talker.finish(),
        };
    }
    // On an IP address of its own, no other test takes the port while it is free.
    let [.., a, b] = process::id().to_be_bytes();
    let mut victim = Child::spawn_at(rig, &format!("127.{}.{a}.{b}:0", rig.fabric as u8 + 1));
    let (nodes, newcomer) = (rig.nodes(2), rig.builder().build().unwrap());
    let groups = victim.join_as(VICTIM, &nodes, &GroupOptions::default());
    let members = [groups[0].members(), &[newcomer.address().clone()]].concat();
    let talkers = each(groups, |group| {
        let mut talker = talker(rig, group);
        suffer(&mut talker, VICTIM, || victim.signal(Signal::KILL));
        talker
    });
    drop(victim);

    let mut restarted = Child::spawn_at(rig, &members[VICTIM.index()].to_string());
    restarted.join_generation(1, &members);
    thread::scope(|scope| {
        for mut talker in talkers {
            let members = &members;
            scope.spawn(move || {
                let next = talker.group.rejoin(1, members).unwrap();
                assert!(next.carried_on);
                assert!(matches!(talker.go_on(next)[..], [(VICTIM, _)]));
                talker.finish();
                assert_eq!([1, 3].map(|new| talker.heard[&members[new]]), [3, 3]);
            });
        }
        talker(rig, &newcomer.join(1, 1, &members).unwrap()).finish();
    });
    assert!(restarted.passes());
}

fn a_member_that_wakes_after_it_was_declared_dead_harms_nobody(rig: &Rig) {
    const VICTIM: Rank = Rank(1);
    if child::is_child() {
        let mut talker = talker(rig, &child::join(rig).1);
        let error = talker.talk();
        assert!(matches!(error, Error::Failed { .. }), "{error:?}");
        let error = talker.group.shrink().unwrap_err();
        return assert!(matches!(error, Error::Expelled | Error::NoMajority { .. }), "{error:?}");
    }
    let builder = rig.builder().heartbeat_timeout(Duration::from_secs(rig.scaled(2, 3)));
    let (nodes, mut victim) = (nodes(&builder, 2), Child::spawn(rig));
    let talkers = each(victim.join_as(VICTIM, &nodes, &GroupOptions::default()), |group| {
        let mut talker = talker(rig, group);
        assert_eq!(suffer(&mut talker, VICTIM, || victim.stop()), Cause::Silent);
        shrink(&mut talker, VICTIM);
        talker.finish();
        talker
    });
    // These take up whatever memory the failed transfers have given back.
    let lens = [9_001, rig.large() / 3].repeat(8);
    let canaries = nodes.iter().flat_map(|it| lens.iter().map(|&len| pattern::buffer(it, 7, len)));
    let canaries: Vec<_> = canaries.collect();

    victim.signal(Signal::CONT);
    assert!(victim.passes());
    thread::scope(|scope| {
        talkers.into_iter().for_each(|mut talker| _ = scope.spawn(move || talker.finish()));
    });
    canaries.iter().for_each(|canary| pattern::check(canary, 7, canary.len()));
}

fn a_slow_reader_is_evicted(rig: &Rig) {
    // More messages than a receiver holds without reading.
    const COUNT: usize = 70;
    const LEN: usize = 9_001;
    let evicted = Error::Failed { rank: Rank(1), cause: Cause::Evicted { by: Rank(0) } };
    if child::is_child() {
        let (node, group) = child::join(rig);
        let other = node.join(2, 0, group.members()).unwrap();
        assert_eq!(group.barrier(), Err(evicted));
        assert_eq!(group.shrink().unwrap_err(), Error::Expelled);
        return other.close().unwrap();
    }
    let (nodes, mut slow) = (rig.nodes(2), Child::spawn(rig));
    each(slow.join_as(Rank(1), &nodes, &GroupOptions::default()), |group| {
        let other = group.node().join(2, 0, group.members()).unwrap();
        let next = if group.rank() == Rank(0) {
            let send = |seed| group.start_multicast(&pattern::bytes(seed, LEN));
            let mut sending: Vec<_> = (0..COUNT).map(send).collect();
            sending.remove(0).wait().unwrap();
            group.evict(1).unwrap();
            let stuck = sending.pop().unwrap().wait().unwrap_err();
            assert_eq!((&stuck.error, stuck.resumable), (&evicted, true));
            let next = group.shrink().unwrap();
            assert!(!next.resumed.is_empty());
            next.resumed.into_iter().for_each(|resumed| resumed.handle.wait().unwrap());
            next.group
        } else {
            let mut received = 0;
            while let Ok(message) = group.recv() {
                pattern::check(&message.payload, received, LEN);
                received += 1;
            }
            let next = group.shrink().unwrap().group;
            (received..COUNT).for_each(|seed| _ = pattern::receive(&next, 0, seed, LEN));
            next
        };
        assert_eq!(next.members(), addresses(&nodes));
        next.close().unwrap();
        other.close().unwrap();
    });
    assert!(slow.passes());
}

fn streams_go_on_when_a_member_leaves(rig: &Rig) {
    const LEAVER: Rank = Rank(0);
    if child::is_child() {
        return talker(rig, &child::join(rig).1).round(|| ()).unwrap();
    }
    let (nodes, mut leaver) = (rig.nodes(2), Child::spawn(rig));
    let talkers = each(leaver.join_as(LEAVER, &nodes, &GroupOptions::default()), |group| {
        let mut talker = talker(rig, group);
        talker.round(|| ()).unwrap();
        talker
    });
    assert!(leaver.passes());
    thread::scope(|scope| {
        for mut talker in talkers {
            scope.spawn(move || {
                assert_eq!(talker.group.barrier(), Err(Error::Left { rank: LEAVER }));
                assert_eq!(shrink(&mut talker, LEAVER), 3);
                talker.finish();
            });
        }
    });
}

fn a_member_that_computes_on_a_crowded_machine_is_alive(rig: &Rig) {
    let timeout = Duration::from_secs(rig.scaled(1, 3));
    if child::is_child() {
        let (mut talker, end) = (talker(rig, &child::join(rig).1), Instant::now() + 3 * timeout);
        let compute = || {
            while Instant::now() < end {
                hint::spin_loop();
            }
        };
        let threads = 2 * thread::available_parallelism().unwrap().get();
        thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(compute)));
        return talker.finish();
    }
    let (nodes, mut busy) =
        (nodes(&rig.builder().heartbeat_timeout(timeout), 2), Child::spawn(rig));
    let groups = busy.join_as(Rank(1), &nodes, &GroupOptions::default());
    each(groups, |group| talker(rig, group).finish());
    assert!(busy.passes());
}
