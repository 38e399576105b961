//! Log lines that wait. A link's owner may hold a lock, under which no subscriber may run.

use parking_lot::Mutex;

use crate::LOG;

/// Each line with whether it is a warning.
#[derive(Default)]
pub(crate) struct Journal(Mutex<Vec<(bool, String)>>);

impl Journal {
    pub(super) fn warn(&self, line: String) {
        self.0.lock().push((true, line));
    }

    pub(super) fn debug(&self, line: String) {
        self.0.lock().push((false, line));
    }

    /// Hands the lines to `tracing`.
    pub(crate) fn log(&self) {
        let lines = std::mem::take(&mut *self.0.lock());
        for (is_warning, line) in lines {
            match is_warning {
                true => tracing::warn!(target: LOG, "{line}"),
                false => tracing::debug!(target: LOG, "{line}"),
            }
        }
    }
}
