//! Logged groups. A member dies here by dropping the group without closing it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;
use std::sync::mpsc::channel;
use std::time::Duration;
use std::{io, thread};

use bytemuck::{cast_slice, cast_slice_mut};
use verbcast::{Error, Group, Kind, Log, LogStatistics, Node, Rank, Schedule, Sum};

use crate::rig::{Rig, addresses, nodes};

on_fabrics!(tcp: spares_redo_every_kind_of_call_and_end_with_the_same_bits);
on_fabrics!(shm:
    spares_redo_every_kind_of_call_and_end_with_the_same_bits,
    a_log_of_version_1_is_resumed_and_answers_another_member,
    a_log_stays_within_its_size_and_checkpoints_trim_it,
    an_allreduce_costs_one_copy,
    a_call_that_no_message_could_replay_is_refused,
    wrong_calls_are_refused_and_change_nothing,
    a_timeout_names_the_slow_member,
    a_replacement_that_differs_fails_all_members
);

const MEMBERS: usize = 3;
const SWEEPS: u64 = 8;

/// Runs `member` on each node that gets a rank, and gives what they return, in the nodes' order.
fn logged<T: Send>(
    nodes: &[Node],
    spares: usize,
    member: impl Fn(usize, Group) -> T + Sync,
) -> Vec<T> {
    let (list, member) = (&addresses(nodes), &member);
    thread::scope(|scope| {
        let run = |(at, node): (usize, &Node)| {
            Some(member(at, node.join_logged(1, list, spares).unwrap()?))
        };
        let threads = nodes.iter().enumerate().map(|it| scope.spawn(move || run(it)));
        threads.collect::<Vec<_>>().into_iter().filter_map(|it| it.join().unwrap()).collect()
    })
}

fn stored(log: &Log) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    log.write_to(&mut bytes).map(|()| bytes)
}

/// A hash of all that a member has been given, from which all that it gives follows.
struct State(u64);

impl State {
    /// Of very different sizes, so that a sum depends on its order.
    fn floats(&self, len: usize) -> Vec<f64> {
        let mut random = fastrand::Rng::with_seed(self.0);
        (0..len).map(|_| (random.f64() - 0.5) * f64::from(1 << random.u32(..30))).collect()
    }

    fn take(&mut self, floats: &[f64]) {
        let mut hasher = DefaultHasher::new();
        (self.0, cast_slice::<_, u64>(floats)).hash(&mut hasher);
        self.0 = hasher.finish();
    }

