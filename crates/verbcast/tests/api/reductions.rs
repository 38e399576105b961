//! Reduce, allreduce, reduce-scatter and allgather, against a serial fold.

use std::fmt::Debug;

use bytemuck::{cast_slice, pod_read_unaligned};
use verbcast::{
    Buffer, Element, Error, Group, GroupOptions, Max, Min, Operator, Product, SMALL_BYTES, Sum, Xor,
};

use crate::rig::{Rig, each, join_with};

on_fabrics!(
    every_form_gives_the_serial_fold,
    a_small_share_may_take_several_messages,
    integers_are_exact_for_any_length_group_and_block_size,
    floats_are_within_their_bound_and_alike_for_all_members_runs_and_blocks,
    several_reductions_are_in_flight_at_once,
    elements_that_do_not_fill_a_message_stay_whole,
);

/// Composes maps `x -> a * x + b`, and counts them. Any other order gives another result, and no
/// cache line holds a whole number of them.
pub struct Compose;

impl Operator<[u32; 3]> for Compose {
    const NAME: &str = "compose";

    fn apply([a, b, m]: [u32; 3], [c, d, n]: [u32; 3]) -> [u32; 3] {
        [(a | 1).wrapping_mul(c | 1), (c | 1).wrapping_mul(b).wrapping_add(d), m.wrapping_add(n)]
    }
}

fn values<T: Element>(rank: usize, count: usize) -> Vec<T> {
    let mut bytes = vec![0; count * size_of::<T>()];
    fastrand::Rng::with_seed((rank + 1000 * count) as u64).fill(&mut bytes);
    bytes.chunks(size_of::<T>()).map(pod_read_unaligned).collect()
}

fn serial<T: Element, O: Operator<T>>(size: usize, count: usize) -> Vec<T> {
    let fold = |a: Vec<T>, b: Vec<T>| a.iter().zip(b).map(|(&a, b)| O::apply(a, b)).collect();
    (0..size).map(|rank| values(rank, count)).reduce(fold).unwrap()
}

/// Checks the four collectives on slices, in place and not.
pub fn check_slices<T, O>(group: &Group, operator: fn() -> O, count: usize, root: u32)
where
    T: Element + PartialEq + Debug,
    O: Operator<T>,
{
    let (rank, blank) = (group.rank(), |count| values::<T>(999, count));
    let (input, folded) = (values::<T>(rank.index(), count), serial::<T, O>(group.size(), count));
    let (share, case) = (group.share(rank, count), format!("{count} among {}", group.size()));
    let run = |mut data: Vec<T>, call: &dyn Fn(&mut [T]) -> Result<(), Error>| {
        call(&mut data).unwrap();
        data
    };
    let op = operator;
    assert!(run(blank(count), &|out| group.allreduce(op(), &input, out)) == folded, "{case}");
    assert!(run(input.clone(), &|data| group.allreduce_in_place(op(), data)) == folded, "{case}");

    let at_root = |other: Vec<T>| if rank.0 == root { folded.clone() } else { other };
    let output = blank(if rank.0 == root || rank.0 % 2 == 0 { count } else { 0 });
    assert!(run(output.clone(), &|out| group.reduce(root, op(), &input, out)) == at_root(output));
    let reduced = run(input.clone(), &|data| group.reduce_in_place(root, op(), data));
    assert!(reduced == at_root(input.clone()), "{case}");

    let own = run(blank(share.len()), &|out| group.reduce_scatter(op(), &input, out));
    assert!(own == folded[share.clone()], "{case}");
    let scattered = run(input.clone(), &|data| group.reduce_scatter_in_place(op(), data));
    assert!(scattered == [&input[..share.start], &own, &input[share.end..]].concat(), "{case}");

    assert!(run(blank(count), &|out| group.allgather(&own, out)) == folded, "{case}");
    assert!(run(scattered, &|data| group.allgather_in_place(data)) == folded, "{case}");
}

/// Of the longest small vectors, the first share is one element longer than one or two messages on shared memory.
fn a_small_share_may_take_several_messages(rig: &Rig) {
    each(rig.group::<2>().1, |group| {
        for bytes in [64 << 10, 128 << 10] {
            check_slices(group, || Compose, bytes / 12, 0)
        }
    });
}

