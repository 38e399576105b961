//! Wrong calls, failures and signals: the status, what is said, and what is left behind.

use super::*;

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
