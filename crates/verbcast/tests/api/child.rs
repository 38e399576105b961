//! Members in processes of their own. A child is this binary, running the test that started it.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, ChildStdout, Command, Stdio};
use std::{env, thread};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use verbcast::{Address, Group, Node};

use crate::rig::Rig;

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
        let mut process = Command::new(env::current_exe().unwrap())
            .args([rig.test, "--exact", "--include-ignored", "--nocapture"])
            .env(KEY, rig.key.to_hex())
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
        let list: Vec<_> = members.iter().map(Address::to_string).collect();
        writeln!(self.process.stdin.as_ref().unwrap(), "{}", list.join(" ")).unwrap();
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
    let node = rig.builder().key(env::var(KEY).unwrap().parse().unwrap()).build().unwrap();
    println!("{ADDRESS}{}", node.address());
    let list = io::stdin().lines().next().unwrap().unwrap();
    // The input ends with the parent, which a child must not outlive.
    thread::spawn(|| {
        io::stdin().lines().count();
        process::exit(1)
    });
    let members: Vec<_> = list.split(' ').map(|address| address.parse().unwrap()).collect();
    let group = node.join(1, 0, &members).unwrap();
    (node, group)
}
