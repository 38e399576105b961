//! `verbcast run`: local members, as processes that end when this one does.
//!
//! A killed process cannot clear up, so the members are the children of a [`keeper`] in a session
//! of its own. There a terminal's signals reach them by one way only: through this process.

mod children;
pub mod keeper;

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Child, Command, ExitStatus, Stdio};
use std::{fmt, fs, thread};

use anyhow::{Context, Result};
use clap::ValueEnum;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use signal_hook::consts::signal::*;
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use verbcast::Key;

use children::Orphans;

#[derive(clap::Args)]
pub struct Args {
    /// How many processes to start
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    members: u16,
    #[command(flatten)]
    replacements: Replacements,
    /// Which of the members' lines that start with "error:" are shown
    #[arg(long, default_value = "all", ignore_case = true)]
    errors: Errors,
    /// The program that each member runs, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
}

/// How a logged job goes on when a signal has killed a member.
#[derive(clap::Args, Clone, Copy, Default)]
pub struct Replacements {
    /// Starts a killed member again, at most this often in all
    #[arg(long, value_name = "N", default_value_t = 0)]
    restarts: u32,
    /// Starts this many more processes, which wait to take a killed member's place
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "restarts")]
    #[arg(value_parser = clap::value_parser!(u16).range(..=1024))]
    spares: u16,
}

/// What is shown when several members report a failure.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Errors {
    /// Every member writes straight to stderr
    All,
    /// Only the first, for a program whose members all report the same failure
    First,
}

/// A failure that has been reported already, and the status to exit with.
#[derive(Debug)]
pub struct Reported(pub u8);

impl fmt::Display for Reported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a member ended with status {}", self.0)
    }
}

impl std::error::Error for Reported {}

impl Reported {
    /// The status as a shell gives it.
    fn new(code: Option<i32>, signal: Option<i32>) -> Self {
        Self(code.or(signal.map(|signal| 128 + signal)).unwrap_or(1) as u8)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut command = Command::new(&args.program[0]);
    command.args(&args.program[1..]).env("VERBCAST_SPARES", args.replacements.spares.to_string());
    job(args.members, args.replacements, &command, args.errors)
}

/// Runs `count` members, each with the program, arguments and variables of `command`, until all
/// have ended. They share stdout, and rank 0 gets stdin. A member's failure is [`Reported`].
pub fn members(count: u16, command: &Command, errors: Errors) -> Result<()> {
    job(count, Replacements::default(), command, errors)
}

fn job(members: u16, replacements: Replacements, command: &Command, errors: Errors) -> Result<()> {
    let count = members + replacements.spares;
    // Under another name, the keeper outlives a `killall verbcast`.
    let mut keeper = Command::new("/proc/self/exe");
    keeper.arg0("keeper").args([keeper::NAME, &process::id().to_string(), &count.to_string()]);
    keeper.arg(match replacements {
        Replacements { restarts, spares: 0 } => format!("--restarts={restarts}"),
        Replacements { spares, .. } => format!("--spares={spares}"),
    });
    if errors == Errors::First {
        keeper.arg("--quiet").stderr(Stdio::piped());
    }
    keeper.arg("--").arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => keeper.env(name, value),
            None => keeper.env_remove(name),
        };
    }
    let _reserved = describe_job(&mut keeper, count)?;

    let (signals, orphans) = (watch_signals()?, Orphans::adopt()?);
    let mut keeper = keeper.spawn().context("cannot start the members")?;
    let filter = keeper.stderr.take().map(|lines| thread::spawn(|| show_first_error(lines)));
    let (status, interrupted) = pass_on(signals, &mut keeper)?;
    drop(orphans);
    filter.map(thread::JoinHandle::join);
    let ended = Reported::new(status.code(), status.signal());
    if interrupted && i32::from(ended.0) == 128 + SIGINT {
        // Only a death by the signal makes a shell stop its script too.
        emulate_default_handler(SIGINT)?;
    }
    if status.success() { Ok(()) } else { Err(ended.into()) }
}

/// Gives `command` the variables of a new local job, all but the rank. The result holds its port.
pub fn describe_job(command: &mut Command, count: u16) -> Result<OwnedFd> {
    let (reserved, rendezvous) = reserve_port().context("cannot reserve a loopback port")?;
    allow_open_files(256 + 16 * u64::from(count))?;
    command
        .env("VERBCAST_SIZE", count.to_string())
        .env("VERBCAST_RENDEZVOUS", rendezvous.to_string())
        .env("VERBCAST_KEY", Key::generate()?.to_hex())
        .env("VERBCAST_JOB", format!("run-{}-{:016x}", process::id(), fastrand::u64(..)));
    Ok(reserved)
}

/// A port that the system gives to nobody else, and on which rank 0 can still listen.
fn reserve_port() -> Result<(OwnedFd, SocketAddr)> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
    let address = net::getsockname(&socket)?.try_into()?;
    Ok((socket, address))
}

/// Raises the soft limit towards `wanted`, as far as the hard limit lets it.
fn allow_open_files(wanted: u64) -> io::Result<()> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = current.map(|soft| soft.max(wanted).min(maximum.unwrap_or(u64::MAX)));
    Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}

/// SIGCHLD, and the signals that are passed on. Under `nohup`, SIGHUP stays ignored.
fn watch_signals() -> Result<Signals> {
    let status = fs::read_to_string("/proc/self/status").context("cannot read /proc")?;
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = u128::from_str_radix(ignored.unwrap_or("0").trim(), 16)?;
    let hangup = (ignored & (1 << (SIGHUP - 1)) == 0).then_some(SIGHUP);
    let always = [SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];
    Ok(Signals::new(always.into_iter().chain(hangup))?)
}

/// Passes signals to the keeper until it ends, and tells whether SIGINT was among them.
fn pass_on(mut signals: Signals, keeper: &mut Child) -> Result<(ExitStatus, bool)> {
    let mut interrupted = false;
    loop {
        if let Some(status) = keeper.try_wait()? {
            return Ok((status, interrupted));
        }
        for signal in signals.wait().filter_map(Signal::from_named_raw) {
            interrupted |= signal == Signal::INT;
            kill_process(Pid::from_child(keeper), signal)?;
            if signal == Signal::TSTP {
                emulate_default_handler(SIGTSTP)?;
            }
        }
    }
}

/// Copies lines to stderr. After the first error it drops other errors, and lines that repeat.
fn show_first_error(lines: impl Read) {
    let mut since_error = HashSet::new();
    for mut line in BufReader::new(lines).split(b'\n').map_while(Result::ok) {
        line.push(b'\n');
        let shown = match (line.starts_with(b"error:"), since_error.is_empty()) {
            (false, true) => true,
            (true, false) => false,
            _ => since_error.insert(line.clone()),
        };
        if shown {
            _ = io::stderr().write_all(&line);
        }
    }
}
