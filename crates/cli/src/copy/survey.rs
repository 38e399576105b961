//! What a writer does before files come: it makes the folders, and finds out what it has already.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, Read};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, Dir, FileType, mkdirat, readlinkat, statat, unlinkat};
use rustix::io::Errno;

use super::claim::is_running;
use super::commit::Unsynced;
use super::list::{Folder, Kind, job_of};
use super::protocol::{Set, read_array, read_part};
use super::target::{Cursor, Target, dress, has_mode, has_time, set_mode};

pub struct Survey<'a> {
    target: Target<'a>,
    /// The files that are here with the same length and time.
    alike: Set,
    lacking: Lacking,
}

/// What has to be written.
#[derive(Default)]
pub struct Lacking {
    pub files: Set,
    pub links: Set,
}

impl<'a> Survey<'a> {
    pub fn prepare(target: Target<'a>) -> Result<Self> {
        let mut this = Self { target, alike: Set::default(), lacking: Lacking::default() };
        let mut cursor = target.cursor();
        sweep(target, None, &target.claim.root)
            .with_context(|| format!("cannot read {:?}", target.claim.path))?;
        for index in 0..target.list.entries().len() {
            target.at(index, || this.look_at(index, &mut cursor))?;
        }
        Ok(this)
    }

    fn look_at(&mut self, index: usize, cursor: &mut Cursor<'_>) -> Result<()> {
        let (entry, name) = (&self.target.list.entries()[index], self.target.list.name(index));
        let folder = cursor.around(index)?;
        let old = match statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => None,
            old => Some(old?),
        };
        let kind = old.map(|old| FileType::from_raw_mode(old.st_mode));
        let dated = old.filter(|old| has_time(entry, old.st_mtime as _, old.st_mtime_nsec as _));
        match (&entry.kind, kind) {
            // Its owner can write to a folder until all is in it.
            (Kind::Folder, None) => match mkdirat(folder, name, (entry.mode | 0o700).into()) {
                Err(Errno::EXIST) => {}
                made => made?,
            },
            (Kind::Folder, Some(FileType::Directory)) => {
                let folder = cursor.open(index)?;
                let mode = folder.metadata()?.mode();
                if mode & 0o700 != 0o700 {
                    set_mode(&folder, mode | 0o700)?;
                }
                sweep(self.target, Some(index), &folder)?;
            }
            (Kind::Folder, _) => bail!("a file or link is in this folder's place; move it away"),
            (_, Some(FileType::Directory)) => bail!("a folder is in its place; move it away"),
            (Kind::File { len }, Some(FileType::RegularFile))
                if dated.is_some_and(|old| old.st_size as u64 == *len) =>
            {
                self.alike.insert(index);
            }
            (Kind::File { .. }, _) => self.lacking.files.insert(index),
            (Kind::Link { target }, Some(FileType::Symlink))
                if dated.is_some() && readlinkat(folder, name, [])?.as_bytes() == target => {}
            (Kind::Link { .. }, _) => self.lacking.links.insert(index),
        }
        Ok(())
    }

    pub fn alike(&self) -> Set {
        self.alike.clone()
    }

    /// Compares the files that are alike with rank 0's checksums. Those that match are durable
    /// afterwards, whoever wrote them.
    pub fn compare(mut self, stream: &mut impl BufRead) -> Result<Lacking> {
        let (target, mut cursor) = (self.target, self.target.cursor());
        let (mut unsynced, mut room) = (Unsynced::default(), vec![0; 256 << 10]);
        // First, so that rank 0 reads its files at the same time.
        let mut sums = Vec::new();
        for (index, _) in target.list.files().filter(|it| self.alike.contains(it.0)) {
            // One that cannot be read is replaced.
            sums.push(self.sum(index, &mut cursor, &mut room).ok());
            target.pulse.beat()?;
        }
        let (summed, mut sums) = (Set(read_part(stream)?), sums.into_iter());
        for (index, _) in target.list.files().filter(|it| summed.contains(it.0)) {
            let theirs = blake3::Hash::from_bytes(read_array(stream)?);
            if !self.alike.contains(index) {
                continue;
            }
            let is_same = sums.next().flatten() == Some(theirs);
            if !(is_same && target.at(index, || self.keep(index, &mut cursor, &mut unsynced))?) {
                self.lacking.files.insert(index);
            }
        }
        unsynced.sync(target)?;
        Ok(self.lacking)
    }

    fn sum(&self, index: usize, cursor: &mut Cursor<'_>, room: &mut [u8]) -> Result<blake3::Hash> {
        let (mut file, mut sum) = (cursor.open(index)?, blake3::Hasher::new());
        while let count @ 1.. = file.read(room)? {
            sum.update(&room[..count]);
            self.target.pulse.beat()?;
        }
        Ok(sum.finalize())
    }

    /// Gives a file with the right contents its mode, if that can be done in place.
    fn keep(&self, index: usize, cursor: &mut Cursor<'_>, unsynced: &mut Unsynced) -> Result<bool> {
        let (entry, file) = (&self.target.list.entries()[index], cursor.open(index)?);
        let old = file.metadata()?;
        // Another of its names may be outside.
        let is_kept = has_mode(entry, &old) || old.nlink() == 1 && dress(entry, &file).is_ok();
        if is_kept {
            unsynced.add(file, &old);
        }
        Ok(is_kept)
    }
}

/// Removes what copies that have crashed left in a folder.
fn sweep(target: Target<'_>, index: Folder, folder: &File) -> Result<()> {
    let mut running = HashMap::from([(target.claim.job, true)]);
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        target.pulse.beat()?;
        if let Some(job) = job_of(entry.file_name().to_bytes())
            && !*running.entry(job).or_insert_with(|| is_running(job, &target.path(index)))
        {
            // It may be another user's.
            _ = unlinkat(folder, entry.file_name(), AtFlags::empty());
        }
    }
    Ok(())
}
