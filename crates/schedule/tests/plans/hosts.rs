//! The broadcast across hosts with several members each.

use verbcast_schedule::check::{Goal, check};
use verbcast_schedule::plan::{Hosts, Rank, Schedule, Shape, Step};

#[test]
fn each_block_enters_each_host_once_however_members_are_placed() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..400 {
        let (members, names) = (random.u32(1..40), random.u32(1..10));
        let hosts = Hosts::new((0..members).map(|_| random.u32(..names)));
        let (root, blocks) = (Rank(random.u32(..members)), random.u64(0..12));
        for schedule in Schedule::ALL {
            let plan = |shape| hosts.broadcast(schedule, shape);
            let report = check(Goal::Broadcast, members, root, blocks, plan).unwrap();
            assert_eq!(report.transfers, u64::from(members - 1) * blocks);

            let mut entered = vec![0; hosts.count() as usize];
            for rank in (0..members).map(Rank) {
                let plan = plan(Shape { members, rank, root, blocks });
                let (mut cursor, mut step) = (0, Step::default());
                while plan.next(&mut cursor, &mut step) {
                    let from = step.result_from().filter(|&from| hosts.of(from) != hosts.of(rank));
                    entered[hosts.of(rank) as usize] += u64::from(from.is_some());
                }
            }
            assert_eq!(entered.remove(hosts.of(root) as usize), 0);
            assert!(entered.iter().all(|&count| count == blocks), "{entered:?}");
        }
    }
}

#[test]
fn neighbours_stay_logarithmic() {
    let hosts = Hosts::new((0..1024).map(|rank| rank / 64));
    let plan = |shape| hosts.broadcast(Schedule::Binomial, shape);
    let report = check(Goal::Broadcast, 1024, Rank(70), 9, plan).unwrap();
    assert!(report.max_neighbours <= 2 * 4 + 6, "{report:?}");
}
