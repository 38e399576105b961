//! The layer for callers that manage their own memory.
//!
//! It keeps every rule of verbs but one: that memory stays valid while the device uses it, which
//! is what its `unsafe` functions ask of the caller. Posting and polling do not allocate, hash or
//! lock.
//!
//! Many [`QueuePair`]s share a [`CompletionQueue`]. Each has a tag of the caller's choosing, such
//! as its index in a table, and every polled [`Completion`] goes to the queue pair with its tag.
//!
//! ```
//! use std::{ptr::NonNull, sync::Arc, sync::atomic::{AtomicU64, Ordering::Relaxed}};
//! use verbcast_verbs::QueuePairOptions;
//! use verbcast_verbs::raw::*;
//!
//! # let device = verbcast_verbs::fake::Fake::default().library().open(None, None)?;
//! let words = Arc::new([AtomicU64::new(42), AtomicU64::new(0)]);
//! let start = NonNull::from(&*words).cast();
//! // SAFETY: `words` keeps these 16 bytes alive, and atomics may change under a reference.
//! let region = unsafe { Region::register(&device, start, 16, Access::RemoteWrite, words.clone())? };
//!
//! let options = QueuePairOptions::default();
//! let queue = CompletionQueue::new(&device, 2 * options.completions())?;
//! let mut pairs = [QueuePair::new(&queue, 0, &options)?, QueuePair::new(&queue, 1, &options)?];
//! let endpoints = [pairs[0].endpoint(), pairs[1].endpoint()];
//! pairs[0].connect(&endpoints[1])?;
//! pairs[1].connect(&endpoints[0])?;
//!
//! let from = Local { addr: region.addr(), len: 8, lkey: region.lkey() };
//! let to = Remote { addr: region.addr() + 8, rkey: region.rkey() };
//! let operation = Operation::WriteWithImmediate(to, 1);
//! pairs[1].post_empty_receives(1)?;
//! // SAFETY: the first word is registered, and does not change.
//! unsafe { pairs[0].queue(&Request { operation, from, id: 0, signalled: false })? };
//! pairs[0].ring()?;
//!
//! let mut batch = [Completion::default(); 16];
//! 'waiting: loop {
//!     for completion in queue.poll(&mut batch)? {
//!         match pairs[completion.tag() as usize].complete(completion) {
//!             Some(Event::Written { .. }) => break 'waiting,
//!             Some(Event::Failed { failure, .. }) => return Err(failure.into()),
//!             _ => {}
//!         }
//!     }
//! }
//! assert_eq!(words[1].load(Relaxed), 42);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod completion;
mod completion_queue;
mod handle;
mod queue_pair;
mod receive_queue;
mod region;
mod request;
mod send_queue;

pub use completion::{Completion, Event, Queue};
pub use completion_queue::CompletionQueue;
pub use queue_pair::QueuePair;
pub use region::{Access, Region};
pub(crate) use request::WORD_BYTES;
pub use request::{Local, Operation, Receive, Remote, Request};
