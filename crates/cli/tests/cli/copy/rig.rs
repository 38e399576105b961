//! A folder to copy in, members with faults, and the comparison of trees.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::job::Job;
use crate::{command, finish, start};

/// Longer than the stream's window, so that a member that stops holds the others up.
pub const LARGE: usize = 45_000_001;

pub struct Rig {
    folder: TempDir,
    job: Job,
}

/// Each entry's mode, time and checksum.
pub type Tree = BTreeMap<PathBuf, (u32, [i64; 2], blake3::Hash)>;

impl Rig {
    pub fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), job: Job::new() }
    }

    /// With `data/a`, `data/big` and `data/z`, which are sent in that order.
    pub fn with_large_file() -> Self {
        let rig = Self::new();
        for (name, len) in [("data/a", 10), ("data/big", LARGE), ("data/z", 10)] {
            rig.write(name, len);
        }
        rig
    }

    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(path)
    }

    /// Writes bytes that follow from the path.
    pub fn write(&self, path: impl AsRef<Path>, len: usize) {
        let seed = blake3::hash(path.as_ref().as_os_str().as_encoded_bytes());
        let (path, mut bytes) = (self.path(path), vec![0; len]);
        fastrand::Rng::with_seed(seed.as_bytes().iter().map(|&it| u64::from(it)).sum())
            .fill(&mut bytes);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    pub fn write_all<const N: usize>(&self, paths: [&str; N], len: usize) {
        paths.into_iter().for_each(|path| self.write(path, len));
    }

    pub fn shell(&self, script: &str) {
        finish(start(Command::new("sh").args(["-ec", script]).current_dir(self.path(""))), 0);
    }

    /// The command, after the words of `wrapper`, which a shell reads.
    pub fn command(&self, wrapper: &str, args: &str) -> Command {
        let inner = command(&format!("copy {args}"));
        let mut outer = Command::new("sh");
        outer.args(["-c", &format!("exec {wrapper} \"$@\""), "sh"]);
        outer.arg(inner.get_program()).args(inner.get_args()).current_dir(self.path(""));
        outer
    }

    #[track_caller]
    pub fn copy(&self, args: &str, status: i32) -> (String, String) {
        finish(start(&mut self.command("", args)), status)
    }

    /// Starts a member under each wrapper. `RANK` in `args` stands for its rank.
    pub fn start<const N: usize>(&self, wrappers: [&str; N], args: &str) -> [Child; N] {
        std::array::from_fn(|rank| {
            let args = format!("{args} --rank RANK --size {N} --rendezvous {}", self.job.address);
            let mut command =
                self.command(wrappers[rank], &args.replace("RANK", &rank.to_string()));
            start(command.env("VERBCAST_KEY", &self.job.key))
        })
    }

    /// Waits until [`strace`] has stopped a member.
    pub fn await_stop(&self) {
        let log = || fs::read_to_string(self.path("trace")).unwrap_or_default();
        eventually(|| log().contains("stopped by SIGSTOP"));
    }

    pub fn tree(&self, path: &str) -> Tree {
        let (top, mut tree) = (self.path(path), Tree::new());
        let mut open = vec![top.clone()];
        while let Some(path) = open.pop() {
            let it = fs::symlink_metadata(&path).unwrap();
            let contents = if it.is_dir() {
                open.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
                Vec::new()
            } else if it.is_symlink() {
                fs::read_link(&path).unwrap().into_os_string().into_vec()
            } else {
                fs::read(&path).unwrap()
            };
            let facts = (it.mode(), [it.mtime(), it.mtime_nsec()], blake3::hash(&contents));
            tree.insert(path.strip_prefix(&top).unwrap().into(), facts);
        }
        tree
    }

    /// The paths beneath a folder, in order.
    pub fn names(&self, path: &str) -> Vec<String> {
        self.tree(path).keys().skip(1).map(|it| it.to_string_lossy().into()).collect()
    }

    /// Each of these folders has `data` as it is, and nothing else.
    #[track_caller]
    pub fn assert_copied(&self, folders: &[&str]) {
        let source = self.tree("data");
        for folder in folders {
            assert_eq!(self.tree(&format!("{folder}/data")), source, "{folder}");
            assert_eq!(fs::read_dir(self.path(folder)).unwrap().count(), 1, "{folder}");
        }
    }
}

/// Each member's stderr. All must end with `status`.
pub fn finish_all<const N: usize>(members: [Child; N], status: i32) -> [String; N] {
    members.map(|member| finish(member, status).1)
}

/// A wrapper that logs to `trace` and leaves the member its process ID.
pub fn strace(options: &str) -> String {
    format!("strace --daemonize=pgroup --follow-forks --output=trace {options}")
}

/// A wrapper that signals a writer when it has written the first piece of a large file.
pub fn midway(signal: &str) -> String {
    strace(&format!("-e trace=/fadvise -e inject=/fadvise:signal={signal}:when=1"))
}

#[track_caller]
pub fn eventually(mut is_true: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_true() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} in {text}");
}
