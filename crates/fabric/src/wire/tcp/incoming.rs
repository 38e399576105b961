//! Reads frames from a socket: long bodies straight into place, and many short ones at once.

use std::io::IoSliceMut;
use std::net::TcpStream;
use std::ops::Range;
use std::slice;

use rustix::io::Errno;

use super::{HEAD_BYTES, Head};
use crate::Error;
use crate::link::Ends;
use crate::memory::Sink;
use crate::ring::Epoch;

/// How far a read goes beyond the frame at hand, since a copy costs less than a system call. It is
/// little while the peer has a grant, so that its writes are not copied twice.
const AHEAD_BYTES: [usize; 2] = [512, 36 << 10];

pub(super) struct Incoming {
    /// What has been read ahead, and the part of it that has yet to go to its place.
    ahead: Box<[u8]>,
    unplaced: Range<usize>,
    /// The frame whose body is being read, and how much of that has come.
    body: Option<(Head, usize)>,
}

impl Incoming {
    pub(super) fn new() -> Self {
        Self { ahead: vec![0; AHEAD_BYTES[1]].into(), unplaced: 0..0, body: None }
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
    pub(super) fn place(&mut self, ends: &mut Ends) -> Result<bool, Error> {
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
    pub(super) fn receive(
        &mut self,
        socket: &TcpStream,
        has_ended: bool,
        ends: &mut Ends,
    ) -> Result<(usize, bool), Error> {
        let sink = self.body.map(|(head, done)| Self::destination(ends, head, done)).transpose()?;
        let body = sink.flatten().map_or(&mut [][..], |sink| {
            // SAFETY: the sink is valid for writing, and only the kernel uses this slice.
            unsafe { slice::from_raw_parts_mut(sink.as_ptr(), sink.source().len()) }
        });
        let end = AHEAD_BYTES[usize::from(ends.grants.given.is_empty())];
        let ahead = &mut self.ahead[self.unplaced.end..end];
        let (wanted, room) = (body.len(), body.len() + ahead.len());
        let count = match rustix::io::readv(socket, &mut [body, ahead].map(IoSliceMut::new)) {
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
        Ok((count, count < room && !has_ended))
    }
}
