//! How members agree: each gives some words, and all get the greatest of each.

use bytemuck::{cast_slice, cast_slice_mut};
use verbcast_fabric::{Sink, Source, Stores};

use crate::engine::collective::BROADCAST;
use crate::engine::{
    Collective, Engine, Error, GroupId, Kind, Method, Operands, Outcome, SMALL_BYTES, Ticket,
};
use crate::plan::Barrier;

const CALL_WORDS: usize = SMALL_BYTES / 8;

/// Counting a word twice changes nothing, so a barrier's plan will do, on the overlay's links.
const GREATEST: Method = Method {
    small: |_, _, shape| Box::new(Barrier::new(shape)),
    kernel: greatest,
    element_bytes: 8,
    ..BROADCAST
};

fn greatest(sources: &[Source<'_>], sinks: &[Sink<'_>], _: Stores) -> bool {
    let [mut merged, mut next] = [(); 2].map(|()| vec![0u64; sources[0].len() / 8]);
    for &source in sources {
        Sink::from(cast_slice_mut(&mut next)).copy_from(source);
        merged.iter_mut().zip(&next).for_each(|(merged, next)| *merged = *next.max(merged));
    }
    sinks.iter().for_each(|sink| sink.copy_from(cast_slice(&merged).into()));
    true
}

/// The outcome of the ticket in `slot`, once there is one.
pub(super) fn outcome(engine: &mut Engine, slot: &mut Option<Ticket>) -> Option<Outcome> {
    engine.outcome(slot.take()?, None).map_err(|ticket| *slot = Some(ticket)).ok()
}

pub(super) struct Merge {
    words: Vec<u64>,
    /// How many of them are merged.
    merged: usize,
}

impl Merge {
    pub(super) fn new(words: impl IntoIterator<Item = u64>) -> Self {
        Self { words: words.into_iter().collect(), merged: 0 }
    }

    /// Gives the words once all are merged. `slot` holds the call in flight.
    pub(super) fn poll(
        &mut self,
        engine: &mut Engine,
        group: GroupId,
        slot: &mut Option<Ticket>,
    ) -> Result<Option<Vec<u64>>, Error> {
        while let Some(words) = self.words[self.merged..].chunks_mut(CALL_WORDS).next() {
            if slot.is_none() {
                let own = words.to_vec();
                let call = Collective::new(Kind::Join, size_of_val(words), &GREATEST);
                let operands = Operands::Slices(cast_slice(&own), cast_slice_mut(words));
                *slot = engine.start(group, &Collective { fold: 1, ..call }, operands, 0)?;
            }
            if slot.is_some() {
                let Some(Outcome { error, buffers, .. }) = outcome(engine, slot) else {
                    return Ok(None);
                };
                error.map_or(Ok(()), Err)?;
                cast_slice_mut(words).copy_from_slice(&buffers.unwrap_or_default()[1]);
            }
            self.merged += words.len();
        }
        Ok(Some(std::mem::take(&mut self.words)))
    }
}
