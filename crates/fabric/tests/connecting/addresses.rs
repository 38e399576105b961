//! Addresses as text, names, and ports.

use std::net::{IpAddr, SocketAddr};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use verbcast_fabric::{Interfaces, Ports};

use super::*;

fn address(text: &str) -> Address {
    text.parse().unwrap()
}

fn place() -> impl Strategy<Value = String> {
    let ip = any::<IpAddr>()
        .prop_map(|ip| if ip.is_ipv6() { format!("[{ip}]") } else { ip.to_string() });
    prop_oneof![ip, "[a-zA-Z][a-zA-Z0-9_-]{0,9}(\\.[a-z0-9]{1,9}){0,3}"]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_address_survives_text_and_serde(places in prop::collection::vec(place(), 1..=16), port: u16) {
        let first = address(&format!("{}:{port}", places.join("+")));
        prop_assert_eq!(&address(&first.to_string()), &first);
        let bytes = postcard::to_vec(&first).unwrap();
        prop_assert_eq!(&postcard::from_bytes::<Address>(&bytes).unwrap(), &first);
        let reversed: Vec<_> = places.iter().rev().map(|place| place.to_uppercase()).collect();
        prop_assert_eq!(address(&format!("{}:1", reversed.join("+"))).host(), first.host());
    }

    #[test]
    fn a_socket_address_is_what_its_text_is(socket: SocketAddr) {
        prop_assert_eq!(address(&socket.to_string()), Address::from(socket));
    }

    #[test]
    fn whatever_parses_prints_as_what_parses_the_same(text in r"[\[\]a1f:.+% ]{0,6}:7") {
        if let Ok(parsed) = text.parse::<Address>() {
            prop_assert_eq!(address(&parsed.to_string()), parsed);
        }
    }
}

#[test]
fn addresses_parse_as_people_type_them() {
    for (typed, clean) in [
        (" Node7.Example.ORG.:7400\r\n", "node7.example.org:7400"),
        ("[FE80::1%eth0]:7400", "[fe80::1]:7400"),
        ("[::ffff:192.0.2.1]:7400", "192.0.2.1:7400"),
        ("192.0.2.1 + [2001:db8::1]:7400", "192.0.2.1+[2001:db8::1]:7400"),
    ] {
        assert_eq!(address(typed).to_string(), clean);
    }
    for text in
        ["node7", ":7400", "a:70000", "10.0.1:7400", "300.0.0.1:1", "::1:7400", "a b:1", "a+:1"]
    {
        assert!(
            text.parse::<Address>().unwrap_err().to_string().contains("is not an address"),
            "{text}"
        );
    }
    for text in ["a".repeat(1 << 20), ["a"; 17].join("+")] {
        assert!(
            format!("{text}:1").parse::<Address>().unwrap_err().to_string().contains("at most")
        );
    }
}

#[test]
fn hosts_differ_unless_name_or_ips_are_the_same() {
    let host = |text| address(text).host().to_string();
    assert_eq!(
        ["127.0.0.1:1", "127.9.9.9:2", "[::1]:3", "LocalHost:4"].map(host),
        ["localhost"; 4]
    );
    assert_eq!(host("192.0.2.9+172.17.0.1:1"), "172.17.0.1+192.0.2.9");
    assert_ne!(address("192.0.2.9+172.17.0.1:1").host(), address("192.0.2.8+172.17.0.1:1").host());
}

#[test]
fn a_node_is_known_by_its_name_at_both_ends() {
    let [from, to] =
        [(); 2].map(|()| bind(|it| it.host_name = Some(" LocalHost ".into())).unwrap());
    assert_eq!(to.address().to_string(), format!("localhost:{}", to.address().port()));
    let _link = dial_as(&from, &to, to.address()).unwrap();
    assert_eq!(outcome(&to, &from).0, *from.address());
    let error = bind(|it| it.host_name = Some("node7:7400".into())).unwrap_err();
    assert!(error.to_string().contains("not a host name"));
}

#[test]
fn a_node_that_goes_by_another_address_is_an_error_unless_any_will_do() {
    let (from, to) = (endpoint(1, None), endpoint(1, None));
    let alias = address(&format!("localhost:{}", to.address().port()));
    let wrong = Error::WrongPeer { dialled: alias.clone(), found: to.address().clone() };
    from.dial(&alias, Duration::from_secs(3600));
    assert_eq!(outcome(&from, &to).1.unwrap_err(), wrong);
    assert_eq!(until(&[&to], || to.refusals().pop()).reason, wrong);
    from.dial_any(&alias, Duration::ZERO);
    let (peer, link) = outcome(&from, &to);
    assert_eq!((peer, link.unwrap().fabric()), (alias, Fabric::Shm));
}

#[test]
fn ports_and_interfaces_parse_as_people_type_them() {
    for (typed, clean) in
        [(" 7400 - 7499\n", "7400-7499"), ("7400:7499", "7400-7499"), ("7400", "7400")]
    {
        assert_eq!(typed.parse::<Ports>().unwrap().to_string(), clean);
    }
    assert!(["", "7499-7400", "0-9", "1-70000", "x"].iter().all(|it| it.parse::<Ports>().is_err()));
    let interfaces: Interfaces = " ib0, eth0:1 10.1.0.0/16,[::1],\n".parse().unwrap();
    assert_eq!(interfaces.to_string(), "ib0,eth0:1,10.1.0.0/16,::1/128");
    assert!("10.1.0.0/33".parse::<Interfaces>().is_err());
}
