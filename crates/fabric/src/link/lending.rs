//! Lending memory over a link: grants, mappings and one-sided writes.

use std::ops::Range;

use super::grants::MAX_GRANTS;
use super::outbox::{Piece, kind};
use super::{Access, Grant, Link, Terms};
use crate::Error;
use crate::memory::{Loan, Sink, Source, Stores};
use crate::wire::Put;

/// A link knows of no members but these, each of which has its side of a write in the cache.
const ENDS: usize = 2;

impl Link {
    /// Lets the peer use `loan` until it [releases](Self::release) the grant, or the link is
    /// fenced. The peer can use the grant once it has seen any later message.
    pub fn grant(&mut self, loan: &Loan, access: Access) -> Result<Grant, Error> {
        let hold = match access {
            Access::Read => loan.hold(),
            Access::Write => loan.hold_for_writing().ok_or(Error::BadGrant)?,
        };
        if self.ends.grants.given.len() == MAX_GRANTS {
            return Err(Error::Invalid(format!("a link holds at most {MAX_GRANTS} grants")));
        }
        let location = self.wire.locate(&hold);
        let terms = Terms {
            grant: Grant(self.ends.grants.given.insert(hold) as u32),
            writable: (access == Access::Write).into(),
            direct: location.is_some().into(),
            len: loan.len() as u64,
            location: location.unwrap_or_default(),
        };
        self.tell(kind::GRANT, bytemuck::bytes_of(&terms));
        Ok(terms.grant)
    }

    /// Ends a grant from the peer, after all writes made so far. An unknown grant is ignored.
    /// A [tray](Self::tray) stays at this end, and counts as empty.
    pub fn release(&mut self, grant: Grant) {
        let granted = self.ends.grants.remove(grant).map(|_| grant);
        if let Some(theirs) = granted.or_else(|| self.trays.put_back(grant)) {
            self.tell(kind::RELEASE, bytemuck::bytes_of(&theirs));
        }
    }

    /// Appends a record of the link's own. Those seldom travel alone.
    #[inline]
    fn tell(&mut self, kind: u8, record: &[u8]) {
        if self.maps && !self.has_backlog() {
            self.ends.outbox.writer.start_batch();
        }
        self.ends.outbox.record(kind, record.len()).copy_from_slice(record);
    }

    /// Whether the peer has any grant that it has not released, or a write is on its way.
    pub fn lends(&self) -> bool {
        !self.ends.grants.given.is_empty() || self.wire.in_flight() != 0
    }

    /// Whether this end has any grant, or any tray with a block, that it has not released.
    pub fn borrows(&self) -> bool {
        self.ends.grants.has_taken() || self.trays.has_full()
    }

    /// Whether the two ends can [map](Self::map) each other's buffers.
    #[inline]
    pub fn maps(&self) -> bool {
        self.maps
    }

    /// Whether the peer could [map](Self::map) a grant of `loan`.
    pub fn shares(&mut self, loan: &Loan) -> bool {
        self.maps && self.wire.locate(&loan.hold()).is_some()
    }

    /// A range of the peer's granted memory itself, for reading. Only shared memory has this.
    #[inline]
    pub fn map(&self, grant: Grant, range: Range<usize>) -> Option<Source<'_>> {
        Some(self.view(grant, range, Access::Read)?.source())
    }

    /// Like [`map`](Self::map), for a grant that allows writing.
    #[inline]
    pub fn map_mut(&self, grant: Grant, range: Range<usize>) -> Option<Sink<'_>> {
        self.view(grant, range, Access::Write)
    }

    #[inline(always)]
    fn view(&self, grant: Grant, range: Range<usize>, access: Access) -> Option<Sink<'_>> {
        match self.ends.grants.get(grant) {
            Some(granted) if access == Access::Write && granted.terms.writable == 0 => None,
            Some(granted) => granted.view(range),
            None => self.trays.view(grant)?.slice(range),
        }
    }

    /// Writes `range` of `from` at `offset` of the peer's grant. The peer learns of it from the
    /// epoch word of the next message; `from` is [idle](Loan::is_idle) again once it has been sent.
    pub fn write(
        &mut self,
        from: &Loan,
        range: Range<usize>,
        to: Grant,
        offset: usize,
    ) -> Result<(), Error> {
        let source = from.source(range.clone()).ok_or(Error::BadGrant)?;
        let len = source.len();
        let granted = self.ends.grants.get(to).filter(|granted| granted.allows_write(offset, len));
        let granted = granted.ok_or(Error::BadGrant)?;
        if len == 0 || self.failure.is_some() {
            return Ok(());
        }
        if granted.mapped.is_some() {
            let sink = granted.view(offset..offset + len).ok_or(Error::BadGrant)?;
            sink.store_from(source, Stores::for_work(granted.terms.len as usize, ENDS));
            return Ok(());
        }
        // Small writes share an epoch word, but a relay must not wait a whole window for it.
        if self.unannounced >= self.wire.window() / 4 {
            self.ends.outbox.writer.seal();
            self.unannounced = 0;
        }
        self.unannounced += len;
        let put = Put { from: from.hold(), range, to: granted.terms, offset: offset as u64 };
        let refused = match granted.terms.direct {
            0 => Err(put),
            _ => self.wire.put(&mut self.ends, put),
        };
        if let Err(put) = refused {
            self.ends.outbox.stage(put.from, put.range, Piece { grant: to, offset: put.offset });
            self.ends.outbox.drain();
        }
        Ok(())
    }

    /// Whether another write would start at once. Callers that wait for this keep the link's
    /// queues short, so that other traffic is not stuck behind theirs.
    #[inline]
    pub fn has_room(&self) -> bool {
        !self.has_backlog() && (self.maps || self.wire.in_flight() < self.wire.window())
    }
}
