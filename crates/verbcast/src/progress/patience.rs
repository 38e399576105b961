//! The ways in which a caller may wait for a handle.

use std::task::Waker;
use std::time::Instant;

use super::{Look, Progress, Spinning};

/// How long to wait.
pub(crate) enum Patience<'a> {
    OneTurn,
    Briefly,
    Listen(&'a Waker),
    Until(Option<Instant>),
}

impl Patience<'_> {
    /// How a collective is hastened. Listening follows a poll, which has just done that.
    #[inline]
    pub(crate) fn allows(&self, spinning: Spinning) -> Option<Spinning> {
        match self {
            Self::Listen(_) => None,
            Self::OneTurn => Some(Spinning::Never),
            Self::Briefly | Self::Until(Some(_)) => Some(Spinning::Brief),
            Self::Until(None) => Some(spinning),
        }
    }

    #[inline]
    pub(crate) fn spend(self, progress: &Progress, look: impl Look) {
        match self {
            Self::OneTurn => _ = progress.poll(look),
            Self::Briefly => progress.linger(look),
            Self::Listen(waker) => _ = progress.listen(waker, look),
            Self::Until(deadline) => progress.block_on(deadline, look),
        }
    }
}
