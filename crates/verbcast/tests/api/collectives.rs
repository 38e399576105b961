//! Barrier, broadcast and allreduce.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use verbcast::{Fabric, GroupOptions, Rank, SMALL_BYTES, Schedule, Sum};

use crate::pattern;
use crate::rig::{Rig, each, join, join_with};

on_fabrics!(
    members_know_their_place_and_fabric,
    nobody_passes_a_barrier_before_all_have_reached_it,
    broadcast_works_with_every_schedule_and_root,
    broadcast_takes_slices_buffers_and_handles,
    collectives_in_flight_complete_in_any_order_of_waiting,
    allreduce_gives_the_bits_of_a_serial_fold,
    a_call_that_is_repeated_on_new_data_stays_right,
    only_a_small_broadcast_goes_ahead_of_its_receivers,
);

/// The longest small broadcast of two members on shared memory.
const IN_MEMORY: usize = 128 << 10;

fn members_know_their_place_and_fabric(rig: &Rig) {
    let (nodes, groups) = rig.group::<3>();
    for (rank, group) in (0..).zip(&groups) {
        assert_eq!((group.rank(), group.size(), group.name().id), (Rank(rank), 3, 1));
        assert_eq!(group.fabric((rank + 1) % 3), Some(rig.fabric));
        assert_eq!([group.fabric(rank), group.fabric(3)], [None; 2]);
    }
    let _second = join(&nodes, 2);
    assert_eq!(nodes.map(|node| node.links()), [2; 3]);
}

fn nobody_passes_a_barrier_before_all_have_reached_it(rig: &Rig) {
    let nodes = rig.most_nodes();
    for &size in rig.group_sizes() {
        let reached = AtomicUsize::new(0);
        each(join(&nodes[..size], size as u64), |group| {
            for round in 1..=rig.scaled(50, 4) {
                reached.fetch_add(1, SeqCst);
                match round % 2 {
                    0 => group.barrier().unwrap(),
                    _ => group.start_barrier().wait().unwrap(),
                }
                assert!(reached.load(SeqCst) >= round * size);
            }
        });
    }
}

fn broadcast_works_with_every_schedule_and_root(rig: &Rig) {
    let (nodes, mut ids) = (rig.most_nodes(), 0..);
    for &size in rig.group_sizes() {
        for schedule in Schedule::ALL {
            let options = GroupOptions::default().schedule(schedule).block_size(4096);
            each(join_with(&nodes[..size], ids.next().unwrap(), &options), |group| {
                assert_eq!(group.schedule(), schedule);
                for root in 0..size {
                    for len in [100, rig.scaled(100_003, 9001)] {
                        let mut data = pattern::bytes(group.rank().index() + len, len);
                        group.broadcast(root as u32, &mut data).unwrap();
                        pattern::check(&data, root + len, len);
                    }
                }
            });
        }
    }
}

fn broadcast_takes_slices_buffers_and_handles(rig: &Rig) {
    let (nodes, groups) = rig.group::<3>();
    each(groups, |group| {
        let rank = group.rank().index();
        for len in [
            0,
            1,
            63,
            SMALL_BYTES - 1,
            SMALL_BYTES,
            SMALL_BYTES + 1,
            IN_MEMORY / 2,
            IN_MEMORY / 2 + 1,
            rig.large(),
        ] {
            let mut slice = pattern::bytes(rank, len);
            group.broadcast(0, &mut slice).unwrap();
            pattern::check(&slice, 0, len);

            let mut buffer = pattern::buffer(&nodes[rank], rank, len);
            group.broadcast_buffer(1, &mut buffer).unwrap();
            pattern::check(&buffer, 1, len);

            let adopted = nodes[rank].pool().adopt(pattern::bytes(rank, len));
            for buffer in [pattern::buffer(&nodes[rank], rank, len), adopted] {
                let place = buffer.as_ptr();
                let buffer = group.start_broadcast(2, buffer).wait().unwrap();
                pattern::check(&buffer, 2, len);
                assert_eq!(buffer.as_ptr(), place);
            }
        }
    });
}

fn collectives_in_flight_complete_in_any_order_of_waiting(rig: &Rig) {
    let (nodes, groups) = rig.group::<3>();
    let len = |call: usize| [8, SMALL_BYTES, 20_001, 70_001, 0][call % 5];
    each(groups, |group| {
        let rank = group.rank().index();
        let start = |call: usize| {
            let data = pattern::buffer(&nodes[rank], 3 * call + rank, len(call));
            group.start_broadcast(call as u32 % 3, data)
        };
        let handles: Vec<_> = (0..rig.scaled(400, 24)).map(start).collect();
        for (call, handle) in handles.into_iter().enumerate().rev() {
            pattern::check(&handle.wait().unwrap(), 3 * call + call % 3, len(call));
        }
    });
}

