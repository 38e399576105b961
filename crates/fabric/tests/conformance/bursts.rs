//! Which messages a wire holds back, by a clock that the tests set.

use std::cell::Cell;
use std::time::{Duration, Instant};

use verbcast_fabric::{Config, Fabric};

use crate::rig::Rig;

thread_local!(static PASSED: Cell<Duration> = const { Cell::new(Duration::ZERO) });

fn on_wires(test: fn(&mut Rig)) {
    static START: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
    let set_clock = |config: &mut Config| config.clock = || *START + PASSED.get();
    test(&mut Rig::real(Fabric::Tcp, set_clock));
    PASSED.set(Duration::ZERO);
    #[cfg(feature = "verbs")]
    {
        let fake = verbcast_verbs::fake::Fake::default();
        test(&mut Rig::real(Fabric::Verbs, |config| {
            set_clock(config);
            config.verbs.library = Some(fake.library());
        }));
        assert_eq!(fake.violations(), [""; 0]);
    }
}

fn send(rig: &mut Rig, index: u8) {
    rig.link(0).send(&[index]).unwrap();
    rig.link(0).flush();
}

/// Unlike [`Rig::receive`], this does nothing at the sending end.
fn expect(rig: &mut Rig, index: u8) {
    let sender = rig.links[0].take();
    assert_eq!(rig.receive(1), [index]);
    rig.links[0] = sender;
}

#[test]
fn a_slow_sender_that_never_polls_has_each_message_leave_at_once_for_many_laps() {
    on_wires(|rig| {
        for index in 0..200 {
            PASSED.set(PASSED.get() + Duration::from_micros(1));
            send(rig, index);
            expect(rig, index);
        }
        assert!(!rig.endpoint(0).unwrap().take_new_burst());
    });
}

#[test]
fn a_burst_is_announced_and_its_end_leaves_in_one_slot_with_the_next_poll() {
    on_wires(|rig| {
        let before = rig.link(1).heard();
        (0..100).for_each(|index| send(rig, index));
        assert!(rig.endpoint(0).unwrap().take_new_burst());
        (0..15).for_each(|index| expect(rig, index));
        rig.link(0).poll();
        (15..100).for_each(|index| expect(rig, index));
        // TCP counts bytes too: a head, a trailer and 8 for each message.
        let bytes = if rig.link(1).fabric() == Fabric::Tcp { 16 * (24 + 12) + 100 * 8 } else { 0 };
        assert_eq!(rig.link(1).heard() - before, 16 + bytes);
    });
}
