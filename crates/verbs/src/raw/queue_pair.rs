//! A reliable connected queue pair over the caller's memory.

use std::fmt;

use super::completion::WorkIds;
use super::handle::Handle;
use super::receive_queue::ReceiveQueue;
use super::send_queue::{Role, SendQueue};
use super::{Access, Completion, CompletionQueue, Event, Local, Queue, Receive, Request};
use crate::sys::{self, ibv_qp_state as qp_state};
use crate::{
    ConnectOptions, Endpoint, Error, Failure, PostError, QueuePairOptions, Result, Status,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Unconnected,
    Connected,
    Failed(Failure),
    Destroyed,
}

/// One end of a reliable connection.
///
/// Requests are [`queue`](Self::queue)d and go to the device together on [`ring`](Self::ring).
/// Every completion with its tag must be passed to [`complete`](Self::complete), which frees slots.
/// To end it, [`shut_down`](Self::shut_down), go on polling until [`is_drained`](Self::is_drained),
/// and drop it. Dropping it sooner also stops the device, and loses the remaining events.
pub struct QueuePair {
    handle: Handle,
    state: State,
    sends: SendQueue,
    receives: ReceiveQueue,
    endpoint: Endpoint,
    options: ConnectOptions,
    reserved: u32,
    queue: CompletionQueue,
}

