//! TCP: slots and writes travel as frames, and the receiver reads long ones straight into place.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::AsFd;
use std::slice;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendFlags};
use socket2::SockRef;

use super::{Burst, InFlight, Put, Wire};
use crate::connect::{Poller, Signal};
use crate::link::{Ends, Location};
use crate::memory::{Hold, Sink, Source};
use crate::ring::{Epoch, Reader, Ring, Want, Writer};
use crate::{Error, Fabric, Grant, Link, Speed};

const SLOTS: u64 = 32;
/// The kernel takes more only while less than this time's worth is unsent, so that its queues
/// cannot undo the order of a plan, or hold control messages up.
const UNSENT_S: f64 = 0.5e-3;
const UNSENT_BYTES: [usize; 2] = [16 << 10, 128 << 10];
/// The most that one poll reads, and that one flush writes.
const TURN_BYTES: usize = 2 << 20;
const FRAMES_PER_CALL: usize = 16;
/// In a burst, so many slots may wait for one system call.
const HELD_SLOTS: usize = 4;
/// How far a read goes beyond the frame at hand, since a copy costs less than a system call. It is
/// little while the peer has a grant, so that its writes are not copied twice.
const AHEAD_BYTES: [usize; 2] = [512, 36 << 10];

/// What precedes each body. A slot has no grant, and its epoch as the position.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Head {
    is_slot: u32,
    grant: Grant,
    position: u64,
    len: u64,
}

const HEAD_BYTES: usize = size_of::<Head>();

/// A frame to send. Its body is a slot of the writer's ring, or the memory of a put in flight.
struct Frame {
    head: Head,
    body: *const u8,
}

struct Tcp {
    socket: TcpStream,
    signal: Signal,
    burst: Burst,
    speed: Speed,
    window: usize,
    frames: VecDeque<Frame>,
    /// How much of the first frame has been sent.
    sent: usize,
    /// Whether the socket has refused more since the poller last woke for it.
    full: bool,
    in_flight: InFlight,
    /// What has been read ahead, and the part of it that has yet to go to its place.
    ahead: Box<[u8]>,
    unplaced: Range<usize>,
    /// The frame whose body is being read, and how much of that has come.
    body: Option<(Head, usize)>,
}

// SAFETY: frames point at memory that the link's ring or `in_flight` keeps, on any thread.
unsafe impl Send for Tcp {}

pub(crate) fn link(socket: TcpStream, poller: &Arc<Poller>, burst: Burst) -> Result<Link, Error> {
    socket.set_nonblocking(true).map_err(Error::during("set up a socket"))?;
    let mut wire = Tcp {
        signal: poller.watch(&[socket.as_fd()], true)?,
        socket,
        burst,
        speed: Speed::SOCKET,
        window: 0,
        frames: VecDeque::new(),
        sent: 0,
        full: false,
        in_flight: InFlight::default(),
        ahead: vec![0; AHEAD_BYTES[1]].into(),
        unplaced: 0..0,
        body: None,
    };
    wire.tune(Speed::SOCKET)?;
    let ring = || Ring::create(SLOTS, crate::MAX_MESSAGE).map(|(ring, _)| ring);
    Ok(Link::new(wire, Writer::new(ring()?), Reader::new(ring()?)))
}

impl Tcp {
    fn queue(&mut self, is_slot: bool, grant: Grant, position: u64, body: Source<'_>) {
        let head = Head { is_slot: is_slot.into(), grant, position, len: body.len() as u64 };
        self.frames.push_back(Frame { head, body: body.as_ptr() });
    }

    fn queue_slots(&mut self, ends: &mut Ends) {
        while let Some((epoch, slot)) = ends.outbox.writer.ship() {
            self.queue(true, Grant(0), epoch.0, slot);
        }
    }

