//! Keeps new requests from a queue pair whose earlier ones are overdue.
//!
//! SoftRoCE starts its timeout again at every doorbell. Heartbeats alone would
//! then put off the resending of a lost packet for ever. So one request after each tick is
//! signalled, and while its completion is overdue the doorbell stays silent.

/// Longer than a window's data and its round trip take, and well within the device's timeout.
const OVERDUE_TICKS: u32 = 5;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Watchdog {
    Resting,
    /// The next request is to be watched.
    Due,
    /// One has been, for so many ticks.
    Watching(u32),
}

impl Watchdog {
    pub(super) fn tick(&mut self) {
        *self = match *self {
            Self::Resting | Self::Due => Self::Due,
            Self::Watching(ticks) => Self::Watching(OVERDUE_TICKS.min(ticks + 1)),
        };
    }

    /// Whether to watch a new request, which must then be signalled.
    pub(super) fn watches_next(&mut self) -> bool {
        let is_due = *self == Self::Due;
        if is_due {
            *self = Self::Watching(0);
        }
        is_due
    }

    pub(super) fn is_overdue(self) -> bool {
        self == Self::Watching(OVERDUE_TICKS)
    }
}
