//! Lines for the log. A subscriber is user code, so the engine only collects them.

use tracing::Level;
use tracing::level_filters::LevelFilter;
use verbcast_fabric::Address;

use crate::engine::group::Roster;
use crate::engine::{Cause, Error, GroupName};
use crate::plan::{Cost, Rank};

const LINK: &str = "verbcast::link";
const GROUP: &str = "verbcast::group";

/// Something that has happened, which the engine's owner [logs](Self::log) outside its lock.
#[derive(Debug)]
pub struct Event(Kind);

#[derive(Debug)]
enum Kind {
    LinkDown(Address, Option<Cause>),
    InGroup(GroupName, Rank, Change),
    SetBack(GroupName, Error),
}

#[derive(Debug)]
enum Change {
    Formed(u32, Cost),
    Lost(Rank, Error),
    Failed(Error),
    Attempt(u32),
    Left,
}

/// It stays empty while nobody subscribes.
#[derive(Default)]
pub(in crate::engine) struct Events(pub(in crate::engine) Vec<Event>);

impl Events {
    fn push(&mut self, kind: impl FnOnce() -> Kind) {
        if Level::INFO <= LevelFilter::current() {
            self.0.push(Event(kind()));
        }
    }

    fn in_group(&mut self, roster: &Roster, change: impl FnOnce() -> Change) {
        self.push(|| Kind::InGroup(roster.name, roster.rank, change()));
    }

    pub(in crate::engine) fn link_down(&mut self, peer: &Address, cause: Option<&Cause>) {
        self.push(|| Kind::LinkDown(peer.clone(), cause.cloned()));
    }

    pub(in crate::engine) fn formed(&mut self, roster: &Roster) {
        self.in_group(roster, || Change::Formed(roster.len(), roster.planner.cost));
    }

    pub(in crate::engine) fn lost(&mut self, roster: &Roster, rank: Rank, error: &Error) {
        self.in_group(roster, || Change::Lost(rank, error.clone()));
    }

    pub(in crate::engine) fn failed(&mut self, roster: &Roster, error: &Error) {
        self.in_group(roster, || Change::Failed(error.clone()));
    }

    pub(in crate::engine) fn attempt(&mut self, roster: &Roster) {
        self.in_group(roster, || Change::Attempt(roster.len()));
    }

    pub(in crate::engine) fn set_back(&mut self, name: GroupName, error: &Error) {
        self.push(|| Kind::SetBack(name, error.clone()));
    }

    pub(in crate::engine) fn left(&mut self, roster: &Roster) {
        self.in_group(roster, || Change::Left);
    }
}

impl Event {
    /// Hands it to `tracing`.
    pub fn log(self) {
        match self.0 {
            Kind::LinkDown(peer, None) => tracing::debug!(target: LINK, %peer, "link closed"),
            Kind::LinkDown(peer, Some(cause)) => {
                tracing::info!(target: LINK, %peer, %cause, "link down")
            }
            Kind::InGroup(name, rank, change) => change.log(name, rank),
            Kind::SetBack(name, error) => {
                tracing::info!(target: GROUP, group = name.id, %error, "a logged group recovers")
            }
        }
    }
}

impl Change {
    fn log(self, name: GroupName, Rank(rank): Rank) {
        let (group, generation) = (name.id, name.generation.0);
        macro_rules! log {
            ($level:ident, $($rest:tt)*) => {
                tracing::event!(target: GROUP, Level::$level, group, generation, rank, $($rest)*)
            };
        }
        match self {
            Self::Formed(members, cost) => {
                log!(INFO, members, "group formed");
                log!(DEBUG, ?cost, "agreed on the links' speed");
            }
            Self::Lost(Rank(member), error) => log!(DEBUG, member, %error, "member gone"),
            Self::Failed(error) => log!(INFO, %error, "group failed"),
            Self::Attempt(members) => log!(INFO, members, "trying to shrink"),
            Self::Left => log!(INFO, "left the group"),
        }
    }
}
