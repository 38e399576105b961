//! Buffers, and links that write them into a peer's memory.
//!
//! A [`Link`] joins two nodes over RDMA verbs, shared memory, TCP or a seeded [simulation](sim).
//! It carries small messages through a ring of slots, and one-sided writes into memory that the
//! peer has granted. Every slot ends in an *epoch word*: whoever sees a message also sees every
//! byte written on that link before it. Memory in flight is held as a [`Loan`], which gives its
//! [`Buffer`] back only when no peer or device can touch it. An [`Endpoint`] makes links, after
//! both ends have proved the job's [`Key`].
//!
//! ```
//! use verbcast_fabric::{Access, Loan, Pool, sim::Sim};
//!
//! let (sim, pool) = (Sim::new(7), Pool::new()?);
//! let (mut writer, mut reader) = sim.link(0, 1)?;
//!
//! // The reader grants a buffer, and names the grant in a message.
//! let target = Loan::from(pool.zeroed(5)?);
//! let grant = reader.grant(&target, Access::Write)?;
//! reader.send(b"go")?;
//! sim.settle(&mut [&mut writer, &mut reader]);
//! assert_eq!(writer.peek(), Some(&b"go"[..]));
//!
//! // The epoch word of the next message vouches for the write.
//! writer.write(&Loan::from(pool.copy_of(b"hello")?), 0..5, grant, 0)?;
//! writer.release(grant);
//! writer.send(b"done")?;
//! sim.settle(&mut [&mut writer, &mut reader]);
//! assert_eq!(reader.peek(), Some(&b"done"[..]));
//! assert_eq!(&target.into_buffer().unwrap()[..], b"hello");
//! # Ok::<(), verbcast_fabric::Error>(())
//! ```

mod connect;
mod error;
mod link;
mod memory;
mod ring;
pub mod sim;
mod wire;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use connect::fuzzing;
pub use connect::{
    Address, Config, Endpoint, Host, Interfaces, Key, Ports, Refusal, Route, VerbsConfig,
};
pub use error::Error;
pub use link::{Access, Grant, Link, TRAY_BYTES};
pub use memory::{
    Bins, Buffer, Caches, Courier, Distance, Frozen, Loan, Pool, Sink, Source, Stores,
};
pub use ring::{MAX_MAPPED_MESSAGE, MAX_MESSAGE};
pub use wire::{Fabric, Speed, allowed_cores};

/// The `tracing` target of all that concerns links.
const LOG: &str = "verbcast::link";
