//! The ways in which a plan can be wrong.

use crate::plan::Rank;

/// What is wrong with a plan, and where.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("rank {rank}, round {round}, block {block}: {kind}")]
pub struct Fault {
    /// The member at which it shows.
    pub rank: Rank,
    /// The round of the step at fault or, where a step is missing, the member's last round.
    pub round: u64,
    /// The block of that step.
    pub block: u64,
    /// What is wrong.
    pub kind: FaultKind,
}

/// A rule that a plan breaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FaultKind {
    /// A member has more than 64 steps for each member and block.
    #[error("the plan does not end")]
    Endless,
    /// A step's round is lower than that of the step before.
    #[error("the round is lower than the one before")]
    RoundFalls,
    /// A step names a block past the last.
    #[error("there is no such block")]
    NoSuchBlock,
    /// A step names a peer outside the group.
    #[error("peer {0} is not a member")]
    NoSuchPeer(Rank),
    /// A member names itself as a peer.
    #[error("the member is its own peer")]
    OwnPeer,
    /// A step lists a peer twice among its sources, or twice among its sinks.
    #[error("peer {0} is listed twice")]
    PeerRepeated(Rank),
    /// A step has no source or no sink.
    #[error("the step needs a source and a sink")]
    EmptyStep,
    /// A step stores to the input.
    #[error("the input is a sink")]
    InputStored,
    /// A step reads an input that the goal does not give it.
    #[error("there is no such input: a broadcast has none, and an allgather one share")]
    NoInput,
    /// A step stores to an output that the goal does not give it.
    #[error("this member has no output for the block")]
    NoOutput,
    /// A block of the output is stored twice, or at the root of a broadcast.
    #[error("the output already has this block")]
    StoredTwice,
    /// The output is read before a step stores it, or in the round in which it is received.
    #[error("the output is read before the block is there")]
    ForwardedEarly,
    /// The scratch is read before a step stores it.
    #[error("the scratch is read before it is stored")]
    ScratchUnset,
    /// The peer does not receive this block, or not as the same kind, or a result in another round.
    #[error("peer {0} has no receive that matches this send")]
    UnmatchedSend(Rank),
    /// The peer does not send this block.
    #[error("peer {0} has no send that matches this receive")]
    UnmatchedReceive(Rank),
    /// The step waits for ever: for the peer's block, or for room for a partial to the peer.
    #[error("the step waits for peer {0} for ever")]
    Deadlock(Rank),
    /// A block of the output is never stored.
    #[error("the output never gets this block")]
    NeverStored,
    /// A member's contribution does not arrive.
    #[error("the contribution of rank {0} is missing")]
    ContributorMissing(Rank),
    /// A member's contribution is folded in more than once.
    #[error("the contribution of rank {0} is folded in twice")]
    ContributorRepeated(Rank),
    /// The block is folded in another order or bracketing than at rank 0, so its bits may differ.
    #[error("the order or bracketing of the fold differs from rank 0's")]
    FoldDiffers,
    /// In place, the output may be stored while the input is still being read.
    #[error("the output may overwrite the input while it is being read")]
    InPlaceHazard,
}
