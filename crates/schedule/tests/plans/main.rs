//! The plans pass the checker, and the checker fails broken plans.

mod allreduce;
mod broadcast;
mod circulant;
mod cost;
mod faults;
mod hosts;
mod listed;
