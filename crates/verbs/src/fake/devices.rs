//! The fake's function table, and its calls on devices and contexts.
//!
//! Every `extern "C"` function of the fake asks of its caller what the verb of that name does.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rustix::io::Errno;

use super::state::{Context, Events, State};
use super::{Config, Transport, connect, objects, post};
use crate::sys::{self, Provider, Table};
use crate::{GidKind, LinkLayer, PortState};

static TABLE: Table = Table {
    free_device_list,
    open_device,
    close_device,
    query_device,
    query_port,
    query_gid_table,
    get_async_event,
    ack_async_event,
    alloc_pd: objects::alloc_pd,
    dealloc_pd: objects::dealloc_pd,
    reg_mr: objects::reg_mr,
    dereg_mr: objects::dereg_mr,
    create_comp_channel: objects::create_comp_channel,
    destroy_comp_channel: objects::destroy_comp_channel,
    create_cq: objects::create_cq,
    destroy_cq: objects::destroy_cq,
    get_cq_event: objects::get_cq_event,
    ack_cq_events: objects::ack_cq_events,
    create_qp: connect::create_qp,
    modify_qp: connect::modify_qp,
    destroy_qp: connect::destroy_qp,
};

pub(super) struct World {
    state: Mutex<State>,
    devices: Vec<Device>,
    /// Pointers to `devices`, and a null.
    list: Vec<*mut sys::ibv_device>,
}

/// Every C struct leads to its context, that to its device, and that to the world.
#[repr(C)]
struct Device {
    raw: sys::ibv_device,
    world: *const World,
    index: usize,
}

// SAFETY: the pointers lead to the world's own parts, which never change except under the lock.
unsafe impl Send for World {}
// SAFETY: as above.
unsafe impl Sync for World {}

