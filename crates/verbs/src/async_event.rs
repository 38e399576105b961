//! Events that belong to no work request.

use std::fmt;

use crate::sys;

/// Something that happened to a device, to any of its ports or to a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AsyncEvent {
    /// A queue pair went to the error state, as when its peer writes where it may not.
    QueuePairFailed {
        /// Its [`Endpoint::qp_number`](crate::Endpoint::qp_number).
        qp_number: u32,
        /// The tag given to [`raw::QueuePair::new`](crate::raw::QueuePair::new).
        tag: u32,
        /// Why.
        fault: Fault,
    },
    /// A completion queue is ruined, and with it the queue pairs that use it.
    CompletionQueueFailed,
    /// The device is unusable until it is opened again.
    DeviceFailed,
    /// The port of this number became active.
    PortActive(u8),
    /// The port of this number lost its link.
    PortDown(u8),
    /// The LID, GID table or partition table of the port of this number changed.
    AddressChanged(u8),
    /// Any other `ibv_event_type`. None of today's calls for action.
    Other(u32),
}

/// What stopped a queue pair, where none of its own requests was to blame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The peer used memory in a way that it was not granted.
    Access,
    /// The peer sent a request that is not valid.
    InvalidRequest,
    /// The device could not go on with it.
    Fatal,
}

impl fmt::Display for AsyncEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::QueuePairFailed { fault, .. } => f.write_str(match fault {
                Fault::Access => "the peer used memory that it was not granted",
                Fault::InvalidRequest => "the peer sent a request that is not valid",
                Fault::Fatal => "the device stopped the queue pair; see the kernel's log",
            }),
            Self::CompletionQueueFailed => f.write_str("a completion queue is ruined"),
            Self::DeviceFailed => {
                f.write_str("the device failed or was removed; see the kernel's log")
            }
            Self::PortActive(port) => write!(f, "port {port} became active"),
            Self::PortDown(port) => write!(f, "port {port} lost its link"),
            Self::AddressChanged(port) => write!(f, "the addresses of port {port} changed"),
            Self::Other(kind) => write!(f, "asynchronous event {kind}"),
        }
    }
}

impl AsyncEvent {
    /// # Safety
    /// `raw` came from `ibv_get_async_event`, and is not yet acknowledged.
    pub(crate) unsafe fn read(raw: &sys::ibv_async_event) -> Self {
        // SAFETY: the type tells which field of the union is set, and a queue pair cannot be
        // destroyed while an event of its own is unacknowledged.
        unsafe {
            let failed = |fault| Self::QueuePairFailed {
                qp_number: (*raw.element.qp).qp_num,
                tag: (*raw.element.qp).qp_context.addr() as u32,
                fault,
            };
            match raw.event_type {
                sys::IBV_EVENT_QP_FATAL => failed(Fault::Fatal),
                sys::IBV_EVENT_QP_REQ_ERR => failed(Fault::InvalidRequest),
                sys::IBV_EVENT_QP_ACCESS_ERR => failed(Fault::Access),
                sys::IBV_EVENT_CQ_ERR => Self::CompletionQueueFailed,
                sys::IBV_EVENT_DEVICE_FATAL => Self::DeviceFailed,
                sys::IBV_EVENT_PORT_ACTIVE => Self::PortActive(raw.element.port_num as u8),
                sys::IBV_EVENT_PORT_ERR => Self::PortDown(raw.element.port_num as u8),
                sys::IBV_EVENT_LID_CHANGE
                | sys::IBV_EVENT_GID_CHANGE
                | sys::IBV_EVENT_PKEY_CHANGE => Self::AddressChanged(raw.element.port_num as u8),
                other => Self::Other(other),
            }
        }
    }
}
