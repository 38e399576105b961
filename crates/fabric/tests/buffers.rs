//! Pooled, adopted, split and frozen buffers.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use verbcast_fabric::{Buffer, Error, Loan, Pool, Sink, Stores};

#[test]
fn freed_memory_is_reused_and_zeroed_buffers_never_show_it() {
    let pool = Pool::new().unwrap();
    for len in [1, 5000, 3 << 20] {
        let first = pool.copy_of(&vec![0xee; len]).unwrap().as_ptr();
        let again = pool.zeroed(len).unwrap();
        assert_eq!(again.as_ptr(), first);
        assert!(again.iter().all(|&byte| byte == 0));
    }
}

#[test]
fn the_cache_of_large_buffers_is_bounded() {
    let pool = Pool::with_cache(2 << 20).unwrap();
    drop([(); 5].map(|()| pool.copy_of(&vec![1; 1 << 20]).unwrap()));
    let again = [(); 5].map(|()| pool.recycled(1 << 20).unwrap());
    assert_eq!(again.iter().filter(|buffer| buffer[0] == 1).count(), 2);
}

#[test]
fn long_buffers_start_at_a_huge_page_and_share_none() {
    let (pool, page) = (Pool::new().unwrap(), rustix::param::page_size());
    let lens = [300_000, 2 << 20, (2 << 20) + 1, 1, 5_000_011, 4 << 20];
    let mut buffers = lens.map(|len| pool.zeroed(len).unwrap());
    for (byte, buffer) in (1..).zip(&mut buffers) {
        let huge = page * page / 8;
        assert!(buffer.len() < huge || buffer.as_ptr().addr().is_multiple_of(huge));
        assert!(buffer.iter().all(|&it| it == 0));
        buffer.fill(byte);
    }
    assert!((1..).zip(buffers).all(|(byte, buffer)| buffer.iter().all(|&it| it == byte)));
}

#[test]
fn an_impossible_length_is_refused() {
    for len in [1 << 50, usize::MAX / 2, usize::MAX] {
        assert!(matches!(Pool::new().unwrap().zeroed(len), Err(Error::Memory { .. })));
    }
}

#[test]
fn a_buffer_outlives_its_pool() {
    let mut buffer = Pool::new().unwrap().copy_of(b"kept").unwrap();
    buffer[0] = b'w';
    assert_eq!(&buffer[..], b"wept");
}

#[test]
fn a_frozen_buffer_thaws_only_when_nothing_shares_it() {
    let mut front = Pool::new().unwrap().copy_of(b"front|back").unwrap();
    let back = front.split_off(6).freeze();
    let (part, loan) = (back.slice(1..3), Loan::from(back.clone()));
    assert_eq!(&part[..], b"ac");
    assert!(loan.sink(0..1).is_none());
    let loan = loan.into_buffer().unwrap_err();
    let back = back.thaw().unwrap_err();
    drop((part, loan));
    assert_eq!(&back.thaw().unwrap()[..], b"back");
    let piece = front.freeze_front(5).thaw().unwrap_err();
    assert_eq!((&piece[..], &front[..]), (&b"front"[..], &b"|"[..]));
}

#[test]
fn a_loan_that_was_frozen_cannot_be_written() {
    let mut loan = Loan::from(Pool::new().unwrap().zeroed(4).unwrap());
    let frozen = loan.freeze().unwrap();
    assert!(loan.sink(0..4).is_none());
    let loan = loan.into_buffer().unwrap_err();
    drop(frozen);
    assert_eq!(loan.into_buffer().unwrap().len(), 4);
}

