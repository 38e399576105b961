//! TCP: slots and writes travel as frames, and the receiver reads long ones straight into place.

mod incoming;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io::IoSlice;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::slice;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use incoming::Incoming;
use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendFlags};
use socket2::SockRef;

use super::{Burst, InFlight, Put, Wire};
use crate::connect::{Poller, Signal};
use crate::link::{Ends, Location};
use crate::memory::{Hold, Source};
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
    incoming: Incoming,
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
        incoming: Incoming::new(),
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
        while self.incoming.place(ends)? && total < TURN_BYTES {
            if is_drained {
                return Ok(true);
            }
            let count;
            (count, is_drained) =
                self.incoming.receive(&self.socket, self.signal.has_ended(), ends)?;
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
