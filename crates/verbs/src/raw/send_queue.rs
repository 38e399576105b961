//! The send queue: splitting, chaining, selective signalling and the count of slots.

use super::completion::WorkIds;
use super::handle::{Handle, Work};
use super::{Local, Operation, Remote, Request, WORD_BYTES};
use crate::PostError;
use crate::sys::{self, ibv_send_flags as flags};

const SIGNALED: u32 = flags::IBV_SEND_SIGNALED.0;

/// What is remembered of a work request until it, or a later one, completes.
#[derive(Clone, Copy, Default)]
pub(super) struct Slot {
    pub id: u64,
    pub role: Role,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Role {
    /// The caller hears only of its failure.
    #[default]
    Quiet,
    /// The caller hears of its success too.
    Reported,
    /// It marks the end of a drain, and the caller knows nothing of it.
    Marker,
}

/// Positions count work requests from 0: those below `completed` are done, those below `posted`
/// are with the device, and the next `chain.len()` wait for the doorbell.
pub(super) struct SendQueue {
    ids: WorkIds,
    slots: Box<[Slot]>,
    chain: Vec<Work<sys::ibv_send_wr>>,
    completed: u64,
    posted: u64,
    depth: usize,
    /// The most unsignalled requests in a row. Their slots stay taken until a later one completes.
    max_unsignalled: usize,
    unsignalled: usize,
    /// Whether a completion is certain for the last request that the device took.
    ends_signalled: bool,
    /// Whether the last request was a read, which the peer may serve after later requests.
    ends_in_read: bool,
    inline_bytes: usize,
    pub max_message_bytes: usize,
    /// Whether both ends allow a read or an atomic in flight. If not, one would wait for ever.
    pub fetches: bool,
    pub atomics: bool,
}

impl SendQueue {
    pub fn new(ids: WorkIds, depth: u32, inline_bytes: u32, max_message_bytes: u32) -> Self {
        let depth = depth as usize;
        Self {
            ids,
            slots: vec![Slot::default(); (depth + 1).next_power_of_two()].into(),
            chain: Vec::with_capacity(depth),
            completed: 0,
            posted: 0,
            depth,
            max_unsignalled: (depth / 4).saturating_sub(1),
            unsignalled: 0,
            ends_signalled: true,
            ends_in_read: false,
            inline_bytes: inline_bytes as usize,
            max_message_bytes: max_message_bytes as usize,
            fetches: false,
            atomics: false,
        }
    }

    #[inline]
    pub fn outstanding(&self) -> usize {
        (self.posted - self.completed) as usize
    }

    #[inline]
    pub fn queued(&self) -> usize {
        self.chain.len()
    }

    #[inline]
    pub fn free(&self) -> usize {
        self.depth.saturating_sub(self.outstanding() + self.queued())
    }

    #[inline]
    pub fn slots_for(&self, len: usize) -> usize {
        if len <= self.max_message_bytes { 1 } else { len.div_ceil(self.max_message_bytes) }
    }

    /// Adds the whole request to the chain, or nothing.
    #[inline]
    pub fn queue(&mut self, request: &Request) -> Result<(), PostError> {
        let mut request = *request;
        if request.operation.fetches() {
            self.check_fetch(&request)?;
        }
        if request.from.len > self.max_message_bytes {
            request = self.queue_leading_pieces(request)?;
        } else if self.free() == 0 {
            return Err(PostError::Full);
        }
        let role = if request.signalled { Role::Reported } else { Role::Quiet };
        self.push(request.operation, request.from, Slot { id: request.id, role });
        Ok(())
    }

    /// Refuses what a driver would, since that would block the chain for good.
    fn check_fetch(&self, request: &Request) -> Result<(), PostError> {
        match request.operation {
            _ if !self.fetches => Err(PostError::Unsupported),
            Operation::FetchAdd(at, _) | Operation::CompareSwap { at, .. } => {
                let is_word =
                    request.from.len == WORD_BYTES && at.addr.is_multiple_of(WORD_BYTES as u64);
                self.atomics.then_some(()).ok_or(PostError::Unsupported)?;
                is_word.then_some(()).ok_or(PostError::NotAWord)
            }
            _ => Ok(()),
        }
    }

