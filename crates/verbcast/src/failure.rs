//! The error of a handle.

use std::fmt;

use verbcast_schedule::engine::Ended;

use crate::{Error, GroupName};

/// Why the operation of a [`Handle`](crate::Handle) failed, with what it can hand back.
#[non_exhaustive]
pub struct Failure<T> {
    /// What went wrong.
    pub error: Error,
    /// The group that it went wrong in.
    pub group: GroupName,
    /// The buffers that the operation took. Their contents are unspecified, unless the call was
    /// refused. They are absent if a stalled peer on this host could still touch them.
    pub buffers: Option<T>,
    /// For a send: whether the group had taken the message on, so that [`shrink`](crate::Group::shrink)
    /// or [`rejoin`](crate::Group::rejoin) finishes it. Otherwise none of it was sent.
    pub resumable: bool,
}

impl<T> Failure<T> {
    pub(crate) fn ended(Ended { group, error }: Ended) -> Self {
        Self { error, group, buffers: None, resumable: false }
    }
}

impl<T> fmt::Debug for Failure<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure")
            .field("error", &self.error)
            .field("group", &self.group)
            .finish_non_exhaustive()
    }
}

impl<T> fmt::Display for Failure<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "group {}: {}", self.group.id, self.error)
    }
}

impl<T> std::error::Error for Failure<T> {}

impl<T> From<Failure<T>> for Error {
    fn from(failure: Failure<T>) -> Self {
        failure.error
    }
}
