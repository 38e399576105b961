//! Buffers that peers can reach.

use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicU8, Ordering};

use serde::{Deserialize, Serialize};

use crate::raw::Access;
use crate::{Buffer, Result};

/// Each of these covers the buffer's whole capacity, and registers it anew under a new key.
impl Buffer {
    /// Lets peers write it.
    pub fn expose(self) -> Result<Exposed> {
        self.register_again(Access::RemoteWrite).map(Exposed)
    }

    /// Lets peers write it, read it and apply atomics to it.
    pub fn expose_fully(self) -> Result<Exposed> {
        self.register_again(Access::RemoteAll).map(Exposed)
    }

    /// Lets peers read it.
    pub fn publish(self) -> Result<Published> {
        self.register_again(Access::RemoteRead).map(Published)
    }
}

/// A buffer that peers may write at any moment, and that is therefore not a slice.
///
/// ```compile_fail,E0608
/// fn peek(exposed: &verbcast_verbs::Exposed) -> u8 {
///     exposed[0]
/// }
/// ```
#[derive(Debug)]
pub struct Exposed(Buffer);

impl Exposed {
    /// What a peer needs in order to reach it.
    pub fn remote(&self) -> RemoteRange {
        self.0.remote()
    }

    /// Copies out the bytes at `offset` as they are now.
    ///
    /// Bytes land in any order: seeing one says nothing of the others. Only a
    /// [`Completion::Written`](crate::Completion::Written) shows that a write is whole.
    ///
    /// # Panics
    /// If the range is beyond the buffer's capacity.
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let bytes = &self.bytes()[offset..][..into.len()];
        for (to, from) in into.iter_mut().zip(bytes) {
            *to = from.load(Ordering::Relaxed);
        }
    }

    /// Stores bytes at `offset`. A peer that reads meanwhile may see any of them, and a peer's
    /// atomic on the same word may be lost.
    ///
    /// # Panics
    /// If the range is beyond the buffer's capacity.
    pub fn write(&self, offset: usize, from: &[u8]) {
        for (to, from) in self.bytes()[offset..][..from.len()].iter().zip(from) {
            to.store(*from, Ordering::Relaxed);
        }
    }

    /// Ends the peers' access, and gives the bytes back. Later requests fail at their sender.
    pub fn revoke(self) -> Result<Buffer> {
        self.0.register_again(Access::LocalWrite)
    }

    fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the bytes are mapped, and atomics may change under a shared reference.
        unsafe { std::slice::from_raw_parts(self.0.start().cast(), self.0.capacity()) }
    }
}

/// A buffer that peers may read at any moment, and that is therefore a slice that cannot change.
///
/// ```compile_fail,E0594
/// fn change(published: &mut verbcast_verbs::Published) {
///     published[0] = 1;
/// }
/// ```
#[derive(Debug)]
pub struct Published(Buffer);

impl Published {
    /// What a peer needs in order to read it.
    pub fn remote(&self) -> RemoteRange {
        self.0.remote()
    }

    /// Ends the peers' access, and gives the bytes back. Later reads fail at the reader.
    pub fn revoke(self) -> Result<Buffer> {
        self.0.register_again(Access::LocalWrite)
    }
}

impl Deref for Published {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// A range of a peer's memory that it has exposed or published.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteRange {
    /// Its address in the peer's process.
    pub addr: u64,
    /// Its length.
    pub len: u64,
    /// The key that the peer's device checks.
    pub rkey: u32,
}

impl RemoteRange {
    /// That part of it, or `None` if `range` is not within it.
    pub fn slice(self, range: Range<u64>) -> Option<Self> {
        let len = range.end.checked_sub(range.start).filter(|_| range.end <= self.len)?;
        Some(Self { addr: self.addr.checked_add(range.start)?, len, ..self })
    }
}
