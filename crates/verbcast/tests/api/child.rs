//! Members in processes of their own. A child is this binary, running the test that started it.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, ChildStdout, Command, Stdio};
use std::{env, thread};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use verbcast::{Address, Group, GroupOptions, Node, Rank};

use crate::rig::{Rig, addresses};

/// Holds the key in a child, and marks it as one.
const KEY: &str = "API_TEST_CHILD_KEY";
const ADDRESS: &str = "listening on ";

pub struct Child {
    process: process::Child,
    output: BufReader<ChildStdout>,
    pub address: Address,
}

impl Child {
    pub fn spawn(rig: &Rig) -> Self {
        Self::spawn_at(rig, "127.0.0.1:0")
    }

    pub fn spawn_at(rig: &Rig, listen: &str) -> Self {
        let mut process = Command::new(env::current_exe().unwrap())
            .args([rig.test, "--exact", "--include-ignored", "--nocapture"])
            .env(KEY, rig.key.to_hex())
            .env("VERBCAST_LISTEN", listen)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut output = BufReader::new(process.stdout.take().unwrap());
        let address = (&mut output)
            .lines()
            .find_map(|line| line.unwrap().split_once(ADDRESS)?.1.parse().ok());
        Self { process, output, address: address.expect("the child made no node") }
    }

    /// Has the child join group 1.
    pub fn join(&mut self, members: &[Address]) {
        self.join_generation(0, members);
    }

    pub fn join_generation(&mut self, generation: u64, members: &[Address]) {
        let list: Vec<_> = members.iter().map(Address::to_string).collect();
        writeln!(self.process.stdin.as_ref().unwrap(), "{generation} {}", list.join(" ")).unwrap();
    }

    /// Forms group 1 of `nodes`, with the child at `rank`, and returns the nodes' views of it.
    pub fn join_as(&mut self, rank: Rank, nodes: &[Node], options: &GroupOptions) -> Vec<Group> {
        let mut members = addresses(nodes);
        members.insert(rank.index(), self.address.clone());
        self.join(&members);
        let joining = nodes.iter().map(|node| node.start_join_with(1, 0, &members, options));
        joining.collect::<Vec<_>>().into_iter().map(|handle| handle.wait().unwrap()).collect()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// Stops the child, and returns once all of its threads have stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        waitpid(Some(Pid::from_child(&self.process)), WaitOptions::UNTRACED).unwrap();
    }

    /// Waits for the child's test to end, and returns whether it passed.
    pub fn passes(mut self) -> bool {
        let _input = self.process.stdin.take();
        io::copy(&mut self.output, &mut io::sink()).unwrap();
        self.process.wait().unwrap().success()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

pub fn is_child() -> bool {
    env::var_os(KEY).is_some()
}

/// The child's side of [`Child::spawn`] and [`Child::join`].
pub fn join(rig: &Rig) -> (Node, Group) {
    join_with(rig, &GroupOptions::default())
}

pub fn join_with(rig: &Rig, options: &GroupOptions) -> (Node, Group) {
    let node = rig.builder().key(env::var(KEY).unwrap().parse().unwrap()).build().unwrap();
    println!("{ADDRESS}{}", node.address());
    let line = io::stdin().lines().next().unwrap().unwrap();
    // The input ends with the parent, which a child must not outlive.
    thread::spawn(|| {
        io::stdin().lines().count();
        process::exit(1)
    });
    let (generation, list) = line.split_once(' ').unwrap();
    let generation: u64 = generation.parse().unwrap();
    let members: Vec<_> = list.split(' ').map(|address| address.parse().unwrap()).collect();
    let group = node.start_join_with(1, generation, &members, options).wait().unwrap();
    (node, group)
}
