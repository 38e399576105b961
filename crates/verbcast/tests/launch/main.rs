//! Jobs of real processes. Each member is this binary, running one of the tests in this file.

mod keys;
mod launchers;
mod rig;
mod settings;

use std::env;

use verbcast::{Address, Group, Node, Rank, Sum};

/// Prints with one write, so that a launcher does not mix the lines of members.
fn report(rank: Rank, members: &[Address]) {
    let place = if members.iter().all(Address::is_loopback) { "loopback" } else { "the network" };
    let line = format!("<rank {rank} of {} on {place}>", members.len());
    println!("{line}");
}

#[test]
fn a_member_meets_its_job() {
    let (endpoint, rank, members) = Node::builder().meet().unwrap();
    assert_eq!(&members[rank.index()], endpoint.address());
    report(rank, &members);
}

/// By itself this is a job of one. It joins twice in a row, and prints what it found.
#[test]
fn a_member_joins_its_job() {
    let [first, group] = [(); 2].map(|()| Group::from_env().unwrap_or_else(|it| panic!("{it}")));
    let (rank, size, node) = (group.rank(), group.size(), group.node());
    assert_eq!((first.rank(), first.size()), (rank, size));
    assert_eq!(&group.members()[rank.index()], node.address());
    first.close().unwrap();

    // Members of different jobs would disagree on the mark.
    let mark = env::var(rig::MARK).map_or(1.0, |mark| mark.parse().unwrap());
    let (further, mut sum) = (node.join(1, 0, group.members()).unwrap(), [0f32]);
    further.allreduce(Sum, &[mark], &mut sum).unwrap();
    assert_eq!(sum, [mark * size as f32]);
    let mut byte = [u8::from(rank == Rank(0))];
    group.broadcast(0, &mut byte).unwrap();
    assert_eq!(byte, [1]);
    report(rank, group.members());
    group.close().unwrap();
}
