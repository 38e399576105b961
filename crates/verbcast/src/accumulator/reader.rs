//! The reading end: batches are folded into the total as they arrive, whatever the application does.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::Duration;
use std::{fmt, iter};

use parking_lot::{Condvar, Mutex};
use verbcast_fabric::Sink;
use verbcast_reduce::Tally;
use verbcast_schedule::engine::{Delivery, Ended, Inbox, Listener};

use super::Pair;
use crate::handle::look_for_delivery;
use crate::node::Scope;
use crate::progress::Progress;
use crate::{Element, Error, Group, GroupName, Node};

/// Withdraws what senders have added. Threads can share it.
///
/// Once it is dropped, senders get [`Error::Left`].
pub struct Reader<T> {
    shared: Arc<Shared>,
    identity: T,
    _queue: Arc<Scope>,
    _groups: Vec<Group>,
}

/// What a [withdrawn](Reader::withdraw) total holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Withdrawal {
    /// How many additions are in it.
    pub additions: u64,
    /// In how many batches they came. The other additions were merged by their senders.
    pub batches: u64,
    /// The age of the oldest addition in it, less its time on the link, or zero.
    pub staleness: Duration,
    /// How many senders may add more. At 0 this is the last total.
    pub senders: usize,
}

struct Shared {
    progress: Weak<Progress>,
    inbox: Inbox,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    tally: Tally,
    listener: Listener,
    senders: HashMap<GroupName, Source>,
    /// Of the senders that have failed, for `withdraw` to report.
    errors: VecDeque<Error>,
}

/// A sender that may add more.
struct Source {
    pair: Pair,
    /// Its batches that a thread has taken from the engine, and has yet to fold.
    unfolded: usize,
    /// Why no others will come.
    end: Option<Error>,
}

impl<T: Element> Reader<T> {
    pub(super) fn new(node: &Node, pairs: Vec<(Pair, Group)>, tally: Tally, identity: T) -> Self {
        let progress = &node.scope.progress;
        let inbox = progress.with(|engine| {
            let queue = engine.new_queue();
            pairs.iter().for_each(|(_, group)| engine.serve(queue, group.id));
            Inbox::Queue(queue)
        });
        let source = |pair| Source { pair, unfolded: 0, end: None };
        let senders = pairs.iter().map(|(pair, group)| (group.name, source(*pair))).collect();
        let state =
            State { tally, listener: Listener::default(), senders, errors: VecDeque::new() };
        let (progress, state) = (Arc::downgrade(progress), Mutex::new(state));
        let shared = Arc::new(Shared { progress, inbox, state, changed: Condvar::new() });
        shared.wake_by_ref();
        let groups = pairs.into_iter().map(|(_, group)| group).collect();
        Self { shared, identity, _queue: node.scope.owning(inbox), _groups: groups }
    }

    /// Moves the total into `total`, and starts again from the identity. It does not wait.
    ///
    /// A sender's failure is reported once, by a call that withdraws nothing. What it had delivered
    /// stays in the total, and the other senders go on.
    pub fn withdraw(&self, total: &mut [T]) -> Result<Withdrawal, Error> {
        let mut state = self.shared.state.lock();
        state.tally.check(size_of_val(total))?;
        state.errors.pop_front().map_or(Ok(()), Err)?;
        let (batch, senders) = (state.tally.take(), state.senders.len());
        drop(state);
        let Some(batch) = batch else {
            total.fill(self.identity);
            return Ok(Withdrawal { senders, ..Withdrawal::default() });
        };
        Sink::from(bytemuck::cast_slice_mut(total)).copy_from(batch.vector().into());
        let (additions, batches, staleness) =
            (batch.additions, batch.pieces, batch.since.elapsed());
        Ok(Withdrawal { additions, batches, staleness, senders })
    }

    /// Waits until [`withdraw`](Self::withdraw) has news: an addition, an error, or that no sender
    /// is left. Returns `false` if the time was up first.
    pub fn wait(&self, timeout: Duration) -> bool {
        let mut state = self.shared.state.lock();
        self.shared.changed.wait_while_for(&mut state, |state| !state.has_news(), timeout);
        state.has_news()
    }
}

impl Wake for Shared {
    /// Folds only the batches that are here now, so that fast senders cannot hold this thread.
    fn wake(self: Arc<Self>) {
        let Some(progress) = self.progress.upgrade() else { return };
        let (mut state, mut batches) = (Some(self.state.lock()), Vec::new());
        progress.listen(&self.clone().into(), |engine, waker| {
            let Some(mut state) = state.take() else { return false };
            let listener = &mut state.listener;
            let next = || look_for_delivery(engine, self.inbox, false, listener, waker);
            for found in iter::from_fn(next).collect::<Vec<_>>() {
                batches.extend(state.note(found));
            }
            false
        });
        for batch in batches {
            let folded = self.state.lock().fold(&batch);
            progress.with(|engine| engine.answer(batch.group, batch.sender, batch.id, folded));
        }
        self.changed.notify_all();
    }
}

impl State {
    fn has_news(&self) -> bool {
        let Self { tally, senders, errors, .. } = self;
        tally.peek().is_some() || tally.is_broken() || !errors.is_empty() || senders.is_empty()
    }

    /// Takes note of what the engine has found, and passes a batch on.
    fn note(&mut self, found: Result<Delivery, Ended>) -> Option<Delivery> {
        match found {
            Ok(batch) => {
                self.senders.get_mut(&batch.name)?.unfolded += 1;
                Some(batch)
            }
            Err(Ended { group, error }) => {
                self.senders.get_mut(&group)?.end.get_or_insert(error);
                self.retire(group);
                None
            }
        }
    }

    /// Returns whether the batch is in the total. If not, its sender is told, and stops.
    fn fold(&mut self, batch: &Delivery) -> bool {
        let folded = self.tally.add_batch(batch.payload.as_deref().unwrap_or_default());
        if let Some(source) = self.senders.get_mut(&batch.name) {
            source.unfolded -= 1;
            source.end = folded.clone().err().or(source.end.take());
        }
        self.retire(batch.name);
        folded.is_ok()
    }

    /// Counts a sender out once it has ended, and all that it sent is in the total.
    fn retire(&mut self, group: GroupName) {
        if let Some(Source { pair, unfolded: 0, end: Some(end) }) = self.senders.get(&group) {
            self.errors.extend((*end != Error::Alone).then(|| pair.translate(end.clone())));
            self.senders.remove(&group);
        }
    }
}

impl<T> fmt::Debug for Reader<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}
