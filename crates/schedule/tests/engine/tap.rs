//! A tap on one link that spoils messages, and a run in which every kind passes through it. The
//! tests and the fuzz target share it.

use std::time::Duration;

use verbcast_fabric::{Access, Link, Loan, MAX_MESSAGE};
use verbcast_schedule::engine::{Collective, Label, Outgoing, Settings, Tuning, Until};

use crate::application::{Member, Operation, name, rank};
use crate::folds::allreduce;
use crate::world::{World, address};

const TIMEOUT: Duration = Duration::from_secs(1);
/// The members of the tapped group. The last one dies, and node 3 is in another group with node 0.
const NODES: [usize; 3] = [0, 1, 2];

/// The classes of control messages. The rest of them are 0, and a fixed message has its tag.
const HELLO: u8 = 11;
const FAIL: u8 = 12;
const REPORT: u8 = 13;
const SUSPICIONS: u8 = 14;
const HEARTBEAT: u8 = 15;

/// Passes messages between nodes 0 and 1.
pub struct Tap {
    pub links: [Link; 2],
    pub seen: Vec<Vec<u8>>,
    /// Each says which message it waits for, what to do, where, and with what. The first byte has
    /// the message's [`class`] in its low half, and above that how many of those pass first.
    edits: Vec<[u8; 4]>,
}

/// From 0 to 15, so that rare messages are spoilt as often as frequent ones.
pub fn class(message: &[u8]) -> u8 {
    match *message {
        [0, _, _, _, 2, ..] => HELLO,
        [0, _, _, _, 4, 1, ..] => FAIL,
        [0, _, _, _, 4, 4, ..] => REPORT,
        [0, _, _, _, 5, ..] => SUSPICIONS,
        [0, _, _, _, 0, ..] => HEARTBEAT,
        _ => message[0] % 16,
    }
}

impl Tap {
    pub fn new(world: &mut World, edits: &[[u8; 4]]) -> Self {
        let links = [0, 1].map(|node| {
            let (near, mut far) = world.sim.link(node, usize::MAX).unwrap();
            world.engine(node).attach(&address(1 - node), Ok(near));
            // Grants do not pass through, so these stand in for the ones that messages name.
            let memory = Loan::from(world.nodes[node].pool.zeroed(128 << 10).unwrap());
            (0..16).for_each(|_| _ = far.grant(&memory, Access::Write).unwrap());
            far
        });
        Self { links, seen: Vec::new(), edits: edits.into() }
    }

    fn spoil(&mut self, world: &mut World, mut message: Vec<u8>) -> Vec<Vec<u8>> {
        let class = class(&message);
        let Some(due) = self.edits.iter().position(|edit| edit[0] == class) else {
            self.edits.iter_mut().filter(|edit| edit[0] % 16 == class).for_each(|it| it[0] -= 16);
            return vec![message];
        };
        let [_, kind, at, value] = self.edits.remove(due);
        let (at, choice) = (usize::from(at) % message.len().min(96), usize::from(value));
        match kind % 10 {
            0 => return Vec::new(),
            1 => return vec![message.clone(), message],
            2 => return vec![self.seen[choice % self.seen.len()].clone(), message],
            3 => message.truncate(at),
            4 => message[0] = value % 12,
            5 => message[at] ^= 1 << (value % 8),
            6 => message[at] = value % 4,
            7 => message[at..].iter_mut().take(8).for_each(|byte| *byte = 0xff),
            // The largest number, as control messages write it.
            8 => drop(message.splice(at..=at, [0xff; 9].into_iter().chain([1]))),
            _ => drop(message.splice(at.., world.bytes([0, 8, 24, 60, MAX_MESSAGE][choice % 5]))),
        }
        message.truncate(MAX_MESSAGE);
        vec![message]
    }

    pub fn steps(&mut self, world: &mut World, count: usize) {
        for _ in 0..count {
            world.step();
            for from in [0, 1] {
                self.links[from].poll();
                while let Some(message) = self.links[from].peek().map(<[u8]>::to_vec) {
                    self.links[from].consume();
                    self.seen.push(message.clone());
                    for message in self.spoil(world, message) {
                        self.links[1 - from].send(&message).unwrap();
                    }
                }
                self.links[1 - from].flush();
            }
        }
    }

