//! Nodes, the network between them, and the clock: all that an engine's owner provides.

use std::net::SocketAddr;
use std::task::Waker;
use std::time::Duration;

use fastrand::Rng;
use verbcast_fabric::sim::{MAX_DELAY, Sim};
use verbcast_fabric::{Address, Error, Link, Pool};
use verbcast_schedule::engine::{Engine, Settings, TICK};

/// Shorter than any probe or heartbeat interval, so that no timer can hide a lost wake-up.
const STALL: Duration = Duration::from_millis(200);
/// Bounds each node's file descriptors, of which a shared-memory link takes two at each end.
const NODES_PER_HOST: usize = 6;

/// Runs `test` on seeds `0..count`, or on those of `VERBCAST_SEEDS`.
pub fn for_seeds(count: u64, test: impl Fn(u64)) {
    struct Report(u64);
    impl Drop for Report {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("to reproduce: VERBCAST_SEEDS={}..{}", self.0, self.0 + 1);
            }
        }
    }
    let seeds = std::env::var("VERBCAST_SEEDS").map_or(0..count, |range| {
        let (start, end) = range.split_once("..").expect("VERBCAST_SEEDS is a range such as 0..9");
        start.parse().unwrap()..end.parse().unwrap()
    });
    seeds.map(Report).for_each(|report| test(report.0));
}

/// Plans take hosts from addresses, and must work whatever the links turn out to be.
pub fn address(node: usize) -> Address {
    SocketAddr::from(([192, 0, 2, (node / 2 % 5) as u8], node as u16)).into()
}

pub struct Node {
    /// `None` while the node is dead.
    engine: Option<Engine>,
    pub pool: Pool,
    /// Nodes of one host are linked by shared memory.
    pub host: usize,
    born: Duration,
    next_tick: Duration,
}

struct Dialling {
    ends: (usize, usize),
    due: Duration,
    deadline: Duration,
}

/// One end of a link that its node has yet to be given.
struct Arrival {
    ends: (usize, usize),
    due: Duration,
    link: Link,
}

pub struct World {
    pub sim: Sim,
    pub random: Rng,
    pub nodes: Vec<Node>,
    settings: Settings,
    dials: Vec<Dialling>,
    arrivals: Vec<Arrival>,
    /// How long nothing has moved.
    idle: Duration,
}

impl World {
    pub fn new(seed: u64, nodes: usize) -> Self {
        Self::with_settings(seed, nodes, Settings::default())
    }

    /// The seed chooses among simulated links, shared memory and a mix.
    pub fn with_settings(seed: u64, nodes: usize, settings: Settings) -> Self {
        let mut random = Rng::with_seed(seed);
        let nodes = (0..nodes).map(|node| {
            let host = match seed % 3 {
                0 => node,
                1 => node / NODES_PER_HOST,
                _ => random.usize(..nodes.div_ceil(2)),
            };
            let pool = Pool::new().unwrap();
            let engine = Some(Engine::new(address(node), pool.clone(), settings.clone()));
            Node { engine, pool, host, born: Duration::ZERO, next_tick: Duration::ZERO }
        });
        let (nodes, (dials, arrivals, idle)) = (nodes.collect(), Default::default());
        Self { sim: Sim::new(seed), random, nodes, settings, dials, arrivals, idle }
    }

    /// Gives every node a host of its own, so that all links are simulated.
    pub fn spread(mut self) -> Self {
        self.nodes.iter_mut().enumerate().for_each(|(index, node)| node.host = index);
        self
    }

    pub fn engine(&mut self, node: usize) -> &mut Engine {
        self.nodes[node].engine.as_mut().expect("the node is alive")
    }

    pub fn is_alive(&self, node: usize) -> bool {
        self.nodes[node].engine.is_some()
    }

    pub fn kill(&mut self, node: usize) {
        self.nodes[node].engine = None;
        self.dials.retain(|dial| dial.ends.0 != node);
        self.arrivals.retain(|arrival| arrival.ends.0 != node);
    }

    /// Starts a new process at a dead node's address.
    pub fn restart(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        node.pool = Pool::new().unwrap();
        node.engine = Some(Engine::new(address(index), node.pool.clone(), self.settings.clone()));
        node.born = self.sim.now();
    }

