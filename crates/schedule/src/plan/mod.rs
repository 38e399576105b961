//! Plans: who sends which block to whom, and in what order.
//!
//! A [`Plan`] yields one member's [`Step`]s lazily and without allocating. [`Sequential`],
//! [`Chain`], [`Tree`] and [`Binomial`] broadcast a message, and [`Schedule`] chooses among them
//! by name, or [`Cost`] by predicted time. [`Hosts`] runs one among hosts with several members.
//! [`Barrier`] moves no data. The [`check`](crate::check) module proves a plan right.
//!
//! The plans here are exact while members times blocks stays below 2^58. Their constructors panic
//! if the shape's rank or root is not a member.
//!
//! ```
//! use verbcast_schedule::plan::{Rank, Schedule, Shape, Step};
//!
//! let shape = Shape { members: 5, rank: Rank(3), root: Rank(0), blocks: 4 };
//! let plan = Schedule::Binomial.plan(shape);
//! let (mut cursor, mut step, mut received) = (0, Step::default(), 0);
//! while plan.next(&mut cursor, &mut step) {
//!     received += u64::from(step.result_from().is_some());
//! }
//! assert_eq!(received, shape.blocks);
//! ```

mod all_to_all;
mod barrier;
mod binomial;
mod chain;
mod circulant;
mod cost;
mod hosts;
mod layout;
mod relay;
mod schedule;
mod sequential;
mod step;
mod tree;

pub(crate) use all_to_all::AllToAll;
pub use barrier::Barrier;
pub use binomial::Binomial;
pub use chain::Chain;
pub(crate) use circulant::doublings;
pub use circulant::overlay;
pub use cost::{Choice, Cost, Prediction};
pub use hosts::Hosts;
pub use layout::Layout;
pub(crate) use layout::from;
pub use schedule::{Schedule, UnknownSchedule};
pub use sequential::Sequential;
pub use step::{Place, Plan, Rank, Shape, Step};
pub use tree::Tree;
