//! A link: small messages, grants and one-sided writes, the same on every fabric.

mod gauge;
mod grants;
mod outbox;

use std::any::Any;
use std::fmt;
use std::ops::Range;

pub(crate) use gauge::Gauge;
pub use grants::{Access, Grant};
use grants::{Granted, MAX_GRANTS};
pub(crate) use grants::{Grants, Location, Terms};
use outbox::{Outbox, Piece, kind};

use crate::memory::{Loan, Sink, Source, Stores};
use crate::ring::{MAX_MESSAGE, Next, Reader, Want, Writer};
use crate::wire::{Put, Wire};
use crate::{Error, Fabric, Route, Speed};

/// One end of a connection between two nodes.
///
/// Messages arrive in order, and a message arrives only after every [`write`](Self::write), and
/// every store through a [mapping](Self::map_mut), that came before it. Nothing else is ordered.
///
/// A link does nothing by itself: its owner calls [`flush`](Self::flush) after sending, and
/// [`poll`](Self::poll) and [`peek`](Self::peek) to receive. Dropping it fences it, and memory
/// that was in flight comes back once the peer can no longer touch it.
pub struct Link {
    pub(crate) wire: Box<dyn Wire>,
    pub(crate) ends: Ends,
    failure: Option<Error>,
    maps: bool,
    /// Bytes written since a slot was last sealed for the sake of writes.
    unannounced: usize,
    /// The endpoint's record that this link exists.
    claim: Option<Box<dyn Any + Send>>,
    pub(crate) route: Box<Route>,
}

/// The parts of a link that its wire works on.
pub(crate) struct Ends {
    pub(crate) outbox: Outbox,
    pub(crate) reader: Reader,
    pub(crate) grants: Grants,
    /// What a wire has seen arrive of frames that may take long, and hold heartbeats up.
    pub(crate) bytes_heard: u64,
}

impl Link {
    pub(crate) fn new(wire: impl Wire + 'static, writer: Writer, reader: Reader) -> Self {
        let ends =
            Ends { outbox: Outbox::new(writer), reader, grants: Grants::default(), bytes_heard: 0 };
        let (route, maps) = (Box::new(Route::new(wire.fabric())), wire.maps());
        Self { wire: Box::new(wire), route, ends, maps, failure: None, unannounced: 0, claim: None }
    }

    pub(crate) fn keep(&mut self, claim: impl Any + Send) {
        self.claim = Some(Box::new(claim));
    }

    /// The fabric that carries this link.
    pub fn fabric(&self) -> Fabric {
        self.wire.fabric()
    }

    /// The hosts, and the interface or device, that this link runs through.
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// How fast the link is.
    pub fn speed(&self) -> Speed {
        self.wire.speed()
    }

    /// Why the link is down, if it is. Messages that arrived before can still be read.
    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// A count that grows whenever something has come from the peer.
    pub fn heard(&self) -> u64 {
        self.ends.reader.slots_read() + self.ends.bytes_heard
    }

    /// Appends a message of `len` bytes, all of which the caller must fill in. It leaves with the
    /// next [`flush`](Self::flush). When the ring is full it waits in an unbounded backlog, so
    /// callers bound what they send.
    ///
    /// # Panics
    /// If `len` exceeds [`MAX_MESSAGE`].
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> &mut [u8] {
        assert!(len <= MAX_MESSAGE);
        self.ends.outbox.record(kind::MESSAGE, len)
    }

    /// Whether a message of `len` bytes would go straight into the ring, not into the backlog.
    #[inline(always)]
    pub fn can_reserve(&mut self, len: usize) -> bool {
        !self.has_backlog() && self.ends.outbox.writer.make_room(len.min(MAX_MESSAGE))
    }

    /// Appends a copy of `message`, as [`reserve`](Self::reserve) does.
    pub fn send(&mut self, message: &[u8]) -> Result<(), Error> {
        if message.len() > MAX_MESSAGE {
            let len = message.len();
            return Err(Error::Invalid(format!("a message of {len} bytes exceeds {MAX_MESSAGE}")));
        }
        self.reserve(message.len()).copy_from_slice(message);
        Ok(())
    }

    /// Whether [`peek`](Self::peek) has anything to look at. It costs one load.
    #[inline]
    pub fn has_arrivals(&self) -> bool {
        self.ends.reader.has_record()
    }

