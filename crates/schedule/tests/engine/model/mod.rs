//! A model application on every node, faults to inflict on it, and a ledger that checks it.
//!
//! A run of a single seed tells its story.

macro_rules! trace {
    ($($words:tt)*) => {
        if *$crate::model::TELLS {
            println!($($words)*);
        }
    };
}

mod ledger;
mod process;
mod work;

use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::time::Duration;

pub use ledger::Rare;
use ledger::{DECREE, Ledger};
use process::{Orders, Process};
use verbcast_schedule::engine::{Settings, Tuning};

use crate::application::{Member, Operation, output, rank};
use crate::seeds::seeds;
use crate::world::World;

static TELLS: LazyLock<bool> = LazyLock::new(|| seeds(0).count() == 1);

const HEARTBEAT: Duration = Duration::from_millis(300);
const JOIN: Duration = Duration::from_millis(1500);

#[derive(Clone, Debug)]
pub enum Fault {
    Kill(usize),
    /// A new process takes a node's address.
    Restart(usize),
    Leave(usize),
    Stop(usize),
    /// The first node evicts the second.
    Evict(usize, usize),
    /// A node calls `shrink` for no reason.
    Supersede(usize),
    /// The link between two nodes breaks, so that each suspects the other.
    Sever(usize, usize),
    Partition(Vec<usize>),
    /// Ends the partition, and wakes the nodes that are stopped.
    Heal,
    /// The authority names a generation.
    Decree(Vec<usize>),
}

pub struct Run {
    pub world: World,
    log: Ledger,
    orders: Orders,
    processes: Vec<Option<Process>>,
    /// The first members that no fault has touched, for as long as nobody can have cause to
    /// suspect them.
    innocent: BTreeSet<usize>,
    /// Those that have left, which fails no group.
    leavers: Vec<usize>,
    /// A second group of two, until a fault touches it, and its broadcasts.
    bystanders: Option<(Vec<Member>, Vec<Operation>)>,
}

impl Run {
    /// The first `members` of the nodes have just called `join`. `salt` changes only payloads.
    pub fn new(seed: u64, (members, nodes): (usize, usize), salt: usize) -> Self {
        let memory_budget = if seed.is_multiple_of(5) { 50_000 } else { 1 << 20 };
        let settings = Settings {
            heartbeat_timeout: HEARTBEAT,
            join_timeout: JOIN,
            memory_budget,
            ..Settings::default()
        };
        let mut world = World::with_settings(seed, nodes, settings);
        // A link by shared memory takes longer to make than a whole run on simulated ones.
        if seed % 16 > 1 {
            world = world.spread();
        }
        let block_bytes = world.pick(&[None, Some(1500), Some(3000), Some(3000)]);
        let tuning = Tuning { block_bytes, stable: world.random.bool(), ..world.any_tuning() };
        trace!("{members} of {nodes} nodes, {tuning:?}");
        let bystanders = (world.random.u32(..4) == 0).then(|| {
            let pair = world.shuffled(nodes);
            (world.form(1, &pair[..2]), Vec::new())
        });
        let (mut log, orders) = (Ledger::new(seed, salt), Orders { tuning, ..Orders::default() });
        log.lists.insert(0, Vec::from_iter(0..members));
        let processes = Vec::from_iter((0..nodes).map(|node| {
            let mut process = Process::new(node, 0, &mut world);
            if node < members {
                process.join(&orders, &mut world, &log);
            }
            Some(process)
        }));
        let (innocent, leavers) = ((0..members).collect(), Vec::new());
        Self { world, log, orders, processes, innocent, leavers, bystanders }
    }

    pub fn step(&mut self) {
        self.world.step();
        for (node, process) in self.processes.iter_mut().enumerate() {
            if let Some(process) = process.as_mut().filter(|_| !self.world.nodes[node].stopped) {
                process.step(&self.orders, &mut self.world, &mut self.log);
            }
        }
    }

    /// Steps until the first generation has formed everywhere.
    pub fn form(&mut self) {
        while self.log.lives.len() < self.log.lists[&0].len() {
            self.step();
        }
    }

    /// How many members have seen a generation after the first.
    pub fn recovered(&self) -> usize {
        let seats = self.processes.iter().flatten().filter_map(|it| it.seat.as_ref());
        seats.filter(|seat| seat.generation != 0).count()
    }

    /// How many generations any member has seen formed.
    pub fn formed(&self) -> usize {
        self.log.formed.len()
    }

    pub fn alive(&self) -> Vec<usize> {
        (0..self.processes.len()).filter(|&node| self.world.is_alive(node)).collect()
    }

    /// The process at `node`, if it can act.
    fn awake(&mut self, node: usize) -> Option<&mut Process> {
        self.processes[node].as_mut().filter(|_| !self.world.nodes[node].stopped)
    }

    fn touch(&mut self, node: usize) {
        self.innocent.remove(&node);
        self.bystanders
            .take_if(|(pair, _)| pair.iter().any(|it| it.node == node))
            .into_iter()
            .for_each(|(pair, calls)| {
                calls.into_iter().for_each(|call| call.abandon(&mut self.world));
                pair.into_iter().for_each(|member| self.world.leave(member));
            });
    }

