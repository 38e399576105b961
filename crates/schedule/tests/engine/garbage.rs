//! A peer that sends nonsense, or goes past a limit, fails its own groups and nothing else.

use std::collections::BTreeSet;
use std::iter;

use serde::Serialize;
use verbcast_schedule::engine::{MAX_BLOCKS, MAX_MEMBERS, Outgoing, Settings, Tuning};

use crate::application::{Member, name, rank};
use crate::seeds::for_seeds;
use crate::tap::{self, Tap};
use crate::world::{World, address};

const MAX_PAYLOAD: usize = 100_000;

#[test]
fn spoilt_messages_cause_no_panic_and_no_hang() {
    for_seeds(500, |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut edits = vec![[0; 4]; random.usize(2..8)];
        random.fill(edits.as_flattened_mut());
        // Most classes have few messages, and most fields come early.
        for [which, _, at, _] in &mut edits[1..] {
            (*which, *at) = (*which >> random.u32(..5), *at >> random.u32(..5));
        }
        tap::run(edits.as_flattened());
    });
}

#[test]
fn a_wrong_bit_in_each_early_byte_of_each_class_does_no_harm() {
    for_seeds(2 * 16 * 32, |seed| {
        let (class, at) = ((seed % 16) as u8, (4 + seed / 16 % 32) as u8);
        let flip = [class, 5, at, 6 - (seed / 512 % 7) as u8];
        tap::run([(seed as u32).to_le_bytes(), flip].as_flattened());
    });
}

#[test]
fn the_tap_sees_messages_of_every_class() {
    let messages = (0..24).flat_map(|seed| tap::run(&[seed, 0, 0, 0]));
    let classes = BTreeSet::from_iter(messages.map(|message| tap::class(&message)));
    // Credit takes half a window of data; a spoilt tag stands in for it.
    assert!((0..16).all(|class| class == 2 || classes.contains(&class)), "{classes:?}");
}

/// A group of nodes 0 and 1, whose link is tapped.
fn tapped_pair() -> (World, Tap, [Member; 2]) {
    let settings = Settings { max_payload: MAX_PAYLOAD, ..Settings::default() };
    let mut world = World::with_settings(0, 2, settings);
    let mut tap = Tap::new(&mut world, &[]);
    let joins = [0, 1].map(|node| world.join(node, name(0, 0), &[0, 1], (Tuning::default(), true)));
    tap.steps(&mut world, 80);
    let group = [joins[0].0, joins[1].0];
    world.succeed(joins.map(|(_, join)| join).into());
    (world, tap, group)
}

/// What has failed the group at rank 0, after these messages in the name of rank 1.
fn after(messages: impl IntoIterator<Item = Vec<u8>>) -> Option<String> {
    let (mut world, mut tap, group) = tapped_pair();
    inject(&mut world, &mut tap, messages);
    let sent = world.engine(0).send(group[0].group, None, &Outgoing::new(""));
    sent.err().map(|error| error.to_string())
}

/// The same while rank 0 waits for reports. The next generation is on channel 1.
fn while_rejoining(messages: impl IntoIterator<Item = Vec<u8>>) -> Option<String> {
    let (mut world, mut tap, group) = tapped_pair();
    let rejoin = world.engine(0).rejoin(group[0].group, 1.into(), &[0, 1].map(address));
    tap.steps(&mut world, 40);
    let mut hello = tap.seen.iter().rfind(|it| it.starts_with(&control(1, 2u8))).unwrap().clone();
    // Its own greeting, with the other rank.
    *hello.iter_mut().nth_back(2).unwrap() = 1;
    inject(&mut world, &mut tap, iter::once(hello).chain(messages));
    Some(world.engine(0).outcome(rejoin.unwrap().1, None).ok()?.error?.to_string())
}

fn inject(world: &mut World, tap: &mut Tap, messages: impl IntoIterator<Item = Vec<u8>>) {
    messages.into_iter().for_each(|message| tap.links[0].send(&message).unwrap());
    while tap.links[0].has_backlog() && tap.links[0].failure().is_none() {
        tap.steps(world, 1);
    }
    tap.steps(world, 40);
}

#[track_caller]
fn assert_limit(within: Option<String>, past: Option<String>, words: &str) {
    assert_eq!(within, None);
    assert!(past.as_ref().is_some_and(|error| error.contains(words)), "{past:?}");
}