#[test]
fn adopted_memory_is_dropped_after_its_last_buffer() {
    struct Owner([u8; 8], #[expect(dead_code)] Arc<()>);
    impl AsMut<[u8]> for Owner {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    let (pool, alive) = (Pool::new().unwrap(), Arc::new(()));
    let rest = pool.adopt(Owner(*b"01234567", alive.clone())).split_off(6);
    pool.sweep();
    assert_eq!((&rest[..], Arc::strong_count(&alive)), (&b"67"[..], 2));
    drop(rest);
    pool.sweep();
    assert_eq!(Arc::strong_count(&alive), 1);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn live_buffers_are_aligned_and_never_overlap(actions in prop::collection::vec((0..4u8, 0..20u32, any::<usize>()), 1..60)) {
        let pool = Pool::with_cache(1 << 20).unwrap();
        let mut live: Vec<(Buffer, u8)> = Vec::new();
        for (index, (action, bits, number)) in actions.into_iter().enumerate() {
            let (mark, pick) = (index as u8, number % live.len().max(1));
            let mut buffer = match (action, live.get_mut(pick)) {
                (0, Some(_)) => live.swap_remove(pick).0.split_off(0).freeze().thaw().unwrap(),
                (1, Some((buffer, _))) => buffer.split_off(number % (buffer.len() + 1)),
                _ => {
                    let buffer = pool.recycled(number % (1 << bits)).unwrap();
                    prop_assert_eq!(buffer.len(), number % (1 << bits));
                    prop_assert_eq!(buffer.as_ptr().addr() % if buffer.len() >= 4096 { 4096 } else { 64 }, 0);
                    buffer
                }
            };
            buffer.fill(mark);
            if action != 0 {
                live.push((buffer, mark));
            }
        }
        prop_assert!(live.iter().all(|(buffer, mark)| buffer.iter().all(|byte| byte == mark)));
    }

    #[test]
    fn every_kind_of_store_copies_at_any_alignment(len in 0..5000usize, from in 0..70usize, at in 0..70usize) {
        let bytes = Vec::from_iter((0..from + len).map(|index| (index % 251 + 1) as u8));
        for stores in [Stores::Cached, Stores::Streaming, Stores::Mixed] {
            for by_lines in [false, true] {
                let mut target = vec![0; at + len + 70];
                let store = if by_lines { Sink::store_by_lines_from } else { Sink::store_from };
                store(Sink::from(&mut target[at..at + len]), bytes[from..].into(), stores);
                prop_assert!(target == [&vec![0; at][..], &bytes[from..], &[0; 70]].concat());
            }
        }
    }
}

#[test]
fn a_streamed_copy_is_right_wherever_in_a_page_its_sink_lies() {
    let bytes = Vec::from_iter((0..9000).map(|index| (index % 251) as u8));
    for to in (3000..3000 + 4096).step_by(29) {
        let (mut copied, mut expected) = (bytes.clone(), bytes.clone());
        let all = Sink::from(&mut copied[..]);
        let source = all.source().slice(0..1500).unwrap();
        all.slice(to..to + 1500).unwrap().store_from(source, Stores::Streaming);
        expected.copy_within(0..1500, to);
        assert!(copied == expected, "to {to}");
    }
}

#[test]
fn a_long_copy_may_overlap_its_source() {
    let bytes = Vec::from_iter((0..9000).map(|index| (index % 251) as u8));
    for (from, to) in [(0, 16), (16, 0), (1, 3999), (4000, 0), (0, 4000)] {
        let (mut copied, mut expected) = (bytes.clone(), bytes.clone());
        let all = Sink::from(&mut copied[..]);
        all.slice(to..to + 4000).unwrap().copy_from(all.source().slice(from..from + 4000).unwrap());
        expected.copy_within(from..from + 4000, to);
        assert!(copied == expected, "{from} to {to}");
    }
}

#[test]
fn a_loan_swaps_its_buffer_unless_it_is_frozen() {
    let pool = Pool::new().unwrap();
    let (mut loan, mut other) = (Loan::from(pool.copy_of(b"first").unwrap()), Buffer::default());
    assert!(loan.swap(&mut other) && loan.is_empty() && other[..] == *b"first");
    assert!(loan.swap(&mut other) && other.is_empty());
    let frozen = loan.freeze().unwrap();
    assert!(!loan.swap(&mut other) && other.is_empty() && frozen[..] == *b"first");
}

#[test]
fn memory_goes_back_once_whichever_of_its_last_users_is_the_last() {
    let pool = Pool::new().unwrap();
    for round in 0..300 {
        let mut front = pool.recycled(4096).unwrap();
        let (start, back) = (front.as_ptr(), front.split_off(round % 2 * 100).freeze());
        let (users, ready) = ([back.clone(), back], std::sync::Barrier::new(2));
        std::thread::scope(|scope| {
            drop(front);
            for user in users {
                scope.spawn(|| drop((ready.wait(), user)));
            }
        });
        let [first, second] = [(); 2].map(|()| pool.recycled(4096).unwrap());
        assert!(first.as_ptr() == start && second.as_ptr() != start);
    }
}
