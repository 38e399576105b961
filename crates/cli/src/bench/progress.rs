//! A line on stderr now and then, while one size takes long.

use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(5);

/// How far the measuring of one size has come.
#[derive(Default)]
pub struct Progress(Mutex<String>);

impl Progress {
    /// Runs `measure`. If there is a `subject`, a thread that sleeps in between reports on it.
    pub fn show<T>(subject: Option<String>, measure: impl FnOnce(&Self) -> T) -> T {
        let Some(subject) = subject else { return measure(&Self::default()) };
        // In one write, because members share their stderr.
        let say = |line| _ = io::stderr().write_all(format!("{subject}: {line}\n").as_bytes());
        Self::report(INTERVAL, say, measure)
    }

    fn report<T>(
        interval: Duration,
        say: impl Fn(String) + Send,
        measure: impl FnOnce(&Self) -> T,
    ) -> T {
        let (progress, start) = (&Self::default(), Instant::now());
        thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            // Without a thread there is still the result.
            _ = thread::Builder::new().spawn_scoped(scope, move || {
                while ended.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                    let stage = progress.0.lock().unwrap().clone();
                    say(format!("{stage}, after {} s", start.elapsed().as_secs()));
                }
            });
            progress.begin("preparing");
            measure(progress)
        })
    }

    pub fn step(&self, what: &str, number: u64, of: u64) {
        self.begin(format!("{what} {number} of {of}"));
    }

    pub fn begin(&self, stage: impl Into<String>) {
        *self.0.lock().unwrap() = stage.into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_says_where_it_is_and_a_short_one_nothing() {
        let (say, lines) = mpsc::channel();
        let say = |line| say.send(line).unwrap();
        Progress::report(Duration::from_secs(1000), say, |progress| progress.begin("batch 1 of 7"));
        assert!(lines.try_recv().is_err());
        Progress::report(Duration::from_millis(1), say, |progress| {
            progress.step("batch", 2, 7);
            assert!(lines.iter().any(|line| line.starts_with("batch 2 of 7, after ")));
        });
    }
}
