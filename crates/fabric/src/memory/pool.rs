//! The pool: buffers in size classes, cut from arenas of one sealed memory file.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::{fmt, io, mem};

use parking_lot::Mutex;

use super::region::Region;
use super::{Buffer, Hold, Sink, memfd};
use crate::Error;

/// Classes up to this size share arenas; each larger buffer has an arena of its own.
const SHARED_CLASS_BYTES: usize = 256 << 10;
/// Small enough to register several under a memlock limit of 8 MiB.
const SHARED_ARENA_BYTES: usize = 1 << 20;
const DEFAULT_CACHE_BYTES: usize = 1 << 30;

/// Hands out [`Buffer`]s that peers on this host can map, and takes them back when dropped.
///
/// Buffers are aligned to 64 bytes, and from 4 KiB on to 4 KiB, which suits `O_DIRECT`.
/// Clones share one pool.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    file: Arc<OwnedFd>,
    cache_bytes: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    file_len: u64,
    free: BTreeMap<usize, Vec<Arc<Claim>>>,
    /// How much of `free` is in arenas of their own.
    cached_bytes: usize,
    /// The shared arena being cut up, and how much of it is gone.
    open: Option<(Arc<Region>, usize)>,
    /// Kept here so that the caller's `Drop` runs in [`Pool::sweep`], and under nobody's lock.
    adopted: Vec<Arc<Region>>,
    retired: Vec<Retired>,
}

/// One allocation, which goes back to its pool when the last buffer cut from it is dropped.
pub(super) struct Extent {
    pub(super) region: Arc<Region>,
    pub(super) offset: usize,
    class: usize,
    pool: Weak<Shared>,
}

/// Spans that overlap share one claim, so a count of one means exclusive access. The pool keeps a
/// free extent along with its claim, so that a buffer which is reused allocates nothing.
#[derive(Clone)]
pub(super) struct Claim(pub(super) Arc<Extent>);

/// Memory that a peer on this host may still touch, until `is_gone` says that it cannot.
struct Retired {
    holds: Vec<Hold>,
    is_gone: Box<dyn Fn() -> bool + Send>,
}

impl Pool {
    /// Makes an empty pool that keeps up to 1 GiB of freed large buffers for reuse.
    pub fn new() -> Result<Self, Error> {
        Self::with_cache(DEFAULT_CACHE_BYTES)
    }

    /// Makes an empty pool that keeps up to `cache_bytes` of freed large buffers for reuse.
    pub fn with_cache(cache_bytes: usize) -> Result<Self, Error> {
        let file = memfd("verbcast-pool", 0).map_err(Error::during("create a memory file"))?;
        Ok(Self(Arc::new(Shared { file: Arc::new(file), cache_bytes, state: Mutex::default() })))
    }

    /// The length past which a buffer is refused: this machine's memory, with its swap space.
    pub fn longest() -> usize {
        let system = rustix::system::sysinfo();
        ((system.totalram + system.totalswap) as usize).saturating_mul(system.mem_unit as usize)
    }

    /// A buffer of zeros, with its pages faulted in. Those are huge, as far as they fit and Linux has any.
    pub fn zeroed(&self, len: usize) -> Result<Buffer, Error> {
        let (mut buffer, reused) = self.take(len, true)?;
        if reused {
            buffer.fill(0);
        }
        Ok(buffer)
    }

    /// A buffer holding a copy of `bytes`.
    pub fn copy_of(&self, bytes: &[u8]) -> Result<Buffer, Error> {
        let (mut buffer, _) = self.take(bytes.len(), true)?;
        Sink::from(&mut buffer[..]).copy_from(bytes.into());
        Ok(buffer)
    }

    /// A buffer to be overwritten: it may hold what an earlier buffer of this pool held. The call
    /// is quick at any length, as large buffers fault their pages in when first touched.
    pub fn recycled(&self, len: usize) -> Result<Buffer, Error> {
        Ok(self.take(len, false)?.0)
    }

    /// A buffer of zeros whose pages are locked in RAM, and go back to the system with it. Where
    /// the memlock limit is too low they are only faulted in, and a warning is logged.
    pub fn locked(&self, len: usize) -> Result<Buffer, Error> {
        if len == 0 {
            return Ok(Buffer::default());
        }
        let region = self.arena(len, true);
        let region = region.map_err(|error| Error::Memory { len, reason: error.to_string() })?;
        // SAFETY: the range is the region's own mapping, and locking changes none of its bytes.
        if let Err(reason) = unsafe { rustix::mm::mlock(region.memory.start.as_ptr().cast(), len) }
        {
            tracing::warn!(
                bytes = len,
                %reason,
                "cannot lock memory, so it may be swapped out; raise the limit with `ulimit -l`"
            );
        }
        Ok(Buffer::new(
            Claim::new(Extent { region, offset: 0, class: len, pool: Weak::new() }),
            len,
        ))
    }

    /// Makes a buffer of the caller's own memory, such as an io_uring arena or CUDA pinned memory.
    ///
    /// A device registers it like any other. Peers on this host cannot map it, so it costs them
    /// one more copy. `owner` is dropped by the first [`sweep`](Self::sweep) after its last buffer.
    pub fn adopt(&self, owner: impl AsMut<[u8]> + Send + 'static) -> Buffer {
        self.sweep();
        let region = Region::adopt(owner);
        self.0.state.lock().adopted.push(region.clone());
        let len = region.memory.len;
        Buffer::new(Claim::new(Extent { region, offset: 0, class: len, pool: Weak::new() }), len)
    }

