//! Safe RDMA verbs for InfiniBand and RoCE: devices, registered memory and reliable connections.
//!
//! `libibverbs` is opened at run time, so a program starts on hosts without it. A [`Buffer`] is
//! moved into a [`QueuePair`] and comes back in its [`Completion`], so that safe code cannot touch
//! memory that the device is using. The [`raw`] layer underneath leaves that to its caller, and in
//! return shares completion queues and registers any memory. Neither allocates or locks to post
//! or to poll.
//!
//! ```
//! use std::time::Duration;
//! use verbcast_verbs::{Buffer, Completion, QueuePair, QueuePairOptions};
//!
//! # /*
//! let library = verbcast_verbs::Library::system()?;
//! # */
//! # let library = verbcast_verbs::fake::Fake::default().library();
//! let device = library.open(None, None)?;
//! let mut writer = QueuePair::new(&device, &QueuePairOptions::default())?;
//! let mut reader = QueuePair::new(&device, &QueuePairOptions::default())?;
//! // Between hosts, endpoints and remote ranges travel by other means, such as TCP.
//! writer.connect(&reader.endpoint())?;
//! reader.connect(&writer.endpoint())?;
//!
//! let target = Buffer::new(&device, 5)?.expose()?;
//! reader.expect_immediates(1)?;
//! let mut source = Buffer::new(&device, 5)?;
//! source.copy_from_slice(b"hello");
//! writer.write_with_immediate(source, target.remote(), 7)?;
//! writer.flush()?;
//!
//! let landed = reader.wait(Duration::from_secs(5))?;
//! assert!(matches!(landed, Some(Completion::Written { immediate: 7, len: 5, .. })));
//! assert_eq!(&target.revoke()?[..], b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod async_event;
mod buffer;
mod completion;
mod context;
mod device;
mod endpoint;
mod error;
mod exposed;
#[cfg(feature = "fake")]
#[doc(hidden)]
pub mod fake;
mod gid;
mod library;
mod options;
mod port;
mod queue_pair;
pub mod raw;
mod status;
mod sys;

pub use async_event::{AsyncEvent, Fault};
pub use buffer::Buffer;
pub use completion::{Completion, Refused};
pub use device::Device;
pub use endpoint::Endpoint;
pub use error::{Error, PostError, Result};
pub use exposed::{Exposed, Published, RemoteRange};
pub use gid::{Gid, GidEntry, GidKind};
pub use library::{DeviceInfo, Library, memlock_limit};
pub use options::{ConnectOptions, QueuePairOptions};
pub use port::{LinkLayer, PortInfo, PortState};
pub use queue_pair::QueuePair;
pub use status::{Failure, Status};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
