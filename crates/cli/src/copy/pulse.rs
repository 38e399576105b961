//! Work on a disk runs in a thread of its own, so that a signal or a dead disk cannot hang a member.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, io, thread};

use anyhow::{Result, anyhow};
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;

/// How often a thread that waits shows that it lives, and looks whether it should stop.
pub const TICK: Duration = Duration::from_millis(50);
/// How long work that is told to stop has for clearing up.
pub const GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Pulse {
    has_beaten: AtomicBool,
    stopped: OnceLock<String>,
    signal: Arc<AtomicUsize>,
}

/// The signal by which the process should now end.
#[derive(Debug)]
pub struct Interrupted(pub i32);

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "interrupted by signal {}", self.0)
    }
}

impl std::error::Error for Interrupted {}

impl Pulse {
    /// Shows that the work goes on, or waits for something other than the disk.
    pub fn tick(&self) {
        self.has_beaten.store(true, Relaxed);
    }

    /// The same, and fails once the work should stop.
    pub fn beat(&self) -> io::Result<()> {
        self.tick();
        self.stopped.get().map_or(Ok(()), |why| Err(io::Error::other(why.clone())))
    }

    pub fn signal(&self) -> Option<i32> {
        Some(self.signal.load(SeqCst) as i32).filter(|&number| number != 0)
    }

    pub fn stop(&self, why: impl fmt::Display) {
        _ = self.stopped.set(why.to_string());
    }

    /// Runs `work`, and gives up on it when it has had no beat for `patience`.
    pub fn watch<T: Send + 'static>(
        &self,
        patience: Duration,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let is_over = Arc::new(AtomicBool::new(false));
        for number in [SIGINT, SIGTERM] {
            flag::register_conditional_default(number, is_over.clone())?;
            flag::register_usize(number, self.signal.clone(), number as usize)?;
        }
        // A write past `ulimit -f` then fails like any other.
        flag::register(SIGXFSZ, Arc::default())?;

        let (done, outcome) = mpsc::channel();
        thread::Builder::new().name("disk".into()).spawn(move || _ = done.send(work()))?;
        // Counted in ticks, so that time spent suspended is not held against the disk.
        let (mut still, mut stopping) = (Duration::ZERO, Duration::ZERO);
        let result = loop {
            match outcome.recv_timeout(TICK) {
                Ok(result) => break result,
                Err(RecvTimeoutError::Disconnected) => break Err(anyhow!("a thread panicked")),
                Err(RecvTimeoutError::Timeout) => {}
            }
            still =
                if self.has_beaten.swap(false, Relaxed) { Duration::ZERO } else { still + TICK };
            if still > patience {
                let stalled = anyhow!(
                    "the disk has not answered for {patience:?}; if it is only slow, raise \
                     --disk-timeout"
                );
                self.stop(&stalled);
                break Err(stalled);
            }
            if self.signal().is_some() {
                is_over.store(true, SeqCst);
                self.stop("interrupted");
            }
            if let Some(why) = self.stopped.get() {
                stopping += TICK;
                if stopping > GRACE {
                    break Err(anyhow!("{why}"));
                }
            }
        };
        is_over.store(true, SeqCst);
        self.signal().map_or(result, |number| Err(Interrupted(number).into()))
    }
}
