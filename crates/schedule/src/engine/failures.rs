//! Why groups that have been left had failed, for the members that the news has yet to reach.

use std::collections::VecDeque;
use std::time::Duration;

use verbcast_fabric::Address;

use super::group::{Group, Life};
use super::peers::Peers;
use super::{Error, GroupName};

const REMEMBERED: usize = 256;
/// How long a closing node stays for the members that do not know that their join cannot succeed.
const LINGER: Duration = Duration::from_secs(2);

struct Failure {
    name: GroupName,
    error: Error,
    at: Duration,
    /// If members disagreed on the join: the neighbours that had not come, and would wait in vain.
    untold: Vec<Address>,
}

/// Newest first.
#[derive(Default)]
pub(super) struct Failures(VecDeque<Failure>);

impl Failures {
    /// Takes note of a group that is being left.
    pub(super) fn note(&mut self, group: &Group, peers: &Peers, now: Duration) {
        let roster = &group.roster;
        self.0.retain(|failure| failure.name != roster.name);
        let Life::Failed(error) = &group.life else { return };
        let untold = match *error {
            Error::Mismatch { ranks: (a, b), .. } if roster.joining.is_some() => {
                let silent = group.silent_neighbours().filter(|&rank| rank != a && rank != b);
                silent
                    .map(|it| peers.all[roster.members[it.index()].peer].address.clone())
                    .collect()
            }
            _ => Vec::new(),
        };
        let error = error.for_others(roster.rank);
        self.0.truncate(REMEMBERED - 1);
        self.0.push_front(Failure { name: roster.name, error, at: now, untold });
    }

    pub(super) fn of(&self, name: GroupName) -> Option<&Error> {
        self.0.iter().find(|failure| failure.name == name).map(|failure| &failure.error)
    }

    /// The error, once, if `peer` has come late to a join that others disagreed on.
    pub(super) fn owed_to(&mut self, peer: &Address, name: GroupName) -> Option<Error> {
        let failure = self.0.iter_mut().find(|failure| failure.name == name)?;
        let owed = failure.untold.extract_if(.., |address| address == peer).count() != 0;
        owed.then(|| failure.error.clone())
    }

    /// Whether such a peer may be about to come.
    pub(super) fn linger(&self, now: Duration) -> bool {
        self.0.iter().any(|failure| !failure.untold.is_empty() && now < failure.at + LINGER)
    }
}
