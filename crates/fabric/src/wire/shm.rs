//! Shared memory: each end stores straight into the other's ring, and maps the other's pool.
//!
//! A Unix socket passes the files at the start. After that it carries only wake-ups, and its
//! end of file says that the peer will never touch this end's memory again.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use super::{Put, Wire};
use crate::connect::{Poller, Signal, drain_socket};
use crate::link::{Ends, Location, Terms, Trays};
use crate::memory::{Hold, Mapping};
use crate::ring::{Reader, Ring, Want, Writer, announce_sleep, must_wake};
use crate::{Error, Fabric, Link, MAX_MAPPED_MESSAGE, Pool, Speed};

const SLOTS: u64 = 64;
/// How many of the peer's arenas stay mapped after their grants have ended.
const MAPPINGS: usize = 128;

struct Shm {
    socket: Arc<UnixStream>,
    signal: Signal,
    pool: Pool,
    peer_pool: OwnedFd,
    /// The peer's arenas by their offset in its file, those in use towards the front.
    mappings: VecDeque<(u64, Arc<Mapping>)>,
}

/// An end that has sent its files, and waits for the peer's.
pub(crate) struct Offered {
    socket: UnixStream,
    ring: Ring,
    trays: OwnedFd,
    pool: Pool,
}

impl Offered {
    pub(crate) fn new(socket: UnixStream, pool: &Pool) -> Result<Self, Error> {
        let (ring, ring_file) = Ring::create(SLOTS, MAX_MAPPED_MESSAGE)?;
        let trays = Trays::file()?;
        let files = [ring_file.as_fd(), trays.as_fd(), pool.file().as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let send =
            || net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL);
        rustix::io::retry_on_intr(send).map_err(Error::on_socket)?;
        Ok(Self { socket, ring, trays, pool: pool.clone() })
    }

    /// Takes the peer's files. Without a poller, the socket is read at every poll.
    pub(crate) fn finish(self, poller: Option<&Arc<Poller>>) -> Result<Link, Error> {
        let Self { socket, ring, trays, pool } = self;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let receive = || {
            net::recvmsg(
                &socket,
                &mut [IoSliceMut::new(&mut [0])],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        };
        if rustix::io::retry_on_intr(receive).map_err(Error::on_socket)?.bytes == 0 {
            return Err(Error::Closed);
        }
        let files = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(files)) => files.collect(),
            _ => Vec::new(),
        };
        let [peer_ring, peer_trays, peer_pool] =
            <[OwnedFd; 3]>::try_from(files).map_err(|_| Error::System {
                action: "receive the peer's memory".into(),
                reason: "too many open files; raise `ulimit -n`".into(),
            })?;
        let writer = Writer::new(Ring::open(peer_ring, SLOTS, MAX_MAPPED_MESSAGE)?);
        let signal = match poller {
            Some(poller) => poller.watch(&[socket.as_fd()], false)?,
            None => Signal::always(),
        };
        let socket = Arc::new(socket);
        let wire = Shm { socket, signal, pool, peer_pool, mappings: VecDeque::new() };
        let mut link = Link::new(wire, writer, Reader::in_place(ring));
        link.trays = Trays::new(trays, peer_trays)?;
        Ok(link)
    }
}

impl Shm {
    #[cold]
    #[inline(never)]
    fn wake_peer(&self) {
        // A full socket holds a wake-up already, and `poll` reports a closed one.
        let _ = net::send(&self.socket, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    }
}

impl Wire for Shm {
    fn fabric(&self) -> Fabric {
        Fabric::Shm
    }

    fn speed(&self) -> Speed {
        Speed::MEMORY
    }

    fn locate(&mut self, hold: &Hold) -> Option<Location> {
        let region = hold.region()?;
        let within = hold.source().as_ptr().addr() - region.memory.start.addr().get();
        Some([region.offset_in(self.pool.file())?, region.memory.len as u64, within as u64])
    }

    fn maps(&self) -> bool {
        true
    }

    fn map(&mut self, terms: &Terms) -> Result<Option<(Arc<Mapping>, usize)>, Error> {
        let [arena, len, within] = terms.location;
        let index = match self.mappings.iter().position(|(offset, _)| *offset == arena) {
            // What is in use moves up, and so never falls off the end.
            Some(index) => {
                self.mappings.swap(index, index / 2);
                index / 2
            }
            None => {
                let mapping = Mapping::new(&self.peer_pool, arena, len as usize, false)
                    .map_err(Error::during("map the peer's memory"))?;
                self.mappings.push_front((arena, Arc::new(mapping)));
                self.mappings.truncate(MAPPINGS);
                0
            }
        };
        Ok(Some((self.mappings[index].1.clone(), within as usize)))
    }

    /// Memory that is mapped never gets here, and other memory is staged.
    fn put(&mut self, _ends: &mut Ends, put: Put) -> Result<(), Put> {
        Err(put)
    }

    fn in_flight(&self) -> usize {
        0
    }

    fn window(&self) -> usize {
        usize::MAX
    }

    fn flush(&mut self, ends: &mut Ends) -> Result<(), Error> {
        let writer = &mut ends.outbox.writer;
        writer.seal();
        let credit = ends.reader.take_credit().map(|_| Want::Room);
        let shipped = writer.ship_in_place();
        let news = if shipped { Some(Want::Messages) } else { credit };
        if news.is_some_and(|news| must_wake(writer.ring.sleeping(), news)) {
            self.wake_peer();
        }
        if shipped {
            writer.claim_ahead();
            ends.reader.expect_answer();
        }
        Ok(())
    }

    fn poll(&mut self, _ends: &mut Ends) -> Result<bool, Error> {
        if self.signal.take() { drain_socket(&self.socket) } else { Ok(false) }
    }

    fn arm(&mut self, ends: &mut Ends, want: Want) -> Result<(), Error> {
        announce_sleep(ends.reader.ring.sleeping(), want);
        Ok(())
    }

    /// A peer that is stalled cannot be stopped from storing, so its pages are retired.
    fn fence(&mut self, granted: Vec<Hold>) {
        let _ = self.socket.shutdown(Shutdown::Write);
        let socket = self.socket.clone();
        self.pool.retire(granted, move || drain_socket(&socket) == Err(Error::Closed));
    }
}
