//! `bench` as one member of a job.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::*;

/// A loopback port that no other test gets while this lives, and a key.
pub struct Job {
    _reserved: OwnedFd,
    pub address: SocketAddr,
    pub key: String,
}

impl Job {
    pub fn new() -> Self {
        let socket =
            net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None);
        let socket = socket.unwrap();
        net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
        net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let address = net::getsockname(&socket).unwrap().try_into().unwrap();
        Self { _reserved: socket, address, key: verbcast::Key::generate().unwrap().to_hex() }
    }

    pub fn bench(&self, args: &str) -> Command {
        let mut command = command(&format!("bench {args}"));
        command.env("VERBCAST_KEY", &self.key);
        command
    }

    /// Runs a member with each of the arguments, placed by flags. All must end with `status`.
    #[track_caller]
    pub fn run(args: &[&str], status: i32) -> Vec<(String, String)> {
        let job = Self::new();
        let place = format!("--size {} --rendezvous {}", args.len(), job.address);
        let member = |(rank, args)| start(&mut job.bench(&format!("{args} --rank {rank} {place}")));
        let members: Vec<_> = args.iter().enumerate().map(member).collect();
        members.into_iter().map(|member| finish(member, status)).collect()
    }
}

#[test]
fn flags_place_members_and_rank_0_alone_prints() {
    for (op, members) in [("broadcast", 3), ("multicast --one-at-a-time", 5), ("latency", 2)] {
        let args = format!("{op} -s 20k -n 7 --format json");
        let outputs = Job::run(&vec![&*args; members], 0);
        let [row] = &rows(&outputs[0].0)[..] else { panic!("{outputs:?}") };
        assert!(row["members"] == members && row["bytes"] == 20_480, "{row}");
        assert!(row["operations"] == 7 && row["verified"] == true, "{row}");
        assert!(outputs[1..].iter().all(|(stdout, _)| stdout.is_empty()), "{outputs:?}");
    }
}

#[test]
fn under_a_launcher_size_is_the_payload_as_in_perftest() {
    for [rank, size] in
        [["VERBCAST_RANK", "VERBCAST_SIZE"], ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"]]
    {
        let job = Job::new();
        let args = format!("write --size=3 -n 1 --format json --rendezvous {}", job.address);
        let members = ["0", "1"].map(|it| start(job.bench(&args).env(rank, it).env(size, "2")));
        let [first, second] = members.map(|member| rows(&finish(member, 0).0));
        assert!(first[0]["bytes"] == 3 && first[0]["members"] == 2 && second.is_empty());
    }
}

#[test]
fn members_with_different_flags_all_say_which() {
    for (other, expected) in [
        ("multicast -s 8", "OP: rank 0 has broadcast, and rank 2 has multicast"),
        ("broadcast -s 8,16", "--sizes: rank 0 has 8, and rank 2 has 8,16"),
        ("broadcast -s 8 -D 0.5", "--seconds: rank 0 has 1.0, and rank 2 has 0.5"),
        ("broadcast -s 8 --one-at-a-time", "--one-at-a-time: rank 0 has none, and rank 2 has it"),
        ("broadcast -s 8 --schedule chain", "--schedule: rank 0 has auto, and rank 2 has chain"),
        ("broadcast -s 8 --block-size 4k", "--block-size: rank 0 has none, and rank 2 has 4096"),
    ] {
        let outputs = Job::run(&["broadcast -s 8", "broadcast -s 8", other], 1);
        assert!(outputs.iter().all(|(_, stderr)| stderr.contains(expected)), "{outputs:?}");
    }
    let outputs = Job::run(&["reduce --type f32", "reduce --op max"], 1);
    let expected = "--op: rank 0 has sum, and rank 1 has max";
    assert!(outputs.iter().all(|(_, stderr)| stderr.contains(expected)), "{outputs:?}");
    for args in [["write", "latency"], ["write", "broadcast"], ["broadcast", "write"]] {
        let outputs = Job::run(&args, 1);
        assert!(outputs.iter().all(|(_, stderr)| stderr.contains("OP")), "{outputs:?}");
    }
}

#[test]
fn a_large_group_has_few_links() {
    let args = "bench broadcast --members 24 --schedule binomial -s 8,20k -n 1 --format json";
    let row = &rows(&run(args, 0).0)[1];
    assert!((5..=10).contains(&row["links"].as_u64().unwrap()), "{row}");
    assert_eq!(bench("multicast --members 6", "shm", &[8])[0]["links"], 5);
}

#[test]
fn a_group_on_two_fabrics_names_both() {
    let args = "broadcast -s 20k -n 1 --format json";
    let outputs = Job::run(&[args, args, &format!("{args} --fabric tcp")], 0);
    assert_eq!(rows(&outputs[0].0)[0]["fabric"], "shm+tcp");
}

#[test]
fn a_slow_row_is_printed_and_fails_every_member() {
    let outputs = Job::run(&["allreduce -s 8,16 -n 1 --min-gbit-s 1e6"; 3], 1);
    assert_eq!(outputs[0].0.matches("verified").count(), 2);
    for (_, stderr) in outputs {
        assert!(stderr.contains("allreduce among 3 members") && stderr.contains("8 B"), "{stderr}");
    }
    run("bench allreduce -s 8 -n 1 --min-gbit-s 1e-9", 0);
}
