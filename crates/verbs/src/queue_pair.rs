//! A queue pair that owns the buffers in flight.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::raw::{self, Event, Local, Operation, Remote, WORD_BYTES};
use crate::{Buffer, Completion, Device, Endpoint, Error, Failure, PostError, QueuePairOptions};
use crate::{Refused, RemoteRange, Result};

/// What a request of the send queue holds until it is done.
#[derive(Debug)]
enum Pending {
    Source(Buffer),
    Target(Buffer),
    /// An atomic, and so its place in `words`.
    Word,
}

/// One end of a reliable connection, with a completion queue of its own.
///
/// All requests but receives are gathered until [`flush`](Self::flush), [`poll`](Self::poll) or
/// [`wait`](Self::wait), and then cost one doorbell and one completion together.
/// A read or an atomic sees what earlier requests have stored, and nothing of later ones.
///
/// Dropping it stops the device before the buffers in flight are freed. Forgetting it leaks them.
#[derive(Debug)]
pub struct QueuePair {
    raw: raw::QueuePair,
    queue: raw::CompletionQueue,
    /// Oldest first. Requests are numbered from 0, and the first here is number `returned`.
    sends: VecDeque<Pending>,
    returned: u64,
    /// The requests below this number are done.
    sent: u64,
    receives: VecDeque<Option<Buffer>>,
    /// Where atomics leave their results, if the device has any: a word for each place in `sends`.
    /// It is never used as a slice.
    words: Option<Buffer>,
}

impl QueuePair {
    /// Makes a queue pair. It takes receives at once, and other requests when connected.
    pub fn new(device: &Device, options: &QueuePairOptions) -> Result<Self> {
        let queue = raw::CompletionQueue::new(device, options.completions())?;
        let raw = raw::QueuePair::new(&queue, 0, options)?;
        let sends = VecDeque::with_capacity(options.send_depth as usize);
        let words =
            device.has_atomics().then(|| Buffer::new(device, sends.capacity() * WORD_BYTES));
        Ok(Self {
            raw,
            queue,
            sends,
            words: words.transpose()?,
            returned: 0,
            sent: 0,
            receives: VecDeque::with_capacity(options.receive_depth as usize),
        })
    }

    /// What the peer needs in order to connect.
    pub fn endpoint(&self) -> Endpoint {
        self.raw.endpoint()
    }

    /// Connects, once. Requests sent before the peer has connected too cost a timeout.
    pub fn connect(&mut self, peer: &Endpoint) -> Result<()> {
        self.raw.connect(peer)
    }

    /// Writes the buffer to the start of `to`. The peer is not told.
    pub fn write(&mut self, buffer: Buffer, to: RemoteRange) -> Result<(), Refused> {
        self.submit(buffer, Operation::Write(start_of(to)), to.len)
    }

    /// Writes the buffer to the start of `to`, and then uses up one of the peer's receives to give
    /// it [`Completion::Written`].
    pub fn write_with_immediate(
        &mut self,
        buffer: Buffer,
        to: RemoteRange,
        immediate: u32,
    ) -> Result<(), Refused> {
        self.submit(buffer, Operation::WriteWithImmediate(start_of(to), immediate), to.len)
    }

    /// Sends the buffer into the peer's next receive, which must be posted already.
    pub fn send(&mut self, buffer: Buffer) -> Result<(), Refused> {
        self.submit(buffer, Operation::Send, u64::MAX)
    }

    /// Fills the buffer, to its length, from the start of `from`. The peer is not told.
    pub fn read(&mut self, buffer: Buffer, from: RemoteRange) -> Result<(), Refused> {
        self.submit(buffer, Operation::Read(start_of(from)), from.len)
    }

    /// Adds to the 64-bit word at the start of `at`, wrapping, and gives [`Completion::Fetched`].
    ///
    /// The word is aligned, and in its host's byte order. The step is atomic among the atomics that
    /// go through the peer's device, and not against writes or its processor.
    pub fn fetch_add(&mut self, at: RemoteRange, add: u64) -> Result<(), PostError> {
        self.submit_atomic(Operation::FetchAdd(start_of(at), add), at.len)
    }

