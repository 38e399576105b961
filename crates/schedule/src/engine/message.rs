//! What engines say to each other.
//!
//! A message starts with a 32-bit head: the sender's channel for the group above a one-byte tag.
//! A [`Hello`] binds a channel to a group and generation, so traffic of any other generation finds
//! no route. Frequent messages are plain structs, and the rest are [`Control`].

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use verbcast_fabric::{Grant, Link};

use super::collective::Call;
use super::observe::Suspects;
use super::recovery::{Entry, Suspicions};
use super::{Error, GroupName, Tuning};
use crate::plan::Rank;

pub(super) const HEAD_BYTES: usize = 4;
/// The most groups of one node.
pub(super) const MAX_CHANNELS: usize = 1 << 20;
/// The tag of a [`Control`] message.
pub(super) const CONTROL: u8 = 0;

/// A message with a fixed layout, which some bytes may follow.
pub(super) trait Fixed: Pod {
    const TAG: u8;
    /// Its length, with the head.
    const BYTES: usize = HEAD_BYTES + size_of::<Self>();

    #[inline]
    fn head(channel: u32) -> u32 {
        channel << 8 | u32::from(Self::TAG)
    }

    /// Appends the message to `link`, and returns the `extra` bytes after it to be filled.
    #[inline(always)]
    fn send<'a>(&self, link: &'a mut Link, channel: u32, extra: usize) -> &'a mut [u8] {
        let (own, rest) = link.reserve(Self::BYTES + extra).split_at_mut(Self::BYTES);
        self.write(channel, own);
        rest
    }

    /// Fills in a message's first [`BYTES`](Self::BYTES).
    #[inline(always)]
    fn write(&self, channel: u32, place: &mut [u8]) {
        let (head, body) = place.split_at_mut(HEAD_BYTES);
        head.copy_from_slice(&Self::head(channel).to_ne_bytes());
        body.copy_from_slice(bytemuck::bytes_of(self));
    }

    /// Splits a whole message, head included, into this and what follows, if it has this tag.
    #[inline(always)]
    fn parse(message: &[u8]) -> Option<(Self, &[u8])> {
        head_of(message).filter(|&head| head as u8 == Self::TAG)?;
        let (body, rest) = message.get(HEAD_BYTES..)?.split_at_checked(size_of::<Self>())?;
        Some((bytemuck::pod_read_unaligned(body), rest))
    }
}

#[inline]
pub(super) fn head_of(message: &[u8]) -> Option<u32> {
    message.first_chunk().copied().map(u32::from_ne_bytes)
}

macro_rules! fixed {
    ($($(#[$doc:meta])* $tag:literal $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        pub(super) struct $name { $($(#[$field_doc])* pub(super) $field: $type,)* }

        impl Fixed for $name {
            const TAG: u8 = $tag;
        }
    )*};
}

fixed! {
    /// A step of a small collective. The block follows.
    1 Data {
        call: Call,
    }
    /// Returns credit for [`Data`].
    2 Credit {
        bytes: u64,
    }
    /// Opens one edge of a transfer. Nothing is written along it until both ends have.
    3 Open {
        key: Key,
        call: Call,
        /// Where results go. Without it, the sender of this copies them all itself.
        write: Grant,
        /// For reading results, and partials, in place.
        read_output: Grant,
        read_input: Grant,
        /// Whether the sender needs a [`Stage`] for its partials.
        stages: u16,
        /// Whether it is [far](verbcast_fabric::Distance::Far), and would rather read nothing in place.
        is_far: u16,
        /// Where in the vector the input and the output start.
        starts: [u64; 2],
    }
    /// Grants a few blocks of memory for partials.
    4 Stage {
        key: Key,
        grant: Grant,
        blocks: u32,
    }
    /// A block is ready. The epoch word of this message vouches for its bytes.
    5 Notice {
        key: Key,
        block: u32,
        /// A [`Via`](super::transfer::Via).
        via: u32,
        /// Its length, for the statistics.
        bytes: u32,
        /// The parcel or tray that holds it, if any does.
        parcel: Grant,
    }
    /// A staged partial has been folded, so its place is free.
    6 Folded {
        key: Key,
    }
    /// A message of a stream. Its header follows, and then its payload if that is small.
    7 Post {
        /// Counts the sender's messages in the group, from 1.
        id: u64,
        len: u64,
        block_bytes: u32,
        header_len: u16,
        /// An index into `Schedule::ALL`.
        schedule: u8,
        flags: u8,
    }
    /// A receiver's standing with a sender. Both counts only grow.
    8 Status {
        /// It holds every message to it up to this ID.
        held: u64,
        /// The credit for all that its application has taken.
        taken_bytes: u64,
    }
    /// The application's word on a message that asked for an acknowledgement.
    9 Answer {
        id: u64,
        acknowledged: u64,
    }
    /// All members hold the sender's multicasts up to this ID.
    10 Stable {
        id: u64,
    }
}

/// In place of a grant that is not given.
pub(super) const NO_GRANT: Grant = Grant(u32::MAX);

impl Post {
    /// The message is for this receiver alone.
    pub(super) const DIRECT: u8 = 1;
    /// The sender wants a [`Status`] once the message is held.
    pub(super) const REPORT: u8 = 2;
    /// The sender wants an [`Answer`].
    pub(super) const ANSWER: u8 = 4;
}

/// Names a transfer within its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Key {
    origin: u64,
    pub(super) id: u64,
}

