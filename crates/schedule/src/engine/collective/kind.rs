//! The kinds of collective: how each runs, and what its input and output hold.

use std::ops::Range;

use verbcast_fabric::{Sink, Source, Stores};

use super::{Label, Signature};
use crate::engine::planner::Survey;
use crate::engine::{Error, Planner, SMALL_BYTES, Tuning, check_rank};
use crate::plan::{Barrier, Choice, Layout, Plan, Rank, Shape};

/// Folds `sources` in order, element by element, and stores the value to every sink. All have one
/// length, and a sink may be a source, but not overlap one in part. With one source it is a copy.
/// Returns `false` if the operator panicked.
pub type Kernel = fn(sources: &[Source<'_>], sinks: &[Sink<'_>], stores: Stores) -> bool;

/// What a collective does. Stored logs depend on the order of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Waits for all members.
    Barrier,
    /// Copies the root's output to the others'.
    Broadcast,
    /// Folds all inputs into every output.
    Allreduce,
    /// Folds all inputs into the root's output.
    Reduce,
    /// Folds all inputs, and each output is that member's share.
    ReduceScatter,
    /// Each input is that member's share of every output.
    Allgather,
    /// The barrier that ends a join.
    Join,
    /// Each input has a box for every member, and each output gets a box from every member.
    Exchange,
}

impl Kind {
    /// Whether the vector has a share for each member.
    #[inline]
    fn has_shares(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::Allgather)
    }
}

/// A plan, and where its blocks lie.
type Blocked = (Box<dyn Plan>, Layout);

/// How a collective runs. Each function must give plans that fit together, from its arguments alone.
pub struct Method {
    /// The plan for a [small](Planner::is_small) vector, in which each share is one block. It
    /// serves all lengths that round up to the same power of two.
    pub small: fn(&Planner, &Collective, Shape) -> Box<dyn Plan>,
    /// The plan for a longer vector. The shape has one block for each share.
    pub large: fn(&Planner, &Collective, Shape) -> Blocked,
    /// The fold.
    pub kernel: Kernel,
    /// No block or share splits one of these.
    pub element_bytes: usize,
    /// Whether the fold's sources may change places.
    pub commutative: bool,
    /// Whether the large plan must run from [`SMALL_BYTES`] on in any group, as its blocks are the caller's.
    pub has_own_blocks: bool,
}

/// A collective to start.
#[derive(Clone, Copy)]
pub struct Collective {
    /// What it does.
    pub kind: Kind,
    /// The length of the whole vector in bytes.
    pub len: usize,
    /// The root, or rank 0 where there is none.
    pub root: Rank,
    /// Tells element types and operators apart.
    pub fold: u32,
    /// Whether the output is the whole vector and holds the input too. Members may differ in this.
    pub in_place: bool,
    /// How it runs. It follows from the kind and the fold.
    pub method: &'static Method,
}

pub(in crate::engine) const BROADCAST: Method = Method {
    small: |planner, collective, shape| {
        planner.broadcast(planner.choose_whole(shape.members, collective.len).schedule, shape)
    },
    large: |planner, collective, shape| {
        let Choice { schedule, block_bytes } = planner.choose(shape.members, collective.len);
        let layout = collective.layout(shape.members).in_blocks(block_bytes);
        (planner.broadcast(schedule, Shape { blocks: layout.blocks(), ..shape }), layout)
    },
    kernel: |sources, sinks, stores| {
        let kinds = match stores {
            Stores::Mixed => [Stores::Cached, Stores::Streaming],
            _ => [stores; 2],
        };
        sinks
            .iter()
            .enumerate()
            .for_each(|(at, sink)| sink.store_by_lines_from(sources[0], kinds[at.min(1)]));
        true
    },
    element_bytes: 1,
    commutative: true,
    has_own_blocks: false,
};

const BARRIER: Method = Method { small: |_, _, shape| Box::new(Barrier::new(shape)), ..BROADCAST };

const JOIN: Method = Method { kernel: Survey::fold, ..BARRIER };

impl Collective {
    /// One without a root or a fold, and not in place.
    #[inline]
    pub fn new(kind: Kind, len: usize, method: &'static Method) -> Self {
        Self { kind, len, root: Rank(0), fold: 0, in_place: false, method }
    }

    /// Completes once every member has started it.
    #[inline]
    pub fn barrier() -> Self {
        Self::new(Kind::Barrier, 0, &BARRIER)
    }

    /// Copies the root's output, of `len` bytes, to every other member's.
    #[inline]
    pub fn broadcast(root: Rank, len: usize) -> Self {
        Self { root, in_place: true, ..Self::new(Kind::Broadcast, len, &BROADCAST) }
    }

    /// Delivers the used part of each box. Input and output, of `len` bytes each, are equal boxes
    /// in rank order, and each box ends in a [`Label`]. It never completes inline.
    #[inline]
    pub fn exchange(len: usize) -> Self {
        Self::new(Kind::Exchange, len, &BROADCAST)
    }

