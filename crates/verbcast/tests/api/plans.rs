//! Broadcasts by a plan of one's own.

use verbcast::plan::{Place, Plan, Shape, Step};
use verbcast::{Error, GroupOptions, Rank, Schedule};

use crate::pattern;
use crate::rig::{Rig, each};

on_fabrics!(blocks_travel_as_a_plan_of_ones_own_says, any_plan_that_passes_the_checker_runs);

mod anywhere {
    use super::*;

    on_fabrics!(shm: a_wrong_plan_is_refused_and_different_ones_fail_the_group);
}

/// A chain that runs down the ranks, which no built-in plan does. `skips` blocks are never sent.
struct Downwards {
    shape: Shape,
    skips: u64,
}

impl Plan for Downwards {
    fn next(&self, cursor: &mut u64, step: &mut Step) -> bool {
        let Shape { members, rank, root, blocks } = self.shape;
        let hops = u64::from((root.0 + members - rank.0) % members);
        let peer = |ahead| [Place::Peer(Rank((rank.0 + ahead) % members))];
        while *cursor / 2 + self.skips < blocks {
            let (block, sends) = (*cursor / 2, *cursor % 2 == 1);
            *cursor += 1;
            match sends {
                false if hops > 0 => step.set(block + hops - 1, block, peer(1), [Place::Output]),
                true if hops + 1 < members.into() => {
                    step.set(block + hops, block, [Place::Output], peer(members - 1))
                }
                _ => continue,
            }
            return true;
        }
        false
    }
}

fn downwards(shape: Shape) -> Box<dyn Plan> {
    Box::new(Downwards { shape, skips: 0 })
}

fn blocks_travel_as_a_plan_of_ones_own_says(rig: &Rig) {
    let (_, groups) = rig.group_with::<3>(&GroupOptions::default().block_size(10_000));
    let lens = [0, 9, 8192, 8193, 45_000];
    let sent = each(groups, |group| {
        let (rank, before) = (group.rank().index(), group.statistics());
        for len in lens {
            let planned = group.plan_broadcast(1, len, downwards).unwrap();
            let mut data = pattern::bytes(rank, len);
            planned.broadcast(&mut data).unwrap();
            pattern::check(&data, 1, len);
            let mut data = pattern::buffer(group.node(), rank + 3, len);
            planned.broadcast_buffer(&mut data).unwrap();
            pattern::check(&data, 4, len);
            // Calls that are queued keep their plan.
            let start = |seed| planned.start_broadcast(pattern::buffer(group.node(), seed, len));
            let handles = [start(rank), start(rank)];
            drop(planned);
            group.plan_broadcast(0, 1, downwards).unwrap();
            handles.into_iter().for_each(|it| pattern::check(&it.wait().unwrap(), 1, len));
        }
        let members = group.statistics().members.into_iter().zip(before.members);
        Vec::from_iter(members.map(|(now, then)| now.sent.bytes - then.sent.bytes))
    });
    let all = 4 * lens.iter().sum::<usize>() as u64;
    assert_eq!(sent, [[0, all], [all, 0], [0, 0]]);
}

/// Steps as `(round, block, source, sink)`.
struct Listed(Vec<(u64, u64, Place, Place)>);

impl Plan for Listed {
    fn next(&self, cursor: &mut u64, step: &mut Step) -> bool {
        let listed = self.0.get(*cursor as usize);
        *cursor += 1;
        listed.map(|&(round, block, from, to)| step.set(round, block, [from], [to])).is_some()
    }
}

/// Each block goes down a tree of its own, with pauses that put the blocks in any order.
fn scattered(seed: u64, Shape { members, rank, root, blocks }: Shape) -> Box<dyn Plan> {
    let (mut random, mut steps) = (fastrand::Rng::with_seed(seed), Vec::new());
    for block in 0..blocks {
        let mut lacking = Vec::from_iter((0..members).map(Rank).filter(|&it| it != root));
        random.shuffle(&mut lacking);
        let mut holders = vec![(root, 0)];
        for to in lacking {
            let (from, since) = holders[random.usize(..holders.len())];
            let round = since + random.u64(..blocks);
            holders.push((to, round + 1));
            steps.extend((from == rank).then_some((round, block, Place::Output, Place::Peer(to))));
            steps.extend((to == rank).then_some((round, block, Place::Peer(from), Place::Output)));
        }
    }
    random.shuffle(&mut steps);
    steps.sort_by_key(|&(round, ..)| round);
    Box::new(Listed(steps))
}

fn any_plan_that_passes_the_checker_runs(rig: &Rig) {
    let (_, groups) = rig.group_with::<4>(&GroupOptions::default().block_size(500));
    each(groups, |group| {
        for seed in 0..16 {
            let (root, len) = (seed % 4, [100, 9000, 30_000][seed % 3]);
            let make = |shape| scattered(seed as u64, shape);
            let mut data = pattern::bytes(seed + group.rank().index(), len);
            group.plan_broadcast(root as u32, len, make).unwrap().broadcast(&mut data).unwrap();
            pattern::check(&data, seed + root, len);
        }
    });
}

fn a_wrong_plan_is_refused_and_different_ones_fail_the_group(rig: &Rig) {
    let (_, groups) = rig.group_with::<3>(&GroupOptions::default().block_size(1));
    let refused = |result: Result<(), Error>, expected| match result {
        Err(Error::Invalid(text)) => assert!(text.contains(expected), "{text}"),
        other => panic!("{other:?}"),
    };
    let short = |shape| -> Box<dyn Plan> { Box::new(Downwards { shape, skips: 1 }) };
    refused(groups[0].plan_broadcast(0, 8, short).map(drop), "the plan is wrong at rank");
    refused(groups[0].plan_broadcast(3, 8, downwards).map(drop), "no rank 3");
    refused(groups[0].plan_broadcast(0, 2 << 20, downwards).map(drop), "larger block size");
    let via_scratch = |Shape { rank, .. }| -> Box<dyn Plan> {
        let to = |peer| (0, 0, Place::Output, Place::Peer(Rank(peer)));
        Box::new(Listed(match rank {
            Rank(0) => vec![to(1), to(2), (1, 0, Place::Output, Place::Scratch)],
            _ => vec![(0, 0, Place::Peer(Rank(0)), Place::Output)],
        }))
    };
    refused(groups[1].plan_broadcast(0, 8, via_scratch).map(drop), "cannot run at rank 0, round 1");
    for len in [8, 9000] {
        let planned = groups[0].plan_broadcast(1, len, downwards).unwrap();
        refused(planned.broadcast(&mut vec![0; len + 1]), "they must have");
    }

    let errors = each(groups, |group| {
        let planned = match group.rank() {
            Rank(2) => group.plan_broadcast(0, 8, |shape| Schedule::Chain.plan(shape)),
            _ => group.plan_broadcast(0, 8, downwards),
        };
        planned.unwrap().broadcast(&mut [0; 8]).and_then(|()| group.barrier()).unwrap_err()
    });
    assert!(errors.iter().all(|it| matches!(it, Error::Mismatch { .. })), "{errors:?}");
}
