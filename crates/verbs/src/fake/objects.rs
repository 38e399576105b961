//! The fake's domains, regions, channels and completion queues.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};

use rustix::io::Errno;

use super::devices::{destroyed, leak, minus_one, object, with};
use super::state::{Channel, Events, Queue, Region, State};
use crate::sys::{self, ibv_access_flags as flags};

const PAGE_BYTES: u64 = 4096;
const ENTRY_BYTES: u64 = 64;

/// A region locks whole pages.
fn locked_bytes(region: &Region) -> u64 {
    (region.addr % PAGE_BYTES + region.len).next_multiple_of(PAGE_BYTES)
}

pub(super) unsafe extern "C" fn alloc_pd(context: *mut sys::ibv_context) -> *mut sys::ibv_pd {
    let pd = leak(sys::ibv_pd { context, handle: 0 });
    // SAFETY: the context is open.
    unsafe { with(context, |state| state.domains.insert(pd as usize, context as usize)) };
    pd
}

pub(super) unsafe extern "C" fn dealloc_pd(pd: *mut sys::ibv_pd) -> c_int {
    let key = pd as usize;
    let destroy = |state: &mut State| {
        let used = state.regions.values().any(|region| region.domain == key)
            || state.pairs.values().any(|pair| pair.domain == key);
        state.require(!used, "a domain was freed before its regions or queue pairs")?;
        state.domains.remove(&key);
        Ok(())
    };
    // SAFETY: the domain is live, and was made by `alloc_pd`.
    unsafe { destroyed(pd, with((*pd).context, destroy)) }
}