    fn call(
        &mut self,
        lens: [usize; 2],
        call: impl FnOnce(&[f64], &mut [f64]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let [input, mut output] = lens.map(|len| self.floats(len));
        call(&input, &mut output).map(|()| self.take(&output))
    }

    fn collectives(&mut self, group: &Group, root: usize, len: usize) -> Result<(), Error> {
        let (root, share) = (Rank(root as u32), group.share(group.rank(), len).len());
        self.call([len, len], |input, output| group.allreduce(Sum, input, output))?;
        self.call([len, len], |input, output| group.reduce(root, Sum, input, output))?;
        self.call([len, share], |input, output| group.reduce_scatter(Sum, input, output))?;
        self.call([share, len], |input, output| group.allgather(input, output))?;
        self.call([0, len], |_, data| group.allreduce_in_place(Sum, data))?;
        self.call([0, len], |_, data| group.reduce_in_place(root, Sum, data))?;
        self.call([0, len], |_, data| group.reduce_scatter_in_place(Sum, data))?;
        self.call([0, len], |_, data| group.allgather_in_place(data))?;
        self.call([0, len], |_, data| group.broadcast(root, cast_slice_mut(data)))?;
        let buffer = group.node().pool().copy_of(cast_slice(&self.floats(len)))?;
        let running = group.start_allreduce_in_place::<f64, _>(Sum, buffer);
        group.barrier()?;
        self.take(cast_slice(&running.wait()?));
        Ok(())
    }
}

/// By rank: the state and the log of the last checkpoint.
type Disk = Mutex<[Option<(u64, Vec<u8>)>; MEMBERS]>;

/// Gives the rank, its last state, the sweeps run and the counters, unless it dies in sweep `dies`.
fn solve(
    group: Group,
    disk: &Disk,
    dies: Option<u64>,
) -> Result<Option<(usize, u64, u64, LogStatistics)>, Error> {
    let (me, mut state, mut first) = (group.rank().index(), State(group.rank().0.into()), 0);
    if let Some((saved, log)) = disk.lock().unwrap()[me].clone() {
        (state.0, first) = (saved, group.resume(Log::read_from(&log[..]).unwrap())?);
    }
    let mut mailbox = group.mailbox::<f64>(2000)?;
    let mut lagged = group.lagged_allreduce_with(Sum, 2, 2)?;
    let half = group.split(me as u64 % 2, 0)?;
    for sweep in first..SWEEPS {
        group.region(sweep)?;
        if sweep % 3 == me as u64 {
            group.checkpoint(|log| {
                stored(log).map(|log| disk.lock().unwrap()[me] = Some((state.0, log)))
            })?;
        }
        let len = [5, 1500][sweep as usize % 2];
        lagged.contribute(&state.floats(2))?;
        mailbox.extend(Rank((me as u32 + 1) % 3), &state.floats(len))?;
        let inbox = mailbox.exchange(sweep == me as u64)?;
        assert_eq!((inbox.superstep(), inbox.anyone_active()), (sweep, sweep < 3));
        inbox.iter().for_each(|(_, floats)| state.take(floats));
        state.collectives(&group, sweep as usize % MEMBERS, len)?;
        if dies == Some(sweep) {
            return Ok(None);
        }
        state.call([0, len], |_, data| half.allreduce_in_place(Sum, data))?;
        state.take(lagged.result()?.unwrap_or_default());
    }
    let stats = group.log_statistics()?;
    group.close().map(|()| Some((me, state.0, SWEEPS - first, stats)))
}

fn spares_redo_every_kind_of_call_and_end_with_the_same_bits(rig: &Rig) {
    let nodes = rig.nodes(MEMBERS + 2);
    let run = |nodes, deaths: [Option<u64>; 5]| {
        let (disk, spares) = (Disk::default(), <[_]>::len(nodes) - MEMBERS);
        let ends = logged(nodes, spares, |at, group| solve(group, &disk, deaths[at]).unwrap());
        let mut ends = Vec::from_iter(ends.into_iter().flatten());
        ends.sort_by_key(|end| end.0);
        ends
    };
    let disturbed = run(&nodes, [Some(5), None, Some(1), None, None]);
    let wanted = run(&rig.nodes(MEMBERS), [None; 5]);
    assert_eq!(disturbed.len(), MEMBERS);
    for ((rank, state, sweeps, stats), wanted) in disturbed.into_iter().zip(wanted) {
        assert_eq!((state, wanted.3.replayed), (wanted.1, 0));
        // Rank 0 has a checkpoint at sweep 3, and rank 2 has none yet.
        assert_eq!(sweeps, [SWEEPS - 3, SWEEPS, SWEEPS][rank]);
        assert!(if rank == 1 { stats.recoveries >= 2 } else { stats.replayed > 20 }, "{stats:?}");
    }
}

/// The program that made the fixture, which is rank 1's log at the start of sweep 2. It gives all that it has read.
fn version_1(group: Group) -> Result<Vec<u32>, Error> {
    let (me, mut read) = (group.rank().0, Vec::new());
    let first = if me == 1 { group.resume(Log::read_from(FIXTURE).unwrap())? } else { 0 };
    let mut mailbox = group.mailbox::<u32>(4)?;
    for sweep in first..3 {
        group.region(sweep)?;
        let mut data = [me + 1, 10 * sweep as u32];
        mailbox.push(Rank(1 - me), me + 7)?;
        read.extend(mailbox.exchange(false)?.sent_by(Rank(1 - me)));
        group.reduce_in_place(0, Sum, &mut data)?;
        group.allreduce_in_place(Sum, &mut data)?;
        read.extend(data);
    }
    group.close().map(|()| read)
}

const FIXTURE: &[u8] = include_bytes!("version-1.log");

fn a_log_of_version_1_is_resumed_and_answers_another_member(rig: &Rig) {
    let log = Log::read_from(FIXTURE).unwrap();
    assert_eq!(stored(&log).unwrap(), FIXTURE);
    let reduce = log.entries().filter(|entry| entry.kind == Kind::Reduce).last().unwrap();
    assert_eq!((reduce.region, reduce.sent), (Some(1), cast_slice(&[2u32, 10])));
    let read = logged(&rig.nodes(2), 0, |_, group| version_1(group).unwrap());
    assert_eq!(read, [&[8, 5, 0, 8, 5, 30, 8, 5, 60][..], &[7, 5, 60]]);
}

fn a_log_stays_within_its_size_and_checkpoints_trim_it(rig: &Rig) {
    logged(&nodes(&rig.builder().log_size(100_000), 2), 0, |_, group| {
        let bytes = || group.log_statistics().unwrap().bytes;
        for sweep in 0..20 {
            group.region(sweep).unwrap();
            group.allreduce_in_place(Sum, &mut [1u8; 9872]).unwrap();
            assert_eq!(bytes(), 10_000 * (sweep as usize + 1).min(10));
        }
        group.region(20).unwrap();
        let full = group.checkpoint(|_| Err(io::ErrorKind::StorageFull.into())).unwrap_err();
        assert!(full.to_string().starts_with("cannot save the checkpoint"), "{full}");
        assert_eq!(bytes(), 100_000);
        group.checkpoint(|_| Ok(())).unwrap();
        while bytes() != 0 {
            thread::yield_now();
        }
        group.close().unwrap();
    });
}

fn an_allreduce_costs_one_copy(rig: &Rig) {
    logged(&rig.nodes(2), 0, |_, group| {
        for len in [8, 1 << 20] {
            let before = group.log_statistics().unwrap();
            let mut data = group.node().buffer(len).unwrap();
            group.allreduce_buffer_in_place::<u8, _>(Sum, &mut data).unwrap();
            let after = group.log_statistics().unwrap();
            assert_eq!(after.copied_bytes - before.copied_bytes, len as u64);
            assert_eq!(after.bytes - before.bytes, len + 128);
        }
        assert!(group.statistics().members[0].received.bytes >= 1 << 19);
        group.close().unwrap();
    });
}

#[track_caller]
fn refused<T>(result: Result<T, Error>, says: &str) {
    match result.err() {
        Some(Error::Invalid(reason)) if reason.contains(says) => {}
        other => panic!("{other:?}"),
    }
}

fn wrong_calls_are_refused_and_change_nothing(rig: &Rig) {
    let nodes = rig.nodes(2);
    refused(nodes[0].join_logged(1, &addresses(&nodes), 2), "leave no member");
    logged(&nodes, 0, |me, group| {
        let fixture = || Log::read_from(FIXTURE).unwrap();
        if me == 0 {
            refused(group.resume(fixture()), "rank 1 of 2, and this member is rank 0 of 2");
        }
        refused(group.multicast("hello"), "built-in collectives");
        refused(group.recv(), "built-in collectives");
        refused(
            group.plan_broadcast(0, 8, |shape| Schedule::Chain.plan(shape)),
            "built-in collectives",
        );
        refused(group.shrink(), "recovers by itself");
        refused(group.accumulator::<u8, _>(Sum, 0, 1), "built-in collectives");
        refused(group.checkpoint(|_| Ok(())), "must follow `region`");
        refused(group.allreduce(Sum, &[1], &mut [0; 2]), "the input has 4 bytes");
        refused(group.broadcast(2, &mut []), "no rank 2");
        group.region(5).unwrap();
        refused(group.resume(fixture()), "before the first call or region");
        refused(group.region(5), "labels must grow");
        let late = group.duplicate().unwrap();
        refused(group.checkpoint(|_| Ok(())), "no call between them");
        group.region(6).unwrap();
        refused(group.checkpoint(|_| Ok(())), "must be made before the first region");
        drop(late);
        group.checkpoint(|_| Ok(())).unwrap();
        group.close().unwrap();
    });
    let ([_node], [plain]) = rig.group();
    plain.region(0).unwrap();
    refused(plain.checkpoint(|_| Ok(())), "keeps no log");
}

fn a_call_that_no_message_could_replay_is_refused(rig: &Rig) {
    logged(&nodes(&rig.builder().max_payload(10_000), 2), 0, |_, group| {
        refused(group.allreduce_in_place(Sum, &mut [1u8; 10_001]), "VERBCAST_MAX_PAYLOAD");
        group.allreduce_in_place(Sum, &mut [1u8; 10_000]).unwrap();
        group.close().unwrap();
    });
}

fn a_timeout_names_the_slow_member(rig: &Rig) {
    let (timed_out, news) = channel();
    let news = Mutex::new(news);
    logged(&rig.nodes(2), 0, |me, group| {
        group.barrier().unwrap();
        if me == 0 {
            let timeout =
                group.start_barrier().wait_timeout(Duration::from_millis(20)).unwrap_err();
            timed_out.send(()).unwrap();
            assert!(timeout.to_string().ends_with("waiting for rank 1"), "{timeout}");
            timeout.handle.wait().unwrap();
        } else {
            news.lock().unwrap().recv().unwrap();
            group.barrier().unwrap();
        }
        group.close().unwrap();
    });
}

fn a_replacement_that_differs_fails_all_members(rig: &Rig) {
    type Stray = fn(&Group) -> Result<(), Error>;
    let strays: [(Stray, &str); 3] = [
        (|group| group.broadcast(1, &mut [2]), "differs from the log in its data"),
        (|group| group.broadcast(0, &mut [1]), "differs from the log: it is"),
        (|group| group.region(9).and_then(|()| group.broadcast(1, &mut [1])), "in region 9"),
    ];
    for (stray, says) in strays {
        let ends = logged(&rig.nodes(3), 1, |at, group| {
            group.region(0)?;
            if at == 2 { stray(&group) } else { group.broadcast(1, &mut [1]) }?;
            group.barrier()?;
            if at == 1 { Ok(()) } else { group.close() }
        });
        for end in [&ends[0], &ends[2]] {
            assert!(matches!(end, Err(Error::Replay(it)) if it.contains(says)), "{end:?}");
        }
    }
}