    pub fn inflict(&mut self, fault: Fault) {
        trace!("at {:?}: {fault:?}", self.world.sim.now());
        self.world.stir();
        if let Some((pair, calls)) = &mut self.bystanders {
            calls.extend(
                [0, 1].map(|me| self.world.broadcast(pair, me, 0, self.log.bytes(0, 9000))),
            );
        }
        // A join that fails has no successor.
        if self.log.lives.len() < self.log.lists[&0].len() {
            self.innocent.clear();
        }
        match fault {
            Fault::Kill(node) => {
                self.touch(node);
                self.world.kill(node);
                self.processes[node] = None;
            }
            Fault::Restart(node) => {
                self.inflict(Fault::Kill(node));
                self.world.restart(node);
                self.processes[node] =
                    Some(Process::new(node, self.orders.decree, &mut self.world));
            }
            Fault::Leave(node) if self.awake(node).is_some() => {
                self.innocent.remove(&node);
                self.leavers.push(node);
                self.processes[node].as_mut().unwrap().leave(&mut self.world);
            }
            Fault::Stop(node) if self.world.is_alive(node) => {
                self.touch(node);
                self.world.nodes[node].stopped = true;
            }
            Fault::Evict(node, other) => {
                if let Some(seat) = self.awake(node).and_then(Process::running)
                    && let Some(at) = seat.list.iter().position(|&it| it == other)
                {
                    let group = seat.member.group;
                    self.world.engine(node).evict(group, rank(at)).unwrap();
                    self.innocent.remove(&other);
                }
            }
            Fault::Supersede(node) => self
                .awake(node)
                .and_then(Process::running)
                .into_iter()
                .for_each(|it| it.has_failed = true),
            Fault::Sever(a, b) => {
                [a, b].into_iter().for_each(|node| self.touch(node));
                self.innocent.clear();
                self.world.sim.sever(a, b);
            }
            Fault::Partition(side) => {
                self.heal();
                self.world.partition(&side);
                let nodes = 0..self.processes.len();
                let side = Vec::from_iter(nodes.filter(|&it| !self.world.is_cut(side[0], it)));
                side.into_iter().for_each(|node| self.touch(node));
            }
            Fault::Heal => self.heal(),
            Fault::Decree(list) => {
                self.innocent.clear();
                self.orders.decree += DECREE;
                self.log.lists.insert(self.orders.decree, list);
            }
            Fault::Leave(_) | Fault::Stop(_) => {}
        }
    }

    fn is_healthy(&self) -> bool {
        let nodes = self.world.nodes.iter().enumerate();
        nodes.into_iter().all(|(index, node)| !node.stopped && !self.world.is_cut(0, index))
    }

    /// Those who come back have lost links, and so suspect anybody.
    fn heal(&mut self) {
        if !self.is_healthy() {
            self.innocent.clear();
            self.world.partition(&[]);
            self.world.nodes.iter_mut().for_each(|node| node.stopped = false);
        }
    }

    /// Steps until each process that can act is stranded, or in a generation whose members all run
    /// and have all of each other's messages. Returns the nodes and the lives of that generation.
    fn converge(&mut self) -> (Vec<usize>, Vec<usize>) {
        self.orders.ending = true;
        let deadline = self.world.sim.now() + 20 * JOIN;
        loop {
            self.step();
            let awake = self.processes.iter().zip(&self.world.nodes).filter(|(_, it)| !it.stopped);
            let awake = awake.filter_map(|(process, _)| process.as_ref());
            let is_late = self.world.sim.now() > deadline;
            if let Some(busy) = awake.clone().find(|it| !it.is_at_rest(&self.orders, &self.log)) {
                assert!(!is_late, "a process never comes to rest: {}", busy.describe());
                continue;
            }
            let seats = awake.filter_map(|it| it.seat.as_ref()).filter(|it| !it.has_failed);
            let (nodes, lives): (Vec<_>, Vec<_>) =
                seats.clone().map(|it| (it.member.node, it.who)).unzip();

            let agree = seats.clone().all(|seat| {
                seats.clone().all(|it| it.generation == seat.generation)
                    && seat.list.iter().all(|it| nodes.contains(it) || self.leavers.contains(it))
            });
            let has_all = |&a: &usize| lives.iter().all(|&b| a == b || self.log.has_all(a, b));
            if agree && lives.iter().all(has_all) {
                trace!("at rest: {nodes:?}");
                return (nodes, lives);
            }
            assert!(!is_late, "{}", if agree { "a message is lost" } else { "members disagree" });
        }
    }

    /// Lets the run come to an end, checks all, and returns the rare paths that it took.
    pub fn finish(mut self) -> Vec<Rare> {
        let mut last = self.converge();
        if 2 * self.innocent.len() > self.log.lists[&0].len() {
            let (innocent, nodes) = (&self.innocent, &last.0);
            let go_on = innocent.iter().all(|node| nodes.contains(node));
            assert!(go_on, "{innocent:?} are a sound majority, and {nodes:?} go on");
        }
        if !self.is_healthy() {
            self.inflict(Fault::Heal);
            last = self.converge();
        }
        let alive = self.alive();
        if last.0.is_empty() && !alive.is_empty() {
            (0..50).for_each(|_| self.step());
            self.inflict(Fault::Decree(alive.clone()));
            last = self.converge();
            assert_eq!(last.0, alive, "the authority's list did not form");
        }
        if let Some((pair, mut calls)) = self.bystanders.take() {
            self.log.rare.push(Rare::Bystanders);
            calls.extend(
                [0, 1].map(|me| self.world.broadcast(&pair, me, 0, self.log.bytes(0, 9000))),
            );
            for outcome in self.world.wait(calls) {
                assert!(*output(outcome) == *self.log.bytes(0, 9000));
            }
            pair.into_iter().for_each(|member| self.world.leave(member));
        }
        self.processes.iter_mut().flatten().for_each(|process| process.leave(&mut self.world));
        let deadline = self.world.sim.now() + 2 * JOIN;
        while !alive.iter().all(|&node| self.world.engine(node).is_empty()) {
            assert!(self.world.sim.now() < deadline, "a group, a ticket or budget has leaked");
            self.step();
        }
        self.log.close(&last.1, self.orders.tuning.stable);
        self.log.rare
    }
}
