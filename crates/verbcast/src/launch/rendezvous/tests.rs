//! Meetings among threads. Where the order matters, the test itself plays a member.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};

use serde::de::DeserializeOwned;

use super::line::{Letter, Line};
use super::roll::{Refusal, Roll};
use super::*;
use crate::Cause;
use crate::builder::default_listen;

const LONG: Duration = Duration::from_secs(120);
const SHORT: Duration = Duration::from_millis(100);

type Running = JoinHandle<Result<Vec<Address>, Error>>;

fn address(rank: u32) -> Address {
    format!("member{rank}.example:7400").parse().unwrap()
}

/// The members of a job, at a rendezvous of its own.
fn job(size: usize) -> impl Fn(u32) -> Meeting {
    let key = Key::generate().unwrap();
    let place = place::on_loopback(&key.to_hex());
    move |rank| Meeting {
        place: place.clone(),
        key: key.clone(),
        job: "ours".into(),
        rank: Rank(rank),
        size,
        address: address(rank),
        timeout: LONG,
    }
}

fn start(meeting: Meeting) -> Running {
    thread::spawn(move || meeting.hold())
}

/// Starts rank 0, and waits until it listens.
fn open(meeting: Meeting) -> Running {
    let endpoint = meeting.endpoint(place::listener(&meeting.place)).unwrap();
    thread::spawn(move || Ok(meeting.chair(endpoint)?.1))
}

fn error(member: Running) -> Error {
    member.join().unwrap().unwrap_err()
}

#[track_caller]
fn assert_says(error: Error, words: &str) {
    assert!(error.to_string().contains(words), "{error}");
}

/// One end of a line, worked by the test.
struct Puppet(Endpoint, Line);

impl Puppet {
    fn arrive(meeting: &Meeting, patience: Duration) -> Self {
        let endpoint = meeting.endpoint(default_listen(false)).unwrap();
        let mut line = Line::new(endpoint.connect(&meeting.place, LONG).unwrap());
        line.send(Letter::new(&Request::Arrive(meeting.arrival(), patience)));
        Self(endpoint, line)
    }

    /// Rank 0, once the first member has said who it is.
    fn chair(meeting: &Meeting) -> Self {
        let endpoint = meeting.endpoint(place::listener(&meeting.place)).unwrap();
        let link = loop {
            match endpoint.outcome() {
                Some((_, link)) => break link.unwrap(),
                None => _ = endpoint.wait(SHORT),
            }
        };
        let mut chair = Self(endpoint, Line::new(link));
        assert!(matches!(chair.next(), Request::Arrive(..)));
        chair
    }

    fn next<T: DeserializeOwned>(&mut self) -> T {
        let deadline = after(LONG);
        loop {
            match self.1.poll().unwrap() {
                Some(value) => return value,
                None => assert!(sleep(&self.0, deadline)),
            }
        }
    }

    fn error(mut self) -> Error {
        let Reply::Failed(error) = self.next() else { panic!("the meeting did not fail") };
        error
    }
}

#[test]
fn members_meet_in_any_order_and_again_at_once() {
    let mut random = fastrand::Rng::with_seed(3);
    for size in 2..8 {
        let (member, mut ranks) = (job(size as usize), Vec::from_iter(0..size));
        random.shuffle(&mut ranks);
        let thrice = |meeting: Meeting| thread::spawn(move || [(); 3].map(|()| meeting.hold()));
        let members: Vec<_> = ranks.into_iter().map(member).map(thrice).collect();
        for list in members.into_iter().flat_map(|it| it.join().unwrap()) {
            assert_eq!(list, Ok((0..size).map(address).collect()));
        }
    }
}

#[test]
fn the_longest_list_arrives_whole() {
    let (member, list) = (job(1 << 16), Vec::from_iter((0..1 << 16).map(address)));
    let (other, mut chair) = (start(member(1)), Puppet::chair(&member(0)));
    chair.1.send(Letter::new(&Reply::List(list.clone())));
    assert!(matches!(chair.next(), Request::HasList));
    chair.1.send(Letter::new(&Reply::Go(1.into())));
    assert!(other.join().unwrap() == Ok(list));
}

