//! What can go wrong with memory, connecting and links.

use std::io;

use rustix::io::Errno;

use crate::{Address, Fabric};

/// A failure of this crate. Each message names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A buffer could not be allocated.
    #[error("cannot allocate {len} bytes: {reason}")]
    Memory {
        /// The length asked for.
        len: usize,
        /// Why not.
        reason: String,
    },
    /// A setting, key or address is not valid, or the call breaks a stated limit.
    #[error("{0}")]
    Invalid(String),
    /// A system call failed.
    #[error("cannot {action}: {reason}")]
    System {
        /// What was being done.
        action: String,
        /// What the system said.
        reason: String,
    },
    /// The two ends hold different keys, or something between them forwards the connection.
    #[error(
        "the peer does not accept the key; give every member the same one, and dial it \
         directly, not through a forwarded port"
    )]
    WrongKey,
    /// A node with the key answered, and it has another address than the one that was dialled.
    #[error(
        "the node at {dialled} goes by {found}; list each member by its own address, or give \
         it the name that the list uses"
    )]
    WrongPeer {
        /// What was dialled.
        dialled: Address,
        /// The address of the node that answered.
        found: Address,
    },
    /// The peer is not a node, or speaks no common protocol version.
    #[error("{0}")]
    Incompatible(String),
    /// A forced fabric cannot be used. It never falls back to another.
    #[error("cannot use {fabric}: {reason}")]
    Unavailable {
        /// The fabric that was forced.
        fabric: Fabric,
        /// Why not.
        reason: String,
    },
    /// The peer closed the link, or its process ended.
    #[error("the peer closed the link, or its process ended")]
    Closed,
    /// The peer took the connection, and did not finish the handshake.
    #[error("the peer did not finish the handshake in time")]
    TimedOut,
    /// The peer sent something that the protocol does not allow.
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
    /// The grant is unknown, released or read-only, or the range lies outside it.
    #[error("the grant does not cover this access")]
    BadGrant,
}

impl Error {
    /// For `map_err`: wraps the failure of a system call.
    pub(crate) fn during<E: Into<io::Error>>(action: impl ToString) -> impl FnOnce(E) -> Self {
        move |error| {
            let error = error.into();
            let remedy = match Errno::from_io_error(&error) {
                Some(Errno::MFILE) => "; raise `ulimit -n`",
                _ => "",
            };
            Self::System { action: action.to_string(), reason: format!("{error}{remedy}") }
        }
    }

    /// A failure on a connected socket: any of the ways in which a peer goes away is `Closed`.
    pub(crate) fn on_socket(error: impl Into<io::Error>) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
        let error = error.into();
        match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::Closed,
            // Only a handshake's sockets block, and this is how their timeout shows.
            WouldBlock => Self::TimedOut,
            _ => Self::during("talk to the peer")(error),
        }
    }
}
