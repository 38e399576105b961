//! Accumulators, with senders and readers that race, leave and die.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use verbcast::accumulator::{Accumulator, Flush, Reader, Sender};
use verbcast::{Cause, Element, Error, Group, Located, Max, MinLoc, Node, Operator, Rank, Sum};

use crate::child::{self, Child};
use crate::rig::{Rig, addresses, each};

on_fabrics!(
    racing_additions_count_exactly_once,
    a_flush_delivers_without_the_reader_and_the_total_starts_again,
    accumulators_share_a_link_with_the_groups_own_traffic,
    a_dropped_sender_loses_nothing,
    a_reader_that_has_left_is_named,
    a_dead_sender_is_named_and_the_others_go_on,
    a_stalled_reader_blocks_nobody_and_a_dead_one_is_named,
);

mod once {
    use super::*;
    on_fabrics!(shm: members_must_agree, a_panic_in_the_operator_is_an_error, memory_is_constant);
}

const LONG: Duration = Duration::from_secs(100);

fn make<T: Element + Send + Sync, O: Operator<T> + Copy + Sync>(
    groups: &[Group],
    operator: O,
    reader: usize,
    len: usize,
) -> (Option<Reader<T>>, Vec<Sender<T>>) {
    let make = |group: &Group| group.accumulator(operator, Rank(reader as u32), len).unwrap();
    let (mut reader, mut senders) = (None, Vec::new());
    for end in each(groups.to_vec(), make) {
        match end {
            Accumulator::Reader(it) => assert!(reader.replace(it).is_none()),
            Accumulator::Sender(it) => senders.push(it),
        }
    }
    (reader, senders)
}

/// Withdraws sums until no sender is left. Each addition has a one at both ends.
fn drain(reader: &Reader<u64>, len: usize) -> Vec<u64> {
    let (mut sums, mut total) = (vec![0; len], vec![7; len]);
    loop {
        assert!(reader.wait(LONG));
        let got = reader.withdraw(&mut total).unwrap();
        assert_eq!([total[0], total[len - 1]], [got.additions; 2]);
        assert!(got.batches <= got.additions);
        sums.iter_mut().zip(&total).for_each(|(sum, part)| *sum += part);
        if got.senders == 0 {
            return sums;
        }
    }
}

fn racing_additions_count_exactly_once(rig: &Rig) {
    let (_nodes, groups) = rig.group::<4>();
    for (len, rounds) in [(9, rig.scaled(20_000, 2000)), (5003, rig.scaled(500, 50))] {
        let (Some(reader), senders) = make::<u64, _>(&groups, Sum, 2, len) else { panic!() };
        let addition = |thread: u64, round: u64| -> Vec<u64> {
            let inner = (2..len as u64).map(|at| at * (round + 1) + (thread << 32));
            [1].into_iter().chain(inner).chain([1]).collect()
        };
        let add_all = |sender: &Sender<u64>, thread| {
            for round in 0..rounds {
                sender.add(&addition(thread, round)).unwrap();
                if round % (rounds / 5) == thread {
                    assert_eq!(sender.flush(LONG), Ok(Flush::Delivered));
                }
            }
        };
        let sums = thread::scope(|scope| {
            for (sender, index) in senders.into_iter().zip(0..) {
                scope.spawn(move || {
                    thread::scope(|scope| {
                        scope.spawn(|| add_all(&sender, 2 * index));
                        add_all(&sender, 2 * index + 1);
                    });
                    assert_eq!(sender.statistics().additions, 2 * rounds);
                });
            }
            let other = scope.spawn(|| drain(&reader, len));
            [drain(&reader, len), other.join().unwrap()]
        });
        let mut expected = vec![0; len];
        for added in (0..6 * rounds).map(|index| addition(index % 6, index / 6)) {
            expected.iter_mut().zip(added).for_each(|(sum, part)| *sum += part);
        }
        assert!((0..len).all(|at| sums[0][at] + sums[1][at] == expected[at]));
    }
}

fn a_flush_delivers_without_the_reader_and_the_total_starts_again(rig: &Rig) {
    let (_nodes, groups) = rig.group::<2>();
    let (Some(reader), senders) = make(&groups, MinLoc, 1, 1) else { panic!() };
    let mut total = [Located::new(0u8, 0)];
    assert!(!reader.wait(Duration::ZERO));
    // More than an element could count.
    for location in 0..1000 {
        senders[0].add(&[Located::new(((location + 100) % 250) as u8, location)]).unwrap();
    }
    assert_eq!(senders[0].flush(LONG), Ok(Flush::Delivered));
    let (statistics, got) = (senders[0].statistics(), reader.withdraw(&mut total).unwrap());
    assert_eq!(
        (statistics.additions, statistics.delivered, statistics.staleness),
        (1000, 1000, Duration::ZERO)
    );
    assert_eq!((total, got.additions, got.senders), ([Located::new(0, 150)], 1000, 1));
    assert!(got.batches + statistics.merges == 1000 && !got.staleness.is_zero());

    let got = reader.withdraw(&mut total).unwrap();
    assert_eq!((total, got.additions), ([Located::new(u8::MAX, u32::MAX)], 0));
    assert!(matches!(senders[0].add(&[]), Err(Error::Invalid(_))));
    assert!(matches!(reader.withdraw(&mut []), Err(Error::Invalid(_))));

    // With no further call, not even a flush.
    (0..50).for_each(|_| senders[0].add(&total).unwrap());
    let mut additions = 0;
    while additions < 50 {
        assert!(reader.wait(LONG));
        additions += reader.withdraw(&mut total).unwrap().additions;
    }
    assert_eq!(additions, 50);
}

