//! The three protocols on shared words: epoch, credit and sleep/wake.
//!
//! They are generic over the atomic type only so that loom checks the code that ships.

use std::sync::atomic::{self, AtomicU64, Ordering};

/// A shared 64-bit word.
pub(crate) trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fence();
}

macro_rules! word {
    ($atomic:ty, $fence:path) => {
        impl Word for $atomic {
            #[inline]
            fn load(&self, order: Ordering) -> u64 {
                self.load(order)
            }
            #[inline]
            fn store(&self, value: u64, order: Ordering) {
                self.store(value, order);
            }
            fn swap(&self, value: u64, order: Ordering) -> u64 {
                self.swap(value, order)
            }
            #[inline]
            fn fence() {
                $fence(Ordering::SeqCst);
            }
        }
    };
}
word!(AtomicU64, atomic::fence);
#[cfg(test)]
word!(loom::sync::atomic::AtomicU64, loom::sync::atomic::fence);

/// The number of a slot in the life of a link. It only grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch(pub(crate) u64);

impl Epoch {
    /// The epoch before a link's first. An immediate carries only the low bits of an epoch, so
    /// every link starts just short of their wrap, and a mistake there cannot hide.
    pub(crate) const ORIGIN: Self = Self((1 << 32) - 3);

    #[inline]
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// Stores this epoch in `word`, after all that was written (or, for credit, read) before.
    #[inline]
    pub(crate) fn publish(self, word: &impl Word) {
        word.store(self.0, Ordering::Release);
    }

    /// The epoch in `word`. All that preceded its publication is visible.
    #[inline]
    pub(crate) fn observe(word: &impl Word) -> Self {
        Self(word.load(Ordering::Acquire))
    }

    /// Whether a ring of `slots` has room for this epoch, once `consumed` has been read.
    #[inline]
    pub(crate) fn fits(self, consumed: Self, slots: u64) -> bool {
        self.0 <= consumed.0 + slots
    }

    /// Whether a reader that has finished this epoch should tell the writer. Four times a lap is
    /// enough: a writer that is stuck has a whole lap unread, or unreported.
    #[inline]
    pub(crate) fn returns_credit(self, slots: u64) -> bool {
        self.0 & ((slots - 1) / 4) == 0
    }
}

/// What a sleeper wants to be woken for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Want {
    Messages = 1,
    /// Credit, as well as messages.
    Room = 2,
}

/// Announces sleep. The caller must then look at its rings once more before it sleeps.
pub(crate) fn announce_sleep<W: Word>(sleeping: &W, want: Want) {
    sleeping.store(want as u64, Ordering::Relaxed);
    W::fence();
}

/// After publishing what satisfies `want`: whether the caller must wake the peer.
///
/// With the fence in [`announce_sleep`], either this sees the sleeper, or the sleeper's last look
/// sees what was published.
#[inline]
pub(crate) fn must_wake<W: Word>(sleeping: &W, want: Want) -> bool {
    W::fence();
    sleeping.load(Ordering::Relaxed) >= want as u64 && sleeping.swap(0, Ordering::Relaxed) != 0
}
