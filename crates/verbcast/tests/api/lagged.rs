//! The lagged allreduce.

use std::collections::BTreeSet;
use std::sync::Barrier;

use verbcast::{Error, Group, LaggedAllreduce, MAX_LAG, Max, Operator, Rank, Sum};

use crate::rig::{Rig, each, join};
use crate::victim::kill_the_last;

on_fabrics!(
    each_sweep_reads_the_result_of_its_lag,
    a_member_runs_ahead_by_the_lag_without_waiting,
    phases_share_their_buffers_and_nothing_else,
    other_collectives_come_in_any_order_with_contributions,
    members_that_disagree_get_an_error,
    a_member_that_drops_it_has_still_contributed,
    a_killed_member_is_named_and_the_others_reset,
);

type Sums = LaggedAllreduce<u64, Sum>;

/// What a member contributes. `mark` tells sweeps and phases apart.
fn values(rank: usize, mark: usize, len: usize) -> Vec<u64> {
    (0..len).map(|at| ((rank + 1) * (mark + 1) * 1000 + at) as u64).collect()
}

fn total(members: usize, mark: usize, len: usize) -> Vec<u64> {
    let all: Vec<_> = (0..members).map(|rank| values(rank, mark, len)).collect();
    (0..len).map(|at| all.iter().map(|values| values[at]).sum()).collect()
}

/// Runs and checks a phase's sweeps, and returns where their results lay.
fn sweep(
    lagged: &mut Sums,
    group: &Group,
    (len, lag): (usize, usize),
    marks: std::ops::Range<usize>,
) -> BTreeSet<usize> {
    assert_eq!(lagged.result(), Ok(None));
    let mut places = BTreeSet::new();
    for (sweep, mark) in marks.enumerate() {
        lagged.contribute(&values(group.rank().index(), mark, len)).unwrap();
        let expected = (sweep >= lag).then(|| total(group.size(), mark - lag, len));
        for _ in 0..2 {
            let result = lagged.result().unwrap();
            assert!(result == expected.as_deref(), "sweep {sweep} at a lag of {lag}");
            places.extend(result.map(|result| result.as_ptr().addr()));
        }
    }
    places
}

/// Appends digits, so its result shows the order of the ranks.
struct Append;

impl Operator<[u32; 2]> for Append {
    const NAME: &str = "append";

    fn apply([a, scale]: [u32; 2], [b, next]: [u32; 2]) -> [u32; 2] {
        [a * next + b, scale * next]
    }
}

fn each_sweep_reads_the_result_of_its_lag(rig: &Rig) {
    let nodes = rig.most_nodes();
    for &size in rig.group_sizes() {
        each(join(&nodes[..size], size as u64), |group| {
            for (len, lag) in [(1, 0), (0, 1), (3, 2), (5, 7), (3001, 1)] {
                let mut lagged = group.lagged_allreduce_with(Sum, len, lag).unwrap();
                sweep(&mut lagged, group, (len, lag), 0..lag + 4);
            }
            let mut digits = group.lagged_allreduce(Append, 1).unwrap();
            (0..2).for_each(|_| digits.contribute(&[[group.rank().0 + 1, 10]]).unwrap());
            assert_eq!(digits.result().unwrap().unwrap()[0][0].to_string(), "12345678"[..size]);
        });
    }
}

fn a_member_runs_ahead_by_the_lag_without_waiting(rig: &Rig) {
    let (_nodes, groups) = rig.group::<2>();
    for len in [1, 3001] {
        let made = each(groups.clone(), |group| group.lagged_allreduce_with(Sum, len, 3).unwrap());
        let mut made: [Sums; 2] = made.try_into().unwrap();
        // One thread plays both members, so a call that waited would hang.
        for (rank, lagged) in made.iter_mut().enumerate() {
            for mark in 0..4 {
                assert_eq!(lagged.result(), Ok(None));
                assert!(matches!(lagged.contribute(&[]), Err(Error::Invalid(_))));
                lagged.contribute(&values(rank, mark, len)).unwrap();
            }
            let refusal = lagged.contribute(&values(rank, 9, len)).unwrap_err();
            assert!(refusal.to_string().contains("call `result` first"), "{refusal}");
        }
        for (rank, lagged) in made.iter_mut().enumerate() {
            for mark in 0..4 {
                assert!(lagged.result().unwrap().unwrap() == total(2, mark, len));
                lagged.contribute(&values(rank, mark + 4, len)).unwrap();
            }
        }
    }
}

