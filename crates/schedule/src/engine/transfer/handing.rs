//! How a transfer hands its blocks to the other cores of its host. None of this changes a result.

use std::mem;
use std::time::Instant;

use verbcast_fabric::{Caches, Courier, Distance, Stores};

use crate::engine::Distances;

/// The time of a shorter block says little about its bytes.
const TIMED_BYTES: usize = 4096;
/// A long transfer is several runs for the courier, so that it gains from a trial of its own.
const RUN_BYTES: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Handing {
    /// Whether this member can copy without taking a core from another.
    pub(super) has_own_core: bool,
    /// How much other memory parcels and stages go through before one is used again.
    pub(super) lap_bytes: usize,
    /// Whether a copy reaches even a far peer sooner through the caches than through memory.
    overwrites: bool,
    /// Set while peers hold on to the lines of the buffers. Blocks then go in trays. Without one,
    /// peers that count as near get copies in parcels, and the others everything through memory.
    pub(super) detour: Option<Distance>,
    /// Whether they are far by the last trial, which holds during the next too.
    pub(super) is_far: bool,
    courier: Courier,
    is_measured: bool,
    /// How much has been handed over in the courier's run.
    handed_bytes: usize,
}

impl Handing {
    /// For a job that touches so much memory at a member.
    pub(super) fn resize(&mut self, touched_bytes: usize, block_bytes: usize, has_own_core: bool) {
        let caches = Caches::here();
        self.has_own_core = has_own_core;
        self.overwrites = Caches::overwrites(block_bytes) && caches.affords_copy(touched_bytes);
        // Members that share a core share its cache too.
        let needs_lap = has_own_core && !self.overwrites;
        self.lap_bytes = if needs_lap { caches.lap_bytes(touched_bytes) } else { 0 };
    }

    #[inline]
    pub(super) fn start(&mut self, distances: Distances, borrows: bool) {
        let (distance, is_trying) = match distances {
            Distances::Measured => (self.courier.distance(), self.courier.is_trying()),
            Distances::Assumed(distance) => (distance, false),
        };
        // Where members share cores, a time says more about who ran last than about the stores.
        self.is_measured = self.has_own_core && distances == Distances::Measured;
        self.is_far = distance == Some(Distance::Far);
        // A trial compares stores alone, and near peers gain only from a lap.
        let gains = self.is_far || !(borrows || self.lap_bytes == 0);
        let counted =
            |distance| if self.is_measured && self.overwrites { Distance::Near } else { distance };
        self.detour = distance.filter(|_| gains && !is_trying).map(counted);
    }

    /// Whether to store past the cache into a peer's memory, and into a parcel.
    #[inline]
    pub(super) fn streams(&self, may_overwrite: bool) -> [bool; 2] {
        let streams =
            self.courier.stores() == Stores::Streaming && !(may_overwrite && self.overwrites);
        [streams, streams && (self.is_far || self.detour.is_none())]
    }

    /// Begins to store `len` bytes by the courier's choice.
    #[inline]
    pub(super) fn begin(&self, len: usize) -> Option<Instant> {
        (self.is_measured && len >= TIMED_BYTES).then(|| self.courier.begin())?
    }

    /// A block has been handed over. It does not count as awaited, since its reader loads it while
    /// the next is being stored.
    #[inline]
    pub(super) fn count(&mut self, begun: Option<Instant>, len: usize) {
        if self.is_measured && len >= TIMED_BYTES {
            self.courier.count(begun, len, false);
            self.handed_bytes += len;
            if self.handed_bytes >= RUN_BYTES {
                self.end_run();
            }
        }
    }

    #[inline]
    pub(super) fn end_run(&mut self) {
        if mem::take(&mut self.handed_bytes) != 0 {
            self.courier.next_run();
        }
    }
}
