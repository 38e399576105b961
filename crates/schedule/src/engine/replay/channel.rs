//! The whole group, or one of its parts or duplicates, through the generations.
//!
//! In each generation its members first agree on the *frontier*: the most calls that any of them
//! has completed. Calls before it are replayed, and the others run in the group.

use std::collections::VecDeque;

use super::call::{Attempt, Call};
use super::log::{Data, Entry, Log, Track};
use super::merge::{Merge, outcome};
use super::part::Part;
use super::{Job, call_name};
use crate::engine::{Cause, Engine, Error, GroupId, Outcome, Planner, Ticket, Tuning};
use crate::plan::{Cost, Hosts, Rank};

/// A word holds a count of calls above a rank.
const RANK_BITS: u32 = 16;

pub(super) struct Channel {
    /// The members' ranks in the whole group, and this member's rank here.
    pub(super) seats: Vec<Rank>,
    pub(super) rank: Rank,
    /// Whether the application has it.
    pub(super) held: bool,
    /// The index of the application's next call.
    pub(super) next: u64,
    /// Whether `next` has leapt to a checkpoint, and the application has yet to hear so.
    pub(super) leapt: bool,
    /// Entries before this one were not in the checkpoint that this process began with.
    pub(super) resumed_from: u64,
    pub(super) calls: VecDeque<Call>,
    /// How many of the first calls have been issued to the group.
    pub(super) issued: usize,
    /// Which of the other members is asked first.
    pub(super) source: usize,
    pub(super) planner: Planner,
    stage: Stage,
    group: Option<GroupId>,
    ticket: Option<Ticket>,
}

/// The first call that a member will never make, having let go, and that member.
type End = (u64, Rank);

enum Stage {
    Idle,
    Joining,
    Surveying(Merge),
    Open { frontier: u64, end: End },
}

impl Channel {
    pub(super) fn new(track: &Track, seat: Rank, tuning: Tuning) -> Self {
        let rank = track.seats.iter().position(|&other| other == seat).expect("it is a member");
        Self {
            seats: track.seats.clone(),
            rank: Rank(rank as u32),
            held: false,
            next: 0,
            leapt: false,
            resumed_from: track.entries.front().map_or(track.done, |first| first.index),
            calls: VecDeque::new(),
            issued: 0,
            source: 0,
            planner: Planner {
                tuning,
                hosts: Hosts::new(&track.seats),
                cost: Cost::default(),
                own: Vec::new(),
            },
            stage: Stage::Idle,
            group: None,
            ticket: None,
        }
    }

    pub(super) fn open_group(&self) -> Option<GroupId> {
        self.group.filter(|_| matches!(self.stage, Stage::Open { .. }))
    }

    /// The group in which call `index` is to run, if it is to run at all.
    pub(super) fn live(&self, index: u64) -> Option<GroupId> {
        let Stage::Open { frontier, end: (end, _) } = self.stage else { return None };
        self.group.filter(|_| (frontier..end).contains(&index))
    }

    /// Ends its generation. Live attempts end soon after.
    pub(super) fn interrupt(&mut self, error: &Error, engine: &mut Engine) {
        self.ticket.take().into_iter().for_each(|ticket| engine.abandon(ticket));
        self.group.take().into_iter().for_each(|group| engine.quit(group, error));
        (self.stage, self.issued) = (Stage::Idle, 0);
    }

    /// Forgets the attempts of an earlier generation. Returns whether all inputs are back.
    fn rewind(&mut self, engine: &mut Engine) -> Result<bool, Error> {
        for call in &mut self.calls {
            call.poll(engine)
                .or_else(|error| if is_setback(&error) { Ok(()) } else { Err(error) })?;
            match call.attempt {
                Attempt::Live(_) => return Ok(false),
                _ => call.attempt = Attempt::None,
            }
        }
        Ok(true)
    }
}

/// Whether a new generation can help.
pub(super) fn is_setback(error: &Error) -> bool {
    match error {
        Error::Failed { cause, .. } => !matches!(cause, Cause::GaveUp(_)),
        Error::Left { .. } | Error::Unreachable { .. } | Error::Superseded | Error::Alone => true,
        _ => false,
    }
}

impl Job {
    /// Takes a channel as far as it goes.
    pub(super) fn run(
        &mut self,
        id: u64,
        channel: &mut Channel,
        desk: Option<GroupId>,
        engine: &mut Engine,
    ) -> Result<(), Error> {
        let Some((frontier, (end, leaver))) = self.open(id, channel, engine)? else {
            return Ok(());
        };
        while let Some(first) = channel.calls.front().map(|call| call.index) {
            while channel.live(first).is_some()
                && let Some(group) = channel.live(first + channel.issued as u64)
                && let Some(call) = channel.calls.get_mut(channel.issued)
            {
                call.issue(engine, group)?;
                (channel.issued, self.moved) = (channel.issued + 1, true);
            }
            channel.calls[0].poll(engine)?;
            match (&channel.calls[0].attempt, desk) {
                (Attempt::Done(_), _) => self.complete(id, channel, first < frontier, engine)?,
                (Attempt::None, Some(desk)) if first < frontier => channel.ask(id, engine, desk)?,
                (Attempt::None, _) if first >= end => {
                    let error = Error::Left { rank: leaver };
                    channel.calls.drain(..).for_each(|call| call.fail(error.clone(), engine));
                }
                _ => return Ok(()),
            }
            self.moved = true;
        }
        // The others still get their answers, since those travel in the whole group.
        if channel.group.is_some() && self.log.track(id).closed.is_some() {
            channel.group.take().into_iter().for_each(|group| engine.leave(group));
        }
        Ok(())
    }

