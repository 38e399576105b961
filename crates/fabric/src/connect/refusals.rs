//! A short record of who was turned away, for explaining why a peer is absent.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use parking_lot::Mutex;

use crate::Error;

const MAX_REFUSALS: usize = 32;

/// An incoming connection that got no link. It prints as a sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// Where it came from.
    pub from: IpAddr,
    /// Why it was refused.
    pub reason: Error,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reason {
            Error::WrongKey => write!(f, "a connection from {} had the wrong key", self.from),
            reason => write!(f, "a connection from {} was refused: {reason}", self.from),
        }
    }
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Refusals(Mutex<Vec<Refusal>>);

impl Refusals {
    pub(super) fn note(&self, from: SocketAddr, reason: Error) {
        if reason == Error::Closed {
            return;
        }
        let refusal = Refusal { from: from.ip().to_canonical(), reason };
        tracing::debug!(target: crate::LOG, "{refusal}");
        let mut list = self.0.lock();
        list.retain(|known| *known != refusal);
        if list.len() == MAX_REFUSALS {
            // Junk from many hosts must not hide a member with the wrong key.
            let least = list.iter().position(|known| known.reason != Error::WrongKey);
            list.remove(least.unwrap_or(0));
        }
        list.push(refusal);
    }

    pub(super) fn list(&self) -> Vec<Refusal> {
        self.0.lock().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn junk_from_many_hosts_does_not_push_a_wrong_key_out() {
        let refusals = Refusals::default();
        refusals.note(([192, 0, 2, 0], 1).into(), Error::WrongKey);
        (1..200).for_each(|host| refusals.note(([192, 0, 2, host], 1).into(), Error::Protocol("")));
        let list = refusals.list();
        assert_eq!((list.len(), &list[0].reason), (MAX_REFUSALS, &Error::WrongKey));
    }
}
