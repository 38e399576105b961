//! Trays: blocks of memory that the two ends of a link on shared memory pass back and forth.
//!
//! A core that reads a line which another has changed takes it over, and can then write it at no
//! cost. Taking it back from there is several times as slow as that read. So where bytes go both
//! ways, an end fills the tray that it has just emptied. Where they go one way, the sender soon
//! has no tray, and uses the ring or its own buffers.

use std::os::fd::{AsFd, OwnedFd};

use bytemuck::{Pod, Zeroable};

use super::outbox::kind;
use super::{Grant, Link};
use crate::Error;
use crate::memory::{Hold, Loan, Mapping, Sink, Source, Stores, memfd};

/// The most that a tray holds. Its pages count only once they are used.
pub const TRAY_BYTES: usize = 256 << 10;
/// How many each end brings: a reduction has three blocks on their way.
const BROUGHT: u32 = 4;
const FILE_BYTES: usize = BROUGHT as usize * TRAY_BYTES;
/// Trays are named like grants, from this number on.
const FIRST: u32 = 1 << 31;
const LINE_BYTES: usize = 64;

/// A link's trays. Each end counts those that it has brought first.
#[derive(Default)]
pub(crate) struct Trays {
    /// This end's file and the peer's, if the link has trays.
    files: Option<[Mapping; 2]>,
    /// A bit for each that is at this end.
    here: u32,
    /// Those of them that are empty. The one that was emptied last is last.
    empty: Vec<u32>,
    /// A bit for each that came with a block, and is yet to be released.
    full: u32,
    /// For each that went with a block, until the peer has released it.
    receipts: [Option<Hold>; 2 * BROUGHT as usize],
}

/// Where a message lies in a tray.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Laid {
    tray: Grant,
    start: u32,
    len: u32,
}

impl Trays {
    /// The file that an end brings.
    pub(crate) fn file() -> Result<OwnedFd, Error> {
        memfd("verbcast-trays", FILE_BYTES as u64).map_err(Error::during("create trays"))
    }

    pub(crate) fn new(own: impl AsFd, peers: impl AsFd) -> Result<Self, Error> {
        let [own, peers] = [own.as_fd(), peers.as_fd()].map(|file| {
            Mapping::new(file, 0, FILE_BYTES, false).map_err(Error::during("map trays"))
        });
        let mut empty = Vec::with_capacity(2 * BROUGHT as usize);
        empty.extend(0..BROUGHT);
        Ok(Self { files: Some([own?, peers?]), here: (1 << BROUGHT) - 1, empty, ..Self::default() })
    }

    /// The index of a tray that is at this end, or if not `is_here` of one that is not.
    #[inline]
    fn index(&self, tray: Grant, is_here: bool) -> Option<u32> {
        let index = tray.0.wrapping_sub(FIRST);
        (index < 2 * BROUGHT && (self.here >> index & 1 == 1) == is_here).then_some(index)
    }

    #[inline]
    fn memory(&self, index: u32) -> Option<Sink<'_>> {
        let file = self.files.as_ref()?.get((index / BROUGHT) as usize)?;
        // SAFETY: the tray lies within the mapping, which `self` keeps. The only reference into it is
        // that of `Link::peek`, which borrows the link mutably.
        Some(unsafe {
            let start = file.start().add((index % BROUGHT) as usize * TRAY_BYTES);
            Sink::from_raw(start.as_ptr(), TRAY_BYTES)
        })
    }

    /// All of a tray that is at this end.
    #[inline]
    pub(super) fn view(&self, tray: Grant) -> Option<Sink<'_>> {
        self.memory(self.index(tray, true)?)
    }

    /// Takes a tray that the peer has passed, if it was the peer's to pass.
    #[inline]
    pub(super) fn receive(&mut self, tray: Grant, is_full: bool) -> Option<()> {
        let index = self.index(tray, false).filter(|_| self.files.is_some())?;
        self.here |= 1 << index;
        self.receipts[index as usize] = None;
        match is_full {
            true => self.full |= 1 << index,
            false => self.empty.push(index),
        }
        Some(())
    }

    pub(super) fn has_full(&self) -> bool {
        self.full != 0
    }

    /// Counts a full tray as empty, and returns the peer's name for it.
    #[inline]
    pub(super) fn put_back(&mut self, tray: Grant) -> Option<Grant> {
        let index = self.index(tray, true).filter(|index| self.full >> index & 1 == 1)?;
        self.full &= !(1 << index);
        self.empty.push(index);
        Some(peers_name(index))
    }

    /// The peer has released a tray, which must have been passed to it with a block.
    #[inline]
    pub(super) fn on_release(&mut self, tray: Grant) -> Option<Hold> {
        self.receipts[self.index(tray, false)? as usize].take()
    }

    /// Gives a tray up, and returns the peer's name for it.
    #[inline]
    fn give(&mut self, tray: Grant, receipt: Option<Hold>) -> Option<Grant> {
        let index = self.index(tray, true)?;
        self.here &= !(1 << index);
        self.full &= !(1 << index);
        self.empty.retain(|&empty| empty != index);
        self.receipts[index as usize] = receipt;
        Some(peers_name(index))
    }
}

