//! The plans against the checker.

use verbcast_reduce::{Sum, allgather, allreduce, reduce, reduce_scatter};
use verbcast_schedule::check::{Goal, Report, check};
use verbcast_schedule::engine::{Collective, Method, Planner, SMALL_BYTES, Tuning};
use verbcast_schedule::plan::{Cost, Hosts, Layout, Place, Rank, Shape, Step};

fn planner(hosts: impl IntoIterator<Item = u32>, block_bytes: Option<usize>) -> Planner {
    let tuning = Tuning { block_bytes, ..Tuning::default() };
    Planner { tuning, hosts: Hosts::new(hosts), cost: Cost::default(), own: Vec::new() }
}

fn calls(root: Rank, len: usize) -> [(Collective, Goal); 4] {
    // A small call's input is copied as it is sent, so it cannot be overwritten under a peer.
    let in_place = len > SMALL_BYTES;
    [
        (allreduce::<f32, Sum>(len), Goal::Allreduce { in_place }),
        (reduce::<f32, Sum>(root, len), Goal::Reduce { in_place }),
        (reduce_scatter::<f32, Sum>(len), Goal::ReduceScatter { in_place }),
        (allgather::<f32>(len), Goal::Allgather),
    ]
}

fn shape(call: &Collective, members: u32, rank: Rank) -> Shape {
    Shape { members, rank, root: call.root, blocks: call.shares(members).into() }
}

fn steps(next: impl Fn(&mut u64, &mut Step) -> bool) -> Vec<Step> {
    let (mut cursor, mut step) = (0, Step::default());
    std::iter::from_fn(|| next(&mut cursor, &mut step).then(|| step.clone())).collect()
}

fn checked(planner: &Planner, members: u32, (call, goal): (Collective, Goal)) -> Report {
    let Method { small, large, .. } = call.method;
    let plan = |rank| match (call.len, shape(&call, members, rank)) {
        (..=SMALL_BYTES, shape) => (small(planner, &call, shape), call.layout(members)),
        (_, shape) => large(planner, &call, shape),
    };
    let last = plan(Rank(members - 1)).0;
    let mut work = steps(|cursor, step| last.next(cursor, step));
    work.retain(|step| step.result_from().is_none());
    assert_eq!(steps(|cursor, step| last.next_work(cursor, step)), work);
    check(goal, members, call.root, plan(Rank(0)).1.blocks(), |shape| plan(shape.rank).0)
        .unwrap_or_else(|fault| panic!("{goal:?} of {} bytes, {planner:?}: {fault}", call.len))
}

#[test]
fn every_plan_reaches_its_goal_and_keeps_rank_order_where_it_must() {
    let method =
        &*Box::leak(Box::new(Method { commutative: false, ..*allreduce::<f32, Sum>(0).method }));
    let mut random = fastrand::Rng::with_seed(4);
    for round in 0..300 {
        let members = if round < 20 { round + 1 } else { random.u32(1..70) };
        let (names, run) = (1 << random.u32(..8), random.u32(1..20));
        let hosts: Vec<_> = match random.bool() {
            true => (0..members).map(|rank| rank / run).collect(),
            false => (0..members).map(|_| random.u32(..names)).collect(),
        };
        let planner = planner(hosts, random.bool().then(|| random.usize(300..5000)));
        let len = 4 * if random.bool() { random.usize(..2048) } else { random.usize(2049..15_000) };
        for (call, goal) in calls(Rank(random.u32(..members)), len) {
            checked(&planner, members, (call, goal));
            let in_order = Collective { method, ..call };
            assert!(checked(&planner, members, (in_order, goal)).in_rank_order);
        }
    }
}

#[test]
fn a_ring_reaches_its_goal_and_its_shares_do_not_follow_the_blocks() {
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..60 {
        let (hosts, more) = (random.u32(3..20), random.u32(..30) * random.u32(..2));
        let placed: Vec<_> = (0..hosts).chain((0..more).map(|_| random.u32(..hosts))).collect();
        let (members, len) = (hosts + more, hosts as usize * (128 << 10) + 4 * random.usize(..99));
        let planner = planner(placed, Some(random.usize(9000..200_000)));
        for call in calls(Rank(random.u32(..members)), len) {
            let report = checked(&planner, members, call);
            assert!(more != 0 || report.max_neighbours == 2, "{report:?}");
        }
        let call = allreduce::<f32, Sum>(len);
        let (_, layout) = (call.method.large)(&planner, &call, shape(&call, members, Rank(0)));
        assert_eq!(layout.share(1), Layout::new(len, 4, members).share(1));
    }
}

