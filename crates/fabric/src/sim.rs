//! A seeded fabric in virtual time, which does the worst that the contracts allow.
//!
//! Every write is cut into pieces that land at random times: an epoch word may land before its
//! payload, a later write before an earlier one, and a source is read as late as possible. The
//! same seed and the same calls give the same run.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::link::{Ends, Location};
use crate::memory::{Hold, Sink, Source};
use crate::ring::{Epoch, Reader, Ring, Want, Writer};
use crate::wire::{Put, Wire, shm};
use crate::{Error, Fabric, Link, Pool, Speed};

/// The longest that any byte is delayed, short of a partition.
pub const MAX_DELAY: Duration = Duration::from_micros(500);

/// A simulated network between hosts, which the caller numbers.
#[derive(Clone)]
pub struct Sim(Arc<Mutex<World>>);

struct World {
    random: fastrand::Rng,
    now: Duration,
    /// Link `i` is paths `2i` and `2i + 1`.
    paths: Vec<Path>,
    /// All rings that were ever made, as making one costs more than all that is sent through it.
    rings: Vec<Ring>,
    written: u64,
    /// What links say that a hop takes. Where it is long, longer calls do without a handshake.
    hop: Duration,
}

/// One direction of a link.
#[derive(Default)]
struct Path {
    hosts: (usize, usize),
    packets: VecDeque<Packet>,
    in_flight: usize,
    cut: bool,
    /// Whether the sending end has gone.
    closed: bool,
}

struct Packet {
    body: Body,
    /// The ranges that have yet to land, and when each will.
    pieces: Vec<(Duration, Range<usize>)>,
}

enum Body {
    Slot(Epoch, Vec<u8>),
    Credit(Epoch),
    Put(Put),
}

impl Sim {
    /// A network without links, at time zero.
    pub fn new(seed: u64) -> Self {
        let (random, (now, paths, rings, written)) =
            (fastrand::Rng::with_seed(seed), Default::default());
        let hop = MAX_DELAY * [0, 0, 1, 16][random.clone().usize(..4)];
        Self(Arc::new(Mutex::new(World { random, now, paths, rings, written, hop })))
    }

    /// Like [`new`](Self::new), and takes over this network's memory, which makes links cheap.
    pub fn followed_by(&self, seed: u64) -> Self {
        let next = Self::new(seed);
        next.0.lock().rings = std::mem::take(&mut self.0.lock().rings);
        next
    }

    /// A link between hosts `a` and `b`, with a ring size and a window chosen by the seed.
    /// Dropping an end kills it: what it still had in flight is lost.
    pub fn link(&self, a: usize, b: usize) -> Result<(Link, Link), Error> {
        let mut world = self.0.lock();
        let (slots, window) = (4 << world.random.u32(0..3), 1 << world.random.u32(12..20));
        let first = world.paths.len();
        world.paths.extend([(a, b), (b, a)].map(|hosts| Path { hosts, ..Path::default() }));
        drop(world);
        let end = |path| {
            let ring = || self.0.lock().ring(slots);
            let (writer, reader) = (Writer::new(ring()?), Reader::new(ring()?));
            Ok::<_, Error>(Link::new(SimWire { sim: self.clone(), path, window }, writer, reader))
        };
        Ok((end(first)?, end(first + 1)?))
    }

    /// A real shared-memory link that needs no endpoint, to mix with simulated ones.
    pub fn shared_memory_link(a: &Pool, b: &Pool) -> Result<(Link, Link), Error> {
        let sockets = UnixStream::pair().map_err(Error::during("make a socket pair"))?;
        let ends = (shm::Offered::new(sockets.0, a)?, shm::Offered::new(sockets.1, b)?);
        Ok((ends.0.finish(None)?, ends.1.finish(None)?))
    }

    /// Silently stops, or resumes, all traffic on the links that exist between two hosts.
    pub fn partition(&self, a: usize, b: usize, cut: bool) {
        for path in &mut self.0.lock().paths {
            if path.hosts == (a, b) || path.hosts == (b, a) {
                path.cut = cut;
            }
        }
    }

    /// Breaks the links between two hosts, so that each end takes the other to have closed it.
    pub fn sever(&self, a: usize, b: usize) {
        for path in &mut self.0.lock().paths {
            path.closed |= path.hosts == (a, b) || path.hosts == (b, a);
        }
    }

    /// The bytes that have been written to all links.
    pub fn written(&self) -> u64 {
        self.0.lock().written
    }

    /// The virtual time.
    pub fn now(&self) -> Duration {
        self.0.lock().now
    }

    /// Lets virtual time pass.
    pub fn advance(&self, by: Duration) {
        self.0.lock().now += by;
    }

    /// Flushes and polls `links`, letting time pass, until nothing moves.
    pub fn settle(&self, links: &mut [&mut Link]) {
        links.iter_mut().for_each(|link| link.flush());
        loop {
            self.advance(MAX_DELAY);
            if links.iter_mut().filter_map(|link| link.poll().then_some(())).count() == 0 {
                return;
            }
        }
    }
}

