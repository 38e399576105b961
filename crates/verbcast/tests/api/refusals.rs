//! Calls that are refused, and calls on which the members disagree.

use std::fmt::Debug;
use std::time::Duration;

use verbcast::{Error, Group, GroupOptions, Key, Node, Outgoing, Rank, Schedule, Sum, Until};

use crate::pattern;
use crate::rig::{Rig, addresses, each, join};

on_fabrics!(
    a_refused_call_hands_its_buffers_back_and_the_group_goes_on,
    a_bad_join_is_refused,
    a_wrong_key_does_not_get_in,
    members_that_join_differently_are_told,
    mismatched_calls_fail_the_group_and_deliver_nothing,
);

#[track_caller]
fn assert_invalid<T: Debug>(result: Result<T, impl Into<Error>>, words: &str) {
    let error = result.map_err(Into::into).unwrap_err();
    assert!(matches!(&error, Error::Invalid(reason) if reason.contains(words)), "{error:?}");
}

#[test]
fn a_node_needs_sound_settings() {
    let builder = Node::builder().key(Key::generate().unwrap());
    let elsewhere = builder.clone().listen(([198, 51, 100, 77], 0).into());
    assert_invalid(elsewhere.build(), "no address of this host");
    assert_invalid(builder.heartbeat_timeout(Duration::from_millis(499)).build(), "0.5 s");
}

#[test]
fn a_device_that_is_named_must_work_unless_the_node_has_no_use_for_it() {
    let builder = Node::builder().key(Key::generate().unwrap()).device("absent0");
    // It goes by a name, and so takes other hosts to reach it.
    let public = builder.clone().listen(([127, 0, 0, 1], 0).into()).host_name("node7.invalid");
    let error = public.clone().build().unwrap_err();
    assert!(error.to_string().starts_with("cannot use verbs: "), "{error}");
    public.fabric(verbcast::Fabric::Tcp).build().unwrap();
    builder.build().unwrap();
}

fn a_refused_call_hands_its_buffers_back_and_the_group_goes_on(rig: &Rig) {
    let ([node, _], [group, other]) = rig.group();
    for len in [8, 20_000] {
        let buffer = |seed, len| pattern::buffer(&node, seed, len);
        let failure = group.start_broadcast(2, buffer(1, len)).wait().unwrap_err();
        assert_invalid(Err::<(), _>(failure.error), "rank 2");
        let mut data = failure.buffers.unwrap();
        assert_invalid(group.broadcast_buffer(u32::MAX, &mut data), "rank");
        assert_invalid(group.broadcast(2, &mut data), "rank 2");
        pattern::check(&data, 1, len);

        for (a, b) in [(len, len + 4), (len + 1, len + 1)] {
            let handle = group.start_allreduce::<f32, _>(Sum, buffer(2, a), buffer(3, b));
            let (mut input, mut output) = handle.wait().unwrap_err().buffers.unwrap();
            assert_invalid(
                group.allreduce_buffers::<f32, _>(Sum, &mut input, &mut output),
                if a == b { "whole elements" } else { "they must have" },
            );
            pattern::check(&input, 2, a);
            pattern::check(&output, 3, b);
        }
        assert_invalid(group.allreduce(Sum, &vec![0f32; len], &mut [0.0]), "they must have");

        let payload = data.freeze();
        let message = Outgoing::new(&payload);
        assert_invalid(group.send_to(2, message), "rank 2");
        assert_invalid(group.send_to(u32::MAX, message), "rank");
        assert_invalid(group.send_to(0, message), "itself");
        assert_invalid(group.multicast(message.header(&[0; 257])), "header");
        assert_invalid(group.multicast(message.until(Until::Held(2))), "2 receivers");
        assert_invalid(group.multicast(message.until(Until::Acknowledged(2))), "2 receivers");
        pattern::check(&payload.thaw().unwrap(), 1, len);
    }
    group.multicast("the first").unwrap();
    assert_eq!(&other.recv().unwrap().payload[..], b"the first");
    each([group, other], |group| group.barrier().unwrap());
}

