//! A user with an empty home folder and no variables, who starts members.

use std::env;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use tempfile::TempDir;

/// The variable with a number that all members of a job share.
pub const MARK: &str = "LAUNCH_TEST_MARK";

pub struct User {
    pub home: TempDir,
    /// A loopback address that no other test has.
    pub rendezvous: String,
    /// The test that members run.
    pub program: &'static str,
}

impl User {
    pub fn new() -> Self {
        let [b, c, d] = [(); 3].map(|()| fastrand::u8(1..255));
        let rendezvous = format!("127.{b}.{c}.{d}:19740");
        Self { home: TempDir::new().unwrap(), rendezvous, program: "a_member_joins_its_job" }
    }

    pub fn key_file(&self) -> PathBuf {
        self.home.path().join(".config/verbcast/key")
    }

    /// Starts a member under `launcher`, with variables given as `A=1 B=2`.
    pub fn start(&self, launcher: &[&str], variables: &str) -> Child {
        // The time limit also ends what a failed test leaves behind.
        Command::new("timeout")
            .args(["--kill-after=5", "200"])
            .args(launcher)
            .arg(env::current_exe().unwrap())
            .args([self.program, "--exact", "--nocapture"])
            .env_clear()
            .envs([("HOME", self.home.path()), ("TMPDIR", self.home.path())])
            .env("PATH", env::var_os("PATH").unwrap())
            .envs([("VERBCAST_HEARTBEAT_TIMEOUT", "100"), ("VERBCAST_JOIN_TIMEOUT", "100")])
            .envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    /// The variables that place a member by hand.
    pub fn place(&self, rank: usize, size: usize) -> String {
        format!("VERBCAST_RANK={rank} VERBCAST_SIZE={size} VERBCAST_RENDEZVOUS={}", self.rendezvous)
    }
}

fn finish(child: Child) -> (bool, String) {
    let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
    (status.success(), String::from_utf8_lossy(&[stdout, stderr].concat()).into())
}

/// Checks that these processes made up one job, which stayed on loopback.
#[track_caller]
pub fn assert_job(children: impl IntoIterator<Item = Child>, size: usize) {
    assert_job_on("loopback", children, size);
}

#[track_caller]
pub fn assert_job_on(place: &str, children: impl IntoIterator<Item = Child>, size: usize) {
    let outcomes: Vec<_> = Vec::from_iter(children).into_iter().map(finish).collect();
    let failure = outcomes.iter().find(|(passed, _)| !passed);
    assert!(failure.is_none(), "{}", failure.unwrap().1);
    let output: String = outcomes.into_iter().map(|(_, output)| output).collect();
    for rank in 0..size {
        let line = format!("<rank {rank} of {size} on {place}>");
        assert_eq!(output.matches(&line).count(), 1, "{line} in {output}");
    }
}

#[track_caller]
pub fn assert_fails(child: Child, words: &str) {
    let (passed, output) = finish(child);
    assert!(!passed && output.contains(words), "{words:?} is not in {output}");
}
