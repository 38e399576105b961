//! Memory: regions, the pool that cuts buffers from them, and buffers on loan to links.

mod bins;
mod buffer;
mod cache;
mod courier;
mod loan;
mod mapping;
mod pool;
mod region;
mod stores;
mod view;

pub use bins::Bins;
pub use buffer::{Buffer, Frozen};
pub use cache::Caches;
pub use courier::{Courier, Distance};
pub(crate) use loan::Hold;
pub use loan::Loan;
pub(crate) use mapping::{Mapping, memfd};
pub use pool::Pool;
pub use stores::Stores;
pub use view::{Sink, Source};
