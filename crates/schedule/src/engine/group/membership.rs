//! Joining, leaving and failing.
//!
//! A join greets the overlay's neighbours, waits for their greetings, and ends in a barrier. A
//! failure floods every link of the group. A leave is told only to the members in contact; any
//! other finds out when it needs the leaver.

use std::time::Duration;

use super::{Contact, Group, Life};
use crate::engine::message::{Control, GroupControl, Hello};
use crate::engine::peers::Peers;
use crate::engine::planner::Survey;
use crate::engine::{Cause, Collective, Error, Resources, Tuning};
use crate::plan::{Rank, overlay};

impl Group {
    pub(super) fn greet(
        &mut self,
        peers: &mut Peers,
        resources: &mut Resources,
    ) -> Result<(), Error> {
        for neighbour in overlay(self.roster.len(), self.roster.rank) {
            self.roster.reach(neighbour, peers)?;
        }
        if self.silent_neighbours().next().is_none() {
            let survey = Survey::of(&self.roster, peers, &resources.settings);
            let copy = || resources.pool.copy_of(bytemuck::bytes_of(&survey));
            self.collectives.enqueue(Collective::join(), [copy()?, copy()?], resources);
            self.life = Life::Running;
        }
        Ok(())
    }

    pub(in crate::engine) fn silent_neighbours(&self) -> impl Iterator<Item = Rank> {
        overlay(self.roster.len(), self.roster.rank)
            .filter(|rank| self.roster.members[rank.index()].channel.is_none())
    }

    /// Binds a peer's channel to this group. The error is the answer if that cannot be done:
    /// `Some` to refuse the greeting, `None` to keep it for a later group of this name.
    pub(in crate::engine) fn on_hello(
        &mut self,
        peer: usize,
        channel: u32,
        hello: &Hello,
        peers: &mut Peers,
        resources: &mut Resources,
    ) -> Result<(), Option<Control>> {
        let member =
            self.roster.members.get_mut(hello.rank.index()).filter(|member| member.peer == peer);
        let Some(member) =
            member.filter(|_| hello.digest == self.roster.digest && hello.rank != self.roster.rank)
        else {
            // Attempts to shrink may differ in one generation. At most one of them forms.
            if hello.shrunk.is_some()
                || (self.roster.shrunk.is_some() && self.roster.joining.is_some())
            {
                return Err(None);
            } else if self.roster.joining.is_some() {
                self.fail(self.joins_differ(hello.rank, hello.tuning), peers, resources);
            }
            let differs = Some(self.roster.planner.tuning);
            return Err(Some(Control::Refuse { name: hello.name, differs }));
        };
        if member.channel.is_some() || matches!(member.contact, Contact::Gone(_)) {
            return Err(None);
        }
        member.channel = Some(channel);
        if let Life::Failed(_) = self.life {
            // If the member had not joined yet, the failure made it forget this end's greeting.
            member.contact = Contact::None;
        }
        if self.roster.reach(hello.rank, peers) == Ok(true)
            && let Life::Failed(error) = &self.life
            && let Some(link) = self.roster.sending(hello.rank, peers)
        {
            Control::Group(GroupControl::Fail(error.clone())).send(link, self.roster.channel);
        }
        Ok(())
    }

    /// `rank` has bound its channel to another group, so what comes on it is not for this one.
    pub(in crate::engine) fn on_channel_reused(&mut self, rank: Rank, resources: &mut Resources) {
        // After a failure it may only have gone on to the next attempt, and is not to be suspected.
        if !matches!(self.life, Life::Failed(_)) {
            self.roster.members[rank.index()].channel = None;
            self.lose(rank, Error::Left { rank }, resources);
        }
    }

    fn joins_differ(&self, other: Rank, theirs: Tuning) -> Error {
        let detail = self.roster.planner.tuning.difference(theirs).unwrap_or_else(|| {
            "their member lists differ; give all the same addresses in the same order".into()
        });
        Error::Mismatch { ranks: (self.roster.rank, other), detail }
    }

    pub(in crate::engine) fn on_refusal(
        &mut self,
        from: Rank,
        differs: Option<Tuning>,
        peers: &mut Peers,
        resources: &mut Resources,
    ) {
        match differs {
            Some(theirs) => self.fail(self.joins_differ(from, theirs), peers, resources),
            None => self.lose(from, Error::Left { rank: from }, resources),
        }
    }

    pub(in crate::engine) fn on_control(
        &mut self,
        from: Rank,
        control: GroupControl,
        peers: &mut Peers,
        resources: &mut Resources,
    ) {
        match control {
            GroupControl::Leave => self.lose(from, Error::Left { rank: from }, resources),
            GroupControl::Fail(error) => self.fail(error, peers, resources),
            GroupControl::Pending { sequence, call, suspects } => {
                self.on_waiting(from, sequence, suspects);
                if let Some(call) = call
                    && let Err(error) =
                        self.collectives.on_pending(&self.roster, from, sequence, &call, peers)
                {
                    self.fail(error, peers, resources);
                }
            }
            GroupControl::Report { author, entries } if self.forming.is_some() => {
                if let Err(error) = self.streams.handover.take(author, entries, &self.roster, peers)
                {
                    self.fail(error, peers, resources);
                }
            }
            GroupControl::Report { .. } => {}
            GroupControl::Passed { sequence } => {
                self.roster.members[from.index()].passed = Some(sequence)
            }
        }
    }

