//! The flags that say what is measured. All members of a run must have the same.

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use verbcast::{parse_seconds, parse_size};

use super::reduction::{Fold, Operator, Type};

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
    /// The fold of all members' vectors, at member 0
    Reduce,
    /// The same, at every member
    Allreduce,
    /// The same, with a share at each member
    ReduceScatter,
    /// Each member's share of a vector, to all
    Allgather,
    /// Waiting for all members
    Barrier,
    /// A sweep of a lagged allreduce: contributing, and reading the sweep before
    Lagged,
    /// Additions by all other members to member 0's accumulator, until they are flushed
    Accumulate,
    /// From the kill of a local member, while all multicast, until the others run again
    Recover,
    /// A superstep in which every member sends the payload to each other
    Mailbox,
}

impl Op {
    /// Whether it is one of the collectives that also have a form in place.
    pub fn has_forms(self) -> bool {
        matches!(self, Self::Reduce | Self::Allreduce | Self::ReduceScatter | Self::Allgather)
    }

    pub fn has_elements(self) -> bool {
        self.has_forms() || matches!(self, Self::Lagged | Self::Accumulate)
    }

    pub fn is_collective(self) -> bool {
        self.has_forms()
            || matches!(self, Self::Broadcast | Self::Barrier | Self::Lagged | Self::Mailbox)
    }

