//! Writing the stream's files under scratch names, while another thread commits earlier ones.

use std::fs::File;
use std::io::{BufRead, Write};
use std::num::NonZero;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};
use std::{mem, thread};

use anyhow::{Result, anyhow, ensure};
use rustix::fs::{Advice, AtFlags, OFlags, fadvise, openat, symlinkat, utimensat};

use super::commit::{Batch, Unsynced, discard};
use super::list::Kind;
use super::protocol::{Set, read_array, read_part};
use super::survey::Lacking;
use super::target::{Cursor, Target, dress, times};

/// How long whole files gather before they are committed together.
const BATCH_TIME: Duration = Duration::from_secs(1);
/// Pieces this long are worth a thread for their checksum, and a head start for the disk.
const LONG_BYTES: usize = 1 << 20;

/// Writes what is lacking, and then the folders' modes and times. All of it is durable afterwards.
pub fn write_all(target: Target<'_>, lacking: &Lacking, stream: &mut impl BufRead) -> Result<()> {
    thread::scope(|scope| {
        let (full, batches) = mpsc::sync_channel(1);
        let committer = scope.spawn(|| batches.into_iter().try_for_each(Batch::commit));
        let (cursor, batch, since) = (target.cursor(), Batch::new(target), Instant::now());
        let mut writer = Writer { target, cursor, batch, since, full };
        let written = writer.write(lacking, stream);
        // Even after a failure, whole files are worth keeping.
        _ = writer.hand_over();
        drop(writer);
        committer.join().map_err(|_| anyhow!("a thread panicked"))?.and(written)
    })?;

    // From the bottom up, since a folder's mode may shut its owner out.
    let (mut cursor, mut unsynced) = (target.cursor(), Unsynced::default());
    for (index, entry) in target.list.entries().iter().enumerate().rev() {
        if entry.kind == Kind::Folder {
            target.at(index, || {
                let folder = cursor.open(index)?;
                let metadata = dress(entry, &folder)?;
                unsynced.add(folder, &metadata);
                Ok(())
            })?;
        }
    }
    unsynced.sync(target)
}

struct Writer<'a> {
    target: Target<'a>,
    cursor: Cursor<'a>,
    batch: Batch<'a>,
    /// When the last batch was handed over.
    since: Instant,
    full: SyncSender<Batch<'a>>,
}

impl Writer<'_> {
    fn write(&mut self, lacking: &Lacking, stream: &mut impl BufRead) -> Result<()> {
        let (target, sent) = (self.target, Set(read_part(stream)?));
        for (index, entry) in target.list.entries().iter().enumerate() {
            let written = match &entry.kind {
                Kind::File { len } if lacking.files.contains(index) => {
                    ensure!(sent.contains(index), "rank 0 left out a file");
                    target.at(index, || self.file(index, *len, stream))
                }
                Kind::File { len } if sent.contains(index) => {
                    pieces(stream, *len + blake3::OUT_LEN as u64, |_| self.hand_over_if_due())?;
                    continue;
                }
                Kind::Link { target: text } if lacking.links.contains(index) => {
                    target.at(index, || {
                        let (folder, name) =
                            (self.cursor.around(index)?, target.scratch_name(index));
                        symlinkat(&text[..], folder, &name)?;
                        Ok(utimensat(folder, &name, &times(entry), AtFlags::SYMLINK_NOFOLLOW)?)
                    })
                }
                _ => continue,
            };
            written.inspect_err(|_| discard(target, [index]))?;
            self.batch.entries.push_back(index);
            self.hand_over_if_due()?;
        }
        Ok(())
    }

    fn file(&mut self, index: usize, len: u64, stream: &mut impl BufRead) -> Result<()> {
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
        let name = self.target.scratch_name(index);
        let mut file = File::from(openat(self.cursor.around(index)?, name, flags, 0o600.into())?);
        let (mut sum, mut offset) = (blake3::Hasher::new(), 0);
        pieces(stream, len, |piece| {
            if piece.len() < LONG_BYTES {
                sum.update(piece);
                file.write_all(piece)?;
            } else {
                thread::scope(|scope| {
                    scope.spawn(|| _ = sum.update(piece));
                    file.write_all(piece)
                })?;
                // This starts the writeback, so that little is left for the sync. The pages are
                // dirty, so they stay cached.
                _ = fadvise(&file, offset, NonZero::new(piece.len() as u64), Advice::DontNeed);
            }
            offset += piece.len() as u64;
            self.hand_over_if_due()
        })?;
        ensure!(
            sum.finalize() == read_array(stream)?,
            "it was damaged on the way, for its checksum differs; run the copy again"
        );
        let metadata = dress(&self.target.list.entries()[index], &file)?;
        self.batch.unsynced.add(file, &metadata);
        Ok(())
    }

    fn hand_over_if_due(&mut self) -> Result<()> {
        if self.since.elapsed() < BATCH_TIME { Ok(()) } else { self.hand_over() }
    }

    fn hand_over(&mut self) -> Result<()> {
        let batch = mem::replace(&mut self.batch, Batch::new(self.target));
        ensure!(self.full.send(batch).is_ok(), "an earlier file failed");
        self.since = Instant::now();
        Ok(())
    }
}

/// Passes the stream's next `left` bytes to `take`, as they come.
fn pieces(
    stream: &mut impl BufRead,
    mut left: u64,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    while left > 0 {
        let piece = stream.fill_buf()?;
        let count = left.min(piece.len() as u64) as usize;
        ensure!(count > 0, "the stream has ended");
        take(&piece[..count])?;
        stream.consume(count);
        left -= count as u64;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::super::claim::Claim;
    use super::super::protocol::write_part;
    use super::super::pulse::Pulse;
    use super::super::source::Source;
    use super::*;

    #[test]
    fn a_file_with_any_bit_flipped_on_the_way_does_not_get_its_name() {
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (pulse, path) = (Pulse::default(), from.path().join("file"));
        fs::write(&path, "abc").unwrap();
        let list = Source::walk(&[path], 1, &pulse).unwrap().list;
        let claim = Claim::stake(to.path(), 1).unwrap().unwrap();
        let lacking = Lacking { files: Set(vec![1]), links: Set::default() };
        let write = |file: &[u8]| {
            let mut stream = Vec::new();
            write_part(&mut stream, &[1]).unwrap();
            stream.extend(file);
            write_all(Target { claim: &claim, list: &list, pulse: &pulse }, &lacking, &mut &*stream)
        };
        let sound = [b"abc", &blake3::hash(b"abc").as_bytes()[..]].concat();
        for bit in 0..8 * sound.len() {
            let mut damaged = sound.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(format!("{:#}", write(&damaged).unwrap_err()).contains("checksum differs"));
            assert!(write(&sound[..bit / 8]).is_err());
            assert_eq!(fs::read_dir(to.path()).unwrap().count(), 1, "only the claim");
        }
        write(&sound).unwrap();
        assert_eq!(fs::read(to.path().join("file")).unwrap(), b"abc");
    }
}
