//! What the background thread does while the application does not call, and with its wakers.

use std::panic;
use std::pin::Pin;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use verbcast::{Error, GroupOptions, Handle, Message, Schedule};

use crate::pattern;
use crate::rig::{Rig, join, join_with, nodes};

on_fabrics!(
    relays_keep_relaying_while_their_application_does_nothing,
    heartbeats_flow_while_the_application_does_nothing,
    the_end_of_a_burst_leaves_while_the_application_does_nothing,
    only_the_latest_waker_is_woken_and_only_for_a_reason,
    a_waker_may_call_the_library_and_drop_its_node,
    user_code_that_panics_does_not_stop_the_node,
);

/// Runs a closure at its first wake-up.
struct Once(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Wake for Once {
    fn wake(self: Arc<Self>) {
        let action = self.0.lock().unwrap().take();
        action.into_iter().for_each(|action| action());
    }
}

/// Polls a handle that cannot be ready, with a new waker that reports and then runs `action`.
fn register<T>(handle: &mut Handle<T>, action: impl FnOnce() + Send + 'static) -> Receiver<()> {
    let (report, woken) = mpsc::channel();
    let action = Box::new(move || {
        _ = report.send(());
        action();
    });
    let waker = Waker::from(Arc::new(Once(Mutex::new(Some(action)))));
    assert!(Pin::new(handle).poll(&mut Context::from_waker(&waker)).is_pending());
    woken
}

fn relays_keep_relaying_while_their_application_does_nothing(rig: &Rig) {
    let (nodes, len) = (rig.nodes(5), 4 * rig.large());
    for (id, schedule) in (0..).zip([Schedule::Chain, Schedule::Binomial]) {
        let groups = join_with(&nodes, id, &GroupOptions::default().schedule(schedule));
        let _sending = groups[0].start_multicast(&pattern::bytes(1, len));
        pattern::receive(&groups[4], 0, 1, len);

        let start =
            |rank: usize| groups[rank].start_broadcast(0, pattern::buffer(&nodes[rank], rank, len));
        let [_unattended @ .., last] = [0, 1, 2, 3, 4].map(start);
        pattern::check(&last.wait().unwrap(), 0, len);
    }
}

fn heartbeats_flow_while_the_application_does_nothing(rig: &Rig) {
    let timeout = Duration::from_secs(1);
    let groups = join(&nodes(&rig.builder().heartbeat_timeout(timeout), 2), 1);
    let receiving = groups[0].start_recv().wait_timeout(timeout * 3 / 2).unwrap_err().handle;
    groups[1].multicast("still here").unwrap();
    assert_eq!(&receiving.wait().unwrap().payload[..], b"still here");
}

/// A task whose waker is new at each poll would spin if replacing a waker woke it.
fn only_the_latest_waker_is_woken_and_only_for_a_reason(rig: &Rig) {
    let (_, [a, b]) = rig.group();
    let (mut receiving, mut barrier) = (b.start_recv(), b.start_barrier());
    let replaced = [register(&mut receiving, || ()), register(&mut barrier, || ())];
    let latest = [register(&mut receiving, || ()), register(&mut barrier, || ())];
    assert!(replaced.iter().chain(&latest).all(|woken| woken.try_recv().is_err()));

    a.multicast("news").unwrap();
    a.barrier().unwrap();
    latest.iter().for_each(|woken| woken.recv().unwrap());
    assert_eq!(&receiving.try_wait().unwrap().unwrap().payload[..], b"news");
    barrier.try_wait().unwrap().unwrap();
}

fn a_waker_may_call_the_library_and_drop_its_node(rig: &Rig) {
    let (_, [a, b]) = rig.group();
    let (mut receiving, (hand_over, handed)) = (b.start_recv(), mpsc::channel::<Handle<_>>());
    register(&mut receiving, move || {
        let message: Message = handed.recv().unwrap().try_wait().unwrap().unwrap();
        drop(b.start_multicast(&message.payload));
    });
    hand_over.send(receiving).unwrap();
    drop(a.start_multicast("echo"));
    assert_eq!(&a.recv().unwrap().payload[..], b"echo");
    assert_eq!(a.recv().unwrap_err(), Error::Alone);
}

/// Unwinds without the panic hook, whose backtrace can take a heartbeat timeout under emulation.
fn panic_quietly() {
    panic::resume_unwind(Box::new("faulty user code"));
}

/// Memory whose drop panics, which also hangs up its channel.
struct Faulty([u8; 8], #[expect(dead_code)] mpsc::Sender<()>);

impl AsMut<[u8]> for Faulty {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Faulty {
    fn drop(&mut self) {
        panic_quietly();
    }
}

fn the_end_of_a_burst_leaves_while_the_application_does_nothing(rig: &Rig) {
    let (_nodes, [root, other]) = rig.group();
    for count in [20, 21, 300, 1000u32] {
        (0..count).for_each(|index| root.broadcast(0, &mut index.to_le_bytes()).unwrap());
        for index in 0..count {
            let mut bytes = [0xff; 4];
            other.broadcast(0, &mut bytes).unwrap();
            assert_eq!(bytes, index.to_le_bytes());
        }
    }
}

fn user_code_that_panics_does_not_stop_the_node(rig: &Rig) {
    let (nodes, [a, b]) = rig.group();
    let mut receiving = b.start_recv();
    let woken = register(&mut receiving, panic_quietly);
    a.multicast("first").unwrap();
    woken.recv().unwrap();

    let (alive, dropped) = mpsc::channel();
    drop(nodes[1].pool().adopt(Faulty([0; 8], alive)));
    dropped.recv().unwrap_err();

    // Only the background thread can report that the receiver holds this.
    a.multicast("second").unwrap();
    assert_eq!(&receiving.wait().unwrap().payload[..], b"first");
}
