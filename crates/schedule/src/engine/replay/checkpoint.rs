//! Regions, and the checkpoints at their starts.

use super::log::{Log, Region};
use super::{Job, call_name};
use crate::engine::{Engine, Error, GroupId, Ticket};

fn invalid<T>(reason: impl Into<String>) -> Result<T, Error> {
    Err(Error::Invalid(reason.into()))
}

/// How far the application has come.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Course {
    /// It can still load a checkpoint.
    Fresh,
    /// It is in the prologue of a checkpoint's log.
    Resuming,
    Begun,
}

impl Course {
    /// Returns whether it was fresh.
    pub(super) fn begin(&mut self) -> bool {
        let was_fresh = *self == Self::Fresh;
        if was_fresh {
            *self = Self::Begun;
        }
        was_fresh
    }
}

impl Engine {
    /// Begins the region `label` of a logged group.
    pub fn begin_region(&mut self, id: GroupId, label: u64) -> Result<(), Error> {
        self.with_job(id, |job, engine| {
            job.check()?;
            if job.course == Course::Resuming {
                job.leap(label).inspect_err(|error| job.end(error.clone(), engine))?;
            } else if let Some(last) = job.log.region.filter(|&last| last >= label) {
                return invalid(format!("region {label} follows region {last}; labels must grow"));
            }
            (job.log.region, job.called) = (Some(label), false);
            if job.course.begin() {
                job.advance(engine);
            }
            Ok(())
        })
    }

    /// Goes on from a checkpoint's log, which answers the prologue. The first region must then be its.
    pub fn resume_log(&mut self, id: GroupId, log: Log) -> Result<(), Error> {
        self.with_job(id, |job, engine| {
            job.check()?;
            let [own, other] =
                [&job.log, &log].map(|it| format!("rank {} of {}", it.rank, it.size()));
            if job.course != Course::Fresh {
                return invalid("a log can be resumed only once, before the first call or region");
            } else if own != other {
                return invalid(format!("the log is that of {other}, and this member is {own}"));
            }
            (job.course, job.durable) = (Course::Resuming, log.region());
            job.adopt(log);
            job.advance(engine);
            job.check()
        })
    }

    /// Completes once every call that has been started has, so that a [`snapshot`](Self::snapshot)
    /// can be taken.
    pub fn flush_log(&mut self, id: GroupId) -> Result<Ticket, Error> {
        self.with_job(id, |job, engine| {
            job.check_checkpoint()?;
            let ticket = engine.resources.tickets.issue();
            job.flushes.push(ticket);
            job.advance(engine);
            Ok(Ticket(ticket))
        })
    }

    /// The log, at the start of the present region.
    pub fn snapshot(&mut self, id: GroupId) -> Result<Log, Error> {
        self.with_job(id, |job, _| match job.check_checkpoint()? {
            () if job.is_idle() && job.log.run != 0 => Ok(job.log.clone()),
            () => invalid("a snapshot must follow a flush"),
        })
    }

    /// Says that the checkpoint at the start of region `label` is durable. Earlier regions go once
    /// all members have said so.
    pub fn confirm_checkpoint(&mut self, id: GroupId, label: u64) -> Result<(), Error> {
        self.with_job(id, |job, engine| {
            job.durable = job.durable.max(label);
            job.advance(engine);
            Ok(())
        })
    }

    /// Makes every checkpoint keep the last `count` results of a logged group.
    pub fn keep_results(&mut self, id: GroupId, count: usize) -> Result<(), Error> {
        self.with_job(id, |job, _| {
            job.channel(id.serial)?;
            job.log.track(id.serial).keeps = count;
            Ok(())
        })
    }

    /// Once after a logged group has leapt to a checkpoint: how many calls it had made by then, and
    /// the [kept](Self::keep_results) results, oldest first.
    pub fn take_leap(&mut self, id: GroupId) -> Option<(u64, Vec<Vec<u8>>)> {
        let job = self.jobs.iter_mut().find(|job| job.key == id.index)?;
        let (channel, track) = (job.channels.get_mut(&id.serial)?, &job.log.tracks[&id.serial]);
        std::mem::take(&mut channel.leapt).then(|| {
            let kept = track.all().skip(track.all().count().saturating_sub(track.keeps));
            (track.done, kept.map(|entry| entry.result.to_vec()).collect())
        })
    }
}

impl Job {
    pub(super) fn region(&self) -> Region {
        self.log.region.filter(|_| self.course != Course::Resuming)
    }

    /// Ends the prologue of a resumed log.
    fn leap(&mut self, label: u64) -> Result<(), Error> {
        if label != self.log.region() {
            return Err(Error::Replay(format!(
                "the first region is {label}, and the checkpoint was made at the start of region \
                 {}; begin with the label that `resume` returns",
                self.log.region()
            )));
        }
        for (&id, channel) in &mut self.channels {
            let track = &self.log.tracks[&id];
            if let Some(missed) = track.prologue.get(channel.next as usize) {
                return Err(Error::Replay(format!(
                    "{} differs from the log: it has not been made, and the log has {}; a \
                     replacement must make the calls that the member made",
                    call_name(id, missed.index),
                    missed.stamp
                )));
            }
            (channel.next, channel.leapt) = (track.done, true);
        }
        self.course = Course::Begun;
        Ok(())
    }

    fn check_checkpoint(&self) -> Result<(), Error> {
        self.check()?;
        if self.region().is_none() || self.called {
            invalid("a checkpoint must follow `region`, with no call between them")
        } else if self.log.tracks.values().any(|it| it.born.is_some() && it.closed.is_none()) {
            invalid(
                "a mailbox, lagged allreduce or part of the group that lives through a checkpoint \
                 must be made before the first region",
            )
        } else if self.log.has_lost_prologue {
            invalid("the calls before the first region do not fit the log; raise VERBCAST_LOG_SIZE")
        } else {
            Ok(())
        }
    }
}
