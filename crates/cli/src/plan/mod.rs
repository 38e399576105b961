//! `verbcast plan`: a broadcast's transfers, its predicted time and its picture. It sends nothing.

mod broadcast;
mod list;
mod predict;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{ArgGroup, value_parser};
use verbcast::plan::Hosts;
use verbcast::{Rank, Schedule, parse_size};

use crate::format::Format;
use crate::units::{parse_bandwidth, parse_latency};
pub use broadcast::{Broadcast, Transfer};
use predict::Question;

use crate::{plot, wrong_call};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("link").multiple(true).requires_all(["latency", "bandwidth"]))]
pub struct Args {
    /// auto, sequential, chain, tree or binomial
    #[arg(long, value_name = "NAME", default_value = "auto")]
    schedule: Schedule,
    /// How many members the group has, with the root
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 20))]
    members: u32,
    /// How many blocks the message has
    #[arg(long, value_name = "K", value_parser = value_parser!(u64).range(..=1 << 36))]
    blocks: Option<u64>,
    /// The rank that has the message
    #[arg(long, value_name = "R", default_value_t = 0)]
    root: u32,
    /// Spreads the members over this many hosts, in rank order, for the plan of auto
    #[arg(long, value_name = "H", value_parser = value_parser!(u32).range(1..))]
    hosts: Option<u32>,
    /// The message's size; units are powers of 1,024
    #[arg(short, long, value_parser = parse_size)]
    size: Option<usize>,
    /// The size of a block [default: the best for each schedule]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    block_size: Option<usize>,
    /// Predicts times, if a step takes this long apart from its bytes: 2us, 1.5ms
    #[arg(long, value_name = "TIME", group = "link", value_parser = parse_latency)]
    latency: Option<Duration>,
    /// The rate of each member's link, for a prediction: 200mbit, 100Gb/s, 12.5GB/s
    #[arg(long, value_name = "RATE", group = "link", value_parser = parse_bandwidth)]
    bandwidth: Option<f64>,
    /// How to print the result
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
    /// Also draws who sends what when
    #[arg(long, value_name = "FILE.svg", value_parser = plot::parse_path)]
    plot: Option<PathBuf>,
}

/// The message's bytes, a block's bytes and the number of blocks, as far as they are known.
type Sizes = (Option<usize>, Option<usize>, Option<u64>);

impl Args {
    /// The broadcast that the flags mean and what to predict of it, or their mistake.
    fn resolve(&self) -> Result<(Broadcast, Option<Question>), String> {
        let Self { schedule, members, root, .. } = *self;
        if root >= members {
            return Err(format!("--root {root} is no member: ranks run from 0 to {}", members - 1));
        }
        let (bytes, block_bytes, blocks) = self.sizes()?;
        let mut broadcast =
            Broadcast { schedule, members, root: Rank(root), blocks: 0, hosts: self.hosts()? };
        let Some((latency, bytes_per_s)) = self.latency.zip(self.bandwidth) else {
            broadcast.blocks = blocks.ok_or(
                "give --blocks to list transfers, or --latency, --bandwidth and --size to predict times",
            )?;
            if schedule == Schedule::Auto {
                broadcast.schedule = Schedule::Binomial;
            }
            return list::check(&broadcast).map(|()| (broadcast, None));
        };
        let bytes = bytes.ok_or("a prediction needs the message's --size, such as 64MiB")?;
        let parties = broadcast.parties();
        let question =
            Question { latency, bytes_per_s, bytes, members, parties, schedule, block_bytes };
        let (choice, blocks) = question.choose(schedule);
        Ok((Broadcast { schedule: choice.schedule, blocks, ..broadcast }, Some(question)))
    }

    /// Any two give the third.
    fn sizes(&self) -> Result<Sizes, String> {
        match (self.size, self.block_size, self.blocks) {
            (Some(_), Some(_), Some(_)) => {
                Err("any two of --size, --block-size and --blocks give the third; drop one".into())
            }
            (_, Some(0), _) => Err("--block-size must be at least 1 byte".into()),
            (Some(bytes), Some(block), None) => {
                Ok((self.size, self.block_size, Some(bytes.div_ceil(block) as u64)))
            }
            (Some(bytes), None, Some(blocks)) if !(1..=bytes.max(1) as u64).contains(&blocks) => {
                Err(format!("{bytes} bytes do not make {blocks} blocks; change --size or --blocks"))
            }
            (Some(bytes), None, Some(blocks)) => {
                Ok((self.size, Some(bytes.div_ceil(blocks as usize).max(1)), self.blocks))
            }
            (None, Some(block), Some(blocks)) => match block.checked_mul(blocks as usize) {
                None => Err("--blocks times --block-size must be less than 16 EiB".into()),
                bytes => Ok((bytes, self.block_size, self.blocks)),
            },
            given => Ok(given),
        }
    }

    fn hosts(&self) -> Result<Option<Hosts>, String> {
        let members = u64::from(self.members);
        match self.hosts.map(u64::from) {
            Some(_) if self.schedule != Schedule::Auto => Err(
                "only auto looks at hosts, and a named schedule runs among all members; drop --schedule or --hosts".into(),
            ),
            Some(hosts) if hosts > members => {
                Err(format!("--hosts {hosts} is more than --members, which counts those of all hosts"))
            }
            hosts => Ok(hosts.map(|hosts| Hosts::new((0..members).map(|rank| rank * hosts / members)))),
        }
    }
}

fn refuse<T>(mistake: String) -> T {
    wrong_call::<Args>("verbcast plan", mistake)
}

pub fn run(args: &Args) -> Result<()> {
    let (broadcast, question) = args.resolve().unwrap_or_else(refuse);
    if let Some(path) = &args.plot {
        plot::check_transfers(&broadcast).unwrap_or_else(refuse);
        plot::transfers(path, &broadcast)?;
    }
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match question {
        Some(question) => question.print(&mut out, args.format)?,
        None => list::print(&mut out, &broadcast, args.format)?,
    }
    Ok(out.flush()?)
}
