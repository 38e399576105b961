//! A device's asynchronous events: the only news of its failure, and the only cause of a queue
//! pair's where no request was to blame.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use verbcast_verbs::{AsyncEvent, Device};

use super::journal::Journal;
use crate::Error;
use crate::connect::{Poller, Signal};

/// Whichever of a port's links first sees the signal takes the events for all of them.
pub(super) struct Alarms {
    device: Device,
    signal: Signal,
    journal: Arc<Journal>,
    /// The events that end a link, each until that link is gone.
    faults: Mutex<Vec<AsyncEvent>>,
    has_faults: AtomicBool,
}

fn is_about(event: &AsyncEvent, pair: u32) -> bool {
    matches!(event, AsyncEvent::QueuePairFailed { qp_number, .. } if *qp_number == pair)
}

impl Alarms {
    pub(super) fn new(
        device: &Device,
        poller: &Arc<Poller>,
        journal: &Arc<Journal>,
    ) -> Result<Self, Error> {
        let signal = poller.watch(&[device.async_fd()], false)?;
        let (faults, has_faults) = Default::default();
        Ok(Self { device: device.clone(), signal, journal: journal.clone(), faults, has_faults })
    }

    /// What has ended this queue pair, as far as the poller has announced.
    #[inline]
    pub(super) fn check(&self, pair: u32) -> Option<String> {
        if self.signal.take() || self.has_faults.load(Relaxed) { self.fault(pair) } else { None }
    }

    /// Asks the device what has ended this queue pair.
    #[cold]
    pub(super) fn fault(&self, pair: u32) -> Option<String> {
        let (device, mut faults) = (self.device.name(), self.faults.lock());
        while let Ok(Some(event)) = self.device.next_async_event() {
            match event {
                AsyncEvent::QueuePairFailed { .. } | AsyncEvent::DeviceFailed => faults.push(event),
                // Retries outlast a short break, and the end of a long one names the port.
                AsyncEvent::PortDown(port) if port == self.device.port() => {
                    self.journal.warn(format!("on {device}, {event}"))
                }
                // The link fails when it next polls that queue.
                AsyncEvent::CompletionQueueFailed => {
                    self.journal.warn(format!("on {device}, {event}"))
                }
                _ => self.journal.debug(format!("on {device}, {event}")),
            }
        }
        self.has_faults.store(!faults.is_empty(), Relaxed);
        let fault = faults.iter().find(|it| **it == AsyncEvent::DeviceFailed || is_about(it, pair));
        fault.map(|fault| format!("on {device}, {fault}"))
    }

    /// Forgets a queue pair that is destroyed, since its number may be used again.
    pub(super) fn forget(&self, pair: u32) {
        self.faults.lock().retain(|event| !is_about(event, pair));
    }
}
