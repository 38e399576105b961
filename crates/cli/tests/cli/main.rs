//! The command, as a user runs it.

mod copy;
mod job;
mod log;
mod manual;
mod recover;
mod reductions;
mod tester;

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

#[test]
fn every_op_is_verified_on_shared_memory() {
    every_op("shm", "");
    every_op("shm", "--buffers plain --one-at-a-time");
}

#[test]
fn every_op_is_verified_on_tcp() {
    every_op("tcp", "");
}

#[test]
fn touching_keeps_the_data() {
    for op in [
        "broadcast",
        "multicast",
        "multicast --buffers plain",
        "allreduce",
        "accumulate",
        "mailbox",
    ] {
        bench(&format!("{op} --touch"), "shm", &[4, 100_000]);
    }
}

#[test]
fn every_schedule_runs_and_is_named() {
    for schedule in ["sequential", "chain", "tree", "binomial"] {
        let rows = bench(
            &format!("multicast --members 5 --schedule {schedule} --block-size 4k"),
            "shm",
            &[100_003],
        );
        assert!(rows[0]["schedule"] == schedule && rows[0]["members"] == 5);
        assert_eq!(rows[0]["block_bytes"], 4096);
    }
}

#[test]
fn tables_and_csv_have_a_heading_and_a_row_a_size() {
    let (table, _) = run("bench multicast --members 4 --sizes 0,1,64KiB,1000003 -D 0.01", 0);
    let rows: Vec<_> = table.lines().skip(1).collect();
    assert!(
        rows.len() == 4
            && rows.iter().all(|row| row.ends_with("verified"))
            && rows[2].contains("64 KiB"),
        "{table}"
    );
    let (csv, _) = run("bench broadcast -s 1.5k, -D 0.01 --format csv", 0);
    let rows: Vec<Vec<_>> = csv.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(
        (rows.len(), rows[0][3], rows[1][3], rows[1].len()),
        (2, "bytes", "1536", rows[0].len())
    );
}

