//! What one transfer has to do with one peer.

use std::collections::VecDeque;

use verbcast_fabric::{Access, Grant, Link, Loan};

use crate::engine::Error;
use crate::engine::message::{NO_GRANT, Open};
use crate::plan::Rank;

/// A stage holds at least this many partials, and those of this many more rounds than the plan needs.
pub(super) const STAGE_BLOCKS: u64 = 4;
pub(super) const SPARE_ROUNDS: u64 = 2;

/// How a block travels. The sender chooses, and says so in its notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum Via {
    /// A result, written into the receiver's output.
    Written,
    /// A result, for the receiver to copy from the sender's output.
    Fetched,
    /// A partial, written into the receiver's stage.
    Staged,
    /// A partial, for the receiver to fold from the sender's input.
    InPlace,
}

impl Via {
    pub(super) const ALL: [Self; 4] = [Self::Written, Self::Fetched, Self::Staged, Self::InPlace];
}

/// The blocks that have yet to travel in one direction.
#[derive(Clone, Copy, Default)]
pub(super) struct Due {
    pub(super) results: u64,
    pub(super) partials: u64,
}

impl Due {
    pub(super) fn any(self) -> bool {
        self.results != 0 || self.partials != 0
    }
}

#[derive(Default)]
pub(super) struct Edge {
    pub(super) rank: Rank,
    pub(super) to_send: Due,
    pub(super) to_hear: Due,
    /// Whether a partial to send is anything but the plain input.
    pub(super) computes_partials: bool,
    /// What this end granted, once it has opened the edge.
    pub(super) mine: Option<Open>,
    /// What the peer granted, less what has been released.
    pub(super) theirs: Option<Open>,
    /// Partials that are ready to be folded, in order.
    pub(super) partials: VecDeque<(u64, Via)>,
    /// Results that are yet to be copied from the peer.
    pub(super) fetches: VecDeque<u64>,
    /// Where the peer's staged partials land, and how many of them have been folded.
    pub(super) stage: Option<Loan>,
    pub(super) stage_folded: u64,
    /// How many blocks that stage holds. To find that: the last round with a fold, and how many.
    pub(super) stage_blocks: u64,
    pub(super) last_round: (u64, u64),
    /// The peer's stage, how many partials were sent there, and how many of those it has folded.
    pub(super) their_stage: Option<Grant>,
    pub(super) their_stage_blocks: u64,
    pub(super) staged: u64,
    pub(super) staged_folded: u64,
    /// Where computed partials wait to be sent, if the peer's stage cannot be mapped.
    pub(super) outgoing: Option<Loan>,
}

impl Edge {
    /// Grants what the peer needs of `[input, output]`, and completes `open` with it.
    pub(super) fn open(
        &mut self,
        mut open: Open,
        [input, output]: [&Loan; 2],
        link: &mut Link,
    ) -> Result<Open, Error> {
        if self.to_hear.results != 0 {
            open.write = link.grant(output, Access::Write)?;
        }
        if self.to_send.results != 0 && link.shares(output) {
            open.read_output = link.grant(output, Access::Read)?;
        }
        if self.to_send.partials != 0 && link.shares(input) {
            open.read_input = link.grant(input, Access::Read)?;
        }
        open.stages = (self.to_send.partials != 0
            && (self.computes_partials || open.read_input == NO_GRANT))
            .into();
        Ok(*self.mine.insert(open))
    }

    /// Whether the peer still has a part to play.
    pub(super) fn needs_peer(&self) -> bool {
        self.to_send.any() || self.to_hear.any()
    }

    /// Releases each of the peer's grants that has served its purpose, or all of them.
    pub(super) fn release(&mut self, all: bool, link: &mut Link) {
        // A stage can be here while the peer's opening is still in the stash.
        if let Some(stage) = self.their_stage.take_if(|_| all || self.to_send.partials == 0) {
            link.release(stage);
        }
        let Some(theirs) = &mut self.theirs else { return };
        let grants = [
            (&mut theirs.write, self.to_send.results == 0),
            (&mut theirs.read_output, self.to_hear.results == 0 && self.fetches.is_empty()),
            (&mut theirs.read_input, self.to_hear.partials == 0 && self.partials.is_empty()),
        ];
        for (grant, served) in grants {
            if (all || served) && *grant != NO_GRANT {
                link.release(std::mem::replace(grant, NO_GRANT));
            }
        }
    }
}