// SAFETY: verbs objects may be used from any thread, and the pointers in work requests are
// followed only within the call that sets them.
unsafe impl Send for QueuePair {}
// SAFETY: `&QueuePair` reads only plain fields.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    /// Makes a queue pair whose completions go to `queue` and carry `tag`. It takes receives at once.
    ///
    /// Fails with [`Error::CompletionQueueFull`] if it could make `queue` overrun.
    pub fn new(queue: &CompletionQueue, tag: u32, options: &QueuePairOptions) -> Result<Self> {
        let device = queue.device();
        options.connect.check()?;
        let endpoint = Endpoint::local(device, &options.connect)?;
        let reserved = options.completions();
        let serial = queue.reserve(reserved)?;
        let handle =
            Handle::create(queue, tag, options).inspect_err(|_| queue.release(reserved, 0))?;
        let ids = |queue| WorkIds::new(tag, serial, queue);
        let mut pair = Self {
            state: State::Unconnected,
            sends: SendQueue::new(
                ids(Queue::Send),
                options.send_depth,
                handle.inline_bytes,
                endpoint.max_message_bytes.max(1),
            ),
            receives: ReceiveQueue::new(ids(Queue::Receive), options.receive_depth),
            endpoint: Endpoint { qp_number: handle.number, ..endpoint },
            handle,
            options: options.connect.clone(),
            reserved,
            queue: queue.clone(),
        };
        let attr = sys::ibv_qp_attr {
            pkey_index: options.connect.pkey_index,
            port_num: device.port(),
            qp_access_flags: Access::RemoteAll.remote_flags(device).0,
            ..Default::default()
        };
        pair.modify(qp_state::IBV_QPS_INIT, attr)?;
        Ok(pair)
    }

    /// What the peer needs in order to connect.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// Connects, once. Requests sent before the peer has connected too cost a timeout.
    pub fn connect(&mut self, peer: &Endpoint) -> Result<()> {
        if self.state != State::Unconnected {
            return Err(Error::Invalid("a queue pair connects only once; make a new one".into()));
        }
        let attr = self.endpoint.path_to(peer, self.queue.device(), &self.options)?;
        self.modify(qp_state::IBV_QPS_RTR, attr)?;
        self.modify(qp_state::IBV_QPS_RTS, attr)?;
        self.sends.max_message_bytes =
            self.max_message_bytes().min(peer.max_message_bytes as usize);
        self.sends.fetches = attr.max_rd_atomic > 0;
        self.sends.atomics = self.queue.device().has_atomics();
        self.state = State::Connected;
        Ok(())
    }

    /// The longest write or send whose bytes [`ring`](Self::ring) copies, leaving its memory free.
    #[inline]
    pub fn inline_bytes(&self) -> usize {
        self.handle.inline_bytes as usize
    }

    /// The longest message that both ends take. Longer writes and reads are split, and longer sends
    /// refused.
    #[inline]
    pub fn max_message_bytes(&self) -> usize {
        self.sends.max_message_bytes
    }

    /// The slots that a write or read of `len` bytes takes: one, unless it must be split.
    #[inline]
    pub fn slots_for(&self, len: usize) -> usize {
        self.sends.slots_for(len)
    }

    /// The free slots of the send queue. At least three quarters of them come free by ringing and
    /// polling alone, even if no request is signalled.
    #[inline]
    pub fn free_send_slots(&self) -> usize {
        self.sends.free()
    }

    /// How many more receives can be posted.
    #[inline]
    pub fn free_receive_slots(&self) -> usize {
        self.receives.free()
    }

    /// The work requests that wait for [`ring`](Self::ring).
    #[inline]
    pub fn queued(&self) -> usize {
        self.sends.queued()
    }

    /// Adds a request to the chain that the next [`ring`](Self::ring) posts. On an error nothing
    /// has been added.
    ///
    /// # Safety
    /// `request.from` is in a region of this device, and stays valid and unchanged until this
    /// request or a later one gives [`Event::Sent`], or the queue pair is drained or destroyed. For
    /// a read or an atomic the region is writable, and the bytes are left to the device as long. A
    /// write or send of at most [`inline_bytes`](Self::inline_bytes) need not be registered, and
    /// is needed only until `ring` succeeds.
    #[inline]
    pub unsafe fn queue(&mut self, request: &Request) -> Result<(), PostError> {
        match self.state {
            State::Connected => self.sends.queue(request),
            State::Failed(failure) => Err(PostError::Failed(failure)),
            _ => Err(PostError::NotConnected),
        }
    }

    /// Makes the last queued request a signalled one, so that one event covers the whole chain.
    #[inline]
    pub fn signal_last(&mut self) {
        self.sends.signal_last();
    }

    /// Posts what is queued, if anything, with one doorbell.
    ///
    /// After [`PostError::Rejected`] the requests that the device took are in flight and the others
    /// are still queued: ring again, or shut down.
    #[inline]
    pub fn ring(&mut self) -> Result<(), PostError> {
        // SAFETY: whoever queued each request vouched for its memory.
        unsafe { self.sends.ring(&mut self.handle) }
    }

    /// Posts the receives as one chain. After [`PostError::Rejected`] the first few are posted, and
    /// after any other error none.
    ///
    /// # Safety
    /// Their memory is in writable regions of this device, and is left to the device until each
    /// gives its event, or the queue pair is drained or destroyed.
    #[inline]
    pub unsafe fn post_receives(&mut self, receives: &[Receive]) -> Result<(), PostError> {
        self.check_not_failed()?;
        // SAFETY: the caller vouches for the memory.
        unsafe { self.receives.post(&mut self.handle, receives.iter().copied()) }
    }

    /// Posts receives without memory and with ID 0, for writes with an immediate, as one chain.
    #[inline]
    pub fn post_empty_receives(&mut self, count: usize) -> Result<(), PostError> {
        self.check_not_failed()?;
        let receives = std::iter::repeat_n(Receive { into: Local::EMPTY, id: 0 }, count);
        // SAFETY: they name no memory.
        unsafe { self.receives.post(&mut self.handle, receives) }
    }

    /// Takes note of a completion, and says what it means. The first failure shuts it down.
    ///
    /// Gives `None` for completions that only free slots, and for those of another queue pair,
    /// such as an earlier holder of the tag.
    #[inline]
    pub fn complete(&mut self, completion: &Completion) -> Option<Event> {
        let wc = &completion.0;
        if wc.qp_num != self.handle.number {
            return None;
        }
        if let Some(slot) = self.sends.complete(wc.wr_id) {
            return match (completion.failure(), slot.role) {
                (None, Role::Reported) => Some(Event::Sent { id: slot.id }),
                (None, _) | (_, Role::Marker) => None,
                (Some(failure), _) => Some(self.fail(slot.id, Queue::Send, failure)),
            };
        }
        let id = self.receives.complete(wc.wr_id)?;
        if let Some(failure) = completion.failure() {
            return Some(self.fail(id, Queue::Receive, failure));
        }
        let (len, immediate) = (wc.byte_len, u32::from_be(wc.imm_data));
        Some(if wc.opcode == sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM {
            Event::Written { id, len, immediate }
        } else {
            let has_immediate = wc.wc_flags & sys::ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
            Event::Received { id, len, immediate: has_immediate.then_some(immediate) }
        })
    }

    #[cold]
    fn fail(&mut self, id: u64, queue: Queue, mut failure: Failure) -> Event {
        match self.failure() {
            // The device has stopped the queue pair already. If it cannot be drained as well,
            // the caller's own `shut_down` says so.
            None => drop(self.shut_down()),
            Some(first) if first.status != Status::FLUSHED => failure = first,
            Some(_) => {}
        }
        self.state = State::Failed(failure);
        Event::Failed { id, queue, failure }
    }

    /// Why it stopped, if it has: the first error that was not a flush, or else a flush.
    #[inline]
    pub fn failure(&self) -> Option<Failure> {
        match self.state {
            State::Failed(failure) => Some(failure),
            _ => None,
        }
    }

    /// Moves it to the error state: the peer can write through it no more, and what is in flight
    /// ends in [`Event::Failed`]. Requests that were queued but not rung are dropped without an event.
    ///
    /// It may be called again. If it fails, the queue pair may never drain: destroy it.
    pub fn shut_down(&mut self) -> Result<()> {
        self.state = State::Failed(self.failure().unwrap_or(Failure::FLUSHED));
        self.sends.discard_queued();
        self.modify(qp_state::IBV_QPS_ERR, Default::default())?;
        Ok(self.sends.mark_end(&mut self.handle)?)
    }

    /// Whether it has stopped and every completion has been taken, so that all memory is free.
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.failure().is_some() && self.outstanding() == 0
    }

    /// Like dropping it, but says whether it worked. If it did, the device has let go of all memory.
    pub fn destroy(mut self) -> Result<()> {
        self.release()
    }

    /// Destroys it in place. Only dropping may follow.
    pub(crate) fn release(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.state, State::Destroyed) == State::Destroyed {
            return Ok(());
        }
        // Destroying stops the device too, so a failure here does not matter.
        let _ = self.modify(qp_state::IBV_QPS_ERR, Default::default());
        // SAFETY: the state keeps this from running twice, and nothing but a drop follows.
        let result = unsafe { self.handle.destroy(self.queue.device().table()) };
        match result {
            Ok(()) => self.queue.release(self.reserved, self.outstanding() as u32),
            Err(_) => std::mem::forget(self.queue.clone()),
        }
        result
    }

    fn outstanding(&self) -> usize {
        self.sends.outstanding() + self.receives.outstanding()
    }

    #[inline]
    fn check_not_failed(&self) -> Result<(), PostError> {
        self.failure().map_or(Ok(()), |failure| Err(PostError::Failed(failure)))
    }

    fn modify(&mut self, to: qp_state::Type, attr: sys::ibv_qp_attr) -> Result<()> {
        self.handle.modify(self.queue.device().table(), to, attr)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // A failure has leaked the queue pair, which is all that can be done about it.
        let _ = self.release();
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QueuePair({:#x}, {:?})", self.handle.number, self.state)
    }
}
