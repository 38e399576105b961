//! What can be asked of a queue pair.

use crate::sys::{self, ibv_wr_opcode as opcode};

/// A range of registered memory on this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Local {
    /// The address of its first byte.
    pub addr: u64,
    /// Its length. If that is 0, the other fields are ignored.
    pub len: usize,
    /// The [`Region::lkey`](super::Region::lkey) of a region that contains it.
    pub lkey: u32,
}

impl Local {
    /// No memory, for a request that carries only an immediate or a completion.
    pub const EMPTY: Self = Self { addr: 0, len: 0, lkey: 0 };

    /// The range, whose length fits in 32 bits, as a list of no entry or one. Some devices read
    /// an entry of length 0 as 2 GiB.
    pub(super) fn to_list(self) -> (sys::ibv_sge, i32) {
        let entry = sys::ibv_sge { addr: self.addr, length: self.len as u32, lkey: self.lkey };
        (entry, i32::from(self.len > 0))
    }
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The address in the peer's process.
    pub addr: u64,
    /// The [`Region::rkey`](super::Region::rkey) that the peer gave for it.
    pub rkey: u32,
}

/// What a [`Request`] does with its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Stores them in the peer's memory, in no promised order, and does not tell the peer.
    Write(Remote),
    /// Stores them, then uses up one of the peer's receives to give it this number. That
    /// completion vouches for this write and for every earlier one of the queue pair.
    WriteWithImmediate(Remote, u32),
    /// Delivers them into the peer's next receive.
    Send,
    /// Fills them from the peer's memory. It sees what earlier requests of the queue pair have
    /// stored, and nothing of later ones.
    Read(Remote),
    /// Adds to an aligned 64-bit word of the peer's, wrapping. The request's 8 bytes get the word
    /// as it was.
    FetchAdd(Remote, u64),
    /// Replaces an aligned 64-bit word of the peer's if it is as expected. The request's 8 bytes
    /// get the word as it was.
    CompareSwap {
        /// The word.
        at: Remote,
        /// What it must be.
        expected: u64,
        /// What it then becomes.
        new: u64,
    },
}

/// The size and alignment of an atomic's word.
pub(crate) const WORD_BYTES: usize = size_of::<u64>();

impl Operation {
    /// Whether the peer answers with bytes, which the device stores in the request's memory.
    #[inline]
    pub(super) fn fetches(self) -> bool {
        matches!(self, Self::Read(_) | Self::FetchAdd(..) | Self::CompareSwap { .. })
    }

    /// Sets the opcode and the operands.
    #[inline]
    pub(super) fn describe(self, wr: &mut sys::ibv_send_wr) {
        let mut rdma = |to: Remote, immediate: u32| {
            (wr.wr.rdma.remote_addr, wr.wr.rdma.rkey) = (to.addr, to.rkey);
            wr.__bindgen_anon_1.imm_data = immediate.to_be();
        };
        match self {
            Self::Send => {}
            Self::Write(to) | Self::Read(to) => rdma(to, 0),
            Self::WriteWithImmediate(to, immediate) => rdma(to, immediate),
            Self::FetchAdd(at, add) => describe_atomic(wr, at, add, 0),
            Self::CompareSwap { at, expected, new } => describe_atomic(wr, at, expected, new),
        }
        wr.opcode = match self {
            Self::Write(_) => opcode::IBV_WR_RDMA_WRITE,
            Self::WriteWithImmediate(..) => opcode::IBV_WR_RDMA_WRITE_WITH_IMM,
            Self::Send => opcode::IBV_WR_SEND,
            Self::Read(_) => opcode::IBV_WR_RDMA_READ,
            Self::FetchAdd(..) => opcode::IBV_WR_ATOMIC_FETCH_AND_ADD,
            Self::CompareSwap { .. } => opcode::IBV_WR_ATOMIC_CMP_AND_SWP,
        };
    }
}

fn describe_atomic(wr: &mut sys::ibv_send_wr, at: Remote, compare_add: u64, swap: u64) {
    (wr.wr.atomic.remote_addr, wr.wr.atomic.rkey) = (at.addr, at.rkey);
    (wr.wr.atomic.compare_add, wr.wr.atomic.swap) = (compare_add, swap);
}

/// A request for the send queue.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// What to do.
    pub operation: Operation,
    /// The bytes to do it with, which a read or an atomic fills.
    pub from: Local,
    /// Any number. It comes back in the request's [`Event`](super::Event).
    pub id: u64,
    /// Whether success gives an [`Event::Sent`](super::Event::Sent).
    pub signalled: bool,
}

/// A request for the receive queue.
#[derive(Clone, Copy, Debug)]
pub struct Receive {
    /// Where a message may go.
    pub into: Local,
    /// Any number. It comes back in the request's [`Event`](super::Event).
    pub id: u64,
}