    /// Queues all but the last piece of a long write or read, and returns that piece, which has a slot.
    #[cold]
    fn queue_leading_pieces(&mut self, mut rest: Request) -> Result<Request, PostError> {
        let (len, piece) = (rest.from.len, self.max_message_bytes);
        let (to, leading): (_, fn(Remote) -> Operation) = match &mut rest.operation {
            Operation::Write(to) | Operation::WriteWithImmediate(to, _) => (to, Operation::Write),
            Operation::Read(to) => (to, Operation::Read),
            _ => return Err(PostError::TooLong { len, max: piece }),
        };
        // Only this many slots are sure to come free without a further request.
        let max = (self.depth - self.max_unsignalled).saturating_mul(piece);
        if len > max {
            return Err(PostError::TooLong { len, max });
        }
        if self.slots_for(len) > self.free() {
            return Err(PostError::Full);
        }
        while rest.from.len > piece {
            let slot = Slot { id: rest.id, role: Role::Quiet };
            self.push(leading(*to), Local { len: piece, ..rest.from }, slot);
            to.addr = to.addr.wrapping_add(piece as u64);
            rest.from.addr += piece as u64;
            rest.from.len -= piece;
        }
        Ok(rest)
    }

    #[inline]
    fn push(&mut self, operation: Operation, from: Local, slot: Slot) {
        let position = self.posted + self.chain.len() as u64;
        *self.slot(position) = slot;
        let (entry, num_sge) = from.to_list();
        let mut wr =
            sys::ibv_send_wr { wr_id: self.ids.id(position), num_sge, ..Default::default() };
        operation.describe(&mut wr);
        if (1..=self.inline_bytes).contains(&from.len) && !operation.fetches() {
            wr.send_flags |= flags::IBV_SEND_INLINE.0;
        }
        let reads = matches!(operation, Operation::Read(_));
        if std::mem::replace(&mut self.ends_in_read, reads) && !reads {
            wr.send_flags |= flags::IBV_SEND_FENCE.0;
        }
        if slot.role != Role::Quiet || self.unsignalled == self.max_unsignalled {
            wr.send_flags |= SIGNALED;
            self.unsignalled = 0;
        } else {
            self.unsignalled += 1;
        }
        self.chain.push(Work { wr, entry });
    }

    #[inline]
    pub fn signal_last(&mut self) {
        if let Some(last) = self.chain.last_mut() {
            last.wr.send_flags |= SIGNALED;
            self.unsignalled = 0;
            self.slot(self.posted + self.chain.len() as u64 - 1).role = Role::Reported;
        }
    }

    /// Posts the chain. What the device refuses stays queued.
    ///
    /// # Safety
    /// The memory of every queued request is fit for the device to use until it completes.
    #[inline]
    pub unsafe fn ring(&mut self, handle: &mut Handle) -> Result<(), PostError> {
        if self.chain.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller vouches for the memory.
        let (posted, result) = unsafe { handle.post_sends(&mut self.chain) };
        if let Some(last) = self.chain[..posted].last() {
            self.ends_signalled = last.wr.send_flags & SIGNALED != 0;
        }
        self.posted += posted as u64;
        self.chain.drain(..posted);
        result
    }

    pub fn discard_queued(&mut self) {
        self.chain.clear();
    }

    /// Makes sure, on a queue pair in the error state, that a completion will end the queue: an
    /// unsignalled request that has already succeeded gives none.
    pub fn mark_end(&mut self, handle: &mut Handle) -> Result<(), PostError> {
        self.discard_queued();
        if self.ends_signalled || self.outstanding() == 0 {
            return Ok(());
        }
        let nowhere = Operation::Write(Remote { addr: 0, rkey: 0 });
        self.push(nowhere, Local::EMPTY, Slot { id: 0, role: Role::Marker });
        // SAFETY: the marker is the only request, and names no memory.
        let result = unsafe { self.ring(handle) };
        self.discard_queued();
        result
    }

    /// Frees the slots up to that of this work request, if it is outstanding here.
    #[inline]
    pub fn complete(&mut self, wr_id: u64) -> Option<Slot> {
        let position = self.ids.position(wr_id, self.completed..self.posted)?;
        self.completed = position + 1;
        Some(*self.slot(position))
    }

    #[inline]
    fn slot(&mut self, position: u64) -> &mut Slot {
        &mut self.slots[position as usize & (self.slots.len() - 1)]
    }
}