    /// The link to `rank` has ended: with a goodbye if `cause` is `None`.
    pub(in crate::engine) fn on_link_down(
        &mut self,
        rank: Rank,
        cause: Option<&Cause>,
        peers: &mut Peers,
        resources: &mut Resources,
    ) {
        let greeting = matches!(self.life, Life::Greeting) && self.roster.shrunk.is_none();
        let member = &mut self.roster.members[rank.index()];
        let heard = member.channel.take().is_some();
        match (&member.contact, cause) {
            (Contact::Gone(_), _) => {}
            // The link may have been to an earlier process at that address.
            _ if greeting && !heard => member.contact = Contact::None,
            (_, None) => self.lose(rank, Error::Left { rank }, resources),
            // The group did not use this link, and can make another.
            (Contact::None, Some(_)) => {}
            // It may have left long ago. If not, its neighbours fail the group.
            (_, Some(Cause::Died)) if !heard => {
                self.lose(rank, Error::Failed { rank, cause: Cause::Died }, resources)
            }
            (_, Some(cause)) => {
                let error = Error::Failed { rank, cause: cause.clone() };
                self.fail(error.clone(), peers, resources);
                self.lose(rank, error, resources);
            }
        }
    }

    /// Records that `rank` is gone. Whatever needs it from now on fails with `error`.
    pub(in crate::engine) fn lose(&mut self, rank: Rank, error: Error, resources: &mut Resources) {
        if !matches!(self.roster.members[rank.index()].contact, Contact::Gone(_)) {
            resources.events.lost(&self.roster, rank, &error);
            // After a failure a member may only have gone on to the next generation.
            if !matches!(self.life, Life::Failed(_)) {
                self.streams.on_gone(&mut self.roster, rank, &error, resources);
            }
            self.roster.members[rank.index()].contact = Contact::Gone(Box::new(error));
            self.roster.gone += 1;
        }
    }

    /// Fails the group for good, and tells every member in contact.
    pub(in crate::engine) fn fail(
        &mut self,
        error: Error,
        peers: &mut Peers,
        resources: &mut Resources,
    ) {
        if matches!(self.life, Life::Failed(_)) {
            return;
        }
        resources.events.failed(&self.roster, &error);
        let news =
            |error: &Error| Control::Group(GroupControl::Fail(error.for_others(self.roster.rank)));
        if !self.roster.tell_all(&news(&error), peers) {
            let brief = Error::System("its reason is too long to send".into());
            self.roster.tell_all(&news(&brief), peers);
        }
        self.life = Life::Failed(error.clone());
        self.collectives.abort(&error, &mut self.roster, peers, resources);
        self.streams.abort(&error, &mut self.roster, peers, resources);
    }

    /// Ends a leave if the group's work is done. The caller then removes the group.
    pub(in crate::engine) fn finish_leaving(
        &mut self,
        peers: &mut Peers,
        resources: &mut Resources,
    ) -> bool {
        if self.leaving.is_none() {
            return false;
        }
        let left = Error::Left { rank: self.roster.rank };
        match self.life {
            Life::Greeting => self.fail(left, peers, resources),
            Life::Running if self.forming.is_some() && self.roster.surveyed => {
                self.fail(left, peers, resources)
            }
            Life::Running if !self.roster.spares.are_idle() => return false,
            Life::Running if self.collectives.is_idle() && self.streams.is_idle(&self.roster) => {
                self.collectives.abort(&left, &mut self.roster, peers, resources);
                self.streams.abort(&left, &mut self.roster, peers, resources);
                self.roster.tell_all(&Control::Group(GroupControl::Leave), peers);
            }
            Life::Running => return false,
            Life::Failed(_) => {}
        }
        true
    }

    /// Lets time pass. Returns whether the group has something to do.
    pub(in crate::engine) fn tick(
        &mut self,
        elapsed: Duration,
        peers: &mut Peers,
        resources: &mut Resources,
    ) -> bool {
        if let Some(left) = &mut self.roster.joining {
            *left = left.saturating_sub(elapsed);
            // Beyond the greetings, only the absent member's neighbours can name it.
            if left.is_zero()
                && let Some(rank) = { self.silent_neighbours().next() }
            {
                self.fail(Error::Failed { rank, cause: Cause::Absent }, peers, resources);
                return true;
            }
        }
        self.roster.spares.tick();
        if let Some(stuck) = &mut self.leaving {
            *stuck += elapsed;
            if *stuck >= resources.settings.heartbeat_timeout {
                self.fail(Error::Left { rank: self.roster.rank }, peers, resources);
                return true;
            }
        }
        self.watch(elapsed, peers);
        self.streams.retry_offers()
    }
}
