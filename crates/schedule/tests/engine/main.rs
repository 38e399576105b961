//! Real engines on one thread, in virtual time, over simulated and shared-memory links.
//!
//! A failing test prints its seed. `VERBCAST_SEEDS=7..8` runs that seed alone, and a wider range
//! runs more than the few that each test has by default.

mod application;
mod collectives;
mod credit;
mod exchanges;
mod failures;
mod folds;
mod garbage;
mod joining;
mod leaving;
mod mismatches;
mod model;
mod recovery;
mod reductions;
mod replay;
mod seeds;
mod streams;
mod tap;
mod world;
