//! What can go wrong, and what to do about it.

use std::io;

use crate::{Failure, PortState};

/// The result of setting something up.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a device, a region or a queue could not be set up or used. Messages name the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// `libibverbs` is not installed, or is too old.
    #[error(
        "cannot load libibverbs ({reason}); install rdma-core 32 or later \
         (Debian and Ubuntu: apt install libibverbs1 ibverbs-providers)"
    )]
    LibraryMissing {
        /// What the dynamic loader said.
        reason: String,
    },
    /// The host shows no RDMA device.
    #[error(
        "no RDMA device found; load the NIC's driver and install ibverbs-providers, pass \
         /dev/infiniband into the container, or make a SoftRoCE device with \
         `rdma link add rxe0 type rxe netdev INTERFACE`"
    )]
    NoDevices,
    /// No device has the name that was asked for.
    #[error("no RDMA device is named {name:?}; choose one of: {}", .available.join(", "))]
    UnknownDevice {
        /// The name asked for.
        name: String,
        /// The names that exist.
        available: Vec<String>,
    },
    /// The device has no port with the number that was asked for.
    #[error("{device} has no port {port}; it has {count}, numbered from 1")]
    UnknownPort {
        /// The device's name.
        device: String,
        /// The number asked for.
        port: u8,
        /// How many ports there are.
        count: u8,
    },
    /// The device cannot make the connections that this crate needs.
    #[error("{device} cannot be used: {reason}; use an InfiniBand or RoCE device, or TCP")]
    Unsupported {
        /// The device's name.
        device: String,
        /// What it lacks.
        reason: &'static str,
    },
    /// The port is not active.
    #[error("port {port} of {device} is {state}; {}", .state.remedy())]
    PortDown {
        /// The device's name.
        device: String,
        /// The port's number.
        port: u8,
        /// The state that it is in.
        state: PortState,
    },
    /// The port has no address to connect from.
    #[error("port {port} of {device} has no usable GID: {reason}")]
    NoGid {
        /// The device's name.
        device: String,
        /// The port's number.
        port: u8,
        /// Why, and what to do.
        reason: String,
    },
    /// Several ports were tried, and each has a problem.
    #[error("no RDMA port is usable:{}", .0.iter().map(|e| format!("\n  {e}")).collect::<String>())]
    NoUsablePort(Vec<Error>),
    /// The limit on locked memory is too low. Less memory may still fit.
    #[error(
        "{call} needs about {needed} bytes of locked memory with {locked} already registered, but \
         the limit is {limit} bytes; raise it with `ulimit -l unlimited` (LimitMEMLOCK=infinity \
         under systemd, --ulimit memlock=-1 under Docker)"
    )]
    MemoryLock {
        /// The verb that failed.
        call: &'static str,
        /// `RLIMIT_MEMLOCK`, in bytes.
        limit: u64,
        /// The bytes that the call needed.
        needed: u64,
        /// The bytes registered through the same [`Library`](crate::Library) at the time.
        locked: u64,
    },
    /// The completion queue could overrun if it served this queue pair as well.
    #[error(
        "the queue pair needs {needed} completion queue entries and {available} are left; use \
         another or a larger completion queue"
    )]
    CompletionQueueFull {
        /// One entry for each request that the queue pair can hold.
        needed: u32,
        /// The entries that no other queue pair has reserved.
        available: u32,
    },
    /// The two ends of a connection cannot reach each other.
    #[error("cannot connect to the peer: {0}")]
    Incompatible(String),
    /// A setting or an argument is out of range.
    #[error("{0}")]
    Invalid(String),
    /// A request could not be posted.
    #[error(transparent)]
    Post(#[from] PostError),
    /// A call failed for a reason that this crate cannot explain further.
    #[error("{call} failed: {error}")]
    Os {
        /// The call's name.
        call: &'static str,
        /// What it returned.
        error: io::Error,
    },
}

impl Error {
    pub(crate) fn os<E: Into<io::Error>>(call: &'static str) -> impl FnOnce(E) -> Self {
        move |error| Self::Os { call, error: error.into() }
    }
}

/// Why a queue pair did not take a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PostError {
    /// The queue has too few free slots for now.
    #[error("the queue is full; take completions, then post again")]
    Full,
    /// The request can never be posted on this queue pair.
    #[error("{len} bytes do not fit; post at most {max} at a time")]
    TooLong {
        /// The request's length.
        len: usize,
        /// The longest that would do.
        max: usize,
    },
    /// The buffer is registered with another [`Device`](crate::Device) than the queue pair's.
    #[error("the buffer belongs to another device; make it from the queue pair's own")]
    ForeignBuffer,
    /// An atomic names something other than 8 bytes at a multiple of 8.
    #[error("an atomic works on 8 bytes, at a multiple of 8; slice the range to such a word")]
    NotAWord,
    /// This device has no atomics, or one of the two ends allows no reads and atomics.
    #[error("the device or its peer lacks this operation; use writes and sends")]
    Unsupported,
    /// Only receives can be posted before connecting.
    #[error("the queue pair is not connected; connect it first")]
    NotConnected,
    /// The queue pair is in the error state for good.
    #[error("the queue pair has failed: {0}")]
    Failed(Failure),
    /// The device took only the start of a chain.
    #[error(
        "the device took {posted} work requests and refused the next: {}",
        io::Error::from_raw_os_error(*.errno)
    )]
    Rejected {
        /// How many work requests it took.
        posted: usize,
        /// The error that it gave.
        errno: i32,
    },
}