/// Enough calls for several trials of the stores, with the data in the peer's cache each time.
fn a_call_that_is_repeated_on_new_data_stays_right(rig: &Rig) {
    each(rig.group::<2>().1, |group| {
        let (rank, node) = (group.rank().index(), group.node());
        for half in [2048, IN_MEMORY / 2, rig.scaled(100_004, 20_004)] {
            let [mut share, mut whole, mut sum] =
                [1, 2, 2].map(|it| node.buffer(it * half).unwrap());
            let mut slice = vec![0; 2 * half];
            for round in 0..rig.scaled(100, 2) {
                let shares = [0, 1].map(|rank| pattern::bytes(2 * round + rank, half));
                share.copy_from_slice(&shares[rank]);
                group.allgather_buffers::<u8>(&mut share, &mut whole).unwrap();
                group.allgather(&share, &mut slice).unwrap();
                assert!(*whole == *shares.concat() && *whole == *slice);

                group.allreduce_buffers::<u8, _>(Sum, &mut whole, &mut sum).unwrap();
                assert!(sum.iter().zip(&slice).all(|(sum, byte)| *sum == byte.wrapping_mul(2)));
                group.broadcast_buffer(0, &mut share).unwrap();
                assert!(*share == *shares[0]);
            }
        }
    });
}

fn only_a_small_broadcast_goes_ahead_of_its_receivers(rig: &Rig) {
    let (nodes, [root, other]) = rig.group();
    let most = match rig.fabric {
        Fabric::Shm => IN_MEMORY,
        Fabric::Tcp => 64 << 10,
        _ => 38_333,
    };
    assert_eq!(root.choice(most).block_bytes, most.next_power_of_two());
    assert_eq!([most, SMALL_BYTES].map(|it| root.multicast_choice(it).is_some()), [true, false]);
    root.broadcast(0, &mut pattern::bytes(1, most)).unwrap();
    let waiting = root.start_broadcast(0, pattern::buffer(&nodes[0], 2, most + 1));
    let waiting = waiting.try_wait().expect_err("the receiver has not begun");
    for (seed, len) in [(1, most), (2, most + 1)] {
        let mut data = vec![0; len];
        other.broadcast(0, &mut data).unwrap();
        pattern::check(&data, seed, len);
    }
    waiting.wait().unwrap();
}

/// Numbers of such different magnitudes that any other order of addition shows.
fn addends(rank: usize, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed((rank + 64 * count) as u64);
    (0..count).map(|_| (random.f32() - 0.5) * (1 << random.u32(..20)) as f32).collect()
}

fn allreduce_gives_the_bits_of_a_serial_fold(rig: &Rig) {
    let nodes = rig.nodes(rig.scaled(11, 9));
    let counts = [
        0,
        1,
        2,
        7,
        SMALL_BYTES / 4,
        SMALL_BYTES / 4 + 1,
        rig.scaled(IN_MEMORY / 16, 3),
        rig.scaled(IN_MEMORY / 8, 4),
        rig.scaled(300_007, 10_007),
    ];
    for &size in rig.scaled(&[1, 2, 3, 5, 8, 9, 11][..], &[1, 2, 3, 8, 9]) {
        let counts = if size < rig.scaled(usize::MAX, 8) { &counts[..] } else { &[7, 2500] };
        let add = |a: Vec<f32>, b: Vec<f32>| a.iter().zip(b).map(|(a, b)| a + b).collect();
        let fold = |&count| (0..size).map(|rank| addends(rank, count)).reduce(add).unwrap();
        let sums: Vec<_> = counts.iter().map(fold).collect();
        each(join(&nodes[..size], size as u64), |group| {
            let (rank, pool) = (group.rank().index(), nodes[group.rank().index()].pool());
            for sum in &sums {
                let (input, mut output) = (addends(rank, sum.len()), vec![f32::NAN; sum.len()]);
                let (given, sum): (&[u8], &[u8]) =
                    (bytemuck::cast_slice(&input), bytemuck::cast_slice(sum));
                let case = format!("{size} members, {} bytes", sum.len());
                group.allreduce(Sum, &input, &mut output).unwrap();
                assert!(bytemuck::cast_slice::<_, u8>(&output) == sum, "slices, {case}");

                let (mut input, mut output) =
                    (pool.copy_of(given).unwrap(), pool.zeroed(sum.len()).unwrap());
                group.allreduce_buffers::<f32, _>(Sum, &mut input, &mut output).unwrap();
                assert!(*input == *given && *output == *sum, "buffers, {case}");

                output.fill(0xff);
                let (input, output) =
                    group.start_allreduce::<f32, _>(Sum, input, output).wait().unwrap();
                assert!(*input == *given && *output == *sum, "a handle, {case}");
            }
        });
    }
}
