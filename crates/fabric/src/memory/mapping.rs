//! Sealed memory files, and shared mappings of them.

use std::ffi::c_void;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

/// Makes a memory file that can never shrink, so that no mapping of it can fault.
pub(crate) fn memfd(name: &str, len: u64) -> io::Result<OwnedFd> {
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    grow(&file, len)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// Grows a memory file. It counts as a file, so going past the limit would raise `SIGXFSZ`.
pub(super) fn grow(file: impl AsFd, len: u64) -> io::Result<()> {
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| len > limit) {
        return Err(io::Error::other(
            "shared memory counts against the file size limit; raise `ulimit -f`",
        ));
    }
    Ok(fs::ftruncate(file, len)?)
}

/// Where a range of `len` bytes should start, in its file and in memory: at a huge page, if it can
/// have one. That spans a page of 8-byte entries.
pub(super) fn alignment(len: usize) -> usize {
    let huge = page_size() * (page_size() / 8);
    if len >= huge { huge } else { page_size() }
}

/// A readable and writable range of a memory file. It hands out only a raw pointer.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread, and a finished one never touches its bytes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps a range of `file`, which may come from a peer, after checking that it is there to stay.
    /// To `fault` its pages in is for a range that nobody uses yet.
    pub(crate) fn new(file: impl AsFd, offset: u64, len: usize, fault: bool) -> io::Result<Self> {
        let size = fs::fstat(&file)?.st_size as u64;
        let inside = offset.checked_add(len as u64).is_some_and(|end| end <= size);
        if !inside || !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the range is not within a sealed file"));
        }
        let map = |at: *mut u8, flags| {
            let (protection, flags) =
                (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | flags);
            // SAFETY: the kernel picks the address, or else the range is reserved for this mapping.
            unsafe { mm::mmap(at.cast(), len, protection, flags, &file, offset) }
        };
        let populate = if fault { MapFlags::POPULATE } else { MapFlags::empty() };
        if alignment(len) == page_size() {
            return Self::at(map(ptr::null_mut(), populate)?, len);
        }
        // A failure may leave a hole, which another thread can take. So the range is then not unmapped.
        let mapping = ManuallyDrop::new(Self::reserve(len)?);
        if fault {
            map(mapping.start.as_ptr(), MapFlags::FIXED)?;
            mapping.ask_for_huge_pages();
        }
        map(mapping.start.as_ptr(), MapFlags::FIXED | populate)?;
        Ok(ManuallyDrop::into_inner(mapping))
    }

    fn at(start: *mut c_void, len: usize) -> io::Result<Self> {
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    /// Addresses without memory, which have the [`alignment`] for `len`.
    fn reserve(len: usize) -> io::Result<Self> {
        let (pages, slack) = (len.next_multiple_of(page_size()), alignment(len));
        let (protection, flags) = (ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let all = unsafe { mm::mmap_anonymous(ptr::null_mut(), pages + slack, protection, flags) }?;
        // At most a page short of the slack, so there is always something after it.
        let before = all.addr().wrapping_neg() % slack;
        let start = all.wrapping_byte_add(before);
        for (rest, len) in [(all, before), (start.wrapping_byte_add(pages), slack - before)] {
            drop(Self::at(rest, len));
        }
        Self::at(start, len)
    }

    /// Linux gives a memory file huge pages only if it is asked to collapse small ones. From 6.1 on
    /// it does so while it has any, and otherwise the small ones serve.
    fn ask_for_huge_pages(&self) {
        const MADV_COLLAPSE: i32 = 25;
        let huge = alignment(self.len);
        // SAFETY: each byte lies within the mapping, and collapsing changes none.
        unsafe {
            // It passes over a range that has no page at all.
            (0..self.len / huge).for_each(|page| _ = self.start.add(page * huge).read_volatile());
            libc::madvise(self.start.as_ptr().cast(), self.len - self.len % huge, MADV_COLLAPSE);
        }
    }

    #[inline]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this range was mapped for `self`, and whoever copies the pointer keeps `self`.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
