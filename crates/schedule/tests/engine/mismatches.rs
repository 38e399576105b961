//! Members that make different calls.

use std::time::Duration;

use verbcast_schedule::engine::{Collective, Error, Tuning};
use verbcast_schedule::plan::Schedule;

use crate::application::{name, rank};
use crate::folds::allreduce;
use crate::seeds::for_seeds;
use crate::world::World;

/// One member calls `odd` and the others `usual`, and then all call a barrier.
fn disagree(usual: impl Fn(usize) -> Collective + Sync, odd: impl Fn(usize) -> Collective + Sync) {
    for_seeds(12, |seed| {
        let members = 2 + seed as usize % 4;
        let mut world = World::new(seed, members);
        let (group, other) = (world.form_all(), world.form(1, &[0, 1]));
        let (outsider, mut calls, mut made) =
            (world.random.usize(..members), Vec::new(), Vec::new());
        for me in world.shuffled(members) {
            let call = if me == outsider { odd(outsider) } else { usual(outsider) };
            let data = vec![me as u8; call.len];
            let input = if call.in_place { &[][..] } else { &data };
            calls.extend([world.start(group[me], call, [input, &data]), world.barrier(group[me])]);
            made.push((me, call.root.index()));
            world.steps(5);
        }
        let outcomes = world.wait_within(Duration::from_secs(1), calls);
        for (pair, (me, root)) in outcomes.chunks(2).zip(made) {
            let [_, output] = pair[0].buffers.as_ref().expect("the buffers come back");
            if pair[0].error.is_none() {
                assert_eq!(me == outsider, root == outsider, "it agreed with its root");
                assert!(output.iter().all(|&byte| byte == root as u8));
            }
            assert!(matches!(pair[0].error, None | Some(Error::Mismatch { .. })), "{pair:?}");
            assert!(matches!(pair[1].error, Some(Error::Mismatch { .. })), "{pair:?}");
        }
        world.exercise(&other);
    });
}

fn from(root: usize, len: usize) -> Collective {
    Collective::broadcast(rank(root), len)
}

/// A rank that is not `outsider`.
fn other(outsider: usize) -> usize {
    usize::from(outsider == 0)
}

#[test]
fn on_the_length() {
    for (usual, odd) in [
        (8, 9),
        (8, 0),
        (20_000, 20_001),
        (8192, 8193),
        (32_768, 32_769),
        (131_072, 131_073),
        (150_000, 150_001),
        (20_000, 8),
    ] {
        disagree(|_| from(0, usual), |_| from(0, odd));
    }
}

#[test]
fn on_the_root_so_that_both_send() {
    for len in [8, 20_000, 140_000] {
        disagree(|outsider| from(other(outsider), len), |outsider| from(outsider, len));
    }
}

#[test]
fn on_the_root_so_that_all_wait() {
    for len in [8, 20_000, 140_000] {
        disagree(|outsider| from(outsider, len), |outsider| from(other(outsider), len));
    }
}

#[test]
fn on_the_kind_or_the_operator() {
    disagree(|_| Collective::barrier(), |_| from(0, 0));
    for len in [8, 20_000, 140_000] {
        disagree(|_| from(0, len), |_| allreduce(0, len));
        disagree(|_| allreduce(1, len), |_| allreduce(2, len));
    }
}

#[test]
fn a_member_that_waits_in_vain_learns_it_from_one_that_is_idle() {
    for_seeds(3, |seed| {
        let mut world = World::new(seed, 3);
        let tuning = Tuning { schedule: Schedule::Chain, ..Tuning::default() };
        let group = world.form_with(name(0, 0), &[0, 1, 2], (tuning, false));
        // Rank 0 sends only to rank 1, which makes no call. Rank 2 waits for rank 0 all the same.
        let send = world.broadcast(&group, 0, 0, b"x");
        assert_eq!(world.error_of(send), None);
        let wait = world.start(group[2], allreduce(2, 1), [b"x", b"x"]);
        let outcome = world.wait_within(Duration::from_secs(1), vec![wait]).remove(0);
        assert!(matches!(outcome.error, Some(Error::Mismatch { .. })), "{outcome:?}");
    });
}
