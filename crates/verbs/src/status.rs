//! How a work request failed.

use std::fmt;

use crate::sys::ibv_wc_status as code;

/// The status of a failed work request. A number and not an enum, since drivers add new ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u32);

impl Status {
    /// A message was longer than the receive that was posted for it.
    pub const LOCAL_LENGTH: Self = Self(code::IBV_WC_LOC_LEN_ERR);
    /// The local memory is not in the region that the key names.
    pub const LOCAL_PROTECTION: Self = Self(code::IBV_WC_LOC_PROT_ERR);
    /// The request was cancelled because the queue pair went to the error state.
    pub const FLUSHED: Self = Self(code::IBV_WC_WR_FLUSH_ERR);
    /// The peer could not take the request, such as a message longer than its receive.
    pub const REMOTE_INVALID_REQUEST: Self = Self(code::IBV_WC_REM_INV_REQ_ERR);
    /// The peer has not granted this use of this range under this key.
    pub const REMOTE_ACCESS: Self = Self(code::IBV_WC_REM_ACCESS_ERR);
    /// The peer failed while it served the request.
    pub const REMOTE_OPERATION: Self = Self(code::IBV_WC_REM_OP_ERR);
    /// The peer did not answer.
    pub const RETRIES_EXCEEDED: Self = Self(code::IBV_WC_RETRY_EXC_ERR);
    /// The peer had no receive posted.
    pub const RECEIVER_NOT_READY: Self = Self(code::IBV_WC_RNR_RETRY_EXC_ERR);
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::LOCAL_LENGTH => "a message was longer than its receive buffer",
            Self::LOCAL_PROTECTION => "local memory is not registered under that key",
            Self::FLUSHED => "the queue pair was put in the error state",
            Self::REMOTE_INVALID_REQUEST => "the peer could not take the request",
            Self::REMOTE_ACCESS => "the peer has not granted that use of that range",
            Self::REMOTE_OPERATION => "the peer failed while serving the request",
            Self::RETRIES_EXCEEDED => {
                "the peer did not answer (it is gone, or the GID, MTU or route is wrong)"
            }
            Self::RECEIVER_NOT_READY => "the peer had no receive posted",
            Self(code::IBV_WC_LOC_QP_OP_ERR) => "the device found the work request malformed",
            Self(code::IBV_WC_BAD_RESP_ERR) => "the peer's answer did not fit the request",
            Self(code::IBV_WC_LOC_ACCESS_ERR) => "the peer wrote to memory that it was not granted",
            Self(code::IBV_WC_FATAL_ERR | code::IBV_WC_GENERAL_ERR) => {
                "the device failed (see the kernel's log)"
            }
            Self(other) => return write!(f, "work completion status {other}"),
        })
    }
}

/// Why a queue pair stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The cause.
    pub status: Status,
    /// The driver's own code for it, or 0.
    pub vendor_error: u32,
}

impl Failure {
    pub(crate) const FLUSHED: Self = Self { status: Status::FLUSHED, vendor_error: 0 };
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.vendor_error {
            0 => self.status.fmt(f),
            code => write!(f, "{} (vendor error {code:#x})", self.status),
        }
    }
}

impl std::error::Error for Failure {}