    /// Stores `new` in such a word as [`fetch_add`](Self::fetch_add) takes, if that holds
    /// `expected`. It did if [`Completion::Fetched`] gives `expected`.
    pub fn compare_swap(
        &mut self,
        at: RemoteRange,
        expected: u64,
        new: u64,
    ) -> Result<(), PostError> {
        self.submit_atomic(Operation::CompareSwap { at: start_of(at), expected, new }, at.len)
    }

    fn submit_atomic(&mut self, operation: Operation, room: u64) -> Result<(), PostError> {
        let words = self.words.as_ref().ok_or(PostError::Unsupported)?;
        let word =
            words.local(self.word_offset(self.next_id()), room.min(WORD_BYTES as u64) as usize);
        // SAFETY: no other request in `sends` has this word, and `words` outlasts the device's use.
        unsafe { self.queue(operation, word)? };
        self.sends.push_back(Pending::Word);
        Ok(())
    }

    fn submit(&mut self, buffer: Buffer, operation: Operation, room: u64) -> Result<(), Refused> {
        let len = buffer.len();
        let result = if !buffer.is_on(self.queue.device()) {
            Err(PostError::ForeignBuffer)
        } else if len as u64 > room {
            Err(PostError::TooLong { len, max: room as usize })
        } else {
            // SAFETY: the buffer is this device's, and stays in `sends` until its request is done.
            unsafe { self.queue(operation, buffer.local(0, len)) }
        };
        self.sends.push_back(match (result, operation) {
            (Err(error), _) => return Err(Refused { error, buffer }),
            (_, Operation::Read(_)) => Pending::Target(buffer),
            _ => Pending::Source(buffer),
        });
        Ok(())
    }

    /// # Safety
    /// As for [`raw::QueuePair::queue`]. On success the caller adds the request to `sends`.
    unsafe fn queue(&mut self, operation: Operation, from: Local) -> Result<(), PostError> {
        // Requests that are done but not yet taken count too, so that the list never grows.
        if self.sends.len() == self.sends.capacity() {
            return Err(PostError::Full);
        }
        let request = raw::Request { operation, from, id: self.next_id(), signalled: false };
        // SAFETY: the caller vouches for the memory.
        unsafe { self.raw.queue(&request) }
    }

    fn next_id(&self) -> u64 {
        self.returned + self.sends.len() as u64
    }

    fn word_offset(&self, id: u64) -> usize {
        (id % self.sends.capacity() as u64) as usize * WORD_BYTES
    }

    /// Posts a receive for a message as long as the buffer's capacity.
    pub fn receive(&mut self, buffer: Buffer) -> Result<(), Refused> {
        if !buffer.is_on(self.queue.device()) {
            return Err(Refused { error: PostError::ForeignBuffer, buffer });
        }
        let receive = raw::Receive { into: buffer.local(0, buffer.capacity()), id: 0 };
        // SAFETY: the buffer is this device's, and stays in `receives` until its request is done.
        match unsafe { self.raw.post_receives(&[receive]) } {
            Ok(()) | Err(PostError::Rejected { posted: 1, .. }) => {
                self.receives.push_back(Some(buffer));
                Ok(())
            }
            Err(error) => Err(Refused { error, buffer }),
        }
    }

    /// Posts receives without buffers, for that many of the peer's writes with an immediate.
    pub fn expect_immediates(&mut self, count: usize) -> Result<(), PostError> {
        let result = self.raw.post_empty_receives(count);
        let posted = match result {
            Ok(()) => count,
            Err(PostError::Rejected { posted, .. }) => posted,
            Err(_) => 0,
        };
        self.receives.resize_with(self.receives.len() + posted, || None);
        result
    }

    /// Hands the gathered requests to the device. Those that it refuses stay gathered.
    pub fn flush(&mut self) -> Result<(), PostError> {
        self.raw.signal_last();
        self.raw.ring()
    }

