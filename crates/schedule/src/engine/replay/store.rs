//! A log as bytes. `docs/formats.md` describes them.

use std::io::{self, ErrorKind, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::log::{Entry, Log, ROOT, Stamp, Track, kind_of};
use crate::engine::MAX_MEMBERS;
use crate::plan::Rank;

const MAGIC: [u8; 8] = *b"VCASTLOG";
const VERSION: u32 = 1;
const CHECKSUM_BYTES: usize = 16;

/// A stream of records, and the hash of all that has passed.
struct Records<S> {
    stream: S,
    hash: blake3::Hasher,
}

fn refusal(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what.to_string())
}

fn damaged(what: &str) -> io::Error {
    refusal(format_args!("the log is damaged: {what}; use an earlier checkpoint"))
}

impl<S> Records<S> {
    fn checksum(&self) -> [u8; CHECKSUM_BYTES] {
        *self.hash.finalize().as_bytes().first_chunk().expect("a hash has 32 bytes")
    }
}

impl<W: Write> Records<W> {
    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hash.update(bytes);
        self.stream.write_all(bytes)
    }

    fn put_record(&mut self, body: &[u8]) -> io::Result<()> {
        self.put(&(body.len() as u64).to_le_bytes())?;
        self.put(body)?;
        self.stream.write_all(&self.checksum())
    }

    fn put_value(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.put_record(&postcard::to_vec(value).map_err(io::Error::other)?)
    }
}

impl<R: Read> Records<R> {
    /// Memory grows with the bytes that come, whatever `len` claims.
    fn bytes(&mut self, len: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len.min(1 << 20) as usize);
        match (&mut self.stream).take(len).read_to_end(&mut bytes)? as u64 == len {
            true => Ok(bytes),
            false => Err(damaged("it ends too soon")),
        }
    }

    fn take(&mut self, len: u64) -> io::Result<Vec<u8>> {
        self.bytes(len).inspect(|bytes| _ = self.hash.update(bytes))
    }

    fn take_record(&mut self) -> io::Result<Vec<u8>> {
        let len = u64::from_le(bytemuck::pod_read_unaligned(&self.take(8)?));
        let body = self.take(len)?;
        match self.bytes(CHECKSUM_BYTES as u64)? == self.checksum() {
            true => Ok(body),
            false => Err(damaged("a checksum is wrong")),
        }
    }

    fn take_value<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        match postcard::take_from_bytes(&self.take_record()?) {
            Ok((value, [])) => Ok(value),
            _ => Err(damaged("a record is malformed")),
        }
    }
}

impl Log {
    /// Writes the log, with a format version and checksums.
    pub fn write_to(&self, writer: impl Write) -> io::Result<()> {
        let mut records = Records { stream: io::BufWriter::new(writer), hash: Default::default() };
        records.put(&MAGIC)?;
        records.put(&VERSION.to_le_bytes())?;
        let count: usize = self.tracks.values().map(|track| track.all().count()).sum();
        records.put_value(&(self, count))?;
        for (id, track) in &self.tracks {
            for entry in track.all() {
                records.put_value(&(id, entry.index, entry.stamp))?;
                records.put_record(&entry.sent)?;
                records.put_record(&entry.result)?;
            }
        }
        records.stream.flush()
    }

    /// Reads what [`write_to`](Self::write_to) wrote, and not a byte more, so give it a buffered
    /// reader. A torn or damaged log is refused with [`ErrorKind::InvalidData`].
    pub fn read_from(reader: impl Read) -> io::Result<Self> {
        let mut records = Records { stream: reader, hash: Default::default() };
        if records.take(MAGIC.len() as u64)? != MAGIC {
            return Err(refusal("this is not the start of a verbcast log"));
        }
        let version = u32::from_le(bytemuck::pod_read_unaligned(&records.take(4)?));
        if version != VERSION {
            return Err(refusal(format_args!(
                "the log has format version {version}, and this verbcast reads version {VERSION}; \
                 use the verbcast that wrote it"
            )));
        }
        let (mut log, count): (Self, u64) = records.take_value()?;
        if !log.has_sound_members() {
            return Err(damaged("its members do not fit together"));
        }
        for _ in 0..count {
            let (id, index, stamp): (u64, u64, Stamp) = records.take_value()?;
            let (sent, result) = (records.take_record()?.into(), records.take_record()?.into());
            let entry = Entry { index, stamp, sent, result };
            log.bytes += entry.bytes();
            log.restore(id, entry).ok_or_else(|| damaged("an entry is out of place"))?;
        }
        let is_whole = |it: &Track| it.entries.back().is_none_or(|last| last.index + 1 == it.done);
        log.tracks
            .values()
            .all(is_whole)
            .then_some(log)
            .ok_or_else(|| damaged("entries are missing"))
    }

    fn has_sound_members(&self) -> bool {
        let size = self.hosts.len();
        let is_whole = |seats: &[_]| seats.iter().copied().eq((0..size as u32).map(Rank));
        let fits = |track: &Track| {
            let mut seats = track.seats.clone();
            seats.sort_unstable();
            seats.is_sorted_by(|a, b| a < b)
                && seats.contains(&self.rank)
                && seats.iter().all(|seat| seat.index() < size)
                && track.done.max(track.closed.map_or(0, |(_, end)| end)) < super::MAX_CALLS
        };
        size <= MAX_MEMBERS
            && self.run != 0
            && self.region.is_some()
            && self.tracks.get(&ROOT).is_some_and(|it| is_whole(&it.seats) && it.closed.is_none())
            && self.tracks.values().all(fits)
    }

    /// The prologue runs from index 0, and the other entries follow each other.
    fn restore(&mut self, id: u64, entry: Entry) -> Option<()> {
        let track = self.tracks.get_mut(&id)?;
        let in_turn = match (entry.stamp.region, track.entries.back()) {
            (None, last) => last.is_none() && entry.index == track.prologue.len() as u64,
            (Some(_), None) => entry.index >= track.prologue.len() as u64,
            (region, Some(last)) => entry.index == last.index + 1 && last.stamp.region <= region,
        };
        let is_past = entry.index < track.done && entry.stamp.region < self.region;
        (in_turn && is_past && kind_of(entry.stamp.signature).is_some()).then(|| track.push(entry))
    }
}
