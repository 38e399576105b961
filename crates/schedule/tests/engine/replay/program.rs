//! The application: sweeps of every kind of call, each of which depends on all results before it.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::task::Poll;

use bytemuck::cast_slice;
use verbcast_reduce::{Sum, allgather, allreduce, exchange, reduce, reduce_scatter};
use verbcast_schedule::engine::{
    Collective, Engine, Error, GroupId, Kind, Label, Log, Outcome, Ticket,
};

use super::job::Script;
use crate::application::{Member, Operation, rank};
use crate::world::World;

pub const SWEEPS: u64 = 5;

/// By rank: the state and the stored log.
pub type Disk = RefCell<Vec<Option<(u64, Vec<u8>)>>>;

/// What can be seen of a process from outside.
#[derive(Default)]
pub struct Progress {
    pub rank: Cell<Option<usize>>,
    /// The sweeps that it has begun.
    pub sweeps: RefCell<Vec<u64>>,
    /// Its state at the end, once it has called close.
    pub result: Cell<Option<u64>>,
    pub calls: Cell<u64>,
    pub replayed: Cell<u64>,
}

pub struct Program {
    pub world: Rc<RefCell<World>>,
    pub disk: Rc<Disk>,
    pub progress: Rc<Progress>,
    pub script: Script,
    pub me: Member,
    pub is_replacement: bool,
}

fn mix(state: &mut u64, value: impl Hash) {
    let mut hasher = DefaultHasher::new();
    (*state, value).hash(&mut hasher);
    *state = hasher.finish();
}

impl Program {
    fn world<T>(&self, work: impl FnOnce(&mut World) -> T) -> T {
        work(&mut self.world.borrow_mut())
    }

    fn engine<T>(&self, work: impl FnOnce(&mut Engine, GroupId) -> T) -> T {
        self.world(|world| work(world.engine(self.me.node), self.me.group))
    }

    async fn wait(&self, mut operation: Operation) -> Result<Outcome, Error> {
        let is_done = |done| if done { Poll::Ready(()) } else { Poll::Pending };
        poll_fn(|_| is_done(self.world(|world| operation.is_done(world)))).await;
        self.world(World::stir);
        let outcome = operation.outcome();
        outcome.error.clone().map_or(Ok(outcome), Err)
    }

    async fn ticket(&self, ticket: Ticket) -> Result<(), Error> {
        self.wait(Operation::new(self.me.node, Err(ticket))).await.map(drop)
    }

    /// Starts a call on floats of very different sizes, whose sum depends on its order.
    fn start(&self, group: GroupId, call: Collective, state: u64) -> Operation {
        let (me, members) = self.world(|it| it.engine(self.me.node).seat(group)).unwrap();
        let mut random = fastrand::Rng::with_seed(state);
        let float = |_| (random.f64() - 0.5) * f64::from(1 << random.u32(..30));
        let mut whole: Vec<u8> = cast_slice(&Vec::from_iter((0..call.len / 8).map(float))).into();
        let share = call
            .layout(members.len() as u32)
            .share(me.index() % call.shares(members.len() as u32) as usize);
        if call.kind == Kind::Exchange {
            for one in whole.chunks_mut(call.len / members.len()) {
                Label { used: random.u64(..=one.len() as u64 - 16), flags: state }.put_on(one);
            }
        }
        let blank = vec![0xee; call.len];
        let data = match call.kind {
            _ if call.in_place => [&[], &whole[..]],
            Kind::Allgather => [&whole[share], &blank],
            Kind::ReduceScatter => [&whole[..], &blank[share]],
            _ => [&whole[..], &blank],
        };
        self.world(|world| world.start(Member { group, ..self.me }, call, data))
    }

    /// Starts all `calls`, and then folds their buffers into the state.
    async fn call(&self, state: &mut u64, calls: &[(GroupId, Collective)]) -> Result<(), Error> {
        let started = calls.iter().map(|&(group, call)| self.start(group, call, *state));
        for operation in started.collect::<Vec<_>>() {
            let [input, output] = self.wait(operation).await?.buffers.unwrap();
            mix(state, (&input[..], &output[..]));
            self.progress.calls.update(|calls| calls + 1);
        }
        Ok(())
    }

    /// Lets the others run for some steps.
    async fn dawdle(&self, mut steps: u32) {
        let passed = poll_fn(|_| {
            self.world(World::stir);
            steps -= 1;
            if steps == 0 { Poll::Ready(()) } else { Poll::Pending }
        });
        passed.await
    }

    /// A sweep of calls that rank 2 can complete without rank 0.
    async fn skewed_sweep(&self, me: usize, sweep: u64, state: &mut u64) -> Result<(), Error> {
        if me == 0 {
            self.dawdle(10).await;
        }
        let calls = [reduce::<f64, Sum>(rank(0), 16), Collective::broadcast(rank(2), 16)];
        let call = Collective { in_place: true, ..calls[sweep as usize % 2] };
        self.call(state, &[(self.me.group, call); 6]).await
    }

