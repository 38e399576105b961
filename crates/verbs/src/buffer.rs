//! Owned, registered memory.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::raw::{Access, Local, Region};
use crate::{Device, Error, RemoteRange, Result};

/// A mapping of its own: fork protection works by pages, so a region must share none.
#[derive(Debug)]
struct Pages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: this only owns the mapping. `Buffer` and `Exposed` decide who may touch it.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    fn new(len: usize) -> Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that is not in use.
        let start =
            unsafe { mmap_anonymous(std::ptr::null_mut(), len, protection, MapFlags::PRIVATE) }
                .map_err(Error::os("mmap"))?;
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap does not pick address 0"), len })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and whatever uses it holds this value.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Registered, page-aligned bytes that no device and no peer is using, so they are a plain slice.
///
/// Posting a buffer moves it into the queue pair. Until its completion gives it back it can be
/// neither changed,
///
/// ```compile_fail,E0382
/// # use verbcast_verbs::*;
/// fn change(pair: &mut QueuePair, mut buffer: Buffer) {
///     pair.send(buffer).unwrap();
///     buffer[0] = 1;
/// }
/// ```
///
/// nor freed,
///
/// ```compile_fail,E0382
/// # use verbcast_verbs::*;
/// fn free(pair: &mut QueuePair, buffer: Buffer, to: RemoteRange) {
///     pair.write(buffer, to).unwrap();
///     drop(buffer);
/// }
/// ```
///
/// nor read through a slice that was taken earlier.
///
/// ```compile_fail,E0505
/// # use verbcast_verbs::*;
/// fn peek(pair: &mut QueuePair, buffer: Buffer) -> u8 {
///     let bytes = &buffer[..];
///     pair.receive(buffer).unwrap();
///     bytes[0]
/// }
/// ```
///
/// The same holds for the target of a read.
///
/// ```compile_fail,E0382
/// # use verbcast_verbs::*;
/// fn peek(pair: &mut QueuePair, buffer: Buffer, from: RemoteRange) -> u8 {
///     pair.read(buffer, from).unwrap();
///     buffer[0]
/// }
/// ```
#[derive(Debug)]
pub struct Buffer {
    region: Region,
    pages: Arc<Pages>,
    len: usize,
    capacity: usize,
}

impl Buffer {
    /// Allocates and registers `len` zeroed bytes. Registering is slow, so reuse buffers.
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        let pages = Arc::new(Pages::new(len.max(1))?);
        let region = register(device, &pages, Access::LocalWrite)?;
        Ok(Self { region, pages, len, capacity: len })
    }

    /// The length that it was made with.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Sets the length of the slice, which is what a send, a write or a read transfers. No byte changes.
    ///
    /// # Panics
    /// If `len` is beyond the capacity.
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity, "{len} bytes exceed the capacity of {}", self.capacity);
        self.len = len;
    }

    pub(crate) fn register_again(self, access: Access) -> Result<Self> {
        let device = self.region.device().clone();
        self.region.deregister()?;
        Ok(Self { region: register(&device, &self.pages, access)?, ..self })
    }

    pub(crate) fn is_on(&self, device: &Device) -> bool {
        self.region.device().pd() == device.pd()
    }

    pub(crate) fn local(&self, offset: usize, len: usize) -> Local {
        Local { addr: self.region.addr() + offset as u64, len, lkey: self.region.lkey() }
    }

    pub(crate) fn remote(&self) -> RemoteRange {
        RemoteRange {
            addr: self.region.addr(),
            len: self.capacity as u64,
            rkey: self.region.rkey(),
        }
    }

    /// The first byte, for owners that cannot make a slice of the whole.
    pub(crate) fn start(&self) -> *mut u8 {
        self.pages.start.as_ptr()
    }
}

fn register(device: &Device, pages: &Arc<Pages>, access: Access) -> Result<Region> {
    // SAFETY: `pages` keeps the mapping, and only `Exposed`, which makes no plain reference, asks
    // for remote writes.
    unsafe { Region::register(device, pages.start, pages.len, access, pages.clone()) }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, no peer may write them, and no request holds the buffer.
        unsafe { std::slice::from_raw_parts(self.pages.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and no other buffer has these pages.
        unsafe { std::slice::from_raw_parts_mut(self.pages.start.as_ptr(), self.len) }
    }
}