#[test]
fn a_root_folds_all_of_a_reduce_that_has_a_single_wire() {
    for (hosts, fetched, is_shared) in
        [([0, 1], false, false), ([0, 0], false, false), ([0, 0], true, true)]
    {
        let planner = Planner { cost: Cost { fetched, ..Cost::default() }, ..planner(hosts, None) };
        let call = reduce::<f32, Sum>(Rank(0), 1 << 20);
        let (other, _) = (call.method.large)(&planner, &call, shape(&call, 2, Rank(1)));
        let folds =
            steps(|cursor, step| other.next(cursor, step)).iter().any(|it| it.sources.len() > 1);
        assert_eq!(folds, is_shared, "{hosts:?}");
    }
}

/// Which plan a call takes depends on the links and the cores, and the order of a fold must not.
#[test]
fn where_the_machine_chooses_the_plan_both_fold_all_inputs_at_once_in_rank_order() {
    let mut cases = 0;
    let lens = [8, 4096, 8196, 16_384, 32_768, 32_772];
    for (members, len, hosts) in (2..40).flat_map(|members| {
        lens.into_iter().flat_map(move |len| [0, 1, members, 2].map(|hosts| (members, len, hosts)))
    }) {
        // With no hosts, they share memory.
        let cores = (hosts <= 1).then_some(2 + members % 2 * 40);
        let cost = Cost { fetched: hosts == 0, cores, hop_s: 1.0, ..Cost::default() };
        let planner = Planner { cost, ..planner((0..members).map(|it| it % hosts.max(1)), None) };
        for (call, _) in &calls(Rank(1), len)[..3] {
            if !planner.is_small(call.kind, len)
                || (len <= SMALL_BYTES && (members > 8 || hosts == 2))
            {
                continue;
            }
            cases += usize::from(len > SMALL_BYTES);
            for me in (0..members).map(Rank) {
                let (Method { small, large, .. }, shape) = (call.method, shape(call, members, me));
                let place =
                    |rank| if Rank(rank) == me { Place::Input } else { Place::Peer(Rank(rank)) };
                for plan in [small(&planner, call, shape), large(&planner, call, shape).0] {
                    let (mut cursor, mut step) = (0, Step::default());
                    while plan.next(&mut cursor, &mut step) {
                        let sources = step.sources.iter().copied();
                        assert!(
                            sources.len() == 1 || sources.eq((0..members).map(place)),
                            "{step:?}"
                        );
                    }
                }
            }
        }
    }
    let in_memory = 7 + 4 + 2 + 2 * (15 + 8 + 4);
    assert_eq!(cases, 3 * (in_memory + 1 + 2 * 3) + 4 * 3);
}

#[test]
fn a_large_group_has_few_links() {
    for (members, per_host) in [(256, 256), (256, 1), (300, 1), (300, 12)] {
        let planner = planner((0..members).map(|rank| rank / per_host), None);
        for len in [8, 2 << 20] {
            let [all, _, scatter, gather] = calls(Rank(0), len);
            for call in [all, scatter, gather] {
                let links = checked(&planner, members, call).max_neighbours;
                assert!(links <= 40, "{members} members, {len} bytes, {:?}: {links}", call.1);
            }
        }
    }
}

#[test]
fn no_more_enters_a_host_than_must() {
    for (hosts, per_host) in [(2, 1), (6, 1), (16, 1), (64, 1), (4, 4), (3, 5)] {
        let members = hosts * per_host;
        let planner = planner((0..members).map(|rank| rank % hosts), Some(4096));
        let len = 4096 * 2 * members as usize;
        let call = allreduce::<f32, Sum>(len);
        let mut entered = 0;
        for rank in (0..members).filter(|rank| rank % hosts == 1).map(Rank) {
            let (plan, _) = (call.method.large)(&planner, &call, shape(&call, members, rank));
            let (mut cursor, mut step) = (0, Step::default());
            while plan.next(&mut cursor, &mut step) {
                let far = |place: &&Place| matches!(place, Place::Peer(it) if it.0 % hosts != 1);
                entered += 4096 * step.sources.iter().filter(far).count();
            }
        }
        assert_eq!(entered, 2 * len / hosts as usize * (hosts as usize - 1));
    }
}

#[test]
fn the_longest_ring_sends_each_share_but_one_twice() {
    let (members, share) = (1 << 16, 128 << 10);
    let call = allreduce::<f32, Sum>(members as usize * share);
    let planner = planner(0..members, Some(share));
    let (plan, layout) = (call.method.large)(&planner, &call, shape(&call, members, Rank(7)));
    let (mut cursor, mut step, mut sent) = (0, Step::default(), 0);
    while plan.next(&mut cursor, &mut step) {
        if step.sinks.contains(&Place::Peer(Rank(8))) {
            sent += layout.block(step.block).len();
        }
    }
    assert_eq!(sent, 2 * (call.len - share));
}
