//! The rendezvous as rank 0 runs it.

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use verbcast_fabric::{self as fabric, Endpoint};

use super::line::{Letter, Line};
use super::roll::{Refusal, Roll};
use super::{LINGER, Meeting, Met, Reply, Request, after, sleep};
use crate::{Address, Cause, Error, Generation, Rank};

/// The most refused connections that a message lists.
const MAX_REFUSALS: usize = 4;

struct Caller {
    line: Line,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// It has proved the key, and not said who it is.
    New,
    Seated(Rank),
    HasList(Rank),
    /// It has been sent an error, and hangs up once it has read that.
    Told,
}

struct Chair<'a> {
    meeting: &'a Meeting,
    // Dropped before the callers' links, so that nobody comes back while it listens.
    endpoint: Endpoint,
    callers: Vec<Caller>,
    roll: Roll,
    /// The earliest at which a member's patience ends.
    deadline: Instant,
    last_stranger: Option<String>,
}

impl Meeting {
    pub(super) fn chair(&self, endpoint: Endpoint) -> Result<Met, Error> {
        let mut chair = Chair {
            meeting: self,
            endpoint,
            callers: Vec::new(),
            roll: Roll::new(self.arrival()),
            deadline: after(self.timeout),
            last_stranger: None,
        };
        let members = chair.run().inspect_err(|error| chair.announce(error))?;
        drop(chair.endpoint);
        // Half of the range is left for the generations that follow from it.
        let generation = Generation(RandomState::new().hash_one(&members) >> 1);
        let go = Letter::new(&Reply::Go(generation));
        let listed = chair.callers.iter_mut().filter(|it| matches!(it.stage, Stage::HasList(_)));
        listed.for_each(|caller| caller.line.send(go.clone()));
        Ok((generation, members))
    }
}

impl Chair<'_> {
    fn run(&mut self) -> Result<Vec<Address>, Error> {
        let timeout = self.meeting.timeout;
        self.meeting.check_files()?;
        let members = loop {
            self.listen()?;
            match self.roll.list() {
                Some(members) => break members,
                None if sleep(&self.endpoint, self.deadline) => {}
                None => return Err(self.absence()),
            }
        };
        let list = Letter::new(&Reply::List(members.clone()));
        let seated = self.callers.iter_mut().filter(|it| matches!(it.stage, Stage::Seated(_)));
        seated.for_each(|caller| caller.line.send(list.clone()));
        let deadline = after(timeout.max(LINGER));
        loop {
            self.listen()?;
            let lagging = self.callers.iter().find_map(|caller| match caller.stage {
                Stage::Seated(rank) => Some(rank),
                _ => None,
            });
            match lagging {
                None => return Ok(members),
                Some(_) if sleep(&self.endpoint, deadline) => {}
                Some(rank) => {
                    let reason = "it has stopped answering at the rendezvous".into();
                    return Err(Error::Unreachable { rank, reason });
                }
            }
        }
    }

    /// Takes in all that has come. Returns the first thing that keeps the job from starting.
    fn listen(&mut self) -> Result<(), Error> {
        while let Some((_, outcome)) = self.endpoint.outcome() {
            let caller = outcome.map(|link| Caller { line: Line::new(link), stage: Stage::New });
            self.callers.extend(caller);
        }
        let (mut callers, mut verdict) = (std::mem::take(&mut self.callers), None);
        callers.retain_mut(|caller| {
            let Err(error) = self.hear(caller, &mut verdict) else { return true };
            if let Stage::Seated(rank) | Stage::HasList(rank) = caller.stage {
                verdict.get_or_insert(Error::Failed { rank, cause: Cause::from(&error) });
            }
            false
        });
        self.callers = callers;
        verdict.map_or(Ok(()), Err)
    }

    /// Fails once the caller's line is of no more use.
    fn hear(
        &mut self,
        caller: &mut Caller,
        verdict: &mut Option<Error>,
    ) -> Result<(), fabric::Error> {
        while let Some(request) = caller.line.poll()? {
            match (caller.stage, request) {
                (Stage::New, Request::Arrive(arrival, patience)) => {
                    let (rank, job) = (arrival.rank, arrival.job.clone());
                    match self.roll.admit(arrival) {
                        Ok(()) => self.deadline = self.deadline.min(after(patience)),
                        Err(Refusal::Fatal(error)) => _ = verdict.get_or_insert(error),
                        Err(Refusal::Stranger(error)) => {
                            self.last_stranger =
                                Some(format!("rank {rank} of another job, {job:?}"));
                            caller.tell(Letter::new(&Reply::Failed(error)));
                            continue;
                        }
                    }
                    caller.stage = Stage::Seated(rank);
                }
                (Stage::Seated(rank), Request::HasList) => caller.stage = Stage::HasList(rank),
                (Stage::Told, _) => {}
                _ => {
                    return Err(fabric::Error::Protocol(
                        "a message of the rendezvous is out of turn",
                    ));
                }
            }
        }
        Ok(())
    }

    fn absence(&self) -> Error {
        let Meeting { place, size, .. } = self.meeting;
        let (rank, ranks) = self.roll.missing().unwrap_or((Rank(0), String::new()));
        let mut reason = format!(
            "{ranks} did not come to the rendezvous {place} within the join timeout, in a job of {size}"
        );
        if let Some(stranger) = &self.last_stranger {
            reason += &format!("; rank 0 turned away {stranger}");
        }
        // A member with the wrong key or version never gets to say its rank.
        for refusal in self.endpoint.refusals().iter().rev().take(MAX_REFUSALS) {
            reason += &format!("; {refusal}");
        }
        Error::Unreachable { rank, reason }
    }

    /// Tells all members why the job cannot start, and for a moment also those who come late.
    fn announce(&mut self, error: &Error) {
        let (letter, deadline) = (Letter::new(&Reply::Failed(error.clone())), after(LINGER));
        let last_call = self.deadline.min(deadline);
        loop {
            // The first failure is the one that all are told.
            let _ = self.listen();
            let untold = |it: &&mut Caller| !matches!(it.stage, Stage::New | Stage::Told);
            self.callers.iter_mut().filter(untold).for_each(|caller| caller.tell(letter.clone()));
            let all_came = self.roll.missing().is_none();
            let stays = !self.callers.is_empty();
            if (all_came && !stays)
                || !sleep(&self.endpoint, if stays { deadline } else { last_call })
            {
                return;
            }
        }
    }
}

impl Caller {
    fn tell(&mut self, error: Letter) {
        self.line.send(error);
        self.stage = Stage::Told;
    }
}
