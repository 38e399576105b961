//! What the engine can tell about itself: events, statistics, and whom an operation waits for.

mod event;
mod statistics;
mod waiting;
mod watch;

pub use event::Event;
pub(super) use event::Events;
pub(super) use statistics::Counters;
pub use statistics::{LinkStatistics, MemberStatistics, Statistics, Traffic};
pub use waiting::Waiting;
pub(super) use watch::{Suspects, Watch};