#[inline]
fn peers_name(index: u32) -> Grant {
    Grant(FIRST + (index ^ BROUGHT))
}

impl Link {
    /// An empty tray for `len` bytes, if this end has one. It can be [mapped](Self::map_mut) like a
    /// grant, and is offered again until it has been [passed](Self::pass).
    #[inline]
    pub fn tray(&self, len: usize) -> Option<Grant> {
        self.trays.empty.last().filter(|_| len <= TRAY_BYTES).map(|index| Grant(FIRST + index))
    }

    /// Passes a tray to the peer, and returns its name there. The peer can map it once it has seen
    /// any later message, and keeps it for its own use by [releasing](Self::release) it. Until then
    /// `receipt` is not [idle](Loan::is_idle), so this end can tell when the link may close.
    #[inline]
    pub fn pass(&mut self, tray: Grant, receipt: &Loan) -> Result<Grant, Error> {
        let theirs = self.trays.give(tray, Some(receipt.hold())).ok_or(Error::BadGrant)?;
        let record = self.ends.outbox.record(kind::TRAY, size_of::<Grant>());
        record.copy_from_slice(bytemuck::bytes_of(&theirs));
        Ok(theirs)
    }

    /// Passes an empty tray with a message in it, whose payload starts a line.
    #[inline]
    pub(super) fn send_in_tray(
        &mut self,
        tray: Grant,
        header_len: usize,
        fill: impl FnOnce(&mut [u8]),
        payload: Source<'_>,
    ) {
        let (start, len) = (header_len.wrapping_neg() % LINE_BYTES, header_len + payload.len());
        let message = self.trays.view(tray).and_then(|all| all.slice(start..start + len));
        let message = message.expect("a message fits in a tray");
        // SAFETY: the tray is at this end, and the link is borrowed mutably, so nothing else has a
        // view of it.
        let (header, place) = unsafe { std::slice::from_raw_parts_mut(message.as_ptr(), len) }
            .split_at_mut(header_len);
        fill(header);
        Sink::from(place).store_from(payload, Stores::Cached);
        let tray = self.trays.give(tray, None).expect("the tray is at this end");
        let laid = Laid { tray, start: start as u32, len: len as u32 };
        let record = self.ends.outbox.record(kind::LAID, size_of::<Laid>());
        record.copy_from_slice(bytemuck::bytes_of(&laid));
    }

