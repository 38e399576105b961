//! `verbcast plan`.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};

use serde::Deserialize;
use serde_json::Value;
use verbcast::Schedule;

#[derive(Deserialize)]
struct Listed {
    steps: u64,
    transfers: Vec<Transfer>,
}

#[derive(Deserialize, Debug)]
struct Transfer {
    step: u64,
    from: u32,
    to: u32,
    block: u64,
}

fn command(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_verbcast"));
    command.arg("plan").args(args.split_whitespace());
    command
}

/// Stdout after a success, and stderr after a failure.
fn plan(args: &str, status: i32) -> String {
    let Output { status: ended, stdout, stderr } = command(args).output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(ended.code(), Some(status), "verbcast plan {args}\n{stdout}{stderr}");
    let (shown, other) = if status == 0 { (stdout, stderr) } else { (stderr, stdout) };
    assert_eq!(other, "");
    shown
}

/// Lists a plan, and checks that it brings each block to each member once, from one that has it.
fn listed(flags: &str, members: u32, blocks: u64, root: u32) -> Listed {
    let args = format!("{flags} --members {members} --blocks {blocks} --root {root} --format json");
    let listed: Listed = serde_json::from_str(&plan(&args, 0)).unwrap();
    let mut held_from: HashMap<_, _> = (0..blocks).map(|block| ((root, block), 0)).collect();
    for transfer @ &Transfer { step, from, to, block } in &listed.transfers {
        let is_held = held_from.get(&(from, block)).is_some_and(|&since| since <= step);
        let is_new = held_from.insert((to, block), step + 1).is_none();
        assert!(is_held && is_new && to < members, "{args}: {transfer:?}");
    }
    assert_eq!(held_from.len() as u64, u64::from(members) * blocks, "{args}");
    assert!(listed.transfers.is_sorted_by_key(|transfer| transfer.step), "{args}");
    assert_eq!(listed.steps, listed.transfers.last().map_or(0, |last| last.step + 1), "{args}");
    listed
}

#[test]
fn every_schedule_is_listed_whole_in_its_number_of_steps() {
    let mut random = fastrand::Rng::with_seed(3);
    for schedule in Schedule::ALL.into_iter().chain([Schedule::Auto]) {
        let drawn: Vec<_> = (0..8).map(|_| (random.u32(3..70), random.u64(1..20))).collect();
        for (members, blocks) in [(1, 3), (2, 1), (5, 0)].into_iter().chain(drawn) {
            let flags = format!("--schedule {schedule}");
            let Listed { steps, transfers } =
                listed(&flags, members, blocks, random.u32(..members));
            assert_eq!(steps, schedule.steps(members, blocks));
            let sends: HashSet<_> = transfers.iter().map(|it| (it.step, it.from)).collect();
            assert_eq!(sends.len(), transfers.len());
        }
    }
}

#[test]
fn each_block_enters_each_host_once() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..20 {
        let (members, blocks) = (random.u32(1..40), random.u64(1..9));
        let hosts = random.u32(1..=members);
        let listed = listed(&format!("--hosts {hosts}"), members, blocks, random.u32(..members));
        let host = |rank| rank * hosts / members;
        let crossings = listed.transfers.iter().filter(|it| host(it.from) != host(it.to));
        assert_eq!(crossings.count() as u64, u64::from(hosts - 1) * blocks);
    }
}

#[test]
fn the_table_has_a_line_for_each_transfer() {
    let table = plan("--schedule chain --members 3 --size 5k --block-size 4k --root 2", 0);
    let lines: Vec<_> =
        table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let summary = "chain: 2 blocks, 3 members, 3 steps";
    assert_eq!(lines, ["step from to block", "0 2 0 0", "1 2 0 1", "1 0 1 0", "2 0 1 1", summary]);
}

