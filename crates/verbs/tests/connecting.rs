//! Choosing ports and GIDs, and connecting, on networks that SoftRoCE cannot show.

mod common;

use std::time::Duration;

use common::*;
use verbcast_verbs::fake::{Config, Fake, Path, PortConfig, Transport};
use verbcast_verbs::*;

/// Connects `fake0` to `fake1`, sends a message, and returns the path of `fake0`.
fn path_between(ports: [PortConfig; 2], connect: ConnectOptions) -> Path {
    let mut path = None;
    on_fake(Config::with_ports(ports), |fake| {
        let (a, b) = (open(fake, 0), open(fake, 1));
        let (sender, receiver) = connected(&a, &b, &QueuePairOptions { connect, ..depths(1, 1) });
        path = Some(fake.path(sender.endpoint().qp_number));
        assert_delivers((&a, sender), (&b, receiver));
    });
    path.unwrap()
}

fn assert_delivers((a, mut sender): (&Device, QueuePair), (b, mut receiver): (&Device, QueuePair)) {
    receiver.receive(Buffer::new(b, 2).unwrap()).unwrap();
    sender.send(filled(a, b"hi")).unwrap();
    assert!(matches!(next(&mut sender), Completion::Sent(_)));
    assert!(
        matches!(next(&mut receiver), Completion::Received { buffer: Some(b), .. } if *b == *b"hi")
    );
}

fn two_roce_ports() -> [PortConfig; 2] {
    [PortConfig::roce(1), PortConfig::roce(2)]
}

fn open_error(config: Config, device: Option<&str>, port: Option<u8>) -> String {
    Fake::new(config).library().open(device, port).unwrap_err().to_string()
}

#[test]
fn roce_is_routed_by_gid_even_if_it_reports_a_lid() {
    let path = path_between(two_roce_ports(), Default::default());
    assert_eq!((path.dlid, path.sgid_index), (0, 5));
    assert_eq!(path.dgid.unwrap().to_string(), "::ffff:192.0.2.2");
}

#[test]
fn infiniband_has_a_grh_only_across_subnets_or_where_required() {
    let port = PortConfig::infiniband;
    let strict = |lid| PortConfig { grh_required: true, ..port(0, lid) };
    for (ports, global) in [
        ([port(0, 1), port(0, 2)], false),
        ([port(0, 1), port(1, 2)], true),
        ([strict(1), port(0, 2)], true),
        ([port(0, 1), strict(2)], true),
    ] {
        let path = path_between(ports, Default::default());
        assert_eq!((path.dlid, path.dgid.is_some()), (2, global));
    }
}

#[test]
fn gids_are_preferred_by_version_and_then_by_reach() {
    let addresses = ["::ffff:192.0.2.1", "2001:db8::1", "fe80::1"];
    let best_first = [GidKind::RoceV2, GidKind::RoceV1]
        .into_iter()
        .flat_map(|kind| addresses.map(|address| (kind, Gid(address.parse().unwrap()))))
        .zip([200, 90, 31, 30, 4, 1])
        .map(|((kind, gid), index)| GidEntry { index, gid, kind })
        .collect::<Vec<_>>();
    for first in 0..best_first.len() {
        let mut gids = best_first[first..].to_vec();
        gids.push(GidEntry { index: 0, gid: Gid("::".parse().unwrap()), kind: GidKind::RoceV2 });
        let fake = Fake::new(Config::with_ports([PortConfig { gids, ..PortConfig::roce(1) }]));
        let port = &fake.library().devices().unwrap()[0].ports[0];
        assert_eq!(port.gids, best_first[first..]);
        assert_eq!(port.preferred_gid, Some(best_first[first]));
    }
}

#[test]
fn a_long_gid_table_is_read_whole() {
    let mut port = PortConfig::roce(1);
    port.gids = (0..=255).map(|index| GidEntry { index, ..port.gids[0] }).collect();
    assert_eq!(
        open(&Fake::new(Config::with_ports([port])), 0).query_port().unwrap().gids.len(),
        256
    );
}

#[test]
fn a_gid_that_moves_is_found_again_and_one_that_leaves_is_reported() {
    on_fake(Config::with_ports(two_roce_ports()), |fake| {
        let (a, b) = (open(fake, 0), open(fake, 1));
        let [mut sender, mut late, mut receiver] =
            [&a, &a, &b].map(|device| QueuePair::new(device, &depths(1, 1)).unwrap());
        fake.change_port(0, 1, |port| port.gids.iter_mut().for_each(|entry| entry.index += 1));
        sender.connect(&receiver.endpoint()).unwrap();
        receiver.connect(&sender.endpoint()).unwrap();
        assert_eq!(fake.path(sender.endpoint().qp_number).sgid_index, 6);
        let peer = receiver.endpoint();
        assert_delivers((&a, sender), (&b, receiver));

        fake.change_port(0, 1, |port| port.gids.truncate(2));
        assert!(matches!(late.connect(&peer), Err(Error::NoGid { .. })));
    });
}

