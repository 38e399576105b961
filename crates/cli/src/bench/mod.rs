//! `verbcast bench`.

mod collective;
mod data;
mod method;
mod multicast;
mod output;
mod pair;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use collective::{Allreduce, Broadcast};
use method::{Measured, measure};
use multicast::Multicast;
#[cfg(feature = "verbs")]
pub use output::size_text;
use output::{Format, Printer, Row};
use pair::{Pair, Writes};
use serde::{Deserialize, Serialize};
use verbcast::{Fabric, SMALL_BYTES, parse_seconds, parse_size};

use crate::local::{self, Member};
use crate::settings::Settings;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Op {
    /// One-sided writes from member 0 to member 1, each followed by a message
    Write,
    /// Half the round trip of such a write and its answer
    Latency,
    /// The collective, from member 0
    Broadcast,
    /// A stream of messages from member 0 to all others
    Multicast,
    /// The sum of f32 vectors, at every member
    Allreduce,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Buffers {
    /// The node's own buffers, which links use in place
    Registered,
    /// Ordinary memory
    Plain,
}

#[derive(Clone)]
struct Sizes(Vec<usize>);

fn parse_sizes(list: &str) -> Result<Sizes, verbcast::Error> {
    list.trim()
        .trim_end_matches(',')
        .split(',')
        .map(parse_size)
        .collect::<Result<_, _>>()
        .map(Sizes)
}

#[derive(clap::Args)]
pub struct Args {
    /// What to time
    #[arg(ignore_case = true)]
    op: Op,
    /// How many local processes to start
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=1024))]
    members: u16,
    /// Payload sizes; units are powers of 1,024
    #[arg(short, long, alias = "size", value_parser = parse_sizes, default_value = "8,1KiB,64KiB,1MiB,16MiB")]
    sizes: Sizes,
    /// What memory the payload lies in
    #[arg(long, default_value = "registered", ignore_case = true)]
    buffers: Buffers,
    /// Stores to every cache line of the input and loads every line of the output, in the timed part
    #[arg(long)]
    touch: bool,
    /// Times each operation alone, after a barrier, in place of back to back
    #[arg(long)]
    one_at_a_time: bool,
    /// About how long to spend on each size
    #[arg(short = 'D', long, value_name = "S", default_value = "1", value_parser = parse_seconds)]
    seconds: Duration,
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    settings: Settings,
}

impl Args {
    /// Finds the mistakes that no single flag shows.
    pub fn check(&self) -> Result<(), String> {
        if matches!(self.op, Op::Write | Op::Latency) && self.members != 2 {
            return Err("write and latency run between 2 members; drop --members".into());
        }
        if matches!(self.op, Op::Write | Op::Latency) && self.touch {
            return Err(
                "--touch does not apply to write and latency, whose buffers stay with the link"
                    .into(),
            );
        }
        if self.op == Op::Multicast && self.members == 1 {
            return Err("multicast needs a receiver; give --members 2 or more".into());
        }
        match self.sizes.0.iter().find(|size| self.op == Op::Allreduce && !size.is_multiple_of(4)) {
            Some(size) => Err(format!(
                "allreduce sums f32 values, so a size must be a multiple of 4, and {size} is not"
            )),
            None if Member::this().is_some() => Ok(()),
            None => self.settings.check(),
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(member) = Member::this() {
        return member.run(|| match args.op {
            Op::Write | Op::Latency => run_pair(args, &member),
            _ => run_group(args, &member),
        });
    }
    let mut printer = Printer::new(args.format);
    local::launch(args.members.into(), |row: Row| {
        printer.print(&row)?;
        ensure!(row.verified, "the data that arrived is not the data that was sent");
        Ok(())
    })
}

fn run_pair(args: &Args, member: &Member) -> Result<()> {
    let endpoint = args.settings.builder().endpoint()?;
    let peer = member.exchange(endpoint.address())?.swap_remove(1 - member.rank);
    let mut pair = Pair::connect(endpoint, &peer, member.rank == 0, args)?;
    member.pin(2)?;
    member.run(|| {
        args.sizes.0.iter().try_for_each(|&bytes| {
            let mut writes = Writes::new(&mut pair, args, bytes)?;
            let measured = measure(&mut pair, &mut writes, args)?;
            writes.finish(&mut pair);
            report(args, member, bytes, Some(pair.fabric()), "none".into(), measured)
        })
    })?;
    pair.close()
}

fn run_group(args: &Args, member: &Member) -> Result<()> {
    let node = args.settings.builder().build()?;
    let mut group = node.join(0, 0, &member.exchange(node.address())?)?;
    member.pin(group.size())?;
    member.run(|| {
        args.sizes.0.iter().try_for_each(|&bytes| {
            let measured = match args.op {
                Op::Broadcast => {
                    measure(&mut group, &mut Broadcast::new(&node, args, bytes)?, args)
                }
                Op::Multicast => measure(&mut group, &mut Multicast::new(&node, args, bytes), args),
                _ => measure(&mut group, &mut Allreduce::new(&node, args, bytes)?, args),
            }?;
            let schedule = match args.op {
                Op::Allreduce => "direct".into(),
                // The sender posts a small message to each receiver itself.
                Op::Multicast if bytes <= SMALL_BYTES => "sequential".into(),
                _ => group.choice(bytes).schedule.to_string(),
            };
            report(args, member, bytes, group.fabric(1), schedule, measured)
        })
    })?;
    Ok(group.close()?)
}

fn report(
    args: &Args,
    member: &Member,
    bytes: usize,
    fabric: Option<Fabric>,
    schedule: String,
    measured: Measured,
) -> Result<()> {
    if member.rank != 0 {
        return Ok(());
    }
    let seconds = measured.seconds / if args.op == Op::Latency { 2.0 } else { 1.0 };
    member.report(Row {
        op: args.op,
        fabric: fabric.map_or("none".into(), |fabric| fabric.to_string()),
        members: args.members,
        bytes,
        schedule,
        time_us: seconds * 1e6,
        gbit_s: bytes as f64 * 8e-9 / seconds,
        operations: measured.operations,
        verified: measured.verified,
    })
}
