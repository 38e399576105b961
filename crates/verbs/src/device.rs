//! An open port, with its protection domain.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::context::Context;
use crate::sys::{self, Table};
use crate::{AsyncEvent, Error, PortInfo, Result};

/// One port of an open device, and a protection domain on it.
///
/// Memory and queue pairs work together only if they come from the same `Device` or its clones.
/// They keep it open, so everything may be dropped in any order.
#[derive(Clone)]
pub struct Device(Arc<Domain>);

struct Domain {
    pd: NonNull<sys::ibv_pd>,
    port: u8,
    context: Context,
}

// SAFETY: verbs objects may be used from any thread, and from several at once.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Device {
    pub(crate) fn new(context: Context, port: u8) -> Result<Self> {
        // SAFETY: the context is open.
        let pd = sys::created(unsafe { (context.table().alloc_pd)(context.as_ptr()) })
            .map_err(Error::os("ibv_alloc_pd"))?;
        let device = Self(Arc::new(Domain { pd, port, context }));
        sys::set_nonblocking(device.async_fd())?;
        Ok(device)
    }

    /// The kernel's name for the device.
    pub fn name(&self) -> &str {
        self.context().name()
    }

    /// The port's number, from 1.
    pub fn port(&self) -> u8 {
        self.0.port
    }

    /// Asks the port for its present state and addresses.
    pub fn query_port(&self) -> Result<PortInfo> {
        self.context().port(self.port())
    }

    /// The largest capacity that a completion queue can have.
    pub fn max_completions(&self) -> u32 {
        self.context().limits.max_cqe.max(0) as u32
    }

    /// Whether it has fetch-add and compare-swap. Both ends of a connection need them.
    pub fn has_atomics(&self) -> bool {
        self.context().limits.atomic_cap != sys::IBV_ATOMIC_NONE
    }

    /// Whether it is SoftRoCE, whose work is done by the kernel's threads. A thread that polls for
    /// it without yielding its core holds that work up.
    pub fn is_software(&self) -> bool {
        self.context().is_software()
    }

    /// A non-blocking descriptor that is readable while [`Self::next_async_event`] has an event.
    pub fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context owns the descriptor, and outlives the borrow.
        unsafe { BorrowedFd::borrow_raw((*self.context().as_ptr()).async_fd) }
    }

    /// Takes and acknowledges an event that belongs to no work request. Never blocks.
    ///
    /// This is the only news of a failed device, whose requests may never complete. Clones share
    /// their events, and devices that were opened separately each have their own.
    pub fn next_async_event(&self) -> Result<Option<AsyncEvent>> {
        let mut raw = sys::ibv_async_event::default();
        // SAFETY: the context is open.
        let code = unsafe { (self.table().get_async_event)(self.context().as_ptr(), &mut raw) };
        match sys::check(code) {
            // SAFETY: the event was just taken, and is read before it is acknowledged.
            Ok(()) => unsafe {
                let event = AsyncEvent::read(&raw);
                (self.table().ack_async_event)(&mut raw);
                Ok(Some(event))
            },
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(Error::os("ibv_get_async_event")(error)),
        }
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    pub(crate) fn table(&self) -> &Table {
        self.context().table()
    }

    pub(crate) fn pd(&self) -> *mut sys::ibv_pd {
        self.0.pd.as_ptr()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}:{})", self.name(), self.port())
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: every region and queue pair holds the domain, so none is left.
        unsafe { (self.context.table().dealloc_pd)(self.pd.as_ptr()) };
    }
}
