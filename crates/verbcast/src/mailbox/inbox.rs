//! What one exchange has brought.

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, mem};

use bytemuck::cast_slice;
use parking_lot::Mutex;
use verbcast_schedule::engine::Label;

use super::{ACTIVE, SENT, Shelf};
use crate::{Buffer, Element, Rank};

/// The boxes that all members filled for this one in one superstep.
///
/// It owns their memory, so nothing writes there until it is dropped. A
/// [`Mailbox`](super::Mailbox) has memory for two.
pub struct Inbox<T> {
    boxes: Buffer,
    box_bytes: usize,
    superstep: u64,
    /// Those of all labels together.
    flags: u64,
    shelf: Arc<Mutex<Shelf>>,
    _element: PhantomData<fn() -> T>,
}

impl<T: Element> Inbox<T> {
    pub(super) fn new(
        boxes: Buffer,
        members: usize,
        superstep: u64,
        shelf: Arc<Mutex<Shelf>>,
    ) -> Self {
        let box_bytes = boxes.len() / members;
        let flags = boxes.chunks(box_bytes).fold(0, |flags, whole| flags | Label::of(whole).flags);
        Self { boxes, box_bytes, superstep, flags, shelf, _element: PhantomData }
    }

    /// What a member sent. Each of its threads' elements are in the order that they were appended.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn sent_by(&self, rank: impl Into<Rank>) -> &[T] {
        let rank = rank.into();
        let whole = self.boxes.chunks(self.box_bytes).nth(rank.index());
        Self::elements(whole.unwrap_or_else(|| panic!("there is no rank {rank} in the group")))
    }

    /// Every member's box, in rank order, the empty ones too.
    pub fn iter(&self) -> impl Iterator<Item = (Rank, &[T])> {
        (0..).map(Rank).zip(self.boxes.chunks(self.box_bytes).map(Self::elements))
    }

    fn elements(whole: &[u8]) -> &[T] {
        cast_slice(&whole[..Label::of(whole).used as usize / size_of::<T>() * size_of::<T>()])
    }

    /// How many exchanges came before this one.
    pub fn superstep(&self) -> u64 {
        self.superstep
    }

    /// Whether any member said that it is active. All members get the same answer.
    pub fn anyone_active(&self) -> bool {
        self.flags & ACTIVE != 0
    }

    /// Whether any member sent anything to any, itself included. All members get the same answer.
    pub fn anyone_sent(&self) -> bool {
        self.flags & SENT != 0
    }
}

impl<T> Drop for Inbox<T> {
    fn drop(&mut self) {
        self.shelf.lock().incoming.push(mem::take(&mut self.boxes));
    }
}

impl<T> fmt::Debug for Inbox<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("superstep", &self.superstep).finish_non_exhaustive()
    }
}
