//! Memory regions.

use std::any::Any;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::{self, ibv_access_flags as flags};
use crate::{Device, Error, Result};

/// What may be done to a region. The local device may always read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Nothing more, so the pages may be mapped read-only.
    ReadOnly,
    /// Receives, reads and atomics may store into it.
    LocalWrite,
    /// Peers that know its key may also write anywhere in it, at any time.
    RemoteWrite,
    /// Peers may read it, and nobody may write it through the device.
    RemoteRead,
    /// Peers may read it, write it and, if the device [has them](Device::has_atomics), apply atomics.
    RemoteAll,
}

impl Access {
    /// What peers may do. Some drivers refuse the atomic flag on a device without atomics.
    pub(super) fn remote_flags(self, device: &Device) -> flags {
        let (read, write) = (flags::IBV_ACCESS_REMOTE_READ, flags::IBV_ACCESS_REMOTE_WRITE);
        match self {
            Self::ReadOnly | Self::LocalWrite => flags(0),
            Self::RemoteWrite => write,
            Self::RemoteRead => read,
            Self::RemoteAll if device.has_atomics() => {
                read | write | flags::IBV_ACCESS_REMOTE_ATOMIC
            }
            Self::RemoteAll => read | write,
        }
    }
}

/// Memory that is registered with a device until this is dropped.
pub struct Region {
    raw: NonNull<sys::ibv_mr>,
    addr: u64,
    len: usize,
    lkey: u32,
    rkey: u32,
    /// Present for as long as the memory is registered.
    keep_alive: Option<Arc<dyn Any + Send + Sync>>,
    device: Device,
}

// SAFETY: verbs objects may be used from any thread, and `&Region` reads only its own fields.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// Registers `len` bytes, at least one, and holds `keep_alive` until they are deregistered.
    /// If the device refuses to deregister them, `keep_alive` is leaked.
    ///
    /// Fails with [`Error::MemoryLock`] if the limit on locked memory is in the way.
    ///
    /// # Safety
    /// The range stays mapped for as long as `keep_alive` lives. No plain reference covers bytes
    /// that a peer is writing.
    pub unsafe fn register(
        device: &Device,
        start: NonNull<u8>,
        len: usize,
        access: Access,
        keep_alive: Arc<dyn Any + Send + Sync>,
    ) -> Result<Self> {
        if len == 0 {
            return Err(Error::Invalid("a memory region cannot be empty".into()));
        }
        let access = match access {
            Access::ReadOnly | Access::RemoteRead => access.remote_flags(device),
            _ => access.remote_flags(device) | flags::IBV_ACCESS_LOCAL_WRITE,
        };
        let library = &device.context().library;
        // SAFETY: the domain is live, and the caller vouches for the range.
        let raw = sys::created(unsafe {
            (device.table().reg_mr)(device.pd(), start.as_ptr().cast(), len, access.0 as _)
        })
        .map_err(|error| library.locking_error("ibv_reg_mr", len as u64, error))?;
        library.registered_bytes().fetch_add(len as u64, Relaxed);
        // SAFETY: the region was just made.
        let &sys::ibv_mr { lkey, rkey, .. } = unsafe { raw.as_ref() };
        let addr = start.as_ptr().expose_provenance() as u64;
        Ok(Self {
            raw,
            addr,
            len,
            lkey,
            rkey,
            keep_alive: Some(keep_alive),
            device: device.clone(),
        })
    }

    /// The address of the first byte.
    pub fn addr(&self) -> u64 {
        self.addr
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// The key for local requests.
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    /// The key for peers.
    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// Like dropping it, but says whether it worked. If it did, no peer can reach it any more.
    pub fn deregister(mut self) -> Result<()> {
        self.release()
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    fn release(&mut self) -> Result<()> {
        let Some(keep_alive) = self.keep_alive.take() else {
            return Ok(());
        };
        // SAFETY: the region is registered, and this runs once.
        let code = unsafe { (self.device.table().dereg_mr)(self.raw.as_ptr()) };
        if let Err(error) = sys::check(code) {
            std::mem::forget((keep_alive, self.device.clone()));
            return Err(Error::os("ibv_dereg_mr")(error));
        }
        self.device.context().library.registered_bytes().fetch_sub(self.len as u64, Relaxed);
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // A failure has leaked the memory, which is all that can be done about it.
        let _ = self.release();
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes at {:#x})", self.len, self.addr)
    }
}
