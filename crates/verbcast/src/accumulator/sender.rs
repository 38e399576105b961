//! The adding end: one batch is in flight, and what is added meanwhile merges into the next.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, MutexGuard};
use verbcast_reduce::Tally;
use verbcast_schedule::engine::{Engine, GroupId, Ticket};

use super::Pair;
use crate::lock::Lock;
use crate::progress::Progress;
use crate::{Element, Error, Group, Outgoing, Rank, Until};

/// Adds vectors to a reader's total. Threads can share it.
///
/// Dropping it sends what is left, which arrives unless one of the two fails.
pub struct Sender<T> {
    shared: Arc<Shared>,
    group: Group,
    element: PhantomData<fn(T)>,
}

/// What a [`Sender`] has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// How many vectors have been added.
    pub additions: u64,
    /// How many of them were merged into an earlier one here, and needed no batch of their own.
    pub merges: u64,
    /// How many of them are known to have reached the reader's total.
    pub delivered: u64,
    /// The age of the oldest addition that is not, or zero.
    pub staleness: Duration,
}

/// How a [`flush`](Sender::flush) ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the time may have been up"]
pub enum Flush {
    /// Everything that was added before the call has reached the reader's total.
    Delivered,
    /// The time was up. The additions are still on their way.
    TimedOut,
}

struct Shared {
    progress: Weak<Progress>,
    group: GroupId,
    pair: Pair,
    state: Lock<State>,
    changed: Condvar,
}

struct State {
    tally: Tally,
    flight: Option<Flight>,
    statistics: Statistics,
    /// Once there is one, nothing more is sent.
    error: Option<Error>,
}

/// A batch that the reader has yet to acknowledge.
struct Flight {
    ticket: Ticket,
    additions: u64,
    since: Instant,
}

impl<T: Element> Sender<T> {
    pub(super) fn new(pair: Pair, group: Group, tally: Tally) -> Self {
        let shared = Arc::new(Shared {
            progress: Arc::downgrade(&group.scope.progress),
            group: group.id,
            pair,
            state: Lock::new(State {
                tally,
                flight: None,
                statistics: Statistics::default(),
                error: None,
            }),
            changed: Condvar::new(),
        });
        Self { shared, group, element: PhantomData }
    }

    /// Adds `vector` to the reader's total, without waiting for the reader or the network.
    ///
    /// An error means that this vector was not added. One about the reader may concern earlier
    /// additions too: [`statistics`](Self::statistics) says how many are known to have been delivered.
    pub fn add(&self, vector: &[T]) -> Result<(), Error> {
        let mut state = self.shared.state.lock();
        state.check()?;
        let merges = state.tally.peek().is_some();
        if let Err(error) = state.tally.add(bytemuck::cast_slice(vector)) {
            if state.tally.is_broken() {
                state.error = Some(error.clone());
                self.shared.changed.notify_all();
            }
            return Err(error);
        }
        state.statistics.additions += 1;
        state.statistics.merges += u64::from(merges);
        if state.flight.is_none() {
            self.shared.advance(state, &self.group.scope.progress);
        } else {
            self.shared.state.unlock(state);
        }
        Ok(())
    }

    /// Waits until all that has been added so far has reached the reader's total, or the time is up.
    /// The reader's application takes no part in that.
    pub fn flush(&self, timeout: Duration) -> Result<Flush, Error> {
        let mut state = self.shared.state.lock();
        let wanted = state.statistics.additions;
        let waits =
            |state: &mut State| state.statistics.delivered < wanted && state.error.is_none();
        self.shared.state.insist(|| self.shared.changed.wait_while_for(&mut state, waits, timeout));
        match state.statistics.delivered < wanted {
            true => state.check().map(|()| Flush::TimedOut),
            false => Ok(Flush::Delivered),
        }
    }

    /// The counts of additions and merges, and how stale the reader's total is.
    pub fn statistics(&self) -> Statistics {
        let state = self.shared.state.lock();
        let in_flight = state.flight.as_ref().map(|flight| flight.since);
        let oldest = in_flight.or(state.tally.peek().map(|batch| batch.since));
        Statistics {
            staleness: oldest.map_or(Duration::ZERO, |since| since.elapsed()),
            ..state.statistics
        }
    }
}

impl Shared {
    /// Does all that can be done, and has the engine wake this when there is more.
    fn advance(self: &Arc<Self>, state: MutexGuard<'_, State>, progress: &Progress) {
        let mut state = Some(state);
        progress.listen(&self.clone().into(), |engine, waker| {
            let Some(mut state) = state.take() else { return false };
            if let Err(error) = state.advance(engine, self.group, waker) {
                state.error.get_or_insert(self.pair.translate(error));
            }
            self.changed.notify_all();
            state.flight.is_none()
        });
    }
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        if let Some(progress) = self.progress.upgrade() {
            self.advance(self.state.lock(), &progress);
        }
    }
}

impl State {
    fn check(&self) -> Result<(), Error> {
        self.error.clone().map_or(Ok(()), Err)
    }

    fn advance(
        &mut self,
        engine: &mut Engine,
        group: GroupId,
        waker: Option<&Waker>,
    ) -> Result<(), Error> {
        while let Some(flight) = self.next_flight(engine, group)? {
            match engine.outcome(flight.ticket, waker) {
                Ok(outcome) => outcome.error.map_or(Ok(()), Err)?,
                Err(ticket) => {
                    self.flight = Some(Flight { ticket, ..flight });
                    break;
                }
            }
            self.statistics.delivered += flight.additions;
        }
        Ok(())
    }

    /// Takes the batch in flight, or else sends the next, if there is one.
    fn next_flight(
        &mut self,
        engine: &mut Engine,
        group: GroupId,
    ) -> Result<Option<Flight>, Error> {
        if self.flight.is_some() || self.error.is_some() {
            return Ok(self.flight.take());
        }
        let Some(batch) = self.tally.take() else { return Ok(None) };
        let (additions, since, payload) = (batch.additions, batch.since, batch.seal().freeze());
        let message = Outgoing::new(&payload).until(Until::Acknowledged(1));
        let ticket = engine.send(group, Some(Rank(0)), &message)?;
        Ok(ticket.map(|ticket| Flight { ticket, additions, since }))
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        // The member leaves its group only once the engine has sent both batches.
        self.group.scope.progress.with(|engine| {
            while let Ok(Some(flight)) = state.next_flight(engine, self.group.id) {
                engine.abandon(flight.ticket);
            }
            drop(state);
        });
    }
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").field("reader", &self.shared.pair.0[0]).finish_non_exhaustive()
    }
}
