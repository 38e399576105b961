//! The members' parent. It ends them when one fails, or when the command that started it dies.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitOptions, WaitStatus, getpgid, getppid, kill_process, kill_process_group,
    set_parent_process_death_signal, setsid, wait,
};
use signal_hook::low_level::signal_name;

use super::children::{Orphans, children};
use super::{Replacements, Reported, watch_signals};

/// The hidden subcommand.
pub const NAME: &str = "__keep";
/// How long members have to end by themselves after a failure. They learn of it within a second.
const UNTIL_TERM: Duration = Duration::from_secs(2);
const UNTIL_KILL: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    parent: i32,
    members: u16,
    #[command(flatten)]
    replacements: Replacements,
    /// A member that exits with 1 or 2 has said why.
    #[arg(long)]
    quiet: bool,
    #[arg(last = true, required = true)]
    program: Vec<OsString>,
}

#[derive(Clone, Copy)]
enum Phase {
    Running,
    TermAt(Instant),
    KillAt(Instant),
}

struct Keeper<'a> {
    program: &'a [OsString],
    /// Those that are left.
    replacements: Replacements,
    /// The members that still run, each the leader of a process group.
    ranks: HashMap<Pid, u16>,
    /// The status of the first member that failed.
    failure: Option<WaitStatus>,
    interrupted: bool,
    quiet: bool,
}

pub fn run(args: &Args) -> Result<()> {
    setsid()?;
    let _orphans = Orphans::adopt()?;
    let (mut signals, (sender, received)) = (watch_signals()?, mpsc::channel());
    thread::spawn(move || {
        loop {
            // Signals that come together have no order, and the members must not be left stopped.
            let mut together: Vec<_> = signals.wait().collect();
            together.sort_by_key(|&signal| signal == Signal::CONT.as_raw());
            together.into_iter().for_each(|signal| _ = sender.send(signal));
        }
    });
    set_parent_process_death_signal(Some(Signal::CHILD))?;

    let ranks = (0..args.members).map(|rank| Ok((start(&args.program, rank)?, rank)));
    let ranks = ranks.collect::<Result<_>>()?;
    let (program, replacements) = (&args.program[..], args.replacements);
    let mut keeper = Keeper {
        program,
        replacements,
        ranks,
        failure: None,
        interrupted: false,
        quiet: args.quiet,
    };
    let mut phase = Phase::Running;
    while keeper.reap()? && getppid() == Pid::from_raw(args.parent) {
        let now = Instant::now();
        let signal = match phase {
            // What the members leave running gets the same time to end as they would.
            Phase::Running if keeper.failure.is_some() || keeper.ranks.is_empty() => {
                phase = Phase::TermAt(now + UNTIL_TERM);
                continue;
            }
            Phase::Running => received.recv().ok(),
            Phase::TermAt(time) | Phase::KillAt(time) if now < time => {
                received.recv_timeout(time - now).ok()
            }
            Phase::TermAt(_) => {
                phase = Phase::KillAt(now + UNTIL_KILL);
                Some(Signal::TERM.as_raw())
            }
            Phase::KillAt(_) => break,
        };
        if let Some(signal) = signal.and_then(Signal::from_named_raw) {
            keeper.pass_on(signal);
        }
    }
    keeper.failure.map_or(Ok(()), |status| {
        Err(Reported::new(status.exit_status(), status.terminating_signal()).into())
    })
}

fn start(program: &[OsString], rank: u16) -> Result<Pid> {
    let member = Command::new(&program[0])
        .args(&program[1..])
        .env("VERBCAST_RANK", rank.to_string())
        .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() })
        .process_group(0)
        .spawn();
    let remedy = match member.as_ref().map_err(io::Error::kind) {
        Err(io::ErrorKind::NotFound) => " (give a path such as ./program, or a name on PATH)",
        Err(io::ErrorKind::PermissionDenied) => " (is it an executable file?)",
        _ => "",
    };
    let member = member.with_context(|| format!("cannot start {:?}{remedy}", program[0]))?;
    Ok(Pid::from_child(&member))
}

impl Keeper<'_> {
    /// Collects the children that have ended, and tells whether any is left.
    fn reap(&mut self) -> Result<bool> {
        let mut failed = Vec::new();
        let any_left = loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((child, status))) => {
                    if let Some(rank) = self.ranks.remove(&child)
                        && !self.replace(child, rank, status)?
                        && status.exit_status() != Some(0)
                    {
                        failed.push((rank, status));
                    }
                }
                Ok(None) => break true,
                Err(Errno::CHILD) => break false,
                Err(error) => return Err(error.into()),
            }
        };
        // Of those found together, one that was killed is more likely the cause than the effect.
        let first = failed.into_iter().min_by_key(|(_, status)| status.exited());
        if let (None, Some((rank, status))) = (self.failure, first) {
            self.failure = Some(status);
            self.report(rank, status, "");
        }
        Ok(any_left)
    }

    /// Returns whether the job goes on with another process in this one's place. A member that
    /// exits has made up its own mind, and after that the job is ending.
    fn replace(&mut self, member: Pid, rank: u16, status: WaitStatus) -> Result<bool> {
        let Replacements { restarts, spares } = self.replacements;
        let killed = status.terminating_signal().is_some_and(|it| it != Signal::PIPE.as_raw());
        if !killed || (restarts, spares) == (0, 0) {
            self.replacements.restarts = 0;
            return Ok(false);
        }
        // What it has left running must not write its checkpoint beside the replacement.
        _ = kill_process_group(member, Signal::KILL);
        if restarts == 0 {
            self.replacements.spares -= 1;
            self.report(rank, status, &format!(", which leaves {} of the spares", spares - 1));
        } else {
            self.replacements.restarts -= 1;
            self.report(rank, status, ", and is started again");
            self.ranks.insert(start(self.program, rank)?, rank);
        }
        Ok(true)
    }

    fn report(&self, rank: u16, status: WaitStatus, sequel: &str) {
        let how = match (status.exit_status(), status.terminating_signal()) {
            (Some(1 | 2), _) if self.quiet => return,
            (Some(code), _) => format!("exit status {code}"),
            // The user has pressed Ctrl-C, or whoever reads the output has had enough.
            (_, Some(signal)) if self.interrupted || signal == Signal::PIPE.as_raw() => return,
            (_, Some(signal)) => {
                format!("signal {signal} ({})", signal_name(signal).unwrap_or("?"))
            }
            (None, None) => return,
        };
        _ = io::stderr()
            .write_all(format!("verbcast: member {rank} ended with {how}{sequel}\n").as_bytes());
    }

    fn pass_on(&mut self, signal: Signal) {
        self.interrupted |= signal == Signal::INT;
        if [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT].contains(&signal) {
            self.replacements = Replacements::default();
        }
        match signal {
            Signal::CHILD => {}
            // These would kill a helper process that does not expect them.
            Signal::USR1 | Signal::USR2 => {
                self.ranks.keys().for_each(|&member| _ = kill_process(member, signal));
            }
            _ => {
                let groups: HashSet<_> =
                    children().filter_map(|child| getpgid(Some(child)).ok()).collect();
                groups.into_iter().for_each(|group| _ = kill_process_group(group, signal));
            }
        }
    }
}
