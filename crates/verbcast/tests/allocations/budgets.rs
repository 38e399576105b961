//! What an operation costs the RDMA devices of four hosts together. docs/verbs.md states these budgets.

use verbcast::fabric::{Access, Endpoint, Loan};
use verbcast::verbs::fake::{Counters, Fake};
use verbcast::{Rank, Schedule, Sum, Until};
use verbcast_schedule::engine::{Collective, Tuning};

use crate::allocations;
use crate::cluster::{Cluster, config, connect};

const MEMBERS: usize = 4;
/// Of 16 blocks.
const LARGE: usize = 1 << 20;
/// Whole laps of a ring, so that credit is in the average.
const RUNS: usize = 64;

fn cluster() -> Cluster {
    let block_bytes = Some(LARGE / 16);
    Cluster::new(MEMBERS, Tuning { schedule: Schedule::Binomial, block_bytes, ..Tuning::default() })
}

/// Once warm, `run` stays within a budget of work requests, doorbells and completions, and
/// registers nothing. Returns how often it allocates in all.
#[track_caller]
fn within(budget: [f64; 3], cluster: &mut Cluster, mut run: impl FnMut(&mut Cluster)) -> u64 {
    let mut repeat = || {
        let allocated = allocation_counter::measure(|| (0..RUNS).for_each(|_| run(cluster)));
        (cluster.fake.counters(), allocated.count_total)
    };
    let (before, after) = (repeat(), repeat());
    let each =
        |count: fn(&Counters) -> u64| (count(&after.0) - count(&before.0)) as f64 / RUNS as f64;
    let cost = [each(|it| it.work_requests), each(|it| it.doorbells), each(|it| it.completions)];
    let fits = cost.iter().zip(budget).all(|(&cost, budget)| 0.0 < cost && cost <= budget);
    assert!(fits, "it costs {cost:?}, and the budget is {budget:?}");
    assert!(16.0 * each(|it| it.receive_doorbells) <= each(|it| it.receives));
    assert_eq!(each(|it| it.registrations), 0.0);
    assert_eq!(cluster.fake.violations(), [""; 0]);
    after.1
}

#[test]
fn a_multicast_stays_within_its_budget_and_allocates_nothing() {
    let cluster = &mut cluster();
    for (len, count, until, budget) in [
        // First, since the sender's log grows until it has held a whole window.
        (64, 1000, Until::Free, [42.0, 42.0, 43.0]),
        (64, 1, Until::Free, [3.2, 3.2, 3.3]),
        (64, 1, Until::AllHold, [6.0, 6.0, 6.1]),
        (LARGE, 1, Until::AllHold, [77.0, 21.0, 36.0]),
    ] {
        let payload = cluster.payload(len);
        let allocated = within(budget, cluster, |it| it.multicast(&payload, count, until));
        assert_eq!(allocated, 0, "{count} of {len} bytes");
    }
}

#[test]
fn a_broadcast_stays_within_its_budget_and_allocates_nothing() {
    let cluster = &mut cluster();
    for (len, budget) in [(64, [3.2, 3.2, 3.3]), (LARGE, [73.0, 17.0, 32.0])] {
        cluster.set_buffers([0, len]);
        let call = Collective::broadcast(Rank(0), len);
        let allocated = within(budget, cluster, |cluster| cluster.collective(&call, 7));
        assert_eq!(allocated, 0);
    }
}

#[test]
fn an_allreduce_stays_within_its_budget_and_allocates_nothing() {
    let cluster = &mut cluster();
    for (len, budget) in [(64, [12.0, 12.0, 12.2]), (LARGE, [139.0, 23.0, 55.0])] {
        cluster.set_buffers([len, len]);
        let call = verbcast_reduce::allreduce::<u8, Sum>(len);
        let allocated = within(budget, cluster, |cluster| cluster.collective(&call, MEMBERS as u8));
        assert_eq!(allocated, 0);
    }
}

#[test]
fn a_steady_stream_of_grants_writes_and_messages_allocates_and_registers_nothing() {
    let fake = Fake::default();
    let config = config(&fake);
    let ends = [(); 2].map(|()| Endpoint::bind(config.clone()).unwrap());
    let [mut writer, mut reader] = connect(ends.each_ref());
    let [source, target] = ends.each_ref().map(|end| Loan::from(end.pool().zeroed(4096).unwrap()));
    let mut round = || {
        let grant = reader.grant(&target, Access::Write).unwrap();
        reader.flush();
        writer.poll();
        assert_eq!(writer.peek(), None);
        writer.write(&source, 0..4096, grant, 0).unwrap();
        writer.release(grant);
        writer.send(b"written").unwrap();
        writer.flush();
        writer.poll();
        reader.poll();
        assert_eq!(reader.peek(), Some(&b"written"[..]));
        reader.consume();
        assert!(source.is_idle() && target.is_idle());
    };
    round();
    let registrations = fake.counters().registrations;
    assert_eq!(allocations(round), 0);
    assert_eq!(fake.counters().registrations, registrations);
}
