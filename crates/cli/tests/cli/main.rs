//! The command, as a user runs it.

mod copy;
mod endings;
mod job;
mod log;
mod manual;
mod recover;
mod reductions;
mod results;
mod tester;
#[cfg(feature = "verbs")]
mod verbs;

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

fn command(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_verbcast"));
    command.args(args.split_whitespace());
    command
}

fn run(args: &str, status: i32) -> (String, String) {
    finish(start(&mut command(args)), status)
}

fn start(command: &mut Command) -> Child {
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Its stdout and stderr.
#[track_caller]
fn finish(child: Child, status: i32) -> (String, String) {
    let Output { status: ended, stdout, stderr } = child.wait_with_output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(ended.code(), Some(status), "{stdout}{stderr}");
    (stdout, stderr)
}

fn rows(json: &str) -> Vec<Value> {
    json.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Runs a benchmark, and checks that it gives one verified row a size, on the expected fabric.
fn bench(args: &str, fabric: &str, sizes: &[u64]) -> Vec<Value> {
    let list: Vec<_> = sizes.iter().map(u64::to_string).collect();
    let (stdout, _) =
        run(&format!("bench {args} --sizes {} --seconds 0.02 --format json", list.join(",")), 0);
    let rows = rows(&stdout);
    assert_eq!(rows.iter().map(|row| row["bytes"].as_u64().unwrap()).collect::<Vec<_>>(), sizes);
    for row in &rows {
        assert!(
            row["verified"] == true
                && row["fabric"] == fabric
                && args.starts_with(row["op"].as_str().unwrap()),
            "{row}"
        );
        let [bytes, time_us, gbit_s] =
            ["bytes", "time_us", "gbit_s"].map(|field| row[field].as_f64().unwrap());
        let bits = if row["bidirectional"] == true { 16.0 } else { 8.0 } * bytes;
        assert!(time_us > 0.0 && (gbit_s * time_us * 1e3 - bits).abs() <= 1e-6 * bytes, "{row}");
        let spread = ["p50_us", "p99_us", "max_us"].map(|field| row[field].as_f64().unwrap());
        assert!(spread[0] > 0.0 && spread.is_sorted() && row["samples"] != 0, "{row}");
        assert!(row["cpu_cores"].as_f64().unwrap() > 0.0, "{row}");
    }
    rows
}

fn every_op(fabric: &str, options: &str) {
    for op in [
        "write",
        "latency",
        "broadcast --members 3",
        "multicast --members 3",
        "allreduce --members 3",
        "reduce --members 3",
        "reduce-scatter --members 3",
        "allgather --members 3",
        "accumulate --members 3",
        "mailbox --members 3",
    ] {
        bench(&format!("{op} --fabric {fabric} {options}"), fabric, &[0, 8, 8196, 300_004]);
    }
    bench(&format!("barrier --members 3 --fabric {fabric} {options}"), fabric, &[0]);
}
