//! Groups and nodes come and go, and leave nothing behind. This reads what the whole process
//! holds, so it has a binary of its own.

use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, thread};

use verbcast::{Address, Fabric, Group, GroupOptions, Handle, Key, Node};

/// Keeps the tests apart.
static PROCESS: Mutex<()> = Mutex::new(());

#[derive(Debug, PartialEq, Eq)]
struct Held {
    descriptors: usize,
    /// The library's. Those of the test harness come and go.
    threads: usize,
    /// Of pools, rings and devices. The allocator keeps private ones as it sees fit.
    shared_mappings: usize,
    locked_kib: usize,
}

fn status(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

impl Held {
    fn now() -> Self {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let is_shared = |line: &&str| line.split(' ').nth(1).unwrap().ends_with('s');
        let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
        let names = threads.flat_map(|thread| fs::read_to_string(thread.path().join("comm")));
        Self {
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            threads: names.filter(|name| name.starts_with("verbcast")).count(),
            shared_mappings: maps.lines().filter(is_shared).count(),
            locked_kib: status("VmPin:") + status("VmLck:"),
        }
    }

    /// Waits until the process holds no more than this. Threads that dial end by themselves.
    #[track_caller]
    fn is_not_exceeded(&self) {
        let deadline = Instant::now() + Duration::from_secs(30);
        let counts = |it: &Self| [it.descriptors, it.threads, it.shared_mappings, it.locked_kib];
        while counts(&Self::now()).into_iter().zip(counts(self)).any(|(now, then)| now > then) {
            assert!(Instant::now() < deadline, "{:?}, and before {self:?}", Self::now());
            thread::sleep(Duration::from_millis(10));
        }
    }
}

/// Drives the handles' nodes in turn, which is quicker than waking their background threads.
fn all<T>(handles: impl IntoIterator<Item = Handle<T>>) -> Vec<T> {
    let mut handles: Vec<_> = handles.into_iter().map(Err).collect();
    while handles.iter().any(Result::is_err) {
        handles = handles.into_iter().map(|it| it.or_else(Handle::try_wait)).collect();
    }
    handles.into_iter().flatten().map(Result::unwrap).collect()
}

/// Makes a group and drops it: failed and shrunk, used, with messages unread, or unused.
fn round(nodes: &[Node], id: u64) {
    let kind = id % 20;
    let nodes = &nodes[..if kind < 3 { 3 } else { 2 }];
    let members: Vec<Address> = nodes.iter().map(|node| node.address().clone()).collect();
    let options = GroupOptions::default().stable(id.is_multiple_of(3));
    let groups = all(nodes.iter().map(|node| node.start_join_with(id, 0, &members, &options)));
    let payload = [id as u8; 20_003];
    let receive = |group: &Group| assert_eq!(group.recv().unwrap().payload[..], payload);
    match kind {
        0 => {
            let _sending = groups[0].start_multicast(&payload);
            groups[0].evict(1).unwrap();
            receive(&all([&groups[0], &groups[2]].map(Group::start_shrink))[1].group);
        }
        1 => {
            groups[0].multicast(&payload).unwrap();
            groups[1..].iter().for_each(receive);
        }
        2 => _ = all([&payload[..9], &payload].map(|it| groups[1].start_multicast(it))),
        _ => {}
    }
}

fn nothing_leaks(fabric: Fabric, group_rounds: u64, node_rounds: u64) {
    let _alone = PROCESS.lock();
    // Or the kernel may add 2 MiB to the heap at any time.
    rustix::thread::disable_transparent_huge_pages(true).unwrap();
    let builder = Node::builder().key(Key::generate().unwrap()).fabric(fabric);
    let make_nodes = || [(); 3].map(|()| builder.clone().build().unwrap());
    let without_nodes = Held::now();

    // The first rounds make the links and fill the pools.
    let (nodes, warm_up) = (make_nodes(), group_rounds / 10);
    (0..warm_up).for_each(|id| round(&nodes, id));
    let (with_nodes, heap_kib) = (Held::now(), status("RssAnon:"));
    assert!(with_nodes.threads >= 3 && with_nodes.shared_mappings > without_nodes.shared_mappings);
    assert_eq!(with_nodes.locked_kib > without_nodes.locked_kib, fabric == Fabric::Verbs);
    (warm_up..warm_up + group_rounds).for_each(|id| round(&nodes, id));
    with_nodes.is_not_exceeded();
    let grown_kib = status("RssAnon:").saturating_sub(heap_kib);
    assert!(grown_kib < 1024, "the heap has grown by {grown_kib} KiB");
    drop(nodes);

    (0..node_rounds).for_each(|id| round(&make_nodes(), id % 4));
    without_nodes.is_not_exceeded();
}

#[test]
fn nothing_leaks_on_shm() {
    nothing_leaks(Fabric::Shm, 10_000, 20);
}

#[test]
fn nothing_leaks_on_tcp() {
    nothing_leaks(Fabric::Tcp, 10_000, 20);
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn nothing_leaks_on_rxe() {
    nothing_leaks(Fabric::Verbs, 200, 3);
}
