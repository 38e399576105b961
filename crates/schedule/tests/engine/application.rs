//! What an application does with an engine. It looks again only after its waker has been woken.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Wake, Waker};
use std::time::Duration;

use verbcast_fabric::Buffer;
use verbcast_schedule::engine::{
    Collective, Delivery, Ended, Error, Generation, GroupId, GroupName, Inbox, Listener, Operands,
    Outcome, Outgoing, Passage, SMALL_BYTES, Ticket, Tuning,
};
use verbcast_schedule::plan::{Rank, Schedule};

use crate::world::{World, address};

/// Lengths on both sides of a cache line, the ring's limits, and the smallest automatic block.
pub const LENGTHS: [usize; 13] = [
    0,
    1,
    8,
    65,
    SMALL_BYTES - 1,
    SMALL_BYTES,
    SMALL_BYTES + 1,
    16_384,
    16_385,
    32_768,
    32_769,
    40_000,
    140_003,
];

#[derive(Default)]
struct Alarm {
    asleep: AtomicBool,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.asleep.store(false, Relaxed);
    }
}

#[derive(Clone, Copy)]
pub struct Member {
    pub node: usize,
    pub group: GroupId,
}

/// An operation that has been started.
pub struct Operation {
    pub node: usize,
    state: Option<Result<Outcome, Ticket>>,
    alarm: Arc<Alarm>,
    /// The operands of a call that borrows them.
    borrowed: Option<(GroupId, [Buffer; 2])>,
    /// The group of a collective whose caller may hasten it.
    collective: Option<GroupId>,
}

impl Operation {
    pub fn new(node: usize, state: Result<Outcome, Ticket>) -> Self {
        Self { node, state: Some(state), alarm: Arc::default(), borrowed: None, collective: None }
    }

    pub fn is_done(&mut self, world: &mut World) -> bool {
        if let (Some(Err(ticket)), Some(group)) = (&self.state, self.collective)
            && world.is_alive(self.node)
            && world.random.u32(..4) == 0
        {
            let spins = world.pick(&[0, 20]);
            world.engine(self.node).hasten(group, ticket, spins);
        }
        if !self.alarm.asleep.swap(true, Relaxed) {
            let (engine, waker) = (world.engine(self.node), Waker::from(self.alarm.clone()));
            if let (Some(Err(ticket)), Some((group, [input, output]))) =
                (&self.state, &mut self.borrowed)
            {
                engine.resume(*group, ticket, input, output);
            }
            self.state =
                self.state.take().map(|it| it.or_else(|it| engine.outcome(it, Some(&waker))));
        }
        matches!(self.state, Some(Ok(_)))
    }

    pub fn abandon(self, world: &mut World) {
        if let Some(Err(ticket)) = self.state {
            world.engine(self.node).abandon(ticket);
        }
    }

    pub fn outcome(self) -> Outcome {
        let outcome = self.state.unwrap().expect("the operation is done");
        Outcome { buffers: self.borrowed.map(|it| it.1).or(outcome.buffers), ..outcome }
    }
}

pub struct Reader {
    pub node: usize,
    inbox: Inbox,
    offers: bool,
    listener: Listener,
    alarm: Arc<Alarm>,
}

impl Reader {
    pub fn new(node: usize, inbox: Inbox, offers: bool) -> Self {
        Self { node, inbox, offers, listener: Listener::default(), alarm: Arc::default() }
    }

    pub fn poll(&mut self, world: &mut World) -> Option<Result<Delivery, Ended>> {
        if self.alarm.asleep.load(Relaxed) {
            return None;
        }
        let engine = world.engine(self.node);
        let found = engine.receive(self.inbox, self.offers);
        if found.is_none() {
            self.alarm.asleep.store(true, Relaxed);
            engine.listen(self.inbox, &mut self.listener, &self.alarm.clone().into());
        }
        found
    }

    #[track_caller]
    pub fn next(&mut self, world: &mut World) -> Result<Delivery, Error> {
        let mut found = None;
        world.until(|world| {
            found = self.poll(world);
            found.is_some()
        });
        found.unwrap().map_err(|ended| ended.error)
    }
}

impl Member {
    pub fn reader(self) -> Reader {
        Reader::new(self.node, Inbox::Group(self.group), false)
    }

    pub fn offers(self) -> Reader {
        Reader::new(self.node, Inbox::Group(self.group), true)
    }
}

pub fn name(id: u64, generation: u64) -> GroupName {
    GroupName { id, generation: Generation(generation) }
}

pub fn rank(index: usize) -> Rank {
    Rank(index as u32)
}

/// The output of an operation that must have succeeded.
#[track_caller]
pub fn output(outcome: Outcome) -> Buffer {
    assert_eq!(outcome.error, None);
    let [_, output] = outcome.buffers.expect("the buffers come back");
    output
}

fn all_done(world: &mut World, operations: &mut [Operation]) -> bool {
    // Each is asked, since one that borrows moves only then.
    operations.iter_mut().filter_map(|it| (!it.is_done(world)).then_some(())).count() == 0
}

impl World {
    pub fn any_tuning(&mut self) -> Tuning {
        let block_bytes = self.pick(&[None, None, Some(1000), Some(4096), Some(30_000)]);
        Tuning {
            schedule: self.pick(&[&Schedule::ALL[..], &[Schedule::Auto; 2]].concat()),
            block_bytes,
            stable: false,
        }
    }

