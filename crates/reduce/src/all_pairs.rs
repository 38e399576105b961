//! The allreduce of least latency: everyone sends to everyone, and each folds all.

use verbcast_schedule::plan::{Place, Plan, Rank, Shape, Step};

/// One round, on block 0.
pub(crate) struct AllPairs(pub(crate) Shape);

/// Every member's contribution as `shape.rank` sees it, in rank order.
fn contributions(shape: &Shape) -> impl Iterator<Item = Place> {
    (0..shape.members)
        .map(Rank)
        .map(|rank| if rank == shape.rank { Place::Input } else { Place::Peer(rank) })
}

/// The member `distance` after `shape.rank`. Starting there keeps all from sending to one at once.
fn after(shape: &Shape, distance: u64) -> Rank {
    Rank(((u64::from(shape.rank.0) + distance) % u64::from(shape.members)) as u32)
}

impl Plan for AllPairs {
    fn next(&self, cursor: &mut u64, step: &mut Step) -> bool {
        *cursor += 1;
        if *cursor < self.0.members.into() {
            step.set(0, 0, [Place::Input], [Place::Peer(after(&self.0, *cursor))]);
        } else {
            step.set(0, 0, contributions(&self.0), [Place::Output]);
        }
        *cursor <= self.0.members.into()
    }
}
