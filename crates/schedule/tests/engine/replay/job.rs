//! The processes of a logged job, and its launcher: it restarts the killed, and holds the meetings.

use std::cell::RefCell;
use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use verbcast_schedule::engine::{Error, GroupId, Replacements, Settings, Tuning};

use super::program::{Disk, Program, Progress, SWEEPS};
use crate::application::{Member, name};
use crate::world::{World, address};

#[derive(Clone, Copy, PartialEq)]
pub enum Cast {
    Restarts,
    Spares(usize),
}

#[derive(Clone, Copy)]
pub struct Script {
    pub members: usize,
    pub cast: Cast,
    /// The floats of a vector.
    pub words: usize,
    pub log_bytes: usize,
    pub checkpoints: bool,
    /// Checkpoints have no history.
    pub bare: bool,
    /// A replacement makes another call than the member did.
    pub strays: bool,
    /// The last rank's first process never closes.
    pub last_waits: bool,
    /// The calls are such that the others can leave rank 0, which is slow, far behind.
    pub skewed: bool,
}

impl Default for Script {
    fn default() -> Self {
        let (bare, strays, last_waits, skewed) = Default::default();
        let (members, cast, log_bytes, checkpoints) = (3, Cast::Restarts, 1 << 30, true);
        Self { members, cast, words: 5, log_bytes, checkpoints, bare, strays, last_waits, skewed }
    }
}

type Task = Pin<Box<dyn Future<Output = Result<(), Error>>>>;

enum State {
    /// It waits for its first list.
    New,
    Running(GroupId, Task),
    Ended(Result<(), Error>),
    Dead,
}

struct Process {
    node: usize,
    state: State,
    progress: Rc<Progress>,
    /// A list that is on its way to it.
    generation: Option<u64>,
}

pub struct Job {
    world: Rc<RefCell<World>>,
    script: Script,
    disk: Rc<Disk>,
    /// All that there have been.
    processes: Vec<Process>,
    meetings: u64,
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.processes.iter().try_for_each(|Process { node, state, progress, .. }| {
            let state = match state {
                State::New => "is new".into(),
                State::Running(id, _) => {
                    format!("needs a list: {:?}", self.world(|it| it.engine(*node).needs_list(*id)))
                }
                State::Ended(ended) => format!("ended with {ended:?}"),
                State::Dead => "is dead".into(),
            };
            write!(f, "\nnode {node} {state}, after sweeps {:?}", progress.sweeps.borrow())
        })
    }
}

impl Job {
    pub fn start(seed: u64, script: Script) -> Self {
        let nodes = script.members + if let Cast::Spares(count) = script.cast { count } else { 0 };
        let (log_bytes, heartbeat_timeout) = (script.log_bytes, Duration::from_secs(1));
        let settings = Settings { log_bytes, heartbeat_timeout, ..Settings::default() };
        let world = Rc::new(World::with_settings(seed, nodes, settings).into());
        let disk = Rc::new(vec![None; script.members].into());
        let mut job = Self { world, script, disk, processes: Vec::new(), meetings: 0 };
        (0..nodes).for_each(|node| job.spawn(node));
        // Spares replace members of a group, so that has to form first.
        while script.cast != Cast::Restarts
            && (0..script.members).any(|it| job.holder(it).is_none())
        {
            job.step();
        }
        job
    }

    pub fn world<T>(&self, work: impl FnOnce(&mut World) -> T) -> T {
        work(&mut self.world.borrow_mut())
    }

    fn spawn(&mut self, node: usize) {
        let (progress, generation) = Default::default();
        self.processes.push(Process { node, state: State::New, progress, generation });
    }

    fn live(&self) -> impl Iterator<Item = usize> {
        let is_live =
            |&at: &usize| matches!(self.processes[at].state, State::New | State::Running(..));
        (0..self.processes.len()).filter(is_live)
    }

    fn holder(&self, rank: usize) -> Option<usize> {
        self.live().find(|&at| match self.script.cast {
            Cast::Restarts => self.processes[at].node == rank,
            Cast::Spares(_) => self.processes[at].progress.rank.get() == Some(rank),
        })
    }

    pub fn sweep_of(&self, rank: usize) -> u64 {
        let last = |at: usize| self.processes[at].progress.sweeps.borrow().last().copied();
        self.holder(rank).and_then(last).unwrap_or(0)
    }

    /// How many calls lie between the foremost member and the hindmost.
    pub fn spread(&self) -> u64 {
        let calls = self.live().filter_map(|at| {
            let progress = &self.processes[at].progress;
            progress.rank.get().map(|_| progress.calls.get())
        });
        let calls = Vec::from_iter(calls);
        calls.iter().max().zip(calls.iter().min()).map_or(0, |(most, least)| most - least)
    }

    /// The stored log in each rank's last checkpoint.
    pub fn stored_logs(&self) -> Vec<Vec<u8>> {
        self.disk.borrow().iter().flatten().map(|(_, log)| log.clone()).collect()
    }

    pub fn kill_rank(&mut self, rank: usize) {
        let Some(node) = self.stall_rank(rank) else { return };
        self.world(|world| world.kill(node));
        if self.script.cast == Cast::Restarts {
            self.world(|world| world.restart(node));
            self.spawn(node);
        }
    }

