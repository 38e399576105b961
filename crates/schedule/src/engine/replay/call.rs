//! A call that the application has started. It lasts through any number of attempts.

use std::mem;

use smallvec::SmallVec;
use verbcast_fabric::Buffer;

use super::log::{Data, Stamp};
use super::merge::outcome;
use super::part::Part;
use super::pull::Pull;
use crate::engine::{Engine, Error, GroupId, Kind, Operands, Outcome, Ticket};

pub(super) struct Call {
    pub(super) index: u64,
    pub(super) stamp: Stamp,
    pub(super) part: Part,
    /// The application's input and output.
    pub(super) buffers: [Buffer; 2],
    pub(super) sent: Data,
    /// The application's.
    pub(super) ticket: usize,
    pub(super) attempt: Attempt,
}

pub(super) enum Attempt {
    None,
    /// The group runs it.
    Live(Option<Ticket>),
    /// Another member has completed it, so it is answered from the logs.
    Replayed(Pull),
    Done(Data),
}

impl Attempt {
    /// Runs a small call, of which the engine keeps copies if it has to wait.
    pub(super) fn small(
        part: &Part,
        [input, output]: [&[u8]; 2],
        engine: &mut Engine,
        group: GroupId,
        spins: u32,
    ) -> Result<Self, Error> {
        let mut result = match part.collective.starts_full(part.rank) {
            true => SmallVec::from(output),
            false => std::iter::repeat_n(0, part.result_len()).collect(),
        };
        let operands = Operands::Slices(part.given(input, output), &mut result);
        Ok(match engine.start(group, &part.live(), operands, spins)? {
            None => Self::Done(Data::Own(result)),
            ticket => Self::Live(ticket),
        })
    }
}

impl Call {
    /// Starts an attempt in the group.
    pub(super) fn issue(&mut self, engine: &mut Engine, group: GroupId) -> Result<(), Error> {
        let (part, [input, output]) = (&self.part, &self.buffers);
        if part.collective.is_small_anywhere() {
            self.attempt = Attempt::small(part, [input, output], engine, group, 0)?;
            return Ok(());
        }
        let pool = &engine.resources.pool;
        let mut result = match part.collective.starts_full(part.rank) {
            true => pool.copy_of(output)?,
            false => pool.recycled(part.result_len())?,
        };
        let given = match part.lent() {
            Some(which) => &mut self.buffers[which],
            None => &mut pool.copy_of(part.given(input, output))?,
        };
        let ticket = engine.start(group, &part.live(), Operands::Buffers(given, &mut result), 0)?;
        self.attempt = match ticket {
            None => Attempt::Done(result.freeze().into()),
            ticket => Attempt::Live(ticket),
        };
        Ok(())
    }

    /// Takes the outcome of a live attempt, if there is one. Whether it has failed or not, the
    /// application's input is then back.
    pub(super) fn poll(&mut self, engine: &mut Engine) -> Result<(), Error> {
        let Attempt::Live(ticket) = &mut self.attempt else { return Ok(()) };
        let Some(Outcome { error, buffers, payload, .. }) = outcome(engine, ticket) else {
            return Ok(());
        };
        self.attempt = Attempt::None;
        let (part, pool) = (&self.part, &engine.resources.pool);
        let [mut given, result] = match (buffers, payload) {
            (Some(buffers), _) => buffers,
            // A stalled peer may still read the input, so a copy takes its place.
            (None, input) => [pool.copy_of(&input.unwrap_or_default())?, Buffer::default()],
        };
        if let Some(which) = part.lent().filter(|_| !part.collective.is_small_anywhere()) {
            mem::swap(&mut self.buffers[which], &mut given);
        }
        error.map_or(Ok(()), Err)?;
        self.attempt = Attempt::Done(match part.collective.kind {
            Kind::Exchange => part.pack(&result, pool)?,
            _ => result.freeze().into(),
        });
        Ok(())
    }

    /// Ends the call with an error, and with its buffers unless an attempt still has one.
    pub(super) fn fail(self, error: Error, engine: &mut Engine) {
        let mut buffers = Some(self.buffers);
        if let Attempt::Live(Some(ticket)) = self.attempt {
            engine.abandon(ticket);
            buffers.take_if(|_| !self.part.collective.is_small_anywhere());
        }
        let outcome = Outcome { error: Some(error), buffers, ..Outcome::default() };
        engine.resources.tickets.finish(self.ticket, outcome);
    }
}
