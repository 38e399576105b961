//! What the user sees on stderr.

use std::io::{self, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const BAR: &str =
    "{msg} {wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";

/// A bar, which shows only on a terminal.
pub struct Progress {
    bar: ProgressBar,
    /// The offset in the stream at which the files begin.
    origin: AtomicU64,
}

impl Progress {
    pub fn new() -> Self {
        let bar = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        let bar = bar.with_message("listing");
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(100));
        }
        Self { bar, origin: u64::MAX.into() }
    }

    pub fn begin(&self, what: &'static str, bytes: u64) {
        self.bar.set_length(bytes);
        self.bar.reset();
        self.bar.set_message(what);
        self.bar.set_style(ProgressStyle::with_template(BAR).expect("the template is sound"));
        self.bar.force_draw();
    }

    pub fn advance(&self, bytes: usize) {
        self.bar.inc(bytes as u64);
    }

    /// From now on the bar shows how far the slowest member is past `origin` in the stream.
    pub fn follow(&self, origin: u64) {
        self.origin.store(origin, Relaxed);
    }

    pub fn reach(&self, offset: u64) {
        if let Some(position) = offset.checked_sub(self.origin.load(Relaxed)) {
            self.bar.set_position(position);
        }
    }

    pub fn error(&self, text: &str) {
        if !self.bar.is_finished() {
            self.bar.suspend(|| _ = io::stderr().write_all(format!("error: {text}\n").as_bytes()));
        }
    }

    /// Removes the bar. Errors that come later are effects, and are not shown.
    pub fn end(&self) {
        self.bar.finish_and_clear();
    }
}

/// Another member's words, without any that would steer a terminal.
pub fn printable(text: &str) -> String {
    let shown = |it: char| if it.is_control() { it.escape_debug().to_string() } else { it.into() };
    text.chars().map(shown).collect()
}
