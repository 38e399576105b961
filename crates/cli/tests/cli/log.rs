//! `verbcast log`, and `bench --logged`.

use std::fs;

use serde_json::json;

use crate::{bench, command, finish, rows, run, start};

const FIXTURE: &[u8] = include_bytes!("../../../verbcast/tests/api/version-1.log");

#[track_caller]
fn list(bytes: &[u8], options: &str, status: i32) -> (String, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    finish(start(command(&format!("log {options}")).arg(file.path())), status)
}

#[test]
fn the_table_and_json_list_every_entry() {
    let (table, rows) = (list(FIXTURE, "", 0).0, rows(&list(FIXTURE, "--format JSON", 0).0));
    let lines = Vec::from_iter(table.lines().map(|line| Vec::from_iter(line.split_whitespace())));
    assert_eq!(lines[0].join(" "), "rank 1 of 2 at the start of region 2, with 8 entries");
    assert_eq!(lines[1], ["group", "index", "region", "op", "bytes", "root", "sent", "result"]);
    assert_eq!(lines[2], ["0", "0", "-", "allgather", "48", "-", "0", "48"]);
    assert_eq!(lines[6], ["0", "4", "1", "reduce", "8", "0", "8", "0"]);
    let ops = "allgather allgather reduce allreduce reduce allreduce mailbox mailbox";
    assert!(lines[2..].iter().map(|line| line[3]).eq(ops.split(' ')));
    assert!(rows.iter().map(|row| &row["op"]).eq(ops.split(' ')));
    let reduce = json!({
        "group": "0", "index": 4, "region": 1, "op": "reduce", "bytes": 8, "root": 0,
        "fold": rows[5]["fold"], "sent_bytes": 8, "result_bytes": 0,
    });
    assert_eq!(rows[4], reduce);
}

#[test]
fn a_log_is_found_within_a_checkpoint() {
    let checkpoint = [&[7; 2048], FIXTURE, b"the state"].concat();
    assert_eq!(list(&checkpoint, "--offset 2KiB", 0), list(FIXTURE, "", 0));
    assert!(list(&checkpoint, "", 1).1.contains("not the start of a verbcast log"));
}

#[test]
fn a_log_that_is_torn_damaged_or_newer_is_refused_and_nothing_is_listed() {
    let with = |at: usize| [&FIXTURE[..at], &[FIXTURE[at] + 1], &FIXTURE[at + 1..]].concat();
    for (bytes, says) in [
        (Vec::new(), "ends too soon"),
        (FIXTURE[..FIXTURE.len() - 1].into(), "ends too soon"),
        (with(20), "a checksum is wrong"),
        (with(8), "format version 2"),
    ] {
        let (stdout, stderr) = list(&bytes, "", 1);
        assert!(stdout.is_empty() && stderr.contains(says), "{stderr}");
    }
    assert!(run("log no-such-file", 1).1.contains("cannot read \"no-such-file\""));
}

#[test]
fn bench_verifies_every_collective_in_a_logged_group_and_refuses_the_rest() {
    for op in [
        "broadcast",
        "reduce",
        "allreduce --in-place",
        "reduce-scatter --buffers plain",
        "allgather",
        "lagged",
        "mailbox",
    ] {
        let rows =
            bench(&format!("{op} --logged --log-size 1MiB --members 3"), "shm", &[8, 100_004]);
        assert!(rows.iter().all(|row| row["logged"] == true));
    }
    assert!(run("bench multicast --logged", 2).1.contains("--logged applies to the collectives"));
}
