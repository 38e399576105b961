//! Completion queues, and sleeping on them.

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fmt, io};

use super::Completion;
use crate::options::in_range;
use crate::{Device, Error, Result, sys};

/// What an entry takes on common devices, for estimating locked memory.
pub(super) const ENTRY_BYTES: u64 = 64;

/// A completion queue, with a channel to sleep on. Clones share it.
///
/// To sleep: [`arm`](Self::arm), [`poll`](Self::poll) once more, and only if that finds nothing
/// wait until the descriptor ([`AsFd`]) is readable; then [`take_events`](Self::take_events).
/// Whoever takes an event must arm again before sleeping: a device may ignore an `arm` that comes
/// between an event and its taking.
#[derive(Clone)]
pub struct CompletionQueue(Arc<Shared>);

struct Shared {
    raw: NonNull<sys::ibv_cq>,
    poll: unsafe extern "C" fn(*mut sys::ibv_cq, c_int, *mut sys::ibv_wc) -> c_int,
    notify: unsafe extern "C" fn(*mut sys::ibv_cq, c_int) -> c_int,
    /// Entries that no queue pair has reserved.
    available: AtomicU32,
    /// Entries that dropped queue pairs may have left behind: free once the queue is seen empty.
    abandoned: AtomicU32,
    serials: AtomicU32,
    channel: Channel,
}

struct Channel {
    raw: NonNull<sys::ibv_comp_channel>,
    device: Device,
}

// SAFETY: verbs objects may be used from any thread, and from several at once.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

impl CompletionQueue {
    /// Makes a queue of `capacity` entries. Each queue pair on it reserves
    /// [`QueuePairOptions::completions`](crate::QueuePairOptions::completions) of them.
    pub fn new(device: &Device, capacity: u32) -> Result<Self> {
        in_range("the completion queue's capacity", capacity, 1, device.max_completions())?;
        let (table, context) = (device.table(), device.context());
        // SAFETY: the context is open.
        let ops = unsafe { &(*context.as_ptr()).ops };
        let (Some(poll), Some(notify)) = (ops.poll_cq, ops.req_notify_cq) else {
            let reason = "its driver has no completion queues";
            return Err(Error::Unsupported { device: device.name().into(), reason });
        };
        // SAFETY: the context is open.
        let channel = sys::created(unsafe { (table.create_comp_channel)(context.as_ptr()) })
            .map(|raw| Channel { raw, device: device.clone() })
            .map_err(Error::os("ibv_create_comp_channel"))?;
        sys::set_nonblocking(channel.as_fd())?;
        let bytes = u64::from(capacity) * ENTRY_BYTES;
        // SAFETY: the context is open, and the channel is its own.
        let raw = sys::created(unsafe {
            (table.create_cq)(context.as_ptr(), capacity as _, null_mut(), channel.raw.as_ptr(), 0)
        })
        .map_err(|error| context.library.locking_error("ibv_create_cq", bytes, error))?;
        Ok(Self(Arc::new(Shared {
            raw,
            poll,
            notify,
            available: capacity.into(),
            abandoned: 0.into(),
            serials: 0.into(),
            channel,
        })))
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.0.channel.device
    }

    /// The entries left for further queue pairs. Those of a queue pair that was dropped before it
    /// was drained come back with the next poll that empties the queue.
    pub fn available(&self) -> u32 {
        self.0.available.load(Ordering::Acquire)
    }