fn accumulators_share_a_link_with_the_groups_own_traffic(rig: &Rig) {
    let (nodes, groups) = rig.group::<2>();
    // The first is of no elements, and only counts.
    let all: Vec<_> = (0..12).map(|len| make::<i16, _>(&groups, Max, len % 2, len)).collect();
    each(groups, |group| {
        for round in 0..20 {
            for len in (0..12).filter(|len| len % 2 != group.rank().index()) {
                all[len].1[0].add(&vec![round * len as i16; len]).unwrap();
            }
            group.multicast(&[round as u8]).unwrap();
            assert_eq!(group.recv().unwrap().payload[..], [round as u8]);
            group.barrier().unwrap();
        }
    });
    for (len, (reader, senders)) in all.iter().enumerate() {
        assert_eq!(senders[0].flush(LONG), Ok(Flush::Delivered));
        let mut total = vec![0; len];
        assert_eq!(reader.as_ref().unwrap().withdraw(&mut total).unwrap().additions, 20);
        assert_eq!(total, vec![19 * len as i16; len]);
    }
    assert_eq!(nodes[0].links(), 1);
}

fn a_dropped_sender_loses_nothing(rig: &Rig) {
    for len in [2, rig.large() / 8] {
        let (nodes, groups) = rig.group::<2>();
        let (Some(reader), senders) = make::<u64, _>(&groups, Sum, 0, len) else { panic!() };
        drop((nodes, groups));
        let ones = vec![1; len];
        (0..10).for_each(|_| senders[0].add(&ones).unwrap());
        // Its node closes with it.
        drop(senders);
        assert!(drain(&reader, len) == vec![10; len]);
    }
}

fn a_reader_that_has_left_is_named(rig: &Rig) {
    let (_nodes, groups) = rig.group::<3>();
    let (reader, senders) = make::<f32, _>(&groups, Sum, 2, 1);
    drop(reader);
    for sender in senders {
        let left = sender.add(&[1.0]).and_then(|()| sender.flush(LONG));
        assert_eq!(left, Err(Error::Left { rank: Rank(2) }));
        assert_eq!(sender.add(&[1.0]), Err(Error::Left { rank: Rank(2) }));
    }
}

/// A group of three, whose rank 2 is a process of its own.
fn with_child(rig: &Rig) -> (Child, Vec<Group>) {
    let builder = rig.builder().heartbeat_timeout(6 * LONG);
    let (nodes, mut child) = (crate::rig::nodes(&builder, 2), Child::spawn(rig));
    let members = [addresses(&nodes), vec![child.address.clone()]].concat();
    child.join(&members);
    let joining: Vec<_> = nodes.iter().map(|node| node.start_join(1, 0, &members)).collect();
    (child, joining.into_iter().map(|handle| handle.wait().unwrap()).collect())
}

fn is_the_childs_death<T>(result: Result<T, Error>) -> bool {
    matches!(result, Err(Error::Failed { rank: Rank(2), cause: Cause::Died | Cause::Link(_) }))
}

fn a_dead_sender_is_named_and_the_others_go_on(rig: &Rig) {
    if child::is_child() {
        let (_node, group) = child::join(rig);
        let (_, senders) = make::<u8, _>(std::slice::from_ref(&group), Sum, 1, 1);
        senders[0].add(&[5]).unwrap();
        assert_eq!(senders[0].flush(LONG), Ok(Flush::Delivered));
        group.send_to(1, "flushed").unwrap();
        panic!("the victim got {:?}", group.recv());
    }
    let (child, groups) = with_child(rig);
    let (Some(reader), senders) = make::<u8, _>(&groups, Sum, 1, 1) else { panic!() };
    groups[1].recv().unwrap();
    child.signal(Signal::KILL);
    assert!(is_the_childs_death(groups[1].recv()));
    senders[0].add(&[30]).unwrap();
    assert_eq!(senders[0].flush(LONG), Ok(Flush::Delivered));

    let (mut sum, mut deaths, mut total) = (0, 0, [0]);
    while deaths == 0 || sum < 35 {
        assert!(reader.wait(LONG));
        match reader.withdraw(&mut total) {
            Ok(_) => sum += total[0],
            failed => deaths += u32::from(is_the_childs_death(failed)),
        }
    }
    assert_eq!((sum, deaths, reader.withdraw(&mut total).unwrap().senders), (35, 1, 1));
}

