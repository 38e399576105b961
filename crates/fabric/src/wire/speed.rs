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
    /// How long a busy link's queue holds up the node's other links, which share its wire.
    pub queue_s: f64,
}

impl Speed {
    /// A copy between two cores.
    pub(crate) const MEMORY: Self =
        Self { block_s: 0.15e-6, byte_s: 0.03e-9, hop_s: 0.2e-6, queue_s: 0.0 };
    /// The kernel's work on a socket, within a host.
    pub(crate) const SOCKET: Self =
        Self { block_s: 3e-6, byte_s: 0.25e-9, hop_s: 15e-6, queue_s: 0.0 };
    /// The work of an RDMA device, within a host.
    #[cfg(feature = "verbs")]
    pub(crate) const DEVICE: Self =
        Self { block_s: 0.3e-6, byte_s: 0.02e-9, hop_s: 2e-6, queue_s: 0.0 };

    /// The same ends, across a path that takes `byte_s` for a byte, and `hop_s` for a small message.
    pub(crate) fn across(self, byte_s: f64, hop_s: f64) -> Self {
        /// A block's notice (100), its acknowledgement (90), and a packet that is half full.
        const HEADER_BYTES: f64 = 240.0;
        /// Two of the largest segments, which a kernel or a device takes ahead for each link.
        const QUEUE_BYTES: f64 = 131_072.0;
        // The sender's work overlaps with the wire's.
        Self {
            block_s: self.block_s.max(HEADER_BYTES * byte_s),
            byte_s,
            hop_s,
            queue_s: QUEUE_BYTES * byte_s,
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
