//! An RDMA port that a node uses, and the regions registered with it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustix::thread::CapabilitySet;
use verbcast_verbs::raw::{self, Access};
use verbcast_verbs::{ConnectOptions, Device, Error, Library};

use super::alarms::Alarms;
use super::journal::Journal;
use crate::VerbsConfig;
use crate::connect::Poller;
use crate::memory::Hold;

/// The inode number that the kernel gives its first user namespace.
const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;

pub(crate) struct Nic {
    pub(crate) device: Device,
    pub(crate) connect: ConnectOptions,
    pub(super) alarms: Alarms,
    pub(crate) journal: Arc<Journal>,
    budget: Arc<Budget>,
}

/// One for all of a node's ports. Memory that is registered with two counts twice, as it does for
/// the kernel.
struct Budget {
    /// The bytes that buffers may still lock. The other half of the memlock limit is kept for
    /// rings and queues, without which a later link could not be made at all.
    lockable: AtomicU64,
    warned: AtomicBool,
}

/// A region's standing with one NIC. `None` means that the device refused it.
struct Registration {
    nic: Arc<Nic>,
    region: Option<raw::Region>,
}

/// The keys of a registered region.
#[derive(Clone, Copy)]
pub(super) struct Keys {
    pub(super) local: u32,
    pub(super) remote: u32,
}

impl Nic {
    /// Opens every usable port, fastest first. Unless RDMA is `forced`, the caller goes on
    /// without it, so a port that should have worked is logged here.
    pub(crate) fn open_all(
        config: &VerbsConfig,
        forced: bool,
        poller: &Arc<Poller>,
    ) -> Result<Vec<Arc<Self>>, String> {
        let library = config.library.clone().map_or_else(Library::system, Ok);
        let devices =
            library.and_then(|library| library.open_all(config.device.as_deref(), config.ib_port));
        let devices = devices.map_err(|error| {
            let has_none = matches!(error, Error::LibraryMissing { .. } | Error::NoDevices);
            if !forced && !has_none {
                tracing::warn!(target: crate::LOG, reason = %error, "using TCP between hosts, not RDMA");
            }
            error.to_string()
        })?;
        let limit = verbcast_verbs::memlock_limit().filter(|_| !may_pass_memlock_limit());
        let connect = ConnectOptions {
            gid_index: config.gid_index,
            service_level: config.service_level,
            traffic_class: config.traffic_class,
            pkey_index: config.pkey_index,
            ..ConnectOptions::default()
        };
        let lockable = limit.map_or(u64::MAX, |limit| limit / 2).into();
        let budget = Arc::new(Budget { lockable, warned: AtomicBool::new(false) });
        let nic = |device| {
            let journal = Arc::<Journal>::default();
            let alarms =
                Alarms::new(&device, poller, &journal).map_err(|error| error.to_string())?;
            Ok(Arc::new(Self {
                device,
                connect: connect.clone(),
                alarms,
                journal,
                budget: budget.clone(),
            }))
        };
        devices.into_iter().map(nic).collect()
    }

    /// What is wrong at this end, if anything, now that a request of this queue pair has failed.
    /// Its status alone would blame the peer, or nobody.
    pub(super) fn diagnose(&self, pair: u32) -> Option<String> {
        self.alarms.fault(pair).or_else(|| {
            let port = self.device.query_port();
            Some(port.and_then(|it| it.source_gids(self.device.name(), None)).err()?.to_string())
        })
    }

    /// The keys of the region that `hold` lies in, registering it the first time.
    pub(super) fn keys(self: &Arc<Self>, hold: &Hold) -> Option<Keys> {
        let region = hold.region()?;
        let keys = |region: &raw::Region| Keys { local: region.lkey(), remote: region.rkey() };
        let mut registrations = region.registrations.lock();
        let mut known = registrations.iter().filter_map(|any| any.downcast_ref::<Registration>());
        if let Some(known) = known.find(|known| Arc::ptr_eq(&known.nic, self)) {
            return known.region.as_ref().map(keys);
        }
        let (memory, len) = (&region.memory, region.memory.len as u64);
        if self
            .budget
            .lockable
            .try_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(len))
            .is_err()
        {
            self.warn(len, "buffers may lock half of the memlock limit; raise it with `ulimit -l`");
            return None;
        }
        // SAFETY: the registration keeps the memory alive. Peers are trusted to write only within
        // grants, whose loans give out no references.
        let registered = unsafe {
            raw::Region::register(
                &self.device,
                memory.start,
                memory.len,
                Access::RemoteWrite,
                memory.clone(),
            )
        };
        let registered = registered.map_err(|error| {
            self.budget.lockable.fetch_add(len, Ordering::Relaxed);
            self.warn(len, &error.to_string());
        });
        let found = registered.as_ref().ok().map(keys);
        registrations.push(Box::new(Registration { nic: self.clone(), region: registered.ok() }));
        found
    }

    fn warn(&self, bytes: u64, reason: &str) {
        if !self.budget.warned.swap(true, Ordering::Relaxed) {
            self.journal.warn(format!(
                "cannot register {bytes} bytes, so they are copied through the links' rings: {reason}"
            ));
        }
    }
}

/// The root of a rootless container has the capability too, and there the kernel ignores it.
fn may_pass_memlock_limit() -> bool {
    rustix::thread::capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && fs::metadata("/proc/self/ns/user").is_ok_and(|it| it.ino() == FIRST_USER_NAMESPACE)
}

impl Drop for Registration {
    fn drop(&mut self) {
        let len = self.region.take().map_or(0, |region| region.size());
        self.nic.budget.lockable.fetch_add(len as u64, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::{env, thread};

    use super::*;

    /// Runs itself again under a limit of one page: as it is, and as the root of a user namespace.
    #[test]
    fn the_memlock_limit_is_passed_only_where_the_kernel_allows_it() {
        const INSIDE: &str = "VERBCAST_TEST_MEMLOCK";
        if env::var_os(INSIDE).is_some() {
            let mut memory = vec![1u8; 1 << 20];
            // SAFETY: the range is the vector's, and locking changes none of it.
            let locked = unsafe { rustix::mm::mlock(memory.as_mut_ptr().cast(), memory.len()) };
            return assert_eq!(may_pass_memlock_limit(), locked.is_ok());
        }
        for wrapper in [&[][..], &["unshare", "--map-root-user"]] {
            let output = Command::new("prlimit")
                .arg("--memlock=4096")
                .args(wrapper)
                .arg(env::current_exe().unwrap())
                .args([thread::current().name().unwrap(), "--exact"])
                .env(INSIDE, "1")
                .output()
                .unwrap();
            assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
        }
    }
}
