//! Operations that outlive their call, and who waits for them.

use std::task::Waker;
use std::time::Duration;

use slab::Slab;
use verbcast_fabric::{Buffer, Frozen, Loan};

use super::Error;

/// How long a failed operation waits for its peers to let go of its buffers.
const GRACE: Duration = Duration::from_millis(300);

/// Names an operation until its outcome is taken or it is abandoned.
#[derive(Debug, PartialEq, Eq)]
#[must_use = "take its outcome, or abandon it"]
pub struct Ticket(pub(super) usize);

/// How an operation ended, and the buffers that it hands back.
#[derive(Debug, Default)]
pub struct Outcome {
    /// `None` for success.
    pub error: Option<Error>,
    /// The input and the output. After a failure they are absent if a peer could still touch them.
    pub buffers: Option<[Buffer; 2]>,
    /// An accepted message that had already landed in the pool, and is yet to be copied. Or the
    /// input of a collective whose buffers are absent.
    pub payload: Option<Frozen>,
    /// Whether a send's message is kept, so that a next generation finishes it.
    pub kept: bool,
}

enum Slot {
    Pending(Option<Waker>),
    Abandoned,
    Done(Outcome),
}

/// An operation that has failed while links still hold its memory.
struct Draining {
    ticket: usize,
    error: Error,
    loans: [Loan; 2],
    waited: Duration,
}

/// Wakers are user code, so they are only collected here; the engine's owner wakes them.
#[derive(Default)]
pub(super) struct Wakers {
    pub(super) due: Vec<Waker>,
    /// How many are registered.
    pub(super) waiting: usize,
}

impl Wakers {
    pub(super) fn register(&mut self, place: &mut Option<Waker>, waker: &Waker) {
        if !place.as_ref().is_some_and(|known| known.will_wake(waker)) {
            self.wake(place);
            self.waiting += 1;
            *place = Some(waker.clone());
        }
    }

    /// Also the way to be rid of a waker, as dropping one may run user code too.
    #[inline]
    pub(super) fn wake(&mut self, place: &mut Option<Waker>) {
        if let Some(waker) = place.take() {
            self.waiting -= 1;
            self.due.push(waker);
        }
    }
}

#[derive(Default)]
pub(super) struct Tickets {
    slots: Slab<Slot>,
    draining: Vec<Draining>,
    pub(super) wakers: Wakers,
}

impl Tickets {
    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub(super) fn issue(&mut self) -> usize {
        self.slots.insert(Slot::Pending(None))
    }

    /// A ticket that nobody waits for.
    pub(super) fn issue_abandoned(&mut self) -> usize {
        self.slots.insert(Slot::Abandoned)
    }

    pub(super) fn finish(&mut self, ticket: usize, outcome: Outcome) {
        match &mut self.slots[ticket] {
            Slot::Pending(waker) => {
                self.wakers.wake(waker);
                self.slots[ticket] = Slot::Done(outcome);
            }
            _ => drop(self.slots.remove(ticket)),
        }
    }

    /// Wakes whoever waits for an operation, though it is not over.
    pub(super) fn rouse(&mut self, ticket: usize) {
        if let Slot::Pending(waker) = &mut self.slots[ticket] {
            self.wakers.wake(waker);
        }
    }

    /// Finishes an operation whose buffers are on loan, with those of them that have come back.
    pub(super) fn finish_with(&mut self, ticket: usize, error: Option<Error>, loans: [Loan; 2]) {
        let (buffers, input) = match loans.map(Loan::into_buffer) {
            [Ok(input), Ok(output)] => (Some([input, output]), None),
            [input, _] => (None, input.map_or_else(|mut it| it.freeze(), |it| Some(it.freeze()))),
        };
        let payload = input.filter(|input| !input.is_empty());
        self.finish(ticket, Outcome { error, buffers, payload, kept: false });
    }

    /// Fails an operation once its loans are idle, or the grace is over.
    pub(super) fn fail_after_drain(&mut self, ticket: usize, error: Error, loans: [Loan; 2]) {
        self.draining.push(Draining { ticket, error, loans, waited: Duration::ZERO });
    }

    /// Returns whether an operation ended.
    #[inline]
    pub(super) fn drain(&mut self, elapsed: Duration) -> bool {
        if self.draining.is_empty() {
            return false;
        }
        let over = |it: &mut Draining| {
            it.waited += elapsed;
            it.waited >= GRACE || it.loans.iter().all(Loan::is_idle)
        };
        let ended: Vec<_> = self.draining.extract_if(.., over).collect();
        let any = !ended.is_empty();
        ended.into_iter().for_each(|it| self.finish_with(it.ticket, Some(it.error), it.loans));
        any
    }

    #[inline]
    pub(super) fn is_pending(&self, ticket: usize) -> bool {
        matches!(self.slots[ticket], Slot::Pending(_))
    }

    /// Ends the ticket of a collective, if that has succeeded.
    #[inline]
    pub(super) fn take_success(&mut self, ticket: usize) -> Option<[Buffer; 2]> {
        let Slot::Done(Outcome { error: None, buffers, .. }) = &mut self.slots[ticket] else {
            return None;
        };
        let buffers = buffers.take()?;
        self.slots.remove(ticket);
        Some(buffers)
    }

    #[inline]
    pub(super) fn take(
        &mut self,
        ticket: Ticket,
        waker: Option<&Waker>,
    ) -> Result<Outcome, Ticket> {
        if let Slot::Pending(place) = &mut self.slots[ticket.0] {
            if let Some(waker) = waker {
                self.wakers.register(place, waker);
            }
            return Err(ticket);
        }
        match self.slots.remove(ticket.0) {
            Slot::Done(outcome) => Ok(outcome),
            _ => unreachable!("abandoning consumes the ticket"),
        }
    }

    pub(super) fn abandon(&mut self, ticket: Ticket) {
        match std::mem::replace(&mut self.slots[ticket.0], Slot::Abandoned) {
            Slot::Pending(mut waker) => self.wakers.wake(&mut waker),
            _ => drop(self.slots.remove(ticket.0)),
        }
    }
}
