//! Shrinking and rejoining, with messages under way.

use std::time::Duration;

use verbcast_schedule::engine::{Outgoing, Tuning, Until};

use crate::application::{LENGTHS, Member, Operation, name};
use crate::world::{World, address, for_seeds};

#[test]
fn survivors_get_each_survivors_messages_once_and_with_stability_the_same_of_the_dead() {
    for_seeds(200, |seed| {
        let (members, stable) = (3 + seed as usize % 5, seed % 2 == 0);
        let mut world = World::new(seed, members);
        let tuning = Tuning { stable, ..world.any_tuning() };
        let group = world.form_with(name(0, 0), &Vec::from_iter(0..members), (tuning, false));
        let mut sent = vec![Vec::new(); members];
        for _ in 0..12 {
            let (from, len) = (world.random.usize(..members), world.pick(&LENGTHS));
            let (payload, until) = (world.bytes(len), world.pick(&[Until::Free, Until::AllHold]));
            world.send(group[from], None, Outgoing::new(&payload).until(until));
            sent[from].push(payload);
            world.steps(4);
        }
        let victim = world.random.usize(..members);
        world.kill(victim);
        world.pass(Duration::from_millis(3));
        let alive: Vec<_> = (0..members).filter(|&node| node != victim).collect();
        let list: Vec<_> = alive.iter().map(|&node| address(node)).collect();
        let (mut next, mut joins) = (Vec::new(), Vec::new());
        for &node in &alive {
            let (engine, old) = (world.engine(node), group[node].group);
            let started =
                if seed % 4 < 2 { engine.shrink(old) } else { engine.rejoin(old, 9.into(), &list) };
            let (group, ticket) = started.unwrap();
            next.push(Member { node, group });
            joins.push(Operation::new(node, Err(ticket)));
            world.steps(4);
        }
        world.succeed(joins);

        let (mut resumed, mut last_words) = (Vec::new(), Vec::new());
        for member in &next {
            let (_, _, formed, recovery) =
                world.engine(member.node).recovered(member.group).unwrap();
            assert!(formed == list && recovery.carried_on);
            assert_eq!(
                Vec::from_iter(recovery.departed.iter().map(|it| it.rank.index())),
                [victim]
            );
            resumed.extend(
                recovery.resumed.into_iter().map(|it| Operation::new(member.node, Err(it.ticket))),
            );
            let (mut reader, mut count) = (group[member.node].reader(), 0);
            while let Ok(delivery) = reader.next(&mut world) {
                assert!(
                    delivery.sender.index() == victim
                        && *delivery.payload.unwrap() == *sent[victim][count]
                );
                count += 1;
            }
            last_words.push(count);
        }
        assert!(
            !stable || last_words.iter().all(|&count| count == last_words[0]),
            "{last_words:?}"
        );
        world.succeed(resumed);
        for (member, &node) in next.iter().zip(&alive) {
            world.send(*member, None, Outgoing::new("the end"));
            sent[node].push(b"the end".into());
        }
        for member in &next {
            let (mut reader, mut counts) = (member.reader(), vec![0; members]);
            for _ in alive.iter().filter(|&&node| node != member.node).flat_map(|&node| &sent[node])
            {
                let delivery = reader.next(&mut world).unwrap();
                let from = alive[delivery.sender.index()];
                assert!(*delivery.payload.unwrap() == *sent[from][counts[from]]);
                counts[from] += 1;
            }
        }
        world.exercise(&next);
    });
}
