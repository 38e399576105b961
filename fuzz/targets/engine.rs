//! The engine's messages. The harness is among the engine's tests, whose simulation it needs.

#![no_main]

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../crates/schedule/tests/engine"]
mod simulation {
    pub mod application;
    #[allow(unused_imports, reason = "its test is not built here")]
    pub mod folds;
    pub mod seeds;
    pub mod tap;
    pub mod world;
}

use simulation::{application, folds, seeds, tap, world};
// For its limit on memory.
use verbcast_fuzz as _;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(tap::run(bytes)));
