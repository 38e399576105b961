//! The rendezvous, where the members of a job learn each other's addresses.
//!
//! Rank 0 listens on an endpoint of its own, which proves the key, agrees on the version and copes
//! with junk. Each other member says who it is, and gets the list or an error. Once all have the
//! list, rank 0 stops listening and only then lets them go, so none can come to the next meeting
//! while this one is still open.

mod attend;
mod chair;
pub(super) mod line;
pub(super) mod roll;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use verbcast_fabric::{Config, Endpoint};
use verbcast_schedule::engine::TICK;

use super::place;
use crate::{Address, Error, Fabric, Generation, Key, Rank};

/// How long rank 0 stays after a failure, to tell those who are still on their way.
const LINGER: Duration = Duration::from_secs(2);
/// The files that rank 0 needs besides one for each member.
const SPARE_FILES: u64 = 64;
/// The longest wait; a longer timeout could overflow the clock.
const FOREVER: Duration = Duration::from_secs(1 << 32);

/// A generation for a group of the members, and their addresses by rank.
type Met = (Generation, Vec<Address>);

/// One member's part in a rendezvous.
#[derive(Clone)]
pub(crate) struct Meeting {
    pub(super) place: Address,
    pub(super) key: Key,
    pub(super) job: String,
    pub(super) rank: Rank,
    pub(super) size: usize,
    /// What goes into the list for this member.
    pub(super) address: Address,
    pub(super) timeout: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Arrival {
    pub(super) job: String,
    pub(super) rank: Rank,
    pub(super) size: usize,
    pub(super) address: Address,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// With how much longer the member will wait.
    Arrive(Arrival, Duration),
    HasList,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    List(Vec<Address>),
    /// With a generation that no other meeting has.
    Go(Generation),
    Failed(Error),
}

impl Meeting {
    /// Returns all members' addresses, by rank.
    pub(super) fn hold(&self) -> Result<Vec<Address>, Error> {
        Ok(self.convene()?.1)
    }

    /// Meets again after each error that `passes`, while there is time. So a member that dies at
    /// the rendezvous can be replaced there.
    pub(crate) fn convene_despite(&self, passes: fn(&Error) -> bool) -> Result<Met, Error> {
        let deadline = after(self.timeout);
        let mut meeting = self.clone();
        loop {
            match meeting.convene() {
                // So near the end, another attempt would only hide who is missing.
                Err(error) if passes(&error) && until(deadline) > self.timeout / 4 => {
                    std::thread::sleep(TICK);
                    meeting.timeout = until(deadline);
                }
                met => return met,
            }
        }
    }

    fn convene(&self) -> Result<Met, Error> {
        if self.rank != Rank(0) {
            return self.attend(self.timeout);
        }
        let cause = match self.endpoint(place::listener(&self.place)) {
            Ok(endpoint) => return self.chair(endpoint),
            Err(cause) => cause,
        };
        self.check_files()?;
        // If it is another rank 0 that listens there, it can say more.
        Err(match self.attend(Duration::ZERO) {
            Err(refusal @ (Error::Mismatch { .. } | Error::Invalid(_))) => refusal,
            _ => Error::System(format!(
                "rank 0 cannot open the rendezvous at {}: {cause}; set VERBCAST_RENDEZVOUS to rank \
                 0's host and a free port",
                self.place
            )),
        })
    }

    fn check_files(&self) -> Result<(), Error> {
        let (size, needed) = (self.size, self.size as u64 + SPARE_FILES);
        match getrlimit(Resource::Nofile).current {
            Some(limit) if limit < needed => Err(Error::System(format!(
                "rank 0 may open {limit} files, too few to meet {size} members; raise `ulimit -n` \
                 to at least {needed}"
            ))),
            _ => Ok(()),
        }
    }

    fn endpoint(&self, listen: SocketAddr) -> Result<Endpoint, Error> {
        let mut config = Config::new(self.key.clone());
        config.fabric = Some(Fabric::Tcp);
        config.listen = listen;
        Ok(Endpoint::bind(config)?)
    }

    fn arrival(&self) -> Arrival {
        let (job, address) = (self.job.clone(), self.address.clone());
        Arrival { job, rank: self.rank, size: self.size, address }
    }
}

pub(super) fn after(time: Duration) -> Instant {
    Instant::now() + time.min(FOREVER)
}

fn until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

/// Sleeps until there may be something to do. Returns `false` if the time is up.
fn sleep(endpoint: &Endpoint, deadline: Instant) -> bool {
    let left = until(deadline);
    endpoint.wait(left.min(Duration::from_secs(1)));
    !left.is_zero()
}