    pub fn stall_rank(&mut self, rank: usize) -> Option<usize> {
        let at = self.holder(rank)?;
        let node = self.processes[at].node;
        self.processes[at].state = State::Dead;
        self.world(|world| (world.nodes[node].stopped = true, world.stir()));
        Some(node)
    }

    /// Holds a meeting once every rank's process has come. Its list reaches each at a random time.
    fn meet(&mut self) {
        let (live, nodes) = (Vec::from_iter(self.live()), self.world(|world| world.nodes.len()));
        let waits = |&at: &usize| match self.processes[at] {
            Process { generation: Some(_), .. } => false,
            Process { node, state: State::Running(id, _), .. } => {
                self.world(|world| world.engine(node).needs_list(id)) == Ok(true)
            }
            _ => true,
        };
        if live.len() == nodes && live.iter().all(waits) {
            self.meetings += 1;
            live.iter().for_each(|&at| self.processes[at].generation = Some(self.meetings << 32));
        }
        for at in live {
            let (comes, nonce) = self.world(|world| (world.random.bool(), world.random.u64(..)));
            let Some(generation) = self.processes[at].generation.take_if(|_| comes) else {
                continue;
            };
            let (node, list) = (self.processes[at].node, Vec::from_iter((0..nodes).map(address)));
            self.world(World::stir);
            if let State::Running(id, _) = self.processes[at].state {
                self.world(|it| it.engine(node).bring_list(id, Ok((generation.into(), list))));
                continue;
            }
            let replacements = match self.script.cast {
                Cast::Restarts => Replacements::Lists,
                Cast::Spares(count) => Replacements::Spares(count),
            };
            let (group, seating) = self
                .world(|it| {
                    it.engine(node).join_logged(
                        name(7, generation),
                        &list,
                        Tuning::default(),
                        replacements,
                        nonce,
                    )
                })
                .unwrap();
            let program = Program {
                world: self.world.clone(),
                disk: self.disk.clone(),
                progress: self.processes[at].progress.clone(),
                script: self.script,
                me: Member { node, group },
                is_replacement: at >= self.script.members,
            };
            self.processes[at].state = State::Running(group, Box::pin(program.run(seating)));
        }
    }

    fn step(&mut self) {
        self.meet();
        for at in Vec::from_iter(self.live()) {
            let Process { node, state: State::Running(id, task), .. } = &mut self.processes[at]
            else {
                continue;
            };
            let (node, id) = (*node, *id);
            if let Poll::Ready(ended) = task.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                self.processes[at].state = State::Ended(ended);
                self.world(|world| world.engine(node).leave(id));
            }
        }
        self.world(World::step);
    }

    pub fn steps(&mut self, count: usize) {
        (0..count).for_each(|_| self.step());
    }

    /// Runs to the end at most, and returns the steps taken. Once a member has ended, a process
    /// that waits for a meeting does so in vain.
    pub fn run_while(&mut self, goes_on: impl Fn(&Self) -> bool) -> usize {
        let deadline = self.world(|world| world.sim.now()) + Duration::from_secs(20);
        let is_over = |job: &Self| {
            let has_ended = job.processes.iter().any(|it| matches!(it.state, State::Ended(_)));
            job.live().all(|at| has_ended && matches!(job.processes[at].state, State::New))
        };
        let mut steps = 0;
        while !is_over(self) && goes_on(self) {
            assert!(self.world(|world| world.sim.now()) < deadline, "the job hangs: {self:?}");
            self.step();
            steps += 1;
        }
        steps
    }

    pub fn errors(&self) -> Vec<Error> {
        let errors = self.processes.iter().filter_map(|process| match &process.state {
            State::Ended(ended) => ended.clone().err(),
            _ => None,
        });
        errors.collect()
    }

    /// Whether every process that has got to the end has the result that its rank should have.
    pub fn is_never_wrong(&self, wanted: &[u64]) -> bool {
        let ends =
            self.processes.iter().map(|it| it.progress.rank.get().zip(it.progress.result.get()));
        ends.flatten().all(|(rank, result)| wanted[rank] == result)
    }

    pub fn replayed(&self) -> u64 {
        self.processes.iter().map(|process| process.progress.replayed.get()).sum()
    }

    /// By rank. All processes that have got to the end with a rank agree.
    pub fn results(&self) -> Vec<u64> {
        assert_eq!(self.errors(), []);
        let of_rank = |rank| {
            let all = self.processes.iter().filter(|it| it.progress.rank.get() == Some(rank));
            let mut results = Vec::from_iter(all.filter_map(|it| it.progress.result.get()));
            results.dedup();
            assert_eq!(results.len(), 1, "rank {rank} ended with {results:?}");
            results[0]
        };
        (0..self.script.members).map(of_rank).collect()
    }

    /// Checks the results, that no first process has repeated a sweep, and that nothing is left.
    pub fn expect(&mut self, wanted: &[u64]) {
        assert_eq!(self.results(), wanted);
        self.world(World::settle);
        for (at, Process { node, state, progress, .. }) in self.processes.iter().enumerate() {
            if let State::Ended(_) = state {
                assert!(
                    at >= self.script.members
                        || progress.sweeps.borrow().iter().copied().eq(0..=SWEEPS)
                );
                self.world(|it| {
                    it.within(Duration::from_secs(1), |it| it.engine(*node).is_empty())
                });
            }
        }
    }
}
