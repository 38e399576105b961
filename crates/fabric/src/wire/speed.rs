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
    /// The kernel's work on a socket, where no wire is slower.
    pub(crate) const SOCKET: Self = Self { block_s: 10e-6, byte_s: 0.25e-9, hop_s: 15e-6 };
    /// The work of an RDMA device, where no wire is slower.
    #[cfg(feature = "verbs")]
    pub(crate) const DEVICE: Self = Self { block_s: 0.3e-6, byte_s: 0.02e-9, hop_s: 2e-6 };

    /// These costs on a wire that takes `byte_s` for a byte and `hop_s` to cross.
    pub(crate) fn on_wire(self, byte_s: f64, hop_s: f64) -> Self {
        /// A frame's head, its notice, and the headers of a packet that is not full.
        const HEADER_BYTES: f64 = 160.0;
        Self {
            // The ends' work overlaps with the wire's, so the slower of the two counts.
            block_s: (self.block_s * self.byte_s / byte_s.max(self.byte_s))
                .max(HEADER_BYTES * byte_s),
            byte_s: self.byte_s.max(byte_s),
            hop_s: self.hop_s.max(hop_s),
        }
    }
}

/// A bit for each core that the calling thread may run on, or none if that cannot be told.
pub fn allowed_cores() -> [u64; 16] {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    std::array::from_fn(|word| {
        (0..64).map(|bit| u64::from(allowed.is_set(64 * word + bit)) << bit).sum()
    })
}
