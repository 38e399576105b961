//! The command on an RDMA device.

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
