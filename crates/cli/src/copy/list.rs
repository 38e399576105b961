//! The list of what is copied. The fuzz crate includes this file, so it uses nothing else of this one.

use std::ffi::OsStr;
use std::iter;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub const MAX_ENTRIES: usize = 1 << 24;
pub const MAX_LIST_BYTES: usize = 1 << 30;
const MAX_NAME_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 4095;
const SCRATCH: &str = ".verbcast-";

/// A folder, by its entry's index. `None` is the one that all is copied to.
pub type Folder = Option<usize>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub folder: Folder,
    pub name: Vec<u8>,
    pub kind: Kind,
    pub mode: u32,
    pub user: u32,
    pub group: u32,
    pub accessed: Time,
    pub modified: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Folder,
    File { len: u64 },
    Link { target: Vec<u8> },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

/// Entries in order of folder and name, each after its folder. An entry has no path but one name in
/// a listed folder, so it can neither climb out nor pass through a listed link.
#[derive(Debug, Default)]
pub struct List {
    entries: Vec<Entry>,
    path_bytes: Vec<u16>,
    file_bytes: u64,
}

impl List {
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The index and length of each regular file.
    pub fn files(&self) -> impl Iterator<Item = (usize, u64)> {
        self.entries.iter().enumerate().filter_map(|(index, entry)| match entry.kind {
            Kind::File { len } => Some((index, len)),
            _ => None,
        })
    }

    /// The indices from the top down to `index`.
    pub fn descent(&self, index: Folder) -> Vec<usize> {
        let mut all: Vec<_> = iter::successors(index, |&it| self.entries[it].folder).collect();
        all.reverse();
        all
    }

    pub fn name(&self, index: usize) -> &OsStr {
        OsStr::from_bytes(&self.entries[index].name)
    }

    pub fn path(&self, index: Folder) -> PathBuf {
        self.descent(index).into_iter().map(|it| self.name(it)).collect()
    }

    pub fn push(&mut self, entry: Entry) -> Result<()> {
        let Entry { folder, name, kind, mode, accessed, modified, .. } = &entry;
        let is_text =
            |text: &[u8], most| (1..=most).contains(&text.len()) && !text.contains(&b'\0');
        ensure!(
            self.entries.len() < MAX_ENTRIES,
            "there are more than {MAX_ENTRIES} files, folders and links; copy them in parts"
        );
        ensure!(
            is_text(name, MAX_NAME_BYTES)
                && !name.contains(&b'/')
                && !matches!(&name[..], b"." | b"..")
                && job_of(name).is_none(),
            "that is no name for a file"
        );
        ensure!(
            self.entries.last().is_none_or(|last| (last.folder, &last.name) < (*folder, name)),
            "a name is repeated or out of order"
        );
        let above = match folder.map(|index| (index, self.entries.get(index))) {
            None => 0,
            Some((index, Some(Entry { kind: Kind::Folder, .. }))) => self.path_bytes[index] + 1,
            Some(_) => anyhow::bail!("an entry is not in a folder"),
        };
        let path_bytes = above + name.len() as u16;
        ensure!(
            usize::from(path_bytes) <= MAX_PATH_BYTES,
            "its path has more than {MAX_PATH_BYTES} bytes"
        );
        ensure!(
            *mode <= 0o7777 && accessed.nanos.max(modified.nanos) < 1_000_000_000,
            "a mode or time is impossible"
        );
        match kind {
            Kind::Folder => {}
            Kind::File { len } => {
                let sum = self.file_bytes.checked_add(*len).filter(|&it| it < 1 << 63);
                self.file_bytes = sum.context("the files have more than 8 EiB")?;
            }
            Kind::Link { target } => ensure!(is_text(target, MAX_PATH_BYTES), "a link is broken"),
        }
        self.path_bytes.push(path_bytes);
        self.entries.push(entry);
        Ok(())
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.entries.iter().try_for_each(|entry| postcard::to_extend(entry, &mut bytes))?;
        ensure!(bytes.len() <= MAX_LIST_BYTES, "the names take over 1 GiB; copy them in parts");
        Ok(bytes)
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Self> {
        let mut list = Self::default();
        while !bytes.is_empty() {
            let entry;
            (entry, bytes) = postcard::take_from_bytes(bytes)?;
            list.push(entry)?;
        }
        Ok(list)
    }
}

/// The name of a job's claim on a folder, or of an entry while the job writes it.
pub fn scratch_name(job: u64, index: Option<usize>) -> String {
    format!("{SCRATCH}{job:016x}{}", index.map_or(String::new(), |index| format!("-{index}")))
}

/// The job whose [`scratch_name`] this is.
pub fn job_of(name: &[u8]) -> Option<u64> {
    let rest = str::from_utf8(name.strip_prefix(SCRATCH.as_bytes())?).ok()?;
    let (job, index) = rest.split_once('-').map_or((rest, None), |it| (it.0, it.1.parse().ok()));
    u64::from_str_radix(job, 16).ok().filter(|&job| scratch_name(job, index).as_bytes() == name)
}
