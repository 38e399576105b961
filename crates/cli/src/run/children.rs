//! This process's children, among them those whose own parents have ended.

use std::{fs, io};

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, kill_process, set_child_subreaper,
    waitid, waitpid,
};

/// While it lives, descendants that lose their parent become children of this process. When it
/// is dropped, it kills every child that has come since, and all that descend from them.
pub struct Orphans {
    /// A shell may leave children of its own to the program that it runs, as in `> >(tee log)`.
    earlier: Vec<Pid>,
}

impl Orphans {
    pub fn adopt() -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        Ok(Self { earlier: children().collect() })
    }
}

impl Drop for Orphans {
    fn drop(&mut self) {
        loop {
            let killed: Vec<_> = children()
                .filter(|child| !self.earlier.contains(child))
                .filter(|&child| kill_process(child, Signal::KILL).is_ok())
                .collect();
            if killed.is_empty() {
                return;
            }
            killed.into_iter().for_each(|child| _ = waitpid(Some(child), WaitOptions::empty()));
        }
    }
}

/// The children that have not been waited for. Their ids cannot pass to another process.
pub fn children() -> impl Iterator<Item = Pid> {
    let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?))
        .filter(move |&process| waitid(WaitId::Pid(process), look).is_ok())
}
