//! `verbcast bench`.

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
mod sweep;
mod team;
mod work;

use std::collections::BTreeSet;
use std::env;
use std::io::{self, Write};
use std::process::{self, Command};

use anyhow::Result;
use verbcast::{Fabric, Group, NodeBuilder, SMALL_BYTES};

use crate::run::{self, Errors, Reported};
pub use args::Args;
use args::Role;
use collective::{Barrier, Broadcast};
use logged::measure_calls;
use mailbox::Supersteps;
use method::{Measured, measure};
use multicast::Multicast;
use output::Row;
use pair::{Pair, Writes};
use progress::Progress;
use reduction::{Accumulate, Lagged, Reduction};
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
        let subject = pair.name();
        sweep(args, &work, pair, client.is_some() || first, |pair, bytes, progress| {
            let mut writes = Writes::new(pair, &work, bytes)?;
            let measured = measure(pair, &mut writes, &work, progress)?;
            writes.finish(pair);
            Ok(Some(Row { subject: subject.clone(), ..row(&work, pair, bytes, measured)? }))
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

fn group_row(
    work: &Work,
    group: &mut Group,
    bytes: usize,
    progress: &Progress,
) -> Result<Option<Row>> {
    let node = group.node().clone();
    let measured = match work.op {
        Op::Broadcast => {
            measure_calls(group, work, progress, |_| Broadcast::new(&node, work, bytes))
        }
        Op::Multicast => measure(group, &mut Multicast::new(&node, work, bytes), work, progress),
        Op::Barrier => measure_calls(group, work, progress, |_| Ok(Barrier)),
        Op::Mailbox => measure_calls(group, work, progress, |it| Supersteps::new(it, work, bytes)),
        Op::Lagged => measure_calls(group, work, progress, |it| Lagged::new(it, work, bytes)),
        Op::Accumulate => {
            measure_calls(group, work, progress, |it| Accumulate::new(it, work, bytes))
        }
        _ => measure_calls(group, work, progress, |it| Reduction::new(it, work, bytes)),
    }?;
    let (schedule, block_bytes) = match work.op {
        op if op.has_forms() || op == Op::Lagged => ("teams".into(), None),
        Op::Multicast => multicast_schedule(group, bytes),
        Op::Broadcast => broadcast_schedule(group, bytes),
        _ => ("none".into(), None),
    };
    Ok(Some(Row { schedule, block_bytes, ..row(work, group, bytes, measured)? }))
}

/// With its block size.
fn broadcast_schedule(group: &Group, bytes: usize) -> (String, Option<usize>) {
    let choice = group.choice(bytes);
    (choice.schedule.to_string(), Some(choice.block_bytes))
}

fn multicast_schedule(group: &Group, bytes: usize) -> (String, Option<usize>) {
    match bytes {
        // The sender posts a small message to each receiver itself.
        ..=SMALL_BYTES => ("sequential".into(), None),
        _ => broadcast_schedule(group, bytes),
    }
}

fn row(work: &Work, team: &mut impl Team, bytes: usize, measured: Measured) -> Result<Row> {
    let mine = team.links();
    let mine = (mine.len(), mine.iter().map(Fabric::to_string).collect::<BTreeSet<_>>());
    let (links, fabrics) = team.combine(mine, |a, b| (a.0.max(b.0), &a.1 | &b.1))?;
    let part = if work.op == Op::Latency { 0.5 } else { 1.0 };
    let (seconds, latency) = (measured.seconds * part, measured.latency);
    let directions = if work.bidirectional { 2.0 } else { 1.0 };
    Ok(Row {
        op: work.op,
        fabric: output::fabrics_text(fabrics),
        members: team.members(),
        bytes,
        schedule: "none".into(),
        time_us: seconds * 1e6,
        gbit_s: directions * bytes as f64 * 8e-9 / seconds,
        operations: measured.operations,
        verified: measured.verified,
        block_bytes: None,
        cpu_cores: measured.cpu_cores,
        links,
        bidirectional: work.bidirectional,
        number: work.op.has_elements().then_some(work.fold().number),
        operator: work.op.folds().then_some(work.fold().operator),
        in_place: work.in_place,
        logged: work.logged,
        p50_us: latency.p50 * part * 1e6,
        p99_us: latency.p99 * part * 1e6,
        max_us: latency.max * part * 1e6,
        samples: latency.samples,
        subject: format!("{} among {} members", work::name(work.op), team.members()),
    })
}
