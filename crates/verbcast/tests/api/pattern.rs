//! Data in which every word depends on a seed and on its position.

use verbcast::{Buffer, Group, Message, Node, Rank};

fn word(seed: usize, index: usize) -> [u8; 8] {
    let start = (seed as u64 + 1).wrapping_mul(0xd6e8_feb8_6659_fd93);
    (start ^ index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes()
}

pub fn fill(bytes: &mut [u8], seed: usize) {
    let (words, rest) = bytes.as_chunks_mut();
    words.iter_mut().enumerate().for_each(|(index, it)| *it = word(seed, index));
    rest.copy_from_slice(&word(seed, words.len())[..rest.len()]);
}

pub fn bytes(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed);
    bytes
}

pub fn buffer(node: &Node, seed: usize, len: usize) -> Buffer {
    let mut buffer = node.pool().recycled(len).unwrap();
    fill(&mut buffer, seed);
    buffer
}

#[track_caller]
pub fn check(bytes: &[u8], seed: usize, len: usize) {
    assert_eq!(bytes.len(), len, "the length of pattern {seed}");
    let (words, rest) = bytes.as_chunks();
    for (index, it) in words.iter().enumerate() {
        assert!(*it == word(seed, index), "word {index} is wrong in {len} bytes of pattern {seed}");
    }
    assert_eq!(rest, &word(seed, words.len())[..rest.len()], "the end of pattern {seed}");
}

/// Receives the next message, which must be this pattern from `sender`.
#[track_caller]
pub fn receive(group: &Group, sender: u32, seed: usize, len: usize) -> Message {
    let message = group.recv().unwrap();
    assert_eq!((message.group, message.sender), (group.name(), Rank(sender)));
    check(&message.payload, seed, len);
    message
}