    /// The next message from the peer, in place, without moving past it.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<&[u8]> {
        loop {
            match self.ends.reader.peek() {
                Next::Nothing => return None,
                Next::Record(kind::MESSAGE) => return Some(self.ends.reader.bytes()),
                other if self.absorb(other) => {}
                _ => return None,
            }
        }
    }

    /// Moves past the message that [`peek`](Self::peek) returned.
    #[inline(always)]
    pub fn consume(&mut self) {
        self.ends.reader.consume();
        if self.ends.reader.owes_credit() {
            self.flush();
        }
    }

    /// Acts on what is next in the ring, which is for the link itself. Returns whether it could.
    #[inline(never)]
    fn absorb(&mut self, next: Next) -> bool {
        let outcome = match next {
            Next::Record(kind) => self.apply(kind),
            _ => Err(Error::Protocol("a slot is malformed")),
        };
        outcome.map(|()| self.consume()).map_err(|error| self.fail(error)).is_ok()
    }

    fn apply(&mut self, kind: u8) -> Result<(), Error> {
        const MALFORMED: Error = Error::Protocol("a record is malformed");
        let Ends { reader, grants, .. } = &mut self.ends;
        let bytes = reader.bytes();
        match kind {
            kind::GRANT => {
                let terms: Terms = bytemuck::try_pod_read_unaligned(bytes).or(Err(MALFORMED))?;
                let mapped = if terms.direct != 0 { self.wire.map(&terms)? } else { None };
                grants.insert(Granted { terms, mapped })?;
            }
            kind::RELEASE => {
                let grant: Grant = bytemuck::try_pod_read_unaligned(bytes).or(Err(MALFORMED))?;
                grants.given.try_remove(grant.0 as usize).ok_or(MALFORMED)?;
            }
            kind::PIECE => {
                let (head, bytes) = bytes.split_at_checked(size_of::<Piece>()).ok_or(MALFORMED)?;
                let piece: Piece = bytemuck::pod_read_unaligned(head);
                grants
                    .target(piece.grant, piece.offset, bytes.len() as u64)?
                    .copy_from(bytes.into());
            }
            _ => return Err(MALFORMED),
        }
        Ok(())
    }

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
    pub fn release(&mut self, grant: Grant) {
        if self.ends.grants.remove(grant).is_some() {
            self.tell(kind::RELEASE, bytemuck::bytes_of(&grant));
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
        Some(self.ends.grants.get(grant)?.view(range)?.source())
    }

    /// Like [`map`](Self::map), for a grant that allows writing.
    #[inline]
    pub fn map_mut(&self, grant: Grant, range: Range<usize>) -> Option<Sink<'_>> {
        self.ends.grants.get(grant).filter(|granted| granted.terms.writable != 0)?.view(range)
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
            sink.store_from(source, Stores::for_work(granted.terms.len as usize, 2));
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

    /// Whether messages are waiting for room in the peer's ring.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.ends.outbox.has_backlog()
    }

    /// Starts all that is queued, with one doorbell or system call. While earlier messages are
    /// still on their way, the newest may be held back to travel as a batch; a later
    /// [`poll`](Self::poll) sends them.
    #[inline]
    pub fn flush(&mut self) {
        if self.failure.is_none()
            && let Err(error) = self.wire.flush(&mut self.ends)
        {
            self.fail(error);
        }
    }

    /// Takes in what has arrived, and sends what now has room. Returns whether anything moved.
    #[inline]
    pub fn poll(&mut self) -> bool {
        if self.failure.is_some() {
            return false;
        }
        let moved = self.wire.poll(&mut self.ends).unwrap_or_else(|error| {
            self.fail(error);
            true
        });
        let moved = moved | (self.has_backlog() && self.ends.outbox.drain());
        if moved || self.ends.outbox.writer.is_open() {
            self.flush();
        }
        moved
    }

    /// Asks for [`Endpoint::wait`](crate::Endpoint::wait) to return when this link has work.
    /// Returns `false` if it has some already, in which case the caller must not sleep.
    pub fn arm(&mut self) -> bool {
        let want = if self.has_backlog() { Want::Room } else { Want::Messages };
        if let Err(error) = self.wire.arm(&mut self.ends, want) {
            self.fail(error);
        }
        !self.poll() && self.failure.is_none() && !self.has_arrivals()
    }

    #[cold]
    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.wire.fence(self.ends.grants.given.drain().collect());
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Link({})", self.fabric())
    }
}
