//! Starting a job: where a launcher has placed this process, the key, and the rendezvous.

#[cfg(feature = "fuzzing")]
pub mod fuzzing;
pub(crate) mod key_file;
mod launchers;
mod place;
mod placement;
mod private;
mod rendezvous;

use std::env;

use verbcast_fabric::Endpoint;

use placement::{Job, Site};
pub use placement::{Launcher, Placement};
pub(crate) use rendezvous::Meeting;

use crate::builder::default_listen;
use crate::{Address, Error, Group, Key, Node, NodeBuilder, Rank};

/// The ID of the group of all members, which leaves the small numbers to the application.
pub(crate) const JOB_GROUP: u64 = u64::MAX;

/// An environment variable without the spaces around it. An empty one counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    let text = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!text.is_empty()).then_some(text)
}

impl NodeBuilder {
    /// Where this process stands in a job, or `None` if nothing places it.
    ///
    /// The settings [`rank`](Self::rank) and [`size`](Self::size) go before the variables of any
    /// [`Launcher`]. Among launchers, one that runs inside another goes first.
    pub fn placement(&self) -> Result<Option<Placement>, Error> {
        Ok(Job::find(&self.clone().with_variables()?, &variable)?.map(|job| job.placement))
    }

    /// Starts a node, meets the job's other members, and joins them all in one group, whose ID is
    /// `u64::MAX`. A process without a [placement](Self::placement) is a job of one member.
    ///
    /// Members may start in any order, within the [`join_timeout`](Self::join_timeout). A job on
    /// one host needs no key, and listens on the loopback interface only.
    pub fn join_job(self) -> Result<Group, Error> {
        let this = self.with_variables()?;
        let (settings, tuning) = this.settings()?;
        let (endpoint, _, members) = this.meet()?;
        Node::start(endpoint, settings, tuning)?.join(JOB_GROUP, 0, &members)
    }

    /// Like [`join_job`](Self::join_job), without a node: gives an [endpoint](Self::endpoint), this
    /// member's rank, and the addresses of all members' endpoints by rank.
    pub fn meet(self) -> Result<(Endpoint, Rank, Vec<Address>), Error> {
        let (endpoint, meeting) = self.prepare()?;
        let (rank, members) = match meeting {
            Some(meeting) => (meeting.rank, meeting.hold()?),
            None => (Rank(0), vec![endpoint.address().clone()]),
        };
        Ok((endpoint, rank, members))
    }

    /// This member's endpoint, and the meeting of its job unless it is alone.
    pub(crate) fn prepare(self) -> Result<(Endpoint, Option<Meeting>), Error> {
        let mut this = self.with_variables()?;
        let (settings, _) = this.settings()?;
        let key = this.find_key()?;
        let job = Job::find(&this, &variable)?.filter(|job| job.placement.size > 1);
        let Some(Job { placement: Placement { rank, size, local_rank, .. }, name, site }) = job
        else {
            let endpoint = this.key(key.map_or_else(Key::generate, Ok)?).bind(&settings)?;
            return Ok((endpoint, None));
        };
        let ports = this.ports.take().unwrap_or_default();
        let place = match site {
            Site::Set(place) => place,
            Site::Known(place) => place::within(place?, &ports)?,
            Site::Pmi(server) => place::within(server.ask(rank, settings.join_timeout)?, &ports)?,
        };
        let key = match key {
            Some(key) => key,
            None if place.is_loopback() => key_file::local_key()?,
            None => return Err(key_file::no_key()),
        };
        if place.is_loopback() {
            this.host_name = None;
        }
        this.listen.get_or_insert(default_listen(!place.is_loopback()));
        this.local_rank.get_or_insert(local_rank.unwrap_or(rank.index()));
        let endpoint =
            this.key(key.clone()).ports(place::beside(&place, ports)?).bind(&settings)?;
        let (address, timeout) = (endpoint.address().clone(), settings.join_timeout);
        Ok((endpoint, Some(Meeting { place, key, job: name, rank, size, address, timeout })))
    }
}

impl Group {
    /// The group of all members of this process's job: [`NodeBuilder::join_job`], with every
    /// setting taken from the environment.
    ///
    /// ```
    /// let group = verbcast::Group::from_env()?;
    /// println!("rank {} of {}", group.rank(), group.size());
    /// group.close()?;
    /// # Ok::<(), verbcast::Error>(())
    /// ```
    pub fn from_env() -> Result<Self, Error> {
        Node::builder().join_job()
    }
}
