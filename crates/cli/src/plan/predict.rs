//! The cost model's times for a broadcast, as a table or JSON.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use verbcast::plan::{Choice, Cost, Prediction};
use verbcast::{SMALL_BYTES, Schedule};

use super::Format;
use crate::units::{counted, rounded, size_text, time_text};

pub struct Question {
    pub latency: Duration,
    pub bytes_per_s: f64,
    pub bytes: usize,
    pub members: u32,
    /// How many of the members the schedule runs among: all, or one of each host.
    pub parties: u32,
    pub schedule: Schedule,
    pub block_bytes: Option<usize>,
}

#[derive(Serialize)]
struct Row {
    schedule: String,
    block_bytes: usize,
    blocks: u64,
    steps: u64,
    time_us: f64,
    back_to_back_us: f64,
    gbit_s: f64,
}

#[derive(Serialize)]
struct Answer<'a> {
    members: u32,
    bytes: usize,
    #[serde(flatten)]
    chosen: &'a Row,
    predictions: &'a [Row],
}

impl Question {
    fn cost(&self) -> Cost {
        Cost::new(self.latency, self.bytes_per_s)
    }

    /// What the library does under `schedule`, and how many blocks that makes.
    pub fn choose(&self, schedule: Schedule) -> (Choice, u64) {
        let whole = (self.bytes <= SMALL_BYTES).then_some(self.bytes.max(1));
        let block_bytes = self.block_bytes.or(whole);
        let choice = self.cost().choose(schedule, block_bytes, self.parties, self.bytes);
        (choice, self.bytes.div_ceil(choice.block_bytes).max(1) as u64)
    }

    fn row(&self, schedule: Schedule) -> Row {
        let (choice, blocks) = self.choose(schedule);
        let Prediction { alone_s, back_to_back_s } =
            self.cost().predict(choice, self.parties, self.bytes);
        Row {
            schedule: choice.schedule.to_string(),
            block_bytes: choice.block_bytes.min(self.bytes),
            blocks,
            steps: choice.schedule.steps(self.parties, blocks),
            time_us: alone_s * 1e6,
            back_to_back_us: back_to_back_s * 1e6,
            gbit_s: if alone_s > 0.0 { self.bytes as f64 * 8e-9 / alone_s } else { 0.0 },
        }
    }

    /// Prints the time of the named schedule, or of all four and the choice of `auto`.
    pub fn print(&self, out: &mut impl Write, format: Format) -> Result<()> {
        let Self { members, parties, bytes, schedule, .. } = *self;
        let shown = |it: &Schedule| schedule == Schedule::Auto || schedule == *it;
        let rows: Vec<_> = Schedule::ALL.into_iter().filter(shown).map(|it| self.row(it)).collect();
        let chosen = &self.row(schedule);
        if let Format::Json = format {
            let answer = Answer { members, bytes, chosen, predictions: &rows };
            return Ok(writeln!(out, "{}", serde_json::to_string(&answer)?)?);
        }
        writeln!(
            out,
            "{} to {} at {} Gbit/s and {} a step; one copy takes {}",
            size_text(bytes),
            counted(members, "member"),
            rounded(self.bytes_per_s * 8e-9),
            time_text(self.latency.as_secs_f64()),
            time_text(self.latency.as_secs_f64() + bytes as f64 / self.bytes_per_s),
        )?;
        if parties != members {
            writeln!(
                out,
                "The schedules run among {parties} hosts; copies within one are not counted"
            )?;
        }
        writeln!(
            out,
            "schedule    block size   blocks       steps        time     Gbit/s  back to back"
        )?;
        for row in &rows {
            let Row { schedule, blocks, steps, .. } = row;
            let (block, gbit_s) = (size_text(row.block_bytes), rounded(row.gbit_s));
            let [time, each] = [row.time_us, row.back_to_back_us].map(|us| time_text(us / 1e6));
            writeln!(
                out,
                "{schedule:<10} {block:>11} {blocks:>8} {steps:>11} {time:>11} {gbit_s:>10} {each:>13}"
            )?;
        }
        if schedule == Schedule::Auto {
            let block = size_text(chosen.block_bytes);
            writeln!(
                out,
                "auto weighs both times, and chooses {} with blocks of {block}",
                chosen.schedule
            )?;
        }
        Ok(())
    }
}
