//! The dissemination barrier.

use super::circulant::{ahead, behind, doublings, skip};
use super::{Place, Plan, Rank, Shape, Step};

/// Every member hears from every other, directly or through others, in ceil(log2 n) rounds.
///
/// In each round a member passes what it has heard one skip ahead on the
/// [`overlay`](super::overlay), and folds in what comes from one skip behind. All steps are on
/// block 0. The last stores the output, in which an input may count more than once.
#[derive(Clone, Copy, Debug)]
pub struct Barrier {
    members: u32,
    rank: Rank,
}

impl Barrier {
    /// The plan of the member `shape.rank`. The shape's root and blocks play no part.
    pub fn new(shape: Shape) -> Self {
        let Shape { members, rank, .. } = shape;
        assert!(rank.0 < members, "the rank must be a member: {shape:?}");
        Self { members, rank }
    }
}

impl Plan for Barrier {
    #[inline]
    fn next(&self, cursor: &mut u64, step: &mut Step) -> bool {
        let round = *cursor / 2;
        if round >= doublings(self.members).into() {
            return false;
        }
        let distance = skip(self.members, round as u32);
        let heard = if round == 0 { Place::Input } else { Place::Scratch };
        if cursor.is_multiple_of(2) {
            let to = ahead(self.members, self.rank, distance);
            step.set(round, 0, [heard], [Place::Peer(to)]);
        } else {
            let from = behind(self.members, self.rank, distance);
            let last = round + 1 == doublings(self.members).into();
            let kept = if last { Place::Output } else { Place::Scratch };
            step.set(round, 0, [heard, Place::Peer(from)], [kept]);
        }
        *cursor += 1;
        true
    }
}
