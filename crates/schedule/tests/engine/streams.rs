//! Multicasts and direct messages.

use std::collections::VecDeque;
use std::time::Duration;

use verbcast_schedule::engine::{Error, Inbox, Outgoing, Settings, Until};

use crate::application::{LENGTHS, Operation, Reader, name, output, rank};
use crate::seeds::for_seeds;
use crate::world::World;

/// A header and a payload.
type Message = (Vec<u8>, Vec<u8>);

/// A member's application, which checks all that it gets.
struct Consumer {
    reader: Reader,
    /// By sender.
    expected: Vec<VecDeque<Message>>,
    accepted: Vec<(Operation, Vec<u8>)>,
}

impl Consumer {
    /// Takes a message, if there is one. Returns whether it expects nothing more.
    fn consume(&mut self, world: &mut World) -> bool {
        let node = self.reader.node;
        if let Some(delivery) = self.reader.poll(world) {
            let delivery = delivery.unwrap();
            let (header, payload) = self.expected[delivery.sender.index()].pop_front().unwrap();
            assert_eq!((&*delivery.header, delivery.len), (&*header, payload.len() as u64));
            match &delivery.payload {
                Some(whole) => assert!(**whole == *payload),
                None if world.random.u32(..4) == 0 => {
                    assert_eq!(world.engine(node).accept(&delivery, None), None)
                }
                None => {
                    world.steps(8);
                    self.accepted.push((world.accept(node, &delivery), payload));
                }
            }
            if delivery.wants_answer {
                world.engine(node).answer(delivery.group, delivery.sender, delivery.id, true);
            }
        }
        for (accept, payload) in self.accepted.extract_if(.., |(it, _)| it.is_done(world)) {
            let mut outcome = accept.outcome();
            let (landed, buffer) = (outcome.payload.take(), output(outcome));
            assert!(landed.as_deref().unwrap_or(&buffer[..payload.len()]) == payload);
        }
        self.accepted.is_empty() && self.expected.iter().all(VecDeque::is_empty)
    }
}

#[test]
fn all_send_at_once_and_each_message_arrives_whole_in_order_and_once() {
    for_seeds(42, |seed| {
        let members = 2 + seed as usize % 7;
        let memory_budget = [0, 100_000, 1 << 30][seed as usize / 3 % 3];
        let mut world =
            World::with_settings(seed, members, Settings { memory_budget, ..Settings::default() });
        let settings = (world.any_tuning(), world.random.u32(..3) == 0);
        let group = world.form_with(name(0, 0), &Vec::from_iter(0..members), settings);
        let consumers = group.iter().map(|member| Consumer {
            reader: if world.random.bool() { member.offers() } else { member.reader() },
            expected: vec![VecDeque::new(); members],
            accepted: Vec::new(),
        });
        let (mut consumers, mut sends) = (Vec::from_iter(consumers), Vec::new());
        for _ in 0..80 {
            let from = world.random.usize(..members);
            let to =
                Some(world.random.usize(..2 * members)).filter(|&to| to < members && to != from);
            let (header_len, len) = (world.pick(&[0, 1, 256]), world.pick(&LENGTHS));
            let (header, payload) = (world.bytes(header_len), world.bytes(len));
            let count = world.random.usize(..=to.map_or(members - 1, |_| 1));
            let until =
                [Until::Free, Until::AllHold, Until::Held(count), Until::Acknowledged(count)];
            let frozen = world.buffer(from, &payload).freeze();
            let message =
                if world.random.bool() { Outgoing::new(&frozen) } else { Outgoing::new(&payload) };
            let message = message.header(&header).until(world.pick(&until));
            sends.push(world.send(group[from], to, message));
            for me in (0..members).filter(|&me| to.map_or(me != from, |to| me == to)) {
                consumers[me].expected[from].push_back((header.clone(), payload.clone()));
            }
            consumers[world.random.usize(..members)].consume(&mut world);
            world.steps(2);
        }
        world.until(|world| consumers.iter_mut().fold(true, |all, it| it.consume(world) & all));
        world.succeed(sends);
        world.settle();
        assert!(consumers.iter_mut().all(|it| it.reader.poll(&mut world).is_none()));
    });
}

