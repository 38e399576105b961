//! How a request of a [`QueuePair`](crate::QueuePair) ends.

use crate::{Buffer, Failure, PostError};

/// The end of a request, with its buffer. Receives end in the order they were posted, and so do
/// all other requests.
#[derive(Debug)]
#[non_exhaustive]
pub enum Completion {
    /// A write or a send has reached the peer.
    Sent(Buffer),
    /// A read has filled the buffer.
    Read(Buffer),
    /// A fetch-add or a compare-swap is done, and this is the word as it was before.
    Fetched(u64),
    /// A message has arrived, and the buffer's length is now the message's.
    Received {
        /// The buffer that it is in, or `None` for an empty message that met no buffer.
        buffer: Option<Buffer>,
        /// The immediate, if the sender gave one.
        immediate: Option<u32>,
    },
    /// The peer's write with an immediate has landed, and so has every write before it.
    Written {
        /// The immediate.
        immediate: u32,
        /// The write's length, or that of its last piece if it was split.
        len: u32,
        /// The buffer of the receive that it used up, if that had one. It is untouched.
        buffer: Option<Buffer>,
    },
    /// The queue pair stopped before a request was known to be done.
    Failed {
        /// The request's buffer, if it had one. A read or a receive may have filled any part of it.
        buffer: Option<Buffer>,
        /// Why the queue pair stopped.
        failure: Failure,
    },
}

/// A request that was not taken, with its buffer.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct Refused {
    /// Why.
    pub error: PostError,
    /// The buffer, unchanged.
    pub buffer: Buffer,
}
