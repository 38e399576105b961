//! Statistics, and what a timeout says.

use std::thread;
use std::time::{Duration, Instant};

use verbcast::{Error, Group, GroupOptions, Handle, Outgoing, Rank, Schedule, Sum, Traffic, Until};

use crate::pattern;
use crate::rig::{Rig, addresses, each, join};

on_fabrics!(
    statistics_count_every_byte_and_block_at_both_ends,
    statistics_name_the_member_that_reads_slowly,
    timeouts_name_the_members_that_messages_wait_for,
);

mod anywhere {
    use super::*;

    on_fabrics!(shm:
        a_timeout_names_the_absent_member_at_all_others,
        timeouts_name_the_members_that_joins_and_recoveries_wait_for,
        a_timeout_converts_with_the_question_mark
    );
}

fn counts(traffic: Traffic) -> [u64; 3] {
    [traffic.bytes, traffic.blocks, traffic.messages]
}

fn statistics_count_every_byte_and_block_at_both_ends(rig: &Rig) {
    let options = GroupOptions::default().schedule(Schedule::Chain).block_size(10_000);
    let (nodes, groups) = rig.group_with::<3>(&options);
    let snapshot = |group: &Group| {
        let members = group.statistics().members;
        assert!(members.iter().all(|member| member.fabric == Some(rig.fabric)));
        Vec::from_iter(members.iter().map(|it| [counts(it.sent), counts(it.received)]))
    };
    let before = groups.each_ref().map(snapshot);
    let grown = each(groups.clone(), |group| {
        group.barrier().unwrap();
        group.broadcast(0, &mut [7; 100]).unwrap();
        group.broadcast(0, &mut pattern::bytes(1, 25_000)).unwrap();
        if group.rank() == Rank(0) {
            group.multicast(Outgoing::new(&[1; 30]).header(b"head")).unwrap();
            group.multicast(&pattern::bytes(2, 41_000)).unwrap();
        } else {
            (0..2).for_each(|_| _ = group.recv().unwrap());
        }
        group.barrier().unwrap();
        let mut after = snapshot(group);
        let before = before[group.rank().index()].iter().flatten().flatten();
        after.iter_mut().flatten().flatten().zip(before).for_each(|(now, then)| *now -= then);
        after
    });
    // Each of the two barriers is an empty block to each other member.
    let (chain, none) = ([100 + 25_000 + 41_000, 2 + 1 + 3 + 5, 0], [0, 2, 0]);
    let posted = |[bytes, blocks, _]: [u64; 3]| [bytes + 34, blocks, 2];
    assert_eq!(grown[0], [[posted(chain), none], [posted(none), none]]);
    assert_eq!(grown[1], [[none, posted(chain)], [chain, none]]);
    assert_eq!(grown[2], [[none, posted(none)], [none, chain]]);

    // A link adds up its groups, and keeps the counts of those that are gone.
    let later = join(&nodes, 2);
    let sent = |group: &Group| group.statistics().members[0].sent;
    let total = sent(&groups[0]) + sent(&later[0]);
    drop(groups);
    let links = nodes[0].statistics();
    let link = links.iter().find(|link| link.peer == *nodes[1].address()).unwrap();
    assert_eq!((links.len(), link.fabric, link.sent), (2, rig.fabric, total));
}

fn statistics_name_the_member_that_reads_slowly(rig: &Rig) {
    let (nodes, [sender, quick, slow]) = rig.group();
    assert_eq!(sender.statistics().slowest(), None);
    let (count, start) = (100, Instant::now());
    let read = |group: &Group| (0..count).for_each(|_| _ = group.recv().unwrap());
    thread::scope(|scope| {
        scope.spawn(|| read(&quick));
        scope.spawn(|| {
            // It reads nothing until it has cost the sender more than the other has.
            let behind = || {
                let members = sender.statistics().members;
                members[1].waited_for_credit > members[0].waited + Duration::from_millis(200)
            };
            while !behind() {
                thread::sleep(Duration::from_millis(10));
            }
            let statistics = sender.statistics();
            assert_eq!(statistics.slowest().unwrap().rank, Rank(2), "{statistics}");
            read(&slow);
        });
        let message = Outgoing::new(&[0; 4000]).until(Until::Free);
        (0..count).for_each(|_| sender.multicast(message).unwrap());
    });
    let statistics = sender.statistics();
    let member = &statistics.members[1];
    assert!(member.waited <= start.elapsed() + Duration::from_secs(3), "{statistics}");
    assert_eq!(statistics.to_string().lines().count(), 3);
    let link = nodes[0].statistics().into_iter().find(|link| link.peer == *nodes[2].address());
    assert_eq!(link.unwrap().waited_for_credit, member.waited_for_credit);
}

/// Waits until the handle's timeouts say `expected`, which they may take a few messages to learn.
fn comes_to_say<T>(mut handle: Handle<T>, expected: &str) -> Handle<T> {
    let start = Instant::now();
    loop {
        let Err(timeout) = handle.wait_timeout(Duration::from_millis(10)) else {
            panic!("it ended before it said {expected:?}")
        };
        if timeout.waiting.to_string() == expected {
            return timeout.handle;
        }
        assert!(start.elapsed() < Duration::from_secs(30), "{timeout}, and not {expected:?}");
        handle = timeout.handle;
    }
}

