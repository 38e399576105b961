//! Why an operation or a group fails.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Waiting;
use crate::plan::Rank;

/// Why an operation failed. When a group fails, all of its members get such an error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// A member failed, and the group with it. Shrink it, or join a new generation, to go on.
    #[error("rank {rank} failed: {cause}")]
    Failed {
        /// The member that failed.
        rank: Rank,
        /// How that was noticed.
        cause: Cause,
    },
    /// The operation needs a member that has left the group.
    #[error("rank {rank} has left the group")]
    Left {
        /// The member that left.
        rank: Rank,
    },
    /// No message can come, because the group has no other member left.
    #[error("no other member is left in the group")]
    Alone,
    /// No link to a member could be made.
    #[error("cannot reach rank {rank}: {reason}")]
    Unreachable {
        /// The member that was dialled.
        rank: Rank,
        /// What went wrong.
        reason: String,
    },
    /// Members made different calls, or joined with different lists or settings. Nobody has
    /// consumed mismatched data.
    #[error("ranks {} and {} disagree: {detail}", ranks.0, ranks.1)]
    Mismatch {
        /// The member that noticed, and the one that it differs from.
        ranks: (Rank, Rank),
        /// What differs.
        detail: String,
    },
    /// Too many receivers dropped a message without acknowledging it.
    #[error("{wanted} acknowledgements cannot come: rank {rank} dropped the message without one")]
    Unacknowledged {
        /// How many were waited for.
        wanted: usize,
        /// The receiver that put the count out of reach.
        rank: Rank,
    },
    /// A member has gone on to the group's next generation. Do the same.
    #[error(
        "the group is going on to its next generation; use the one that `shrink` or `rejoin` gives"
    )]
    Superseded,
    /// Too few members are left to be sure that the others do not go on too. Only a list from an
    /// authority can help.
    #[error("{left} of {of} members are left, which is no majority")]
    NoMajority {
        /// How many are not suspected.
        left: usize,
        /// How many the list had.
        of: usize,
    },
    /// The others took this member to have failed, and go on without it.
    #[error("the other members have gone on without this one")]
    Expelled,
    /// The call was refused, and nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// This host lacks something that the call needs, such as memory, a port or an RDMA device.
    #[error("{0}")]
    System(String),
    /// A mailbox's box lacks the room. Nothing was appended, and nothing in it is lost.
    #[error(
        "the box for rank {rank} has room for {room} more elements; exchange first, or raise the \
         mailbox's capacity"
    )]
    Full {
        /// The member that the box is for.
        rank: Rank,
        /// How many elements still fit.
        room: usize,
    },
    /// The time of a wait is up. Neither the operation nor the group has failed.
    #[error("{0}")]
    TimedOut(Box<Waiting>),
    /// A logged group cannot go on: no replacement came, a call differs from the log, or the logs
    /// lack what a call needs. No call has given a wrong result.
    #[error("{0}")]
    Replay(String),
}

/// How a member failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Cause {
    /// Its process ended, or it closed a link without leaving.
    Died,
    /// Nothing came from it for the heartbeat timeout.
    Silent,
    /// It did not join within the join timeout.
    Absent,
    /// A link to it broke, or it sent something that the protocol does not allow.
    Link(String),
    /// It could not go on, for the reason given.
    GaveUp(String),
    /// A member has evicted it.
    Evicted {
        /// That member.
        by: Rank,
    },
    /// Another member suspects it.
    Suspected,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Died => "its process ended, or it closed the link",
            Self::Silent => "it was silent for the heartbeat timeout",
            Self::Absent => {
                "it did not join in time; check that it runs, at an address that this host can \
                 reach, and joins the same ID and generation"
            }
            Self::Evicted { by } => return write!(f, "rank {by} evicted it"),
            Self::Suspected => "another member suspects it",
            Self::Link(reason) | Self::GaveUp(reason) => reason,
        })
    }
}

impl From<&verbcast_fabric::Error> for Cause {
    fn from(error: &verbcast_fabric::Error) -> Self {
        match error {
            verbcast_fabric::Error::Closed => Self::Died,
            other => Self::Link(other.to_string()),
        }
    }
}

impl From<verbcast_fabric::Error> for Error {
    fn from(error: verbcast_fabric::Error) -> Self {
        match error {
            verbcast_fabric::Error::Invalid(message) => Self::Invalid(message),
            other => Self::System(other.to_string()),
        }
    }
}

impl From<Box<Error>> for Error {
    fn from(error: Box<Error>) -> Self {
        *error
    }
}

/// Refuses a rank that a group of `size` members does not have.
#[inline]
pub fn check_rank(rank: Rank, size: usize) -> Result<(), Error> {
    #[cold]
    fn refuse(rank: Rank, size: usize) -> Error {
        Error::Invalid(format!("there is no rank {rank} in a group of {size}"))
    }
    if rank.index() < size { Ok(()) } else { Err(refuse(rank, size)) }
}

impl Error {
    /// What a kernel has reported.
    #[inline]
    pub(super) fn unless_folded(folded: bool) -> Result<(), Self> {
        if folded { Ok(()) } else { Err(Self::Invalid("a reduction's operator panicked".into())) }
    }

    /// What the other members are told when the group fails with this error at `rank`.
    pub(super) fn for_others(&self, rank: Rank) -> Self {
        match self {
            Self::Invalid(reason) | Self::System(reason) => {
                Self::Failed { rank, cause: Cause::GaveUp(reason.clone()) }
            }
            shared => shared.clone(),
        }
    }

    /// `rank` sent something that the protocol does not allow.
    #[cold]
    pub(super) fn protocol(rank: Rank, what: &'static str) -> Self {
        Self::Failed { rank, cause: (&verbcast_fabric::Error::Protocol(what)).into() }
    }
}