#[test]
fn a_send_waits_for_exactly_its_holders() {
    for_seeds(6, |seed| {
        let mut world = World::new(seed, 3);
        let group = world.form_with(name(0, 0), &[0, 1, 2], (Default::default(), true));
        let payload = world.buffer(0, &[7; 20_000]).freeze();
        // Rank 2 cannot count for the later messages until it holds this one.
        let mut first = world.send(group[0], Some(2), Outgoing::new(&payload).until(Until::Free));
        let mut sends = [Until::Held(1), Until::Held(2), Until::AllHold]
            .map(|until| world.send(group[0], None, Outgoing::new("small").until(until)));
        world.settle();
        assert!(!first.is_done(&mut world));
        assert_eq!(sends.each_mut().map(|it| it.is_done(&mut world)), [true, false, false]);
        let offer = group[2].offers().next(&mut world).unwrap();
        let accept = world.accept(2, &offer);
        assert_eq!(world.error_of(first), None);
        assert!(payload.thaw().is_ok(), "the payload is free");
        world.succeed(sends.into());
        let outcome = world.wait(vec![accept]).remove(0);
        assert!(outcome.payload.is_none(), "it went straight into the buffer");
        assert_eq!(output(outcome)[..20_000], [7; 20_000]);
    });
}

#[test]
fn acknowledgements_are_counted_and_refusals_too() {
    for_seeds(3, |seed| {
        let mut world = World::new(seed, 4);
        let group = world.form_all();
        for (last, error) in
            [(true, None), (false, Some(Error::Unacknowledged { wanted: 2, rank: rank(3) }))]
        {
            let mut send =
                world.send(group[0], None, Outgoing::new("put").until(Until::Acknowledged(2)));
            for (me, word) in [(1, true), (2, false), (3, last)] {
                let delivery = group[me].reader().next(&mut world).unwrap();
                world.settle();
                assert!(delivery.wants_answer && !send.is_done(&mut world));
                world.engine(me).answer(delivery.group, delivery.sender, delivery.id, word);
            }
            assert_eq!(world.error_of(send), error);
        }
    });
}

#[test]
fn impossible_sends_are_refused() {
    let mut world = World::new(0, 2);
    let (group, message) = (world.form_all(), Outgoing::new("x"));
    let sends = [
        (Some(0), message),
        (Some(2), message),
        (None, message.header(&[0; 257])),
        (None, message.until(Until::Held(2))),
    ];
    for (to, message) in sends {
        let send = world.send(group[0], to, message);
        assert!(matches!(world.error_of(send), Some(Error::Invalid(_))));
    }
    world.pass(Duration::from_millis(100));
    assert!(group[1].reader().poll(&mut world).is_none());
}

#[test]
fn one_queue_serves_many_groups_and_reports_each_end_once() {
    for_seeds(6, |seed| {
        let mut world = World::new(seed, 4);
        let queue = world.engine(0).new_queue();
        let mut reader = Reader::new(0, Inbox::Queue(queue), false);
        let mut expected = vec![VecDeque::new(); 6];
        for (id, expected) in expected.iter_mut().enumerate() {
            let group = world.form(id as u64, &[0, 1 + id % 3]);
            for len in [5, 30_000, 0, 9000] {
                expected.push_back(Ok(world.bytes(len)));
                let payload = expected.back().unwrap().as_ref().unwrap();
                world.send(group[1], None, Outgoing::new(payload).until(Until::Free));
            }
            expected.push_back(Err(Error::Alone));
            world.leave(group[1]);
            world.steps(10);
            world.engine(0).serve(queue, group[0].group);
        }
        world.until(|world| {
            while let Some(found) = reader.poll(world) {
                let (id, found) = match found {
                    Ok(delivery) => (delivery.name.id, Ok(delivery.payload.unwrap().to_vec())),
                    Err(ended) => (ended.group.id, Err(ended.error)),
                };
                assert!(expected[id as usize].pop_front() == Some(found));
            }
            expected.iter().all(VecDeque::is_empty)
        });
        world.engine(0).drop_queue(queue);
        assert!(!world.engine(0).has_sleepers());
    });
}