#[test]
fn a_predicted_time_is_the_steps_times_latency_and_a_blocks_bytes() {
    let link = "--latency 2us --bandwidth 100Gbit --size 64MiB --format json";
    let check = |row: &Value, members| {
        let schedule: Schedule = row["schedule"].as_str().unwrap().parse().unwrap();
        let [blocks, block, steps] =
            ["blocks", "block_bytes", "steps"].map(|field| row[field].as_u64().unwrap());
        assert_eq!((blocks * block, steps), (64 << 20, schedule.steps(members, blocks)));
        let time_us = steps as f64 * (2.0 + block as f64 / 12_500.0);
        assert!((row["time_us"].as_f64().unwrap() / time_us - 1.0).abs() < 1e-9, "{row}");
    };
    let answer =
        |flags| serde_json::from_str::<Value>(&plan(&format!("{flags} {link}"), 0)).unwrap();

    let all = answer("--members 65536");
    let rows = all["predictions"].as_array().unwrap();
    assert_eq!((rows.len(), &all["schedule"]), (4, &Value::from("binomial")));
    rows.iter().chain([&all]).for_each(|row| check(row, 65_536));
    check(&answer("--members 64 --hosts 4"), 4);
    for flags in ["--members 9 --schedule tree --blocks 16", "--members 9 --block-size 4M"] {
        let forced = answer(flags);
        assert_eq!(forced["blocks"], 16);
        check(&forced, 9);
    }
}

#[test]
fn the_table_of_times_names_every_schedule_and_the_choice() {
    for group in ["1 --size 1M", "2 --size 0", "1000 --size 8", "65536 --size 1TiB"] {
        let table = plan(&format!("--latency 0 --bandwidth 200mbit --members {group}"), 0);
        for word in ["\nsequential ", "\nchain ", "\ntree ", "\nbinomial ", " and chooses "] {
            assert!(
                table.contains(word) && !table.contains("NaN") && !table.contains("inf"),
                "{table}"
            );
        }
    }
}

#[test]
fn a_long_list_ends_when_its_reader_does() {
    let mut command = command("--schedule chain --members 65536 --blocks 1500");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let second = BufReader::new(child.stdout.take().unwrap()).lines().nth(1).unwrap().unwrap();
    assert_eq!(second.split_whitespace().collect::<Vec<_>>(), ["0", "0", "1", "0"]);
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}

#[test]
fn the_picture_labels_every_transfer() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plan.svg");
    for (flags, members) in [("--schedule binomial", 7), ("--hosts 3", 12), ("", 1)] {
        let listed = listed(&format!("{flags} --plot {}", path.display()), members, 3, 0);
        let svg = std::fs::read_to_string(&path).unwrap();
        let svg = roxmltree::Document::parse(&svg).unwrap();
        let texts = svg.descendants().filter(|node| node.has_tag_name("text"));
        let texts: Vec<_> =
            texts.map(|node| (node.text().unwrap().trim(), node.attribute("y"))).collect();
        let row = |rank| texts.iter().find(|it| it.0 == format!("member {rank}")).unwrap().1;
        let drawn = texts.windows(2).filter(|pair| pair[1].0.starts_with('←'));
        let drawn = drawn.map(|pair| (format!("{} {}", pair[0].0, pair[1].0), pair[0].1));
        let wanted =
            listed.transfers.iter().map(|it| (format!("{} ←{}", it.block, it.from), row(it.to)));
        assert_eq!(drawn.collect::<Vec<_>>(), wanted.collect::<Vec<_>>());
    }
}

#[test]
fn mistakes_and_plans_past_a_limit_are_refused_with_the_remedy() {
    for (args, remedy) in [
        ("--members 4", "give --blocks"),
        ("--members 4 --blocks 2 --root 4", "from 0 to 3"),
        ("--members 4 --blocks 2 --schedule ring", "chain"),
        ("--members 4 --blocks 2 --hosts 5", "more than --members"),
        ("--members 4 --blocks 2 --hosts 2 --schedule tree", "drop --schedule"),
        ("--members 4 --blocks 2 --plot plan.png", "SVG"),
        ("--members 4 --size 1M --block-size 0", "at least 1 byte"),
        ("--members 4 --size 8 --blocks 9", "do not make 9 blocks"),
        ("--members 4 --size 1M --blocks 2 --block-size 4k", "drop one"),
        ("--members 4 --size 1M --latency 2us", "--bandwidth"),
        ("--members 4 --size 1M --latency 2 --bandwidth 1G", "with its unit"),
        ("--members 4 --latency 2us --bandwidth 1G", "--size"),
        ("--members 65536 --blocks 1000000", "100000000 transfers"),
        ("--members 1000000 --blocks 1", "65536 members"),
        ("--members 129 --blocks 1 --plot plan.svg", "128 members"),
        ("--members 4 --blocks 1000 --plot plan.svg", "512 steps"),
    ] {
        let message = plan(args, 2);
        assert!(message.contains(remedy), "{args}: {message}");
    }
    let message = plan("--members 4 --blocks 2 --plot no-such-folder/plan.svg", 1);
    assert!(message.contains("cannot write no-such-folder/plan.svg"), "{message}");
}
