//! Logged groups: joining one, its regions and checkpoints, and the thread that meets replacements.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};
use std::{io, thread};

use verbcast_schedule::engine::{Engine, GroupId, Inbox, Replacements, TICK};

use crate::launch::{JOB_GROUP, Meeting};
use crate::node::spawn;
use crate::progress::Progress;
use crate::{
    Address, Error, Generation, Group, GroupName, Handle, Log, LogStatistics, Node, NodeBuilder,
    Rank,
};

impl NodeBuilder {
    /// Like [`join_job`](Self::join_job), for a group that logs its collectives. When a member
    /// dies, the others' calls wait until a replacement has caught up, and then go on.
    ///
    /// A replacement is one of the job's [`spares`](Self::spares). If there are none, it is a new
    /// process with the dead one's rank that makes this call within the
    /// [`join_timeout`](Self::join_timeout). A spare waits here until it is needed, and gets `None`
    /// if the job ends before that. Every member must [`close`](Group::close) the group.
    pub fn join_logged_job(self) -> Result<Option<Group>, Error> {
        let this = self.with_variables()?;
        let (settings, tuning) = this.settings()?;
        let spares = this.spares.unwrap_or_default();
        let (endpoint, meeting) = this.prepare()?;
        let (generation, members) = match &meeting {
            Some(meeting) => {
                meeting.convene_despite(|error| matches!(error, Error::Failed { .. }))?
            }
            None => (Generation(0), vec![endpoint.address().clone()]),
        };
        let node = Node::start(endpoint, settings, tuning)?;
        let name = GroupName { id: JOB_GROUP, generation };
        node.take_seat(name, &members, spares, meeting.filter(|_| spares == 0))
    }
}

impl Node {
    /// Like [`join`](Self::join), for a group that logs its collectives. The last `spares` of the
    /// list wait here until they replace a member, or get `None` when the group has been closed.
    pub fn join_logged(
        &self,
        id: u64,
        members: &[Address],
        spares: usize,
    ) -> Result<Option<Group>, Error> {
        self.take_seat(GroupName { id, generation: Generation(0) }, members, spares, None)
    }

    fn take_seat(
        &self,
        name: GroupName,
        members: &[Address],
        spares: usize,
        meeting: Option<Meeting>,
    ) -> Result<Option<Group>, Error> {
        let (progress, nonce) = (&self.scope.progress, RandomState::new().hash_one(name));
        let source =
            if meeting.is_some() { Replacements::Lists } else { Replacements::Spares(spares) };
        let (id, ticket) = progress
            .with(|engine| engine.join_logged(name, members, self.tuning, source, nonce))?;
        let scope = self.scope.owning(Inbox::Group(id));
        let seating = Handle::running(&scope, name, ticket, |_| Some(()));
        if let Some(meeting) = meeting {
            let progress = Arc::downgrade(progress);
            spawn("verbcast-meet", move || _ = attend(&progress, id, &meeting))?;
        }
        match seating.wait().map_err(Error::from) {
            Err(Error::Alone) => return Ok(None),
            seated => seated?,
        }
        let ((rank, members), node) = (progress.with(|engine| engine.seat(id))?, self.clone());
        Ok(Some(Group {
            scope,
            id,
            name,
            rank,
            members: members.into(),
            node,
            tuning: self.tuning,
        }))
    }
}

/// Brings a logged group each list that it needs, until it ends. It looks once a tick, because a
/// waker would keep the node's background thread at the lock.
fn attend(progress: &Weak<Progress>, id: GroupId, meeting: &Meeting) -> Option<()> {
    loop {
        if progress.upgrade()?.with(|engine| engine.needs_list(id)).ok()? {
            let list = meeting.convene_despite(|_| true).map_err(|error| {
                Error::Replay(format!(
                    "a member has failed, and no replacement has come: {error}; start the job with \
                     `verbcast run --restarts N`, or with spares"
                ))
            });
            progress.upgrade()?.with(|engine| engine.bring_list(id, list));
        }
        thread::sleep(TICK);
    }
}

impl Group {
    /// Begins a region of a logged group's calls, such as an iteration. Labels grow, and all
    /// members give a call the same one. In a group without a log it does nothing.
    ///
    /// The calls before the first region are the *prologue*, which every replacement makes again.
    pub fn region(&self, label: u64) -> Result<(), Error> {
        match self.id.is_logged() {
            true => self.engine(|engine| engine.begin_region(self.id, label)),
            false => Ok(()),
        }
    }

    /// Has `save` write a checkpoint, right after [`region`](Self::region): the application's state,
    /// and the log. It must be durable when `save` returns `Ok`. Once every member has such a
    /// checkpoint, the regions before the earliest of them leave the logs.
    ///
    /// It first waits for the calls that this member has started, and for nothing else.
    pub fn checkpoint(&self, save: impl FnOnce(&Log) -> io::Result<()>) -> Result<(), Error> {
        let ticket = self.engine(|engine| engine.flush_log(self.id))?;
        Handle::running(&self.scope, self.name, ticket, |_| Some(())).wait()?;
        let log = self.engine(|engine| engine.snapshot(self.id))?;
        save(&log)
            .map_err(|error| Error::System(format!("cannot save the checkpoint: {error}")))?;
        self.engine(|engine| engine.confirm_checkpoint(self.id, log.region()))
    }

    /// Goes on from the log of this rank's checkpoint, before any other call. Returns the label of
    /// the region that must follow the prologue.
    pub fn resume(&self, log: Log) -> Result<u64, Error> {
        let label = log.region();
        self.engine(|engine| engine.resume_log(self.id, log)).map(|()| label)
    }

    /// The size and the counters of this member's log.
    pub fn log_statistics(&self) -> Result<LogStatistics, Error> {
        self.engine(|engine| engine.log_statistics(self.id))
    }

    pub(crate) fn engine<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        self.scope.progress.with(work)
    }

    /// Once after a resumed group's first region: its count of calls, and the results that it keeps.
    #[inline]
    pub(crate) fn take_leap(&self) -> Option<(u64, Vec<Vec<u8>>)> {
        self.id.is_logged().then(|| self.engine(|engine| engine.take_leap(self.id)))?
    }

    /// The part of a logged group that has these `ranks`.
    pub(crate) fn logged_part(&self, serial: u64, ranks: &[Rank]) -> Result<Self, Error> {
        let id = self.engine(|engine| engine.split_logged(self.id, serial, ranks))?;
        let (scope, name) =
            (self.scope.owning(Inbox::Group(id)), GroupName { id: serial, ..self.name });
        let (rank, members) = self.engine(|engine| engine.seat(id))?;
        Ok(Self { scope, id, name, rank, members: members.into(), ..self.clone() })
    }

    /// Stays until all members have closed, so that this one's log can answer a replacement.
    pub(crate) fn linger(&self) -> Result<(), Error> {
        if self.id.is_logged()
            && let Some(ticket) = self.engine(|engine| engine.close_logged(self.id))?
        {
            Handle::running(&self.scope, self.name, ticket, |_| Some(())).wait()?;
        }
        Ok(())
    }
}
