//! `verbcast bench`: what this process does, by its role.

mod args;
mod clock;
mod collective;
mod data;
mod job;
mod latency;
mod logged;
mod mailbox;
mod method;
mod multicast;
mod output;
mod pair;
mod pattern;
mod progress;
mod recover;
mod reduction;
mod rows;
mod sweep;
mod team;
mod work;

use std::env;
use std::io::{self, Write};
use std::process::{self, Command};

use anyhow::Result;
use verbcast::{Group, NodeBuilder};

use crate::run::{self, Errors, Reported};
pub use args::Args;
use args::Role;
use pair::Pair;
use rows::{group_row, pair_row};
use sweep::sweep;
use team::Team;
use work::{Buffers, Op, Work};

pub fn run(args: &Args) -> Result<()> {
    let (work, role) = args.resolve().map_err(anyhow::Error::msg)?;
    match role {
        Role::Supervisor(members) if work.op == Op::Recover => recover::run(args, &work, members),
        Role::Supervisor(members) => supervise(members),
        Role::Member(node) => {
            if let Some(bytes) = args.recovering {
                return recover::member::run(node, bytes);
            }
            if !args.supervised {
                job::agree(node.clone(), &work, &args.settings)?;
            }
            match work.is_bare() {
                true => run_pair(args, work, node, None),
                false => run_group(args, &work, node.join_job()?),
            }
        }
        Role::Server(node, place) => {
            _ = writeln!(io::stderr(), "waiting for a client at {place}");
            run_pair(args, work, node, Some(false))
        }
        Role::Client(node) => run_pair(args, work, node, Some(true)),
    }
}

/// This same command, for a local member.
fn member_command(flags: &[&str]) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["bench", "--supervised"]).args(flags).args(env::args_os().skip(2));
    // Local members listen on the loopback interface only.
    command.env_remove("VERBCAST_LISTEN");
    Ok(command)
}

fn supervise(members: u16) -> Result<()> {
    let command = member_command(&[])?;
    run::members(members, &command, Errors::First).map_err(|error| match error.downcast_ref() {
        Some(Reported(_)) => Reported(1).into(),
        None => error,
    })
}

/// The supervisor shows the first error. So that this is the cause and not an effect, a member
/// reports its own while its links are still open.
fn report_first<T>(args: &Args, result: Result<T>) -> Result<T> {
    if let (true, Err(error)) = (args.supervised, &result) {
        crate::report(error);
        process::exit(1);
    }
    result
}

/// `client` says which end this is, when there are a client and a server.
fn run_pair(args: &Args, work: Work, node: NodeBuilder, client: Option<bool>) -> Result<()> {
    let (endpoint, rank, addresses) = node.meet()?;
    let (peer, first) = (&addresses[1 - rank.index()], rank.index() == 0);
    let patience = args.settings.heartbeat_timeout;
    let mut pair = Pair::connect(endpoint, peer, client.unwrap_or(first), patience)?;
    let measure_all = |pair: &mut Pair| {
        let work = if client.is_some() { job::follow_client(pair, work)? } else { work };
        sweep(args, &work, pair, client.is_some() || first, |pair, bytes, progress| {
            pair_row(&work, pair, bytes, progress)
        })
    };
    let verdict = report_first(args, measure_all(&mut pair))?;
    pair.close()?;
    verdict.into_result()
}

fn run_group(args: &Args, work: &Work, mut group: Group) -> Result<()> {
    let leads = group.index() == 0;
    let verdict = match work.pattern {
        Some(pattern) => sweep(args, work, &mut group, leads, |group, bytes, progress| {
            pattern::measure(group, work, pattern, bytes, progress)
        }),
        None => sweep(args, work, &mut group, leads, |group, bytes, progress| {
            group_row(work, group, bytes, progress)
        }),
    };
    let verdict = report_first(args, verdict)?;
    group.close()?;
    verdict.into_result()
}
