//! Results as a table, JSON lines or CSV.

use std::collections::BTreeSet;
use std::io::{self, Write};

use clap::ValueEnum;
use serde::Serialize;

use super::Op;
use super::reduction::{Operator, Type};
use super::work::name;
use crate::units::{rounded, size_text};

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

/// The result for one size. In JSON it is one line.
pub trait Outcome: Serialize {
    fn table(&self, out: &mut impl Write, first: bool) -> io::Result<()>;
    fn records(&self) -> impl Iterator<Item = impl Serialize>;
    fn verified(&self) -> bool;
    /// What is slower than `gbit_s`, if anything.
    fn slower_than(&self, gbit_s: f64) -> Option<String>;
    /// The bandwidth in each named curve of a plot.
    fn points(&self) -> Vec<(String, f64)>;
}

pub fn print(outcome: &impl Outcome, format: Format, first: bool) -> io::Result<()> {
    let mut text = Vec::new();
    match format {
        Format::Table => outcome.table(&mut text, first)?,
        Format::Json => writeln!(text, "{}", serde_json::to_string(outcome)?)?,
        Format::Csv => {
            let mut csv = csv::WriterBuilder::new().has_headers(first).from_writer(&mut text);
            outcome.records().try_for_each(|record| csv.serialize(record))?;
        }
    }
    io::stdout().write_all(&text)
}

#[derive(Serialize)]
pub struct Row {
    pub op: Op,
    pub fabric: String,
    pub members: usize,
    pub bytes: usize,
    pub schedule: String,
    pub time_us: f64,
    pub gbit_s: f64,
    pub operations: u64,
    pub verified: bool,
    pub block_bytes: Option<usize>,
    pub cpu_cores: f64,
    pub links: usize,
    pub bidirectional: bool,
    #[serde(rename = "type")]
    pub number: Option<Type>,
    pub operator: Option<Operator>,
    pub in_place: bool,
    pub logged: bool,
    pub p50_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
    /// How many single operations those three are of.
    pub samples: usize,
    /// What was timed, for an error.
    #[serde(skip)]
    pub subject: String,
}

impl Outcome for Row {
    fn table(&self, out: &mut impl Write, first: bool) -> io::Result<()> {
        let Self { fabric, members, schedule, time_us, gbit_s, cpu_cores, links, .. } = self;
        if first && self.bidirectional {
            writeln!(out, "Gbit/s is the sum of both directions.")?;
        }
        if let (true, Some(number)) = (first, self.number) {
            let operator = self.operator.map(|it| format!(" {}", name(it))).unwrap_or_default();
            let place = if self.in_place { ", in place" } else { "" };
            writeln!(out, "{}{operator}{place}", name(number))?;
        }
        if first {
            writeln!(
                out,
                "op             fabric    members links      size  schedule       block     time (us)     Gbit/s   p50 (us)   p99 (us)   max (us)  cores  data"
            )?;
        }
        let (op, size, data) = (name(self.op), size_text(self.bytes), data_text(self.verified));
        let block = self.block_bytes.map_or("-".into(), size_text);
        let [p50, p99, max] = [self.p50_us, self.p99_us, self.max_us].map(rounded);
        writeln!(
            out,
            "{op:<14} {fabric:<9} {members:>7} {links:>5} {size:>9}  {schedule:<10} {block:>9} \
             {time_us:>13.3} {gbit_s:>10.3} {p50:>10} {p99:>10} {max:>10} {cpu_cores:>6.2}  {data}"
        )
    }

    fn records(&self) -> impl Iterator<Item = impl Serialize> {
        [self].into_iter()
    }

    fn verified(&self) -> bool {
        self.verified
    }

    fn slower_than(&self, gbit_s: f64) -> Option<String> {
        let (subject, size) = (&self.subject, size_text(self.bytes));
        (self.gbit_s < gbit_s)
            .then(|| format!("{subject} gave {} at {size}", rate_text(self.gbit_s)))
    }

    fn points(&self) -> Vec<(String, f64)> {
        vec![(self.fabric.clone(), self.gbit_s)]
    }
}

pub fn data_text(verified: bool) -> &'static str {
    if verified { "verified" } else { "WRONG" }
}

/// With at least three digits that count.
pub fn rate_text(gbit_s: f64) -> String {
    let decimals = (2.0 - gbit_s.log10().floor()).clamp(1.0, 9.0) as usize;
    format!("{gbit_s:.decimals$} Gbit/s")
}

/// Such as `shm+tcp`.
pub fn fabrics_text(fabrics: BTreeSet<String>) -> String {
    fabrics.into_iter().reduce(|all, next| all + "+" + &next).unwrap_or("none".into())
}
