//! One epoll set for all of an endpoint's descriptors.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use slab::Slab;

use crate::Error;

const WAKE: u64 = u64::MAX;
const ENDED: EventFlags = EventFlags::RDHUP.union(EventFlags::HUP).union(EventFlags::ERR);

/// Turns readiness into flags, so that polling a quiet link costs no system call. Any number of
/// threads may wait at once.
pub(crate) struct Poller {
    epoll: OwnedFd,
    wake: OwnedFd,
    flags: Mutex<Slab<Arc<Flags>>>,
}

struct Flags {
    raised: AtomicBool,
    ended: AtomicBool,
}

impl Flags {
    fn raised() -> Arc<Self> {
        Arc::new(Self { raised: true.into(), ended: false.into() })
    }
}

/// Raised when a watched descriptor becomes ready. It fires on edges: whoever takes it must read
/// until the descriptor would block, or raise it again. Until a stream [has
/// ended](Self::has_ended), a short read is as good.
pub(crate) struct Signal {
    flags: Arc<Flags>,
    watch: Option<(Arc<Poller>, usize)>,
}

impl Poller {
    pub(crate) fn new() -> Result<Arc<Self>, Error> {
        let create = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            epoll::add(&epoll, &wake, EventData::new_u64(WAKE), EventFlags::IN)?;
            Ok::<_, Errno>(Arc::new(Self { epoll, wake, flags: Mutex::default() }))
        };
        create().map_err(Error::during("create an epoll set"))
    }

    /// Watches descriptors until they are closed. The signal starts raised.
    pub(crate) fn watch(
        self: &Arc<Self>,
        fds: &[BorrowedFd<'_>],
        writes: bool,
    ) -> Result<Signal, Error> {
        let flags = Flags::raised();
        let token = self.flags.lock().insert(flags.clone());
        let signal = Signal { flags, watch: Some((self.clone(), token)) };
        fds.iter().try_for_each(|fd| signal.add(*fd, writes))?;
        Ok(signal)
    }

    /// Sleeps until something is ready or [`wake`](Self::wake) is called. Returns whether a
    /// signal was raised.
    pub(crate) fn wait(&self, timeout: Duration) -> bool {
        let mut events = [MaybeUninit::uninit(); 64];
        let limit = Timespec::try_from(timeout).ok();
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, limit.as_ref()) else {
            return false;
        };
        let mut raised = false;
        for event in events.iter() {
            let token = { event.data }.u64();
            if token != WAKE {
                if let Some(flags) = self.flags.lock().get(token as usize) {
                    if { event.flags }.intersects(ENDED) {
                        flags.ended.store(true, Ordering::Relaxed);
                    }
                    flags.raised.store(true, Ordering::Release);
                    raised = true;
                }
            } else if !timeout.is_zero() {
                // A thread that only looks leaves the wake-up for the one that sleeps.
                let _ = rustix::io::read(&self.wake, &mut [0; 8]);
            }
        }
        raised
    }

    pub(crate) fn wake(&self) {
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }
}

impl Signal {
    /// A signal that no poller serves, and that is therefore always raised.
    pub(crate) fn always() -> Self {
        Self { flags: Flags::raised(), watch: None }
    }

    /// Watches one more descriptor.
    pub(super) fn add(&self, fd: BorrowedFd<'_>, writes: bool) -> Result<(), Error> {
        let Some((poller, token)) = &self.watch else { return Ok(()) };
        let mut events = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
        events.set(EventFlags::OUT, writes);
        epoll::add(&poller.epoll, fd, EventData::new_u64(*token as u64), events)
            .map_err(Error::during("watch a descriptor"))
    }

    /// Stops watching a descriptor, so that another signal can.
    pub(super) fn remove(&self, fd: BorrowedFd<'_>) {
        if let Some((poller, _)) = &self.watch {
            let _ = epoll::delete(&poller.epoll, fd);
        }
    }

    /// Lowers the signal, and returns whether it was raised.
    #[inline]
    pub(crate) fn take(&self) -> bool {
        let raised = &self.flags.raised;
        raised.load(Ordering::Relaxed) && raised.swap(self.watch.is_none(), Ordering::Acquire)
    }

    pub(crate) fn raise(&self) {
        // Not a store, which could hide the poller's release from the next `take`.
        self.flags.raised.fetch_or(true, Ordering::Relaxed);
    }

    /// Whether the poller had seen a descriptor's end, or its failure, when this was last taken.
    pub(crate) fn has_ended(&self) -> bool {
        self.flags.ended.load(Ordering::Relaxed)
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        if let Some((poller, token)) = &self.watch {
            poller.flags.lock().remove(*token);
        }
    }
}

/// Discards what a socket holds, without blocking. Returns whether it held anything, or
/// [`Error::Closed`] at its end.
pub(crate) fn drain_socket(socket: impl AsFd) -> Result<bool, Error> {
    let mut any = false;
    loop {
        match net::recv(&socket, &mut [0; 64], RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(Error::Closed),
            Ok(_) => any = true,
            Err(Errno::AGAIN) => return Ok(any),
            Err(error) => return Err(Error::on_socket(error)),
        }
    }
}
