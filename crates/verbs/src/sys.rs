//! The functions of `libibverbs`, looked up at run time.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

pub(crate) use ibverbs_sys::*;

use crate::{Error, Result};

/// Declares the table, and how to fill it from the shared library.
macro_rules! table {
    ($($field:ident = $symbol:literal: fn($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The calls on verbs objects. Those of the data path are in each context's `ops`.
        pub(crate) struct Table {
            $(pub $field: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Table {
            /// # Safety
            /// `library` is libibverbs, and stays loaded.
            unsafe fn load(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type below is that of the symbol's declaration in verbs.h.
                unsafe { Ok(Self { $($field: *library.get($symbol.as_bytes())?,)* }) }
            }
        }
    };
}

table! {
    free_device_list = "ibv_free_device_list": fn(*mut *mut ibv_device);
    open_device = "ibv_open_device": fn(*mut ibv_device) -> *mut ibv_context;
    close_device = "ibv_close_device": fn(*mut ibv_context) -> c_int;
    query_device = "ibv_query_device": fn(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    query_port = "ibv_query_port": fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    query_gid_table = "_ibv_query_gid_table":
        fn(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    get_async_event = "ibv_get_async_event": fn(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ack_async_event = "ibv_ack_async_event": fn(*mut ibv_async_event);
    alloc_pd = "ibv_alloc_pd": fn(*mut ibv_context) -> *mut ibv_pd;
    dealloc_pd = "ibv_dealloc_pd": fn(*mut ibv_pd) -> c_int;
    reg_mr = "ibv_reg_mr": fn(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    dereg_mr = "ibv_dereg_mr": fn(*mut ibv_mr) -> c_int;
    create_comp_channel = "ibv_create_comp_channel": fn(*mut ibv_context) -> *mut ibv_comp_channel;
    destroy_comp_channel = "ibv_destroy_comp_channel": fn(*mut ibv_comp_channel) -> c_int;
    create_cq = "ibv_create_cq":
        fn(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    destroy_cq = "ibv_destroy_cq": fn(*mut ibv_cq) -> c_int;
    get_cq_event = "ibv_get_cq_event":
        fn(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ack_cq_events = "ibv_ack_cq_events": fn(*mut ibv_cq, u32);
    create_qp = "ibv_create_qp": fn(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    modify_qp = "ibv_modify_qp": fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    destroy_qp = "ibv_destroy_qp": fn(*mut ibv_qp) -> c_int;
}

/// An implementation of verbs: its table, and the calls that name no object.
///
/// # Safety
/// The table and the devices behave as the verbs manual says for as long as the provider lives.
pub(crate) unsafe trait Provider: Send + Sync {
    fn table(&self) -> &Table;
    /// A null-terminated list for `free_device_list`, or null with `errno` set.
    fn get_device_list(&self) -> *mut *mut ibv_device;
    fn is_fork_initialized(&self) -> ibv_fork_status;
    fn fork_init(&self) -> c_int;
    fn memlock_limit(&self) -> Option<u64>;
}

/// The host's own `libibverbs`.
pub(crate) struct System {
    table: Table,
    get_device_list: unsafe extern "C" fn(*mut c_int) -> *mut *mut ibv_device,
    fork_init: unsafe extern "C" fn() -> c_int,
    /// Absent before rdma-core 35.
    is_fork_initialized: Option<unsafe extern "C" fn() -> ibv_fork_status>,
}

impl System {
    pub fn load(file: &str) -> Result<Self> {
        let load = || -> Result<Self, libloading::Error> {
            // SAFETY: libibverbs may be loaded at any time, and the types are those of verbs.h.
            unsafe {
                // Never unloaded: the drivers that it loads in turn keep pointers into it.
                let library = std::mem::ManuallyDrop::new(libloading::Library::new(file)?);
                Ok(Self {
                    table: Table::load(&library)?,
                    get_device_list: *library.get(b"ibv_get_device_list")?,
                    fork_init: *library.get(b"ibv_fork_init")?,
                    is_fork_initialized: library.get(b"ibv_is_fork_initialized").ok().map(|f| *f),
                })
            }
        };
        load().map_err(|error| Error::LibraryMissing {
            reason: std::error::Error::source(&error).unwrap_or(&error).to_string(),
        })
    }
}

// SAFETY: this is libibverbs itself, and it stays loaded.
unsafe impl Provider for System {
    fn table(&self) -> &Table {
        &self.table
    }

    fn get_device_list(&self) -> *mut *mut ibv_device {
        // SAFETY: the count is optional.
        unsafe { (self.get_device_list)(std::ptr::null_mut()) }
    }

    fn is_fork_initialized(&self) -> ibv_fork_status {
        // SAFETY: the call has no preconditions.
        self.is_fork_initialized.map_or(IBV_FORK_DISABLED, |call| unsafe { call() })
    }

    fn fork_init(&self) -> c_int {
        // SAFETY: the call has no preconditions.
        unsafe { (self.fork_init)() }
    }

    fn memlock_limit(&self) -> Option<u64> {
        crate::memlock_limit()
    }
}

/// `ibv_wc`, whose fields `ibverbs-sys` keeps private.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WorkCompletion {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_err: u32,
    pub byte_len: u32,
    pub imm_data: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub wc_flags: u32,
    pub datagram_fields: [u16; 4],
}

const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<WorkCompletion>() == size_of::<ibv_wc>());
    assert!(align_of::<WorkCompletion>() == align_of::<ibv_wc>());
    assert!(offset_of!(WorkCompletion, imm_data) == offset_of!(ibv_wc, imm_data));
    assert!(offset_of!(WorkCompletion, qp_num) == offset_of!(ibv_wc, qp_num));
    assert!(offset_of!(WorkCompletion, wc_flags) == offset_of!(ibv_wc, wc_flags));
};

/// A bit of `ibv_port_attr::flags`.
pub(crate) const IBV_QPF_GRH_REQUIRED: u8 = 1;

/// The error that a verb returned: most give the `errno` value, and some -1 with `errno` set.
pub(crate) fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// The object that a verb has just made, or else `errno`.
pub(crate) fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

pub(crate) fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
    fcntl_getfl(fd)
        .and_then(|flags| fcntl_setfl(fd, flags | OFlags::NONBLOCK))
        .map_err(Error::os("fcntl"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_an_error_that_names_the_package_and_the_cause() {
        let error = System::load("libibverbs-absent.so.1").err().unwrap();
        assert!(matches!(error, Error::LibraryMissing { .. }));
        assert!(error.to_string().contains("ibverbs-providers"), "{error}");
        assert!(error.to_string().contains("libibverbs-absent.so.1"), "{error}");
        let lacking = System::load("libc.so.6").err().unwrap();
        assert!(lacking.to_string().contains("undefined symbol: ibv_"), "{lacking}");
    }

    #[test]
    fn the_program_does_not_load_the_library_to_start() {
        let output = std::process::Command::new("ldd")
            .arg(std::env::current_exe().unwrap())
            .output()
            .unwrap();
        let needed = String::from_utf8(output.stdout).unwrap();
        assert!(needed.contains("libc.so") && !needed.contains("libibverbs"), "{needed}");
    }
}
