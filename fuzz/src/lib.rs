//! A harness for each decoder of input from outside, which a property test and a fuzz target share.
//!
//! Random bytes hardly get past a decoder's first check. So a harness reads its bytes as the choice
//! of a valid sample and a list of edits to it, and needs no corpus.

#![forbid(unsafe_code)]

mod file_list;
mod links;
mod log;
mod members;
#[cfg(test)]
mod tests;

use std::alloc::System;

use cap::Cap;
pub use file_list::FILE_LIST;
pub use links::{FRAMES, GAUGE, HANDSHAKE, IMMEDIATES, PROOF, SLOTS};
pub use log::LOG;
pub use members::{BATCH, KEY_FILE, LAUNCHERS, PMI, RENDEZVOUS, TEXT};

/// A decoder that allocates by a length which it has not checked runs into this, and aborts.
#[global_allocator]
static MEMORY: Cap<System> = Cap::new(System, 256 << 20);

/// Edits do not make an input longer than this.
const MAX_INPUT_BYTES: usize = 32 << 10;

/// A decoder, with inputs as a sound peer or a user would give them.
pub struct Decoder {
    samples: fn() -> Vec<Vec<u8>>,
    /// Returns whether the input was accepted, and panics if what came of it is wrong.
    decode: fn(&[u8]) -> bool,
}

impl Decoder {
    /// Decodes the input that `bytes` stand for, and returns whether it was accepted. The first
    /// byte chooses a sample, or from 224 on says that the rest is the input itself.
    pub fn run(&self, bytes: &[u8]) -> bool {
        let (&choice, rest) = bytes.split_first().unwrap_or((&u8::MAX, &[]));
        if choice >= 224 {
            return (self.decode)(&rest[..rest.len().min(MAX_INPUT_BYTES)]);
        }
        let mut samples = (self.samples)();
        let mut input = samples.swap_remove(usize::from(choice) % samples.len());
        rest.as_chunks().0.iter().for_each(|&it| edit(&mut input, it));
        (self.decode)(&input)
    }
}

fn edit(input: &mut Vec<u8>, [kind, low, high, value]: [u8; 4]) {
    const SIGNS: &[u8] = b"0123456789 \n[](),-+:.=%/xe";
    let at = usize::from(u16::from_le_bytes([low, high])) % (input.len() + 1);
    let (count, rest) = (usize::from(value), &mut input[at..]);
    match kind % 8 {
        0 => rest.iter_mut().take(1).for_each(|byte| *byte = value),
        1 => rest.iter_mut().take(1).for_each(|byte| *byte ^= 1 << (value % 8)),
        2 => rest.iter_mut().take(1).for_each(|byte| *byte = value % 4),
        3 => rest.iter_mut().take(count % 12).for_each(|byte| *byte = 0xff),
        4 => drop(input.drain(at..input.len().min(at + count))),
        5 => input.insert(at, value),
        6 => input.insert(at, SIGNS[count % SIGNS.len()]),
        _ => {
            let repeated = rest[..rest.len().min(1 + count % 16)].repeat(1 << (count / 20));
            input.splice(at..at, repeated);
        }
    }
    input.truncate(MAX_INPUT_BYTES);
}

/// Cuts `bytes` into messages, each of which follows its length in one byte.
fn messages(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (&len, rest) = bytes.split_first()?;
        let message;
        (message, bytes) = rest.split_at(rest.len().min(len.into()));
        Some(message)
    })
}

/// What [`messages`] cuts up again.
fn joined(messages: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let with_len = |message: &[u8]| [&[message.len().try_into().unwrap()], message].concat();
    messages.iter().flat_map(|message| with_len(message.as_ref())).collect()
}

/// A link whose peer has sent the [`messages`] in `bytes`, and gone.
fn link_after(bytes: &[u8]) -> verbcast_fabric::Link {
    let pool = verbcast::Pool::new().unwrap();
    let (link, mut peer) = verbcast_fabric::sim::Sim::shared_memory_link(&pool, &pool).unwrap();
    messages(bytes).for_each(|message| peer.send(message).unwrap());
    peer.flush();
    link
}
