//! The ways to wait for a handle, and to give up on one.

use std::time::Duration;
use std::{mem, thread};

use futures_lite::future;
use verbcast::{Buffer, Error, Failure, Group, Handle, Message, Node, Offer, Queue, Receipt};

use crate::pattern;
use crate::rig::{Rig, each};

on_fabrics!(
    handles_can_be_blocked_on_polled_timed_and_awaited,
    a_deadline_gives_the_handle_back_and_the_operation_goes_on,
    a_cancelled_receive_loses_no_message,
    dropped_and_forgotten_handles_keep_their_buffers_out_of_use,
    threads_share_one_member,
);

fn finish<T>(mut handle: Handle<T>, way: usize) -> T {
    loop {
        let attempt = match way % 4 {
            0 => Ok(handle.wait()),
            1 => handle.try_wait(),
            2 => handle.wait_timeout(Duration::from_micros(300)).map_err(|it| it.handle),
            _ => Ok(future::block_on(handle)),
        };
        match attempt {
            Ok(result) => return result.unwrap(),
            Err(pending) => handle = pending,
        }
        thread::yield_now();
    }
}

fn handles_can_be_blocked_on_polled_timed_and_awaited(rig: &Rig) {
    let (nodes, groups) = rig.group::<3>();
    each(groups, |group| {
        let rank = group.rank().index();
        for way in rank..rank + 4 {
            for len in [9, rig.large()] {
                finish(group.start_barrier(), way);
                let data = pattern::buffer(&nodes[rank], rank, len);
                pattern::check(&finish(group.start_broadcast(1, data), way), 1, len);
                match rank {
                    0 => finish(group.start_multicast(&pattern::bytes(5, len)), way),
                    _ => pattern::check(&finish(group.start_recv(), way).payload, 5, len),
                }
            }
        }
    });
}

fn a_deadline_gives_the_handle_back_and_the_operation_goes_on(rig: &Rig) {
    let (nodes, [root, other]) = rig.group();
    let len = rig.large();
    let mut handle = other.start_broadcast(0, nodes[1].buffer(len).unwrap());
    for timeout in [0, 1, 30].map(Duration::from_millis) {
        handle = handle.wait_timeout(timeout).unwrap_err().handle;
    }
    root.broadcast(0, &mut pattern::bytes(1, len)).unwrap();
    pattern::check(&handle.wait_timeout(Duration::MAX).unwrap().unwrap(), 1, len);
}

fn a_cancelled_receive_loses_no_message(rig: &Rig) {
    let (_, [sender, receiver]) = rig.group();
    for len in [9, rig.large()] {
        let (mut whole, mut offer) = (receiver.start_recv(), receiver.start_recv_offer());
        assert!(future::block_on(future::poll_once(&mut whole)).is_none());
        assert!(future::block_on(future::poll_once(&mut offer)).is_none());
        sender.multicast(&pattern::bytes(1, len)).unwrap();
        drop((whole, offer));
        pattern::receive(&receiver, 0, 1, len);
    }

    let (count, len) = (rig.scaled(300, 20), |seed| [9, 30_000][seed % 2]);
    thread::scope(|scope| {
        scope.spawn(|| {
            (0..count).for_each(|seed| sender.multicast(&pattern::bytes(seed, len(seed))).unwrap());
        });
        for seed in 0..count {
            let attempt = || {
                thread::yield_now();
                future::block_on(future::poll_once(receiver.start_recv()))
            };
            let message = std::iter::repeat_with(attempt).flatten().next().unwrap().unwrap();
            pattern::check(&message.payload, seed, len(seed));
        }
    });
}

fn dropped_and_forgotten_handles_keep_their_buffers_out_of_use(rig: &Rig) {
    let ways: [fn(Handle<Buffer>); 2] = [drop, mem::forget];
    let (nodes, groups) = rig.group::<3>();
    let len = rig.large();
    for give_up in ways {
        // Neither can finish before the last member starts. Had their buffers gone back to the
        // pool, the next ones would be the same memory.
        let bystanders = [0, 1].map(|rank| {
            give_up(groups[rank].start_broadcast(0, pattern::buffer(&nodes[rank], rank, len)));
            pattern::buffer(&nodes[rank], 9, len)
        });
        let last = groups[2].start_broadcast(0, nodes[2].buffer(len).unwrap());
        pattern::check(&last.wait().unwrap(), 0, len);
        each(groups.clone(), |group| group.barrier().unwrap());
        bystanders.iter().for_each(|buffer| pattern::check(buffer, 9, len));
    }
}

fn threads_share_one_member(rig: &Rig) {
    let (_, [client, server]) = rig.group();
    let (threads, count) = (3, rig.scaled(300, 15));
    let mut echoed: Vec<_> = thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                (0..count).for_each(|_| server.send_to(0, &server.recv().unwrap().payload).unwrap())
            });
        }
        let ask = |number: usize| {
            client.send_to(1, &number.to_le_bytes()).unwrap();
            usize::from_le_bytes(client.recv().unwrap().payload[..].try_into().unwrap())
        };
        let clients: Vec<_> = (0..threads)
            .map(|it| {
                scope.spawn(move || (it * count..(it + 1) * count).map(ask).collect::<Vec<_>>())
            })
            .collect();
        clients.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    echoed.sort_unstable();
    assert!(echoed.into_iter().eq(0..threads * count));
}

const _: () = {
    const fn crosses_threads<T: Send + Sync + 'static>() {}
    crosses_threads::<(Node, Group, Queue, Message, Offer, Receipt, Error, Failure<Buffer>)>();
    crosses_threads::<(Handle<()>, Handle<Group>, Handle<Message>, Handle<Offer>)>();
    crosses_threads::<(Handle<Buffer>, Handle<(Buffer, Buffer)>, Handle<(Buffer, Receipt)>)>();
};
