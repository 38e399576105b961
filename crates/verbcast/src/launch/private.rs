//! Files that no other user can read or plant.

use std::env;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::Error;

/// The permission bits of the group and of everyone else.
pub(super) const OTHERS: u32 = 0o077;

/// This user's folder for what the processes on this host share.
pub(super) fn folder() -> Result<PathBuf, Error> {
    let user = rustix::process::geteuid().as_raw();
    let folder = env::temp_dir().join(format!("verbcast-{user}"));
    let made = create_folder(&folder).and_then(|()| fs::symlink_metadata(&folder));
    let found = made.map_err(cannot("make the folder", &folder))?;
    if !found.is_dir() || found.uid() != user || found.mode() & OTHERS != 0 {
        return Err(Error::Invalid(format!(
            "{} is not a folder of this user alone; remove it, or set TMPDIR",
            folder.display()
        )));
    }
    Ok(folder)
}

/// Makes a file of one line, whole or not at all. It fails if there is one.
pub(super) fn create(path: &Path, line: &str) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    create_folder(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    writeln!(file, "{line}")?;
    file.as_file().sync_all()?;
    Ok(file.persist_noclobber(path).map(drop)?)
}

fn create_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// For `map_err`.
pub(super) fn cannot(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::System(format!("cannot {action} {}: {error}", path.display()))
}
