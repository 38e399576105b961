//! The error of a wait whose time is up.

use std::fmt;

use crate::{Error, Handle, Waiting};

/// The time of [`Handle::wait_timeout`] is up, and the operation goes on.
///
/// It prints which ranks were waited for. `?` turns it into [`Error::TimedOut`], and so abandons
/// the wait.
#[non_exhaustive]
pub struct Timeout<T> {
    /// For waiting again.
    pub handle: Handle<T>,
    /// What the operation was waiting for.
    pub waiting: Box<Waiting>,
}

impl<T> fmt::Debug for Timeout<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timeout").field("waiting", &self.waiting).finish_non_exhaustive()
    }
}

impl<T> fmt::Display for Timeout<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.waiting.group.iter().try_for_each(|group| write!(f, "group {}: ", group.id))?;
        self.waiting.fmt(f)
    }
}

impl<T> std::error::Error for Timeout<T> {}

impl<T> From<Timeout<T>> for Error {
    fn from(timeout: Timeout<T>) -> Self {
        Self::TimedOut(timeout.waiting)
    }
}
