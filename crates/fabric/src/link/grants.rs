//! Grants: which of this end's memory the peer may touch, and the other way round.
//!
//! Only the end that uses a grant can end it, after its last access, so the granting end never
//! takes memory back under a write.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use slab::Slab;

use crate::Error;
use crate::memory::{Hold, Mapping, Sink};

/// The most grants that one end may have open.
pub(super) const MAX_GRANTS: usize = 1 << 22;

/// Names a grant on one link. The granting end passes it to the other in a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Grant(pub u32);

/// What a grant allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Reading in place, which takes a [mapping](super::Link::map).
    Read,
    /// Writing, and reading in place.
    Write,
}

/// How a wire finds granted memory. Its meaning is the wire's own.
pub(crate) type Location = [u64; 3];

/// A grant as it travels.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Terms {
    pub(crate) grant: Grant,
    pub(super) writable: u16,
    /// Whether the wire can reach the memory; if not, writes are staged through the ring.
    pub(super) direct: u16,
    pub(crate) len: u64,
    pub(crate) location: Location,
}

/// A grant from the peer.
pub(crate) struct Granted {
    pub(crate) terms: Terms,
    /// The mapping that holds the memory, and its offset there.
    pub(super) mapped: Option<(Arc<Mapping>, usize)>,
}

#[derive(Default)]
pub(crate) struct Grants {
    pub(crate) given: Slab<Hold>,
    taken: Vec<Option<Granted>>,
}

impl Grants {
    /// Where a write from the peer may land.
    pub(crate) fn target(&self, grant: Grant, offset: u64, len: u64) -> Result<Sink<'_>, Error> {
        let target = || {
            let range = offset.try_into().ok()?..offset.checked_add(len)?.try_into().ok()?;
            self.given.get(grant.0 as usize)?.sink()?.slice(range)
        };
        target().ok_or(Error::Protocol("a write lies outside its grant"))
    }

    pub(super) fn insert(&mut self, granted: Granted) -> Result<(), Error> {
        let index = granted.terms.grant.0 as usize;
        // The peer numbers its grants densely, so the table grows by one at a time.
        if index == self.taken.len() && index < MAX_GRANTS {
            self.taken.push(None);
        }
        match self.taken.get_mut(index) {
            Some(entry @ None) => *entry = Some(granted),
            _ => return Err(Error::Protocol("a grant has an impossible number")),
        }
        Ok(())
    }

    #[inline]
    pub(super) fn get(&self, grant: Grant) -> Option<&Granted> {
        self.taken.get(grant.0 as usize)?.as_ref()
    }

    pub(super) fn has_taken(&self) -> bool {
        self.taken.iter().any(Option::is_some)
    }

    pub(super) fn remove(&mut self, grant: Grant) -> Option<Granted> {
        self.taken.get_mut(grant.0 as usize)?.take()
    }
}

impl Granted {
    pub(super) fn allows_write(&self, offset: usize, len: usize) -> bool {
        let end = offset.checked_add(len);
        self.terms.writable != 0 && end.is_some_and(|end| end as u64 <= self.terms.len)
    }

    /// The peer's memory itself. The caller hands out a sink only for a writable grant.
    #[inline]
    pub(super) fn view(&self, range: Range<usize>) -> Option<Sink<'_>> {
        let (mapping, offset) = self.mapped.as_ref()?;
        // SAFETY: `self` keeps the mapping, and this process makes no reference into it.
        let arena = unsafe { Sink::from_raw(mapping.start().as_ptr(), mapping.len()) };
        arena.slice(*offset..offset.checked_add(self.terms.len as usize)?)?.slice(range)
    }
}