    /// Joins the channel's group of this generation. Gives its frontier and its end once they are known.
    fn open(
        &mut self,
        id: u64,
        channel: &mut Channel,
        engine: &mut Engine,
    ) -> Result<Option<(u64, End)>, Error> {
        loop {
            channel.stage = match (&mut channel.stage, channel.group) {
                (Stage::Open { frontier, end }, _) => return Ok(Some((*frontier, *end))),
                (Stage::Joining, Some(group)) => {
                    let Some(joined) = outcome(engine, &mut channel.ticket) else {
                        return Ok(None);
                    };
                    let Track { done, closed, .. } = *self.log.track(id);
                    match joined.error {
                        // It let go before the last checkpoint, and has forgotten the channel.
                        Some(ref error @ Error::Failed { rank, cause: Cause::Absent }) => {
                            channel.interrupt(error, engine);
                            Stage::Open { frontier: done, end: (done, rank) }
                        }
                        Some(error) => return Err(error),
                        None => {
                            channel.planner = engine.planner(group)?.clone();
                            let end =
                                closed.map(|(_, end)| end << RANK_BITS | u64::from(channel.rank.0));
                            Stage::Surveying(Merge::new([done, !end.unwrap_or(u64::MAX)]))
                        }
                    }
                }
                (Stage::Surveying(merge), Some(group)) => {
                    let Some(words) = merge.poll(engine, group, &mut channel.ticket)? else {
                        return Ok(None);
                    };
                    let end = (!words[1] >> RANK_BITS, Rank((!words[1] as u16).into()));
                    Stage::Open { frontier: words[0], end }
                }
                _ => {
                    if !channel.rewind(engine)? {
                        return Ok(None);
                    }
                    let (group, ticket) = self.join(id, engine)?;
                    (channel.group, channel.ticket) = (Some(group), Some(ticket));
                    Stage::Joining
                }
            };
            self.moved = true;
        }
    }

    fn join(&self, id: u64, engine: &mut Engine) -> Result<(GroupId, Ticket), Error> {
        let (Log { hosts, tracks, .. }, mut name) = (&self.log, self.name);
        let Track { seats, born, .. } = &tracks[&id];
        name.id = name.id.wrapping_add(id ^ 0x9e37_79b9_7f4a_7c15);
        let members: Vec<_> =
            seats.iter().map(|seat| self.addresses[seat.index()].clone()).collect();
        // A member learns of a later channel only when its replay gets there, however long that takes.
        let is_known = self.stable != 0 && *born < Some(self.stable);
        engine.join_listeners(name, &members, self.tuning, |roster| {
            roster.planner.hosts = Hosts::new(seats.iter().map(|seat| hosts[seat.index()]));
            roster.joining = roster.joining.filter(|_| is_known).or(Some(std::time::Duration::MAX));
        })
    }

    /// Hands the first call's result to the application, and logs it.
    fn complete(
        &mut self,
        id: u64,
        channel: &mut Channel,
        replayed: bool,
        engine: &mut Engine,
    ) -> Result<(), Error> {
        let Call { index, stamp, part, buffers, sent, attempt, .. } = &mut channel.calls[0];
        let Attempt::Done(result) = std::mem::replace(attempt, Attempt::None) else {
            return Ok(());
        };
        let entry = Entry { index: *index, stamp: *stamp, sent: std::mem::take(sent), result };
        if replayed {
            self.check_root(id, part, &entry, &buffers[1])?;
        }
        self.record(id, part, entry, &mut buffers[1])?;
        channel.issued = channel.issued.saturating_sub(1);
        if let Some(Call { buffers, ticket, .. }) = channel.calls.pop_front() {
            let outcome = Outcome { buffers: Some(buffers), ..Outcome::default() };
            engine.resources.tickets.finish(ticket, outcome);
        }
        Ok(())
    }

    /// Counts a replayed call. If it is a broadcast from here, its data must be what the others got.
    pub(super) fn check_root(
        &mut self,
        id: u64,
        part: &Part,
        entry: &Entry,
        output: &[u8],
    ) -> Result<(), Error> {
        self.stats.replayed += 1;
        if part.collective.starts_full(part.rank) && *entry.result != *output {
            return Err(Error::Replay(format!(
                "{}, {}, differs from the log in its data; a replacement must compute what the \
                 member did",
                call_name(id, entry.index),
                entry.stamp
            )));
        }
        Ok(())
    }

    pub(super) fn deliver(
        &mut self,
        id: u64,
        part: &Part,
        entry: &Entry,
        output: &mut [u8],
    ) -> Result<(), Error> {
        let copied = part.deliver(&entry.result, output).ok_or_else(|| {
            Error::Replay(format!("the log's data do not fit {}", call_name(id, entry.index)))
        })?;
        self.stats.copied_bytes += (copied + entry.sent.len()) as u64;
        Ok(())
    }

    pub(super) fn record(
        &mut self,
        id: u64,
        part: &Part,
        mut entry: Entry,
        output: &mut [u8],
    ) -> Result<(), Error> {
        self.deliver(id, part, &entry, output)?;
        // A replacement with a checkpoint answers the prologue from its own log.
        if !part.is_shared() && entry.stamp.region.is_some() {
            entry.result = Data::default();
        }
        self.log.record(id, entry, self.max_bytes);
        self.setbacks = 0;
        Ok(())
    }
}
