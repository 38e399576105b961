//! Keys in files: the one that `verbcast key` writes, and the one that jobs on one host share.

use std::env;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::private::{self, OTHERS, cannot};
use crate::{Error, Key, NodeBuilder};

const MAX_FILE_BYTES: u64 = 4096;

/// What [`NodeBuilder::create_key_file`] has made or found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KeyFile {
    /// Where it is.
    pub path: PathBuf,
    /// The key in it.
    pub key: Key,
    /// Whether that call made it.
    pub is_new: bool,
}

impl NodeBuilder {
    /// Writes a new key to the [key file](Self::key_file), unless there is one, which is then
    /// checked.
    ///
    /// The file appears whole or not at all, so calls made at once end up with the same key.
    pub fn create_key_file(&self) -> Result<KeyFile, Error> {
        let path = self.clone().with_variables()?.key_file.or_else(default_path);
        let path = path.ok_or_else(|| {
            Error::Invalid("there is no home folder for the key; set VERBCAST_KEY_FILE".into())
        })?;
        let (key, is_new) = read_or_create(&path)?;
        Ok(KeyFile { path, key, is_new })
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
    Ok(read_or_create(&private::folder()?.join("key"))?.0)
}

fn default_path() -> Option<PathBuf> {
    let folder = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    Some(folder.or_else(|| Some(env::home_dir()?.join(".config")))?.join("verbcast/key"))
}

fn read(path: &Path) -> Result<Key, Error> {
    let read = || {
        let (file, mut bytes) = (File::open(path)?, Vec::new());
        (&file).take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        Ok((file.metadata()?.mode(), bytes))
    };
    let (mode, bytes) = read().map_err(cannot("read the key file", path))?;
    if mode & OTHERS != 0 {
        return Err(Error::Invalid(format!(
            "other users have access to the key file; run `chmod 600 {path:?}`"
        )));
    }
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::Invalid(format!(
            "{} holds no key: it has more than {MAX_FILE_BYTES} bytes; give the file that \
             `verbcast key` writes",
            path.display()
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
    match private::create(path, &key.to_hex()) {
        Ok(()) => Ok((key, true)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok((read(path)?, false)),
        Err(error) => Err(cannot("write the key file", path)(error)),
    }
}
