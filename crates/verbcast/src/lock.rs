//! A lock that is quick to take again, and still starves nobody.
//!
//! A thread that calls in a loop holds such a lock nearly all the time, and takes it back
//! before a sleeper has woken. The background thread must get it all the same, for its heartbeats.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

/// After this long, a thread asks to be handed the lock. That idles it until the thread has woken.
const PATIENCE: Duration = Duration::from_micros(500);

pub(crate) struct Lock<T> {
    mutex: Mutex<T>,
    impatient: AtomicUsize,
}

impl<T> Lock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { mutex: Mutex::new(value), impatient: AtomicUsize::new(0) }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.mutex.try_lock_for(PATIENCE).unwrap_or_else(|| self.insist())
    }

    /// Unlike dropping the guard, this lets a thread go first that has waited long.
    #[inline(always)]
    pub(crate) fn unlock(&self, held: MutexGuard<'_, T>) {
        if self.impatient.load(Relaxed) != 0 {
            MutexGuard::unlock_fair(held);
        }
    }

    #[cold]
    fn insist(&self) -> MutexGuard<'_, T> {
        self.impatient.fetch_add(1, Relaxed);
        let held = self.mutex.lock();
        self.impatient.fetch_sub(1, Relaxed);
        held
    }
}

#[cfg(test)]
mod tests {
    use std::sync::OnceLock;
    use std::{fs, thread};

    use super::*;

    #[test]
    fn a_thread_that_has_waited_long_goes_before_one_that_locks_again() {
        for _ in 0..50 {
            let (lock, waiter) = (Lock::new(false), OnceLock::new());
            thread::scope(|scope| {
                let held = lock.lock();
                scope.spawn(|| {
                    waiter.get_or_init(|| fs::canonicalize("/proc/thread-self/stat").unwrap());
                    *lock.lock() = true;
                });
                let sleeps = || fs::read_to_string(waiter.wait()).unwrap().contains(") S ");
                while lock.impatient.load(Relaxed) == 0 || !sleeps() {
                    thread::yield_now();
                }
                lock.unlock(held);
                assert!(*lock.lock());
            });
        }
    }
}
