//! What a lagged allreduce, a mailbox and an accumulator settle first: that all members make the same.

use std::alloc::Layout;

use crate::{Error, Group};

/// What members must agree on, and how that is called in an error.
pub(crate) enum Term {
    /// A number that the caller chose.
    Number(&'static str, usize),
    /// One that would mean nothing to the caller.
    Id(&'static str, u32),
}

impl Group {
    /// A [duplicate](Self::duplicate), or at every member an error if any differs in a term.
    pub(crate) fn duplicate_on<const N: usize>(&self, terms: [Term; N]) -> Result<Self, Error> {
        let group = self.duplicate()?;
        // Here and last, so that nobody can fail the duplicate while another is still joining it.
        self.agree_on(terms)?;
        Ok(group)
    }

    /// A collective that gives every member an error if any differs in a term.
    pub(crate) fn agree_on<const N: usize>(&self, terms: [Term; N]) -> Result<(), Error> {
        let mine = terms.each_ref().map(|term| match *term {
            Term::Number(_, number) => number as u64,
            Term::Id(_, id) => id.into(),
        });
        let mut all = vec![mine; self.size()];
        self.allgather(&[mine], &mut all)?;
        for (rank, theirs) in self.ranks().zip(all) {
            let Some(at) = (0..N).find(|&at| mine[at] != theirs[at]) else { continue };
            let detail = match terms[at] {
                Term::Number(name, number) => {
                    format!("the {name} is {number} at the first and {} at the second", theirs[at])
                }
                Term::Id(name, _) => format!("they have different {name}"),
            };
            return Err(Error::Mismatch { ranks: (self.rank(), rank), detail });
        }
        Ok(())
    }
}

/// The bytes of `count` slots, each of `len` elements and `extra` bytes in whole cache lines.
pub(crate) fn slots_bytes(
    element: Layout,
    count: usize,
    len: usize,
    extra: usize,
) -> Result<usize, Error> {
    const LINE_BYTES: usize = 64;
    if element.size() == 0 || element.align() > LINE_BYTES {
        return Err(Error::Invalid(format!(
            "an element must have at least one byte, and an alignment of at most {LINE_BYTES}"
        )));
    }
    let slot = len.checked_mul(element.size()).and_then(|bytes| bytes.checked_add(extra));
    slot.and_then(|slot| slot.checked_next_multiple_of(LINE_BYTES)?.checked_mul(count))
        .ok_or_else(|| Error::Invalid(format!("no machine has room for {len} elements")))
}
