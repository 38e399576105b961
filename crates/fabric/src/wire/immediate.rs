//! What the 32 bits of a write-with-immediate say: the low bits of two 64-bit epochs.

use crate::Error;
use crate::link::Ends;
use crate::ring::Epoch;

const MASK: u32 = (1 << 15) - 1;
const HAS_SLOT: u32 = 1 << 31;

#[derive(Clone, Copy)]
pub(crate) struct Immediate(pub(crate) u32);

impl Immediate {
    /// For the write of `slot`, or for one that only returns credit.
    pub(crate) fn new(slot: Option<Epoch>, credit: Epoch) -> Self {
        Self(
            slot.map_or(0, |slot| HAS_SLOT | (slot.0 as u32 & MASK) << 16) | credit.0 as u32 & MASK,
        )
    }

    /// Acts on the completion of one of the peer's writes.
    pub(crate) fn land(self, ends: &mut Ends) -> Result<(), Error> {
        let word = ends.outbox.writer.ring.credit();
        self.credit(Epoch::observe(word)).publish(word);
        if !self.has_slot() {
            return Ok(());
        }
        let awaited = ends.reader.awaited().ok_or(Error::Protocol("a slot came without credit"))?;
        ends.reader.trust(self.slot(awaited))
    }

    fn has_slot(self) -> bool {
        self.0 & HAS_SLOT != 0
    }

    /// The slot's epoch, which is at most a lap past `floor`.
    fn slot(self, floor: Epoch) -> Epoch {
        widen(self.0 >> 16, floor)
    }

    /// The last slot that the peer has read, which is at most a lap past `floor`.
    fn credit(self, floor: Epoch) -> Epoch {
        widen(self.0, floor)
    }
}

/// The first epoch from `floor` on that has these low bits.
fn widen(bits: u32, floor: Epoch) -> Epoch {
    Epoch(floor.0 + u64::from(bits.wrapping_sub(floor.0 as u32) & MASK))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_immediate_widens_across_every_wrap() {
        for wrap in [1u64 << 15, 1 << 16, 1 << 31, 1 << 32, 3 << 31, 1 << 62] {
            for floor in wrap - 40..wrap + 2 {
                let epochs = || (floor..floor + 64).map(Epoch);
                for (slot, credit) in epochs().zip(epochs().rev()) {
                    let (both, alone) =
                        (Immediate::new(Some(slot), credit), Immediate::new(None, credit));
                    assert_eq!((both.has_slot(), alone.has_slot()), (true, false));
                    assert_eq!(both.slot(Epoch(floor)), slot);
                    assert_eq!([both, alone].map(|it| it.credit(Epoch(floor))), [credit; 2]);
                }
            }
        }
    }
}
