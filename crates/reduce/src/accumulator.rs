//! The merging state of an accumulator, which is the same at a sender and at the reader.
//!
//! A batch is the merged vector, then for how many nanoseconds its oldest addition had waited, and
//! last the count of its additions. Both are 64 bits, little-endian.

use std::time::{Duration, Instant};

use verbcast_fabric::{Buffer, Pool, Sink, Source, Stores};
use verbcast_schedule::engine::{Error, Kernel};

const TRAILER_BYTES: usize = 16;

/// Merges vectors of one length until they are taken as a [`Batch`]. It holds one buffer at most.
pub struct Tally {
    pool: Pool,
    kernel: Kernel,
    vector_bytes: usize,
    open: Option<Batch>,
    /// Whether the operator has panicked, and left the vector half merged.
    broken: bool,
}

/// Additions that have been merged into one vector.
pub struct Batch {
    buffer: Buffer,
    /// How many additions there were.
    pub additions: u64,
    /// In how many pieces they came.
    pub pieces: u64,
    /// When the oldest was made.
    pub since: Instant,
}

impl Tally {
    /// An empty tally of vectors that `kernel` merges.
    pub fn new(pool: Pool, kernel: Kernel, vector_bytes: usize) -> Self {
        Self { pool, kernel, vector_bytes, open: None, broken: false }
    }

    /// Merges one addition. After an error it has not been counted.
    pub fn add(&mut self, vector: &[u8]) -> Result<(), Error> {
        let since = self.open.as_ref().map_or_else(Instant::now, |open| open.since);
        self.merge(vector, 1, since)
    }

    /// Merges what [`Batch::seal`] made of another tally.
    pub fn add_batch(&mut self, batch: &[u8]) -> Result<(), Error> {
        let Some((vector, trailer)) = batch.split_last_chunk::<TRAILER_BYTES>() else {
            return Err(Error::Invalid("a batch lacks its count".into()));
        };
        let [waited, additions] = bytemuck::cast::<_, [u64; 2]>(*trailer).map(u64::from_le);
        let now = Instant::now();
        self.merge(vector, additions, now.checked_sub(Duration::from_nanos(waited)).unwrap_or(now))
    }

    fn merge(&mut self, vector: &[u8], additions: u64, since: Instant) -> Result<(), Error> {
        self.check(vector.len())?;
        let Some(open) = &mut self.open else {
            let mut buffer = self.pool.recycled(vector.len() + TRAILER_BYTES)?;
            buffer[..vector.len()].copy_from_slice(vector);
            self.open = Some(Batch { buffer, additions, pieces: 1, since });
            return Ok(());
        };
        open.additions = open.additions.wrapping_add(additions);
        (open.pieces, open.since) = (open.pieces + 1, open.since.min(since));
        let sink = Sink::from(&mut open.buffer[..vector.len()]);
        if !(self.kernel)(&[sink.source(), Source::from(vector)], &[sink], Stores::Cached) {
            (self.open, self.broken) = (None, true);
        }
        self.check(vector.len())
    }

    /// Refuses a vector of another length, and any vector once the operator has panicked.
    pub fn check(&self, bytes: usize) -> Result<(), Error> {
        match self.vector_bytes {
            _ if self.broken => Err(Error::Invalid("the accumulator's operator panicked".into())),
            wanted if wanted != bytes => Err(Error::Invalid(format!(
                "the vector has {bytes} bytes, and must have the accumulator's {wanted}"
            ))),
            _ => Ok(()),
        }
    }

    /// Whether the operator has panicked. What had been merged is then lost.
    pub fn is_broken(&self) -> bool {
        self.broken
    }

    /// What has been merged so far, if anything.
    pub fn peek(&self) -> Option<&Batch> {
        self.open.as_ref()
    }

    /// Takes what has been merged, if anything, and starts again.
    pub fn take(&mut self) -> Option<Batch> {
        self.open.take()
    }
}

impl Batch {
    /// The merged vector.
    pub fn vector(&self) -> &[u8] {
        &self.buffer[..self.buffer.len() - TRAILER_BYTES]
    }

    /// The bytes to send.
    pub fn seal(mut self) -> Buffer {
        let waited = self.since.elapsed().as_nanos() as u64;
        let (at, trailer) = (self.vector().len(), [waited, self.additions].map(u64::to_le));
        self.buffer[at..].copy_from_slice(bytemuck::bytes_of(&trailer));
        self.buffer
    }
}
