//! `verbcast log`: the entries of a stored replay log.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;
use verbcast::{Kind, Log, LogEntry};

use crate::format::Format;

#[derive(clap::Args)]
pub struct Args {
    /// A log, or a checkpoint that holds one
    file: PathBuf,
    /// Where in the file the log starts
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = verbcast::parse_size)]
    offset: usize,
    /// `json` prints one object for each entry
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
}

fn read(args: &Args) -> io::Result<Log> {
    let mut file = BufReader::new(File::open(&args.file)?);
    // Read and not sought, so that the file may be a pipe.
    io::copy(&mut file.by_ref().take(args.offset as u64), &mut io::sink())?;
    Log::read_from(file)
}

fn name(kind: Kind) -> &'static str {
    match kind {
        Kind::Barrier | Kind::Join => "barrier",
        Kind::Broadcast => "broadcast",
        Kind::Allreduce => "allreduce",
        Kind::Reduce => "reduce",
        Kind::ReduceScatter => "reduce-scatter",
        Kind::Allgather => "allgather",
        Kind::Exchange => "mailbox",
    }
}

pub fn run(args: &Args) -> Result<()> {
    let log = read(args).with_context(|| format!("cannot read {:?}", args.file))?;
    let mut out = BufWriter::new(io::stdout().lock());
    let row = |cells: [&dyn ToString; 8]| {
        let [group, index, region, op, bytes, root, sent, result] = cells.map(ToString::to_string);
        format!(
            "{group:>20} {index:>8} {region:>8}  {op:<14} {bytes:>10} {root:>5} {sent:>10} {result:>10}"
        )
    };
    if args.format == Format::Table {
        let (rank, size, region, count) =
            (log.rank(), log.size(), log.region(), log.entries().count());
        writeln!(
            out,
            "rank {rank} of {size} at the start of region {region}, with {count} entries"
        )?;
        writeln!(
            out,
            "{}",
            row([&"group", &"index", &"region", &"op", &"bytes", &"root", &"sent", &"result"])
        )?;
    }
    for LogEntry { group, index, region, kind, len, root, fold, sent, result, .. } in log.entries()
    {
        let (op, root, sent, result) =
            (name(kind), root.map(|it| u64::from(it.0)), sent.len(), result.len());
        if args.format == Format::Table {
            let [region, root] =
                [region, root].map(|it| it.map_or("-".into(), |it| it.to_string()));
            writeln!(out, "{}", row([&group, &index, &region, &op, &len, &root, &sent, &result]))?;
        } else {
            // As text, since many readers of JSON round numbers past 2^53.
            let entry = json!({
                "group": group.to_string(), "index": index, "region": region, "op": op, "bytes": len,
                "root": root, "fold": fold, "sent_bytes": sent, "result_bytes": result,
            });
            writeln!(out, "{entry}")?;
        }
    }
    Ok(out.flush()?)
}
