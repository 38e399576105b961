//! An exchange of boxes. Every member tells every other its box's label, and sends a small box
//! along with that. The larger boxes then travel in one transfer, planned from the labels.

use bytemuck::{Pod, Zeroable, bytes_of, cast, pod_read_unaligned};
use verbcast_fabric::Sink;

use super::rings::{Rings, unexpected};
use super::{BROADCAST, Call};
use crate::engine::group::{Roster, Turn};
use crate::engine::message::{Data, Fixed};
use crate::engine::transfer::Job;
use crate::engine::{Error, SMALL_BYTES};
use crate::plan::{AllToAll, Rank};

/// The last bytes of each box of an [exchange](super::Collective::exchange). They arrive with the
/// used part, which is at the box's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Label {
    /// How many bytes are used.
    pub used: u64,
    /// The sender's own business.
    pub flags: u64,
}

impl Label {
    /// Reads the label of a whole box.
    pub fn of(whole: &[u8]) -> Self {
        pod_read_unaligned(&whole[whole.len() - size_of::<Self>()..])
    }

    /// Stores the label in a whole box.
    pub fn put_on(self, whole: &mut [u8]) {
        let at = whole.len() - size_of::<Self>();
        whole[at..].copy_from_slice(bytes_of(&self));
    }

    /// How many bytes travel with the label and how many later, unless a box cannot hold them.
    fn parts(self, box_bytes: usize) -> Option<[usize; 2]> {
        let used = usize::try_from(self.used).ok()?;
        (used <= box_bytes - size_of::<Self>()).then_some(if used <= SMALL_BYTES {
            [used, 0]
        } else {
            [0, used]
        })
    }
}

/// One member's boxes in one call.
pub(super) struct Exchange<'a> {
    pub(super) sequence: u64,
    pub(super) call: Call,
    pub(super) input: &'a [u8],
    pub(super) output: &'a mut [u8],
}

impl Exchange<'_> {
    /// Sends and receives the labels, from the `*next`th on. Returns whether all have gone and come.
    pub(super) fn swap_labels(
        &mut self,
        next: &mut usize,
        spins: u32,
        roster: &mut Roster,
        turn: &mut Turn<'_>,
    ) -> Result<bool, Error> {
        let (me, members) = (roster.rank.index(), roster.members.len());
        if *next == 0 {
            // All links are made at once.
            roster.others().try_for_each(|rank| roster.reach(rank, turn.peers).map(drop))?;
        }
        let mut rings = Rings { roster, peers: turn.peers, spins };
        while *next < 2 * members - 1 {
            if turn.allowance == 0 {
                turn.again = true;
                return Ok(false);
            }
            let sends = *next < members;
            let rank = if sends { me + 1 + *next } else { me + 2 * members - 1 - *next };
            let rank = Rank((rank % members) as u32);
            let moved =
                if sends { self.send(rank, &mut rings)? } else { self.receive(rank, &mut rings)? };
            let Some(bytes) = moved else {
                return roster.await_member(rank, Some(self.sequence), turn.peers).map(|()| false);
            };
            (turn.allowance, turn.moved) = (turn.allowance.saturating_sub(bytes), true);
            *next += 1;
        }
        Ok(true)
    }

    /// Returns the bytes sent, or `None` if it has to wait.
    fn send(&mut self, to: Rank, rings: &mut Rings<'_>) -> Result<Option<usize>, Error> {
        let box_bytes = self.input.len() / rings.roster.members.len();
        let whole = &self.input[to.index() * box_bytes..][..box_bytes];
        let label = Label::of(whole);
        let [now, _] = label
            .parts(box_bytes)
            .ok_or_else(|| Error::Invalid("a label counts more than its box holds".into()))?;
        let body = (cast::<_, [u8; size_of::<Label>()]>(label), whole[..now].into());
        if to == rings.roster.rank {
            self.store(to, label, &whole[..now], box_bytes);
        } else if !rings.send(to, self.call, body, true)? {
            return Ok(None);
        }
        Ok(Some(size_of::<Label>() + now))
    }

    /// Returns the bytes received, or `None` if it has to wait.
    fn receive(&mut self, from: Rank, rings: &mut Rings<'_>) -> Result<Option<usize>, Error> {
        let (me, box_bytes) = (rings.roster.rank, self.input.len() / rings.roster.members.len());
        rings.receive(from, |message| {
            let parsed = Data::parse(message).and_then(|(data, body)| {
                let (label, bytes) = body.split_at_checked(size_of::<Label>())?;
                let label = Label::of(label);
                (data.call == self.call && label.parts(box_bytes)?[0] == bytes.len())
                    .then_some((label, bytes))
            });
            let (label, bytes) = parsed.ok_or_else(|| unexpected(message, self.call, me, from))?;
            self.store(from, label, bytes, box_bytes);
            Ok(size_of::<Label>() + bytes.len())
        })
    }

    fn store(&mut self, from: Rank, label: Label, bytes: &[u8], box_bytes: usize) {
        let whole = &mut self.output[from.index() * box_bytes..][..box_bytes];
        Sink::from(&mut whole[..bytes.len()]).copy_from(bytes.into());
        label.put_on(whole);
    }

    /// Once the labels are swapped: the transfer of the large boxes, if this member has any.
    pub(super) fn rest(&self, roster: &Roster) -> Option<Job> {
        let box_bytes = self.input.len() / roster.members.len();
        let later = |whole| Label::of(whole).parts(box_bytes).map_or(0, |[_, later]| later);
        let boxes = self.input.chunks(box_bytes).zip(self.output.chunks(box_bytes));
        let used = boxes.map(|(going, coming)| [later(going), later(coming)]);
        used.clone().any(|used| used != [0; 2]).then(|| {
            let block_bytes = roster.planner.choose_direct(box_bytes).block_bytes;
            let plan = AllToAll::new(roster.rank, used.clone().collect(), box_bytes, block_bytes);
            Job {
                layout: plan.layout(),
                plan: Box::new(plan),
                kernel: BROADCAST.kernel,
                starts: [roster.rank.index() * box_bytes; 2],
                touched_bytes: used.flatten().sum(),
                in_place: false,
                starts_full: false,
                sends_direct: false,
            }
        })
    }
}
