//! One member's part in a call, by its kind: what it gives, keeps, gets, and asks for in a replay.
//!
//! A logged call never runs in place. Its result lands in memory of the log's and is copied from
//! there, so one copy both logs it and leaves the input intact for another attempt.

use std::ops::Range;

use bytemuck::{bytes_of, pod_read_unaligned};
use verbcast_fabric::{Pool, Sink};

use super::log::Data;
use super::pull::Want;
use crate::engine::{Collective, Error, Kind, Label, SMALL_BYTES};
use crate::plan::Rank;

const LABEL_BYTES: usize = size_of::<Label>();

#[derive(Clone, Copy)]
pub(super) struct Part {
    pub(super) collective: Collective,
    pub(super) rank: Rank,
    pub(super) members: u32,
}

impl Part {
    /// The call as the engine runs it.
    pub(super) fn live(&self) -> Collective {
        Collective { in_place: self.collective.kind == Kind::Broadcast, ..self.collective }
    }

    /// The parts of the vector that its input and its result cover.
    fn extents(&self) -> [Range<usize>; 2] {
        let [input, result] = self.live().extents(self.rank, self.members);
        [input, if self.only_sends() { 0..0 } else { result }]
    }

    fn only_sends(&self) -> bool {
        self.collective.kind == Kind::Reduce && self.collective.root != self.rank
    }

    pub(super) fn result_len(&self) -> usize {
        self.extents()[1].len()
    }

    /// Whether every member's result is the same, so that it is all that a log needs.
    pub(super) fn is_shared(&self) -> bool {
        matches!(self.collective.kind, Kind::Broadcast | Kind::Allreduce | Kind::Allgather)
    }

    /// Its contribution, within the application's input and output.
    pub(super) fn given<'a>(&self, input: &'a [u8], output: &'a [u8]) -> &'a [u8] {
        if self.collective.in_place { &output[self.extents()[0].clone()] } else { input }
    }

    /// Which of the application's two buffers is exactly its contribution.
    pub(super) fn lent(&self) -> Option<usize> {
        match (self.collective.in_place, self.collective.kind) {
            (false, _) => Some(0),
            (true, Kind::Broadcast | Kind::Allgather) => None,
            (true, _) => Some(1),
        }
    }

    /// What the log keeps of its contribution.
    pub(super) fn sent(&self, given: &[u8], pool: &Pool) -> Result<Data, Error> {
        Ok(match self.collective.kind {
            Kind::Exchange => self.pack(given, pool)?,
            kind if kind != Kind::ReduceScatter && !self.only_sends() => Data::default(),
            _ if given.len() <= SMALL_BYTES => Data::copy_of(given),
            _ => pool.copy_of(given)?.freeze().into(),
        })
    }

    /// What it needs from the others to be replayed.
    pub(super) fn want(&self) -> Want {
        match self.collective.kind {
            Kind::Exchange => Want::Box(self.rank),
            _ if self.is_shared() => Want::Result,
            Kind::Reduce | Kind::ReduceScatter if !self.only_sends() => {
                Want::Bytes(self.extents()[1].clone())
            }
            _ => Want::Stamp,
        }
    }

    /// Copies a result to the application's output. Returns the bytes copied, or `None` if it does
    /// not fit the call.
    pub(super) fn deliver(&self, result: &[u8], output: &mut [u8]) -> Option<usize> {
        let [_, extent] = self.extents();
        if self.collective.kind == Kind::Exchange {
            let mut boxes = boxes(result);
            for whole in output.chunks_mut(self.box_bytes()) {
                let (label, used) = boxes.next()?.split_at(LABEL_BYTES);
                let (room, end) = whole.split_at_mut(whole.len() - LABEL_BYTES);
                room.get_mut(..used.len())?.copy_from_slice(used);
                end.copy_from_slice(label);
            }
        } else if result.len() != extent.len() {
            return None;
        } else if self.collective.starts_full(self.rank) {
            return Some(0);
        } else {
            let start = if self.collective.in_place { extent.start } else { 0 };
            Sink::from(&mut output[start..][..result.len()]).copy_from(result.into());
        }
        Some(result.len())
    }

    fn box_bytes(&self) -> usize {
        self.collective.len / self.members as usize
    }

    /// Each box's label and then its used part, one box after another.
    pub(super) fn pack(&self, boxes: &[u8], pool: &Pool) -> Result<Data, Error> {
        let (boxes, room) = (boxes.chunks(self.box_bytes()), self.box_bytes() - LABEL_BYTES);
        let used = |whole| room.min(Label::of(whole).used as usize);
        let mut packed = pool.recycled(boxes.clone().map(|it| LABEL_BYTES + used(it)).sum())?;
        let mut at = 0;
        for whole in boxes {
            for piece in [bytes_of(&Label::of(whole)), &whole[..used(whole)]] {
                packed[at..][..piece.len()].copy_from_slice(piece);
                at += piece.len();
            }
        }
        Ok(packed.freeze().into())
    }
}

/// Cuts up what [`Part::pack`] made.
pub(super) fn boxes(mut packed: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let label: Label = pod_read_unaligned(packed.get(..LABEL_BYTES)?);
        let first;
        (first, packed) =
            packed.split_at_checked(LABEL_BYTES.checked_add(label.used.try_into().ok()?)?)?;
        Some(first)
    })
}
