//! The vocabulary of plans: ranks, places and steps.

use std::fmt;

/// A member's position in its group's list, from 0.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Rank(pub u32);

impl Rank {
    /// The rank as an index into the member list.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl From<u32> for Rank {
    fn from(rank: u32) -> Self {
        Self(rank)
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What a plan is made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// How many members the group has; at least 1.
    pub members: u32,
    /// The member whose steps the plan yields.
    pub rank: Rank,
    /// The member that holds the message at the start, where the operation has one.
    pub root: Rank,
    /// How many blocks the message has; may be 0.
    pub blocks: u64,
}

/// Where a step reads or stores its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// This member's contribution to a reduction. Never a sink.
    Input,
    /// This member's copy of the result. The root of a broadcast holds it from the start.
    Output,
    /// Working memory.
    Scratch,
    /// Another member, whose own plan has the matching step.
    Peer(Rank),
}

/// One thing that a member does to one block: fold the sources in the listed order, and store
/// the value to every sink. One source is a copy.
///
/// A block travels between members as a *result*, which lands in the receiver's output as it is,
/// or as a *partial*, which the receiver folds. Each end can tell which from its own step.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Step {
    /// When the step runs if all members go in lockstep, from 0. It never falls along a plan.
    pub round: u64,
    /// The block, as an index into the list that the plan runs over.
    pub block: u64,
    /// What is folded.
    pub sources: Vec<Place>,
    /// Where the value goes.
    pub sinks: Vec<Place>,
    /// Whether peers get a result even though this member does not keep it.
    pub delivers: bool,
}

impl Step {
    /// Overwrites this step, keeping its allocations.
    #[inline]
    pub fn set(
        &mut self,
        round: u64,
        block: u64,
        sources: impl IntoIterator<Item = Place>,
        sinks: impl IntoIterator<Item = Place>,
    ) {
        (self.round, self.block, self.delivers) = (round, block, false);
        self.sources.clear();
        self.sinks.clear();
        // There are so few that `extend` would spend more on getting ready.
        sources.into_iter().for_each(|place| self.sources.push(place));
        sinks.into_iter().for_each(|place| self.sinks.push(place));
    }

    /// The peer whose result this step receives, if it is `[Peer] -> [Output]`. Any other step
    /// with a peer among its sources receives a partial.
    #[inline]
    pub fn result_from(&self) -> Option<Rank> {
        Self::result_in(&self.sources, &self.sinks)
    }

    /// Like [`result_from`](Self::result_from), for a step that is not made yet.
    #[inline]
    pub fn result_in(sources: &[Place], sinks: &[Place]) -> Option<Rank> {
        match (sources, sinks) {
            ([Place::Peer(peer)], [Place::Output]) => Some(*peer),
            _ => None,
        }
    }

    /// Whether the peers among the sinks get a result: the step copies from the output, stores
    /// to it, or delivers. Otherwise they get a partial.
    #[inline]
    pub fn sends_result(&self) -> bool {
        self.sources == [Place::Output] || self.sinks.contains(&Place::Output) || self.delivers
    }
}

/// One member's part in an operation: its steps, in order, made lazily.
///
/// A plan is pure. The engine walks it more than once, each time from a cursor of 0.
pub trait Plan: Send {
    /// Stores the step at `cursor` in `step` and moves the cursor past it, or returns `false` at
    /// the end. What a cursor other than 0 means is the plan's own business.
    fn next(&self, cursor: &mut u64, step: &mut Step) -> bool;

    /// Like [`next`](Self::next), but passes over the steps that only receive a result. Those take no work.
    #[doc(hidden)]
    fn next_work(&self, cursor: &mut u64, step: &mut Step) -> bool {
        while self.next(cursor, step) {
            if step.result_from().is_none() {
                return true;
            }
        }
        false
    }

    /// For how many rounds a peer's partials must find room before this member folds the first.
    /// With 0 there is room for one partial.
    fn lead(&self) -> u64 {
        0
    }

    /// At most how many bytes of a block this member sends or copies, and how many it receives,
    /// from the block's start.
    #[doc(hidden)]
    fn used_bytes(&self, _block: u64) -> [usize; 2] {
        [usize::MAX; 2]
    }
}
