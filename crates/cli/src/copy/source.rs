//! Rank 0's files: listing them, and reading them while they stay as they were listed.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Mode;

use super::list::{Entry, Folder, Kind, List, Time, job_of};
use super::pulse::Pulse;
use super::target::TO_READ;

#[derive(Default)]
pub struct Source {
    pub list: List,
    /// Where the entries at the top are, which come first.
    tops: Vec<PathBuf>,
    stamps: Vec<Stamp>,
}

/// What differs once a file has been written or replaced.
#[derive(PartialEq)]
struct Stamp([u64; 3], [i64; 4]);

impl Stamp {
    fn of(it: &Metadata) -> Self {
        let times = [it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()];
        Self([it.dev(), it.ino(), it.len()], times)
    }
}

pub fn look_at(path: &Path) -> Result<Metadata> {
    fs::symlink_metadata(path).with_context(|| format!("cannot read {path:?}"))
}

/// The names and paths in a folder, without what any copy has not finished.
fn contents(folder: &Path, job: u64) -> Result<Vec<(OsString, PathBuf)>> {
    let all = fs::read_dir(folder).and_then(|it| it.collect::<io::Result<Vec<_>>>());
    let all = all.with_context(|| format!("cannot read {folder:?}"))?;
    let mut all: Vec<_> = all.into_iter().map(|it| (it.file_name(), it.path())).collect();
    ensure!(
        all.iter().all(|(name, _)| job_of(name.as_bytes()) != Some(job)),
        "{folder:?} is being copied to, and lies within a source; choose another --to"
    );
    all.retain(|(name, _)| job_of(name.as_bytes()).is_none());
    all.sort_unstable();
    Ok(all)
}

impl Source {
    pub fn walk(paths: &[PathBuf], job: u64, pulse: &Pulse) -> Result<Self> {
        let mut tops = Vec::new();
        for path in paths {
            // `file_name` overlooks a last dot.
            let last =
                path.as_os_str().as_bytes().rsplit(|&it| it == b'/').find(|it| !it.is_empty());
            match path.file_name().filter(|_| last != Some(b".")) {
                Some(name) => tops.push((name.to_owned(), path.clone())),
                None => tops.extend(contents(path, job)?),
            }
        }
        tops.sort();
        let mut this = Self::default();
        for (name, path) in tops {
            let metadata = look_at(&path)?;
            if let Some(last) = this.tops.len().checked_sub(1)
                && this.list.name(last) == name
            {
                ensure!(
                    this.stamps[last] == Stamp::of(&metadata),
                    "{:?} and {path:?} would both become {name:?}; copy them to different folders",
                    this.tops[last]
                );
                continue;
            }
            this.add(None, name, &path, &metadata)?;
            this.tops.push(path);
        }
        let mut index = 0;
        while let Some(entry) = this.list.entries().get(index) {
            if entry.kind == Kind::Folder {
                for (name, path) in contents(&this.path(index), job)? {
                    pulse.beat()?;
                    this.add(Some(index), name, &path, &look_at(&path)?)?;
                }
            }
            pulse.beat()?;
            index += 1;
        }
        Ok(this)
    }

    fn add(&mut self, folder: Folder, name: OsString, path: &Path, it: &Metadata) -> Result<()> {
        let kind = if it.is_dir() {
            Kind::Folder
        } else if it.is_file() {
            Kind::File { len: it.len() }
        } else if it.is_symlink() {
            let target = fs::read_link(path).with_context(|| format!("cannot read {path:?}"))?;
            Kind::Link { target: target.into_os_string().into_vec() }
        } else {
            bail!("{path:?} is a device, pipe or socket, which cannot be copied; leave it out")
        };
        let entry = Entry {
            folder,
            name: name.into_vec(),
            kind,
            mode: it.mode() & 0o7777,
            user: it.uid(),
            group: it.gid(),
            accessed: Time { seconds: it.atime(), nanos: it.atime_nsec() as u32 },
            modified: Time { seconds: it.mtime(), nanos: it.mtime_nsec() as u32 },
        };
        self.list.push(entry).with_context(|| format!("cannot copy {path:?}"))?;
        self.stamps.push(Stamp::of(it));
        Ok(())
    }

    fn path(&self, index: usize) -> PathBuf {
        let descent = self.list.descent(Some(index));
        let mut path = self.tops[descent[0]].clone();
        path.extend(descent[1..].iter().map(|&it| self.list.name(it)));
        path
    }

    pub fn open(&self, index: usize) -> Result<Reading<'_>> {
        let path = self.path(index);
        let file = rustix::fs::open(&path, TO_READ, Mode::empty());
        let file = file.with_context(|| format!("cannot read {path:?}"))?.into();
        let reading = Reading { file, path, stamp: &self.stamps[index], sum: Default::default() };
        reading.check(reading.file.metadata())?;
        Ok(reading)
    }
}

pub struct Reading<'a> {
    file: File,
    path: PathBuf,
    stamp: &'a Stamp,
    sum: blake3::Hasher,
}

impl Reading<'_> {
    /// Fills `bytes` with the file's next.
    pub fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        // In pieces that are still in the cache when they are summed.
        for piece in bytes.chunks_mut(256 << 10) {
            match self.file.read_exact(piece) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => bail!(self.changed()),
                result => result.with_context(|| format!("cannot read {:?}", self.path))?,
            }
            self.sum.update(piece);
        }
        Ok(())
    }

    /// The checksum, if what has been read is all of the file that was listed.
    pub fn finish(mut self) -> Result<blake3::Hash> {
        // The length of a file in /proc, for one, says nothing.
        let more = self.file.read(&mut [0]).with_context(|| format!("cannot read {:?}", self.path));
        ensure!(more? == 0, self.changed());
        self.check(fs::symlink_metadata(&self.path))?;
        Ok(self.sum.finalize())
    }

    fn check(&self, now: io::Result<Metadata>) -> Result<()> {
        ensure!(now.is_ok_and(|now| Stamp::of(&now) == *self.stamp), self.changed());
        Ok(())
    }

    fn changed(&self) -> String {
        format!("{:?} changed or vanished during the copy; run it again", self.path)
    }
}