impl World {
    pub fn new(config: Config) -> Arc<Self> {
        Arc::new_cyclic(|world| {
            let mut devices = Vec::new();
            for (index, device) in config.devices.iter().enumerate() {
                let transport_type = match device.transport {
                    Transport::Verbs => sys::IBV_TRANSPORT_IB,
                    Transport::Iwarp => sys::IBV_TRANSPORT_IWARP,
                    Transport::Efa => sys::IBV_TRANSPORT_UNSPECIFIED,
                };
                let mut raw = sys::ibv_device { transport_type, ..Default::default() };
                for (to, from) in raw.name[..63].iter_mut().zip(device.name.bytes()) {
                    *to = from as c_char;
                }
                devices.push(Device { raw, world: world.as_ptr(), index });
            }
            let pointers = devices.iter().map(|device| std::ptr::from_ref(device) as *mut _);
            let list = pointers.chain([null_mut()]).collect();
            Self { state: Mutex::new(State::new(config)), devices, list }
        })
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

// SAFETY: the fake touches only registered memory, and only as requests tell it to.
unsafe impl Provider for World {
    fn table(&self) -> &Table {
        &TABLE
    }

    fn get_device_list(&self) -> *mut *mut sys::ibv_device {
        if self.devices.is_empty() {
            return object(Err(Errno::NOSYS));
        }
        self.list.as_ptr().cast_mut()
    }

    fn is_fork_initialized(&self) -> sys::ibv_fork_status {
        let state = self.lock();
        match (state.config.needs_fork_init, state.counters.fork_inits) {
            (false, _) => sys::IBV_FORK_UNNEEDED,
            (true, 0) => sys::IBV_FORK_DISABLED,
            (true, _) => sys::IBV_FORK_ENABLED,
        }
    }

    fn fork_init(&self) -> c_int {
        self.lock().counters.fork_inits += 1;
        0
    }

    fn memlock_limit(&self) -> Option<u64> {
        self.lock().config.memlock_limit
    }
}

/// Runs `call` on the state behind a context.
///
/// # Safety
/// The context is one of the fake's, and open.
pub(super) unsafe fn with<T>(
    context: *mut sys::ibv_context,
    call: impl FnOnce(&mut State) -> T,
) -> T {
    // SAFETY: whoever holds a context holds the library, and so the world.
    call(&mut unsafe { &*(*(*context).device.cast::<Device>()).world }.lock())
}

unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
}

fn set_errno(errno: Errno) {
    // SAFETY: this is the thread's own `errno`.
    unsafe { *__errno_location() = errno.raw_os_error() };
}

/// The return value of a verb that makes an object.
pub(super) fn object<T>(result: Result<*mut T, Errno>) -> *mut T {
    result.map_err(set_errno).unwrap_or(null_mut())
}

/// The return value of a verb that returns its `errno`.
pub(super) fn code(result: Result<(), Errno>) -> c_int {
    result.err().map_or(0, Errno::raw_os_error)
}

/// The return value of a verb that sets `errno`.
pub(super) fn minus_one(result: Result<(), Errno>) -> c_int {
    result.map_err(set_errno).map_or(-1, |()| 0)
}

pub(super) fn leak<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// The return value of a verb that destroys an object, which is freed if it succeeded.
///
/// # Safety
/// `object` came from `leak`.
pub(super) unsafe fn destroyed<T>(object: *mut T, result: Result<(), Errno>) -> c_int {
    // SAFETY: the caller vouches for the box, and the verb's caller does not use it again.
    code(result.map(|()| drop(unsafe { Box::from_raw(object) })))
}

unsafe extern "C" fn free_device_list(_: *mut *mut sys::ibv_device) {}

unsafe extern "C" fn open_device(device: *mut sys::ibv_device) -> *mut sys::ibv_context {
    // SAFETY: the device is from a list of a world that the caller holds.
    let (world, index) = unsafe {
        let device = &*device.cast::<Device>();
        (&*device.world, device.index)
    };
    object(Events::new().map(|events| {
        let ops = sys::ibv_context_ops {
            post_send: Some(post::post_send),
            post_recv: Some(post::post_recv),
            poll_cq: Some(post::poll_cq),
            req_notify_cq: Some(post::req_notify_cq),
            ..Default::default()
        };
        let raw =
            leak(sys::ibv_context { device, ops, async_fd: events.fd(), ..Default::default() });
        let context = Context { device: index, events, unacknowledged: Vec::new() };
        world.lock().contexts.insert(raw as usize, context);
        raw
    }))
}

unsafe extern "C" fn close_device(context: *mut sys::ibv_context) -> c_int {
    let key = context as usize;
    let close = |state: &mut State| {
        let used = state.domains.values().any(|&owner| owner == key)
            || state.channels.values().any(|channel| channel.context == key);
        state.require(!used, "a context was closed before its objects")?;
        state.contexts.remove(&key);
        Ok(())
    };
    // SAFETY: the context is open, and was made by `open_device`.
    unsafe { destroyed(context, with(context, close)) }
}

unsafe extern "C" fn query_device(
    context: *mut sys::ibv_context,
    attr: *mut sys::ibv_device_attr,
) -> c_int {
    let query = |state: &mut State| {
        let device = &state.config.devices[state.contexts[&(context as usize)].device];
        sys::ibv_device_attr {
            vendor_id: if device.transport == Transport::Efa { 0x1d0f } else { 0 },
            phys_port_cnt: device.ports.len() as u8,
            max_qp_wr: 1 << 15,
            max_cqe: (1 << 22) - 1,
            max_qp_rd_atom: 16,
            max_qp_init_rd_atom: 16,
            atomic_cap: if device.atomics { sys::IBV_ATOMIC_HCA } else { sys::IBV_ATOMIC_NONE },
            ..Default::default()
        }
    };
    // SAFETY: the context is open, and `attr` may be written.
    unsafe { *attr = with(context, query) };
    0
}

unsafe extern "C" fn query_port(
    context: *mut sys::ibv_context,
    number: u8,
    attr: *mut sys::ibv_port_attr,
) -> c_int {
    let query = |state: &mut State| {
        let device = state.context(context as usize).device;
        let port = state.port(device, number).ok_or(Errno::INVAL)?;
        Ok(sys::ibv_port_attr {
            state: match port.state {
                PortState::Down => sys::ibv_port_state::IBV_PORT_DOWN,
                PortState::Initializing => sys::ibv_port_state::IBV_PORT_INIT,
                PortState::Active => sys::ibv_port_state::IBV_PORT_ACTIVE,
            },
            link_layer: match port.link_layer {
                LinkLayer::InfiniBand => sys::IBV_LINK_LAYER_INFINIBAND as u8,
                LinkLayer::Ethernet => sys::IBV_LINK_LAYER_ETHERNET as u8,
            },
            active_mtu: (port.mtu_bytes / 128).ilog2(),
            max_msg_sz: port.max_message_bytes,
            active_width: 2,
            active_speed: port.speed_code,
            lid: port.lid,
            flags: if port.grh_required { sys::IBV_QPF_GRH_REQUIRED } else { 0 },
            ..Default::default()
        })
    };
    // SAFETY: the context is open, and `attr` may be written.
    code(unsafe { with(context, query).map(|port| *attr = port) })
}

unsafe extern "C" fn query_gid_table(
    context: *mut sys::ibv_context,
    entries: *mut sys::ibv_gid_entry,
    room: usize,
    _flags: u32,
    _entry_size: usize,
) -> isize {
    let query = |state: &mut State| {
        let device = state.context(context as usize).device;
        let mut table = Vec::new();
        for (port_num, port) in (1..).zip(&state.config.devices[device].ports) {
            table.extend(port.gids.iter().map(|entry| sys::ibv_gid_entry {
                gid: sys::ibv_gid { raw: entry.gid.0.octets() },
                gid_index: entry.index.into(),
                port_num,
                gid_type: match entry.kind {
                    GidKind::InfiniBand => sys::IBV_GID_TYPE_IB,
                    GidKind::RoceV1 => sys::IBV_GID_TYPE_ROCE_V1,
                    GidKind::RoceV2 => sys::IBV_GID_TYPE_ROCE_V2,
                },
                ndev_ifindex: 0,
            }));
        }
        table
    };
    // SAFETY: the context is open.
    let table = unsafe { with(context, query) };
    if table.len() > room {
        return -Errno::INVAL.raw_os_error() as isize;
    }
    // SAFETY: there is room for them.
    unsafe { entries.copy_from(table.as_ptr(), table.len()) };
    table.len() as isize
}

fn is_about_an_object(kind: sys::ibv_event_type) -> bool {
    kind <= sys::IBV_EVENT_QP_ACCESS_ERR
}

unsafe extern "C" fn get_async_event(
    context: *mut sys::ibv_context,
    event: *mut sys::ibv_async_event,
) -> c_int {
    let take = |state: &mut State| {
        state.run();
        let nonblocking = state.context(context as usize).events.is_nonblocking();
        state.require(nonblocking, "ibv_get_async_event could block")?;
        let context = state.context(context as usize);
        let (event_type, element) = context.events.pop().ok_or(Errno::AGAIN)?;
        let mut event = sys::ibv_async_event { event_type, ..Default::default() };
        if is_about_an_object(event_type) {
            context.unacknowledged.push(element);
            event.element.qp = element as *mut _;
        } else {
            event.element.port_num = element as c_int;
        }
        Ok(event)
    };
    // SAFETY: the context is open, and `event` may be written.
    minus_one(unsafe { with(context, take).map(|taken| *event = taken) })
}

unsafe extern "C" fn ack_async_event(event: *mut sys::ibv_async_event) {
    // SAFETY: an unacknowledged event keeps its queue or queue pair, and both of those structs
    // start with their context.
    unsafe {
        if is_about_an_object((*event).event_type) {
            let element = (*event).element.qp;
            let context = element.cast::<*mut sys::ibv_context>().read();
            with(context, |state| {
                let list = &mut state.context(context as usize).unacknowledged;
                let index = list.iter().position(|&other| other == element as usize);
                list.swap_remove(index.expect("the event was taken"));
            });
        }
    }
}