fn post(id: u64, len: u64, block_bytes: u32) -> Vec<u8> {
    let numbers = [id, len].map(u64::to_ne_bytes);
    [&7u32.to_ne_bytes(), numbers.as_flattened(), &block_bytes.to_ne_bytes(), &[0; 4]].concat()
}

fn control(channel: u32, value: impl Serialize) -> Vec<u8> {
    [&(channel << 8).to_ne_bytes()[..], &postcard::to_vec(&value).unwrap()].concat()
}

#[test]
fn a_payload_past_the_limit_is_refused_by_its_sender_and_its_receiver() {
    let [within, past] = [0, 1].map(|more| after([post(1, MAX_PAYLOAD as u64 + more, 4096)]));
    assert_limit(within, past, "VERBCAST_MAX_PAYLOAD");
    let (mut world, _tap, group) = tapped_pair();
    let [past, within] = [1, 0].map(|more| {
        let payload = vec![0; MAX_PAYLOAD + more];
        let sent = world.engine(0).send(group[0].group, None, &Outgoing::new(&payload));
        sent.err().map(|error| error.to_string())
    });
    assert_limit(within, past, "VERBCAST_MAX_PAYLOAD");
}

#[test]
fn a_post_keeps_to_the_limits_on_blocks_and_to_the_window() {
    let large = |id| post(id, 10_000, 64 << 20);
    assert_limit(after((1..=64).map(large)), after((1..=65).map(large)), "without credit");
    for (len, block_bytes) in [(10_000, 0), (10_000, (64 << 20) + 1), (MAX_BLOCKS + 1, 1)] {
        assert_limit(None, after([post(1, len, block_bytes)]), "malformed");
    }
}

#[test]
fn a_greeting_keeps_to_the_limit_on_channels() {
    let terms = ([0u8; 16], Tuning::default());
    let hello = |channel| control(channel, (2u8, name(5, 0), terms, rank(1), false, None::<()>));
    assert_limit(after([hello((1 << 20) - 1)]), after([hello(1 << 20)]), "malformed");
}

#[test]
fn a_report_keeps_to_the_limits_on_runs_and_blocks() {
    let lacks = |runs: Vec<(u64, u64)>| {
        while_rejoining([control(1, (4u8, 4u8, rank(1), vec![(2u8, (0u64, rank(0)), 1u64, runs)]))])
    };
    assert_limit(lacks(vec![(0, 0); 32]), lacks(vec![(0, 0); 33]), "report");
    assert_limit(lacks(vec![(0, MAX_BLOCKS)]), lacks(vec![(0, MAX_BLOCKS + 1)]), "report");
}

#[test]
fn a_report_keeps_to_the_limit_on_entries() {
    let entered = |count| control(1, (4u8, 4u8, rank(1), vec![(0u8, 0u64, [0u8; 16]); count]));
    let [within, past] = [0, 1]
        .map(|more| while_rejoining(iter::repeat_n(entered(256), 4096).chain([entered(more)])));
    assert_limit(within, past, "report");
}

#[test]
fn openings_of_unknown_transfers_keep_to_their_limit() {
    let open = |id: u64| [&3u32.to_ne_bytes()[..], &[0; 8], &id.to_ne_bytes(), &[0; 64]].concat();
    assert_limit(after((0..1000).map(open)), after((0..=1 << 20).map(open)), "too many edges");
    assert_limit(None, after([7, 7].map(open)), "too many edges");
}

#[test]
fn a_member_list_keeps_to_its_limit() {
    let list = Vec::from_iter((0..=MAX_MEMBERS).map(address));
    let refusal = World::new(0, 1).engine(0).join(name(0, 0), &list, Tuning::default(), false);
    assert!(refusal.unwrap_err().to_string().ends_with("may have 65536"));
}

#[test]
fn suspicions_about_another_list_are_not_answered_for_ever() {
    for suspects in [vec![], vec![0, 0], vec![1u8 << 2]] {
        let (mut world, mut tap, _) = tapped_pair();
        let suspicions = control(0, (5u8, name(0, 0), Some((suspects, 0u64))));
        tap.links[0].send(&suspicions).unwrap();
        tap.steps(&mut world, 40);
        assert!(!tap.seen.iter().any(|message| message.starts_with(&suspicions[..5])));
    }
}
