//! How the application starts a logged call, and makes and lets go of a part of the group.

use super::Course;
use super::call::{Attempt, Call};
use super::channel::Channel;
use super::log::{Entry, ROOT, Stamp, Track};
use super::part::Part;
use super::{Job, call_name, differs};
use crate::engine::{Collective, Engine, Error, GroupId, Kind, Operands, Outcome, Ticket};
use crate::plan::Rank;

impl Engine {
    #[cold]
    #[inline(never)]
    pub(in crate::engine) fn start_logged(
        &mut self,
        id: GroupId,
        collective: Collective,
        mut operands: Operands<'_>,
        spins: u32,
    ) -> Result<Option<Ticket>, Box<Error>> {
        if !id.is_logged() {
            return Err(id.refusal().into());
        }
        let started = self.with_job(id, |job, engine| {
            let part = job.admit(id.serial, collective, &mut operands)?;
            // A replacement gets what is logged as messages, and an exchange's box by box.
            let boxes = if collective.kind == Kind::Exchange { part.members } else { 1 };
            engine.resources.settings.check_payload(collective.len as u64 / u64::from(boxes))?;
            let started = job.start(id.serial, &part, operands, spins, engine);
            started.inspect_err(|error| job.end(error.clone(), engine))
        });
        Ok(started?)
    }

    /// Makes a logged group of those `ranks` of `parent`, among which is this member. They all pass
    /// the same `serial`, which no other part has and a replay gives again.
    pub fn split_logged(
        &mut self,
        parent: GroupId,
        serial: u64,
        ranks: &[Rank],
    ) -> Result<GroupId, Error> {
        self.with_job(parent, |job, engine| {
            job.check()?;
            let above = &job.channel(parent.serial)?.seats;
            let seats = ranks.iter().map(|rank| above[rank.index()]).collect();
            let (track, rank) =
                (Track { seats, born: job.region(), ..Track::default() }, job.log.rank);
            let track = job.log.tracks.entry(serial).or_insert(track);
            job.channels
                .entry(serial)
                .or_insert_with(|| Channel::new(track, rank, job.tuning))
                .held = true;
            job.advance(engine);
            Ok(GroupId { serial, ..parent })
        })
    }
}

impl Job {
    /// Refuses a call that is wrong by itself, before it takes an index.
    fn admit(
        &mut self,
        id: u64,
        collective: Collective,
        operands: &mut Operands<'_>,
    ) -> Result<Part, Error> {
        self.check()?;
        let (channel, (input, output)) = (self.channel(id)?, operands.as_slices());
        let (rank, members) = (channel.rank, channel.seats.len() as u32);
        collective.admit(rank, members, [input.len(), output.len()], &self.tuning)?;
        if id != ROOT && self.course != Course::Resuming && self.log.track(id).closed.is_some() {
            return Err(Error::Replay("this group had been dropped before the checkpoint".into()));
        }
        Ok(Part { collective, rank, members })
    }

    fn start(
        &mut self,
        id: u64,
        part: &Part,
        mut operands: Operands<'_>,
        spins: u32,
        engine: &mut Engine,
    ) -> Result<Option<Ticket>, Error> {
        self.course.begin();
        self.called = true;
        let stamp = Stamp { region: self.region(), signature: part.collective.signature() };
        let (resuming, (input, output)) = (self.course == Course::Resuming, operands.as_slices());
        let channel = self.channel(id)?;
        let index = channel.next;
        channel.next += 1;
        if resuming {
            self.recall(id, index, stamp, part, output)?;
            let buffers = Some(operands.take_buffers(&engine.resources)?);
            let ticket = engine.resources.tickets.issue();
            engine.resources.tickets.finish(ticket, Outcome { buffers, ..Outcome::default() });
            return Ok(Some(Ticket(ticket)));
        }
        let sent = part.sent(part.given(input, output), &engine.resources.pool)?;
        let inline = channel
            .live(index)
            .filter(|_| channel.calls.is_empty() && part.collective.is_small_anywhere());
        // The group's error comes again when the call is issued.
        let attempt =
            inline.and_then(|it| Attempt::small(part, [input, output], engine, it, spins).ok());
        if let Some(Attempt::Done(result)) = attempt {
            return self
                .record(id, part, Entry { index, stamp, sent, result }, output)
                .map(|()| None);
        }
        channel.issued += usize::from(attempt.is_some());
        let (buffers, attempt) =
            (operands.take_buffers(&engine.resources)?, attempt.unwrap_or(Attempt::None));
        let ticket = engine.resources.tickets.issue();
        channel.calls.push_back(Call { index, stamp, part: *part, buffers, sent, ticket, attempt });
        self.advance(engine);
        Ok(Some(Ticket(ticket)))
    }

    /// Answers a call of the prologue from this member's own log.
    fn recall(
        &mut self,
        id: u64,
        index: u64,
        stamp: Stamp,
        part: &Part,
        output: &mut [u8],
    ) -> Result<(), Error> {
        let entry = match self.log.track(id).prologue.get(index as usize) {
            Some(entry) if entry.stamp == stamp => entry.clone(),
            other => return Err(differs(&call_name(id, index), stamp, other.map(|it| it.stamp))),
        };
        self.check_root(id, part, &entry, output)?;
        self.deliver(id, part, &entry, output)
    }

    /// The application has dropped a channel. Its track stays until a checkpoint has passed it.
    pub(super) fn let_go(&mut self, id: u64) {
        let region = self.region();
        let Some(channel) = self.channels.get_mut(&id) else { return };
        let track = self.log.track(id);
        channel.held = false;
        if id != ROOT {
            track.closed.get_or_insert((region, channel.next.max(track.done)));
            track.keeps = 0;
        }
    }
}
