//! Sends that have been posted, and what each waits for.

use smallvec::SmallVec;

use super::by_id::ById;
use crate::engine::{Error, Outcome, Resources};
use crate::plan::Rank;

/// A message that has been posted, and is not complete.
pub(super) struct Wait {
    pub(super) ticket: usize,
    /// Whether `wanted` counts acknowledgements, as against holders.
    pub(super) answers: bool,
    pub(super) wanted: usize,
    pub(super) got: usize,
    /// The receivers that may yet count, sorted.
    pub(super) open: SmallVec<Rank, 16>,
    /// How many of the transfer and the log must still let go of the payload.
    pub(super) users: u8,
}

#[derive(Default)]
pub(super) struct Awaited(ById<Wait>);

impl Awaited {
    /// Oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &Wait)> {
        self.0.iter()
    }

    pub(super) fn insert(&mut self, id: u64, wait: Wait, resources: &mut Resources) {
        self.0.insert(id, wait);
        self.settle(id, None, resources);
    }

    /// A receiver held all up to ID `before`, and now does up to `held`.
    pub(super) fn on_held(
        &mut self,
        from: Rank,
        before: u64,
        held: u64,
        resources: &mut Resources,
    ) {
        let mut next = before + 1;
        while let Some((id, wait)) = self.0.first_from(next).filter(|(id, _)| *id <= held) {
            if !wait.answers {
                self.count(id, from, Ok(()), resources);
            }
            next = id + 1;
        }
    }

    pub(super) fn on_answer(
        &mut self,
        from: Rank,
        id: u64,
        acknowledged: bool,
        resources: &mut Resources,
    ) {
        if let Some(&Wait { wanted, answers: true, .. }) = self.0.get(id) {
            let word =
                acknowledged.then_some(()).ok_or(Error::Unacknowledged { wanted, rank: from });
            self.count(id, from, word, resources);
        }
    }

    /// The transfer, or the log, has let go of the payload.
    pub(super) fn on_released(&mut self, id: u64, resources: &mut Resources) {
        if let Some(wait) = self.0.get_mut(id) {
            wait.users = wait.users.saturating_sub(1);
        }
        self.settle(id, None, resources);
    }

    pub(super) fn on_gone(&mut self, rank: Rank, error: &Error, resources: &mut Resources) {
        for id in self.0.ids() {
            self.count(id, rank, Err(error.clone()), resources);
        }
    }

    /// Counts a receiver for a message, or with an error rules it out.
    fn count(&mut self, id: u64, from: Rank, word: Result<(), Error>, resources: &mut Resources) {
        if let Some(wait) = self.0.get_mut(id)
            && let Ok(index) = wait.open.binary_search(&from)
        {
            wait.open.remove(index);
            wait.got += usize::from(word.is_ok());
            let error = word.err().filter(|_| wait.got + wait.open.len() < wait.wanted);
            self.settle(id, error, resources);
        }
    }

    /// Completes a send if there is an error, or nothing more to wait for.
    pub(super) fn settle(&mut self, id: u64, error: Option<Error>, resources: &mut Resources) {
        if let Some(wait) = self.0.get(id)
            && (error.is_some() || (wait.got >= wait.wanted && wait.users == 0))
        {
            resources
                .tickets
                .finish(wait.ticket, Outcome { error, kept: true, ..Outcome::default() });
            self.0.remove(id);
        }
    }

    pub(super) fn abort(&mut self, error: &Error, resources: &mut Resources) {
        while let Some((id, _)) = self.0.first_from(0) {
            self.settle(id, Some(error.clone()), resources);
        }
    }
}