#[test]
fn options_reach_the_device() {
    let options = ConnectOptions {
        gid_index: Some(1),
        service_level: 3,
        traffic_class: 106,
        pkey_index: 2,
        timeout: Duration::from_millis(60),
        retries: 4,
        rnr_retries: 0,
    };
    let path = path_between(two_roce_ports(), options);
    assert_eq!((path.sgid_index, path.sl, path.traffic_class, path.pkey_index), (1, 3, 106, 2));
    assert_eq!((path.timeout, path.retry_cnt, path.rnr_retry), (14, 4, 0));
}

#[test]
fn timeouts_and_retries_are_finite() {
    let path = path_between(two_roce_ports(), Default::default());
    assert_eq!((path.timeout, path.retry_cnt, path.rnr_retry), (18, 6, 6));
    for (timeout, code) in [(Duration::ZERO, 1), (Duration::MAX, 31)] {
        let options = ConnectOptions { timeout, ..Default::default() };
        assert_eq!(path_between(two_roce_ports(), options).timeout, code);
    }
}

#[test]
fn bad_options_are_refused_with_the_choices() {
    on_fake(Config::default(), |fake| {
        let refusal = |change: fn(&mut QueuePairOptions)| {
            let mut options = QueuePairOptions::default();
            change(&mut options);
            QueuePair::new(&open(fake, 0), &options).unwrap_err().to_string()
        };
        assert!(refusal(|o| o.connect.retries = 7).contains("from 0 to 6"));
        assert!(refusal(|o| o.connect.rnr_retries = 7).contains("from 0 to 6"));
        assert!(refusal(|o| o.connect.service_level = 16).contains("from 0 to 15"));
        assert!(
            refusal(|o| o.connect.gid_index = Some(2)).contains("5 (::ffff:192.0.2.1, RoCE v2)")
        );
        assert!(refusal(|o| o.send_depth = 0).contains("from 1 to 32767"));
        assert!(refusal(|o| o.receive_depth = u32::MAX).contains("capacity"));
    });
}

#[test]
fn the_path_mtu_is_the_smaller_one() {
    for (here, there) in [(1024, 4096), (4096, 1024)] {
        let [mut a, mut b] = two_roce_ports();
        (a.mtu_bytes, b.mtu_bytes) = (here, there);
        assert_eq!(path_between([a, b], Default::default()).mtu_bytes, 1024);
    }
}

#[test]
fn no_more_reads_are_allowed_than_the_peer_serves() {
    on_fake(Config::default(), |fake| {
        let device = open(fake, 0);
        let mut pair = QueuePair::new(&device, &depths(1, 1)).unwrap();
        assert_eq!(pair.endpoint().max_reads, 16);
        pair.connect(&Endpoint { max_reads: 0, ..pair.endpoint() }).unwrap();
        assert_eq!(fake.path(pair.endpoint().qp_number).max_rd_atomic, 0);
        let anywhere = RemoteRange { addr: 0, len: 8, rkey: 0 };
        let refused = pair.read(Buffer::new(&device, 8).unwrap(), anywhere).unwrap_err();
        assert_eq!(refused.error, PostError::Unsupported);
        assert_eq!(pair.fetch_add(anywhere, 1), Err(PostError::Unsupported));
    });
}

#[test]
fn a_device_without_atomics_refuses_them_and_still_reads() {
    let mut config = Config::default();
    config.devices[0].atomics = false;
    on_fake(config, |fake| {
        let device = open(fake, 0);
        let (mut pair, _peer) = connected(&device, &device, &depths(4, 0));
        let word = filled(&device, &pattern(8)).expose_fully().unwrap();
        assert!(!device.has_atomics());
        assert_eq!(pair.compare_swap(word.remote(), 0, 1), Err(PostError::Unsupported));
        pair.read(Buffer::new(&device, 8).unwrap(), word.remote()).unwrap();
        assert_eq!(fetches::bytes_of(next(&mut pair)), pattern(8));
    });
}

