//! Transfers that are over, kept for the next job of their kind.

use super::Transfer;

/// At most `LEN` transfers, each under a name from which its plan follows. The newest is last.
pub(in crate::engine) struct Shelf<Name, const LEN: usize>(Vec<(Name, Box<Transfer>)>);

impl<Name, const LEN: usize> Default for Shelf<Name, LEN> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Name: PartialEq, const LEN: usize> Shelf<Name, LEN> {
    pub(in crate::engine) fn take(&mut self, name: &Name) -> Option<Box<Transfer>> {
        Some(self.0.remove(self.0.iter().rposition(|(known, _)| known == name)?).1)
    }

    pub(in crate::engine) fn keep(&mut self, name: Name, transfer: Box<Transfer>) {
        if self.0.len() == LEN {
            self.0.remove(0);
        }
        self.0.push((name, transfer));
    }
}