impl World {
    fn ring(&mut self, slots: u64) -> Result<Ring, Error> {
        if let Some(ring) = self.rings.iter_mut().find_map(|ring| ring.renew(slots)) {
            return Ok(ring);
        }
        let ring = Ring::create(slots, crate::MAX_MESSAGE)?.0;
        self.rings.push(ring.clone());
        Ok(ring)
    }

    fn send(&mut self, path: usize, body: Body, len: usize) {
        self.written += len as u64;
        let mut cuts: Vec<_> = (0..3).map(|_| self.random.usize(0..=len)).chain([0, len]).collect();
        cuts.sort_unstable();
        let longest = MAX_DELAY / (1 << self.random.u32(0..8));
        let pieces = cuts
            .windows(2)
            .map(|cut| (self.now + longest.mul_f64(self.random.f64()), cut[0]..cut[1]));
        let pieces = pieces.collect();
        if !self.paths[path ^ 1].closed {
            self.paths[path].packets.push_back(Packet { body, pieces });
        }
    }

    fn send_slots(&mut self, path: usize, ends: &mut Ends) {
        while let Some((epoch, slot)) = ends.outbox.writer.ship() {
            let mut bytes = vec![0; slot.len()];
            Sink::from(&mut bytes[..]).copy_from(slot);
            self.send(path, Body::Slot(epoch, bytes), slot.len());
        }
    }
}

impl Body {
    fn land(&self, ends: &Ends, piece: Range<usize>) -> Result<(), Error> {
        let (source, sink) = match self {
            Self::Credit(_) => return Ok(()),
            Self::Put(put) => (
                put.source(),
                Some(ends.grants.target(put.to.grant, put.offset, put.range.len() as u64)?),
            ),
            // SAFETY: the writer had credit for this slot, and the reader does not trust it yet.
            Self::Slot(epoch, bytes) => (Source::from(&bytes[..]), unsafe {
                ends.reader.ring.slot_tail(*epoch, bytes.len())
            }),
        };
        let pair = sink.and_then(|sink| sink.slice(piece.clone())).zip(source.slice(piece));
        pair.map(|(sink, source)| sink.copy_from(source))
            .ok_or(Error::Protocol("a piece lies outside its write"))
    }
}

struct SimWire {
    sim: Sim,
    /// The path on which this end sends.
    path: usize,
    window: usize,
}

impl Wire for SimWire {
    fn fabric(&self) -> Fabric {
        Fabric::Sim
    }

    fn speed(&self) -> Speed {
        let hop_s = self.sim.0.lock().hop.as_secs_f64();
        Speed::SOCKET.across(MAX_DELAY.as_secs_f64() / self.window as f64, hop_s)
    }

    /// Now and then memory cannot be registered.
    fn locate(&mut self, _hold: &Hold) -> Option<Location> {
        (self.sim.0.lock().random.u32(0..8) != 0).then(Location::default)
    }

    fn put(&mut self, ends: &mut Ends, put: Put) -> Result<(), Put> {
        if self.locate(&put.from).is_none() {
            return Err(put);
        }
        let (mut world, len) = (self.sim.0.lock(), put.range.len());
        world.send_slots(self.path, ends);
        world.paths[self.path].in_flight += len;
        world.send(self.path, Body::Put(put), len);
        Ok(())
    }

    fn in_flight(&self) -> usize {
        self.sim.0.lock().paths[self.path].in_flight
    }

    fn window(&self) -> usize {
        self.window
    }

    fn flush(&mut self, ends: &mut Ends) -> Result<(), Error> {
        let mut world = self.sim.0.lock();
        ends.outbox.writer.seal();
        world.send_slots(self.path, ends);
        if let Some(epoch) = ends.reader.take_credit() {
            world.send(self.path, Body::Credit(epoch), 0);
        }
        Ok(())
    }

    fn poll(&mut self, ends: &mut Ends) -> Result<bool, Error> {
        let mut world = self.sim.0.lock();
        let now = world.now;
        let path = &mut world.paths[self.path ^ 1];
        if path.cut {
            return Ok(false);
        } else if path.closed {
            return Err(Error::Closed);
        }
        let mut moved = false;
        for Packet { body, pieces } in path.packets.iter_mut().rev() {
            for (_, piece) in pieces.extract_if(.., |(due, _)| *due <= now) {
                body.land(ends, piece)?;
                moved = true;
            }
        }
        // Only completions keep their order.
        while path.packets.front().is_some_and(|packet| packet.pieces.is_empty()) {
            match path.packets.pop_front().map(|packet| packet.body) {
                Some(Body::Slot(epoch, _)) => ends.reader.trust(epoch)?,
                Some(Body::Credit(epoch)) => epoch.publish(ends.outbox.writer.ring.credit()),
                Some(Body::Put(put)) => path.in_flight -= put.range.len(),
                None => {}
            }
        }
        Ok(moved)
    }

    fn arm(&mut self, _ends: &mut Ends, _want: Want) -> Result<(), Error> {
        Ok(())
    }

    fn fence(&mut self, _granted: Vec<Hold>) {
        let mut world = self.sim.0.lock();
        world.paths[self.path].closed = true;
        world.paths[self.path].packets.clear();
        world.paths[self.path ^ 1].packets.clear();
    }
}
