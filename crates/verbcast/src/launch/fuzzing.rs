//! Doors to the decoders, for their harnesses. Nothing here is a promise to users.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use verbcast_fabric::Link;

use super::launchers::pmi::Server;
use super::placement::Job;
use super::rendezvous::line::Line;
use super::rendezvous::roll::Roll;
use super::rendezvous::{Arrival, Reply, Request, after};
use crate::{Address, Cause, Error, Node, Placement, Rank};

/// Where these variables place a process, if they do so without an error.
pub fn place(lookup: &dyn Fn(&str) -> Option<String>) -> Option<Placement> {
    Some(Job::find(&Node::builder(), lookup).ok()??.placement)
}

/// Whether the PMI server at `socket` gives rank 0 a rendezvous.
pub fn ask_pmi(socket: &UnixStream) -> bool {
    let server = Server { proxy: None, fd: None, host: "node1".into() };
    server.exchange(socket, Rank(0)).is_ok_and(|text| super::place::parse(&text).is_ok())
}

fn arrival(rank: u32) -> Arrival {
    let address: Address = "192.0.2.1+node1:7400".parse().expect("it is an address");
    Arrival { job: "job".into(), rank: Rank(rank), size: 3, address }
}

/// A request and replies, as they travel.
pub fn letters() -> Vec<Vec<u8>> {
    let failure = Error::Failed { rank: Rank(1), cause: Cause::GaveUp("a reason".into()) };
    let replies =
        [Reply::List(vec![arrival(0).address; 3]), Reply::Go(1.into()), Reply::Failed(failure)];
    let request = postcard::to_vec(&Request::Arrive(arrival(1), Duration::from_secs(60)));
    replies.iter().map(postcard::to_vec).chain([request]).flatten().collect()
}

/// Whether rank 0 admits any of those who arrive on `link`.
pub fn hear_requests(link: Link) -> bool {
    let (mut line, mut roll, mut admitted) = (Line::new(link), Roll::new(arrival(0)), false);
    while let Ok(Some(Request::Arrive(arrival, patience))) = line.poll() {
        after(patience);
        admitted |= roll.admit(arrival).is_ok();
    }
    assert_ne!(roll.list().is_some(), roll.missing().is_some());
    admitted
}

/// Whether a reply of rank 0's comes on `link`.
pub fn hear_reply(link: Link) -> bool {
    matches!(Line::new(link).poll::<Reply>(), Ok(Some(_)))
}