#[test]
fn a_plot_is_drawn_and_an_unwritable_one_is_refused_before_measuring() {
    let path = format!("{}/bench-{}.svg", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    for (op, title, curve) in [
        ("multicast", "multicast, 3 members", "shm"),
        ("write --pattern incast", "write incast, 3 members", "slowest link"),
    ] {
        let mut bench = command(&format!("bench {op} --members 3 -s 8,64k -n 2 --plot"));
        finish(start(bench.arg(&path)), 0);
        let svg = std::fs::read_to_string(&path).unwrap();
        assert!([title, curve, "<polyline"].iter().all(|part| svg.contains(part)), "{svg}");
    }
    std::fs::remove_file(&path).unwrap();
    let (stdout, stderr) = run("bench write --plot /nonexistent/plot.svg", 1);
    assert!(stdout.is_empty() && stderr.contains("cannot write /nonexistent"), "{stderr}");
}

#[test]
fn a_wrong_call_exits_with_2_and_names_the_mistake() {
    let mistakes = [
        ("bench gather", "possible values"),
        ("bench write --members 3", "2 members"),
        ("bench multicast --members 0", "--members"),
        ("bench multicast --sizes lots", "not a size"),
        ("bench write -s 4 KiB", "without spaces"),
        ("bench multicast -s 4k 8k", "without spaces"),
        ("bench multicast --schedule ring", "binomial"),
        ("bench multicast --block-size 0", "1 byte"),
        ("bench multicast --heartbeat-timeout 0.1", "at least 0.5 s"),
        ("bench allreduce --sizes 6", "multiple of 4"),
        ("bench reduce --type f64 --op minloc --sizes 8", "multiple of 16"),
        (
            "bench reduce --op xor",
            "f32 takes sum, product, min, max, minloc, maxloc, and xor takes u8, u16",
        ),
        ("bench allreduce --type f128", "bf16"),
        ("bench broadcast --type u8", "not to broadcast"),
        ("bench allgather --op max", "not to allgather"),
        ("bench accumulate --in-place", "not to accumulate"),
        ("bench accumulate --members 1", "needs a receiver"),
        ("bench barrier -s 8", "no payload"),
        ("bench write -d rxe0 --fabric tcp", "imply --fabric verbs"),
        ("bench broadcast --rank 0 --size 64KiB", "--sizes 64KiB"),
        ("bench broadcast --size 4 --sizes 8", "without --rank"),
        ("bench broadcast --size 4 --rendezvous 127.0.0.1:1", "without --rank"),
        ("bench broadcast --rank 2 --size 2", "out of range"),
        ("bench broadcast --rank 0 --members 2", "cannot be used with"),
        ("bench broadcast --listen", "write or latency"),
        ("bench broadcast 127.0.0.1", "write or latency"),
        ("bench write --listen 127.0.0.1/8", "IP address"),
        ("bench write 127.0.0.1 --listen", "drop HOST"),
        ("bench write 127.0.0.1:x", "host and a port"),
        ("bench write -p 7400", "HOST or --listen"),
        ("bench latency -b", "write only"),
        ("bench broadcast --pattern pairs", "write only"),
        ("bench write --pattern incast -b", "pairs only"),
        ("bench write --pattern pairs --members 1", "needs a receiver"),
        ("bench write --min-gbit-s nan", "number of Gbit/s"),
        ("bench write -n 5 -D 1", "cannot be used with"),
        ("bench broadcast --ports 9-1", "--ports"),
        ("bench write -q 2", "unexpected argument"),
    ];
    for (args, expected) in mistakes {
        let (stdout, stderr) = run(args, 2);
        assert!(stdout.is_empty() && stderr.contains(expected), "{args}: {stderr}");
    }
}

#[test]
fn a_failure_exits_with_1_and_is_said_once() {
    for (args, expected) in [
        ("bench multicast --members 4 -d absent0", "cannot use verbs"),
        ("bench broadcast -s 900000GiB", "cannot allocate"),
        ("bench multicast -s 900000GiB", "cannot allocate"),
    ] {
        let (_, stderr) = run(args, 1);
        assert!(stderr.lines().count() == 1 && stderr.contains(expected), "{stderr}");
    }
}

#[test]
fn a_bad_variable_is_a_wrong_call() {
    for (name, value, expected) in [
        ("FABRIC", "foo", "auto"),
        ("BLOCK_SIZE", "0", "1 byte"),
        ("GID_INDEX", "-1", "VERBCAST_GID_INDEX: \"-1\" is not a whole number"),
        ("IB_PORT", "256", "256 is too large"),
        ("HEARTBEAT_TIMEOUT", "400ms", "is 400ms, and must be at least 0.5 s"),
    ] {
        let output =
            command("bench multicast").env(format!("VERBCAST_{name}"), value).output().unwrap();
        assert!(
            output.status.code() == Some(2)
                && String::from_utf8_lossy(&output.stderr).contains(expected),
            "{output:?}"
        );
    }
}

#[test]
fn a_low_limit_is_one_error_that_says_what_to_raise() {
    for (limit, value) in [("-f", 10_000), ("-n", 5), ("-n", 9), ("-n", 30)] {
        let script = format!(r#"ulimit {limit} {value}; exec "$0" bench broadcast -s 64MiB"#);
        let mut shell = Command::new("sh");
        let (_, stderr) =
            finish(start(shell.args(["-c", &script, env!("CARGO_BIN_EXE_verbcast")])), 1);
        let advises = stderr.contains(&format!("raise `ulimit {limit}`"));
        assert!(advises && stderr.lines().count() == 1, "{limit} {value}: {stderr}");
        assert!(!stderr.contains("VERBCAST_RENDEZVOUS"), "{stderr}");
    }
}

#[test]
fn rust_log_selects_plain_lines_on_stderr() {
    let logs = |level| finish(start(command("bench barrier -n 1").env("RUST_LOG", level)), 0).1;
    assert_eq!(logs(""), "");
    let lines = logs("info, verbcast::link=debug");
    assert!(
        lines.contains("INFO verbcast::group: group formed") && lines.contains("linked"),
        "{lines}"
    );
    assert!(!lines.contains("verbcast::operation"), "{lines}");
    assert!(logs("trace").contains("collective{"));
    assert!(logs("verbcast=loud").starts_with("warning: RUST_LOG"));
}

/// A benchmark that has printed its first row and would go on for minutes, and its members.
fn long_run() -> (Child, Vec<Pid>) {
    let mut command = command(&format!(
        "bench multicast --members 3 -D 0.1 --format json -s 8{}",
        ",8".repeat(3000)
    ));
    let mut child = start(&mut command);
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let members: Vec<_> = children(Pid::from_child(&child)).flat_map(children).collect();
    assert_eq!(members.len(), 3);
    (child, members)
}

fn children(parent: Pid) -> impl Iterator<Item = Pid> {
    let stats = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| std::fs::read_to_string(entry.ok()?.path().join("stat")).ok());
    let pid = |text: &str| Pid::from_raw(text.parse().ok()?);
    stats.filter_map(move |stat| {
        let theirs = pid(stat.rsplit(") ").next()?.split(' ').nth(1)?)?;
        pid(stat.split(' ').next()?).filter(|_| theirs == parent)
    })
}

/// Members share the command's stderr, so its end means that none of them is left.
fn end_of(mut child: Child) -> (Option<i32>, String) {
    let mut stderr = String::new();
    child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
    (child.wait().unwrap().code(), stderr)
}

#[test]
fn no_member_is_left_behind_however_a_run_ends() {
    let (child, members) = long_run();
    kill_process(members[1], Signal::KILL).unwrap();
    let (status, stderr) = end_of(child);
    assert!(status == Some(1) && stderr.matches("error:").count() == 1, "{stderr}");

    let (mut child, _) = long_run();
    child.kill().unwrap();
    assert_eq!(end_of(child).0, None);

    let (mut child, _) = long_run();
    drop(child.stdout.take());
    assert_eq!(end_of(child), (Some(0), String::new()));
}

#[cfg(feature = "verbs")]
mod verbs {
    use super::*;

    #[test]
    fn devices_gives_a_choice_or_says_what_to_do() {
        let survey: Value = serde_json::from_str(&run("devices --format json", 0).0).unwrap();
        assert!(survey["chosen"].is_object() || survey["advice"][0].is_string(), "{survey}");
        assert!(run("devices", 0).0.contains("memlock limit: "));
    }

    #[test]
    #[ignore = "needs an RDMA device: run scripts/test"]
    fn on_rxe_devices_shows_the_port_and_a_bad_name_lists_the_good_ones() {
        let (table, _) = run("devices -d rxe0", 0);
        assert!(
            table.contains("rxe0 port 1: active, Ethernet, MTU") && table.contains("(preferred)"),
            "{table}"
        );
        assert!(table.contains("chosen: rxe0 port 1, GID "), "{table}");
        for args in ["devices -d mlx9", "bench write -d mlx9"] {
            let (_, stderr) = run(args, 1);
            assert!(stderr.contains("mlx9") && stderr.contains("rxe0"), "{stderr}");
        }
    }

    #[test]
    #[ignore = "needs an RDMA device: run scripts/test"]
    fn on_rxe_every_op_is_verified() {
        every_op("verbs", "-d rxe0");
        bench("write -b -d rxe0", "verbs", &[8, 300_004]);
    }

    #[test]
    #[ignore = "needs an RDMA device: run scripts/test"]
    fn on_rxe_a_pattern_names_device_gid_mtu_and_counters() {
        let (json, _) = run("bench write --pattern pairs -d rxe0 -s 64k -n 2 --format json", 0);
        let end = &rows(&json)[0]["flows"][0]["sender"];
        assert!(end["device"] == "rxe0" && end["port"] == 1 && end["gid"].is_string(), "{end}");
        assert!(end["mtu"].is_u64() && end["counters"]["completer_retry_err"].is_u64(), "{end}");
    }

    #[test]
    #[ignore = "needs an RDMA device: run scripts/test"]
    fn on_rxe_the_payload_crosses_the_device() {
        let packets = || {
            let counter =
                std::fs::read_to_string("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts");
            counter.unwrap().trim().parse::<u64>().unwrap()
        };
        let before = packets();
        let rows = bench("multicast -d rxe0 --members 5 --schedule binomial", "verbs", &[1 << 20]);
        // Four receivers, and at most 4,096 bytes a packet.
        assert!(packets() - before >= rows[0]["operations"].as_u64().unwrap() * 4 * 256);
    }
}
