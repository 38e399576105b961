//! Logged groups: only the member that failed redoes its work.
//!
//! The application names a logged group by an ID that outlasts its generations. Each call gets an
//! index, and ends in an entry of this member's [`Log`]. After a failure the calls that some member
//! has completed are answered from the logs, and the others run again, so the application sees only
//! a delay. Such an ID names no ordinary group, so calls reach this module by the branch that refuses
//! a stale ID, and cost those of other groups nothing.

mod call;
mod channel;
mod checkpoint;
mod log;
mod merge;
mod observe;
mod part;
mod pull;
mod refold;
mod start;
mod store;
mod succession;

use std::collections::BTreeMap;
use std::mem;

use channel::Channel;
use checkpoint::Course;
pub use log::{Log, LogEntry};
use log::{ROOT, Stamp};
use pull::Question;
use succession::Phase;
use verbcast_fabric::Address;

use super::group::Roster;
use super::{Engine, Error, Generation, GroupId, GroupName, Ticket, Tuning, group_mut};
use crate::plan::Rank;

/// A group makes fewer calls than this, so that a count of them and a rank fit in a word.
const MAX_CALLS: u64 = 1 << 47;

/// What a logged group has done at this member, its parts and duplicates included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogStatistics {
    /// The size of the log now: its data, and 128 bytes for each entry.
    pub bytes: usize,
    /// The contributions copied into the log, and the results copied out of it.
    pub copied_bytes: u64,
    /// The calls that were answered from logs.
    pub replayed: u64,
    /// How often a failure has interrupted the group.
    pub recoveries: u64,
}

/// Where a logged group finds replacements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replacements {
    /// The last so many of its list are spares.
    Spares(usize),
    /// The owner brings a new list when the group [needs one](Engine::needs_list).
    Lists,
}

/// One process's part in a logged group.
pub(super) struct Job {
    /// The `index` of its IDs, whose `serial` is a track.
    key: usize,
    /// Of the council.
    name: GroupName,
    tuning: Tuning,
    max_bytes: usize,
    /// Whether the owner brings lists.
    meets: bool,
    /// What this process suggests as the run's number.
    proposal: u64,
    /// The hosts of the seats in the last list, whoever has them now. A new run keeps these.
    listed: Vec<u32>,
    phase: Phase,
    council: Option<GroupId>,
    /// Earlier councils, which are needed until the next has formed.
    former: Vec<GroupId>,
    /// The council's call in flight.
    ticket: Option<Ticket>,
    /// This process's rank, unless it is a spare.
    seat: Option<Rank>,
    /// By seat.
    addresses: Vec<Address>,
    log: Log,
    channels: BTreeMap<u64, Channel>,
    questions: Vec<Question>,
    course: Course,
    /// Whether the present region has a call.
    called: bool,
    /// The region of this member's last checkpoint, the one last told to the council, and the
    /// earliest of all members' as far as is known.
    durable: u64,
    offered: u64,
    stable: u64,
    /// The application's tickets: for a seat, for all calls to end, and for all members to close.
    seating: Option<usize>,
    flushes: Vec<usize>,
    closing: Option<usize>,
    /// Whether this process has told the council that it has closed, and whether it knows all have.
    has_closed: bool,
    all_closed: bool,
    /// The generations since the last completed call.
    setbacks: u32,
    moved: bool,
    stats: LogStatistics,
}

fn call_name(track: u64, index: u64) -> String {
    match track {
        ROOT => format!("call {index}"),
        _ => format!("call {index} of group {track}"),
    }
}

fn differs(name: &str, made: Stamp, logged: Option<Stamp>) -> Error {
    let logged = match logged {
        None => "no such call before the first region".into(),
        Some(logged) if logged.to_string() == made.to_string() => {
            "another element type or operator".into()
        }
        Some(logged) => logged.to_string(),
    };
    Error::Replay(format!(
        "{name} differs from the log: it is {made}, and the log has {logged}; a replacement must \
         make the calls that the member made"
    ))
}

impl GroupId {
    /// Whether it names a logged group, or a part or duplicate of one.
    pub fn is_logged(self) -> bool {
        self.index.cast_signed() < 0
    }

    /// Why it names no ordinary group.
    #[cold]
    pub fn refusal(self) -> Error {
        Error::Invalid(match self.is_logged() {
            true => {
                "a logged group has only the built-in collectives, and recovers by itself; for \
                anything else use a group from `Node::join`"
                    .into()
            }
            false => "this member has left the group".into(),
        })
    }
}

impl Job {
    fn check(&self) -> Result<(), Error> {
        if let Phase::Over(error) = &self.phase { Err(error.clone()) } else { Ok(()) }
    }

    fn channel(&mut self, id: u64) -> Result<&mut Channel, Error> {
        let channel = self.channels.get_mut(&id).filter(|channel| channel.held);
        channel.ok_or_else(|| Error::Invalid("this member has left the group".into()))
    }
}

