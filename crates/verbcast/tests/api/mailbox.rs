//! The mailbox.

use std::collections::BTreeSet;
use std::sync::Barrier;
use std::{fs, thread};

use memmap2::MmapMut;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use verbcast::{Error, Group, Inbox, Mailbox, Rank, SMALL_BYTES};

use crate::child::{self, Child};
use crate::rig::{Rig, each, join};
use crate::victim::kill_the_last;

on_fabrics!(
    boxes_of_any_length_arrive_in_their_superstep,
    the_flags_are_the_same_for_all,
    threads_fill_a_box_to_the_brim_and_lose_nothing,
    a_held_inbox_is_not_overwritten,
    an_exchange_moves_by_itself,
    boxes_lie_in_the_callers_memory,
    pages_are_locked_if_the_limit_allows,
    members_that_disagree_get_an_error,
    a_member_that_drops_its_mailbox_has_left,
    a_killed_member_is_named,
);

/// Sender, receiver and superstep, then the position. Its size divides no block's.
type Letter = [u32; 3];

/// Enough letters for a box that does not go through the rings.
const LARGE: usize = 3000;

/// What is in a box: as many letters as fit, none, or a number around the rings' limit or anywhere.
fn letters(from: usize, to: usize, superstep: u64, capacity: usize) -> Vec<Letter> {
    let mut random = fastrand::Rng::with_seed(superstep << 16 | (from << 8 | to) as u64);
    let (ring, any) = (SMALL_BYTES / size_of::<Letter>(), random.usize(..=capacity));
    let len = capacity.min([0, 1, ring, ring + 1, any, capacity][random.usize(..6)]);
    (0..len as u32).map(|at| [(from << 8 | to) as u32, superstep as u32, at]).collect()
}

fn fill(mailbox: &Mailbox<Letter>, group: &Group, superstep: u64) {
    for to in 0..group.size() {
        let letters = letters(group.rank().index(), to, superstep, mailbox.capacity());
        mailbox.extend(to as u32, &letters).unwrap();
    }
}

#[track_caller]
fn check(inbox: &Inbox<Letter>, group: &Group, superstep: u64, capacity: usize) {
    assert_eq!((inbox.superstep(), inbox.iter().count()), (superstep, group.size()));
    for (from, got) in inbox.iter() {
        assert!(got == letters(from.index(), group.rank().index(), superstep, capacity));
        assert!(got == inbox.sent_by(from));
    }
}

/// Fills each superstep while the last travels and the one before is held. Returns where the
/// inboxes lay.
fn run(mailbox: &mut Mailbox<Letter>, group: &Group, supersteps: u64) -> BTreeSet<usize> {
    let (mut held, mut places) = (None, BTreeSet::new());
    fill(mailbox, group, 0);
    for superstep in 0..supersteps {
        let travelling = mailbox.start_exchange(false);
        fill(mailbox, group, superstep + 1);
        let inbox = travelling.wait().unwrap();
        check(&inbox, group, superstep, mailbox.capacity());
        places.insert(inbox.sent_by(0).as_ptr().addr());
        if let Some(earlier) = held.replace(inbox) {
            check(&earlier, group, superstep - 1, mailbox.capacity());
        }
    }
    places
}

fn boxes_of_any_length_arrive_in_their_superstep(rig: &Rig) {
    let nodes = rig.most_nodes();
    for &size in rig.group_sizes() {
        each(join(&nodes[..size], size as u64), |group| {
            let many_blocks = rig.large() / size / size_of::<Letter>();
            for (capacity, supersteps) in [(0, 2), (5, 4), (LARGE, 8), (many_blocks, 3)] {
                let places = run(&mut group.mailbox(capacity).unwrap(), group, supersteps);
                assert_eq!(places.len(), 2);
            }
        });
    }
}

fn the_flags_are_the_same_for_all(rig: &Rig) {
    let (_nodes, groups) = rig.group::<3>();
    each(groups, |group| {
        let (mut mailbox, me) = (group.mailbox::<u8>(1).unwrap(), Some(group.rank().0));
        for active in [None, Some(0), Some(2)] {
            for (sender, to) in [(None, 0), (Some(1), 1), (None, 0), (Some(2), 0)] {
                if sender == me {
                    mailbox.push(to, 9).unwrap();
                }
                let inbox = mailbox.exchange(active == me).unwrap();
                let flags = (inbox.anyone_active(), inbox.anyone_sent());
                assert_eq!(flags, (active.is_some(), sender.is_some()));
            }
        }
    });
}

