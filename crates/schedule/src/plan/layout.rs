//! Where the blocks of a plan lie in a vector.

use std::ops::Range;

pub(super) const LINE_BYTES: usize = 64;

/// A vector, cut into shares of whole elements, and each share into as many blocks. The first
/// shares have one element more where they do not come out even.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    element_bytes: usize,
    shares: usize,
    /// The elements of a short share, and how many shares have one more.
    short: usize,
    longer: usize,
    block_bytes: usize,
    blocks_per_share: u64,
}

/// Where these `bytes` of the vector lie in memory that holds it from `start` on. If that memory
/// lacks them, the range is one that no memory has.
#[inline(always)]
pub(crate) fn from(start: usize, bytes: &Range<usize>) -> Range<usize> {
    bytes.start.wrapping_sub(start)..bytes.end.wrapping_sub(start)
}

impl Layout {
    /// `len` bytes in `shares` shares of one block each.
    ///
    /// # Panics
    /// If `element_bytes` or `shares` is zero.
    #[inline]
    pub fn new(len: usize, element_bytes: usize, shares: u32) -> Self {
        let (elements, shares) = (len / element_bytes, shares as usize);
        let (short, longer) = (elements / shares, elements % shares);
        Self { element_bytes, shares, short, longer, block_bytes: len, blocks_per_share: 1 }
    }

    /// The same shares, in blocks of `block_bytes`, rounded up to whole elements. A short share's
    /// last block may be empty. A block is cut to the cache lines of the longest share, because
    /// working memory is counted in blocks.
    #[must_use]
    pub fn in_blocks(self, block_bytes: usize) -> Self {
        let share = self.share(0).len();
        let most = share.checked_next_multiple_of(LINE_BYTES).unwrap_or(share);
        let block_bytes = block_bytes.min(most).max(1).next_multiple_of(self.element_bytes);
        let blocks_per_share = share.div_ceil(block_bytes) as u64;
        Self { block_bytes, blocks_per_share, ..self }
    }

    /// The bytes of one share.
    #[inline]
    pub fn share(&self, index: usize) -> Range<usize> {
        let start =
            |index: usize| (index * self.short + index.min(self.longer)) * self.element_bytes;
        start(index)..start(index + 1)
    }

    /// The length of the whole vector.
    pub fn bytes(&self) -> usize {
        self.share(self.shares - 1).end
    }

    /// How many blocks there are in all.
    pub fn blocks(&self) -> u64 {
        self.shares as u64 * self.blocks_per_share
    }

    /// The length that no block exceeds.
    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    /// The bytes of one block.
    #[inline]
    pub fn block(&self, block: u64) -> Range<usize> {
        let (Range { start, end }, block) = match (self.shares, self.blocks_per_share) {
            (1, _) => (0..self.short * self.element_bytes, block),
            (_, blocks) => (self.share((block / blocks) as usize), block % blocks),
        };
        let start = end.min(start + block as usize * self.block_bytes);
        start..end.min(start + self.block_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_not_much_longer_than_its_share() {
        for (element, shares, bytes) in [(4, 1, 9024), (4, 9, 1024), (3000, 2, 9000)] {
            let layout = Layout::new(9000, element, shares).in_blocks(64 << 20);
            assert_eq!((layout.block_bytes(), layout.blocks()), (bytes, shares.into()));
        }
    }

    #[test]
    fn blocks_tile_the_vector_in_whole_elements_and_stay_within_their_shares() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let (element, shares) = (random.usize(1..20), random.u32(1..12));
            let len = element * random.usize(..200);
            let whole = Layout::new(len, element, shares);
            for layout in [whole, whole.in_blocks(random.usize(1..300))] {
                let mut end = 0;
                for block in 0..layout.blocks() {
                    let range = layout.block(block);
                    let share = layout.share((block / layout.blocks_per_share) as usize);
                    assert!(range.start == end && range.len().is_multiple_of(element));
                    assert!(share.start <= range.start && range.end <= share.end);
                    assert!(
                        (share.len() * shares as usize).abs_diff(len) < element * shares as usize
                    );
                    end = range.end;
                }
                assert_eq!(end, len);
            }
        }
    }
}
