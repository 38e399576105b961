//! Keys in files: the one that `verbcast key` writes, and the one that jobs on one host share.

use std::env;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::{Error, Key, NodeBuilder};

/// The permission bits of the group and of everyone else.
const OTHERS: u32 = 0o077;
const MAX_FILE_BYTES: u64 = 4096;

impl NodeBuilder {
    /// Writes a new key to the [key file](Self::key_file), unless there is one, which is then
    /// checked. Returns the path, and whether this call made the file.
    ///
    /// The file appears whole or not at all, so calls made at once end up with the same key.
    pub fn create_key_file(&self) -> Result<(PathBuf, bool), Error> {
        let path = self.clone().with_variables()?.key_file.or_else(default_path);
        let path = path.ok_or_else(|| {
            Error::Invalid("there is no home folder for the key; set VERBCAST_KEY_FILE".into())
        })?;
        let (_, is_new) = read_or_create(&path)?;
        Ok((path, is_new))
    }

    /// The key that is set or in a file. Only the default file may be missing.
    pub(crate) fn find_key(&self) -> Result<Option<Key>, Error> {
        match (&self.key, &self.key_file) {
            (Some(key), _) => Ok(Some(key.clone())),
            (None, Some(path)) => read(path).map(Some),
            (None, None) => default_path().filter(|it| it.exists()).map(|it| read(&it)).transpose(),
        }
    }
}

pub(crate) fn no_key() -> Error {
    let file = default_path().unwrap_or_else(|| "~/.config/verbcast/key".into());
    Error::Invalid(format!(
        "there is no key; run `verbcast key`, which writes {}, and copy that file to each host \
         that lacks it, or give every member one key through VERBCAST_KEY or `NodeBuilder::key`",
        file.display()
    ))
}

/// A random key that only this user's processes on this host can read.
pub(super) fn local_key() -> Result<Key, Error> {
    let user = rustix::process::geteuid().as_raw();
    let folder = env::temp_dir().join(format!("verbcast-{user}"));
    let made = create_folder(&folder).and_then(|()| fs::symlink_metadata(&folder));
    let found = made.map_err(cannot("make a folder for the key at", &folder))?;
    if !found.is_dir() || found.uid() != user || found.mode() & OTHERS != 0 {
        return Err(Error::Invalid(format!(
            "{} is not a folder of this user alone, so it cannot hold a key; remove it, or run \
             `verbcast key`",
            folder.display()
        )));
    }
    Ok(read_or_create(&folder.join("key"))?.0)
}

fn default_path() -> Option<PathBuf> {
    let folder = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    Some(folder.or_else(|| Some(env::home_dir()?.join(".config")))?.join("verbcast/key"))
}

fn read(path: &Path) -> Result<Key, Error> {
    let read = || {
        let (file, mut bytes) = (File::open(path)?, Vec::new());
        (&file).take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
        Ok((file.metadata()?.mode(), bytes))
    };
    let (mode, bytes) = read().map_err(cannot("read the key file", path))?;
    if mode & OTHERS != 0 {
        return Err(Error::Invalid(format!(
            "other users have access to the key file; run `chmod 600 {path:?}`"
        )));
    }
    // This also drops a byte order mark, and the zeros of UTF-16.
    let digits = bytes.into_iter().filter(u8::is_ascii_graphic).map(char::from);
    digits.collect::<String>().parse().map_err(|error| {
        let path = path.display();
        Error::Invalid(format!("{path} holds no key: {error}; remove it and run `verbcast key`"))
    })
}

/// Also returns whether the key is new.
fn read_or_create(path: &Path) -> Result<(Key, bool), Error> {
    if path.exists() {
        return Ok((read(path)?, false));
    }
    let key = Key::generate()?;
    let create = || {
        let folder = path.parent().unwrap_or(path);
        create_folder(folder)?;
        let mut file = NamedTempFile::new_in(folder)?;
        writeln!(file, "{}", key.to_hex())?;
        file.as_file().sync_all()?;
        io::Result::Ok(file.persist_noclobber(path)?)
    };
    match create() {
        Ok(_) => Ok((key, true)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok((read(path)?, false)),
        Err(error) => Err(cannot("write the key file", path)(error)),
    }
}

fn create_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn cannot(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::System(format!("cannot {action} {}: {error}", path.display()))
}