fn threads_fill_a_box_to_the_brim_and_lose_nothing(rig: &Rig) {
    const THREADS: u32 = 3;
    let ((_nodes, groups), capacity) = (rig.group::<2>(), rig.scaled(200_003, 10_003));
    each(groups, |group| {
        let (mut mailbox, to) = (group.mailbox(capacity).unwrap(), Rank(1 - group.rank().0));
        let start = Barrier::new(THREADS as usize);
        // Thread `t` appends `t + 1` elements at a time, so the first takes the last places.
        let append = |thread: u32| {
            start.wait();
            let mut piece = vec![[thread, 0]; thread as usize + 1];
            loop {
                match mailbox.extend(to, &piece) {
                    Ok(()) => piece.iter_mut().for_each(|[_, count]| *count += 1),
                    Err(Error::Full { rank, room }) if rank == to && room < piece.len() => break,
                    Err(error) => panic!("{error}"),
                }
            }
            piece[0][1]
        };
        let appended = thread::scope(|scope| {
            let threads: Vec<_> = (0..THREADS).map(|it| scope.spawn(move || append(it))).collect();
            Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
        });
        assert_eq!(mailbox.push(to, [9; 2]), Err(Error::Full { rank: to, room: 0 }));
        assert!(matches!(mailbox.push(2, [9; 2]), Err(Error::Invalid(_))));

        let (inbox, mut seen) = (mailbox.exchange(false).unwrap(), [0; THREADS as usize]);
        assert_eq!((inbox.sent_by(to).len(), inbox.sent_by(group.rank()).len()), (capacity, 0));
        for piece in inbox.sent_by(to).chunk_by(|a, b| a == b) {
            let [thread, count] = piece[0];
            assert_eq!((piece.len(), count), (thread as usize + 1, seen[thread as usize]));
            seen[thread as usize] += 1;
        }
        let mut all = [0; 2 * THREADS as usize];
        group.allgather(&appended, &mut all).unwrap();
        assert_eq!(all[group.share(to, all.len())], seen);
        mailbox.push(to, [9; 2]).unwrap();
    });
}

fn a_held_inbox_is_not_overwritten(rig: &Rig) {
    let (_nodes, groups) = rig.group::<3>();
    each(groups, |group| {
        let mut mailbox = group.mailbox(LARGE).unwrap();
        let [first, second] = [0, 1].map(|superstep| {
            fill(&mailbox, group, superstep);
            mailbox.exchange(false).unwrap()
        });
        fill(&mailbox, group, 2);
        let mut travelling = None;
        if group.rank() == Rank(0) {
            let refusal = mailbox.exchange(false).unwrap_err();
            assert!(refusal.to_string().contains("both held"), "{refusal}");
            // By the end of this, the others have started their third exchange.
            group.barrier().unwrap();
            check(&first, group, 0, LARGE);
            drop(first);
        } else {
            drop(first);
            travelling = Some(mailbox.start_exchange(false).try_wait().unwrap_err());
            let refusal = mailbox.exchange(false).unwrap_err();
            assert!(refusal.to_string().contains("wait for it first"), "{refusal}");
            group.barrier().unwrap();
        }
        let third = travelling.unwrap_or_else(|| mailbox.start_exchange(false)).wait().unwrap();
        drop(mailbox);
        check(&second, group, 1, LARGE);
        check(&third, group, 2, LARGE);
    });
}

fn an_exchange_moves_by_itself(rig: &Rig) {
    let ((_nodes, groups), delivered) = (rig.group::<2>(), Barrier::new(2));
    each(groups, |group| {
        let mut mailbox = group.mailbox(rig.large()).unwrap();
        mailbox.extend(1 - group.rank().0, &vec![7u8; rig.large()]).unwrap();
        let travelling = mailbox.start_exchange(false);
        // Rank 0 makes no call until rank 1 has its inbox.
        if group.rank() == Rank(0) {
            delivered.wait();
        }
        let inbox = futures_lite::future::block_on(travelling).unwrap();
        if group.rank() == Rank(1) {
            delivered.wait();
        }
        assert!(inbox.sent_by(1 - group.rank().0) == vec![7; rig.large()]);
    });
}

