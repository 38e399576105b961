//! `bench` as a tester of links: a client and a server, and patterns.

use std::collections::{BTreeMap, BTreeSet};

use super::job::Job;
use super::*;

#[test]
fn the_clients_flags_rule_and_both_ends_print() {
    for (server, client) in [("write", "write -b"), ("write -s 1", "latency")] {
        let job = Job::new();
        let port = job.address.port();
        let client = format!("{client} localhost -p {port} --size 20000 -n 12 --format json");
        let server = format!("{server} --listen 127.0.0.1 --port {port} --format json");
        let ends = [&client, &server].map(|args| start(&mut job.bench(args)));
        let [first, second] = ends.map(|end| rows(&finish(end, 0).0));
        let row = &first[0];
        assert!(first == second && client.starts_with(row["op"].as_str().unwrap()), "{second:?}");
        assert!(row["bytes"] == 20_000 && row["operations"] == 12 && row["verified"] == true);
        assert_eq!(row["bidirectional"], client.contains("-b"));
    }
}

#[test]
fn either_ends_limit_fails_both_and_names_the_link() {
    for (server, client) in [("--min-gbit-s 1e6", ""), ("", "--min-gbit-s 1e6")] {
        let job = Job::new();
        let server = format!("write --listen {} {server}", job.address);
        let client = format!("write {} -s 8 -n 1 {client}", job.address);
        for end in [server, client].map(|args| start(&mut job.bench(&args))) {
            let (stdout, stderr) = finish(end, 1);
            assert!(stdout.contains("verified") && stderr.contains("the link from"), "{stderr}");
        }
    }
}

#[test]
fn a_server_without_a_key_says_how_to_make_one() {
    let mut server = command("bench write --listen --join-timeout 1");
    server.env_remove("VERBCAST_KEY").env("XDG_CONFIG_HOME", "/nonexistent");
    assert!(finish(start(&mut server), 1).1.contains("`verbcast key`"));
}

#[test]
fn both_directions_at_once_are_verified_and_summed() {
    for fabric in ["shm", "tcp"] {
        let rows = bench(&format!("write -b --fabric {fabric}"), fabric, &[0, 8, 3 << 20]);
        assert_eq!(rows[0]["bidirectional"], true);
    }
    assert!(run("bench write -b -s 8 -n 1", 0).0.contains("sum of both directions"));
}

#[test]
fn all_sizes_are_those_of_perftest() {
    let rows = rows(&run("bench write -a -n 3 --format json", 0).0);
    assert!(rows.iter().map(|row| row["bytes"].as_u64().unwrap()).eq((1..=23).map(|n| 1 << n)));
    assert!(rows.iter().all(|row| row["operations"] == 3));
}

#[test]
fn each_pattern_times_its_links_and_lists_the_slowest_first() {
    for (pattern, links) in [
        ("pairs --members 5", 20),
        ("pairs -b --members 4 --fabric tcp", 12),
        ("incast --members 4", 3),
        ("all-to-all --members 4", 12),
    ] {
        let args = format!("bench write --pattern {pattern} -s 0,8,100k -D 0.005 --format json");
        let reports = rows(&run(&args, 0).0);
        assert_eq!(reports.len(), 3);
        for report in reports {
            let flows = report["flows"].as_array().unwrap();
            let ends = flows.iter().map(|flow| (flow["from"].as_u64(), flow["to"].as_u64()));
            assert_eq!((ends.collect::<BTreeSet<_>>().len(), flows.len()), (links, links));
            assert!(flows.iter().map(|flow| flow["gbit_s"].as_f64().unwrap()).is_sorted());
            assert!(report["verified"] == true && report["slowest_gbit_s"] == flows[0]["gbit_s"]);
        }
    }
}

#[test]
fn a_pattern_has_a_line_of_csv_for_each_link() {
    let (text, _) =
        run("bench write --pattern pairs --members 3 --fabric tcp -s 8,9k -n 4 --format csv", 0);
    let records: Vec<BTreeMap<String, String>> =
        csv::Reader::from_reader(text.as_bytes()).deserialize().map(Result::unwrap).collect();
    let host = rustix::system::uname().nodename().to_str().unwrap().to_owned();
    assert_eq!(records.len(), 12);
    assert!(records.iter().all(|it| it["operations"] == "4" && it["to_host"] == host), "{text}");
    assert!(records.iter().all(|it| it["from_device"] == "lo" && !it["to_mtu"].is_empty()));
}

#[test]
fn a_slow_link_fails_every_member_by_name() {
    let outputs = Job::run(&["write --pattern pairs -s 8 -n 1 --min-gbit-s 1e6"; 3], 1);
    let worst = outputs[0].0.lines().find_map(|line| line.strip_prefix("  rank ")).unwrap();
    let from = format!("the link from rank {} (", &worst[..1]);
    for (_, stderr) in &outputs {
        assert!(stderr.contains(&from) && stderr.contains("slow links: 6 of 6"), "{outputs:?}");
    }
}
