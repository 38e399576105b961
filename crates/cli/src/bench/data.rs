//! Payloads: where they lie, what they hold, and touching them.

use std::hint::black_box;
use std::ops::{Deref, DerefMut};

use anyhow::Result;
use verbcast::{Buffer, Pool};

use super::Buffers;

const LINE_BYTES: usize = 64;
const PIECE_BYTES: usize = 4096;

/// A payload in either kind of memory.
pub enum Memory {
    Registered(Buffer),
    /// Whole words, for their alignment, and the length in bytes.
    Plain(Vec<u64>, usize),
}

impl Memory {
    pub fn new(pool: &Pool, kind: Buffers, len: usize) -> Result<Self> {
        Ok(match kind {
            Buffers::Registered => Self::Registered(pool.zeroed(len)?),
            // Asking the pool first makes an impossible size an error, and not an abort.
            Buffers::Plain => {
                pool.recycled(len).map(|_| Self::Plain(vec![0; len.div_ceil(8)], len))?
            }
        })
    }
}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Registered(buffer) => buffer,
            Self::Plain(words, len) => &bytemuck::cast_slice(words)[..*len],
        }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Registered(buffer) => buffer,
            Self::Plain(words, len) => &mut bytemuck::cast_slice_mut(words)[..*len],
        }
    }
}

/// Fills `bytes` with the pattern of `seed`. Consecutive seeds differ in the first byte.
pub fn fill(bytes: &mut [u8], seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    bytes.chunks_mut(PIECE_BYTES).for_each(|piece| random.fill(piece));
    bytes.iter_mut().take(1).for_each(|first| *first = seed as u8);
}

/// Whether `bytes` are `len` bytes of the pattern of `seed`.
pub fn holds(bytes: &[u8], len: usize, seed: u64) -> bool {
    let (mut random, mut expected) = (fastrand::Rng::with_seed(seed), [0; PIECE_BYTES]);
    let matches = |(index, piece): (usize, &[u8])| {
        random.fill(&mut expected[..piece.len()]);
        if index == 0 {
            expected[0] = seed as u8;
        }
        *piece == expected[..piece.len()]
    };
    bytes.len() == len && bytes.chunks(PIECE_BYTES).enumerate().all(matches)
}

/// Stores to every cache line, leaving the bytes as they are.
pub fn store_lines(bytes: &mut [u8]) {
    let nothing = black_box(0);
    bytes.iter_mut().step_by(LINE_BYTES).for_each(|byte| *byte ^= nothing);
}

/// Loads from every cache line, in order. Left alone, the compiler would gather them backwards.
pub fn load_lines(bytes: &[u8]) {
    black_box(bytes.iter().step_by(LINE_BYTES).fold(0, |all, byte| (black_box(()), all ^ byte).1));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_notices_any_wrong_byte_length_or_batch() {
        for len in [1, 7, 4096, 10_001] {
            let mut bytes = vec![0; len];
            fill(&mut bytes, 5);
            store_lines(&mut bytes);
            assert!(
                holds(&bytes, len, 5)
                    && !holds(&bytes, len, 6)
                    && !holds(&bytes[..len - 1], len, 5)
            );
            for at in [0, len / 2, len - 1] {
                bytes[at] ^= 1;
                assert!(!holds(&bytes, len, 5));
                bytes[at] ^= 1;
            }
        }
    }
}
