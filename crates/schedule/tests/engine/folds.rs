//! Plans that fold, with an operator for which any other order gives another result.

use verbcast_fabric::{Sink, Source, Stores};
use verbcast_schedule::engine::{Collective, Kind, Method};
use verbcast_schedule::plan::Place::{self, Input, Output, Scratch};
use verbcast_schedule::plan::{Plan, Rank, Shape, Step};

use crate::application::{LENGTHS, output};
use crate::seeds::for_seeds;
use crate::world::World;

pub fn fold(values: &[Vec<u8>]) -> Vec<u8> {
    let combine = |left: Vec<u8>, right: &Vec<u8>| {
        left.iter().zip(right).map(|(a, b)| a.wrapping_mul(31).wrapping_add(*b)).collect()
    };
    values[1..].iter().fold(values[0].clone(), combine)
}

fn kernel(sources: &[Source<'_>], sinks: &[Sink<'_>], _: Stores) -> bool {
    let read = |source: &Source<'_>| {
        let mut bytes = vec![0; source.len()];
        Sink::from(&mut bytes[..]).copy_from(*source);
        bytes
    };
    let value = fold(&Vec::from_iter(sources.iter().map(read)));
    sinks.iter().for_each(|sink| sink.copy_from(value[..].into()));
    true
}

#[derive(Default)]
struct Listed(Vec<Step>);

impl Listed {
    fn push(&mut self, block: u64, sources: &[Place], sinks: &[Place]) {
        self.0.push(Step {
            round: 0,
            block,
            sources: sources.into(),
            sinks: sinks.into(),
            delivers: false,
        });
    }
}

impl Plan for Listed {
    fn next(&self, cursor: &mut u64, step: &mut Step) -> bool {
        *cursor += 1;
        self.0.get(*cursor as usize - 1).map(|next| step.clone_from(next)).is_some()
    }
}

fn peer(rank: u32) -> Place {
    Place::Peer(Rank(rank))
}

/// Every member in rank order, with `own` for this one.
fn everyone(shape: Shape, own: Place) -> Vec<Place> {
    (0..shape.members).map(|rank| if rank == shape.rank.0 { own } else { peer(rank) }).collect()
}

/// Each block's owner folds all inputs in one step.
fn direct(shape: Shape) -> Box<dyn Plan> {
    let mut plan = Listed::default();
    for block in 0..shape.blocks {
        let owner = (block as u32 + 1) % shape.members;
        if owner == shape.rank.0 {
            plan.push(block, &everyone(shape, Input), &everyone(shape, Output));
        } else {
            plan.push(block, &[Input], &[peer(owner)]);
            plan.push(block, &[peer(owner)], &[Output]);
        }
    }
    Box::new(plan)
}

/// Partials go once around the ring, and then results do.
fn ring(shape: Shape) -> Box<dyn Plan> {
    let (mut plan, me, last) = (Listed::default(), shape.rank.0, shape.members - 1);
    let (left, right) = (peer((me + last) % shape.members), peer((me + 1) % shape.members));
    for block in 0..shape.blocks {
        let sources: &[_] = if me == 0 { &[Input] } else { &[left, Input] };
        let sinks: &[_] = if me == last { &[Output, right] } else { &[right] };
        plan.push(block, sources, sinks);
    }
    for block in (0..shape.blocks).filter(|_| me != last) {
        plan.push(block, &[left], &[Output]);
        if me + 1 != last {
            plan.push(block, &[Output], &[right]);
        }
    }
    Box::new(plan)
}

/// Rank 0 gathers all but the last member in its scratch, and the last finishes the fold.
fn gather(shape: Shape) -> Box<dyn Plan> {
    let (mut plan, me, last) = (Listed::default(), shape.rank.0, shape.members - 1);
    for block in 0..shape.blocks {
        if me == last {
            plan.push(block, &[peer(0), Input], &everyone(shape, Output));
            continue;
        } else if me == 0 {
            plan.push(block, &[Input], &[Scratch]);
            (1..last).for_each(|rank| plan.push(block, &[Scratch, peer(rank)], &[Scratch]));
            plan.push(block, &[Scratch], &[peer(last)]);
        } else {
            plan.push(block, &[Input], &[peer(0)]);
        }
        plan.push(block, &[peer(last)], &[Output]);
    }
    Box::new(plan)
}

macro_rules! method {
    ($plan:ident) => {
        Method {
            small: |_, _, shape| $plan(shape),
            large: |planner, call, shape| {
                let block_bytes = planner.choose(shape.members, call.len).block_bytes;
                let layout = call.layout(shape.members).in_blocks(block_bytes);
                ($plan(Shape { blocks: layout.blocks(), ..shape }), layout)
            },
            kernel,
            element_bytes: 1,
            commutative: false,
            has_own_blocks: false,
        }
    };
}

pub static METHODS: [Method; 3] = [method!(direct), method!(ring), method!(gather)];

/// An allreduce by one of [`METHODS`], for two members or more.
pub fn allreduce(method: usize, len: usize) -> Collective {
    Collective { fold: method as u32, ..Collective::new(Kind::Allreduce, len, &METHODS[method]) }
}

#[test]
fn every_member_gets_the_fold_in_rank_order() {
    for_seeds(15, |seed| {
        let members = 2 + seed as usize % 5;
        let mut world = World::new(seed, members);
        let group = world.form_all();
        for len in LENGTHS {
            let inputs: Vec<_> = (0..members).map(|_| world.bytes(len)).collect();
            let (expected, mut calls) = (fold(&inputs), Vec::new());
            for me in world.shuffled(members) {
                for method in 0..METHODS.len() {
                    let data = [&inputs[me][..], &vec![0xee; len]];
                    calls.push(world.start(group[me], allreduce(method, len), data));
                    world.steps(2);
                }
            }
            let nodes: Vec<_> = calls.iter().map(|call| call.node).collect();
            for (outcome, node) in world.wait(calls).into_iter().zip(nodes) {
                assert!(
                    outcome.buffers.as_ref().is_some_and(|[input, _]| **input == *inputs[node])
                );
                assert!(*output(outcome) == *expected, "{len} bytes");
            }
        }
    });
}
