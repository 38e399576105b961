//! How members find out that they disagree on a collective.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::Kind;
use crate::engine::Error;
use crate::plan::Rank;

/// Everything about a call that all members must agree on.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(in crate::engine) struct Signature {
    pub(in crate::engine) len: u64,
    pub(in crate::engine) fold: u32,
    pub(in crate::engine) root: u16,
    pub(in crate::engine) kind: u16,
}

impl Signature {
    /// All but the length.
    #[inline]
    fn shape_key(&self) -> u64 {
        bytemuck::cast::<_, [u64; 2]>(*self)[1]
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { len, root, kind, .. } = *self;
        let is = |known| known as u16 == kind;
        match () {
            () if is(Kind::Barrier) => write!(f, "a barrier"),
            () if is(Kind::Broadcast) => write!(f, "a broadcast of {len} bytes from rank {root}"),
            () if is(Kind::Allreduce) => write!(f, "an allreduce of {len} bytes"),
            () if is(Kind::Reduce) => write!(f, "a reduce of {len} bytes to rank {root}"),
            () if is(Kind::ReduceScatter) => write!(f, "a reduce-scatter of {len} bytes"),
            () if is(Kind::Allgather) => write!(f, "an allgather of {len} bytes"),
            () if is(Kind::Exchange) => write!(f, "an exchange of {len} bytes of boxes"),
            () => write!(f, "a call of kind {kind} on {len} bytes"),
        }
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
    /// The same call, to pass to a function that is not inlined. The original can then stay in
    /// registers: a plain copy would be made through the stack, in vectors.
    #[inline(always)]
    pub(super) fn apart(&self) -> Self {
        Self { len: self.len, shape_key: self.shape_key, place: self.place }
    }

    fn signature(self) -> Signature {
        bytemuck::cast([self.len, self.shape_key])
    }

    /// Fails unless `theirs`, which came from `from`, is this call.
    pub(super) fn agree(self, theirs: &Self, me: Rank, from: Rank) -> Result<(), Error> {
        if self == *theirs {
            return Ok(());
        }
        let [(call, mine), (other_call, theirs)] =
            [self, *theirs].map(|it| (it.place as u32, it.signature()));
        let detail = if call == other_call
            && mine.fold != theirs.fold
            && mine == (Signature { fold: mine.fold, ..theirs })
        {
            let is_broadcast = mine.kind == Kind::Broadcast as u16;
            let what = if is_broadcast { "plans" } else { "element types or operators" };
            format!("call {call} is {mine} at both, with different {what}")
        } else if call == other_call && mine != theirs {
            format!("call {call} is {mine} at the first and {theirs} at the second")
        } else {
            format!("their calls differed before call {}", call.max(other_call))
        };
        let detail = detail + "; all members must make the same collective calls in the same order";
        Err(Error::Mismatch { ranks: (me, from), detail })
    }
}
