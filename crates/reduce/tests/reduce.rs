//! The kernel against a serial fold, and the plans against the checker.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use verbcast_fabric::{Sink, Source, Stores};
use verbcast_reduce::{Sum, allreduce};
use verbcast_schedule::check::{Goal, check};
use verbcast_schedule::engine::{Planner, Tuning};
use verbcast_schedule::plan::{Cost, Hosts, Rank};

#[test]
fn the_plans_fold_every_block_once_in_rank_order() {
    let (method, tuning) =
        (allreduce::<f32, Sum>(0).method, Tuning { block_bytes: Some(64), ..Tuning::default() });
    for members in 1..=20 {
        let planner = Planner { tuning, hosts: Hosts::new(0..members), cost: Cost::default() };
        let small = check(Goal::Allreduce { in_place: false }, members, Rank(0), 1, |shape| {
            (method.small)(&planner, shape, 64)
        });
        assert!(small.unwrap().in_rank_order);
        for blocks in [1, 2, 3, 19, 20, 21, 64] {
            let large =
                check(Goal::Allreduce { in_place: true }, members, Rank(0), blocks, |shape| {
                    (method.large)(&planner, shape, 64 * blocks as usize).0
                });
            assert!(large.unwrap().in_rank_order);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_kernel_equals_a_serial_fold_bit_for_bit(
        inputs in (0..90usize).prop_flat_map(|len| prop::collection::vec(prop::collection::vec(prop::num::f32::ANY, len), 2..5)),
        sinks in 1..4usize,
        offset in prop_oneof![Just(0usize), 0..16usize],
        streaming: bool,
    ) {
        let sums = (0..inputs[0].len()).map(|at| inputs[1..].iter().fold(inputs[0][at], |sum, input| sum + input[at]));
        let sums: Vec<f32> = sums.map(|sum| if sum.is_nan() { f32::NAN } else { sum }).collect();
        let shifted = |values: &[f32]| [&vec![7; offset][..], bytemuck::cast_slice(values), &[7; 64]].concat();
        let (expected, range) = (shifted(&sums), offset..offset + 4 * sums.len());
        let memory: Vec<_> = inputs.iter().map(|input| shifted(input)).collect();
        // Every sink starts as the first input, and the first sink also stands for it.
        let mut outputs = vec![memory[0].clone(); sinks];
        let sinks: Vec<_> = outputs.iter_mut().map(|output| Sink::from(&mut output[range.clone()])).collect();
        let mut sources: Vec<_> = memory.iter().map(|input| Source::from(&input[range.clone()])).collect();
        sources[0] = sinks[0].source();
        (allreduce::<f32, Sum>(range.len()).method.kernel)(&sources, &sinks, if streaming { Stores::Streaming } else { Stores::Cached });
        prop_assert!(outputs.iter().all(|output| *output == expected));
    }
}