#[test]
fn all_that_came_learn_who_is_absent_and_who_was_turned_away() {
    let member = job(9);
    let first = open(member(0));
    let wrong_key = Meeting { key: Key::generate().unwrap(), ..member(1) };
    assert_says(wrong_key.hold().unwrap_err(), "does not accept this member's key");
    assert_says(Meeting { job: "theirs".into(), ..member(2) }.hold().unwrap_err(), "another job");
    let patient = Puppet::arrive(&member(3), LONG);
    let errors = [Puppet::arrive(&member(4), SHORT).error(), patient.error(), error(first)];
    for error in errors {
        for words in ["ranks 1, 2, ", "5-8 did not come", "wrong key", "rank 2 of another job"] {
            assert_says(error.clone(), words);
        }
    }
}

#[test]
fn an_absent_rank_0_is_named() {
    let error = Meeting { timeout: SHORT, ..job(2)(1) }.hold().unwrap_err();
    assert!(matches!(error, Error::Unreachable { rank: Rank(0), .. }), "{error}");
    assert_says(error, "did not come");
}

#[test]
fn a_duplicate_rank_or_another_size_fails_all() {
    for (rank, size, words) in [
        (1, 3, "duplicate rank 1"),
        (0, 3, "duplicate rank 0"),
        (3, 4, "3 for rank 0, and 4 for rank 3"),
    ] {
        let member = job(3);
        let (first, second) = (open(member(0)), Puppet::arrive(&member(1), LONG));
        let misfit = Meeting { size, ..member(rank) }.hold().unwrap_err();
        let errors = [misfit, second.error()];
        // Rank 0 stays for a moment, and no longer once all have come.
        drop(start(Meeting { timeout: SHORT, ..member(2) }).join().unwrap().unwrap_err());
        errors.into_iter().chain([error(first)]).for_each(|error| assert_says(error, words));
    }
}

#[test]
fn strangers_and_junk_leave_a_job_alone() {
    let member = job(2);
    let first = open(member(0));
    let knock = || TcpStream::connect(place::listener(&member(0).place)).unwrap();
    let _silent = [(); 8].map(|()| knock());
    knock().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    for rank in [0, 1] {
        let other_job = Meeting { job: "theirs".into(), size: 5, ..member(rank) };
        assert_says(other_job.hold().unwrap_err(), "another job, \"ours\"");
        Meeting { key: Key::generate().unwrap(), ..member(rank) }.hold().unwrap_err();
    }
    let list = Ok(vec![address(0), address(1)]);
    assert_eq!([member(1).hold(), first.join().unwrap()], [list.clone(), list]);
}

#[test]
fn a_port_that_another_program_holds_is_named() {
    let member = job(2);
    let holder = TcpListener::bind(place::listener(&member(0).place)).unwrap();
    let server = thread::spawn(move || {
        let greet = |mut socket: TcpStream| socket.write_all(&[b'?'; 64]).map(|()| socket).unwrap();
        holder.incoming().take(2).map(Result::unwrap).map(greet).collect::<Vec<_>>()
    });
    assert_says(member(0).hold().unwrap_err(), "in use");
    assert_says(member(1).hold().unwrap_err(), "not a verbcast node");
    server.join().unwrap();
}

#[test]
fn a_member_that_dies_while_waiting_fails_the_others() {
    let died = |rank| Error::Failed { rank: Rank(rank), cause: Cause::Died };
    let member = job(3);
    let (first, mut second) = (open(member(0)), Puppet::arrive(&member(1), LONG));
    let third = start(member(2));
    assert!(matches!(second.next(), Reply::List(_)));
    drop(second);
    assert_eq!([error(first), error(third)], [died(1), died(1)]);

    let member = job(3);
    let second = start(member(1));
    drop(Puppet::chair(&member(0)));
    assert_eq!(error(second), died(0));
}

#[test]
fn the_roll_refuses_a_rank_out_of_range_and_lists_few_of_many_absent() {
    let member = job(1 << 16);
    let mut roll = Roll::new(member(0).arrival());
    let Err(Refusal::Fatal(error)) = roll.admit(member(1 << 16).arrival()) else { panic!() };
    assert_says(error, "rank 65536 is out of range");
    (2..1 << 16).step_by(2).for_each(|rank| roll.admit(member(rank).arrival()).unwrap());
    let (first, words) = roll.missing().unwrap();
    assert_eq!(first, Rank(1));
    assert!(words.starts_with("ranks 1, 3, ") && words.ends_with(", 63 and 32736 more"), "{words}");
}
