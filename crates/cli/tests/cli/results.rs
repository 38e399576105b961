//! What `bench` measures, and how it prints that.

use super::*;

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
