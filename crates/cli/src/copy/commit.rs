//! Making files durable, and only then giving them their names.

use std::collections::{HashMap, VecDeque};
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, renameat, syncfs, unlinkat};

use super::target::Target;

/// Up to this many files are synced one by one, which leaves other programs' data alone. For more,
/// one `syncfs` is far quicker.
const FEW: usize = 32;

/// Files and folders that may not be on disk yet.
#[derive(Default)]
pub struct Unsynced {
    /// The first on each file system. `syncfs` reports errors since its descriptor was opened.
    first: HashMap<u64, File>,
    others: Vec<File>,
    are_many: bool,
}

impl Unsynced {
    pub fn add(&mut self, file: File, metadata: &Metadata) {
        self.are_many |= self.others.len() + 1 == FEW;
        match self.first.get(&metadata.dev()) {
            None => _ = self.first.insert(metadata.dev(), file),
            Some(_) if self.are_many => self.others.clear(),
            Some(_) => self.others.push(file),
        }
    }

    pub fn sync(&self, target: Target<'_>) -> Result<()> {
        for file in self.first.values().chain(&self.others) {
            target.pulse.beat()?;
            let synced = if self.are_many { syncfs(file) } else { rustix::fs::fsync(file) };
            synced.with_context(|| format!("cannot sync {:?}", target.claim.path))?;
        }
        Ok(())
    }
}

/// Entries under their scratch names. Dropping it removes those that have not been committed.
pub struct Batch<'a> {
    target: Target<'a>,
    pub entries: VecDeque<usize>,
    pub unsynced: Unsynced,
}

impl<'a> Batch<'a> {
    pub fn new(target: Target<'a>) -> Self {
        Self { target, entries: VecDeque::new(), unsynced: Unsynced::default() }
    }

    pub fn commit(mut self) -> Result<()> {
        let (target, mut cursor) = (self.target, self.target.cursor());
        self.unsynced.sync(target)?;
        while let Some(&index) = self.entries.front() {
            target.at(index, || {
                let folder = cursor.around(index)?;
                Ok(renameat(folder, target.scratch_name(index), folder, target.list.name(index))?)
            })?;
            self.entries.pop_front();
        }
        Ok(())
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        discard(self.target, self.entries.drain(..));
    }
}

/// Removes entries under their scratch names. The next copy removes any that this cannot.
pub fn discard(target: Target<'_>, entries: impl IntoIterator<Item = usize>) {
    let mut cursor = target.cursor();
    for index in entries {
        if let Ok(folder) = cursor.around(index) {
            _ = unlinkat(folder, target.scratch_name(index), AtFlags::empty());
        }
    }
}
