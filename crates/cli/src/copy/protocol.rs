//! What the members tell each other.
//!
//! Rank 0 multicasts one stream of bytes, cut into chunks. It waits for everyone's answer after
//! each of these parts:
//!
//! | part | answer |
//! |---|---|
//! | the [`Opening`] | an empty one, once the member has claimed its folder |
//! | the list | the files whose length and time the member has |
//! | the union of those answers, and the checksum of each file in it | the files that the member lacks |
//! | the union of those answers, and each file in it with its checksum | an empty one, once all is on disk |

use std::io::{Read, Write};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::list::MAX_LIST_BYTES;

pub const CHUNK_BYTES: usize = 4 << 20;
/// How far the stream may run ahead of the slowest member, which bounds everyone's memory.
pub const WINDOW_BYTES: u64 = 32 << 20;

/// The header of a message from rank 0.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The payload is the stream from this offset on.
    Chunk(u64),
    /// The last message. Its payload is empty, or says why the copy failed.
    Verdict,
}

/// A message to rank 0.
#[derive(Serialize, Deserialize)]
pub enum Report {
    HostName(String),
    /// The member is done with the stream up to this offset.
    Taken(u64),
    Answer(Set),
    /// It writes and answers no more. It still relays, and stays for the verdict, since a launcher
    /// may end all members when one fails.
    Failed(String),
    /// The same without a failure: another member looks after its folder.
    Idle,
}

#[derive(Serialize, Deserialize)]
pub struct Opening {
    pub job: u64,
    /// Rank 0's own `--to`, which nobody on its host writes.
    pub to: Vec<u8>,
}

/// Some of the list's entries, by index.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Set(pub Vec<u8>);

impl Set {
    pub fn contains(&self, index: usize) -> bool {
        self.0.get(index / 8).is_some_and(|byte| byte & (1 << (index % 8)) != 0)
    }

    pub fn insert(&mut self, index: usize) {
        self.0.resize(self.0.len().max(index / 8 + 1), 0);
        self.0[index / 8] |= 1 << (index % 8);
    }

    pub fn add(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(ours, theirs)| *ours |= theirs);
    }
}

/// Writes bytes after their length.
pub fn write_part(stream: &mut impl Write, bytes: &[u8]) -> Result<()> {
    stream.write_all(&(bytes.len() as u64).to_le_bytes())?;
    Ok(stream.write_all(bytes)?)
}

pub fn read_part(stream: &mut impl Read) -> Result<Vec<u8>> {
    let len = u64::from_le_bytes(read_array(stream)?);
    ensure!(len <= MAX_LIST_BYTES as u64, "rank 0 sent a list of {len} bytes");
    let mut bytes = vec![0; len as usize];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}

pub fn read_array<const N: usize>(stream: &mut impl Read) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}