fn timeouts_name_the_members_that_messages_wait_for(rig: &Rig) {
    let (_, [sender, quick, slow]) = rig.group_with(&GroupOptions::default().own_buffers(true));
    drop(comes_to_say(quick.start_recv(), "a receive timed out, waiting for ranks 0 and 2"));
    let for_slow = "a send timed out, waiting for rank 2";

    let sending = sender.start_multicast(Outgoing::new("x").until(Until::Acknowledged(2)));
    let sending = comes_to_say(sending, "a send timed out, waiting for ranks 1 and 2");
    quick.recv().unwrap().receipt.acknowledge();
    let sending = comes_to_say(sending, for_slow);
    slow.recv().unwrap().receipt.acknowledge();
    sending.wait().unwrap();

    let large = pattern::bytes(1, rig.large());
    let sending = sender.start_send_to(2, Outgoing::new(&large).until(Until::Free));
    let sending = comes_to_say(sending, for_slow);
    slow.recv().unwrap();
    sending.wait().unwrap();

    // More than its credit.
    let mut sends = Vec::from_iter((0..40).map(|_| sender.start_send_to(2, &[0; 8000])));
    let sending = comes_to_say(sends.pop().unwrap(), for_slow);
    (0..40).for_each(|_| _ = slow.recv().unwrap());
    sending.wait().unwrap();

    // In a chain, rank 2 gets the payload from rank 1, which has not asked for it.
    let options = GroupOptions::default().own_buffers(true).schedule(Schedule::Chain);
    let (nodes, [sender, relay, last]) = rig.group_with(&options);
    let sending = sender.start_multicast(&large);
    let accepting = last.recv_offer().unwrap().accept(nodes[2].buffer(large.len()).unwrap());
    let accepting = comes_to_say(accepting, "an accept timed out, waiting for rank 1");
    relay.recv().unwrap();
    accepting.wait().unwrap();
    sending.wait().unwrap();
}

fn a_timeout_names_the_absent_member_at_all_others(rig: &Rig) {
    let nodes = rig.nodes(8);
    // Most members have no link to rank 5, and wait for one that waits itself.
    let calls = [8, 1 << 20].map(|len| {
        let groups = join(&nodes, len as u64);
        let start = move |group: &Group| {
            group.start_allreduce_in_place::<u8, _>(Sum, group.node().buffer(len).unwrap())
        };
        let others = groups.iter().filter(|group| group.rank() != Rank(5));
        (len, others.map(start).collect::<Vec<_>>(), start, groups)
    });
    for (len, handles, start, groups) in calls {
        let expected = format!("an allreduce of {len} bytes timed out, waiting for rank 5");
        let mut handles = Vec::from_iter(handles.into_iter().map(|it| comes_to_say(it, &expected)));
        handles.push(start(&groups[5]));
        handles.into_iter().for_each(|handle| _ = handle.wait().unwrap());
    }
}

fn timeouts_name_the_members_that_joins_and_recoveries_wait_for(rig: &Rig) {
    let nodes = rig.nodes(8);
    let members = addresses(&nodes);
    let join = |node: &verbcast::Node| node.start_join(1, 0, &members);
    let groups = all_but_the_last(&nodes, join, "a join timed out, waiting for rank 7");
    let expected = "a recovery timed out, waiting for rank 7";
    assert_eq!(all_but_the_last(&groups, Group::start_shrink, expected)[0].group.size(), 8);
}

fn all_but_the_last<M, T>(members: &[M], start: impl Fn(&M) -> Handle<T>, says: &str) -> Vec<T> {
    let (last, others) = members.split_last().unwrap();
    let handles = Vec::from_iter(others.iter().map(&start));
    let mut handles = Vec::from_iter(handles.into_iter().map(|it| comes_to_say(it, says)));
    handles.push(start(last));
    handles.into_iter().map(|handle| handle.wait().unwrap()).collect()
}

fn a_timeout_converts_with_the_question_mark(rig: &Rig) {
    let (nodes, [first, second]) = rig.group();
    let plain =
        || -> Result<(), Error> { Ok(first.start_barrier().wait_timeout(Duration::ZERO)??) };
    let Err(Error::TimedOut(waiting)) = plain() else { panic!() };
    assert_eq!((waiting.group, waiting.ranks), (Some(first.name()), vec![Rank(1)]));
    // The call went on.
    second.barrier().unwrap();

    let boxed = |handle: Handle<_>| -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
        Ok(handle.wait_timeout(Duration::ZERO)??)
    };
    let texts = [first.start_recv(), nodes[0].queue().start_recv()]
        .map(|it| boxed(it).unwrap_err().to_string());
    assert_eq!(
        texts,
        ["group 1: a receive timed out, waiting for rank 1", "a receive from a queue timed out"]
    );
}
