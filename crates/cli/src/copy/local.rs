//! `--members N`: this process is rank 0, and the others are its children.
//!
//! Unlike under `verbcast run`, the failure of one does not end the rest.

use std::env;
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use verbcast::NodeBuilder;

use super::pulse::GRACE;
use crate::run::describe_job;

pub struct Receivers {
    children: Vec<Child>,
    _port: OwnedFd,
}

impl Receivers {
    /// Also gives the settings of rank 0.
    pub fn start(members: u16, node: NodeBuilder) -> Result<(Self, NodeBuilder)> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["copy", "--local"]).args(env::args_os().skip(2)).stdin(Stdio::null());
        let mut this = Self { children: Vec::new(), _port: describe_job(&mut command, members)? };
        let variable = |name: &str| {
            let value = command.get_envs().find(|it| it.0 == name).and_then(|it| it.1?.to_str());
            value.map(String::from).with_context(|| format!("{name} is not set"))
        };
        let node = node.rank(0).size(members.into()).key(variable("VERBCAST_KEY")?.parse()?);
        let node = node.rendezvous(variable("VERBCAST_RENDEZVOUS")?).job(variable("VERBCAST_JOB")?);
        for rank in 1..members {
            let child = command.env("VERBCAST_RANK", rank.to_string()).spawn();
            this.children.push(child.context("cannot start a member")?);
        }
        Ok((this, node))
    }
}

impl Drop for Receivers {
    /// Those that have heard the verdict are done. The others get time to clear up.
    fn drop(&mut self) {
        for signal in [Signal::TERM, Signal::CONT] {
            self.children.iter().for_each(|it| _ = kill_process(Pid::from_child(it), signal));
        }
        let deadline = Instant::now() + GRACE;
        while !self.children.is_empty() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
            self.children.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
        }
        self.children.iter_mut().for_each(|child| _ = child.kill());
    }
}
