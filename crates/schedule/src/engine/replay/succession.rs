//! Who has which rank, from one generation to the next, until all have finished.
//!
//! All processes, spares included, are in a *council*: a group that carries none of the
//! application's data. In each generation it fills the seats, waits for newcomers to load their
//! checkpoints, and then holds rounds on which regions can go and whether all have closed.

use std::mem;

use verbcast_fabric::Address;

use super::Course;
use super::Job;
use super::channel::{Channel, is_setback};
use super::log::{Log, ROOT};
use super::merge::{Merge, outcome};
use crate::engine::{Engine, Error, Generation, GroupId, Outcome};
use crate::plan::{Hosts, Rank};

/// After this many generations without a completed call, another is not going to help.
const MAX_SETBACKS: u32 = 64;

pub(super) enum Phase {
    /// Waiting for the owner to bring a list.
    Vacant,
    Forming,
    /// Merges whether anyone knows that all have closed, and each process's seat plus one.
    Seating(Merge),
    /// The application of a newcomer may yet load a checkpoint.
    Loading,
    /// Merges the stable region, the run's number, a proposal for it, and the hosts.
    Agreeing(Merge),
    /// A round merges the complement of the durable region, and whether anyone has yet to close.
    Running(Option<Merge>),
    /// This member knows that all have closed, and waits until all know.
    Parting(Merge),
    Over(Error),
}

impl Job {
    pub(super) fn advance(&mut self, engine: &mut Engine) {
        loop {
            match self.step(engine) {
                Ok(Some(next)) => self.phase = next,
                Ok(None) => return,
                Err(error) => self.set_back(error, engine),
            }
            self.moved = true;
        }
    }

    /// The next phase, if this one is over.
    fn step(&mut self, engine: &mut Engine) -> Result<Option<Phase>, Error> {
        let Some(council) = self.council else { return Ok(None) };
        let merged = match &mut self.phase {
            Phase::Vacant | Phase::Over(_) => return Ok(None),
            Phase::Forming => return self.form(council, engine),
            Phase::Loading | Phase::Running(None) => None,
            Phase::Seating(merge)
            | Phase::Agreeing(merge)
            | Phase::Running(Some(merge))
            | Phase::Parting(merge) => merge.poll(engine, council, &mut self.ticket)?,
        };
        let is_spare = self.seat.is_none();
        let closes = self.closing.is_some() || is_spare;
        Ok(Some(match (&self.phase, merged) {
            (Phase::Seating(_), Some(words)) if words[0] != 0 => self.part(),
            (Phase::Seating(_), Some(words)) => self.fill_seats(council, &words[1..], engine)?,
            (Phase::Loading, _) if self.course != Course::Fresh || is_spare => {
                let hosts =
                    self.log.hosts.iter().map(|&host| host.into()).chain([0].into_iter().cycle());
                let words = [self.stable, self.log.run, self.proposal].into_iter();
                Phase::Agreeing(Merge::new(words.chain(hosts.take(self.log.size()))))
            }
            (Phase::Agreeing(_), Some(words)) => self.agree(&words, engine)?,
            (Phase::Running(None), _) if closes || self.durable > self.offered => {
                (self.offered, self.has_closed) = (self.durable, closes);
                let durable = if is_spare { u64::MAX } else { self.durable };
                Phase::Running(Some(Merge::new([!durable, (!closes).into()])))
            }
            (Phase::Running(_), Some(words)) if words[1] == 0 => self.part(),
            (Phase::Running(_), Some(words)) => {
                self.trim(!words[0], engine);
                Phase::Running(None)
            }
            (Phase::Parting(_), Some(_)) => {
                self.council.take().into_iter().for_each(|council| engine.renounce(council));
                self.end(Error::Superseded, engine);
                return Ok(None);
            }
            (phase, _) => {
                let runs = matches!(phase, Phase::Running(_));
                engine.check(council)?;
                return if runs { self.work(engine) } else { Ok(()) }.map(|()| None);
            }
        }))
    }

