//! Members whose process is killed or stopped.

use std::time::Duration;

use rustix::process::Signal;
use verbcast::{Cause, Error, Group, GroupOptions, Node, NodeBuilder, Rank};

use crate::child::{self, Child};
use crate::pattern;
use crate::rig::{Rig, addresses, each, join, nodes};

on_fabrics!(
    a_member_is_killed_in_a_barrier,
    a_member_is_killed_in_a_broadcast,
    a_receiver_is_killed_in_a_multicast,
    a_sender_is_killed_in_a_multicast,
    a_member_is_killed_while_the_others_wait_to_receive,
    a_stopped_member_fails_for_its_silence,
    a_member_that_never_joins_is_named,
);

const VICTIM: Rank = Rank(2);

/// What a member does in one round.
type Round = fn(&Rig, &Node, &Group) -> Result<(), Error>;

/// Has all members repeat `round`, sends the victim `signal` once they are at it, and returns
/// the causes that the survivors are given. In the victim it does not return.
fn strike(rig: &Rig, builder: &NodeBuilder, signal: Signal, round: Round) -> Vec<Cause> {
    let repeat = |node: &Node, group: &Group| loop {
        if let Err(error) = round(rig, node, group) {
            return error;
        }
    };
    if child::is_child() {
        let (node, group) = child::join(rig);
        panic!("the victim got an error: {}", repeat(&node, &group));
    }
    let (nodes, mut victim) = (nodes(builder, rig.scaled(7, 3)), Child::spawn(rig));
    let groups = victim.join_as(VICTIM, &nodes, &GroupOptions::default());
    let bystanders = join(&nodes, 2);

    let errors = each(groups, |group| {
        let node = &nodes[group.rank().index() - usize::from(group.rank() > VICTIM)];
        if group.rank() == Rank(0) {
            (0..2).for_each(|_| round(rig, node, group).unwrap());
            victim.signal(signal);
        }
        let error = repeat(node, group);
        assert_eq!(group.barrier().as_ref(), Err(&error));
        error
    });
    each(bystanders, |group| group.barrier().unwrap());
    let cause = |error| match error {
        Error::Failed { rank: VICTIM, cause } => cause,
        other => panic!("the victim is not named: {other:?}"),
    };
    errors.into_iter().map(cause).collect()
}

fn kill(rig: &Rig, round: Round) {
    // Longer than a test may take, so that silence cannot be what gives the death away.
    let builder = rig.builder().heartbeat_timeout(Duration::from_secs(600));
    let causes = strike(rig, &builder, Signal::KILL, round);
    assert!(causes.iter().all(|cause| matches!(cause, Cause::Died | Cause::Link(_))), "{causes:?}");
}

fn a_member_is_killed_in_a_barrier(rig: &Rig) {
    kill(rig, |_, _, group| group.barrier());
}

fn broadcast(rig: &Rig, node: &Node, group: &Group) -> Result<(), Error> {
    let mut data = pattern::buffer(node, group.rank().index(), 3 * rig.large());
    group.broadcast_buffer(1, &mut data)?;
    pattern::check(&data, 1, 3 * rig.large());
    Ok(())
}

fn a_member_is_killed_in_a_broadcast(rig: &Rig) {
    kill(rig, broadcast);
}

fn multicast<const SENDER: u32>(rig: &Rig, _: &Node, group: &Group) -> Result<(), Error> {
    if group.rank() == Rank(SENDER) {
        let payload = pattern::bytes(1, rig.large());
        let sending = [(); 2].map(|()| group.start_multicast(&payload));
        return sending.into_iter().try_for_each(|handle| Ok(handle.wait()?));
    }
    pattern::check(&group.recv()?.payload, 1, rig.large());
    Ok(())
}

fn a_receiver_is_killed_in_a_multicast(rig: &Rig) {
    kill(rig, multicast::<1>);
}

fn a_sender_is_killed_in_a_multicast(rig: &Rig) {
    kill(rig, multicast::<{ VICTIM.0 }>);
}

/// The victim talks to rank 0 alone, so the others sleep until they hear of its death.
fn a_member_is_killed_while_the_others_wait_to_receive(rig: &Rig) {
    kill(rig, |_, _, group| match group.rank() {
        VICTIM => group.send_to(0, "alive"),
        _ => group.recv().map(drop),
    });
}

fn a_stopped_member_fails_for_its_silence(rig: &Rig) {
    let builder = rig.builder().heartbeat_timeout(Duration::from_secs(rig.scaled(2, 3)));
    let causes = strike(rig, &builder, Signal::STOP, broadcast);
    assert!(causes.iter().all(|cause| *cause == Cause::Silent), "{causes:?}");
}

fn a_member_that_never_joins_is_named(rig: &Rig) {
    let nodes = nodes(&rig.builder().join_timeout(Duration::from_millis(200)), 2);
    let error = nodes[0].join(1, 0, &addresses(&nodes)).unwrap_err();
    assert_eq!(error, Error::Failed { rank: Rank(1), cause: Cause::Absent });
}