    /// One system call for the first few frames.
    fn send(&self) -> Result<usize, Errno> {
        let mut parts = [IoSlice::new(&[]); 2 * FRAMES_PER_CALL];
        for (pair, frame) in parts.chunks_mut(2).zip(&self.frames) {
            pair[0] = IoSlice::new(bytemuck::bytes_of(&frame.head));
            // SAFETY: a slot is kept until its credit is stored, and a put until it is popped,
            // both after the frame has gone. Only the kernel reads through this slice.
            pair[1] =
                IoSlice::new(unsafe { slice::from_raw_parts(frame.body, frame.head.len as usize) });
        }
        let mut parts = &mut parts[..2 * self.frames.len().min(FRAMES_PER_CALL)];
        IoSlice::advance_slices(&mut parts, self.sent);
        net::sendmsg(&self.socket, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
    }

    /// Where the rest of the current body goes. `None` while the ring has no room for it.
    fn destination<'a>(ends: &'a Ends, head: Head, done: usize) -> Result<Option<Sink<'a>>, Error> {
        let whole = if head.is_slot == 0 {
            ends.grants.target(head.grant, head.position, head.len)?
        } else {
            let Some(epoch) = ends.reader.awaited() else { return Ok(None) };
            // SAFETY: the reader has finished the slot's last lap, and does not trust this one yet.
            let slot = unsafe { ends.reader.ring.slot_tail(epoch, head.len as usize) };
            slot.ok_or(Error::Protocol("a slot has an impossible length"))?
        };
        Ok(whole.slice(done..head.len as usize))
    }

    /// Notes that `done` bytes of the body of `head` are in place.
    fn advance(&mut self, ends: &mut Ends, head: Head, done: usize) -> Result<(), Error> {
        self.body = (done as u64 != head.len).then_some((head, done));
        match self.body {
            None if head.is_slot != 0 => ends.reader.trust(Epoch(head.position)),
            _ => Ok(()),
        }
    }

    /// Puts all that has been read ahead in place, but for a part of a head, which moves to the
    /// front. Returns `false` if the ring has no room for the frame at hand.
    fn place(&mut self, ends: &mut Ends) -> Result<bool, Error> {
        loop {
            let bytes = &self.ahead[self.unplaced.clone()];
            if let Some((head, done)) = self.body {
                let Some(sink) = Self::destination(ends, head, done)? else { return Ok(false) };
                let count = bytes.len().min(sink.source().len());
                sink.slice(0..count).into_iter().for_each(|to| to.copy_from(bytes[..count].into()));
                self.unplaced.start += count;
                self.advance(ends, head, done + count)?;
                if self.body.is_some() {
                    break;
                }
            } else if let Some(head) = bytes.get(..HEAD_BYTES) {
                self.body = Some((bytemuck::pod_read_unaligned(head), 0));
                self.unplaced.start += HEAD_BYTES;
            } else {
                break;
            }
        }
        self.ahead.copy_within(self.unplaced.clone(), 0);
        self.unplaced = 0..self.unplaced.len();
        Ok(true)
    }

    /// After [`place`](Self::place): one system call for the rest of a body, and what follows it.
    /// Returns the bytes read, and whether the socket has nothing more to tell.
    fn receive(&mut self, ends: &mut Ends) -> Result<(usize, bool), Error> {
        let sink = self.body.map(|(head, done)| Self::destination(ends, head, done)).transpose()?;
        let body = sink.flatten().map_or(&mut [][..], |sink| {
            // SAFETY: the sink is valid for writing, and only the kernel uses this slice.
            unsafe { slice::from_raw_parts_mut(sink.as_ptr(), sink.source().len()) }
        });
        let end = AHEAD_BYTES[usize::from(ends.grants.given.is_empty())];
        let ahead = &mut self.ahead[self.unplaced.end..end];
        let (wanted, room) = (body.len(), body.len() + ahead.len());
        let count = match rustix::io::readv(&self.socket, &mut [body, ahead].map(IoSliceMut::new)) {
            Ok(0) => return Err(Error::Closed),
            Ok(count) => count,
            Err(Errno::AGAIN) => return Ok((0, true)),
            Err(error) => return Err(Error::on_socket(error)),
        };
        if let Some((head, done)) = self.body {
            self.advance(ends, head, done + count.min(wanted))?;
        }
        self.unplaced.end += count.saturating_sub(wanted);
        // The poller announces whatever comes after a short read, but not an end that came before it.
        Ok((count, count < room && !self.signal.has_ended()))
    }
}

impl Wire for Tcp {
    fn fabric(&self) -> Fabric {
        Fabric::Tcp
    }

    fn speed(&self) -> Speed {
        self.speed
    }

    fn tune(&mut self, speed: Speed) -> Result<(), Error> {
        let unsent = speed.bytes_in(UNSENT_S, UNSENT_BYTES);
        (self.speed, self.window) = (speed, 4 * unsent);
        let socket = SockRef::from(&self.socket);
        socket.set_tcp_notsent_lowat(unsent as u32).map_err(Error::during("set up a socket"))
    }

    fn nudge(&mut self) {
        self.signal.raise();
    }

    fn locate(&mut self, _hold: &Hold) -> Option<Location> {
        Some(Location::default())
    }

    fn put(&mut self, ends: &mut Ends, put: Put) -> Result<(), Put> {
        self.queue_slots(ends);
        self.queue(false, put.to.grant, put.offset, put.source());
        self.in_flight.push(put);
        Ok(())
    }

    fn in_flight(&self) -> usize {
        self.in_flight.bytes
    }

    fn window(&self) -> usize {
        self.window
    }

