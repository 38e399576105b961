//! How fast a link is, for the cost model above and for the link's own queues.

/// What a block costs on one link, in seconds. These are estimates, good to a small factor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speed {
    /// How long a block and its notice keep the sender busy, apart from the block's bytes.
    pub block_s: f64,
    /// The same for each of its bytes.
    pub byte_s: f64,
    /// How long the block then takes to arrive.
    pub hop_s: f64,
}

impl Speed {
    /// A copy between two cores.
    pub(crate) const MEMORY: Self = Self { block_s: 0.4e-6, byte_s: 0.05e-9, hop_s: 0.5e-6 };
    /// The kernel's work on a socket, within a host.
    pub(crate) const SOCKET: Self = Self { block_s: 10e-6, byte_s: 0.25e-9, hop_s: 15e-6 };
    /// The work of an RDMA device, within a host.
    #[cfg(feature = "verbs")]
    pub(crate) const DEVICE: Self = Self { block_s: 0.3e-6, byte_s: 0.02e-9, hop_s: 2e-6 };

    /// A path that takes `byte_s` for a byte, and `hop_s` for a small message.
    pub(crate) fn measured(byte_s: f64, hop_s: f64) -> Self {
        /// A block's notice, and the headers of a packet that is not full.
        const HEADER_BYTES: f64 = 160.0;
        /// Beyond this, the time of a hop is distance and not work.
        const LONGEST_WORK_S: f64 = 200e-6;
        // About a third of a hop's work is the sender's. It overlaps with the wire's.
        Self {
            block_s: (hop_s.min(LONGEST_WORK_S) / 3.0).max(HEADER_BYTES * byte_s),
            byte_s,
            hop_s,
        }
    }

    /// How many bytes the link moves in `seconds`, within limits.
    pub(crate) fn bytes_in(self, seconds: f64, [least, most]: [usize; 2]) -> usize {
        ((seconds / self.byte_s) as usize).clamp(least, most)
    }
}

/// A bit for each core that the calling thread may run on, or none if that cannot be told.
pub fn allowed_cores() -> [u64; 16] {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    std::array::from_fn(|word| {
        (0..64).map(|bit| u64::from(allowed.is_set(64 * word + bit)) << bit).sum()
    })
}