    /// All members make a few calls of any kind, and read what comes.
    fn work(&mut self, world: &mut World, group: &[Member], pending: &mut Vec<Operation>) {
        for _ in 0..4 {
            let (data, kind) = (vec![1; world.pick(&[8, 20_000])], world.random.usize(..9));
            let mut whole = [&data[..], &[0; size_of::<Label>()]].concat();
            Label { used: data.len() as u64, flags: 0 }.put_on(&mut whole);
            let boxes = whole.repeat(group.len());
            for (me, &member) in group.iter().enumerate() {
                let until = world.pick(&[Until::AllHold, Until::Acknowledged(1)]);
                let to = (kind == 5).then_some(usize::from(me == 0));
                pending.push(match kind {
                    0..3 => world.start(member, allreduce(kind, data.len()), [&data, &data]),
                    3 => world.broadcast(group, me, 0, &data),
                    4 => world.start(member, Collective::exchange(boxes.len()), [&boxes; 2]),
                    _ => world.send(member, to, Outgoing::new(&data).until(until)),
                });
            }
            let count = world.random.usize(4..24);
            self.steps(world, count);
            for member in group {
                if let Some(Ok(it)) = member.reader().poll(world) {
                    assert_eq!(it.payload.map(|payload| payload.len() as u64), Some(it.len));
                    world.engine(member.node).answer(it.group, it.sender, it.id, true);
                }
            }
        }
    }
}

/// `bytes` are a seed of four bytes, and then edits. Whatever they are, all operations must end, and
/// a group without the tapped link must go on. Returns the messages that came to the tap.
pub fn run(bytes: &[u8]) -> Vec<Vec<u8>> {
    let (&seed, edits) = bytes.as_chunks().0.split_first().unwrap_or((&[0; 4], &[]));
    let settings = Settings { join_timeout: TIMEOUT, max_payload: 1 << 20, ..Settings::default() };
    let mut world = World::with_settings(u32::from_le_bytes(seed).into(), 4, settings);
    let (bystanders, mut tap) = (world.form(1, &[0, 3]), Tap::new(&mut world, edits));
    let tuning = Tuning { stable: world.random.bool(), ..world.any_tuning() };
    let join = |node| world.join(node, name(0, 0), &NODES, (tuning, false));
    let (old, mut pending): (Vec<_>, Vec<_>) = NODES.map(join).into_iter().unzip();
    tap.steps(&mut world, 80);
    tap.work(&mut world, &old, &mut pending);

    world.kill(2);
    pending.retain(|operation| operation.node != 2);
    // Members whose suspicions differ tell each other.
    if world.random.u32(..4) == 0 {
        world.engine(1).evict(old[1].group, rank(1)).unwrap();
    }
    let (mut next, shrinks) = (Vec::new(), world.random.u32(..4) != 0);
    for &Member { node, group } in &old[..2] {
        let count = world.random.usize(..20);
        tap.steps(&mut world, count);
        let started = match shrinks {
            true => world.engine(node).shrink(group),
            false => world.engine(node).rejoin(group, 9.into(), &[0, 1].map(address)),
        };
        if let Ok((group, ticket)) = started {
            next.push(Member { node, group });
            pending.push(Operation::new(node, Err(ticket)));
        }
    }
    tap.steps(&mut world, 60);
    // An application gets the new group only once it has formed.
    let joins = pending.len() - next.len()..;
    if next.len() == 2 && pending[joins.clone()].iter_mut().all(|it| it.is_done(&mut world)) {
        let formed = pending.drain(joins).all(|join| join.outcome().error.is_none());
        if formed {
            tap.work(&mut world, &next, &mut pending);
        }
    }

    let mut leaving = old[..2].iter().chain(&next).rev();
    leaving.next().into_iter().for_each(|&member| world.leave(member));
    tap.steps(&mut world, 20);
    drop(tap.links);
    world.settle();
    leaving.for_each(|&member| world.leave(member));
    world.wait_within(2 * TIMEOUT, pending);
    world.exercise(&bystanders);
    tap.seen
}
