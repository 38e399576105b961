//! A folder of chunks.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use rustix::fs::{OFlags, fcntl_setfl};
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;
use verbcast::Frozen;

/// What `O_DIRECT` needs of addresses and lengths.
const SECTOR: usize = 4096;

#[derive(Clone)]
pub struct Disk(pub PathBuf);

impl Disk {
    pub fn path(&self, id: u64) -> PathBuf {
        self.0.join(id.to_string())
    }

    pub fn list(&self) -> io::Result<Vec<u64>> {
        let entries = fs::read_dir(&self.0)?.collect::<io::Result<Vec<_>>>()?;
        Ok(entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
    }

    pub async fn read(&self, id: u64) -> Result<Vec<u8>> {
        let path = self.path(id);
        Ok(spawn_blocking(|| fs::read(path)).await??)
    }

    /// Returns once the chunk would survive a crash.
    pub async fn store(&self, id: u64, chunk: Frozen) -> Result<()> {
        let disk = self.clone();
        Ok(spawn_blocking(move || disk.write_durably(id, &chunk)).await??)
    }

    fn write_durably(&self, id: u64, chunk: &[u8]) -> io::Result<()> {
        let mut file = NamedTempFile::new_in(&self.0)?;
        // Large buffers are page-aligned, so whole sectors go past the page cache, on a file system
        // that can do that. One that cannot may say so only at the write. The rest goes through it.
        let mut written = 0;
        if chunk.as_ptr().addr().is_multiple_of(SECTOR)
            && fcntl_setfl(&file, OFlags::DIRECT).is_ok()
        {
            match file.write(&chunk[..chunk.len() / SECTOR * SECTOR]) {
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                count => written = count?,
            }
            fcntl_setfl(&file, OFlags::empty())?;
        }
        file.write_all(&chunk[written..])?;
        file.as_file().sync_all()?;
        file.persist(self.path(id))?;
        File::open(&self.0)?.sync_all()
    }
}
