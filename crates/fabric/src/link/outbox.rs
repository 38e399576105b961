//! What a link has yet to send: the ring, and a backlog for when the ring is full.

use std::collections::VecDeque;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::Grant;
use crate::memory::{Hold, Sink};
use crate::ring::{MAX_MESSAGE, Writer};

/// The kinds of record in a ring.
pub(super) mod kind {
    /// A message for the link's user.
    pub const MESSAGE: u8 = 0;
    /// The terms of a grant.
    pub const GRANT: u8 = 1;
    /// The end of a grant.
    pub const RELEASE: u8 = 2;
    /// A [`Piece`](super::Piece) and its bytes.
    pub const PIECE: u8 = 3;
    /// A tray, which is the receiver's from now on.
    pub const TRAY: u8 = 4;
    /// Where in such a tray a message lies.
    pub const LAID: u8 = 5;
}

/// Where a part of a staged write goes. Writes are staged through the ring when either end's
/// memory can be neither mapped nor registered.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(super) struct Piece {
    pub(super) grant: Grant,
    pub(super) offset: u64,
}

const PIECE_BYTES: usize = MAX_MESSAGE - size_of::<Piece>();
/// A backlog that has grown past this gives its memory back once it is empty. One group's credit takes less.
const KEPT_BYTES: usize = 1 << 20;

enum Queued {
    /// Its kind and length.
    Record(u8, usize),
    Staged {
        from: Hold,
        range: Range<usize>,
        to: Piece,
    },
}

pub(crate) struct Outbox {
    pub(crate) writer: Writer,
    backlog: VecDeque<Queued>,
    /// The bytes of its records, from `first` on.
    bytes: Vec<u8>,
    first: usize,
}

impl Outbox {
    pub(super) fn new(writer: Writer) -> Self {
        Self { writer, backlog: VecDeque::new(), bytes: Vec::new(), first: 0 }
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Appends a record for the caller to fill.
    #[inline(always)]
    pub(super) fn record(&mut self, kind: u8, len: usize) -> &mut [u8] {
        if self.backlog.is_empty() && self.writer.make_room(len) {
            self.writer.push(kind, len)
        } else {
            self.queue(kind, len)
        }
    }

    #[inline(never)]
    fn queue(&mut self, kind: u8, len: usize) -> &mut [u8] {
        if self.first > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.first));
        }
        self.backlog.push_back(Queued::Record(kind, len));
        let start = self.bytes.len();
        self.bytes.resize(start + len, 0);
        &mut self.bytes[start..]
    }

    pub(super) fn stage(&mut self, from: Hold, range: Range<usize>, to: Piece) {
        self.backlog.push_back(Queued::Staged { from, range, to });
    }

    /// Moves as much of the backlog into the ring as fits. Returns whether anything moved.
    pub(super) fn drain(&mut self) -> bool {
        let mut moved = false;
        while let Some(queued) = self.backlog.front_mut() {
            let finished = match queued {
                &mut Queued::Record(kind, len) if self.writer.make_room(len) => {
                    self.writer.push(kind, len).copy_from_slice(&self.bytes[self.first..][..len]);
                    self.first += len;
                    true
                }
                Queued::Staged { from, range, to } if self.writer.make_room(MAX_MESSAGE) => {
                    let len = range.len().min(PIECE_BYTES);
                    let record = self.writer.push(kind::PIECE, size_of::<Piece>() + len);
                    let (head, bytes) = record.split_at_mut(size_of::<Piece>());
                    head.copy_from_slice(bytemuck::bytes_of(to));
                    let source = from.source().slice(range.start..range.start + len);
                    Sink::from(bytes).copy_from(source.expect("checked when the write was made"));
                    range.start += len;
                    to.offset += len as u64;
                    range.start == range.end
                }
                _ => break,
            };
            if finished {
                self.backlog.pop_front();
            }
            moved = true;
        }
        if self.backlog.is_empty() && self.bytes.capacity() > KEPT_BYTES {
            (self.backlog, self.bytes, self.first) = Default::default();
        }
        moved
    }
}

#[cfg(test)]
mod tests {
    use crate::Pool;
    use crate::sim::Sim;

    #[test]
    fn a_backlog_reuses_its_memory_and_keeps_little_once_it_is_empty() {
        let pool = Pool::new().unwrap();
        let (mut near, mut far) = Sim::shared_memory_link(&pool, &pool).unwrap();
        let (mut numbers, mut expected) = (0u32.., 0u32..);
        for (ahead, rounds, most_bytes) in [(100, 2000, 1 << 20), (1000, 0, 16 << 20)] {
            for round in 0..ahead + rounds + ahead {
                if round < ahead + rounds {
                    near.send(&numbers.next().unwrap().to_ne_bytes().repeat(2000)).unwrap();
                }
                near.poll();
                assert!(near.ends.outbox.bytes.len() <= most_bytes);
                if round >= ahead {
                    let message = expected.next().unwrap().to_ne_bytes().repeat(2000);
                    assert!(far.peek().unwrap() == message);
                    far.consume();
                }
            }
            assert!(near.ends.outbox.bytes.capacity() <= super::KEPT_BYTES);
        }
    }
}