#[test]
fn long_reads_are_split() {
    let port = PortConfig { max_message_bytes: 1000, ..PortConfig::roce(1) };
    on_fake(Config::with_ports([port]), |fake| {
        let device = open(fake, 0);
        let (mut reader, _peer) = connected(&device, &device, &depths(16, 0));
        let source = filled(&device, &pattern(3001)).publish().unwrap();
        reader.read(Buffer::new(&device, 3001).unwrap(), source.remote()).unwrap();
        assert_eq!(fetches::bytes_of(next(&mut reader)), pattern(3001));
        assert_eq!((fake.counters().work_requests, reader.in_flight()), (4, 0));
    });
}

#[test]
fn each_port_of_a_device_gets_every_event() {
    let mut config = Config::default();
    config.devices[0].ports.push(PortConfig::roce(2));
    on_fake(config, |fake| {
        let ports = fake.library().open_all(None, None).unwrap();
        fake.break_devices();
        let events: Vec<_> =
            ports.iter().map(|it| (it.port(), it.next_async_event().unwrap())).collect();
        assert_eq!(events, [1, 2].map(|port| (port, Some(AsyncEvent::DeviceFailed))));
    });
}

#[test]
fn endpoints_survive_serialising_and_unfit_ones_are_refused() {
    on_fake(Config::default(), |fake| {
        let mut pair = QueuePair::new(&open(fake, 0), &depths(1, 1)).unwrap();
        let good = pair.endpoint();
        assert_eq!(postcard::from_bytes(&postcard::to_vec(&good).unwrap()), Ok(good));
        for bad in [
            Endpoint { mtu_bytes: 0, ..good },
            Endpoint { max_message_bytes: 0, ..good },
            Endpoint { qp_number: 1 << 24, ..good },
            Endpoint { link_layer: LinkLayer::InfiniBand, ..good },
            Endpoint { gid_kind: GidKind::RoceV1, ..good },
            Endpoint { gid: Gid("fe80::2".parse().unwrap()), ..good },
        ] {
            assert!(matches!(pair.connect(&bad), Err(Error::Incompatible(_))), "{bad:?}");
        }
        pair.connect(&good).unwrap();
        assert!(matches!(pair.connect(&good), Err(Error::Invalid(_))));
    });
}

#[test]
fn the_fastest_active_port_is_chosen_whatever_its_number() {
    let fast = |host| PortConfig { speed_code: 64, ..PortConfig::roce(host) };
    let down = PortConfig { state: PortState::Down, ..fast(2) };
    let mut config = Config::with_ports([PortConfig::roce(1), down, fast(4)]);
    config.devices[1].ports.push(fast(3));
    on_fake(config, |fake| {
        let device = fake.library().open(None, None).unwrap();
        assert_eq!((device.name(), device.port()), ("fake1", 2));
        assert_eq!(device.query_port().unwrap().rate_mbit_s, 200_000);
        scenarios::messages_arrive_in_order_with_their_lengths(&device);
    });
}

#[test]
fn errors_name_the_cause_and_the_remedy() {
    let one = |port| Config::with_ports([port]);
    let in_state = |state| PortConfig { state, ..PortConfig::roce(1) };
    let two = || Config::with_ports(two_roce_ports());
    let unaddressed = PortConfig { gids: Vec::new(), ..PortConfig::roce(1) };
    let both_bad = Config::with_ports([in_state(PortState::Down), unaddressed]);
    for (message, expected) in [
        (open_error(Config::with_ports([]), None, None), "rdma link add"),
        (open_error(two(), Some("mlx5_0"), None), "choose one of: fake0, fake1"),
        (open_error(two(), Some("fake1"), Some(2)), "fake1 has no port 2; it has 1"),
        (open_error(one(in_state(PortState::Down)), None, None), "is down; check the cable"),
        (open_error(one(in_state(PortState::Initializing)), None, None), "subnet manager"),
        (open_error(both_bad.clone(), None, None), "port 1 of fake0 is down"),
        (open_error(both_bad, None, None), "give its network interface an IP address"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn efa_and_iwarp_are_listed_explained_and_passed_over() {
    let mut config = Config::with_ports([1, 2, 3].map(PortConfig::roce));
    config.devices[0].transport = Transport::Efa;
    config.devices[1].transport = Transport::Iwarp;
    on_fake(config, |fake| {
        let library = fake.library();
        let problems: Vec<_> = library.devices().unwrap().into_iter().map(|d| d.problem).collect();
        assert!(problems[0].as_ref().unwrap().contains("EFA has no reliable connected"));
        assert!(problems[1].as_ref().unwrap().contains("rdma_cm"));
        assert_eq!(problems[2], None);
        assert!(matches!(library.open(Some("fake0"), None), Err(Error::Unsupported { .. })));
        assert_eq!(library.open(None, None).unwrap().name(), "fake2");
    });
}