fn every_form_gives_the_serial_fold(rig: &Rig) {
    type T = [u32; 3];
    each(rig.group::<3>().1, |group| {
        for count in [
            0,
            1,
            2,
            SMALL_BYTES / 12,
            SMALL_BYTES / 12 + 1,
            rig.scaled((32 << 10) / 12, 3),
            rig.large() / 12,
        ] {
            check_slices(group, || Compose, count, count as u32 % 3);
            let (rank, pool) = (group.rank(), group.node().pool());
            let (input, folded) =
                (values::<T>(rank.index(), count), serial::<T, Compose>(3, count));
            let share = &folded[group.share(rank, count)];
            let [input, folded, share]: [&[u8]; 3] = [&input, &folded, share].map(cast_slice);
            let kept = if rank.0 == 1 { folded } else { input };
            for adopted in [false, true] {
                let of = |bytes: &[u8]| match adopted {
                    true => pool.adopt(bytes.to_vec()),
                    false => pool.copy_of(bytes).unwrap(),
                };
                let blank = |like: &[u8]| of(&vec![7; like.len()]);
                let (mut a, mut b, mut c) = (of(input), blank(folded), blank(share));
                group.reduce_scatter_buffers::<T, _>(Compose, &mut a, &mut c).unwrap();
                group.allgather_buffers::<T>(&mut c, &mut b).unwrap();
                assert!([&*a, &*b, &*c] == [input, folded, share]);
                b.copy_from_slice(input);
                group.reduce_buffers::<T, _>(1, Compose, &mut a, &mut b).unwrap();
                assert!([&*a, &*b] == [input, kept]);

                let (mut a, mut b, mut c) = (of(input), of(input), of(input));
                group.allreduce_buffer_in_place::<T, _>(Compose, &mut a).unwrap();
                group.reduce_buffer_in_place::<T, _>(1, Compose, &mut b).unwrap();
                group.reduce_scatter_buffer_in_place::<T, _>(Compose, &mut c).unwrap();
                group.allgather_buffer_in_place::<T>(&mut c).unwrap();
                assert!([&*a, &*b, &*c] == [folded, kept, folded]);

                let pairs = [
                    (group.start_reduce::<T, _>(1, Compose, of(input), of(input)), kept),
                    (group.start_reduce_scatter::<T, _>(Compose, of(input), blank(share)), share),
                    (group.start_allgather::<T>(of(share), blank(folded)), folded),
                ];
                pairs
                    .into_iter()
                    .for_each(|(it, wanted)| assert!(*it.wait().unwrap().1 == *wanted));
                let a = group.start_allreduce_in_place::<T, _>(Compose, of(input));
                let b = group.start_reduce_in_place::<T, _>(1, Compose, of(input));
                let c = group.start_reduce_scatter_in_place::<T, _>(Compose, of(input));
                let c = group.start_allgather_in_place::<T>(c.wait().unwrap());
                let [a, b, c] = [a, b, c].map(|handle| handle.wait().unwrap());
                assert!([&*a, &*b, &*c] == [folded, kept, folded]);
            }
        }
    });
}

fn integers_are_exact_for_any_length_group_and_block_size(rig: &Rig) {
    let (nodes, mut random) = (rig.nodes(rig.scaled(19, 4)), fastrand::Rng::with_seed(5));
    for id in 0..rig.scaled(12, 2) {
        let size = if id == 0 { nodes.len() } else { random.usize(1..=nodes.len()) };
        let options = match random.bool() {
            true => GroupOptions::default().block_size(random.usize(500..9000)),
            false => GroupOptions::default(),
        };
        let counts =
            [(); 6].map(|()| random.usize(..rig.scaled(1 << 15, 1 << 12)) >> random.u32(..12));
        let root = random.u32(..size as u32);
        each(join_with(&nodes[..size], id, &options), |group| {
            check_slices::<u8, _>(group, || Sum, counts[0], root);
            check_slices::<i16, _>(group, || Product, counts[1], root);
            check_slices::<u32, _>(group, || Xor, counts[2], root);
            check_slices::<i64, _>(group, || Min, counts[3], root);
            check_slices(group, || Compose, counts[4], root);
            check_slices::<u64, _>(group, || Max, counts[5], root);
        });
    }
}

