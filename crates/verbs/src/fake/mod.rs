//! A strict device in memory, for tests.
//!
//! It stands behind the same function table as `libibverbs`, and does the worst that real devices
//! may, where SoftRoCE is forgiving:
//!
//! - Nothing moves until some thread polls, arms or is asleep on a completion queue, so source
//!   memory is read late. The bytes of a write land in a shuffled order, and writes overtake each
//!   other up to the next request that uses a receive. Any request overtakes a read, unless it is
//!   fenced. Completions stay in order.
//! - Send slots come free only when a completion is polled. A full completion queue is ruined.
//! - Arming a completion queue does nothing while its last event has not been taken.
//! - A missing receive, a wrong address or a wrong key fails the request at once.
//! - Failed completions have rubbish in the fields that are not valid.
//! - What would hang or misbehave on some real device is listed in [`Fake::violations`].
//!
//! All devices of one [`Fake`] are on one network, and two fakes share nothing.

mod config;
mod connect;
mod devices;
mod objects;
mod post;
mod state;
mod wire;

use std::sync::Arc;

pub use config::{Config, DeviceConfig, PortConfig, Transport};
pub use state::{Counters, Path};

use crate::{Library, PortState, Status, sys};
use devices::World;

/// A network of fake devices, and the controls for it. Clones share it.
#[derive(Clone)]
pub struct Fake(Arc<World>);

impl Default for Fake {
    fn default() -> Self {
        Self::new(Config::default())
    }
}

impl Fake {
    /// Makes the devices.
    pub fn new(config: Config) -> Self {
        Self(World::new(config))
    }

    /// A library that finds these devices.
    pub fn library(&self) -> Library {
        Library::new(self.0.clone())
    }

    /// What has been done so far.
    pub fn counters(&self) -> Counters {
        self.0.lock().counters
    }

    /// The rules that have been broken so far. A test should find none.
    pub fn violations(&self) -> Vec<String> {
        self.0.lock().violations.clone()
    }

    /// The contexts, domains, regions, channels and queues that have not been destroyed.
    pub fn live_objects(&self) -> usize {
        self.0.lock().live_objects()
    }

    /// How a queue pair is connected. Panics if there is none of that number.
    pub fn path(&self, qp_number: u32) -> Path {
        self.0.lock().pairs[&qp_number].path
    }

    /// Stops all traffic, or lets it go on.
    pub fn set_paused(&self, paused: bool) {
        let mut state = self.0.lock();
        state.paused = paused;
        state.run_for_sleepers();
    }

    /// Lands one more fragment from each queue pair, even when paused. False if none had any.
    pub fn step(&self) -> bool {
        self.0.lock().step()
    }

    /// Makes the device take this many more work requests, and refuse the next with `ENOMEM`.
    pub fn reject_post_after(&self, accepted: usize) {
        self.0.lock().reject_after = Some(accepted);
    }

    /// Makes the next request of this queue pair to complete fail with `status`.
    pub fn fail_next(&self, qp_number: u32, status: Status) {
        self.0.lock().pair(qp_number).doomed = Some(status);
    }

    /// Stops a queue pair of the device's own accord, and raises the matching event.
    pub fn break_queue_pair(&self, qp_number: u32) {
        let mut state = self.0.lock();
        let &mut state::Pair { context, address, .. } = state.pair(qp_number);
        state.context(context).raise(sys::IBV_EVENT_QP_FATAL, address);
        state.stop(qp_number);
    }

    /// Stops all traffic without a completion, and tells every context that its device has failed.
    pub fn break_devices(&self) {
        let mut state = self.0.lock();
        state.paused = true;
        state.contexts.values_mut().for_each(|it| it.raise(sys::IBV_EVENT_DEVICE_FATAL, 0));
    }

    /// The numbers of all queue pairs, oldest first.
    pub fn queue_pairs(&self) -> Vec<u32> {
        self.0.lock().pairs.keys().copied().collect()
    }

    /// Makes deregistering memory and destroying queue pairs fail, or work again.
    pub fn set_stuck(&self, stuck: bool) {
        self.0.lock().stuck = stuck;
    }

    /// Changes port `port`, from 1, of the device at that index, and raises the matching event.
    pub fn change_port(&self, device: usize, port: u8, change: impl FnOnce(&mut PortConfig)) {
        let mut state = self.0.lock();
        let config = &mut state.config.devices[device].ports[usize::from(port) - 1];
        let before = config.state;
        change(config);
        let kind = match config.state {
            now if now == before => sys::IBV_EVENT_GID_CHANGE,
            PortState::Active => sys::IBV_EVENT_PORT_ACTIVE,
            _ => sys::IBV_EVENT_PORT_ERR,
        };
        for context in state.contexts.values_mut().filter(|context| context.device == device) {
            context.raise(kind, port.into());
        }
    }
}