    pub fn shuffled(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..count).collect();
        self.random.shuffle(&mut order);
        order
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.random.fill(&mut bytes);
        bytes
    }

    fn soon(&mut self) -> Duration {
        self.sim.now() + MAX_DELAY.mul_f64(self.random.f64())
    }

    fn take_dials(&mut self, from: usize) {
        while let Some(dial) = self.engine(from).next_dial() {
            let to = (0..self.nodes.len()).find(|&to| address(to) == dial.address).unwrap();
            let (due, deadline) = (self.soon(), self.sim.now() + dial.patience);
            self.dials.push(Dialling { ends: (from, to), due, deadline });
        }
    }

    /// As an endpoint does, makes one link of dials that cross.
    fn connect(&mut self) -> bool {
        let (now, mut moved) = (self.sim.now(), false);
        for dial in self.dials.extract_if(.., |dial| dial.due <= now).collect::<Vec<_>>() {
            let (from, to) = dial.ends;
            if self.arrivals.iter().any(|arrival| arrival.ends == dial.ends) {
                continue;
            } else if self.is_alive(to) {
                let (a, b) = (&self.nodes[from], &self.nodes[to]);
                let links = match a.host == b.host {
                    true => Sim::shared_memory_link(&a.pool, &b.pool),
                    false => self.sim.link(from, to),
                };
                let (near, far) = links.unwrap();
                self.arrivals.retain(|arrival| arrival.ends != (to, from));
                for (ends, link) in [((from, to), near), ((to, from), far)] {
                    let due = self.soon();
                    self.arrivals.push(Arrival { ends, due, link });
                }
            } else if now < dial.deadline {
                self.dials.push(dial);
                continue;
            } else {
                self.engine(from).attach(&address(to), Err(Error::Closed));
            }
            moved = true;
        }
        for arrival in self.arrivals.extract_if(.., |it| it.due <= now).collect::<Vec<_>>() {
            let (node, peer) = arrival.ends;
            self.take_dials(node);
            self.dials.retain(|dial| dial.ends != arrival.ends);
            self.engine(node).attach(&address(peer), Ok(arrival.link));
            moved = true;
        }
        moved
    }

    /// Gives most nodes a turn, in random order, and lets a little time pass.
    pub fn step(&mut self) {
        let (now, mut moved) = (self.sim.now(), self.connect());
        let calm = self.idle > 4 * MAX_DELAY;
        for index in self.shuffled(self.nodes.len()) {
            let node = &mut self.nodes[index];
            let Some(engine) = &mut node.engine else { continue };
            if self.idle.is_zero() && self.random.u32(..4) == 0 {
                continue;
            }
            moved |= engine.turn();
            if now >= node.next_tick {
                engine.tick(now - node.born);
                node.pool.sweep();
                node.next_tick = now + TICK;
            }
            engine.take_wakers().into_iter().for_each(Waker::wake);
            self.take_dials(index);
        }
        let passed = if calm && !moved { TICK / 2 } else { MAX_DELAY / self.random.u32(2..20) };
        self.idle = if moved { Duration::ZERO } else { self.idle + passed };
        self.sim.advance(passed);
    }

    pub fn steps(&mut self, most: u32) {
        (0..self.random.u32(..=most)).for_each(|_| self.step());
    }

    /// Steps until `done`, which must not depend on a timer.
    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        self.idle = Duration::ZERO;
        let mut stalled = false;
        self.within(Duration::from_secs(20), |world| {
            stalled = world.idle > STALL;
            stalled || done(world)
        });
        assert!(!stalled, "nothing moves any more");
    }

    /// Steps until `done`, which must take no longer than `limit`.
    #[track_caller]
    pub fn within(&mut self, limit: Duration, mut done: impl FnMut(&mut Self) -> bool) {
        let deadline = self.sim.now() + limit;
        while !done(self) {
            assert!(self.sim.now() < deadline, "not done within {limit:?}");
            self.step();
        }
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.sim.now() + time;
        self.idle = Duration::ZERO;
        self.within(2 * time, |world| world.sim.now() >= end);
    }

    /// Steps until nothing is in flight.
    pub fn settle(&mut self) {
        self.until(|world| world.idle > 4 * MAX_DELAY);
    }
}
