//! A broadcast by a plan of the application's. That is user code, so it is checked and written
//! down beforehand, and the engine runs the copy.

use std::sync::Arc;

use super::collective::BROADCAST;
use super::{Collective, Engine, Error, GroupId, Method, Planner, check_rank, group_mut};
use crate::check::{Goal, check_and_show};
use crate::plan::{Layout, Place, Plan, Rank, Shape, Step};

/// The most members times blocks, with which the time and memory of the check grow.
const MAX_CELLS: u64 = 1 << 22;

/// One member's steps in a broadcast of one length from one root, which have passed the checker.
#[derive(Clone, Debug)]
pub struct OwnPlan(Arc<Written>);

#[derive(Debug)]
struct Written {
    /// Of the block size and all members' steps. The call carries it, so members with different
    /// plans find that out.
    digest: u32,
    root: Rank,
    layout: Layout,
    steps: Vec<Step>,
}

const OWN: Method = Method {
    small: |planner, collective, _| Box::new(find(planner, collective)),
    large: |planner, collective, _| {
        let plan = find(planner, collective);
        let layout = plan.0.layout;
        (Box::new(plan), layout)
    },
    has_own_blocks: true,
    ..BROADCAST
};

fn find(planner: &Planner, call: &Collective) -> OwnPlan {
    let is_it = |OwnPlan(it): &&OwnPlan| {
        (it.digest, it.root, it.layout.bytes()) == (call.fold, call.root, call.len)
    };
    planner.own.iter().find(is_it).expect("a plan is kept while a call can name it").clone()
}

impl OwnPlan {
    /// Checks the plans that `make` gives for all members, and keeps that of `shape.rank`. There
    /// are `shape.blocks` blocks in `layout`.
    pub fn new(
        shape: Shape,
        layout: Layout,
        make: impl Fn(Shape) -> Box<dyn Plan>,
    ) -> Result<Self, Error> {
        let Shape { members, root, blocks, .. } = shape;
        check_rank(root, members as usize)?;
        if blocks.saturating_mul(members.into()) > MAX_CELLS {
            return Err(Error::Invalid(format!(
                "{members} members times {blocks} blocks are more than the {MAX_CELLS} that are \
                 checked; choose a larger block size"
            )));
        }
        // What runs is what the checker saw, even if `make` would not give the same again.
        let (mut hasher, mut steps, mut refusal) = (blake3::Hasher::new(), Vec::new(), None);
        hasher.update(&(layout.block_bytes() as u64).to_le_bytes());
        let write_down = |rank: Rank, step: &Step| {
            let Some(peers) = peers_of(step) else {
                refusal.get_or_insert_with(|| unfit(rank, step));
                return;
            };
            for peer in peers {
                let words = [rank.0.into(), step.block, peer.0.into(), step.sends_result().into()];
                hasher.update(bytemuck::bytes_of::<[u64; 4]>(&words));
            }
            steps.extend((rank == shape.rank).then(|| step.clone()));
        };
        check_and_show(Goal::Broadcast, shape, make, write_down)
            .map_err(|fault| Error::Invalid(format!("the plan is wrong at {fault}")))?;
        refusal.map_or(Ok(()), Err)?;
        // The built-in plans have 0.
        let digest = bytemuck::pod_read_unaligned::<u32>(&hasher.finalize().as_bytes()[..4]).max(1);
        Ok(Self(Arc::new(Written { digest, root, layout, steps })))
    }

    /// The call that runs it, in a group that has been [given](Engine::give_plan) it.
    pub fn collective(&self) -> Collective {
        let Written { digest, root, layout, .. } = *self.0;
        Collective { fold: digest, method: &OWN, ..Collective::broadcast(root, layout.bytes()) }
    }
}

/// The peers of a step that receives a block into the output, or sends it from there.
fn peers_of(step: &Step) -> Option<Vec<Rank>> {
    let peer = |place: &Place| if let Place::Peer(rank) = place { Some(*rank) } else { None };
    match step.result_from() {
        Some(rank) => Some(vec![rank]),
        None if step.sources == [Place::Output] => step.sinks.iter().map(peer).collect(),
        None => None,
    }
}

fn unfit(rank: Rank, Step { round, block, .. }: &Step) -> Error {
    Error::Invalid(format!(
        "the plan cannot run at rank {rank}, round {round}, block {block}: each step must be \
         [Peer] -> [Output] or [Output] -> [Peer, ...]"
    ))
}

impl Plan for OwnPlan {
    fn next(&self, cursor: &mut u64, step: &mut Step) -> bool {
        let Some(next) = self.0.steps.get(*cursor as usize) else { return false };
        step.set(next.round, next.block, next.sources.iter().copied(), next.sinks.iter().copied());
        *cursor += 1;
        true
    }
}

impl Engine {
    /// Lets a group run `plan`, for as long as the caller keeps a clone of it.
    pub fn give_plan(&mut self, id: GroupId, plan: &OwnPlan) -> Result<(), Error> {
        let group = group_mut(&mut self.groups, id)?;
        let own = &mut group.roster.planner.own;
        if group.collectives.is_idle() {
            own.retain(|plan| Arc::strong_count(&plan.0) > 1);
        }
        own.push(plan.clone());
        Ok(())
    }
}
