//! The credit rule for small collectives, and the stash for what arrives before its call.
//!
//! Rings must always drain, so early data is copied out. Credit, per group and peer, bounds it.

use crate::engine::Error;
use crate::engine::message::Credit;
use crate::engine::observe::{Counters, Traffic};
use crate::plan::Rank;

const WINDOW_BYTES: usize = 256 << 10;

/// One member's side of a group's collectives.
#[derive(Default)]
pub(in crate::engine) struct Lane {
    /// Messages, each behind its length as a `u32`.
    stash: Vec<u8>,
    /// Where the first of them starts.
    first: usize,
    /// The cost of what was sent and has not been credited.
    spent: usize,
    /// The cost of what was consumed and has not been credited.
    owed: usize,
    pub(in crate::engine) counters: Counters,
}

/// What a block of `len` bytes takes of the window: its bytes and its headers.
#[inline]
fn cost(len: usize) -> usize {
    len + 32
}

impl Lane {
    /// Takes credit for sending `len` bytes, if there is enough.
    #[inline]
    pub(super) fn spend(&mut self, len: usize) -> bool {
        let enough = self.spent + cost(len) <= WINDOW_BYTES;
        if enough {
            self.spent += cost(len);
            self.counters.sent(Traffic::block(len));
        }
        enough
    }

    /// Whether the credit may not cover another block of up to `longest` bytes.
    pub(in crate::engine) fn is_spent(&self, longest: usize) -> bool {
        self.spent + cost(longest) > WINDOW_BYTES
    }

    /// Counts `len` bytes as consumed, and returns credit for the sender every quarter window.
    ///
    /// The rest is all that a sender can count on. Two members may each send half of a call's
    /// shares before they take any, and that must fit.
    #[inline]
    pub(super) fn consumed(&mut self, len: usize) -> Option<Credit> {
        self.owed += cost(len);
        self.counters.received(Traffic::block(len));
        (self.owed >= WINDOW_BYTES / 4)
            .then(|| Credit { bytes: std::mem::take(&mut self.owed) as u64 })
    }

    pub(in crate::engine) fn take_credit(
        &mut self,
        from: Rank,
        credit: Credit,
    ) -> Result<(), Error> {
        let spent = (self.spent as u64).checked_sub(credit.bytes);
        self.spent = spent
            .ok_or_else(|| Error::protocol(from, "it returned more credit than was spent"))?
            as usize;
        Ok(())
    }

    pub(in crate::engine) fn stash(&mut self, from: Rank, message: &[u8]) -> Result<(), Error> {
        if self.first > self.stash.len() / 2 {
            self.stash.drain(..std::mem::take(&mut self.first));
        }
        if self.stash.len() - self.first > 2 * WINDOW_BYTES {
            return Err(Error::protocol(from, "it sent without credit"));
        }
        self.stash.extend_from_slice(&(message.len() as u32).to_ne_bytes());
        self.stash.extend_from_slice(message);
        Ok(())
    }

    /// The oldest stashed message.
    #[inline]
    pub(in crate::engine) fn front(&self) -> Option<&[u8]> {
        let (len, rest) = self.stash.get(self.first..)?.split_first_chunk()?;
        rest.get(..u32::from_ne_bytes(*len) as usize)
    }

    #[inline]
    pub(in crate::engine) fn pop(&mut self) {
        self.first += self.front().map_or(0, |message| 4 + message.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::SMALL_BYTES;

    #[test]
    fn credit_is_spent_just_when_the_longest_block_no_longer_fits() {
        for longest in [SMALL_BYTES, 4 * SMALL_BYTES] {
            let mut lane = Lane::default();
            while !lane.is_spent(longest) {
                assert!(lane.spend(100));
            }
            assert!(!lane.spend(longest) && lane.spend(longest - cost(100)));
        }
    }

    #[test]
    fn half_of_the_shortest_shares_fit_whatever_is_owed() {
        let [mut sender, mut receiver] = [Lane::default(), Lane::default()];
        for call in 0..100 {
            assert!((0..SMALL_BYTES / 2).all(|_| sender.spend(1)), "call {call}");
            for credit in (0..SMALL_BYTES / 2).filter_map(|_| receiver.consumed(1)) {
                sender.take_credit(Rank(1), credit).unwrap();
            }
        }
    }
}
