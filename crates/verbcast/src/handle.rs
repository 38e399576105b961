//! The handle of an operation in progress.

use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use tracing::Span;
use verbcast_schedule::engine::{
    Delivery, Ended, Engine, GroupId, Inbox, Listener, Outcome, Ticket,
};

use crate::node::Scope;
use crate::progress::{Patience, Spinning};
use crate::trace::{self, Started};
use crate::waking::Task;
use crate::{Error, Failure, GroupName, Timeout};

/// An operation in progress, which can be polled, waited on, or awaited under any runtime.
///
/// Dropping it abandons the wait, not the operation; buffers that it had go back to their pool
/// once nothing uses them. A receive that is dropped has taken no message.
#[must_use = "dropping a handle abandons the wait, and any error with it"]
pub struct Handle<T> {
    state: State<T>,
    /// Made by the first poll that has to wait.
    task: Option<Task>,
    /// If it is a collective: its group, and how a caller that blocks may spin.
    collective: Option<(GroupId, Spinning)>,
}

/// Turns an outcome into the operation's value, if it has what that takes.
type Finish<T> = Box<dyn FnOnce(Outcome) -> Option<T> + Send + Sync>;

enum State<T> {
    Ready(Result<T, Failure<T>>),
    Running {
        scope: Arc<Scope>,
        group: GroupName,
        ticket: Option<Ticket>,
        finish: Finish<T>,
        span: Option<Box<Span>>,
    },
    Receiving {
        scope: Arc<Scope>,
        inbox: Inbox,
        offers: bool,
        listener: Listener,
        wrap: fn(Delivery, &Arc<Scope>) -> T,
    },
    Over,
}

impl<T> Handle<T> {
    #[inline]
    fn new(state: State<T>) -> Self {
        Self { state, task: None, collective: None }
    }

    #[inline]
    pub(crate) fn ready(value: T) -> Self {
        Self::new(State::Ready(Ok(value)))
    }

    pub(crate) fn refused(error: Error, group: GroupName, buffers: Option<T>) -> Self {
        Self::new(State::Ready(Err(Failure { error, group, buffers, resumable: false })))
    }

    pub(crate) fn running(
        scope: &Arc<Scope>,
        group: GroupName,
        started: impl Into<Started>,
        finish: impl FnOnce(Outcome) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        let Started { ticket, span } = started.into();
        Self::new(State::Running {
            scope: scope.clone(),
            group,
            ticket: Some(ticket),
            finish: Box::new(finish),
            span,
        })
    }

    /// Lets each wait begin as a blocking collective would go on.
    #[inline]
    pub(crate) fn of_collective(mut self, group: GroupId, spinning: Spinning) -> Self {
        self.collective = Some((group, spinning));
        self
    }

    /// Keeps `new` open until the operation is over.
    pub(crate) fn within(mut self, new: Span) -> Self {
        match &mut self.state {
            State::Running { span, .. } => *span = Some(Box::new(new)),
            State::Ready(result) => trace::ended(&new, result.as_ref().err().map(|it| &it.error)),
            State::Receiving { .. } | State::Over => {}
        }
        self
    }

    pub(crate) fn receiving(
        scope: &Arc<Scope>,
        inbox: Inbox,
        offers: bool,
        wrap: fn(Delivery, &Arc<Scope>) -> T,
    ) -> Self {
        Self::new(State::Receiving {
            scope: scope.clone(),
            inbox,
            offers,
            listener: Listener::default(),
            wrap,
        })
    }

    /// Blocks until the operation is over. The calling thread moves the data meanwhile.
    #[inline]
    pub fn wait(self) -> Result<T, Failure<T>> {
        self.wait_with(|_, _| {})
    }

    /// Like [`wait`](Self::wait), but when the time is up, the error says which ranks were waited
    /// for, and has the handle. The operation goes on.
    pub fn wait_timeout(mut self, timeout: Duration) -> Result<Result<T, Failure<T>>, Timeout<T>> {
        if let Some(result) = self.advance(Patience::Until(Instant::now().checked_add(timeout))) {
            return Ok(result);
        }
        let waiting = Box::new(match &self.state {
            State::Running { scope, ticket: Some(ticket), .. } => {
                scope.progress.with(|engine| engine.waiting(ticket))
            }
            State::Receiving { scope, inbox, .. } => {
                scope.progress.with(|engine| engine.waiting_to_receive(*inbox))
            }
            _ => unreachable!("any other handle has its result"),
        });
        // If it has ended meanwhile, it was waiting for nobody.
        self.try_wait().map_err(|handle| Timeout { handle, waiting })
    }

    /// Does a bounded amount of work, and gives the handle back if the operation is not over.
    pub fn try_wait(mut self) -> Result<Result<T, Failure<T>>, Self> {
        self.advance(Patience::OneTurn).ok_or(self)
    }