    /// A sweep of all kinds, in the whole group, its duplicate `halo` and its part `half`.
    async fn full_sweep(
        &self,
        me: usize,
        sweep: u64,
        state: &mut u64,
        [halo, half]: [GroupId; 2],
    ) -> Result<(), Error> {
        let (whole, members, len) = (self.me.group, self.script.members, 8 * self.script.words);
        let (root, boxes) = (rank(sweep as usize % members), exchange::<u8>(members * (len + 16)));
        let form = |call| Collective { in_place: (sweep + me as u64).is_multiple_of(3), ..call };
        let strays = 8 * usize::from(self.script.strays && self.is_replacement);
        self.call(state, &[(halo, boxes), (whole, form(reduce::<f64, Sum>(root, len)))]).await?;
        self.call(state, &[(whole, form(allreduce::<f64, Sum>(len + strays)))]).await?;
        let others = [
            (whole, Collective::broadcast(root, len)),
            (whole, form(reduce_scatter::<f64, Sum>(len))),
            (half, form(allreduce::<f64, Sum>(len))),
            (whole, form(allgather::<f64>(len))),
        ];
        self.call(state, &others[sweep as usize % 2..][..3]).await
    }

    pub async fn run(self, seating: Ticket) -> Result<(), Error> {
        match self.ticket(seating).await {
            Err(Error::Alone) => return Ok(()),
            seated => seated?,
        }
        let Script { members, words, .. } = self.script;
        let (me, whole) = (self.engine(|it, id| it.seat(id))?.0.index(), self.me.group);
        self.progress.rank.set(Some(me));
        let saved = self.disk.borrow()[me].clone();
        let saved = saved.map(|(state, log)| (state, Log::read_from(&log[..]).unwrap()));
        let first = saved.as_ref().map_or(0, |(_, log)| log.region());
        if let Some((_, log)) = &saved {
            self.engine(|it, id| it.resume_log(id, log.clone()))?;
        }

        let mut state = me as u64;
        let setup = [
            Collective::broadcast(rank(0), 16),
            reduce::<f64, Sum>(rank(1), 16),
            exchange::<u8>(members * 24),
        ];
        self.call(&mut state, &setup.map(|call| (whole, call))).await?;
        let split = |serial, ranks: Vec<usize>| {
            self.engine(|it, id| {
                it.split_logged(id, serial, &Vec::from_iter(ranks.into_iter().map(rank)))
            })
        };
        let halo = split(1, (0..members).collect())?;
        let half = split(2 + me as u64 % 2, (me % 2..members).step_by(2).rev().collect())?;
        let (lagged, mut running) = (split(4, (0..members).collect())?, None);
        self.engine(|it, _| it.keep_results(lagged, 1))?;
        let prologue = state;

        state = saved.map_or(state, |(state, _)| state);
        for sweep in first..SWEEPS {
            self.engine(|it, id| it.begin_region(id, sweep))?;
            self.progress.sweeps.borrow_mut().push(sweep);
            // Members' checkpoints are of different sweeps.
            if self.script.checkpoints && (sweep + me as u64).is_multiple_of(2) {
                self.checkpoint(me, state).await?;
            }
            state ^= prologue;
            if self.script.skewed {
                self.skewed_sweep(me, sweep, &mut state).await?;
                continue;
            }
            // As a lagged allreduce does, it reads the last sweep's result, which may be in the checkpoint.
            let call = Collective { in_place: true, ..allreduce::<f64, Sum>(8 * words) };
            let leap = self.engine(|it, _| it.take_leap(lagged));
            match running.replace(self.start(lagged, call, state)) {
                Some(last) => mix(&mut state, &self.wait(last).await?.buffers.unwrap()[1][..]),
                None => {
                    leap.into_iter().flat_map(|it| it.1).for_each(|it| mix(&mut state, &it[..]))
                }
            }
            self.full_sweep(me, sweep, &mut state, [halo, half]).await?;
        }
        running.into_iter().for_each(|last| self.world(|world| last.abandon(world)));
        self.progress.sweeps.borrow_mut().push(SWEEPS);
        if self.script.last_waits && me + 1 == members && !self.is_replacement {
            std::future::pending::<()>().await;
        }
        self.progress.result.set(Some(state));
        self.call(&mut state, &[(whole, Collective::barrier())]).await?;
        self.progress.replayed.set(self.engine(|it, id| it.log_statistics(id))?.replayed);
        self.ticket(self.engine(|it, id| it.close_logged(id))?.unwrap()).await?;
        self.engine(|it, _| [halo, half, lagged].map(|id| it.leave(id)));
        Ok(())
    }

    async fn checkpoint(&self, me: usize, state: u64) -> Result<(), Error> {
        self.ticket(self.engine(|it, id| it.flush_log(id))?).await?;
        let (log, mut bytes) = (self.engine(|it, id| it.snapshot(id))?, Vec::new());
        if self.script.bare { log.without_history() } else { log.clone() }
            .write_to(&mut bytes)
            .unwrap();
        self.disk.borrow_mut()[me] = Some((state, bytes));
        self.engine(|it, id| it.confirm_checkpoint(id, log.region()))
    }
}
