//! Wires: the part of a link that differs between fabrics.

mod burst;
#[cfg(any(feature = "verbs", feature = "fuzzing"))]
pub(crate) mod immediate;
pub(crate) mod shm;
mod speed;
pub(crate) mod tcp;
#[cfg(feature = "verbs")]
pub(crate) mod verbs;

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

pub(crate) use burst::{Burst, Pacer};
use serde::{Deserialize, Serialize};
pub use speed::{Speed, allowed_cores};

use crate::Error;
use crate::link::{Ends, Location, Terms};
use crate::memory::{Hold, Mapping, Source};
use crate::ring::Want;

/// What carries a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fabric {
    /// RDMA over InfiniBand or RoCE.
    Verbs,
    /// Shared memory, within one host.
    Shm,
    /// Plain TCP.
    Tcp,
    /// The [simulation](crate::sim). No endpoint uses it.
    Sim,
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Verbs => "verbs",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Sim => "sim",
        })
    }
}

impl FromStr for Fabric {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        [Self::Verbs, Self::Shm, Self::Tcp]
            .into_iter()
            .find(|fabric| fabric.to_string().eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| {
                Error::Invalid(format!("no fabric is called {name:?}; choose verbs, shm or tcp"))
            })
    }
}

/// A one-sided write whose ranges have been checked.
pub(crate) struct Put {
    pub(crate) from: Hold,
    pub(crate) range: Range<usize>,
    pub(crate) to: Terms,
    pub(crate) offset: u64,
}

impl Put {
    pub(crate) fn source(&self) -> Source<'_> {
        self.from.source().slice(self.range.clone()).expect("checked when the write was made")
    }
}

/// The writes that a wire has started and not finished, oldest first. It keeps their memory.
#[derive(Default)]
pub(crate) struct InFlight {
    puts: VecDeque<Put>,
    pub(crate) bytes: usize,
}

impl InFlight {
    pub(crate) fn push(&mut self, put: Put) {
        self.bytes += put.range.len();
        self.puts.push_back(put);
    }

    pub(crate) fn pop(&mut self) {
        self.bytes -= self.puts.pop_front().map_or(0, |put| put.range.len());
    }
}

/// Moves slots and writes between the two ends of a link, and keeps the epoch contract: the
/// reader gets to trust a slot only after the slot, and every earlier put, has landed.
pub(crate) trait Wire: Send {
    fn fabric(&self) -> Fabric;

    fn speed(&self) -> Speed;

    /// Fits the wire's queues to a speed that has been measured.
    fn tune(&mut self, _speed: Speed) -> Result<(), Error> {
        Ok(())
    }

    /// Some tens of milliseconds have passed.
    fn tick(&mut self) {}

    /// Makes the next poll look for arrivals, though no poller has announced any.
    fn nudge(&mut self) {}

    /// Whether other threads of this host do the wire's work.
    fn needs_cores(&self) -> bool {
        false
    }

    /// How the peer's wire finds this memory, or `None` if it cannot.
    fn locate(&mut self, hold: &Hold) -> Option<Location>;

    /// Whether the peer maps the memory that [`locate`](Self::locate) finds.
    fn maps(&self) -> bool {
        false
    }

    /// Maps memory that the peer located: the mapping, and the offset in it.
    fn map(&mut self, _terms: &Terms) -> Result<Option<(Arc<Mapping>, usize)>, Error> {
        Ok(None)
    }

    /// Queues a write after the slots sealed so far, or gives it back to be staged.
    fn put(&mut self, ends: &mut Ends, put: Put) -> Result<(), Put>;

    /// Bytes of unfinished puts.
    fn in_flight(&self) -> usize;

    /// How many bytes in flight keep the wire busy.
    fn window(&self) -> usize;

    /// Starts all that is queued, and passes credit on. Seals the open slot, unless it is
    /// in a [`Burst`], or a later `poll` is sure to report movement.
    fn flush(&mut self, ends: &mut Ends) -> Result<(), Error>;

    /// Takes in arrivals and completions. Returns whether there were any.
    fn poll(&mut self, ends: &mut Ends) -> Result<bool, Error>;

    /// Arranges for the poller to wake on anything that a `poll` after this call does not find.
    fn arm(&mut self, ends: &mut Ends, want: Want) -> Result<(), Error>;

    /// Stops the wire for good, and drops `granted` once the peer cannot touch it. A wire that
    /// lands bytes only within `poll` has nothing to do.
    fn fence(&mut self, _granted: Vec<Hold>) {}
}