    pub fn join(
        &mut self,
        node: usize,
        name: GroupName,
        nodes: &[usize],
        (tuning, own_buffers): (Tuning, bool),
    ) -> (Member, Operation) {
        let list: Vec<_> = nodes.iter().copied().map(address).collect();
        let joining = self.engine(node).join(name, &list, tuning, own_buffers).unwrap();
        assert_eq!(nodes[joining.rank.index()], node);
        (Member { node, group: joining.group }, Operation::new(node, Err(joining.ticket)))
    }

    /// Joins in random order and at random times. Returns the members by rank.
    #[track_caller]
    pub fn form_with(
        &mut self,
        name: GroupName,
        nodes: &[usize],
        settings: (Tuning, bool),
    ) -> Vec<Member> {
        let (mut members, mut joins) = (vec![None; nodes.len()], Vec::new());
        for index in self.shuffled(nodes.len()) {
            let (member, join) = self.join(nodes[index], name, nodes, settings);
            members[index] = Some(member);
            joins.push(join);
            self.steps(3);
        }
        self.succeed(joins);
        members.into_iter().flatten().collect()
    }

    #[track_caller]
    pub fn form(&mut self, id: u64, nodes: &[usize]) -> Vec<Member> {
        let tuning = self.any_tuning();
        self.form_with(name(id, 0), nodes, (tuning, false))
    }

    /// Group 0, of all nodes.
    #[track_caller]
    pub fn form_all(&mut self) -> Vec<Member> {
        self.form(0, &Vec::from_iter(0..self.nodes.len()))
    }

    /// A copy of `bytes`, in the pool or in adopted memory.
    pub fn buffer(&mut self, node: usize, bytes: &[u8]) -> Buffer {
        match self.random.u32(..4) {
            0 if !bytes.is_empty() => self.nodes[node].pool.adopt(bytes.to_vec()),
            _ => self.nodes[node].pool.copy_of(bytes).unwrap(),
        }
    }

    pub fn start(&mut self, member: Member, call: Collective, data: [&[u8]; 2]) -> Operation {
        let [mut input, mut output] = data.map(|bytes| self.buffer(member.node, bytes));
        let passage = self.engine(member.node).passage(member.group, &call);
        let borrows = passage == Passage::Borrowed && self.random.bool();
        let operands = match self.random.u32(..3) {
            _ if borrows => Operands::Borrowed(&input, &mut output),
            0 => Operands::Slices(&input, &mut output),
            _ => Operands::Buffers(&mut input, &mut output),
        };
        let spins = self.pick(&[0, 20]);
        let state = match self.engine(member.node).start(member.group, &call, operands, spins) {
            Ok(Some(ticket)) if borrows => {
                let borrowed = Some((member.group, [input, output]));
                return Operation { borrowed, ..Operation::new(member.node, Err(ticket)) };
            }
            Ok(Some(ticket)) => Err(ticket),
            over => Ok(Outcome {
                error: over.err().map(|error| *error),
                buffers: Some([input, output]),
                ..Outcome::default()
            }),
        };
        let collective = self.random.bool().then_some(member.group);
        Operation { collective, ..Operation::new(member.node, state) }
    }

    pub fn barrier(&mut self, member: Member) -> Operation {
        self.start(member, Collective::barrier(), [&[], &[]])
    }

    /// Starts member `me`'s part in broadcasting `data`.
    pub fn broadcast(
        &mut self,
        group: &[Member],
        me: usize,
        root: usize,
        data: &[u8],
    ) -> Operation {
        let output = if me == root { data } else { &vec![0xee; data.len()] };
        self.start(group[me], Collective::broadcast(rank(root), data.len()), [&[], output])
    }

    /// Shows that a group works, with a small and a large broadcast.
    #[track_caller]
    pub fn exercise(&mut self, group: &[Member]) {
        for len in [100, 50_000] {
            let (root, data) = (self.random.usize(..group.len()), self.bytes(len));
            let calls = (0..group.len()).map(|me| self.broadcast(group, me, root, &data)).collect();
            self.wait(calls).into_iter().for_each(|outcome| assert!(*output(outcome) == *data));
        }
    }

    pub fn send(&mut self, member: Member, to: Option<usize>, message: Outgoing<'_>) -> Operation {
        let state = match self.engine(member.node).send(member.group, to.map(rank), &message) {
            Ok(Some(ticket)) => Err(ticket),
            over => Ok(Outcome { error: over.err(), ..Outcome::default() }),
        };
        Operation::new(member.node, state)
    }

    pub fn accept(&mut self, node: usize, offer: &Delivery) -> Operation {
        let spare = self.pick(&[0, 100]);
        let buffer = self.buffer(node, &vec![0xee; offer.len as usize + spare]);
        Operation::new(node, Err(self.engine(node).accept(offer, Some(buffer)).unwrap()))
    }

    pub fn leave(&mut self, member: Member) {
        self.engine(member.node).leave(member.group);
    }

    #[track_caller]
    pub fn wait(&mut self, mut operations: Vec<Operation>) -> Vec<Outcome> {
        self.until(|world| all_done(world, &mut operations));
        operations.into_iter().map(Operation::outcome).collect()
    }

    #[track_caller]
    pub fn wait_within(&mut self, limit: Duration, mut operations: Vec<Operation>) -> Vec<Outcome> {
        self.within(limit, |world| all_done(world, &mut operations));
        operations.into_iter().map(Operation::outcome).collect()
    }

    #[track_caller]
    pub fn error_of(&mut self, operation: Operation) -> Option<Error> {
        self.wait(vec![operation]).remove(0).error
    }

    #[track_caller]
    pub fn succeed(&mut self, operations: Vec<Operation>) {
        for outcome in self.wait(operations) {
            assert_eq!(outcome.error, None);
        }
    }
}