    fn flush(&mut self, ends: &mut Ends) -> Result<(), Error> {
        // The kernel's flow control stands in for credit.
        ends.reader.take_credit();
        if self.full {
            return Ok(());
        }
        self.queue_slots(ends);
        let may_hold = self.in_flight.bytes == 0 && self.frames.len() < HELD_SLOTS;
        if ends.outbox.writer.is_open() && self.burst.holds(may_hold) {
            return Ok(());
        }
        ends.outbox.writer.seal();
        self.queue_slots(ends);
        let mut total = 0;
        while !self.frames.is_empty() {
            if total >= TURN_BYTES {
                self.signal.raise();
                break;
            }
            let count = match self.send() {
                Ok(count) => count,
                // What a closed peer sent last is still to be read; `poll` finds the end after it.
                Err(Errno::AGAIN | Errno::PIPE | Errno::CONNRESET) => {
                    self.full = true;
                    break;
                }
                Err(error) => return Err(Error::on_socket(error)),
            };
            total += count;
            self.sent += count;
            while let Some(&Frame { head, .. }) = self.frames.front()
                && let Some(rest) = self.sent.checked_sub(HEAD_BYTES + head.len as usize)
            {
                self.sent = rest;
                self.frames.pop_front();
                match head.is_slot {
                    0 => self.in_flight.pop(),
                    _ => Epoch(head.position).publish(ends.outbox.writer.ring.credit()),
                }
            }
        }
        self.burst.on_sent();
        Ok(())
    }

    fn poll(&mut self, ends: &mut Ends) -> Result<bool, Error> {
        self.burst.on_poll();
        if !self.signal.take() {
            return Ok(false);
        }
        self.full = false;
        let (mut total, mut is_drained) = (0, false);
        while self.place(ends)? && total < TURN_BYTES {
            if is_drained {
                return Ok(true);
            }
            let count;
            (count, is_drained) = self.receive(ends)?;
            ends.bytes_heard += count as u64;
            total += count;
        }
        self.signal.raise();
        Ok(true)
    }

    fn arm(&mut self, _ends: &mut Ends, _want: Want) -> Result<(), Error> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{Ipv4Addr, TcpListener};
    use std::time::Instant;

    use super::*;
    use crate::wire::Pacer;
    use crate::{Access, Loan, Pool};

    /// A link, and the other end of its socket.
    fn end() -> (Link, TcpStream) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let far = listener.accept().unwrap().0;
        [&socket, &far].iter().for_each(|it| it.set_nodelay(true).unwrap());
        let burst = Burst::new(&Pacer::new(Instant::now));
        (link(socket, &Poller::new().unwrap(), burst).unwrap(), far)
    }

    /// Passes on what has come, in pieces of any length, each of which `link` reads by itself.
    fn relay(random: &mut fastrand::Rng, from: &TcpStream, (link, to): (&mut Link, &TcpStream)) {
        let most = 2 << random.u32(..16);
        let (mut from, mut to, mut bytes) = (from, to, vec![0; random.usize(1..most)]);
        from.set_nonblocking(true).unwrap();
        let count = from.read(&mut bytes).unwrap_or(0);
        to.write_all(&bytes[..count]).unwrap();
        link.poll_alone();
    }

    #[test]
    fn frames_arrive_whole_wherever_the_reads_cut_them() {
        for seed in 0..30 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let ((mut sender, sent), (mut receiver, received)) = (end(), end());
            let bytes = Vec::from_iter((0..6000).map(|_| random.u8(..)));
            let pool = Pool::new().unwrap();
            let [source, target] =
                [pool.copy_of(&bytes), pool.zeroed(6000)].map(|it| Loan::from(it.unwrap()));
            let grant = receiver.grant(&target, Access::Write).unwrap();
            receiver.send(&[]).unwrap();
            receiver.flush();
            while sender.peek().is_none() {
                relay(random, &received, (&mut sender, &sent));
            }
            // There are more slots than the ring has, and after the grant's end reads go far ahead.
            let lens = Vec::from_iter((0..120).map(|_| random.usize(..6000) >> random.u32(..10)));
            for (index, &len) in lens.iter().enumerate() {
                match index {
                    ..60 => sender
                        .write(&source, 100 * index..100 * index + 100, grant, 100 * index)
                        .unwrap(),
                    60 => sender.release(grant),
                    _ => {}
                }
                sender.send(&bytes[..len]).unwrap();
                sender.poll_alone();
            }
            for &len in &lens {
                while receiver.peek().is_none() || random.bool() {
                    sender.poll_alone();
                    relay(random, &sent, (&mut receiver, &received));
                    assert_eq!(receiver.failure(), None, "seed {seed}");
                }
                assert_eq!(receiver.peek(), Some(&bytes[..len]), "seed {seed}");
                receiver.consume();
            }
            assert!(target.into_buffer().ok().unwrap()[..] == bytes, "seed {seed}");
        }
    }
}