fn a_stalled_reader_blocks_nobody_and_a_dead_one_is_named(rig: &Rig) {
    if child::is_child() {
        let (_node, group) = child::join(rig);
        let _reader = make::<u8, _>(std::slice::from_ref(&group), Sum, 2, 20_000);
        panic!("the victim got {:?}", group.recv());
    }
    let (child, groups) = with_child(rig);
    let (_, senders) = make::<u8, _>(&groups, Sum, 2, 20_000);
    child.stop();
    for sender in &senders {
        (0..1000).for_each(|_| sender.add(&[1; 20_000]).unwrap());
        assert_eq!(sender.flush(Duration::from_millis(20)), Ok(Flush::TimedOut));
        let statistics = sender.statistics();
        assert_eq!((statistics.additions, statistics.merges, statistics.delivered), (1000, 998, 0));
        assert!(statistics.staleness >= Duration::from_millis(20));
    }
    child.signal(Signal::KILL);
    for sender in &senders {
        assert!(is_the_childs_death(sender.flush(LONG)));
        assert!(is_the_childs_death(sender.add(&[1; 20_000])));
    }
}

fn members_must_agree(rig: &Rig) {
    let (_nodes, groups) = rig.group::<3>();
    each(groups, |group| {
        let odd = group.rank() == Rank(1);
        let results = [
            group.accumulator::<u8, _>(Sum, u32::from(odd), 1).map(drop),
            group.accumulator::<u8, _>(Sum, 0, 1 + usize::from(odd)).map(drop),
            match odd {
                true => group.accumulator::<i8, _>(Sum, 0, 1).map(drop),
                false => group.accumulator::<u8, _>(Sum, 0, 1).map(drop),
            },
        ];
        for (result, what) in results.into_iter().zip(["reader", "length", "type"]) {
            assert!(matches!(result, Err(Error::Mismatch { detail, .. }) if detail.contains(what)));
        }
        assert!(matches!(group.accumulator::<u8, _>(Sum, 3, 1), Err(Error::Invalid(_))));
        assert!(matches!(group.accumulator::<u16, _>(Sum, 0, usize::MAX), Err(Error::Invalid(_))));
        group.barrier().unwrap();
    });
}

fn a_panic_in_the_operator_is_an_error(rig: &Rig) {
    static PANICS: AtomicBool = AtomicBool::new(false);
    #[derive(Clone, Copy)]
    struct Triples;
    impl Operator<[u32; 3]> for Triples {
        const NAME: &str = "triples";
        const COMMUTATIVE: bool = true;
        const IDENTITY: Option<[u32; 3]> = Some([0; 3]);

        fn apply(left: [u32; 3], right: [u32; 3]) -> [u32; 3] {
            assert!(!PANICS.load(Relaxed));
            std::array::from_fn(|at| left[at] + right[at])
        }
    }
    let (_nodes, groups) = rig.group::<2>();
    let (Some(reader), senders) = make(&groups, Triples, 1, 1) else { panic!() };
    let deliver = || senders[0].add(&[[1, 2, 3]]).and_then(|()| senders[0].flush(LONG));
    let mut total = [[0; 3]];
    (0..2).for_each(|_| assert_eq!(deliver(), Ok(Flush::Delivered)));
    assert_eq!((reader.withdraw(&mut total).unwrap().additions, total), (2, [[2, 4, 6]]));

    assert_eq!(deliver(), Ok(Flush::Delivered));
    PANICS.store(true, Relaxed);
    assert!(matches!(deliver(), Err(Error::Failed { rank: Rank(1), cause: Cause::GaveUp(_) })));
    assert!(matches!(reader.withdraw(&mut total), Err(Error::Invalid(it)) if it.contains("panic")));
}

/// In a process of its own, where every arena that is mapped is one of its two nodes'.
fn memory_is_constant(rig: &Rig) {
    if !child::is_child() {
        let (node, mut child) = (rig.nodes(1), Child::spawn(rig));
        let members = [node[0].address().clone(), child.address.clone()];
        child.join(&members);
        let _group = node[0].join(1, 0, &members).unwrap();
        return assert!(child.passes());
    }
    let _parent: (Node, Group) = child::join(rig);
    let arenas = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let sizes = maps.lines().filter(|line| line.contains("verbcast-pool")).map(|line| {
            let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
            usize::from_str_radix(end, 16).unwrap() - usize::from_str_radix(start, 16).unwrap()
        });
        sizes.sum::<usize>()
    };
    for len in [1000, 100_000] {
        let (_nodes, groups) = rig.group::<2>();
        let before = arenas();
        let (Some(reader), senders) = make::<u64, _>(&groups, Sum, 0, len) else { panic!() };
        let (ones, rounds) = (vec![1; len], 10_000_000 / len as u64);
        for _ in 0..rounds {
            (0..2).for_each(|_| senders[0].add(&ones).unwrap());
            assert_eq!(senders[0].flush(LONG), Ok(Flush::Delivered));
        }
        // Of 80 MB or more in batches, each end has a few at most, which both may have mapped.
        let after = arenas();
        assert!(after != 0 && after < before + (16 << 20), "from {before} to {after} bytes");
        drop(senders);
        assert!(drain(&reader, len) == vec![2 * rounds; len]);
    }
}
