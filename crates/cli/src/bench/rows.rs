//! From an operation and a size to its row: which workload runs, and what is reported of it.

use std::collections::BTreeSet;

use anyhow::Result;
use verbcast::plan::Choice;
use verbcast::{Fabric, Group};

use super::collective::{Barrier, Broadcast};
use super::logged::measure_calls;
use super::mailbox::Supersteps;
use super::method::{Measured, measure};
use super::multicast::Multicast;
use super::output::{self, Row};
use super::pair::{Pair, Writes};
use super::progress::Progress;
use super::reduction::{Accumulate, Lagged, Reduction};
use super::team::Team;
use super::work::{self, Op, Work};

pub fn pair_row(
    work: &Work,
    pair: &mut Pair,
    bytes: usize,
    progress: &Progress,
) -> Result<Option<Row>> {
    let mut writes = Writes::new(pair, work, bytes)?;
    let measured = measure(pair, &mut writes, work, progress)?;
    writes.finish(pair);
    Ok(Some(Row { subject: pair.name(), ..row(work, pair, bytes, measured)? }))
}

pub fn group_row(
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
        Op::Broadcast => columns(group.choice(bytes)),
        _ => ("none".into(), None),
    };
    Ok(Some(Row { schedule, block_bytes, ..row(work, group, bytes, measured)? }))
}

/// The columns for a schedule and its block size.
fn columns(Choice { schedule, block_bytes }: Choice) -> (String, Option<usize>) {
    (schedule.to_string(), Some(block_bytes))
}

pub fn multicast_schedule(group: &Group, bytes: usize) -> (String, Option<usize>) {
    match group.multicast_choice(bytes) {
        // The sender posts a small message to each receiver itself.
        None => ("sequential".into(), None),
        Some(choice) => columns(choice),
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