    /// Flushes, and returns a completion if there is one. Never blocks.
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        // A device that refuses requests may be waiting for completions to be taken.
        let flushed = self.flush();
        let mut batch = [raw::Completion::default()];
        loop {
            if let Some(completion) = self.take_finished() {
                return Ok(Some(completion));
            }
            let [polled] = self.queue.poll(&mut batch)? else {
                return Ok(flushed.map(|()| None)?);
            };
            if let Some(completion) = self.raw.complete(polled).and_then(|e| self.apply(e)) {
                return Ok(Some(completion));
            }
        }
    }

    /// Like [`poll`](Self::poll), but sleeps for up to `timeout`. Requests outlast the timeout.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        let start = Instant::now();
        loop {
            if let Some(completion) = self.poll()? {
                return Ok(Some(completion));
            }
            let left = timeout.saturating_sub(start.elapsed());
            if left.is_zero() {
                return Ok(None);
            }
            self.queue.arm()?;
            // What arrived just before arming wakes nobody.
            if let Some(completion) = self.poll()? {
                return Ok(Some(completion));
            }
            let mut channel = [PollFd::new(&self.queue, PollFlags::IN)];
            match rustix::event::poll(&mut channel, Timespec::try_from(left).ok().as_ref()) {
                Ok(_) | Err(rustix::io::Errno::INTR) => self.queue.take_events()?,
                Err(error) => return Err(Error::os("poll")(error)),
            };
        }
    }

    /// Stops the connection. Every request that is not done then ends in [`Completion::Failed`].
    pub fn shut_down(&mut self) -> Result<()> {
        self.raw.shut_down()
    }

    /// Why it stopped, if it has.
    pub fn failure(&self) -> Option<Failure> {
        self.raw.failure()
    }

    /// The requests whose completions have not been taken.
    pub fn in_flight(&self) -> usize {
        self.sends.len() + self.receives.len()
    }

    fn apply(&mut self, event: Event) -> Option<Completion> {
        match event {
            Event::Sent { id } => {
                self.sent = id + 1;
                None
            }
            Event::Received { len, immediate, .. } => {
                let mut buffer = self.receives.pop_front()?;
                if let Some(buffer) = &mut buffer {
                    buffer.set_len(len as usize);
                }
                Some(Completion::Received { buffer, immediate })
            }
            Event::Written { len, immediate, .. } => {
                Some(Completion::Written { immediate, len, buffer: self.receives.pop_front()? })
            }
            // These come back once the queue pair is drained, when the cause is known too.
            Event::Failed { .. } => None,
        }
    }

    fn take_finished(&mut self) -> Option<Completion> {
        if self.returned < self.sent {
            return Some(match self.pop_send()? {
                Pending::Source(buffer) => Completion::Sent(buffer),
                Pending::Target(buffer) => Completion::Read(buffer),
                Pending::Word => {
                    let (words, offset) =
                        (self.words.as_ref()?, self.word_offset(self.returned - 1));
                    // SAFETY: the word is aligned and within `words`, and the device is done with it.
                    Completion::Fetched(unsafe { words.start().add(offset).cast::<u64>().read() })
                }
            });
        }
        let failure = self.raw.failure().filter(|_| self.raw.is_drained())?;
        let buffer = match self.pop_send() {
            Some(Pending::Source(buffer) | Pending::Target(buffer)) => Some(buffer),
            Some(Pending::Word) => None,
            None => self.receives.pop_front()?,
        };
        Some(Completion::Failed { buffer, failure })
    }

    fn pop_send(&mut self) -> Option<Pending> {
        self.sends.pop_front().inspect(|_| self.returned += 1)
    }
}

fn start_of(range: RemoteRange) -> Remote {
    Remote { addr: range.addr, rkey: range.rkey }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.raw.release().is_err() {
            // The device may still be using them.
            mem::forget((
                mem::take(&mut self.sends),
                mem::take(&mut self.receives),
                self.words.take(),
            ));
        }
    }
}
