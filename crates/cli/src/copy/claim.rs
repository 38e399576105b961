//! A job's claim on the folder that it copies to: a locked file there, named after the job.
//!
//! Only one member can make it, so members that share a host or a file system have one writer. Its
//! lock tells the unfinished files of a running copy from those that a crash has left.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Mode, OFlags, openat, unlinkat};
use rustix::io::Errno;

use super::list::scratch_name;
use super::target::TO_READ;

pub struct Claim {
    /// As it was typed, for messages.
    pub path: PathBuf,
    pub root: File,
    pub job: u64,
    _lock: File,
}

impl Claim {
    /// Makes the folder if need be. `None` means that another member has it.
    pub fn stake(path: &Path, job: u64) -> Result<Option<Self>> {
        let stake = || -> io::Result<_> {
            make_durably(&std::path::absolute(path)?)?;
            let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
            let root = File::from(rustix::fs::open(path, flags, Mode::empty())?);
            let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
            let lock = match openat(&root, scratch_name(job, None), flags, 0o644.into()) {
                Err(Errno::EXIST) => return Ok(None),
                lock => File::from(lock?),
            };
            // Where there are no locks, `is_running` takes every claim to be held.
            _ = lock.lock();
            Ok(Some(Self { path: path.into(), root, job, _lock: lock }))
        };
        stake().with_context(|| format!("cannot write to {path:?}"))
    }

    /// Ends the claim, and makes the folder's entries durable.
    pub fn release(self) -> Result<()> {
        self.remove();
        self.root.sync_all().with_context(|| format!("cannot sync {:?}", self.path))
    }

    fn remove(&self) {
        _ = unlinkat(&self.root, scratch_name(self.job, None), AtFlags::empty());
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.remove();
    }
}

fn make_durably(path: &Path) -> io::Result<()> {
    let missing = path.ancestors().take_while(|it| !it.exists()).count();
    fs::create_dir_all(path)?;
    path.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
}

/// Whether `job` may still be writing in `folder`. Its claim is then there or above.
pub fn is_running(job: u64, folder: &Path) -> bool {
    let is_held = |folder: &Path| match rustix::fs::open(
        folder.join(scratch_name(job, None)),
        TO_READ,
        Mode::empty(),
    ) {
        Ok(claim) => File::from(claim).try_lock_shared().is_err(),
        Err(error) => error != Errno::NOENT,
    };
    fs::canonicalize(folder).map_or(true, |folder| folder.ancestors().any(is_held))
}
