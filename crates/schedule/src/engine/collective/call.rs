//! What a collective is, and how members find out that they disagree on one.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use verbcast_fabric::{Sink, Source, Stores};

use crate::engine::planner::Survey;
use crate::engine::{Error, Planner};
use crate::plan::{Barrier, Choice, Plan, Rank, Shape};

/// Folds `sources` in order, element by element, and stores the value to every sink. All have one
/// length, there are at least two sources, and a sink may be one of them. Returns `false` if the
/// operator panicked.
pub type Kernel = fn(sources: &[Source<'_>], sinks: &[Sink<'_>], stores: Stores) -> bool;

/// Everything about a call that all members must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Signature {
    /// The length in bytes.
    pub len: u64,
    /// The root's rank, or 0 where there is none.
    pub root: u32,
    /// Which collective it is: one of the constants here.
    pub kind: u8,
    /// The element type of a reduction.
    pub element: u8,
    /// The operator of a reduction.
    pub operator: u16,
}

impl Signature {
    /// The kind of a barrier.
    pub const BARRIER: u8 = 0;
    /// The kind of a broadcast.
    pub const BROADCAST: u8 = 1;
    /// The kind of an allreduce.
    pub const ALLREDUCE: u8 = 2;
    const JOIN: u8 = u8::MAX;

    /// All but the length.
    #[inline]
    fn shape_key(&self) -> u64 {
        bytemuck::cast::<_, [u64; 2]>(*self)[1]
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { len, root, kind, element, operator } = *self;
        match kind {
            Self::BARRIER => write!(f, "a barrier"),
            Self::BROADCAST => write!(f, "a broadcast of {len} bytes from rank {root}"),
            Self::ALLREDUCE => {
                write!(f, "an allreduce of {len} bytes (type {element}, operator {operator})")
            }
            _ => write!(f, "a call of kind {kind} on {len} bytes"),
        }
    }
}

/// A plan, and the size of its blocks.
type Blocked = (Box<dyn Plan>, usize);

/// How a kind of collective runs. Each function must give plans that fit together, from its
/// arguments alone.
pub struct Method {
    /// The plan for one block of up to [`SMALL_BYTES`](crate::engine::SMALL_BYTES), given its
    /// length rounded up to a power of two.
    pub small: fn(&Planner, Shape, usize) -> Box<dyn Plan>,
    /// The plan for a longer payload, and its block size. The shape's blocks are yet to be set.
    pub large: fn(&Planner, Shape, usize) -> Blocked,
    /// The fold.
    pub kernel: Kernel,
}

/// A collective to start.
#[derive(Clone, Copy)]
pub struct Collective {
    /// What the members must agree on.
    pub signature: Signature,
    /// How it runs. It follows from the signature.
    pub method: &'static Method,
}

pub(in crate::engine) const BROADCAST: Method = Method {
    small: |planner, shape, len| {
        planner.broadcast(planner.choose_whole(shape.members, len).schedule, shape)
    },
    large: |planner, shape, len| {
        let Choice { schedule, block_bytes } = planner.choose(shape.members, len);
        let blocks = len.div_ceil(block_bytes) as u64;
        (planner.broadcast(schedule, Shape { blocks, ..shape }), block_bytes)
    },
    kernel: |_, _, _| true,
};

const BARRIER: Method = Method { small: |_, shape, _| Box::new(Barrier::new(shape)), ..BROADCAST };

const JOIN: Method = Method { kernel: Survey::fold, ..BARRIER };

impl Collective {
    /// The barrier that ends a join, and merges the members' surveys.
    pub(in crate::engine) fn join() -> Self {
        let (len, kind) = (size_of::<Survey>() as u64, Signature::JOIN);
        Self { signature: Signature { len, kind, ..Signature::zeroed() }, method: &JOIN }
    }

    /// Completes once every member has started it.
    #[inline]
    pub fn barrier() -> Self {
        Self {
            signature: Signature { kind: Signature::BARRIER, ..Signature::zeroed() },
            method: &BARRIER,
        }
    }

    /// Copies the root's output, of `len` bytes, to every other member's.
    #[inline]
    pub fn broadcast(root: Rank, len: usize) -> Self {
        let signature = Signature {
            len: len as u64,
            root: root.0,
            kind: Signature::BROADCAST,
            ..Signature::zeroed()
        };
        Self { signature, method: &BROADCAST }
    }

    /// Whether this member's output is full from the start.
    #[inline]
    pub fn starts_full(&self, rank: Rank) -> bool {
        self.signature.kind == Signature::BROADCAST && self.signature.root == rank.0
    }
}

/// A signature and its place among the group's calls. All data of a collective carries it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(in crate::engine) struct Call {
    pub(super) len: u64,
    /// The rest of the signature. Whole words compare without a store-forwarding stall.
    pub(super) shape_key: u64,
    /// Below, the low bits of the sequence number. Above, a digest of all earlier calls, by which
    /// a member that only sent learns of a mismatch.
    place: u64,
}

/// Numbers a group's calls.
#[derive(Default)]
pub(super) struct History {
    sequence: u64,
    digest: u64,
}

impl History {
    /// The sequence number and the call for `signature`, which is the group's next.
    #[inline]
    pub(super) fn next(&mut self, signature: Signature) -> (u64, Call) {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let place = self.digest >> 32 << 32 | u64::from(self.sequence as u32);
        let call = Call { len: signature.len, shape_key: signature.shape_key(), place };
        let mixed = (self.digest ^ signature.len).wrapping_mul(ODD).rotate_left(29);
        self.digest = (mixed ^ signature.shape_key()).wrapping_mul(ODD);
        self.sequence += 1;
        (self.sequence - 1, call)
    }

    pub(super) fn started(&self) -> u64 {
        self.sequence
    }
}

impl Call {
    pub(super) fn signature(self) -> Signature {
        bytemuck::cast([self.len, self.shape_key])
    }

    /// Fails unless `theirs`, which came from `from`, is this call.
    pub(super) fn agree(self, theirs: &Self, me: Rank, from: Rank) -> Result<(), Error> {
        if self == *theirs {
            return Ok(());
        }
        let [(call, mine), (other_call, theirs)] =
            [self, *theirs].map(|it| (it.place as u32, it.signature()));
        let detail = if call == other_call && mine != theirs {
            format!("call {call} is {mine} at the first and {theirs} at the second")
        } else {
            format!("their calls differed before call {}", call.max(other_call))
        };
        Err(Error::Mismatch { ranks: (me, from), detail })
    }
}
