//! The small-collective path does not allocate.

#[cfg(feature = "verbs")]
#[path = "allocations/budgets.rs"]
mod budgets;
#[cfg(feature = "verbs")]
#[path = "allocations/cluster.rs"]
mod cluster;

use std::hint::black_box;
use std::slice;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use verbcast::{Key, Node, SMALL_BYTES, Sum};

/// What `call` allocates on this thread, once its first use has cached its plan.
fn allocations(mut call: impl FnMut()) -> u64 {
    call();
    allocation_counter::measure(|| (0..1000).for_each(|_| call())).count_total
}

/// `parking_lot` sets up its table when a thread first parks, which would otherwise be whenever
/// this one first finds the background thread holding the engine's lock.
fn park_once() {
    Condvar::new().wait_for(&mut Mutex::new(()).lock(), Duration::from_micros(1));
}

#[test]
fn the_allocator_counts() {
    assert_eq!(allocations(|| drop(black_box(Box::new(1)))), 1000);
}

#[test]
fn a_small_collective_that_completes_inline_allocates_nothing() {
    park_once();
    let node = Node::builder().key(Key::generate().unwrap()).build().unwrap();
    let group = node.join(1, 0, slice::from_ref(node.address())).unwrap();
    assert_eq!(allocations(|| group.barrier().unwrap()), 0);
    for len in [8, SMALL_BYTES] {
        let (input, mut output) = (vec![1.5f32; len / 4], vec![0.0; len / 4]);
        assert_eq!(allocations(|| group.allreduce(Sum, &input, &mut output).unwrap()), 0);
        assert_eq!(output, input);

        let mut data = node.buffer(len).unwrap();
        assert_eq!(allocations(|| group.broadcast(0, &mut data).unwrap()), 0);
        assert_eq!(allocations(|| group.broadcast_buffer(0, &mut data).unwrap()), 0);
    }
}