    /// Like [`wait`](Self::wait), for an operation that moves only by `assist`.
    #[inline]
    pub(crate) fn wait_with(
        mut self,
        assist: impl FnMut(&mut Engine, &Ticket),
    ) -> Result<T, Failure<T>> {
        let result = self.advance_with(Patience::Until(None), assist);
        result.expect("a wait without a deadline ends with a result")
    }

    #[inline]
    fn advance(&mut self, patience: Patience<'_>) -> Option<Result<T, Failure<T>>> {
        self.advance_with(patience, |_, _| {})
    }

    #[inline]
    fn advance_with(
        &mut self,
        patience: Patience<'_>,
        mut assist: impl FnMut(&mut Engine, &Ticket),
    ) -> Option<Result<T, Failure<T>>> {
        match &mut self.state {
            State::Running { scope, ticket, .. } => {
                let mut found = None;
                // A first turn would copy the messages that the collective can read in place.
                if let Some((id, spinning)) = self.collective
                    && let Some(spinning) = patience.allows(spinning)
                {
                    let hasten = |engine: &mut Engine, spins| {
                        let has_spun = engine.hasten(id, ticket.as_ref()?, spins);
                        found = take_outcome(engine, ticket, None);
                        has_spun.then_some(found.is_none())
                    };
                    scope.progress.with_spins(spinning, hasten, |stalled| *stalled);
                }
                if found.is_none() {
                    patience.spend(&scope.progress, |engine, waker| {
                        if let Some(pending) = ticket {
                            assist(engine, pending);
                            found = take_outcome(engine, ticket, waker);
                        }
                        ticket.is_none()
                    });
                }
                found.map(|outcome| self.conclude(outcome))
            }
            State::Receiving { scope, inbox, offers, listener, wrap } => {
                let mut found = None;
                patience.spend(&scope.progress, |engine, waker| {
                    found = look_for_delivery(engine, *inbox, *offers, listener, waker);
                    found.is_some()
                });
                let result = found?.map(|delivery| wrap(delivery, scope)).map_err(Failure::ended);
                self.state = State::Over;
                Some(result)
            }
            _ => match mem::replace(&mut self.state, State::Over) {
                State::Ready(result) => Some(result),
                _ => panic!("the handle was polled after it had completed"),
            },
        }
    }

    #[inline]
    fn conclude(&mut self, outcome: Outcome) -> Result<T, Failure<T>> {
        // The scope may be the group's last owner, and goes only after the span has ended.
        let State::Running { scope: _scope, group, finish, span, .. } =
            mem::replace(&mut self.state, State::Over)
        else {
            unreachable!("only a running operation has an outcome")
        };
        span.into_iter().for_each(|span| trace::ended(&span, outcome.error.as_ref()));
        let resumable = outcome.kept;
        match (outcome.error.clone(), finish(outcome)) {
            (None, Some(value)) => Ok(value),
            (Some(error), buffers) => Err(Failure { error, group, buffers, resumable }),
            (None, None) => unreachable!("an operation that succeeds hands its buffers back"),
        }
    }
}

/// Takes the ticket for its outcome, or else registers the waker, if there is one.
#[inline]
fn take_outcome(
    engine: &mut Engine,
    ticket: &mut Option<Ticket>,
    waker: Option<&Waker>,
) -> Option<Outcome> {
    engine.outcome(ticket.take()?, waker).map_err(|pending| *ticket = Some(pending)).ok()
}

/// Receives, or else listens if there is a waker.
#[inline]
pub(crate) fn look_for_delivery(
    engine: &mut Engine,
    inbox: Inbox,
    offers: bool,
    listener: &mut Listener,
    waker: Option<&Waker>,
) -> Option<Result<Delivery, Ended>> {
    let received = engine.receive(inbox, offers);
    match (&received, waker) {
        (None, Some(waker)) => engine.listen(inbox, listener, waker),
        (Some(_), _) if listener.is_listening() => engine.stop_listening(inbox, listener),
        _ => {}
    }
    received
}

impl<T> Future for Handle<T> {
    type Output = Result<T, Failure<T>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        // An operation's peers are about to answer. A message may never come.
        let is_running = matches!(this.state, State::Running { .. });
        let patience = if is_running { Patience::Briefly } else { Patience::OneTurn };
        let result = this.advance(patience).or_else(|| {
            let task = this.task.take().unwrap_or_else(Task::new);
            let result = this.advance(Patience::Listen(task.forward_to(context.waker())));
            this.task = Some(task);
            result
        });
        result.map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Unpin for Handle<T> {}

impl<T> Drop for Handle<T> {
    #[inline]
    fn drop(&mut self) {
        // First, so that giving up wakes nobody.
        self.task = None;
        match &mut self.state {
            State::Running { scope, ticket, .. } => ticket
                .take()
                .into_iter()
                .for_each(|it| scope.progress.with(|engine| engine.abandon(it))),
            State::Receiving { scope, inbox, listener, .. } if listener.is_listening() => {
                scope.progress.with(|engine| engine.stop_listening(*inbox, listener));
            }
            _ => {}
        }
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}
