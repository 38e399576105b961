//! A broadcast's transfers, as a table or JSON.

use std::io::Write;

use anyhow::Result;

use super::{Broadcast, Format, Transfer};
use crate::units::counted;

const MAX_MEMBERS: u32 = 65_536;
/// Some gigabytes of text.
const MAX_TRANSFERS: u128 = 100_000_000;

pub fn check(broadcast: &Broadcast) -> Result<(), String> {
    let members = broadcast.members;
    let transfers = u128::from(members - 1) * u128::from(broadcast.blocks);
    if members <= MAX_MEMBERS && transfers <= MAX_TRANSFERS {
        return Ok(());
    }
    Err(format!(
        "a list holds at most {MAX_MEMBERS} members and {MAX_TRANSFERS} transfers, and this plan \
         has {members} and {transfers}; give fewer --members or --blocks, or give --latency, \
         --bandwidth and --size for its steps and time alone"
    ))
}

pub fn print(out: &mut impl Write, broadcast: &Broadcast, format: Format) -> Result<()> {
    // Within hosts the steps are known only at the end.
    let known = (broadcast.parties() == broadcast.members).then(|| broadcast.outer_steps());
    match (format, known) {
        (Format::Table, _) => writeln!(out, "    step    from      to    block")?,
        (Format::Json, Some(steps)) => write!(out, "{{\"steps\": {steps}, \"transfers\": [")?,
        (Format::Json, None) => write!(out, "{{\"transfers\": [")?,
    }
    let mut steps = 0;
    for Transfer { step, from, to, block } in broadcast.transfers() {
        let comma = if steps == 0 { "" } else { "," };
        match format {
            Format::Table => writeln!(out, "{step:>8} {from:>7} {to:>7} {block:>8}")?,
            Format::Json => write!(
                out,
                "{comma}\n{{\"step\": {step}, \"from\": {from}, \"to\": {to}, \"block\": {block}}}"
            )?,
        }
        steps = step + 1;
    }
    match (format, known) {
        (Format::Table, _) => writeln!(out, "{broadcast}, {}", counted(steps, "step"))?,
        (Format::Json, Some(_)) => writeln!(out, "\n]}}")?,
        (Format::Json, None) => writeln!(out, "\n], \"steps\": {steps}}}")?,
    }
    Ok(())
}