/// Subtracts, so the order shows.
struct Difference;

impl<const N: usize> Operator<[u8; N]> for Difference {
    const NAME: &str = "difference";

    fn apply(left: [u8; N], right: [u8; N]) -> [u8; N] {
        std::array::from_fn(|at| left[at].wrapping_sub(right[N - 1 - at]))
    }
}

fn elements_that_do_not_fill_a_message_stay_whole(rig: &Rig) {
    each(rig.group::<2>().1, |group| {
        for count in [1, 3, 7] {
            check_slices(group, || Compose, 683 * count, 1);
            check_slices::<[u8; 3000], _>(group, || Difference, count, 1);
            check_slices::<[u8; 9000], _>(group, || Difference, count, 0);
        }
    });
}

fn floats_are_within_their_bound_and_alike_for_all_members_runs_and_blocks(rig: &Rig) {
    const ODD: [f32; 6] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0, 0.0, 1e-45];
    let (size, count) = (rig.scaled(19, 3), 5003);
    // The first elements are -0 at every member; then one member in turn has each odd value.
    let addend = |rank: usize, at: usize| match at.checked_sub(3).map(|at| (at % size, at / size)) {
        None => -0.0,
        Some((turn, odd)) if turn == rank && odd < ODD.len() => ODD[odd],
        _ => {
            let mut random = fastrand::Rng::with_seed((at * size + rank) as u64);
            (random.f32() - 0.5) * (1 << random.u32(..20)) as f32
        }
    };
    let (nodes, mut results) = (rig.nodes(size), Vec::new());
    let options = [GroupOptions::default(), GroupOptions::default().block_size(1000)];
    for (id, options) in (0..).zip(options.iter().cycle().take(3)) {
        results.extend(each(join_with(&nodes, id, options), |group| {
            let mut data: Vec<_> = (0..count).map(|at| addend(group.rank().index(), at)).collect();
            group.allreduce_in_place(Sum, &mut data).unwrap();
            data.iter().map(|sum| sum.to_bits()).collect::<Vec<_>>()
        }));
    }
    assert!(results.iter().all(|bits| *bits == results[0]));
    for (at, sum) in results[0].iter().map(|&bits| f32::from_bits(bits)).enumerate() {
        let addends = (0..size).map(|rank| f64::from(addend(rank, at)));
        let (exact, magnitude): (f64, f64) = (addends.clone().sum(), addends.map(f64::abs).sum());
        // However they are bracketed, each addend passes through at most n-1 roundings of 2^-24.
        let roundings = (size - 1) as f64 * f64::from(f32::EPSILON) / 2.0;
        match exact.is_finite() && exact != 0.0 {
            true => {
                assert!((f64::from(sum) - exact).abs() <= roundings / (1.0 - roundings) * magnitude)
            }
            false if exact.is_nan() => assert!(sum.is_nan()),
            false => assert_eq!(sum.to_bits(), (exact as f32).to_bits()),
        }
    }
}

fn several_reductions_are_in_flight_at_once(rig: &Rig) {
    let count = |call: usize| [3, 2048, 9001, 0][call % 4] + call;
    each(rig.group::<3>().1, |group| {
        let start = |call: usize| {
            let input = values::<u32>(group.rank().index(), count(call));
            let data = group.node().pool().copy_of(cast_slice(&input)).unwrap();
            group.start_allreduce_in_place::<u32, _>(Sum, data)
        };
        let handles: Vec<_> = (0..rig.scaled(100, 8)).map(start).collect();
        for (call, mut handle) in handles.into_iter().enumerate().rev() {
            let data: Buffer = loop {
                match handle.try_wait() {
                    Ok(outcome) => break outcome.unwrap(),
                    Err(pending) => handle = pending,
                }
                std::thread::yield_now();
            };
            assert!(*data == *cast_slice(&serial::<u32, Sum>(3, count(call))));
        }
    });
}
