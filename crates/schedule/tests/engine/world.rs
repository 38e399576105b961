//! Nodes, the network between them, and the clock: all that an engine's owner provides.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::task::Waker;
use std::time::Duration;

use fastrand::Rng;
use verbcast_fabric::sim::{MAX_DELAY, Sim};
use verbcast_fabric::{Address, Distance, Error, Link, Pool};
use verbcast_schedule::engine::{Distances, Engine, Settings, TICK};

/// Shorter than any probe or heartbeat interval, so that no timer can hide a lost wake-up.
const STALL: Duration = Duration::from_millis(200);
/// Bounds each node's file descriptors, of which a shared-memory link takes two at each end.
const NODES_PER_HOST: usize = 6;
/// How long a dial waits for a node that is stopped or cut off.
const HANDSHAKE: Duration = Duration::from_millis(600);

thread_local! {
    /// The memory of earlier worlds. Mapping it afresh would take longer than most runs.
    static SPARE: RefCell<(Sim, Vec<Pool>)> = RefCell::new((Sim::new(0), Vec::new()));
    /// Whether this thread's world is one host, by its links and by its addresses.
    static IS_ONE_HOST: Cell<bool> = const { Cell::new(false) };
}

fn pool() -> Pool {
    SPARE.with_borrow_mut(|(_, pools)| pools.pop()).unwrap_or_else(|| Pool::new().unwrap())
}

/// Plans take hosts from addresses, and must work whatever the links turn out to be.
pub fn address(node: usize) -> Address {
    let host = if IS_ONE_HOST.get() { 0 } else { node / 2 % 5 };
    SocketAddr::from(([192, 0, 2, host as u8], node as u16)).into()
}

pub struct Node {
    /// `None` while the node is dead.
    engine: Option<Engine>,
    pub pool: Pool,
    /// Nodes of one host are linked by shared memory.
    pub host: usize,
    /// A stopped node takes no turns.
    pub stopped: bool,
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
    /// The pairs of nodes that cannot reach each other.
    cuts: BTreeSet<(usize, usize)>,
    /// How long nothing has moved.
    idle: Duration,
}

impl Drop for World {
    fn drop(&mut self) {
        let pools = self.nodes.iter().map(|node| node.pool.clone());
        SPARE.with_borrow_mut(|spare| {
            spare.0 = self.sim.clone();
            spare.1.extend(pools);
        });
    }
}

impl World {
    pub fn new(seed: u64, nodes: usize) -> Self {
        Self::with_settings(seed, nodes, Settings::default())
    }

    /// The seed chooses among simulated links, shared memory and a mix, and sometimes one host.
    pub fn with_settings(seed: u64, nodes: usize, settings: Settings) -> Self {
        let mut random = Rng::with_seed(seed);
        IS_ONE_HOST.set(seed % 6 == 4 && nodes <= NODES_PER_HOST);
        let nodes = (0..nodes).map(|node| {
            let host = match seed % 3 {
                0 => node,
                1 => node / NODES_PER_HOST,
                _ => random.usize(..nodes.div_ceil(2)),
            };
            let pool = pool();
            // Nodes measure for themselves, so they need not agree.
            let digit = Rng::with_seed(seed << 8 ^ node as u64).usize(..3);
            let distances =
                Distances::Assumed([None, Some(Distance::Near), Some(Distance::Far)][digit]);
            let engine = Some(Engine::new(
                address(node),
                pool.clone(),
                Settings { distances, ..settings.clone() },
            ));
            let (stopped, born, next_tick) = Default::default();
            Node { engine, pool, host, stopped, born, next_tick }
        });
        let (nodes, (dials, arrivals, cuts, idle)) = (nodes.collect(), Default::default());
        let sim = SPARE.with_borrow(|(sim, _)| sim.followed_by(seed));
        Self { sim, random, nodes, settings, dials, arrivals, cuts, idle }
    }

    /// Gives every node a host of its own, so that all links are simulated.
    pub fn spread(mut self) -> Self {
        self.nodes.iter_mut().enumerate().for_each(|(index, node)| node.host = index);
        self
    }

    /// Puts all nodes on one host, however many they are.
    pub fn gathered(mut self) -> Self {
        IS_ONE_HOST.set(true);
        for index in 0..self.nodes.len() {
            self.nodes[index].host = 0;
            self.restart(index);
        }
        self
    }

    pub fn engine(&mut self, node: usize) -> &mut Engine {
        self.nodes[node].engine.as_mut().expect("the node is alive")
    }

    pub fn is_alive(&self, node: usize) -> bool {
        self.nodes[node].engine.is_some()
    }

    pub fn kill(&mut self, node: usize) {
        (self.nodes[node].engine, self.nodes[node].stopped) = (None, false);
        self.dials.retain(|dial| dial.ends.0 != node);
        self.arrivals.retain(|arrival| arrival.ends.0 != node);
    }

    /// Starts a new process at a dead node's address.
    pub fn restart(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        node.engine = Some(Engine::new(address(index), node.pool.clone(), self.settings.clone()));
        (node.born, node.stopped) = (self.sim.now(), false);
    }

    /// Cuts `side` off from the nodes of other hosts, and ends any earlier partition.
    pub fn partition(&mut self, side: &[usize]) {
        let hosts = Vec::from_iter(side.iter().map(|&node| self.nodes[node].host));
        let inside = Vec::from_iter(self.nodes.iter().map(|node| hosts.contains(&node.host)));
        self.cuts.clear();
        for (a, b) in (0..inside.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            self.sim.partition(a, b, inside[a] != inside[b]);
            self.cuts.extend([(a, b), (b, a)].into_iter().filter(|_| inside[a] != inside[b]));
        }
    }

    pub fn is_cut(&self, a: usize, b: usize) -> bool {
        self.cuts.contains(&(a, b))
    }

    /// Whether nothing is in flight.
    pub fn is_calm(&self) -> bool {
        self.idle > 4 * MAX_DELAY
    }

    /// Keeps time from leaping, as the application has done something.
    pub fn stir(&mut self) {
        self.idle = Duration::ZERO;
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
            let silent = self.nodes[to].stopped || self.is_cut(from, to);
            if self.arrivals.iter().any(|arrival| arrival.ends == dial.ends) {
                continue;
            } else if self.nodes[from].stopped {
                self.dials.push(dial);
                continue;
            } else if self.is_alive(to) && !silent {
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
            } else if now < dial.deadline || (silent && now < dial.due + HANDSHAKE) {
                self.dials.push(dial);
                continue;
            } else {
                self.engine(from).attach(&address(to), Err(Error::Closed));
            }
            moved = true;
        }
        let is_due = |it: &mut Arrival| it.due <= now && !self.nodes[it.ends.0].stopped;
        for arrival in self.arrivals.extract_if(.., is_due).collect::<Vec<_>>() {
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
        let calm = self.is_calm();
        for index in self.shuffled(self.nodes.len()) {
            let node = &mut self.nodes[index];
            let Some(engine) = &mut node.engine else { continue };
            if node.stopped || (self.idle.is_zero() && self.random.u32(..4) == 0) {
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
        self.until(|world| world.is_calm());
    }
}