fn a_bad_join_is_refused(rig: &Rig) {
    let nodes = rig.nodes(2);
    let (node, all) = (&nodes[0], addresses(&nodes));
    assert_invalid(node.join(1, 0, &[]), "not in the member list");
    assert_invalid(node.join(1, 0, &all[1..]), "not in the member list");
    assert_invalid(node.join(1, 0, &[all[0].clone(), all[0].clone()]), "twice");
    let options = GroupOptions::default().block_size(0);
    assert_invalid(node.start_join_with(1, 0, &all, &options).wait(), "block size");
    let _groups = join(&nodes, 1);
    assert_invalid(node.join(1, 0, &all), "already");
}

fn a_wrong_key_does_not_get_in(rig: &Rig) {
    let builders = [rig.builder(), rig.builder().key(Key::generate().unwrap())];
    let nodes = builders.map(|builder| builder.build().unwrap());
    let joining = nodes.each_ref().map(|node| node.start_join(1, 0, &addresses(&nodes)));
    for (handle, other) in joining.into_iter().zip([Rank(1), Rank(0)]) {
        let error = handle.wait().unwrap_err().error;
        let names_the_key = matches!(&error,
            Error::Unreachable { rank, reason } if *rank == other && reason.contains("key"));
        assert!(names_the_key, "{error:?}");
    }
    assert_eq!(nodes.map(|node| node.links()), [0; 2]);
}

fn members_that_join_differently_are_told(rig: &Rig) {
    let nodes = rig.nodes(2);
    let (list, plain) = (addresses(&nodes), GroupOptions::default());
    let reversed = [list[1].clone(), list[0].clone()];
    for (id, theirs, options, words) in [
        (1, &reversed[..], plain.clone(), ["member lists", "order"]),
        (2, &list, plain.clone().schedule(Schedule::Chain), ["`schedule`", "chain"]),
        (3, &list, plain.clone().block_size(512), ["`block_size`", "512"]),
        (4, &list, plain.stable(true), ["`stable`", "true"]),
    ] {
        let first = nodes[0].start_join(id, 0, &list);
        let second = nodes[1].join_with(id, 0, theirs, &options);
        for error in [second.unwrap_err(), first.wait().unwrap_err().error] {
            let says = matches!(&error,
                Error::Mismatch { detail, .. } if words.iter().all(|it| detail.contains(it)));
            assert!(says, "{error:?}");
        }
    }
}

/// A broadcast that must not change `data`, because nobody else makes the same call.
fn odd_broadcast(group: &Group, root: u32, len: usize) -> Result<(), Error> {
    let mut data = pattern::bytes(9, len);
    let result = group.broadcast(root, &mut data);
    pattern::check(&data, 9, len);
    result
}

fn mismatched_calls_fail_the_group_and_deliver_nothing(rig: &Rig) {
    type Call = fn(&Group, usize) -> Result<(), Error>;
    let odd_calls: [Call; 5] = [
        |group, len| odd_broadcast(group, 0, len + 1),
        |group, len| odd_broadcast(group, 1, len),
        |group, len| odd_broadcast(group, 2, len),
        |group, _| group.barrier(),
        |group, len| group.allreduce(Sum, &vec![1f32; len / 4], &mut vec![0.0; len / 4]),
    ];
    let (nodes, mut ids) = (rig.nodes(3), 0..);
    for len in [8, 8192, 140_000] {
        for (case, odd_call) in odd_calls.into_iter().enumerate() {
            let results = each(join(&nodes, ids.next().unwrap()), |group| {
                match group.rank() {
                    Rank(2) => odd_call(group, len),
                    _ => group.broadcast(0, &mut pattern::bytes(0, len)),
                }
                .and_then(|()| group.barrier())
            });
            let told = results.iter().all(|it| matches!(it, Err(Error::Mismatch { .. })));
            assert!(told, "case {case}, {len} bytes: {results:?}");
        }
    }
}
