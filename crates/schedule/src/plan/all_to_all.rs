//! The plan in which every member has a box for every other, and sends the part that is used.

use super::{Layout, Place, Plan, Rank, Step};

/// One member's part in an all-to-all. It sends to the next rank first, then to the one after
/// that, so that each member hears from one other at a time.
///
/// The box from rank `a` to rank `b` is share `a + b` of the vector. A member's input and output
/// both start at the share of its own rank, so each holds one box for each rank, in rank order.
pub(crate) struct AllToAll {
    rank: usize,
    layout: Layout,
    blocks_per_box: u64,
    /// For each rank, the bytes that go to it and that come from it.
    used: Vec<[usize; 2]>,
}

impl AllToAll {
    pub(crate) fn new(
        rank: Rank,
        used: Vec<[usize; 2]>,
        box_bytes: usize,
        block_bytes: usize,
    ) -> Self {
        let shares = 2 * used.len() - 1;
        let layout = Layout::new(shares * box_bytes, 1, shares as u32).in_blocks(block_bytes);
        Self { rank: rank.index(), layout, blocks_per_box: layout.blocks() / shares as u64, used }
    }

    pub(crate) fn layout(&self) -> Layout {
        self.layout
    }
}

impl Plan for AllToAll {
    fn next(&self, cursor: &mut u64, step: &mut Step) -> bool {
        let members = self.used.len();
        loop {
            // Each distance has a leg that sends and one that receives. The own box comes last.
            let (leg, block) = (*cursor / self.blocks_per_box, *cursor % self.blocks_per_box);
            let (distance, receives) = (leg as usize / 2 + 1, leg % 2 == 1);
            if leg as usize == 2 * members - 1 {
                return false;
            }
            let other =
                (self.rank + if receives { members - distance } else { distance }) % members;
            let used = self.used[other][usize::from(receives)];
            if block as usize * self.layout.block_bytes() >= used {
                *cursor += self.blocks_per_box - block;
                continue;
            }
            let (from, to) = match Place::Peer(Rank(other as u32)) {
                _ if other == self.rank => (Place::Input, Place::Output),
                peer if receives => (peer, Place::Output),
                peer => (Place::Input, peer),
            };
            let first = (self.rank + other) as u64 * self.blocks_per_box;
            step.set(distance as u64 - 1, first + block, [from], [to]);
            step.delivers = to != Place::Output;
            *cursor += 1;
            return true;
        }
    }

    fn used_bytes(&self, block: u64) -> [usize; 2] {
        let other = ((block / self.blocks_per_box) as usize).wrapping_sub(self.rank);
        let before = (block % self.blocks_per_box) as usize * self.layout.block_bytes();
        self.used.get(other).map_or([0; 2], |used| used.map(|it| it.saturating_sub(before)))
    }
}
