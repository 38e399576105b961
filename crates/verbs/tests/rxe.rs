//! Tests on a real device: `scripts/rxe -- THIS_BINARY --ignored`.

mod common;

use std::time::Instant;

use common::fetches::{bytes_of, word_of};
use common::{PATIENCE, filled, next, pattern};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use verbcast_verbs::*;

fn rxe0() -> Device {
    Library::system().unwrap().open(Some("rxe0"), None).unwrap()
}

macro_rules! tests {
    ($module:ident: $($scenario:ident)*) => {
        mod $module {$(
            #[test]
            #[ignore = "needs an RDMA device: run scripts/test"]
            fn $scenario() {
                crate::common::$module::$scenario(&crate::rxe0());
            }
        )*}
    };
}
for_each_scenario!(tests);

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn rxe_is_listed_with_the_gid_that_connections_use() {
    let devices = Library::system().unwrap().devices().unwrap();
    let listed = devices.iter().find(|device| device.name == "rxe0").unwrap();
    let [port] = &listed.ports[..] else { panic!("{listed:?}") };
    assert_eq!(listed.problem, None);
    assert!(rxe0().is_software());
    assert_eq!((port.state, port.link_layer), (PortState::Active, LinkLayer::Ethernet));
    let preferred = port.preferred_gid.unwrap();
    assert_eq!(preferred.kind, GidKind::RoceV2);
    assert!(preferred.gid.0.to_ipv4_mapped().is_some(), "{port:?}");
    let endpoint = QueuePair::new(&rxe0(), &Default::default()).unwrap().endpoint();
    assert_eq!((endpoint.gid, endpoint.mtu_bytes), (preferred.gid, port.mtu_bytes));
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn rxe_is_offered_in_place_of_a_bad_name() {
    let error = Library::system().unwrap().open(Some("rxe00"), None).unwrap_err();
    assert!(
        matches!(error, Error::UnknownDevice { available, .. } if available.contains(&"rxe0".into()))
    );
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn rxe_explains_the_memlock_limit_and_works_within_8_mib() {
    // The limit is the whole process's, so the test runs again in a process of its own.
    const CHILD: &str = "VERBCAST_TEST_LOW_MEMLOCK";
    const LIMIT: u64 = 8 << 20;
    if std::env::var_os(CHILD).is_none() {
        let output = std::process::Command::new(std::env::current_exe().unwrap())
            .args(["--ignored", "rxe_explains_the_memlock_limit"])
            .env(CHILD, "1")
            .output()
            .unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
        return;
    }
    setrlimit(Resource::Memlock, Rlimit { current: Some(LIMIT), maximum: Some(LIMIT) }).unwrap();
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();

    let device = rxe0();
    assert_eq!(memlock_limit(), Some(LIMIT));
    let error = Buffer::new(&device, 2 * LIMIT as usize).unwrap_err();
    assert!(matches!(error, Error::MemoryLock { limit: LIMIT, needed, .. } if needed == 2 * LIMIT));
    common::scenarios::writes_of_every_size_land_whole(&device);
}

/// The other end shares no code with this crate, so a mistake made at both ends cannot cancel out.
#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn rxe_connects_to_a_queue_pair_of_the_ibverbs_crate() {
    use ibverbs::{ibv_access_flags as access, ibv_qp_type::IBV_QPT_RC};
    const WORD: u64 = 0x0102_0304_0506_0708;

    let device = rxe0();
    let mut ours = QueuePair::new(&device, &Default::default()).unwrap();
    let here = ours.endpoint();

    let devices = ibverbs::devices().unwrap();
    let context = devices.iter().find(|it| it.name() == Some(c"rxe0")).unwrap().open().unwrap();
    let (queue, domain) = (context.create_cq(8, 0).unwrap(), context.alloc_pd().unwrap());
    let mut memory = domain.allocate::<u64>(1000).unwrap();
    let prepared = (domain.create_qp(&queue, &queue, IBV_QPT_RC))
        .set_gid_index(device.query_port().unwrap().preferred_gid.unwrap().index.into())
        .set_access(access::IBV_ACCESS_REMOTE_ATOMIC)
        .allow_remote_rw()
        .set_rq_psn(here.psn)
        .set_timeout(18)
        .build()
        .unwrap();
    // Both are on one port, so they have one GID. That crate starts at packet 0.
    let there = prepared.endpoint();
    ours.connect(&Endpoint { qp_number: there.num, psn: 0, max_reads: 1, ..here }).unwrap();
    let mut theirs =
        prepared.handshake(ibverbs::QueuePairEndpoint { num: here.qp_number, ..there }).unwrap();
    let their_next = || {
        let (start, mut batch) = (Instant::now(), [ibverbs::ibv_wc::default()]);
        while queue.poll(&mut batch).unwrap().is_empty() {
            assert!(start.elapsed() < PATIENCE);
            std::thread::yield_now();
        }
        assert_eq!(batch[0].error(), None);
        batch[0]
    };
    let range = RemoteRange { addr: memory.as_ptr() as u64, len: 8000, rkey: memory.rkey().key };
    let bytes = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes()));

    // SAFETY: the memory is left alone until the completion.
    unsafe { theirs.post_receive(&mut memory, .., 1).unwrap() };
    ours.send(filled(&device, &pattern(5000))).unwrap();
    assert!(matches!(next(&mut ours), Completion::Sent(_)));
    assert_eq!(their_next().len(), 5000);
    assert_eq!(bytes(&memory[..625]), pattern(5000));

    // SAFETY: as above.
    unsafe { theirs.post_receive(&mut memory, ..1, 2).unwrap() };
    let (written, word) = (range.slice(8..16).unwrap(), filled(&device, &WORD.to_ne_bytes()));
    ours.write_with_immediate(word, written, 0x0a0b_0c0d).unwrap();
    ours.fetch_add(written, 1).unwrap();
    ours.compare_swap(written, WORD + 1, !WORD).unwrap();
    ours.read(Buffer::new(&device, 8000).unwrap(), range).unwrap();
    assert!(matches!(next(&mut ours), Completion::Sent(_)));
    assert_eq!([(); 2].map(|()| word_of(next(&mut ours))), [WORD, WORD + 1]);
    let read = bytes_of(next(&mut ours));
    assert_eq!(their_next().imm_data().map(u32::from_be), Some(0x0a0b_0c0d));
    assert_eq!((memory[1], &read), (!WORD, &bytes(&memory)));

    ours.receive(Buffer::new(&device, 9000).unwrap()).unwrap();
    // SAFETY: as above.
    unsafe { theirs.post_send(&mut memory, .., 3).unwrap() };
    assert!(
        matches!(next(&mut ours), Completion::Received { buffer: Some(it), .. } if *it == read)
    );
    assert_eq!(their_next().wr_id(), 3);
}