pub(super) unsafe extern "C" fn reg_mr(
    pd: *mut sys::ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut sys::ibv_mr {
    // SAFETY: the domain is live.
    let context = unsafe { (*pd).context };
    let register = |state: &mut State| {
        let fork_safe = !state.config.needs_fork_init || state.counters.fork_inits > 0;
        state.require(fork_safe, "memory was registered before ibv_fork_init")?;
        state.check_access(state.contexts[&(context as usize)].device, access as u32)?;
        let stores = flags::IBV_ACCESS_REMOTE_WRITE | flags::IBV_ACCESS_REMOTE_ATOMIC;
        let has = |wanted: flags| access as u32 & wanted.0 != 0;
        let consistent = !has(stores) || has(flags::IBV_ACCESS_LOCAL_WRITE);
        state.require(consistent, "peers may store into a region without local write access")?;
        let region = Region {
            domain: pd as usize,
            addr: addr as u64,
            len: length as u64,
            access: access as u32,
        };
        state.lock_memory(locked_bytes(&region))?;
        // Local keys are even and remote ones odd, so that a mix-up shows.
        let lkey = state.fresh_number();
        state.regions.insert(lkey, region);
        state.counters.registrations += 1;
        Ok(leak(sys::ibv_mr { context, pd, addr, length, handle: 0, lkey, rkey: lkey + 1 }))
    };
    // SAFETY: the domain's context is open.
    object(unsafe { with(context, register) })
}

pub(super) unsafe extern "C" fn dereg_mr(mr: *mut sys::ibv_mr) -> c_int {
    // SAFETY: the region is live.
    let sys::ibv_mr { context, lkey, .. } = unsafe { *mr };
    let destroy = |state: &mut State| {
        if state.stuck {
            return Err(Errno::BUSY);
        }
        let region = state.regions.remove(&lkey).expect("the region exists");
        state.locked_bytes -= locked_bytes(&region);
        Ok(())
    };
    // SAFETY: the region was made by `reg_mr`, and its context is open.
    unsafe { destroyed(mr, with(context, destroy)) }
}

pub(super) unsafe extern "C" fn create_comp_channel(
    context: *mut sys::ibv_context,
) -> *mut sys::ibv_comp_channel {
    let create = |state: &mut State| {
        let events = Events::new()?;
        let raw = leak(sys::ibv_comp_channel { context, fd: events.fd(), refcnt: 0 });
        state.channels.insert(raw as usize, Channel { context: context as usize, events });
        Ok(raw)
    };
    // SAFETY: the context is open.
    object(unsafe { with(context, create) })
}

pub(super) unsafe extern "C" fn destroy_comp_channel(channel: *mut sys::ibv_comp_channel) -> c_int {
    let key = channel as usize;
    let destroy = |state: &mut State| {
        let used = state.queues.values().any(|queue| queue.channel == key);
        state.require(!used, "a channel was destroyed before its completion queue")?;
        state.channels.remove(&key);
        Ok(())
    };
    // SAFETY: the channel is live, and was made by `create_comp_channel`.
    unsafe { destroyed(channel, with((*channel).context, destroy)) }
}

pub(super) unsafe extern "C" fn create_cq(
    context: *mut sys::ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut sys::ibv_comp_channel,
    _vector: c_int,
) -> *mut sys::ibv_cq {
    let create = |state: &mut State| {
        state.lock_memory(cqe as u64 * ENTRY_BYTES)?;
        let raw = leak(sys::ibv_cq { context, channel, cq_context, cqe, ..Default::default() });
        let queue = Queue {
            context: context as usize,
            channel: channel as usize,
            capacity: cqe as usize,
            entries: VecDeque::with_capacity(cqe as usize),
            armed: false,
            fired: false,
            ruined: false,
            unacknowledged: 0,
        };
        state.queues.insert(raw as usize, queue);
        Ok(raw)
    };
    // SAFETY: the context is open.
    object(unsafe { with(context, create) })
}

pub(super) unsafe extern "C" fn destroy_cq(cq: *mut sys::ibv_cq) -> c_int {
    let key = cq as usize;
    let destroy = |state: &mut State| {
        let used = state.pairs.values().any(|pair| pair.queue == key);
        state.require(!used, "a completion queue was destroyed before its queue pairs")?;
        let &mut Queue { context, channel, capacity, unacknowledged, .. } = state.queue(key);
        state.require(unacknowledged == 0, "ibv_destroy_cq would wait for an acknowledgement")?;
        state.forget_events(context, key)?;
        state.channel(channel).events.discard(|&queue| queue == key);
        state.locked_bytes -= capacity as u64 * ENTRY_BYTES;
        state.queues.remove(&key);
        Ok(())
    };
    // SAFETY: the queue is live, and was made by `create_cq`.
    unsafe { destroyed(cq, with((*cq).context, destroy)) }
}

pub(super) unsafe extern "C" fn get_cq_event(
    channel: *mut sys::ibv_comp_channel,
    cq: *mut *mut sys::ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    let take = |state: &mut State| {
        let nonblocking = state.channel(channel as usize).events.is_nonblocking();
        state.require(nonblocking, "ibv_get_cq_event could block")?;
        let queue = state.channel(channel as usize).events.pop().ok_or(Errno::AGAIN)?;
        state.queue(queue).fired = false;
        state.queue(queue).unacknowledged += 1;
        Ok(queue as *mut sys::ibv_cq)
    };
    // SAFETY: the channel is live, its event keeps the queue, and both results may be written.
    minus_one(unsafe {
        with((*channel).context, take)
            .map(|queue| (*cq, *cq_context) = (queue, (*queue).cq_context))
    })
}

pub(super) unsafe extern "C" fn ack_cq_events(cq: *mut sys::ibv_cq, count: u32) {
    // SAFETY: the queue is live.
    unsafe { with((*cq).context, |state| state.queue(cq as usize).unacknowledged -= count) }
}

impl State {
    pub fn check_access(&mut self, device: usize, access: u32) -> Result<(), Errno> {
        let atomic = access & flags::IBV_ACCESS_REMOTE_ATOMIC.0 != 0;
        self.require(!atomic || self.config.devices[device].atomics, "the device has no atomics")
    }

    /// Drops the asynchronous events of an object that is being destroyed.
    pub fn forget_events(&mut self, context: usize, object: usize) -> Result<(), Errno> {
        let waits = self.context(context).unacknowledged.contains(&object);
        self.require(!waits, "destroying would wait for an asynchronous event's acknowledgement")?;
        self.context(context).events.discard(|&(_, element)| element == object);
        Ok(())
    }
}