    fn work(&mut self, engine: &mut Engine) -> Result<(), Error> {
        let desk = self.desk();
        desk.map_or(Ok(()), |desk| self.serve(engine, desk))?;
        let mut channels = mem::take(&mut self.channels);
        let ran = channels.iter_mut().try_for_each(|(&id, it)| self.run(id, it, desk, engine));
        self.channels = channels;
        if !self.flushes.is_empty() && self.is_idle() {
            let tickets = &mut engine.resources.tickets;
            self.flushes.drain(..).for_each(|ticket| tickets.finish(ticket, Outcome::default()));
            self.moved = true;
        }
        ran
    }

    pub(super) fn is_idle(&self) -> bool {
        self.channels.values().all(|channel| channel.calls.is_empty())
    }

    /// Starts forming the council from a list, whose first members have the seats.
    pub(super) fn enter(
        &mut self,
        generation: Generation,
        members: &[Address],
        engine: &mut Engine,
    ) -> Result<(), Error> {
        self.name.generation = generation;
        let hosts = Hosts::new(members.iter().take(self.log.size()).map(Address::host));
        self.listed = (0..self.log.size() as u32).map(|seat| hosts.of(Rank(seat))).collect();
        let (meets, patience) = (self.meets, engine.resources.settings.heartbeat_timeout);
        let (council, ticket) =
            engine.join_listeners(self.name, members, self.tuning, |roster| {
                // After a meeting all are here, and one that is not must not keep the others from the next.
                roster.listening = meets;
                roster.joining = roster.joining.map(|it| if meets { it.min(patience) } else { it });
            })?;
        (self.council, self.ticket, self.phase) = (Some(council), Some(ticket), Phase::Forming);
        self.has_closed = false;
        Ok(())
    }

    fn form(&mut self, council: GroupId, engine: &mut Engine) -> Result<Option<Phase>, Error> {
        let Some(formed) = outcome(engine, &mut self.ticket) else { return Ok(None) };
        formed.error.map_or(Ok(()), Err)?;
        self.former.drain(..).for_each(|former| engine.leave(former));
        let (name, rank, members, _) = engine.recovered(council)?;
        let mut words = vec![0; 1 + members.len()];
        words[0] = self.all_closed.into();
        words[1 + rank.index()] = self.seat.map_or(0, |seat| u64::from(seat.0) + 1);
        self.name = name;
        Ok(Some(Phase::Seating(Merge::new(words))))
    }

    /// Gives the vacant seats to the spares, in order.
    fn fill_seats(
        &mut self,
        council: GroupId,
        seats: &[u64],
        engine: &mut Engine,
    ) -> Result<Phase, Error> {
        let (_, me, members, _) = engine.recovered(council)?;
        let mut holders = vec![None; self.log.size()];
        for (member, seat) in seats.iter().enumerate() {
            holders
                .get_mut(seat.wrapping_sub(1) as usize)
                .into_iter()
                .for_each(|it| *it = Some(member));
        }
        let mut spares = (0..seats.len()).filter(|&member| seats[member] == 0);
        holders.iter_mut().for_each(|holder| *holder = holder.or_else(|| spares.next()));
        if let Some(rank) = holders.iter().position(Option::is_none) {
            if !self.meets {
                return Err(Error::Replay(format!(
                    "rank {rank} has failed, and no spare is left to take its place; start the job \
                     again from its checkpoints"
                )));
            }
            self.council.take().into_iter().for_each(|council| engine.renounce(council));
            return Ok(Phase::Vacant);
        }
        self.addresses = holders.iter().flatten().map(|&member| members[member].clone()).collect();
        if let Some(seat) = holders.iter().position(|&holder| holder == Some(me.index()))
            && let Some(ticket) = self.seating.take()
        {
            self.seat = Some(Rank(seat as u32));
            self.adopt(Log::new(Rank(seat as u32), holders.len()));
            engine.resources.tickets.finish(ticket, Outcome::default());
        }
        Ok(Phase::Loading)
    }

    /// Begins with `log`, before any call.
    pub(super) fn adopt(&mut self, log: Log) {
        let channel = |(&id, track)| (id, Channel::new(track, log.rank, self.tuning));
        self.channels = log.tracks.iter().map(channel).collect();
        self.channels.entry(ROOT).and_modify(|root| root.held = true);
        self.log = log;
    }

