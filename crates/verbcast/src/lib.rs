//! Moves one member's data to many, and combines many members' data, at the speed of the link.
//!
//! Each process makes a [`Node`], passes its [`Address`] to the others by any means, and joins a
//! [`Group`]. Under a [`Launcher`], [`Group::from_env`] does all that.
//!
//! Links use shared memory within a host, RDMA between hosts that have it, and TCP
//! otherwise. Every operation has a blocking form, and a `start_` form whose [`Handle`] can be
//! polled, waited on with a deadline, or awaited under any runtime.
//!
//! ```
//! use verbcast::{Key, Node};
//!
//! let key = Key::generate()?;
//! let [a, b] = [(); 2].map(|()| Node::builder().key(key.clone()).build());
//! let (a, b) = (a?, b?);
//! let members = [a.address().clone(), b.address().clone()];
//! let joining = b.start_join(1, 0, &members);
//! let (sender, receiver) = (a.join(1, 0, &members)?, joining.wait()?);
//!
//! sender.multicast("hello")?;
//! assert_eq!(&receiver.recv()?.payload[..], b"hello");
//! # Ok::<(), verbcast::Error>(())
//! ```

#![forbid(unsafe_code)]

pub mod accumulator;
mod builder;
mod collectives;
mod failure;
mod group;
mod handle;
mod lagged;
mod launch;
mod lock;
mod mailbox;
mod message;
mod node;
mod parse;
mod planned;
mod progress;
mod queue;
mod recovery;
mod reductions;
mod replay;
mod split;
mod terms;
mod timeout;
mod trace;
mod waking;

pub use builder::NodeBuilder;
pub use failure::Failure;
pub use group::{Group, GroupOptions};
pub use handle::Handle;
pub use lagged::{LaggedAllreduce, MAX_LAG};
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use launch::fuzzing;
pub use launch::key_file::KeyFile;
pub use launch::{Launcher, Placement};
pub use mailbox::{Inbox, Mailbox};
pub use message::{Message, Offer, Receipt};
pub use node::Node;
pub use parse::{parse_listen, parse_seconds, parse_size};
pub use planned::PlannedBroadcast;
pub use queue::Queue;
pub use recovery::{Departed, Recovered, Resumed};
pub use timeout::Timeout;
pub use verbcast_fabric::{Address, Buffer, Fabric, Frozen, Interfaces, Key, Pool, Ports};
pub use verbcast_reduce::{
    And, Element, Located, Max, MaxLoc, Min, MinLoc, Number, Operator, Or, Product, Sum, Xor, bf16,
    f16,
};
pub use verbcast_schedule::check;
pub use verbcast_schedule::engine::{
    Cause, Error, Generation, GroupName, Kind, LinkStatistics, Log, LogEntry, LogStatistics,
    MAX_HEADER_BYTES, MemberStatistics, Outgoing, SMALL_BYTES, Statistics, Traffic, Until, Waiting,
};
pub use verbcast_schedule::plan::{self, Rank, Schedule};
/// Devices, queue pairs and memory regions.
#[cfg(feature = "verbs")]
pub use verbcast_verbs as verbs;

// These paths hold in the package too, which has a copy of what the link `docs` leads to.
/// Links and one-sided writes, without groups. [`NodeBuilder::endpoint`] is the way in.
pub mod fabric {
    pub use verbcast_fabric::{
        Access, Config, Endpoint, Error, Grant, Host, Link, Loan, MAX_MESSAGE, Refusal, Route,
        Sink, Source, Speed, VerbsConfig,
    };
}

#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;

/// Each page of the manual that has Rust in it is a doctest.
#[cfg(any(test, doctest))]
mod manual {
    macro_rules! pages {
        ($($page:ident),*) => {
            $(#[cfg(doctest)]
            #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
            mod $page {})*

            #[test]
            fn every_page_with_rust_is_compiled() {
                for page in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs")).unwrap() {
                    let page = page.unwrap().path();
                    let has_rust = std::fs::read_to_string(&page).unwrap().contains("```rust");
                    let is_listed = [$(stringify!($page)),*].iter().any(|it| page.file_stem().unwrap() == *it);
                    assert!(is_listed || !has_rust, "add {page:?} to `pages!`");
                }
            }
        };
    }
    pages!(
        accumulator,
        lagged,
        mailbox,
        messages,
        observing,
        plans,
        recovery,
        reductions,
        replay,
        verbs
    );
}