    /// Fills the start of `batch` with completions, and returns that part. Never blocks.
    #[inline]
    pub fn poll<'a>(&self, batch: &'a mut [Completion]) -> Result<&'a [Completion]> {
        let shared = &*self.0;
        if shared.abandoned.load(Ordering::Relaxed) != 0 {
            return self.poll_and_reclaim(batch);
        }
        self.poll_device(batch)
    }

    #[inline]
    fn poll_device<'a>(&self, batch: &'a mut [Completion]) -> Result<&'a [Completion]> {
        let room = c_int::try_from(batch.len()).unwrap_or(c_int::MAX);
        // SAFETY: the queue is live, and `Completion` has the layout of `ibv_wc`.
        let count = unsafe { (self.0.poll)(self.as_ptr(), room, batch.as_mut_ptr().cast()) };
        match usize::try_from(count) {
            Ok(count) => Ok(&batch[..count]),
            Err(_) => Err(Error::os("ibv_poll_cq")(io::Error::other("the queue is ruined"))),
        }
    }

    #[cold]
    fn poll_and_reclaim<'a>(&self, batch: &'a mut [Completion]) -> Result<&'a [Completion]> {
        let abandoned = self.0.abandoned.swap(0, Ordering::AcqRel);
        let room = batch.len();
        let polled = self.poll_device(batch);
        let emptied = polled.as_ref().is_ok_and(|polled| polled.len() < room);
        self.release(abandoned, if emptied { 0 } else { abandoned });
        polled
    }

    /// Makes the next completion, though none that is already here, wake the descriptor once.
    pub fn arm(&self) -> Result<()> {
        // SAFETY: the queue is live.
        sys::check(unsafe { (self.0.notify)(self.as_ptr(), 0) })
            .map_err(Error::os("ibv_req_notify_cq"))
    }

    /// Takes and acknowledges the descriptor's wake-ups, and counts them. Never blocks.
    pub fn take_events(&self) -> Result<u32> {
        let table = self.device().table();
        let (mut queue, mut context, mut count) = (null_mut(), null_mut(), 0);
        loop {
            // SAFETY: the channel is live.
            let code = unsafe {
                (table.get_cq_event)(self.0.channel.raw.as_ptr(), &mut queue, &mut context)
            };
            match sys::check(code) {
                // SAFETY: the event was just taken from this queue.
                Ok(()) => unsafe { (table.ack_cq_events)(queue, 1) },
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(count),
                Err(error) => return Err(Error::os("ibv_get_cq_event")(error)),
            }
            count += 1;
        }
    }

    #[inline]
    pub(super) fn as_ptr(&self) -> *mut sys::ibv_cq {
        self.0.raw.as_ptr()
    }

    /// Reserves entries for a new queue pair, and gives it a serial that recent ones do not have.
    pub(super) fn reserve(&self, needed: u32) -> Result<u32> {
        self.0
            .available
            .try_update(Ordering::AcqRel, Ordering::Acquire, |left| left.checked_sub(needed))
            .map_err(|available| Error::CompletionQueueFull { needed, available })?;
        Ok(self.0.serials.fetch_add(1, Ordering::Relaxed))
    }

    /// Ends a reservation, of which `abandoned` entries may still be in the queue.
    pub(super) fn release(&self, reserved: u32, abandoned: u32) {
        self.0.available.fetch_add(reserved - abandoned, Ordering::AcqRel);
        self.0.abandoned.fetch_add(abandoned, Ordering::AcqRel);
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.channel.as_fd()
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor, and outlives the borrow.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).fd) }
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionQueue({} entries available)", self.available())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: every queue pair holds the queue, so none is left. Every event taken was
        // acknowledged, so this does not block.
        unsafe { (self.channel.device.table().destroy_cq)(self.raw.as_ptr()) };
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the channel's one queue is gone.
        unsafe { (self.device.table().destroy_comp_channel)(self.raw.as_ptr()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake::Fake;
    use crate::raw::QueuePair;
    use crate::{AsyncEvent, QueuePairOptions};

    #[test]
    fn without_the_accounting_a_flush_would_ruin_the_queue() {
        let fake = Fake::default();
        let device = fake.library().open(None, None).unwrap();
        let queue = CompletionQueue::new(&device, 4).unwrap();
        queue.release(1000, 0);
        let mut pair = QueuePair::new(&queue, 0, &QueuePairOptions::default()).unwrap();
        pair.post_empty_receives(5).unwrap();
        pair.shut_down().unwrap();
        assert!(queue.poll(&mut [Completion::default()]).is_err());
        assert_eq!(device.next_async_event().unwrap(), Some(AsyncEvent::CompletionQueueFailed));
        drop((pair, queue));
        assert_eq!(fake.violations(), ["a completion queue overran"]);
    }
}