    /// The message of the record that is next. Its tray comes to this end once that is consumed.
    #[inline(never)]
    pub(super) fn peek_in_tray(&mut self) -> Option<&[u8]> {
        let find = |Laid { tray, start, len }| {
            let all = self.trays.memory(self.trays.index(tray, false)?)?;
            let message = all.slice(start as usize..start as usize + len as usize)?;
            self.carries(len as usize).then_some((tray, message.as_ptr(), len as usize))
        };
        let laid = bytemuck::try_pod_read_unaligned(self.ends.reader.bytes());
        let Some((tray, start, len)) = laid.ok().and_then(find) else {
            self.fail(super::MALFORMED);
            return None;
        };
        self.peeked_tray = Some(tray);
        // SAFETY: the range lies within a tray that the peer has given up. Nothing at this end can
        // write or pass it before `consume`, which needs `&mut self`.
        Some(unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// The message in `tray` has been consumed.
    #[inline(never)]
    pub(super) fn keep_tray(&mut self, tray: Grant) {
        self.peeked_tray = None;
        self.trays.receive(tray, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::Sim;
    use crate::{Buffer, MAX_MAPPED_MESSAGE, Pool};

    fn pair() -> [Link; 2] {
        let pool = Pool::new().unwrap();
        Sim::shared_memory_link(&pool, &pool).unwrap().into()
    }

    #[test]
    fn a_tray_is_at_one_end_at_a_time_and_the_last_emptied_is_filled_next() {
        let [mut near, mut far] = pair();
        assert_eq!(near.tray(TRAY_BYTES + 1), None);
        let (end, mut seen) = (TRAY_BYTES - 1..TRAY_BYTES, [0]);
        let receipt = Loan::from(Buffer::default());
        for byte in 1..=BROUGHT as u8 {
            let tray = near.tray(TRAY_BYTES).unwrap();
            assert!(near.map_mut(tray, 0..TRAY_BYTES + 1).is_none());
            near.map_mut(tray, end.clone()).unwrap().copy_from([byte][..].into());
            let theirs = near.pass(tray, &receipt).unwrap();
            assert!(near.map(tray, 0..1).is_none() && near.pass(tray, &receipt).is_err());
            assert!(far.map(theirs, 0..1).is_none());
            near.flush();
            assert_eq!(far.peek(), None);
            Sink::from(&mut seen[..]).copy_from(far.map(theirs, end.clone()).unwrap());
            assert!(seen == [byte] && far.tray(1) != Some(theirs));
            assert!(near.peek().is_none() && !receipt.is_idle() && far.borrows());
            (0..2).for_each(|_| far.release(theirs));
            assert!(!far.borrows());
            far.flush();
            assert!(near.peek().is_none() && receipt.is_idle() && near.failure().is_none());
            assert_eq!(far.tray(1), Some(theirs));
        }
        assert_eq!((near.tray(1), far.trays.empty.len()), (None, 2 * BROUGHT as usize));
    }

    #[test]
    fn an_answer_lies_where_its_question_did() {
        let (mut links, mut places) = (pair(), Vec::new());
        for turn in 0..20 {
            let payload = [turn as u8; 3000];
            links[turn % 2].send_parts(5, |header| header.fill(7), payload[..].into());
            let (header, arrived) = links[1 - turn % 2].peek().unwrap().split_at(5);
            assert!(header == [7; 5] && arrived == payload && arrived.as_ptr().addr() % 64 == 0);
            places.push(arrived.as_ptr());
            links[1 - turn % 2].consume();
        }
        assert!(places.chunks(2).all(|pair| *pair == places[..2]));
    }

    #[test]
    fn a_peer_cannot_pass_what_it_lacks_or_point_outside_a_tray() {
        let (own, peers, none) = (FIRST, FIRST + BROUGHT, FIRST + 2 * BROUGHT);
        let cases: [(_, &[u32], _); _] = [
            (kind::TRAY, &[peers], true),
            (kind::TRAY, &[own], false),
            (kind::TRAY, &[none], false),
            (kind::TRAY, &[0], false),
            (kind::RELEASE, &[own], false),
            (kind::RELEASE, &[peers], false),
            (kind::LAID, &[peers, TRAY_BYTES as u32 - 1, 1], true),
            (kind::LAID, &[peers, TRAY_BYTES as u32, 1], false),
            (kind::LAID, &[peers, u32::MAX, 2], false),
            (kind::LAID, &[peers, 0, MAX_MAPPED_MESSAGE as u32 + 1], false),
            (kind::LAID, &[own, 0, 1], false),
            (kind::LAID, &[peers, 0], false),
        ];
        for ((kind, words, fits), maps) in
            cases.into_iter().flat_map(|it| [(it, true), (it, false)])
        {
            let sim = Sim::new(0);
            let [mut near, mut far] = if maps { pair() } else { sim.link(0, 1).unwrap().into() };
            near.ends
                .outbox
                .record(kind, 4 * words.len())
                .copy_from_slice(bytemuck::cast_slice(words));
            sim.settle(&mut [&mut near, &mut far]);
            far.peek();
            assert_eq!(far.failure().is_none(), fits && maps, "{kind}: {words:x?}");
        }
    }
}