    /// Whether it runs as a compiled plan, straight through the rings.
    #[inline]
    pub(in crate::engine) fn is_small(&self, planner: &Planner) -> bool {
        let Method { has_own_blocks, element_bytes, .. } = *self.method;
        let may_grow =
            self.kind != Kind::Exchange && !has_own_blocks && element_bytes <= SMALL_BYTES;
        self.is_small_anywhere() || (may_grow && planner.is_small(self.kind, self.len))
    }

    /// Whether it does so in any group.
    #[inline]
    pub(in crate::engine) fn is_small_anywhere(&self) -> bool {
        self.len <= SMALL_BYTES && self.kind != Kind::Exchange
    }

    /// Merges the members' surveys.
    pub(in crate::engine) fn join() -> Self {
        Self::new(Kind::Join, size_of::<Survey>(), &JOIN)
    }

    #[inline]
    pub(in crate::engine) fn signature(&self) -> Signature {
        let (len, root, kind) = (self.len as u64, self.root.0 as u16, self.kind as u16);
        Signature { len, fold: self.fold, root, kind }
    }

    /// How many shares the vector has.
    #[inline]
    pub fn shares(&self, members: u32) -> u32 {
        if self.kind.has_shares() { members } else { 1 }
    }

    /// The vector, with one block for each share.
    #[inline]
    pub fn layout(&self, members: u32) -> Layout {
        Layout::new(self.len, self.method.element_bytes, self.shares(members))
    }

    /// Whether this member's output is full from the start.
    #[inline]
    pub fn starts_full(&self, rank: Rank) -> bool {
        self.kind == Kind::Broadcast && self.root == rank
    }

    /// Whether the call reads this member's output.
    #[inline]
    pub fn reads_output(&self, rank: Rank) -> bool {
        self.in_place && (self.kind != Kind::Broadcast || self.root == rank)
    }

    /// Whether the call changes this member's output.
    #[inline]
    pub fn writes_output(&self, rank: Rank) -> bool {
        !self.starts_full(rank) && (self.kind != Kind::Reduce || self.root == rank)
    }

    /// The parts of the vector that a member's input and output hold.
    #[inline]
    pub(in crate::engine) fn extents(&self, rank: Rank, members: u32) -> [Range<usize>; 2] {
        self.extents_with(|| self.layout(members).share(rank.index()))
    }

    /// Like [`extents`](Self::extents), for a caller that knows the member's `share`.
    #[inline(always)]
    pub(super) fn extents_with(&self, share: impl Fn() -> Range<usize>) -> [Range<usize>; 2] {
        let whole = 0..self.len;
        match self.kind {
            _ if self.in_place => [0..0, whole],
            Kind::ReduceScatter => [whole, share()],
            Kind::Allgather => [share(), whole],
            _ => [whole.clone(), whole],
        }
    }

    /// Refuses a call that is wrong by itself: in its root, its operands' `lens` or its blocks.
    #[inline(always)]
    pub(in crate::engine) fn admit(
        &self,
        rank: Rank,
        members: u32,
        lens: [usize; 2],
        tuning: &Tuning,
    ) -> Result<(), Error> {
        check_rank(self.root, members as usize)?;
        self.check(rank, members, lens)?;
        tuning.check_len(self.len)
    }

    /// Refuses an input and an output, of these lengths, that do not fit the call.
    #[inline(always)]
    pub fn check(&self, rank: Rank, members: u32, lens: [usize; 2]) -> Result<(), Error> {
        let (element, [input, output]) = (self.method.element_bytes, self.extents(rank, members));
        if self.kind == Kind::Exchange {
            check_boxes(self.len, members as usize)?;
        }
        let unused = !(self.writes_output(rank) || self.in_place);
        let wanted = [input.len(), if unused { lens[1] } else { output.len() }];
        // Arrays compare as one vector, which has to wait until both halves are stored.
        match wanted[0] == lens[0] && wanted[1] == lens[1] && self.len.is_multiple_of(element) {
            true => Ok(()),
            false => Err(misfit(self.signature(), element, lens, wanted)),
        }
    }
}

fn check_boxes(len: usize, members: usize) -> Result<(), Error> {
    if len.is_multiple_of(members) && len / members >= size_of::<Label>() {
        return Ok(());
    }
    Err(Error::Invalid(format!("{len} bytes are not {members} equal boxes with labels")))
}

#[cold]
fn misfit(call: Signature, element: usize, lens: [usize; 2], wanted: [usize; 2]) -> Error {
    Error::Invalid(match call.len.is_multiple_of(element as u64) {
        false => format!("{} bytes are not whole elements of {element}", call.len),
        true => format!(
            "the input has {} bytes and the output {}; for {call} they must have {} and {} here",
            lens[0], lens[1], wanted[0], wanted[1]
        ),
    })
}