impl Key {
    pub(super) fn collective(sequence: u64) -> Self {
        Self { origin: u64::MAX, id: sequence }
    }

    pub(super) fn message(sender: Rank, id: u64) -> Self {
        Self { origin: sender.0.into(), id }
    }

    /// Whose message this is; `None` for a collective.
    pub(super) fn sender(self) -> Option<Rank> {
        self.origin.try_into().ok().map(Rank)
    }
}

/// Gives back the grants in a message that nobody will act on.
pub(super) fn grants_in(message: &[u8]) -> [Grant; 3] {
    let stage = Stage::parse(message).map_or(NO_GRANT, |(stage, _)| stage.grant);
    let parcel = Notice::parse(message).map_or(NO_GRANT, |(notice, _)| notice.parcel);
    Open::parse(message).map_or([stage, parcel, NO_GRANT], |(open, _)| open.grants())
}

impl Open {
    pub(super) fn grants(&self) -> [Grant; 3] {
        [self.write, self.read_output, self.read_input]
    }
}

/// Binds the sender's channel to a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) name: GroupName,
    /// Of the member list and the agreed settings.
    pub(super) digest: [u8; 16],
    /// Those settings, so that an error can name the one that differs.
    pub(super) tuning: Tuning,
    pub(super) rank: Rank,
    /// Whether the sender knows that all have joined. If so, an unknown group has been left.
    pub(super) formed: bool,
    /// In an attempt to shrink: the authority's generation that it stems from, and what the
    /// sender has ruled out since.
    pub(super) shrunk: Option<(GroupName, Suspicions)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Control {
    /// The sender lives, and gives up on a link that is silent for this long.
    Heartbeat(Duration),
    /// The sender's node is closing, and has left all of its groups.
    Goodbye,
    Hello(Hello),
    /// Answers a `Hello` for a group that the sender has left, or knows with another digest.
    Refuse {
        name: GroupName,
        /// In the second case, the sender's settings.
        differs: Option<Tuning>,
    },
    Group(GroupControl),
    /// Answers a `Hello` that knows less, or with `None` one that stems from an unknown generation.
    Suspicions(GroupName, Option<Suspicions>),
    /// Answers a `Hello` for a group, or a join, that had failed when the sender left it.
    Failed(GroupName, Error),
}

/// What is said within a group, on the sender's channel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum GroupControl {
    /// The sender has sent all that it ever will in this group.
    Leave,
    Fail(Error),
    /// The sender has been waiting in this call for a while, or without one for greetings.
    Pending {
        sequence: u64,
        call: Option<Call>,
        suspects: Suspects,
    },
    /// Answers `Pending`: the sender has finished that call, and sent all that it had for it.
    Passed {
        sequence: u64,
    },
    /// A part of what `author` brings from earlier generations.
    Report {
        author: Rank,
        entries: Vec<Entry>,
    },
}

impl Control {
    /// Returns `false` if the message is too long to send.
    pub(super) fn send(&self, link: &mut Link, channel: u32) -> bool {
        let mut message = (channel << 8 | u32::from(CONTROL)).to_ne_bytes().to_vec();
        postcard::to_extend(self, &mut message).is_ok() && link.send(&message).is_ok()
    }

    pub(super) fn parse(message: &[u8]) -> Option<Self> {
        postcard::from_bytes(message.get(HEAD_BYTES..)?).ok()
    }
}
