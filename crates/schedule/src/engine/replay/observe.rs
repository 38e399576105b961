//! What can be asked about any group, answered for a logged one from its present generation.

use verbcast_fabric::{Link, Route};

use super::Job;
use super::call::Attempt;
use super::channel::Channel;
use crate::engine::{
    Engine, Error, GroupId, GroupName, MemberStatistics, Planner, Statistics, Ticket, Waiting,
};
use crate::plan::Rank;

impl Engine {
    fn logged(&self, id: GroupId) -> Option<(&Job, &Channel)> {
        let job = self.jobs.iter().find(|job| job.key == id.index)?;
        Some((job, job.channels.get(&id.serial)?))
    }

    pub(in crate::engine) fn logged_name(&self, id: GroupId) -> Option<GroupName> {
        Some(self.logged(id)?.0.name_of(id.serial))
    }

    pub(in crate::engine) fn logged_planner(&self, id: GroupId) -> Result<&Planner, Error> {
        Ok(&self.logged(id).ok_or_else(|| id.refusal())?.1.planner)
    }

    pub(in crate::engine) fn logged_route(&self, id: GroupId, rank: Rank) -> Option<&Route> {
        let (job, channel) = self.logged(id)?;
        let address = &job.addresses[channel.seats.get(rank.index())?.index()];
        self.peers.link(self.peers.find(address)?).map(Link::route)
    }

    /// Between two generations all counters are zero.
    pub(in crate::engine) fn logged_statistics(
        &mut self,
        id: GroupId,
    ) -> Result<Statistics, Error> {
        let (job, channel) = self.logged(id).ok_or_else(|| id.refusal())?;
        let (group, rank, size) = (job.name_of(id.serial), channel.rank, channel.seats.len());
        if let Some(open) = channel.open_group() {
            return Ok(Statistics { group, ..self.statistics(open)? });
        }
        let members = (0..size as u32).map(Rank).filter(|&other| other != rank).map(|rank| {
            let (fabric, sent, received, waited, waited_for_credit) = Default::default();
            MemberStatistics { rank, fabric, sent, received, waited, waited_for_credit }
        });
        Ok(Statistics { group, rank, members: members.collect() })
    }

    /// What a logged call waits for, if `ticket` is that of one.
    pub(in crate::engine) fn logged_waiting(&self, ticket: &Ticket) -> Option<Waiting> {
        let mut channels =
            self.jobs.iter().flat_map(|job| job.channels.iter().map(move |it| (job, it)));
        channels.find_map(|(job, (&id, channel))| {
            let call = channel.calls.iter().find(|call| call.ticket == ticket.0)?;
            let (operation, ranks) = match &channel.calls[0].attempt {
                Attempt::Live(Some(live)) if channel.open_group().is_some() => {
                    (call.stamp.to_string(), self.waiting(live).ranks)
                }
                _ => {
                    (format!("{}, which waits for a recovery or a replay,", call.stamp), Vec::new())
                }
            };
            Some(Waiting { group: Some(job.name_of(id)), operation, ranks })
        })
    }
}

impl Job {
    fn name_of(&self, track: u64) -> GroupName {
        GroupName { id: if track == super::ROOT { self.name.id } else { track }, ..self.name }
    }
}
