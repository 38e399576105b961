//! What the engine itself costs a member. One thread turns two engines, linked by shared memory, on
//! payloads and blocks so short that moving them takes no time.

use std::thread;
use std::time::{Duration, Instant};

use verbcast_fabric::{Buffer, Config, Endpoint, Key};
use verbcast_reduce::{Sum, allreduce};
use verbcast_schedule::engine::{
    Collective, Engine, Generation, GroupId, GroupName, Operands, SMALL_BYTES, Settings, Ticket,
    Tuning,
};
use verbcast_schedule::plan::Rank;

const BLOCK_BYTES: usize = 64;
const BLOCKS: usize = 4096;
const BATCHES: usize = 101;

struct Member {
    engine: Engine,
    endpoint: Endpoint,
    group: GroupId,
    running: Option<Ticket>,
    buffers: [Buffer; 2],
}

impl Member {
    /// Returns whether the call has been queued.
    #[inline(always)]
    fn start(&mut self, call: &Collective) -> bool {
        let Self { engine, group, running, buffers: [input, output], .. } = self;
        *running = engine.start(*group, call, Operands::Buffers(input, output), 0).unwrap();
        running.is_some()
    }
}

fn pair(block_bytes: Option<usize>) -> [Member; 2] {
    let config = Config::new(Key::generate().unwrap());
    let ends = [(); 2].map(|()| Endpoint::bind(config.clone()).unwrap());
    let list = ends.each_ref().map(|end| end.address().clone());
    let dial = |from: usize| ends[from].connect(&list[1 - from], Duration::from_secs(10));
    let (near, far) = thread::scope(|scope| {
        let far = scope.spawn(|| dial(1));
        (dial(0).unwrap(), far.join().unwrap().unwrap())
    });
    let mut pair = ends.map(|endpoint| {
        let (address, pool) = (endpoint.address().clone(), endpoint.pool().clone());
        let mut engine = Engine::new(address, pool, Settings::default());
        let name = GroupName { id: 1, generation: Generation(0) };
        let tuning = Tuning { block_bytes, ..Tuning::default() };
        let joining = engine.join(name, &list, tuning, false).unwrap();
        let (group, running) = (joining.group, Some(joining.ticket));
        Member { engine, endpoint, group, running, buffers: Default::default() }
    });
    pair[0].engine.attach(&list[1], Ok(near));
    pair[1].engine.attach(&list[0], Ok(far));
    finish(&mut pair);
    pair
}

fn finish(pair: &mut [Member; 2]) {
    while pair.iter().any(|member| member.running.is_some()) {
        for member in &mut *pair {
            member.engine.turn();
            match member.running.take().map(|ticket| member.engine.outcome(ticket, None)) {
                Some(Ok(outcome)) => {
                    assert_eq!(outcome.error, None);
                    member.buffers = outcome.buffers.unwrap_or_default();
                }
                Some(Err(ticket)) => member.running = Some(ticket),
                None => {}
            }
        }
    }
}

/// The nanoseconds that one member spends on a call, in the median batch. As in the library, the
/// compiler sees what kind of call it is.
fn time(make: impl Fn() -> Collective, block_bytes: Option<usize>, calls: usize) -> f64 {
    let (mut pair, call) = (pair(block_bytes), make());
    for member in &mut pair {
        let lens = [if call.in_place { 0 } else { call.len }, call.len];
        member.buffers = lens.map(|len| member.endpoint.pool().zeroed(len).unwrap());
    }
    let mut batches = [(); BATCHES].map(|()| {
        let start = Instant::now();
        for _ in 0..calls {
            let [near, far] = &mut pair;
            if near.start(&make()) | far.start(&make()) {
                finish(&mut pair);
            }
        }
        start.elapsed().as_secs_f64() * 1e9 / (2 * calls) as f64
    });
    batches.sort_by(f64::total_cmp);
    batches[BATCHES / 2]
}

fn main() {
    let (broadcast, sum) = (|len| Collective::broadcast(Rank(0), len), allreduce::<f32, Sum>);
    let (shortest, many) = (SMALL_BYTES + BLOCK_BYTES, BLOCKS * BLOCK_BYTES);
    let halves = Some(SMALL_BYTES / 2 + BLOCK_BYTES);
    let per_block = |call: Collective| time(|| call, Some(BLOCK_BYTES), 2) / BLOCKS as f64;
    for (what, ns) in [
        ("a broadcast of 8 B", time(|| broadcast(8), None, 10_000)),
        ("a block of a broadcast", per_block(broadcast(many))),
        ("a block of an allreduce", per_block(sum(many))),
        ("the shortest broadcast in blocks", time(|| broadcast(shortest), halves, 1000)),
        ("the shortest allreduce in blocks", time(|| sum(shortest), halves, 1000)),
    ] {
        println!("{what:34} {ns:6.1} ns");
    }
}
