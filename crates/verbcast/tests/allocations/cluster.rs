//! Engines on hosts of their own, linked by the fake device. One thread turns them in a fixed
//! order and no time passes, so every run does the same.

use std::net::SocketAddr;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use verbcast::fabric::{Config, Endpoint, Link};
use verbcast::verbs::fake::Fake;
use verbcast::{Address, Buffer, Fabric, Frozen, Generation, GroupName, Key, Outgoing, Until};
use verbcast_schedule::engine::{
    Collective, Engine, GroupId, Inbox, Operands, Outcome, Settings, Ticket, Tuning,
};

static NOW: LazyLock<Instant> = LazyLock::new(Instant::now);

pub struct Cluster {
    pub fake: Fake,
    members: Vec<Member>,
}

struct Member {
    engine: Engine,
    endpoint: Endpoint,
    group: GroupId,
    running: Option<Ticket>,
    buffers: [Buffer; 2],
}

fn address(rank: usize) -> Address {
    SocketAddr::from(([192, 0, 2, rank as u8], 1)).into()
}

pub fn config(fake: &Fake) -> Config {
    let mut config = Config::new(Key::generate().unwrap());
    (config.fabric, config.verbs.library) = (Some(Fabric::Verbs), Some(fake.library()));
    config.clock = || *NOW;
    config
}

pub fn connect([a, b]: [&Endpoint; 2]) -> [Link; 2] {
    let dial = |from: &Endpoint, to: &Endpoint| {
        from.connect(to.address(), Duration::from_secs(60)).unwrap()
    };
    thread::scope(|scope| {
        let back = scope.spawn(|| dial(b, a));
        [dial(a, b), back.join().unwrap()]
    })
}

impl Cluster {
    pub fn new(size: usize, tuning: Tuning) -> Self {
        let fake = Fake::default();
        let config = config(&fake);
        let list = Vec::from_iter((0..size).map(address));
        let member = |address: &Address| {
            let endpoint = Endpoint::bind(config.clone()).unwrap();
            let pool = endpoint.pool().clone();
            let mut engine = Engine::new(address.clone(), pool, Settings::default());
            let name = GroupName { id: 1, generation: Generation(0) };
            let joining = engine.join(name, &list, tuning, false).unwrap();
            let (group, running) = (joining.group, Some(joining.ticket));
            Member { engine, endpoint, group, running, buffers: Default::default() }
        };
        let mut cluster = Self { fake, members: list.iter().map(member).collect() };
        (0..size).for_each(|a| (0..a).for_each(|b| cluster.link([a, b])));
        cluster.finish();
        cluster
    }

    fn link(&mut self, ends: [usize; 2]) {
        let links = connect(ends.map(|end| &self.members[end].endpoint));
        for (end, link) in links.into_iter().enumerate() {
            self.members[ends[end]].engine.attach(&address(ends[1 - end]), Ok(link));
        }
    }

    /// Gives each member an input of ones and an output, of these lengths.
    pub fn set_buffers(&mut self, lengths: [usize; 2]) {
        for member in &mut self.members {
            member.buffers = lengths.map(|len| member.endpoint.pool().zeroed(len).unwrap());
            member.buffers[0].fill(1);
        }
    }

    pub fn payload(&self, len: usize) -> Frozen {
        self.members[0].endpoint.pool().copy_of(&vec![1; len]).unwrap().freeze()
    }

    /// Runs a collective to its end, which must turn every byte of every output into `expected`.
    pub fn collective(&mut self, call: &Collective, expected: u8) {
        for (rank, member) in self.members.iter_mut().enumerate() {
            let [input, output] = &mut member.buffers;
            output.fill(if rank == 0 && input.is_empty() { expected } else { 0 });
            let operands = Operands::Buffers(input, output);
            member.running = member.engine.start(member.group, call, operands, 0).unwrap();
        }
        self.finish();
        assert!(self.members.iter().all(|it| it.buffers[1].iter().all(|&byte| byte == expected)));
    }

    /// Rank 0 sends `count` messages in a row, and the others take them all.
    pub fn multicast(&mut self, payload: &Frozen, count: usize, until: Until) {
        for _ in 0..count {
            self.finish_with(|cluster| cluster.members[0].running.is_none());
            let Member { engine, group, running, .. } = &mut self.members[0];
            *running = engine.send(*group, None, &Outgoing::new(payload).until(until)).unwrap();
        }
        let mut missing = count * (self.members.len() - 1);
        self.finish_with(|cluster| {
            for Member { engine, group, .. } in &mut cluster.members[1..] {
                while let Some(delivery) = engine.receive(Inbox::Group(*group), false) {
                    assert!(delivery.ok().unwrap().payload.unwrap()[..] == payload[..]);
                    missing -= 1;
                }
            }
            missing == 0
        });
        self.finish();
    }

    /// Turns until every operation has ended and nothing moves.
    fn finish(&mut self) {
        while self.turn() {}
        assert!(self.members.iter().all(|member| member.running.is_none()), "it is stuck");
    }

    fn finish_with(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        while !done(self) {
            assert!(self.turn(), "it is stuck");
        }
    }

    fn turn(&mut self) -> bool {
        let before = self.fake.counters();
        let mut moved = false;
        for member in &mut self.members {
            moved |= member.engine.turn();
            match member.running.take().map(|ticket| member.engine.outcome(ticket, None)) {
                Some(Ok(Outcome { error, buffers, .. })) => {
                    assert_eq!(error, None);
                    buffers.into_iter().for_each(|buffers| member.buffers = buffers);
                    moved = true;
                }
                Some(Err(ticket)) => member.running = Some(ticket),
                None => {}
            }
        }
        moved || self.fake.counters() != before
    }
}