fn boxes_lie_in_the_callers_memory(rig: &Rig) {
    let (_nodes, groups) = rig.group::<3>();
    each(groups, |group| {
        let (len, pool) = (group.mailbox_bytes::<Letter>(LARGE).unwrap(), group.node().pool());
        let mut mapping = MmapMut::map_anon(len + 100).unwrap();
        mapping.fill(0xff);
        let start = mapping.as_ptr().addr();
        // Members may differ in where their boxes lie.
        if group.rank() == Rank(1) {
            run(&mut group.mailbox(LARGE).unwrap(), group, 8);
        } else {
            let places = run(&mut group.mailbox_in(LARGE, pool.adopt(mapping)).unwrap(), group, 8);
            assert!(places.iter().all(|place| (start..start + len).contains(place)));
        }
        let (short, odd) = (pool.zeroed(len - 1), pool.zeroed(len + 1).unwrap().split_off(1));
        for memory in [short.unwrap(), odd] {
            let refusal = group.mailbox_in::<Letter>(LARGE, memory).unwrap_err().to_string();
            assert!(refusal.contains(&format!("needs {len}, aligned to 4")), "{refusal}");
        }
    });
}

/// Whether the kernel has the mapping that holds `address` locked.
fn is_locked(address: usize) -> bool {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let holds = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
        Some((start?..end?).contains(&address))
    };
    let mut entry = maps.lines().skip_while(|line| holds(line) != Some(true));
    entry.find(|line| line.starts_with("VmFlags:")).unwrap().contains(" lo")
}

fn pages_are_locked_if_the_limit_allows(rig: &Rig) {
    const LIMIT_BYTES: usize = 4 << 20;
    if !child::is_child() {
        let mut child = Child::spawn(rig);
        child.join(std::slice::from_ref(&child.address.clone()));
        return assert!(child.passes());
    }
    let limit = Some(LIMIT_BYTES as u64);
    setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
    let (_node, group) = child::join(rig);
    // The second fits only if the first has been unlocked.
    for (quarters, locked) in [(3, true), (3, true), (5, false)] {
        let mut mailbox = group.mailbox(quarters * LIMIT_BYTES / 16 / size_of::<Letter>()).unwrap();
        let places = run(&mut mailbox, &group, 2);
        assert!(places.into_iter().all(|place| is_locked(place) == locked));
    }
}

fn members_that_disagree_get_an_error(rig: &Rig) {
    let (_nodes, groups) = rig.group::<3>();
    each(groups, |group| {
        let usual = || group.mailbox::<u32>(2).err();
        let errors = match group.rank() {
            Rank(1) => [group.mailbox::<u32>(3).err(), group.mailbox::<f32>(2).err()],
            _ => [usual(), usual()],
        };
        for (error, words) in errors.into_iter().zip(["the capacity is", "element types"]) {
            let says =
                matches!(&error, Some(Error::Mismatch { detail, .. }) if detail.contains(words));
            assert!(says, "{error:?} does not say {words:?}");
        }
        assert!(matches!(group.mailbox::<u32>(usize::MAX / 8), Err(Error::Invalid(_))));
        assert!(matches!(group.mailbox::<u32>(1 << 50), Err(Error::System(_))));
        assert!(matches!(group.mailbox::<()>(1), Err(Error::Invalid(_))));
        assert_eq!(usual(), None);
    });
}

fn a_member_that_drops_its_mailbox_has_left(rig: &Rig) {
    let (_nodes, groups) = rig.group::<2>();
    each(groups, |group| {
        let mut mailbox = group.mailbox(LARGE).unwrap();
        mailbox.extend(1, &[[7u32; 3]; LARGE]).unwrap();
        let travelling = mailbox.start_exchange(true);
        if group.rank() == Rank(1) {
            assert!(travelling.wait().unwrap().sent_by(0) == [[7; 3]; LARGE]);
            assert_eq!(mailbox.exchange(true).err(), Some(Error::Left { rank: Rank(0) }));
        }
    });
}

fn a_killed_member_is_named(rig: &Rig) {
    kill_the_last(
        rig,
        |group| group.mailbox(LARGE).unwrap(),
        |mailbox| {
            (0..3).try_for_each(|to| mailbox.extend(to, &[[7u32; 3]; LARGE]))?;
            let inbox = mailbox.exchange(true)?;
            assert!(inbox.iter().all(|(_, letters)| letters == [[7; 3]; LARGE]));
            Ok(())
        },
        |_, survivors| _ = run(&mut survivors.mailbox(LARGE).unwrap(), survivors, 2),
    );
}
