//! What the tests on the fake and on SoftRoCE share.
#![allow(dead_code)]

pub mod fetches;
pub mod scenarios;

use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use verbcast_verbs::fake::{Config, Fake};
use verbcast_verbs::raw::{self, Access, Event, Local, Operation, Remote, Request};
use verbcast_verbs::{Buffer, Completion, Device, PostError, QueuePair, QueuePairOptions};

/// Reached only by a test that is failing.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Runs a test on fake devices, and checks that it broke no rule and left nothing behind.
pub fn on_fake(config: Config, test: impl FnOnce(&Fake)) {
    let fake = Fake::new(config);
    test(&fake);
    assert_eq!(fake.violations(), [""; 0]);
    assert_eq!(fake.live_objects(), 0);
}

pub fn open(fake: &Fake, index: usize) -> Device {
    fake.library().open(Some(&format!("fake{index}")), None).unwrap()
}

pub fn depths(send_depth: u32, receive_depth: u32) -> QueuePairOptions {
    QueuePairOptions { send_depth, receive_depth, ..Default::default() }
}

/// Bytes without a zero, and without a period that is a power of two.
pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 + 1).collect()
}

pub fn filled(device: &Device, bytes: &[u8]) -> Buffer {
    let mut buffer = Buffer::new(device, bytes.len()).unwrap();
    buffer.copy_from_slice(bytes);
    buffer
}

pub fn connected(a: &Device, b: &Device, options: &QueuePairOptions) -> (QueuePair, QueuePair) {
    let (mut a, mut b) = (QueuePair::new(a, options).unwrap(), QueuePair::new(b, options).unwrap());
    a.connect(&b.endpoint()).unwrap();
    b.connect(&a.endpoint()).unwrap();
    (a, b)
}

pub fn next(pair: &mut QueuePair) -> Completion {
    pair.wait(PATIENCE).unwrap().expect("a completion comes")
}

pub fn readable(fd: impl AsFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).unwrap();
    rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

/// Memory that is registered through the raw layer.
pub struct Memory {
    pub region: raw::Region,
    pub bytes: Arc<Vec<AtomicU8>>,
}

impl Memory {
    pub fn new(device: &Device, contents: &[u8], access: Access) -> Self {
        let bytes = Arc::new(contents.iter().copied().map(AtomicU8::new).collect::<Vec<_>>());
        let start = NonNull::from(bytes.as_slice()).cast();
        // SAFETY: `bytes` keeps the range, which is all atomics.
        let region =
            unsafe { raw::Region::register(device, start, bytes.len(), access, bytes.clone()) };
        Self { region: region.unwrap(), bytes }
    }

    pub fn local(&self, offset: usize, len: usize) -> Local {
        Local { addr: self.region.addr() + offset as u64, len, lkey: self.region.lkey() }
    }

    pub fn remote(&self, offset: usize) -> Remote {
        Remote { addr: self.region.addr() + offset as u64, rkey: self.region.rkey() }
    }

    pub fn contents(&self) -> Vec<u8> {
        self.bytes.iter().map(|byte| byte.load(Relaxed)).collect()
    }
}

/// Two raw queue pairs on one completion queue. The first writes `source` to the second's `target`.
pub struct Loopback {
    pub pairs: [raw::QueuePair; 2],
    pub queue: raw::CompletionQueue,
    pub source: Memory,
    pub target: Memory,
}

impl Loopback {
    pub fn new(device: &Device, options: &QueuePairOptions, len: usize) -> Self {
        let queue = raw::CompletionQueue::new(device, 2 * options.completions()).unwrap();
        let [mut a, mut b] = [0, 1].map(|tag| raw::QueuePair::new(&queue, tag, options).unwrap());
        a.connect(&b.endpoint()).unwrap();
        b.connect(&a.endpoint()).unwrap();
        let source = Memory::new(device, &pattern(len), Access::ReadOnly);
        let target = Memory::new(device, &vec![0; len], Access::RemoteWrite);
        Self { pairs: [a, b], queue, source, target }
    }

    /// Queues an unsignalled write between the same ranges, with the offset as its ID.
    pub fn write(
        &mut self,
        offset: usize,
        len: usize,
        immediate: Option<u32>,
    ) -> Result<(), PostError> {
        let to = self.target.remote(offset);
        let operation =
            immediate.map_or(Operation::Write(to), |n| Operation::WriteWithImmediate(to, n));
        let from = self.source.local(offset, len);
        // SAFETY: the source does not change, and is dropped after the queue pairs.
        unsafe {
            self.pairs[0].queue(&Request { operation, from, id: offset as u64, signalled: false })
        }
    }

    pub fn signal_and_ring(&mut self) {
        self.pairs[0].signal_last();
        self.pairs[0].ring().unwrap();
    }

    /// Polls once, and returns the events.
    pub fn poll(&mut self) -> Vec<Event> {
        let mut batch = [raw::Completion::default(); 64];
        let polled = self.queue.poll(&mut batch).unwrap().iter();
        polled.filter_map(|c| self.pairs[c.tag() as usize].complete(c)).collect()
    }

    /// Polls until `done`, and returns the events.
    pub fn poll_until(&mut self, done: impl Fn(&Self, &[Event]) -> bool) -> Vec<Event> {
        let (start, mut events) = (Instant::now(), Vec::new());
        while !done(self, &events) {
            assert!(start.elapsed() < PATIENCE, "stuck after {events:?}");
            events.extend(self.poll());
            std::thread::yield_now();
        }
        events
    }

    pub fn events(&mut self, count: usize) -> Vec<Event> {
        self.poll_until(|_, events| events.len() >= count)
    }
}
