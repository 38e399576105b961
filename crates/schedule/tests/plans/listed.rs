//! Plans held as lists of steps, which tests can write out and edit.

use verbcast_schedule::plan::{Place, Plan, Rank, Shape, Step};

pub struct Listed(pub Vec<Step>);

impl Plan for Listed {
    fn next(&self, cursor: &mut u64, step: &mut Step) -> bool {
        let Some(next) = self.0.get(*cursor as usize) else {
            return false;
        };
        step.clone_from(next);
        *cursor += 1;
        true
    }
}

pub fn steps(plan: &dyn Plan) -> impl Iterator<Item = Step> {
    let mut cursor = 0;
    std::iter::from_fn(move || {
        let mut step = Step::default();
        plan.next(&mut cursor, &mut step).then_some(step)
    })
}

pub fn step(round: u64, block: u64, sources: &[Place], sinks: &[Place]) -> Step {
    Step { round, block, sources: sources.to_vec(), sinks: sinks.to_vec(), delivers: false }
}

pub fn peer(rank: u32) -> Place {
    Place::Peer(Rank(rank))
}

pub fn shape(members: u32, rank: u32, root: u32, blocks: u64) -> Shape {
    Shape { members, rank: Rank(rank), root: Rank(root), blocks }
}

pub fn ceil_log2(members: u32) -> u32 {
    u64::from(members).next_power_of_two().ilog2()
}
