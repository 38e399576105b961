//! Proves a plan right, by running all its members' steps on symbols instead of bytes.
//!
//! The run keeps the engine's rules. Each member takes its steps in order. Receiving a result never
//! holds a member up: the block is in its output once the sender's step has run, and a step that
//! reads the output waits for that. Partials travel in order between each two members, with room
//! for one in each direction, or for the rounds of the plan's [`lead`](Plan::lead). A step waits for all its sources and consumes them, then waits for
//! room at all its sinks. Each block has a scratch of its own.
//!
//! [`FaultKind`] lists what the checker rules out.
//!
//! ```
//! use verbcast_schedule::check::{Goal, check};
//! use verbcast_schedule::plan::{Place, Plan, Rank, Shape, Step};
//!
//! /// The root sends each block to all the others at once.
//! struct Star(Shape);
//!
//! impl Plan for Star {
//!     fn next(&self, cursor: &mut u64, step: &mut Step) -> bool {
//!         let Shape { members, rank, root, blocks } = self.0;
//!         let block = *cursor;
//!         if block == blocks || members == 1 {
//!             return false;
//!         }
//!         if rank == root {
//!             let others = (0..members).map(Rank).filter(|&peer| peer != root);
//!             step.set(block, block, [Place::Output], others.map(Place::Peer));
//!         } else {
//!             step.set(block, block, [Place::Peer(root)], [Place::Output]);
//!         }
//!         *cursor += 1;
//!         true
//!     }
//! }
//!
//! let report = check(Goal::Broadcast, 5, Rank(2), 3, |shape| Box::new(Star(shape)))?;
//! assert_eq!((report.steps, report.transfers, report.max_sends), (3, 12, 4));
//! # Ok::<(), verbcast_schedule::check::Fault>(())
//! ```

mod fault;
mod in_place;
mod pairing;
mod report;
mod run;
mod script;
mod value;

pub use fault::{Fault, FaultKind};
pub use report::Report;

use crate::plan::{Plan, Rank, Shape, Step};
use run::Run;
use script::Script;

/// What a plan must achieve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// Every member's output holds the root's blocks.
    Broadcast,
    /// Every member has received, in any number of folds, the input of every other. A barrier has
    /// at least one block, and need not store its output.
    Barrier,
    /// Every member's output holds the same fold of all inputs, with each taken once.
    Allreduce {
        /// Whether a member's input and output are the same memory.
        in_place: bool,
    },
    /// Likewise, for the root's output alone.
    Reduce {
        /// Whether the root's input and output are the same memory.
        in_place: bool,
    },
    /// Likewise, for each member's share: the blocks are dealt out in equal runs, in rank order.
    ReduceScatter {
        /// Whether a member's input and output are the same memory.
        in_place: bool,
    },
    /// Every member's output holds each member's input in that member's share.
    Allgather,
}

/// Checks that the plans which `plan` makes for all `members` reach `goal` together.
///
/// Time and memory grow with the number of steps, and with members times blocks.
///
/// # Errors
///
/// The first [`Fault`] found.
///
/// # Panics
///
/// If `root` is not a member.
pub fn check(
    goal: Goal,
    members: u32,
    root: Rank,
    blocks: u64,
    plan: impl Fn(Shape) -> Box<dyn Plan>,
) -> Result<Report, Fault> {
    check_and_show(goal, Shape { members, rank: root, root, blocks }, plan, |_, _| {})
}

/// [`check`] for all ranks of `shape`, which shows each step that it has judged to `show`.
pub(crate) fn check_and_show(
    goal: Goal,
    shape: Shape,
    plan: impl Fn(Shape) -> Box<dyn Plan>,
    show: impl FnMut(Rank, &Step),
) -> Result<Report, Fault> {
    let Shape { members, root, blocks, .. } = shape;
    assert!(root.0 < members, "root {root} is not among {members} members");
    let blocks = blocks.max(u64::from(goal == Goal::Barrier));
    let script = Script::record(goal, Shape { blocks, ..shape }, plan, show)?;
    pairing::results(&script)?;
    pairing::partials(&script)?;
    let in_rank_order = Run::new(&script).finish()?;
    if let Goal::Allreduce { in_place: true }
    | Goal::Reduce { in_place: true }
    | Goal::ReduceScatter { in_place: true } = goal
    {
        in_place::hazards(&script)?;
    }
    Ok(Report::new(&script, in_rank_order))
}