    /// Drops adopted memory that is no longer used, and frees memory that was granted to a
    /// stalled peer which has since gone.
    pub fn sweep(&self) {
        let mut state = self.0.state.lock();
        let unused = |region: &mut Arc<Region>| Arc::strong_count(region) == 1;
        let adopted: Vec<_> = state.adopted.extract_if(.., unused).collect();
        let retired: Vec<_> = state.retired.extract_if(.., |it| (it.is_gone)()).collect();
        drop(state);
        drop((adopted, retired));
    }

    pub(crate) fn file(&self) -> &Arc<OwnedFd> {
        &self.0.file
    }

    /// Keeps `holds` out of use until `is_gone` returns true.
    pub(crate) fn retire(&self, holds: Vec<Hold>, is_gone: impl Fn() -> bool + Send + 'static) {
        if !holds.is_empty() && !is_gone() {
            let is_gone = Box::new(is_gone);
            self.0.state.lock().retired.push(Retired { holds, is_gone });
        }
    }

    /// Returns the buffer, and whether its memory has been used before.
    fn take(&self, len: usize, fault: bool) -> Result<(Buffer, bool), Error> {
        if len == 0 {
            return Ok((Buffer::default(), false));
        }
        let refuse = |reason: String| Error::Memory { len, reason };
        let class = class_of(len).ok_or_else(|| refuse("no machine has that much".into()))?;
        let free = self.0.state.lock().pop(class);
        if let Some(claim) = free {
            return Ok((Buffer::new(claim, len), true));
        }
        let fresh = match class <= SHARED_CLASS_BYTES {
            true => self.cut(class),
            false => self.arena(class, fault).map(|arena| (arena, 0)),
        };
        let (region, offset) = fresh.map_err(|error| refuse(error.to_string()))?;
        let pool = Arc::downgrade(&self.0);
        Ok((Buffer::new(Claim::new(Extent { region, offset, class, pool }), len), false))
    }

    fn cut(&self, class: usize) -> io::Result<(Arc<Region>, usize)> {
        loop {
            if let Some((region, used)) = &mut self.0.state.lock().open {
                let offset = used.next_multiple_of(class.min(4096));
                if offset + class <= SHARED_ARENA_BYTES {
                    *used = offset + class;
                    return Ok((region.clone(), offset));
                }
            }
            let fresh = self.arena(SHARED_ARENA_BYTES, true)?;
            self.0.state.lock().open = Some((fresh, 0));
        }
    }

    fn arena(&self, len: usize, fault: bool) -> io::Result<Arc<Region>> {
        // The kernel would agree to any length, and kill the process when the pages are touched.
        let total = Self::longest();
        if len > total {
            return Err(io::Error::other(format!("this machine has {total} bytes")));
        }
        let mut state = self.0.state.lock();
        let offset = state.file_len.next_multiple_of(super::mapping::alignment(len) as u64);
        let end = offset + len.next_multiple_of(rustix::param::page_size()) as u64;
        super::mapping::grow(&self.0.file, end)?;
        state.file_len = end;
        drop(state);
        Region::arena(&self.0.file, offset, len, fault)
    }
}

/// Powers of two while they share arenas, then eight classes to each doubling.
fn class_of(len: usize) -> Option<usize> {
    let power = len.max(64).checked_next_power_of_two()?;
    Some(if power <= SHARED_CLASS_BYTES { power } else { len.next_multiple_of(power / 16) })
}

impl State {
    fn pop(&mut self, class: usize) -> Option<Arc<Claim>> {
        let free = self.free.get_mut(&class)?.pop()?;
        if class > SHARED_CLASS_BYTES {
            self.cached_bytes -= class;
        }
        Some(free)
    }
}

impl Claim {
    fn new(extent: Extent) -> Arc<Self> {
        Arc::new(Self(Arc::new(extent)))
    }

    /// The extent, unless anything else has a part of it.
    fn whole(this: &mut Arc<Self>) -> Option<&mut Extent> {
        Arc::get_mut(&mut Arc::get_mut(this)?.0)
    }

    /// Lets go of a claim. If it is the last on its extent, that is free.
    pub(super) fn give_back(mut this: Arc<Self>) {
        let Some(extent) = Self::whole(&mut this) else { return };
        let (Some(pool), class) = (extent.home(), extent.class) else { return };
        // Declared before the guard, so that evicted arenas are unmapped after the lock is gone.
        let mut evicted = Vec::new();
        let mut state = pool.state.lock();
        if class > SHARED_CLASS_BYTES {
            // The size freed last is the likeliest to be wanted next, so older ones make room.
            while state.cached_bytes + class > pool.cache_bytes {
                let largest = state.free.iter().rfind(|(_, list)| !list.is_empty());
                let Some((&class, _)) = largest else { break };
                evicted.extend(state.pop(class));
            }
            state.cached_bytes += class;
        }
        evicted.iter_mut().filter_map(Self::whole).for_each(|extent| extent.pool = Weak::new());
        state.free.entry(class).or_default().push(this);
    }
}

impl Extent {
    /// The pool that takes it back, if any.
    fn home(&self) -> Option<Arc<Shared>> {
        self.pool.upgrade().filter(|pool| self.class <= SHARED_CLASS_BYTES.max(pool.cache_bytes))
    }
}

impl Drop for Extent {
    /// For an extent whose last two claims went at the same moment, so that neither was the last.
    fn drop(&mut self) {
        if self.home().is_some() {
            let (region, pool) = (self.region.clone(), self.pool.clone());
            Claim::give_back(Claim::new(Self { region, pool, ..*self }));
        }
    }
}

impl Drop for Retired {
    fn drop(&mut self) {
        if !(self.is_gone)() {
            // The pool is going while the peer may still touch these pages: nobody may have them.
            mem::forget(mem::take(&mut self.holds));
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").finish_non_exhaustive()
    }
}