impl Engine {
    /// Starts joining a logged group. The ticket completes once this process has a
    /// [seat](Self::seat), or with [`Error::Alone`] if it is a spare that was never needed. `nonce`
    /// is any number that no other run is likely to have.
    pub fn join_logged(
        &mut self,
        name: GroupName,
        members: &[Address],
        tuning: Tuning,
        replacements: Replacements,
        nonce: u64,
    ) -> Result<(GroupId, Ticket), Error> {
        let rank = self.check_join(name, members, &tuning)?;
        let spares = if let Replacements::Spares(count) = replacements { count } else { 0 };
        let size = members.len().saturating_sub(spares);
        if size == 0 {
            return Err(Error::Invalid(format!(
                "{spares} spares among {} processes leave no member; start more processes, or lower VERBCAST_SPARES",
                members.len()
            )));
        }
        let mut job = Box::new(Job {
            key: !(self.next_serial() as usize),
            name,
            tuning,
            max_bytes: self.resources.settings.log_bytes,
            meets: replacements == Replacements::Lists,
            proposal: nonce | 1,
            listed: Vec::new(),
            phase: Phase::Vacant,
            council: None,
            former: Vec::new(),
            ticket: None,
            seat: (rank.index() < size).then_some(rank),
            addresses: Vec::new(),
            log: Log::new(rank, size),
            channels: BTreeMap::new(),
            questions: Vec::new(),
            course: Course::Fresh,
            called: false,
            durable: 0,
            offered: 0,
            stable: 0,
            seating: None,
            flushes: Vec::new(),
            closing: None,
            has_closed: false,
            all_closed: false,
            setbacks: 0,
            moved: false,
            stats: LogStatistics::default(),
        });
        job.enter(name.generation, members, self)?;
        let (id, ticket) =
            (GroupId { index: job.key, serial: ROOT }, self.resources.tickets.issue());
        job.seating = Some(ticket);
        job.advance(self);
        self.jobs.push(job);
        Ok((id, Ticket(ticket)))
    }

    /// This member's rank in a logged group, and the present members' addresses.
    pub fn seat(&mut self, id: GroupId) -> Result<(Rank, Vec<Address>), Error> {
        self.with_job(id, |job, _| {
            let Channel { rank, seats, .. } = job.channel(id.serial)?;
            let (rank, seats) = (*rank, seats.clone());
            Ok((rank, seats.iter().map(|seat| job.addresses[seat.index()].clone()).collect()))
        })
    }

    /// Whether a logged group waits for a [list](Self::bring_list). It fails once the group has ended.
    pub fn needs_list(&mut self, id: GroupId) -> Result<bool, Error> {
        self.with_job(id, |job, _| job.check().map(|()| matches!(job.phase, Phase::Vacant)))
    }

    /// Gives a logged group the list that it needs, or the reason why there will be none. All
    /// members get the same list, with their old ranks, and a generation far from any earlier one.
    pub fn bring_list(&mut self, id: GroupId, list: Result<(Generation, Vec<Address>), Error>) {
        _ = self.with_job(id, |job, engine| {
            if let Phase::Vacant = job.phase {
                match list.and_then(|(generation, members)| job.enter(generation, &members, engine))
                {
                    Ok(()) => job.advance(engine),
                    Err(error) => job.end(error, engine),
                }
            }
            Ok(())
        });
    }

    /// Says that this member has made its last call. The ticket completes once all have said so;
    /// until then its log answers replacements. In a part or duplicate it gives `None`.
    pub fn close_logged(&mut self, id: GroupId) -> Result<Option<Ticket>, Error> {
        self.with_job(id, |job, engine| {
            if id.serial != ROOT {
                return Ok(None);
            }
            job.check()?;
            if job.closing.is_some() {
                return Err(Error::Invalid("the logged group is being closed already".into()));
            }
            let ticket = engine.resources.tickets.issue();
            job.closing = Some(ticket);
            job.course.begin();
            job.advance(engine);
            Ok(Some(Ticket(ticket)))
        })
    }

    /// The counters of a logged group.
    pub fn log_statistics(&mut self, id: GroupId) -> Result<LogStatistics, Error> {
        self.with_job(id, |job, _| Ok(LogStatistics { bytes: job.log.bytes, ..job.stats }))
    }

    fn with_job<T>(
        &mut self,
        id: GroupId,
        work: impl FnOnce(&mut Job, &mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let at = self.jobs.iter().position(|job| job.key == id.index).ok_or_else(|| {
            Error::Invalid(
                "the group keeps no log; join it with `join_logged_job` or `join_logged`".into(),
            )
        })?;
        let mut job = self.jobs.swap_remove(at);
        let result = work(&mut job, self);
        self.jobs.push(job);
        result
    }

    /// Returns whether anything moved.
    #[inline(never)]
    pub(super) fn advance_jobs(&mut self) -> bool {
        let (mut jobs, mut moved) = (mem::take(&mut self.jobs), false);
        for job in &mut jobs {
            job.advance(self);
            moved |= mem::take(&mut job.moved);
        }
        self.jobs = jobs;
        moved
    }

    /// Without a close, the last handle's going is this member's failure.
    pub(super) fn leave_logged(&mut self, id: GroupId) {
        let is_last = self.with_job(id, |job, engine| {
            job.let_go(id.serial);
            let is_last = !job.channels.values().any(|channel| channel.held);
            if is_last {
                job.end(Error::Superseded, engine)
            } else {
                job.advance(engine)
            }
            Ok(is_last)
        });
        self.jobs.retain(|job| job.key != id.index || is_last != Ok(true));
    }

    /// Joins a group whose members are listening already.
    fn join_listeners(
        &mut self,
        name: GroupName,
        members: &[Address],
        tuning: Tuning,
        adjust: impl FnOnce(&mut Roster),
    ) -> Result<(GroupId, Ticket), Error> {
        let mut group = self.new_group(self.groups.vacant_key(), name, members, tuning, false)?;
        group.roster.listening = true;
        adjust(&mut group.roster);
        Ok(self.start_forming(group, None, false))
    }

    /// Fails a group and leaves it.
    fn quit(&mut self, id: GroupId, error: &Error) {
        if group_mut(&mut self.groups, id).is_ok() {
            self.fail(id.index, error.clone());
            self.renounce(id);
        }
    }
}
