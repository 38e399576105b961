//! The cost model.

use std::time::Duration;

use verbcast_schedule::plan::{Choice, Cost, Schedule};

#[test]
fn a_prediction_is_the_steps_times_the_time_of_a_block() {
    let cost = Cost::new(Duration::from_micros(2), 1e9);
    for (schedule, steps) in Schedule::ALL.into_iter().zip([700.0, 106.0, 300.0, 102.0]) {
        let predicted = cost.predict(Choice { schedule, block_bytes: 8000 }, 8, 800_000);
        assert!((predicted.alone_s - steps * 10e-6).abs() < 1e-12, "{schedule}: {predicted:?}");
    }
}

#[test]
fn no_forced_choice_beats_auto_by_a_tenth_in_both_times() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..2000 {
        let latency = Duration::from_nanos(1 << random.u32(8..20));
        let cost = Cost::new(latency, (1u64 << random.u32(21..36)) as f64);
        let (members, len) = (random.u32(2..=65_536) >> random.u32(..16), 1 << random.u32(..34));
        let auto = cost.choose(Schedule::Auto, None, members, len);
        let time = cost.predict(auto, members, len);
        for schedule in Schedule::ALL {
            let shift = random.u32(12..20);
            let forced = cost.predict(Choice { schedule, block_bytes: 1 << shift }, members, len);
            assert!(
                time.alone_s <= 1.1 * forced.alone_s
                    || time.back_to_back_s <= 1.1 * forced.back_to_back_s,
                "{cost:?}, {members} members, {len} bytes: {auto:?} against {schedule}, {shift}"
            );
        }
    }
}

#[test]
fn what_is_forced_stays_and_a_large_group_is_never_served_in_turn() {
    let cost = Cost { cores: Some(2), hop_s: 1e-6, ..Cost::new(Duration::from_nanos(100), 1e10) };
    let forced = Choice { schedule: Schedule::Tree, block_bytes: 77 };
    assert_eq!(cost.choose(Schedule::Tree, Some(77), 9, 1 << 20), forced);
    assert_eq!(cost.choose(Schedule::Auto, Some(77), 9, 1 << 20).block_bytes, 77);
    for len in (0..30).map(|shift| 1 << shift) {
        assert_ne!(cost.choose(Schedule::Auto, None, 256, len).schedule, Schedule::Sequential);
    }
}

#[test]
fn a_chain_on_a_slow_link_takes_longer_blocks_only_while_they_cost_little_time() {
    let cost = Cost::new(Duration::from_micros(10), 25e6);
    let kib = |members| cost.block_bytes(Schedule::Chain, members, 8 << 20) >> 10;
    assert_eq!([3, 8, 16].map(kib), [64, 56, 32]);
}
