//! Two test hosts with two members each, and a network that fails between them.

#[path = "api/pattern.rs"]
#[allow(dead_code, reason = "shared with the other tests")]
mod pattern;
#[path = "api/talker.rs"]
mod talker;

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Barrier;
use std::time::Duration;
use std::{env, thread};

use talker::Talker;
use verbcast::{Address, Error, Fabric, Node};

/// Names the fabric on a test host, and marks it as one. `scripts/test.d/partitions` sets it too.
const FABRIC: &str = "PARTITION_TEST_FABRIC";

/// Lists of members, of which 0 and 1 are on host 0, and those that go on after a partition.
const GROUPS: [(&[usize], &[usize]); 6] = [
    (&[0, 1, 2, 3], &[0, 1]),
    (&[2, 0, 1, 3], &[2, 3]),
    (&[2, 0, 1], &[0, 1]),
    (&[1, 2, 3], &[2, 3]),
    (&[0, 1], &[0, 1]),
    (&[2, 3], &[2, 3]),
];

fn address(member: usize) -> String {
    format!("198.18.0.{}:{}", member / 2 + 1, 7400 + member)
}

fn list(members: &[usize]) -> Vec<Address> {
    members.iter().map(|&member| address(member).parse().unwrap()).collect()
}

fn ip(commands: &str) {
    let mut ip = Command::new("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    ip.stdin.take().unwrap().write_all(commands.as_bytes()).unwrap();
    assert!(ip.wait().unwrap().success(), "{commands}");
}

/// Puts the rule for local addresses after those of a cut, and makes table 7 lead nowhere.
const PREPARE: &str = "rule add priority 100 table local
    rule delete priority 0
    neighbour add 198.18.0.200 lladdr 02:00:00:00:00:c8 dev eth0
    route add default via 198.18.0.200 dev eth0 table 7\n";
const HEAL: &str = "rule delete priority 1\nrule delete priority 2\n";

/// On host 0, loses the packets that `selector` picks: in both directions, and without a word.
fn cut(selector: &str) {
    ip(&format!(
        "rule add priority 1 iif eth0 {selector} blackhole
        rule add priority 2 to 198.18.0.2 {selector} table 7\n"
    ));
}

/// Joins the member's groups, lives through a cut, and returns its part in the first of them.
fn split(me: usize, node: &Node, first_id: u64, selector: &str) -> Talker {
    let mine = (first_id..).zip(GROUPS).filter(|(_, (members, _))| members.contains(&me));
    let join = |(id, (members, winners))| {
        (Talker::new(node.join(id, 0, &list(members)).unwrap(), 20_003), members, winners)
    };
    let mut groups: Vec<(Talker, &[usize], &[usize])> = mine.map(join).collect();
    groups.iter_mut().for_each(|(talker, ..)| talker.round(|| ()).unwrap());
    // Member 0 ends a round only when all have begun it, and so are done with the rounds above.
    let all = &mut groups[0].0;
    let failed = match me {
        0 => all.round(|| ()).and_then(|()| all.round(|| cut(selector))).err(),
        _ => None,
    };
    let error = failed.unwrap_or_else(|| all.talk());
    assert!(matches!(error, Error::Failed { rank, .. } if rank.index() / 2 != me / 2), "{error:?}");

    for (talker, members, winners) in &mut groups {
        if members != winners {
            assert!(matches!(talker.talk(), Error::Failed { .. }));
            match talker.group.shrink() {
                Ok(next) if winners.contains(&me) => _ = talker.go_on(next),
                Err(Error::NoMajority { .. }) if !winners.contains(&me) => continue,
                other => panic!("member {me} of {members:?} got {other:?}"),
            }
        }
        assert_eq!(talker.group.members(), list(winners));
        talker.finish();
    }
    groups.swap_remove(0).0
}

fn member(me: usize, fabric: Fabric, host: &Barrier) {
    let timeout = Duration::from_secs(if fabric == Fabric::Verbs { 5 } else { 2 });
    let builder = Node::builder().fabric(fabric).heartbeat_timeout(timeout);
    let node = builder.listen(address(me).parse().unwrap()).build().unwrap();
    let mut talker = split(me, &node, 0, "");

    // An authority brings the halves together. The one that stood still has missed a generation.
    host.wait();
    if me == 0 {
        ip(HEAL);
    }
    let next = talker.group.rejoin(100, &list(GROUPS[0].0)).unwrap();
    assert_eq!(next.carried_on, me < 2);
    if next.carried_on {
        talker.go_on(next);
    } else {
        talker = Talker::new(next.group, 20_003);
    }
    talker.finish();

    // RoCE is UDP, so here the RDMA path dies while TCP lives.
    if fabric == Fabric::Verbs {
        split(me, &node, 10, "ipproto udp");
        host.wait();
    }
}

#[test]
fn only_one_side_of_a_partition_goes_on() {
    let Ok(fabric) = env::var(FABRIC) else {
        let status = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/hosts"))
            .args(["--hosts", "2", "--timeout", "120", "--"])
            .arg(env::current_exe().unwrap())
            .args(["--quiet", "--nocapture"])
            .env(FABRIC, "tcp")
            .status();
        return assert!(status.unwrap().success());
    };
    let host: usize = env::var("VERBCAST_RANK").unwrap().parse().unwrap();
    if host == 0 {
        ip(PREPARE);
    }
    let (fabric, both) = (fabric.parse().unwrap(), &Barrier::new(2));
    thread::scope(|scope| {
        for me in [2 * host, 2 * host + 1] {
            scope.spawn(move || member(me, fabric, both));
        }
    });
}
