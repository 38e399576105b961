//! Finding devices, and choosing a port.

use std::ffi::CStr;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fmt, io};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::sys::{self, Provider, Table};
use crate::{Device, Error, PortInfo, Result};

/// The bytes that this process may lock in memory (`ulimit -l`), or `None` if there is no limit.
pub fn memlock_limit() -> Option<u64> {
    rustix::process::getrlimit(rustix::process::Resource::Memlock).current
}

/// A device at the time it was listed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The kernel's name for it, such as `mlx5_0`.
    pub name: String,
    /// Its ports, as far as they could be queried.
    pub ports: Vec<PortInfo>,
    /// Why none of its ports can be used and what to do about it, if that is so.
    pub problem: Option<String>,
}

/// A loaded verbs library, from which devices are listed and opened. Clones share it.
#[derive(Clone)]
pub struct Library {
    provider: Arc<dyn Provider>,
    registered_bytes: Arc<AtomicU64>,
}

impl Library {
    /// Loads the host's `libibverbs.so.1`.
    pub fn system() -> Result<Self> {
        Ok(Self::new(Arc::new(sys::System::load("libibverbs.so.1")?)))
    }

    pub(crate) fn new(provider: Arc<dyn Provider>) -> Self {
        Self { provider, registered_bytes: Arc::default() }
    }

    /// Describes every device, usable or not. Fails with [`Error::NoDevices`] if there is none.
    pub fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let describe = |(name, context): Found| {
            let (ports, problem) = match context {
                Ok(context) => (
                    context.port_numbers().filter_map(|port| context.port(port).ok()).collect(),
                    usable_ports([Ok(context)], None).err(),
                ),
                Err(error) => (Vec::new(), Some(error)),
            };
            DeviceInfo { name, ports, problem: problem.map(|error| error.to_string()) }
        };
        Ok(self.find(None)?.into_iter().map(describe).collect())
    }

    /// Opens the fastest usable port among those with this device name and this port number.
    ///
    /// With neither, that is the best port of the host. Among equals it is the first listed.
    pub fn open(&self, device: Option<&str>, port: Option<u8>) -> Result<Device> {
        let best = self.prepare(device, port)?.remove(0);
        self.claim(best)
    }

    /// Opens every port that [`open`](Self::open) chooses from, fastest first. There is at least one.
    pub fn open_all(&self, device: Option<&str>, port: Option<u8>) -> Result<Vec<Device>> {
        self.prepare(device, port)?.into_iter().map(|port| self.claim(port)).collect()
    }

    /// Gives a port a context of its own: an event goes to only one of a context's readers.
    fn claim(&self, (context, port): (Arc<Context>, u8)) -> Result<Device> {
        match Arc::try_unwrap(context) {
            Ok(context) => Device::new(context, port),
            Err(shared) => self.open(Some(shared.name()), Some(port)),
        }
    }

    fn prepare(&self, device: Option<&str>, port: Option<u8>) -> Result<Vec<(Arc<Context>, u8)>> {
        let ports = usable_ports(self.find(device)?.into_iter().map(|(_, context)| context), port)?;
        if self.provider.is_fork_initialized() == sys::IBV_FORK_DISABLED {
            // Without this, a child's copy-on-write would take pages from under the device. It
            // fails only if other code has already registered memory, when it is too late to help.
            self.provider.fork_init();
        }
        Ok(ports)
    }

    /// Opens the device of this name, or all of them.
    fn find(&self, wanted: Option<&str>) -> Result<Vec<Found>> {
        let list = match sys::created(self.provider.get_device_list()) {
            Ok(list) => list,
            // The kernel has no RDMA support.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOSYS) => {
                return Err(Error::NoDevices);
            }
            Err(error) => return Err(Error::os("ibv_get_device_list")(error)),
        };
        let (mut found, mut others) = (Vec::new(), Vec::new());
        // SAFETY: the list ends with a null. Its devices, whose names are C strings, are valid
        // until it is freed, and those that were opened remain so.
        unsafe {
            for device in (0..).map_while(|index| NonNull::new(list.add(index).read())) {
                let name = CStr::from_ptr(device.as_ref().name.as_ptr());
                let name = name.to_string_lossy().into_owned();
                if wanted.is_none_or(|wanted| wanted == name) {
                    found.push((name.clone(), Context::open(self, device, name).map(Arc::new)));
                } else {
                    others.push(name);
                }
            }
            (self.table().free_device_list)(list.as_ptr());
        }
        match wanted {
            _ if !found.is_empty() => Ok(found),
            Some(name) if !others.is_empty() => {
                Err(Error::UnknownDevice { name: name.into(), available: others })
            }
            _ => Err(Error::NoDevices),
        }
    }

    pub(crate) fn table(&self) -> &Table {
        self.provider.table()
    }

    pub(crate) fn registered_bytes(&self) -> &AtomicU64 {
        &self.registered_bytes
    }

    /// Explains the failure of a call that locks about `needed` bytes.
    pub(crate) fn locking_error(&self, call: &'static str, needed: u64, error: io::Error) -> Error {
        match (Errno::from_io_error(&error), self.provider.memlock_limit()) {
            (Some(Errno::NOMEM), Some(limit)) | (Some(Errno::PERM), Some(limit @ 0)) => {
                let locked = self.registered_bytes.load(Relaxed);
                Error::MemoryLock { call, limit, needed, locked }
            }
            _ => Error::Os { call, error },
        }
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Library").finish_non_exhaustive()
    }
}

/// A device's name, and the outcome of opening it.
type Found = (String, Result<Arc<Context>>);

/// At least one, fastest first.
fn usable_ports(
    contexts: impl IntoIterator<Item = Result<Arc<Context>>>,
    wanted: Option<u8>,
) -> Result<Vec<(Arc<Context>, u8)>> {
    let (mut usable, mut problems) = (Vec::new(), Vec::new());
    for context in contexts {
        let context = match context.and_then(|c| c.check_supported().map(|()| c)) {
            Ok(context) => context,
            Err(problem) => {
                problems.push(problem);
                continue;
            }
        };
        for number in wanted.map_or(context.port_numbers(), |port| port..=port) {
            let rate = context.port(number).and_then(|port| {
                port.source_gid(context.name(), None)?;
                Ok(port.rate_mbit_s)
            });
            match rate {
                Ok(rate) => usable.push((rate, Arc::clone(&context), number)),
                Err(problem) => problems.push(problem),
            }
        }
    }
    usable.sort_by_key(|(rate, ..)| std::cmp::Reverse(*rate));
    match (usable.len(), problems.len()) {
        (0, 1) => Err(problems.remove(0)),
        (0, _) => Err(Error::NoUsablePort(problems)),
        _ => Ok(usable.into_iter().map(|(_, context, port)| (context, port)).collect()),
    }
}