    pub fn folds(self) -> bool {
        self.has_elements() && self != Self::Allgather
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pattern {
    /// Every ordered pair, in rounds of disjoint pairs
    Pairs,
    /// All others to member 0, at once
    Incast,
    /// Every member to every other, at once
    AllToAll,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Buffers {
    /// The node's own buffers, which links use in place
    Registered,
    /// Ordinary memory
    Plain,
}

/// The name by which a value is given on the command line.
pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Sizes(Vec<usize>);

pub fn parse_sizes(list: &str) -> Result<Sizes, verbcast::Error> {
    list.trim()
        .trim_end_matches(',')
        .split(',')
        .map(parse_size)
        .collect::<Result<_, _>>()
        .map(Sizes)
}

fn parse_rate(text: &str) -> Result<f64, String> {
    let rate = text.trim().parse().ok().filter(|rate: &f64| rate.is_finite() && *rate >= 0.0);
    rate.ok_or_else(|| format!("{text:?} is not a number of Gbit/s such as 90 or 0.15"))
}

#[derive(Clone, clap::Args, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Work {
    /// What to time
    #[arg(ignore_case = true)]
    pub op: Op,
    /// Payload sizes; units are powers of 1,024 [default: 8,1KiB,64KiB,1MiB,16MiB; for a pattern 1MiB; for recover 8,64KiB,1MiB]
    #[arg(short, long, value_parser = parse_sizes)]
    pub sizes: Option<Sizes>,
    /// Every power of two from 2 B, or one element, to 8 MiB
    #[arg(short, long, conflicts_with = "sizes")]
    pub all: bool,
    /// The type of the elements [default: f32; for allgather u8]
    #[arg(long = "type", value_name = "TYPE", ignore_case = true)]
    #[serde(rename = "type")]
    pub number: Option<Type>,
    /// How elements are folded; and, or and xor are for integers [default: sum]
    #[arg(long = "op", ignore_case = true)]
    pub operator: Option<Operator>,
    /// Uses one vector as both the input and the output of a reduction or an allgather
    #[arg(long)]
    pub in_place: bool,
    /// Runs the collective in a logged group, with an empty checkpoint before each batch
    #[arg(long)]
    pub logged: bool,
    /// Writes in both directions at once; the bandwidth is their sum
    #[arg(short, long)]
    pub bidirectional: bool,
    /// Times the links of a whole group, and lists the worst (write only)
    #[arg(long, ignore_case = true, conflicts_with_all = ["buffers", "touch", "one_at_a_time"])]
    pub pattern: Option<Pattern>,
    /// What memory the payload lies in
    #[arg(long, default_value = "registered", ignore_case = true)]
    pub buffers: Buffers,
    /// Stores to every cache line of the input and loads every line of the output, in the timed part
    #[arg(long)]
    pub touch: bool,
    /// Times each operation alone, from its start until the last member has the result
    #[arg(long)]
    pub one_at_a_time: bool,
    /// About how long to spend on each size, or on each round of a pattern
    #[arg(short = 'D', long, alias = "duration", value_name = "S", default_value = "1", value_parser = parse_seconds)]
    pub seconds: Duration,
    /// How many operations to time for each size, in place of --seconds
    #[arg(short = 'n', long, value_name = "N", conflicts_with = "seconds", value_parser = clap::value_parser!(u64).range(1..))]
    pub iters: Option<u64>,
    /// Makes every member exit with 1 if a link or a row is slower than this
    #[arg(long, value_name = "X", value_parser = parse_rate)]
    pub min_gbit_s: Option<f64>,
}

impl Work {
    /// Where there are no elements, there are bytes.
    pub fn fold(&self) -> Fold {
        let number = self.number.unwrap_or(if self.op.folds() { Type::F32 } else { Type::U8 });
        Fold { number, operator: self.operator.unwrap_or(Operator::Sum) }
    }

    pub fn sizes(&self) -> Vec<usize> {
        let element = self.fold().element_bytes();
        match &self.sizes {
            Some(Sizes(sizes)) => sizes.clone(),
            None if self.op == Op::Barrier => vec![0],
            None if self.all => (element.ilog2().max(1)..=23).map(|n| 1 << n).collect(),
            None if self.pattern.is_some() => vec![1 << 20],
            None if self.op == Op::Recover => vec![8, 64 << 10, 1 << 20],
            None => vec![element.max(8), 1 << 10, 64 << 10, 1 << 20, 16 << 20],
        }
    }

    /// Whether it runs on one link, without a group.
    pub fn is_bare(&self) -> bool {
        matches!(self.op, Op::Write | Op::Latency) && self.pattern.is_none()
    }

    /// Finds the mistakes that no single flag shows.
    pub fn check(&self, members: usize) -> Result<(), String> {
        let (op, element) = (name(self.op), self.fold().element_bytes());
        let odd_size = self.sizes().into_iter().find(|size| !size.is_multiple_of(element));
        let needs_receiver = matches!(self.op, Op::Multicast | Op::Accumulate | Op::Mailbox);
        Err(if self.op != Op::Write && (self.pattern.is_some() || self.bidirectional) {
            "--pattern and --bidirectional apply to write only".into()
        } else if self.bidirectional && self.pattern.is_some_and(|it| it != Pattern::Pairs) {
            "of the patterns, --bidirectional applies to pairs only".into()
        } else if self.is_bare() && members != 2 {
            format!(
                "write and latency run between 2 members, not {members}; \
                 for a group, use write --pattern pairs"
            )
        } else if self.is_bare() && self.touch {
            "--touch does not apply to write and latency, whose buffers stay with the link".into()
        } else if members == 1 && (needs_receiver || self.pattern.is_some()) {
            format!("{op} needs a receiver; give --members 2 or more")
        } else if self.number.is_some() && !self.op.has_elements() {
            format!("--type applies to the reductions, allgather and accumulate, not to {op}")
        } else if self.operator.is_some() && !self.op.folds() {
            format!("--op applies to the reductions and accumulate, not to {op}")
        } else if self.in_place && !self.op.has_forms() {
            format!("--in-place applies to the reductions and allgather, not to {op}")
        } else if self.logged && !self.op.is_collective() {
            format!("--logged applies to the collectives, lagged and mailbox, not to {op}")
        } else if self.op == Op::Barrier
            && (self.all || self.sizes() != [0] || self.min_gbit_s.is_some())
        {
            "a barrier has no payload; drop --sizes, --all and --min-gbit-s".into()
        } else if let Some(size) = odd_size {
            format!(
                "a size must be whole elements, so here a multiple of {element}, and {size} is not"
            )
        } else {
            return self.fold().check();
        })
    }

    /// Each flag, with its value in words.
    pub fn flags(&self) -> Result<Vec<(String, String)>> {
        let mut fields = serde_json::to_value(self)?;
        fields["seconds"] = self.seconds.as_secs_f64().into();
        fields["type"] = name(self.fold().number).into();
        fields["operator"] = name(self.fold().operator).into();
        let fields = fields.as_object().into_iter().flatten();
        let flag = |field: &str| match field {
            "op" => "OP".into(),
            "operator" => "--op".into(),
            _ => format!("--{field}"),
        };
        let text = |value: &Value| match value {
            Value::Null | Value::Bool(false) => "none".into(),
            Value::Bool(true) => "it".into(),
            value => value.to_string().replace(['"', '[', ']'], ""),
        };
        Ok(fields.map(|(field, value)| (flag(field), text(value))).collect())
    }
}
