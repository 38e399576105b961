//! Settings of a node and of a group, and the choices that follow from them.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use verbcast_fabric::Distance;

use super::Error;
use crate::plan::Schedule;

/// Payloads up to this long go through the rings, whole and without a handshake. Some
/// collectives of up to 128 KiB do too.
pub const SMALL_BYTES: usize = 8192;
/// The longest header of a message.
pub const MAX_HEADER_BYTES: usize = 256;
/// The largest block. One is copied at a time, and nothing else moves meanwhile.
pub const MAX_BLOCK_BYTES: usize = 64 << 20;
/// The most blocks of one message.
pub const MAX_BLOCKS: u64 = 1 << 28;
/// The most members of a group.
pub const MAX_MEMBERS: usize = 1 << 16;

/// The settings of a node's engine.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How long a peer may be silent before it counts as failed.
    pub heartbeat_timeout: Duration,
    /// How long `join` waits for the other members.
    pub join_timeout: Duration,
    /// The most bytes of large messages that are taken in before the application asks for them.
    /// One group may use a quarter.
    pub memory_budget: usize,
    /// The longest payload of a message that the node sends or takes.
    pub max_payload: usize,
    /// The most bytes that the log of a logged group holds.
    pub log_bytes: usize,
    /// A bit for each core that the node may run on, if that is known.
    pub cores: [u64; 16],
    /// How transfers learn where the members of this host are.
    pub distances: Distances,
}

/// Where the [`Distance`] of peers comes from, which decides how blocks travel within a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distances {
    /// Each transfer times some of its copies.
    Measured,
    /// What the engine sends then follows from its input alone, as a simulation needs.
    Assumed(Option<Distance>),
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            heartbeat_timeout: Duration::from_secs(10),
            join_timeout: Duration::from_secs(60),
            memory_budget: 1 << 30,
            max_payload: usize::MAX,
            log_bytes: 1 << 30,
            cores: [0; 16],
            distances: Distances::Assumed(None),
        }
    }
}

impl Settings {
    #[inline]
    pub(super) fn check_payload(&self, len: u64) -> Result<(), Error> {
        match self.max_payload {
            most if len > most as u64 => Err(Error::Invalid(format!(
                "a payload has {len} bytes, and may have {most}; raise VERBCAST_MAX_PAYLOAD"
            ))),
            _ => Ok(()),
        }
    }
}

/// Tells apart the member lists that a group has had. Traffic of another generation is rejected.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Generation(pub u64);

impl From<u64> for Generation {
    fn from(generation: u64) -> Self {
        Self(generation)
    }
}

/// What the application calls a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GroupName {
    /// Any number that the members agree on.
    pub id: u64,
    /// Which of its member lists this is.
    pub generation: Generation,
}

/// How a group moves and delivers payloads. All members must agree on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tuning {
    /// The plan for broadcasts and multicasts.
    pub schedule: Schedule,
    /// The block size; by default it follows from the length, the members and their links.
    pub block_bytes: Option<usize>,
    /// Whether a multicast is delivered only once all members hold it.
    pub stable: bool,
}

impl Tuning {
    /// Refuses a block size that is out of range.
    pub fn check(&self) -> Result<(), Error> {
        match self.block_bytes {
            Some(bytes) if !(1..=MAX_BLOCK_BYTES).contains(&bytes) => Err(Error::Invalid(format!(
                "the block size is {bytes}, and must be from 1 byte to 64 MiB"
            ))),
            _ => Ok(()),
        }
    }

    /// The first setting that differs, with both values.
    pub(super) fn difference(self, other: Self) -> Option<String> {
        let words = |Self { schedule, block_bytes, stable }| {
            let block_size = block_bytes.map_or("not set".into(), |bytes| bytes.to_string());
            [
                ("schedule", schedule.to_string()),
                ("block_size", block_size),
                ("stable", stable.to_string()),
            ]
        };
        let ((name, first), (_, second)) =
            words(self).into_iter().zip(words(other)).find(|(a, b)| a != b)?;
        Some(format!("the setting `{name}` is {first} at the first and {second} at the second"))
    }

    #[inline]
    pub(super) fn check_len(&self, len: usize) -> Result<(), Error> {
        match self.block_bytes {
            Some(bytes) if len.div_ceil(bytes) as u64 > MAX_BLOCKS => Err(Error::Invalid(format!(
                "{len} bytes are more than {MAX_BLOCKS} blocks of {bytes}; choose a larger block size"
            ))),
            _ => Ok(()),
        }
    }
}