fn phases_share_their_buffers_and_nothing_else(rig: &Rig) {
    let (_nodes, groups) = rig.group::<5>();
    each(groups, |group| {
        let rank = group.rank().index();
        // Ranks 4, 2 and 0 in that order, and ranks 3 and 1.
        let part = group.split(rank as u64 % 2, 9 - rank as u64).unwrap();
        for shape @ (len, lag) in [(2, 2), (3001, 1)] {
            let mut lagged = group.lagged_allreduce_with(Sum, len, lag).unwrap();
            let places = sweep(&mut lagged, group, shape, 0..6);
            assert_eq!(places.len(), lag + 1);
            for (phase, group) in [(10, group), (20, &part), (30, group)] {
                lagged.reset(group).unwrap();
                assert_eq!(sweep(&mut lagged, group, shape, phase..phase + 6), places);
            }
            // A phase to which members contribute unevenly, and some never.
            lagged.reset(group).unwrap();
            (0..rank % 3).for_each(|_| lagged.contribute(&values(rank, 99, len)).unwrap());
            lagged.reset(group).unwrap();
            sweep(&mut lagged, group, shape, 40..44);
        }
        // A member that comes new to a phase makes its own.
        let mut lagged = part.lagged_allreduce(Sum, 1).unwrap();
        match rank % 2 {
            0 => lagged.reset(group).unwrap(),
            _ => lagged = group.lagged_allreduce(Sum, 1).unwrap(),
        }
        sweep(&mut lagged, group, (1, 1), 0..3);
    });
}

fn other_collectives_come_in_any_order_with_contributions(rig: &Rig) {
    let (_nodes, groups) = rig.group::<3>();
    each(groups, |group| {
        let rank = group.rank().index();
        let (mut lagged, mut random) =
            (group.lagged_allreduce(Sum, 1).unwrap(), fastrand::Rng::with_seed(rank as u64));
        for mark in 0..30 {
            // The other call has the same type, operator and length.
            let (mut other, first) = (values(rank, 100 + mark, 1), random.bool());
            for contributes in [first, !first] {
                match contributes {
                    true => lagged.contribute(&values(rank, mark, 1)).unwrap(),
                    false => group.allreduce_in_place(Sum, &mut other).unwrap(),
                }
            }
            assert_eq!(other, total(3, 100 + mark, 1));
            let expected = mark.checked_sub(1).map(|mark| total(3, mark, 1));
            assert_eq!(lagged.result().unwrap(), expected.as_deref());
        }
    });
}

fn members_that_disagree_get_an_error(rig: &Rig) {
    type Make = fn(&Group) -> Option<Error>;
    let usual: Make = |group| group.lagged_allreduce::<u64, _>(Sum, 2).err();
    let others: [(Make, &str); 4] = [
        (|group| group.lagged_allreduce_with::<u64, _>(Sum, 2, 0).err(), "the lag is"),
        (|group| group.lagged_allreduce::<u64, _>(Sum, 3).err(), "the length is"),
        (|group| group.lagged_allreduce::<f64, _>(Sum, 2).err(), "types or operators"),
        (|group| group.lagged_allreduce::<u64, _>(Max, 2).err(), "types or operators"),
    ];
    let (_nodes, groups) = rig.group::<3>();
    each(groups, |group| {
        for (other, words) in others {
            match if group.rank() == Rank(1) { other(group) } else { usual(group) } {
                Some(Error::Mismatch { detail, .. }) if detail.contains(words) => {}
                error => panic!("{error:?} does not say {words:?}"),
            }
        }
        for (len, lag) in [(1, MAX_LAG + 1), (1, usize::MAX), (usize::MAX / 4, 1)] {
            let error = group.lagged_allreduce_with::<u64, _>(Sum, len, lag).err();
            assert!(matches!(error, Some(Error::Invalid(_))), "{error:?}");
        }
        assert_eq!(usual(group), None);
    });
}

fn a_member_that_drops_it_has_still_contributed(rig: &Rig) {
    let ((_nodes, groups), turn) = (rig.group::<2>(), Barrier::new(2));
    each(groups, |group| {
        for len in [1, 3001] {
            let mut lagged = group.lagged_allreduce_with(Sum, len, 2).unwrap();
            if group.rank() == Rank(0) {
                sweep(&mut lagged, group, (len, 2), 0..2);
                drop(lagged);
                // Memory that was freed too early would be handed out here.
                group.node().buffer(3 * 8 * len.next_multiple_of(8)).unwrap().fill(0xff);
                turn.wait();
            } else {
                turn.wait();
                sweep(&mut lagged, group, (len, 2), 0..4);
                lagged.contribute(&values(1, 4, len)).unwrap();
                let left = Error::Left { rank: Rank(0) };
                assert_eq!(lagged.result(), Err(left.clone()));
                assert_eq!(lagged.contribute(&values(1, 5, len)), Err(left));
            }
            group.barrier().unwrap();
        }
    });
}

fn a_killed_member_is_named_and_the_others_reset(rig: &Rig) {
    kill_the_last(
        rig,
        |group| group.lagged_allreduce(Sum, 3001).unwrap(),
        |lagged| lagged.contribute(&[7; 3001]).and_then(|()| lagged.result().map(drop)),
        |mut lagged, survivors| {
            lagged.reset(survivors).unwrap();
            sweep(&mut lagged, survivors, (3001, 1), 0..4);
        },
    );
}
