//! The way to the entries beneath the claimed folder: by descriptor, name by name, and through no
//! link. So nothing that is sent or already there leads outside.

use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, Timespec, Timestamps, futimens, openat};

use super::claim::Claim;
use super::list::{Entry, Folder, Kind, List, Time, scratch_name};
use super::pulse::Pulse;

/// Opening follows no link, and does not hang on a pipe that has taken a file's place.
pub const TO_READ: OFlags =
    OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub claim: &'a Claim,
    pub list: &'a List,
    pub pulse: &'a Pulse,
}

/// Keeps the last folder open, since the list has each folder's entries together.
pub struct Cursor<'a> {
    target: Target<'a>,
    open: Option<(usize, File)>,
}

impl<'a> Target<'a> {
    pub fn cursor(self) -> Cursor<'a> {
        Cursor { target: self, open: None }
    }

    pub fn path(self, index: Folder) -> PathBuf {
        self.claim.path.join(self.list.path(index))
    }

    pub fn scratch_name(self, index: usize) -> String {
        scratch_name(self.claim.job, Some(index))
    }

    /// Does a step of the work on an entry, and names the entry if that fails.
    pub fn at<T>(self, index: usize, step: impl FnOnce() -> Result<T>) -> Result<T> {
        self.pulse.beat()?;
        step().with_context(|| format!("cannot write {:?}", self.path(Some(index))))
    }
}

impl Cursor<'_> {
    pub fn folder(&mut self, folder: Folder) -> io::Result<&File> {
        let Target { claim, list, .. } = self.target;
        if self.open.as_ref().map(|it| it.0) != folder {
            self.open = None;
            for index in list.descent(folder) {
                let above = self.open.as_ref().map_or(&claim.root, |it| &it.1);
                let flags = TO_READ | OFlags::DIRECTORY;
                self.open =
                    Some((index, openat(above, list.name(index), flags, Mode::empty())?.into()));
            }
        }
        Ok(self.open.as_ref().map_or(&claim.root, |it| &it.1))
    }

    /// The folder that an entry is in.
    pub fn around(&mut self, index: usize) -> io::Result<&File> {
        self.folder(self.target.list.entries()[index].folder)
    }

    pub fn open(&mut self, index: usize) -> io::Result<File> {
        let name = self.target.list.name(index);
        Ok(openat(self.around(index)?, name, TO_READ, Mode::empty())?.into())
    }
}

/// Owners are not copied, and a program must not come to run as another user or group.
pub fn mode_for(entry: &Entry, copy: &Metadata) -> u32 {
    let unless = |is_same, bit| if is_same || entry.kind == Kind::Folder { 0 } else { bit };
    let dropped =
        unless(copy.uid() == entry.user, 0o4000) | unless(copy.gid() == entry.group, 0o2000);
    entry.mode & !dropped
}

pub fn has_mode(entry: &Entry, copy: &Metadata) -> bool {
    copy.mode() & 0o7777 == mode_for(entry, copy)
}

/// Whether that is the entry's time, as far as a file system with coarser times can keep it.
pub fn has_time(entry: &Entry, seconds: i64, nanos: i64) -> bool {
    let wanted = i64::from(entry.modified.nanos);
    seconds == entry.modified.seconds
        && [1, 100, 1000, 1_000_000_000].iter().any(|step| nanos == wanted - wanted % step)
}

pub fn times(entry: &Entry) -> Timestamps {
    let spec = |time: Time| Timespec { tv_sec: time.seconds, tv_nsec: time.nanos.into() };
    Timestamps { last_access: spec(entry.accessed), last_modification: spec(entry.modified) }
}

pub fn set_mode(file: &File, mode: u32) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode))
}

/// Gives `file` the entry's mode and times, unless it has them.
pub fn dress(entry: &Entry, file: &File) -> io::Result<Metadata> {
    let now = file.metadata()?;
    if !has_mode(entry, &now) {
        set_mode(file, mode_for(entry, &now))?;
    }
    if !has_time(entry, now.mtime(), now.mtime_nsec()) {
        futimens(file, &times(entry))?;
    }
    Ok(now)
}