    fn agree(&mut self, words: &[u64], engine: &mut Engine) -> Result<Phase, Error> {
        let (&[stable, run, proposal], hosts) = words.split_first_chunk().expect("it gave as many");
        if self.log.run != 0 && self.log.run != run {
            return Err(Error::Replay(
                "the members' logs are of different runs; remove the checkpoints of the earlier one".into(),
            ));
        }
        (self.log.run, self.log.hosts) = match run {
            0 => (proposal, self.listed.clone()),
            _ => (run, hosts.iter().map(|&host| host as u32).collect()),
        };
        self.trim(stable, engine);
        self.offered = self.stable;
        Ok(Phase::Running(None))
    }

    /// Lets go of what came before region `stable`, at whose start all members have a checkpoint.
    fn trim(&mut self, stable: u64, engine: &mut Engine) {
        self.stable = self.stable.max(stable);
        self.log.trim(self.stable);
        self.channels.retain(|id, channel| {
            let track = &self.log.tracks[id];
            let is_over = track.closed.is_some_and(|(region, _)| region < Some(self.stable));
            if track.born.is_none() || !is_over || !channel.calls.is_empty() {
                return true;
            }
            channel.interrupt(&Error::Superseded, engine);
            self.log.tracks.remove(id);
            false
        });
    }

    fn part(&mut self) -> Phase {
        self.all_closed = true;
        Phase::Parting(Merge::new([0]))
    }

    /// Ends this generation, and goes for the next if that can help.
    pub(super) fn set_back(&mut self, error: Error, engine: &mut Engine) {
        let formed = !matches!(self.phase, Phase::Forming);
        let is_outvoted = matches!(error, Error::NoMajority { .. } | Error::Expelled);
        if !(is_setback(&error) || is_outvoted) || self.setbacks == MAX_SETBACKS {
            return self.end(error, engine);
        }
        engine.resources.events.set_back(self.name, &error);
        if matches!(self.phase, Phase::Running(_)) {
            self.stats.recoveries += 1;
        }
        self.setbacks += u32::from(!(matches!(self.phase, Phase::Running(_)) && self.is_idle()));
        self.ticket.take().into_iter().for_each(|ticket| engine.abandon(ticket));
        self.questions.clear();
        self.channels.values_mut().for_each(|it| it.interrupt(&Error::Superseded, engine));
        let Some(council) = self.council.take() else { return };
        // Those that have closed must hear if another has seen that all have, and needs nobody.
        let shrunk = match formed && (self.has_closed || !self.meets) {
            true => engine.shrink(council),
            false => Err(error),
        };
        if let Ok((next, ticket)) = shrunk {
            self.former.push(council);
            (self.council, self.ticket, self.phase) = (Some(next), Some(ticket), Phase::Forming);
            return;
        }
        // A list that has not formed stays, to tell those who come late that it has failed.
        match formed || !self.former.is_empty() && self.has_closed {
            true => self
                .former
                .drain(..)
                .chain([council])
                .for_each(|it| engine.quit(it, &Error::Superseded)),
            false => self.former.push(council),
        }
        self.phase = Phase::Vacant;
        if let Err(error) = shrunk
            && (self.all_closed || !self.meets)
        {
            self.end(error, engine);
        }
    }

    /// Ends the job here, and tells the others why. Once all have closed, that is no failure.
    pub(super) fn end(&mut self, error: Error, engine: &mut Engine) {
        self.ticket.take().into_iter().for_each(|ticket| engine.abandon(ticket));
        let councils = self.council.take().into_iter().chain(self.former.drain(..));
        councils.for_each(|council| engine.quit(council, &error));
        self.channels.values_mut().for_each(|channel| channel.interrupt(&error, engine));
        let failure = (!self.all_closed).then_some(error);
        let error = failure
            .clone()
            .unwrap_or_else(|| Error::Invalid("the logged group has been closed".into()));
        let calls = self.channels.values_mut().flat_map(|channel| channel.calls.drain(..));
        calls.for_each(|call| call.fail(error.clone(), engine));
        let flushes = self.flushes.drain(..).map(|ticket| (ticket, Some(error.clone())));
        let seating = self.seating.take().map(|it| (it, failure.clone().or(Some(Error::Alone))));
        for (ticket, error) in
            flushes.chain(seating).chain(self.closing.take().map(|it| (it, failure)))
        {
            engine.resources.tickets.finish(ticket, Outcome { error, ..Outcome::default() });
        }
        (self.phase, self.moved) = (Phase::Over(error), true);
    }
}
