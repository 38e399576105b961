//! An open `ibv_context`, and the queries on it.

use std::io;
use std::ops::RangeInclusive;
use std::ptr::NonNull;

use rustix::io::Errno;

use crate::sys::{self, Table};
use crate::{Error, Gid, GidEntry, GidKind, Library, PortInfo, Result};

const AMAZON_VENDOR_ID: u32 = 0x1d0f;
const SOFT_ROCE_VENDOR_ID: u32 = 0xff_ffff;
/// The most GID entries that one query of the kernel can return.
const MAX_GID_ENTRIES: usize = u16::MAX as usize / size_of::<sys::ibv_gid_entry>();

pub(crate) struct Context {
    raw: NonNull<sys::ibv_context>,
    name: String,
    transport: sys::ibv_transport_type,
    pub limits: sys::ibv_device_attr,
    pub library: Library,
}

// SAFETY: verbs objects may be used from any thread, and from several at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// # Safety
    /// `device` is in a list of `library`'s that has not been freed.
    pub unsafe fn open(
        library: &Library,
        device: NonNull<sys::ibv_device>,
        name: String,
    ) -> Result<Self> {
        let table = library.table();
        // SAFETY: the caller vouches for the device, and the context is used once it is open.
        unsafe {
            let mut context = Self {
                raw: sys::created((table.open_device)(device.as_ptr()))
                    .map_err(Error::os("opening the device's file under /dev/infiniband"))?,
                name,
                transport: device.as_ref().transport_type,
                limits: Default::default(),
                library: library.clone(),
            };
            sys::check((table.query_device)(context.as_ptr(), &mut context.limits))
                .map_err(Error::os("ibv_query_device"))?;
            Ok(context)
        }
    }

    pub fn as_ptr(&self) -> *mut sys::ibv_context {
        self.raw.as_ptr()
    }

    pub fn table(&self) -> &Table {
        self.library.table()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_software(&self) -> bool {
        self.limits.vendor_id == SOFT_ROCE_VENDOR_ID
    }

    pub fn check_supported(&self) -> Result<()> {
        let reason = match self.transport {
            _ if self.limits.vendor_id == AMAZON_VENDOR_ID => {
                "EFA has no reliable connected (RC) queue pairs"
            }
            sys::IBV_TRANSPORT_IB => return Ok(()),
            sys::IBV_TRANSPORT_IWARP => "iWARP connects only through rdma_cm",
            _ => "its transport has no reliable connected (RC) queue pairs",
        };
        Err(Error::Unsupported { device: self.name.clone(), reason })
    }

    pub fn port_numbers(&self) -> RangeInclusive<u8> {
        1..=self.limits.phys_port_cnt
    }

    pub fn port(&self, port: u8) -> Result<PortInfo> {
        if !self.port_numbers().contains(&port) {
            let count = self.limits.phys_port_cnt;
            return Err(Error::UnknownPort { device: self.name.clone(), port, count });
        }
        let mut attr = sys::ibv_port_attr::default();
        // SAFETY: the context is open, and the call fills no more than `attr`.
        sys::check(unsafe { (self.table().query_port)(self.as_ptr(), port, &mut attr) })
            .map_err(Error::os("ibv_query_port"))?;
        let table = self.gid_table().map_err(Error::os("ibv_query_gid_table"))?;
        let gids = table.iter().filter(|entry| entry.port_num == u32::from(port));
        Ok(PortInfo::new(port, &attr, gids.filter_map(usable_gid).collect()))
    }

    /// The entries in use on all ports: one call, where asking by index would take a thousand.
    fn gid_table(&self) -> io::Result<Vec<sys::ibv_gid_entry>> {
        let mut room = 64;
        loop {
            let mut entries = vec![sys::ibv_gid_entry::default(); room];
            let size = size_of::<sys::ibv_gid_entry>();
            // SAFETY: the context is open, and there is room for that many entries of that size.
            let count = unsafe {
                (self.table().query_gid_table)(self.as_ptr(), entries.as_mut_ptr(), room, 0, size)
            };
            if let Ok(count) = usize::try_from(count) {
                entries.truncate(count);
                return Ok(entries);
            }
            let errno = -count as i32;
            if errno != Errno::INVAL.raw_os_error() || room == MAX_GID_ENTRIES {
                return Err(io::Error::from_raw_os_error(errno));
            }
            room = MAX_GID_ENTRIES;
        }
    }
}

/// The entry, unless it is blank, of an unknown kind or at an index that no queue pair can name.
fn usable_gid(entry: &sys::ibv_gid_entry) -> Option<GidEntry> {
    // SAFETY: both views of the union are plain bytes.
    let gid = Gid(unsafe { entry.gid.raw }.into());
    let kind = match entry.gid_type {
        sys::IBV_GID_TYPE_IB => GidKind::InfiniBand,
        sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
        sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
        _ => return None,
    };
    let blank = gid.0.is_unspecified() || gid.0.to_bits() == 0xfe80 << 112;
    (!blank).then_some(GidEntry { index: entry.gid_index.try_into().ok()?, gid, kind })
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every object made from the context holds it, so none is left.
        unsafe { (self.table().close_device)(self.as_ptr()) };
    }
}
