//! Spans and events. A subscriber is the whole process's, so it is set in a child.

use std::io::{self, Write};
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;
use std::{env, thread};

use tracing::Level;
use verbcast::{Node, Sum};

use crate::rig::{Rig, each};

on_fabrics!(shm: a_subscriber_hears_of_everything_and_may_call_the_node);

const IS_CHILD: &str = "API_TEST_TRACES";

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static NODES: Mutex<Vec<Node>> = Mutex::new(Vec::new());

/// It takes every engine's lock for each line, so it would hang under one.
struct Nosy;

impl Write for Nosy {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        NODES.lock().unwrap().iter().for_each(|node| _ = node.statistics());
        LOG.lock().unwrap().write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn a_subscriber_hears_of_everything_and_may_call_the_node(rig: &Rig) {
    if env::var_os(IS_CHILD).is_none() {
        let mut child = Command::new(env::current_exe().unwrap());
        let output = child.args([rig.test, "--exact"]).env(IS_CHILD, "1").output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        return assert!(text.contains(" 1 passed"), "{text}");
    }
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(Level::TRACE)
        .with_writer(|| Nosy)
        .init();
    let nodes = rig.nodes(3);
    NODES.lock().unwrap().extend_from_slice(&nodes[..2]);
    let mut groups = crate::rig::join(&nodes, 7);
    each(groups.clone(), |group| {
        group.allreduce_in_place(Sum, &mut [1.0f32; 2]).unwrap();
        group.broadcast(1, &mut vec![0; 20_000]).unwrap();
    });
    groups[0].send_to(1, "hello").unwrap();
    groups[1].recv().unwrap();
    groups[0].broadcast(9, &mut []).unwrap_err();
    groups[0].evict(2).unwrap();
    groups.pop().unwrap().recv().unwrap_err();
    each(groups, |group| _ = group.shrink().unwrap());
    drop(nodes);

    let collective = "collective{group=7 generation=0 rank=0 kind=";
    let expected: [&[&str]; _] = [
        &["DEBUG connect{peer=", "verbcast::link: dialling"],
        &["DEBUG accept{from=", "verbcast::link: linked", "over shm"],
        &["join{group=7 generation=0 members=3}", "done"],
        &["INFO verbcast::group: group formed group=7 generation=0 rank=2 members=3"],
        &[collective, "Allreduce bytes=8", "started"],
        &[collective, "Allreduce bytes=8", "done"],
        &[collective, "Broadcast bytes=20000 root=1}", "done"],
        &[collective, "root=9}", "failed error=there is no rank 9"],
        &["send{group=7 generation=0 rank=0 to=1 bytes=5}", "done"],
        &["received group=7 generation=0 sender=0 number=1 bytes=5"],
        &["group failed group=7 generation=0 rank=2 error=rank 2 failed: rank 0 evicted it"],
        &["trying to shrink group=7", "rank=1 members=2"],
        &["recovery{group=7 generation=0 rank=1}", "done"],
        &["recovered group=7", "rank=0 departed=[2] resumed=0"],
        &["left the group group=7 generation=0 rank=2"],
        &["verbcast::link: link closed"],
    ];
    let log = || String::from_utf8(LOG.lock().unwrap().clone()).unwrap();
    let missing = || {
        let log = log();
        let has = |parts: &[&str]| log.lines().any(|line| parts.iter().all(|it| line.contains(it)));
        expected.into_iter().find(|parts| !has(parts))
    };
    // Background threads may be writing their last lines.
    (0..3000)
        .take_while(|_| missing().is_some())
        .for_each(|_| thread::sleep(Duration::from_millis(10)));
    assert!(missing().is_none() && !log().contains("link down"), "{:?}\n{}", missing(), log());
}
