//! A map for messages, which mostly come and go in the order of their IDs. Unlike a tree, it keeps
//! its memory.

use std::collections::VecDeque;

pub(super) struct ById<T>(VecDeque<(u64, T)>);

impl<T> Default for ById<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> ById<T> {
    fn position(&self, id: u64) -> Result<usize, usize> {
        self.0.binary_search_by_key(&id, |(known, _)| *known)
    }

    pub(super) fn insert(&mut self, id: u64, value: T) {
        match self.position(id) {
            Ok(index) => self.0[index].1 = value,
            Err(index) => self.0.insert(index, (id, value)),
        }
    }

    pub(super) fn get(&self, id: u64) -> Option<&T> {
        self.position(id).ok().map(|index| &self.0[index].1)
    }

    pub(super) fn get_mut(&mut self, id: u64) -> Option<&mut T> {
        self.position(id).ok().map(|index| &mut self.0[index].1)
    }

    pub(super) fn remove(&mut self, id: u64) -> Option<T> {
        self.0.remove(self.position(id).ok()?).map(|(_, value)| value)
    }

    /// The first from `id` on.
    pub(super) fn first_from(&self, id: u64) -> Option<(u64, &T)> {
        let (Ok(index) | Err(index)) = self.position(id);
        self.0.get(index).map(|(id, value)| (*id, value))
    }

    /// Oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.0.iter().map(|(id, value)| (*id, value))
    }

    pub(super) fn ids(&self) -> Vec<u64> {
        self.iter().map(|(id, _)| id).collect()
    }
}
