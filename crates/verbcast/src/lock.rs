//! A lock that is quick to take again, and still starves nobody.
//!
//! A thread that calls in a loop holds such a lock nearly all the time, and takes it back
//! before a sleeper has woken. The background thread must get it all the same, for its heartbeats.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

/// After this long, a thread asks to be handed the lock. It is handed over at most this often,
/// since it then lies idle until that thread has woken.
const PATIENCE: Duration = Duration::from_micros(500);

pub(crate) struct Lock<T> {
    mutex: Mutex<T>,
    impatient: AtomicUsize,
    next_handover: Mutex<Instant>,
}

impl<T> Lock<T> {
    pub(crate) fn new(value: T) -> Self {
        let next_handover = Mutex::new(Instant::now());
        Self { mutex: Mutex::new(value), impatient: AtomicUsize::new(0), next_handover }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.mutex.try_lock_for(PATIENCE).unwrap_or_else(|| self.insist(|| self.mutex.lock()))
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.mutex.try_lock()
    }

    /// Unlike dropping the guard, this lets a thread go first that has waited long.
    #[inline(always)]
    pub(crate) fn unlock(&self, held: MutexGuard<'_, T>) {
        if self.impatient.load(Relaxed) != 0 {
            self.hand_over(held);
        }
    }

    #[cold]
    fn hand_over(&self, held: MutexGuard<'_, T>) {
        let (now, mut next) = (Instant::now(), self.next_handover.lock());
        if now >= *next {
            *next = now + PATIENCE;
            drop(next);
            MutexGuard::unlock_fair(held);
        }
    }

    /// Asks for the lock throughout a `wait` that ends by taking it, as one on a condition does.
    #[cold]
    pub(crate) fn insist<R>(&self, wait: impl FnOnce() -> R) -> R {
        self.impatient.fetch_add(1, Relaxed);
        let result = wait();
        self.impatient.fetch_sub(1, Relaxed);
        result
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
