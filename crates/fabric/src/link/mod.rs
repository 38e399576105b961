//! A link: small messages, grants and one-sided writes, the same on every fabric.

mod gauge;
mod grants;
mod lending;
mod outbox;
mod trays;
mod waiting;

use std::any::Any;
use std::fmt;

pub(crate) use gauge::Gauge;
use grants::Granted;
pub use grants::{Access, Grant};
pub(crate) use grants::{Grants, Location, Terms};
use outbox::{Outbox, Piece, kind};
pub use trays::TRAY_BYTES;
pub(crate) use trays::Trays;

use crate::memory::{Caches, Courier, Sink, Source, Stores};
use crate::ring::{MAX_MAPPED_MESSAGE, MAX_MESSAGE, Next, Reader, Want, Writer};
use crate::wire::Wire;
use crate::{Error, Fabric, Route, Speed};

/// From this length on, it matters which cache lines a payload takes, and how they are stored.
const LONG_BYTES: usize = 1024;
/// From this length on it goes in a tray, if there is one.
const TRAYED_BYTES: usize = 256;
const MALFORMED: Error = Error::Protocol("a record is malformed");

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
    needs_cores: bool,
    pub(crate) trays: Trays,
    /// The tray of the message that has been peeked at, if it has one.
    peeked_tray: Option<Grant>,
    courier: Courier,
    /// How much of the ring long messages may spread over.
    lap_bytes: usize,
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
        Self {
            needs_cores: wire.needs_cores(),
            wire: Box::new(wire),
            route,
            ends,
            maps,
            trays: Trays::default(),
            peeked_tray: None,
            courier: Courier::default(),
            lap_bytes: 0,
            failure: None,
            unannounced: 0,
            claim: None,
        }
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

    /// Whether the device is software, so that a thread which waits for it should yield its core.
    pub fn needs_cores(&self) -> bool {
        self.needs_cores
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
    /// Unless the link [carries](Self::carries) so much.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> &mut [u8] {
        assert!(self.carries(len));
        self.ends.outbox.record(kind::MESSAGE, len)
    }

    /// Whether a message may have `len` bytes: up to [`MAX_MESSAGE`], or [`MAX_MAPPED_MESSAGE`] if the link maps.
    #[inline(always)]
    pub fn carries(&self, len: usize) -> bool {
        len <= MAX_MESSAGE || (self.maps && len <= MAX_MAPPED_MESSAGE)
    }

    /// Appends a message as [`reserve`](Self::reserve) does: a header of `header_len` bytes, which
    /// `fill` writes, and then `payload`. On a link that maps, a long one leaves at once.
    #[inline(always)]
    pub fn send_parts(
        &mut self,
        header_len: usize,
        fill: impl FnOnce(&mut [u8]),
        payload: Source<'_>,
    ) {
        let is_long = || payload.len() >= LONG_BYTES || self.tray(0).is_some();
        if payload.len() >= TRAYED_BYTES && self.maps && !self.has_backlog() && is_long() {
            // Lending a copy, and not `fill` itself, leaves the header in registers for the rest.
            let mut fill = Some(fill);
            return self.send_long(
                header_len,
                |to| fill.take().into_iter().for_each(|it| it(to)),
                payload,
            );
        }
        let (header, place) = self.reserve(header_len + payload.len()).split_at_mut(header_len);
        fill(header);
        Sink::from(place).copy_from(payload);
    }

    #[inline(never)]
    fn send_long(&mut self, header_len: usize, fill: impl FnOnce(&mut [u8]), payload: Source<'_>) {
        let len = header_len + payload.len();
        assert!(self.carries(len));
        if let Some(tray) = self.tray(0) {
            self.send_in_tray(tray, header_len, fill, payload);
            return self.flush();
        }
        let (begun, stores) = (self.courier.begin(), self.courier.stores());
        // Streaming needs no lap, but a trial of the cache must not be the first to touch its pages.
        self.ends.outbox.writer.start_long(len, self.lap_bytes);
        let (header, place) = self.reserve(len).split_at_mut(header_len);
        fill(header);
        Sink::from(place).store_from(payload, stores);
        if stores == Stores::Streaming {
            self.ends.outbox.writer.seal_streamed();
        }
        self.flush();
        self.courier.count(begun, payload.len(), true);
        self.courier.next_run();
    }

    /// Tells the link how many its node has, itself included. They share the core's caches.
    pub fn set_links(&mut self, links: usize) {
        self.lap_bytes = Caches::here().lap_bytes(0) / links.max(1);
    }

    /// Whether a message of `len` bytes would go straight into the ring, not into the backlog.
    #[inline(always)]
    pub fn can_reserve(&mut self, len: usize) -> bool {
        !self.has_backlog() && self.ends.outbox.writer.make_room(len.min(MAX_MAPPED_MESSAGE))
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
                Next::Record(kind::LAID) => return self.peek_in_tray(),
                other if self.absorb(other) => {}
                _ => return None,
            }
        }
    }

    /// Moves past the message that [`peek`](Self::peek) returned.
    #[inline(always)]
    pub fn consume(&mut self) {
        self.ends.reader.consume();
        if let Some(tray) = self.peeked_tray {
            self.keep_tray(tray);
        }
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
                let hold = grants.given.try_remove(grant.0 as usize);
                hold.or_else(|| self.trays.on_release(grant)).ok_or(MALFORMED)?;
            }
            kind::PIECE => {
                let (head, bytes) = bytes.split_at_checked(size_of::<Piece>()).ok_or(MALFORMED)?;
                let piece: Piece = bytemuck::pod_read_unaligned(head);
                grants
                    .target(piece.grant, piece.offset, bytes.len() as u64)?
                    .copy_from(bytes.into());
            }
            kind::TRAY => {
                let tray = bytemuck::try_pod_read_unaligned(bytes).or(Err(MALFORMED))?;
                self.trays.receive(tray, true).ok_or(MALFORMED)?;
            }
            _ => return Err(MALFORMED),
        }
        Ok(())
    }

    /// Whether messages are waiting for room in the peer's ring.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.ends.outbox.has_backlog()
    }

    /// Starts all that is queued, with one doorbell or system call. In a burst of 16 or more
    /// flushes with less time between them than a send takes, the newest messages are held
    /// back to travel as a batch; a [`poll`](Self::poll) sends them.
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

    /// An owner that sends while it waits for the peer, heartbeats for one, calls this after a
    /// [`poll`](Self::poll) about every 50 ms. On RDMA, the link then sends nothing more while
    /// earlier packets are overdue, which SoftRoCE needs in order to send them again.
    pub fn tick(&mut self) {
        self.wire.tick();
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
