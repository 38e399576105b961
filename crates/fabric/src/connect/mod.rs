//! Connecting: addresses, the job's key, the handshake, and the endpoint that runs them.

mod address;
mod channel;
mod config;
mod endpoint;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod handshake;
mod interfaces;
mod key;
mod listen;
mod lobby;
mod peers;
mod poller;
mod race;
#[cfg(feature = "verbs")]
mod rails;
mod refusals;
mod route;

pub use address::{Address, Host};
#[cfg(feature = "verbs")]
pub(crate) use channel::Channel;
pub use config::{Config, VerbsConfig};
pub use endpoint::Endpoint;
pub use interfaces::Interfaces;
pub use key::Key;
pub use listen::Ports;
pub(crate) use poller::{Poller, Signal, drain_socket};
pub use refusals::Refusal;
pub use route::Route;
