//! The engine: one node's groups, run over its links.
//!
//! It is a state machine. Its owner makes the links that it [asks for](Engine::next_dial), calls
//! [`turn`](Engine::turn) to move data and [`tick`](Engine::tick) to tell the time, wakes the
//! [wakers](Engine::take_wakers) that fall due, and logs the [events](Engine::take_events).

mod calls;
mod collective;
mod error;
mod failures;
mod group;
mod links;
mod message;
mod observe;
mod operations;
mod own_plan;
mod peers;
mod planner;
mod queue;
mod recovery;
mod replay;
mod settings;
mod stream;
mod tickets;
mod transfer;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

pub use calls::Passage;
pub use collective::{Collective, Kernel, Kind, Label, Method, Operands};
pub use error::{Cause, Error, check_rank};
use group::{Group, Turn};
use message::Control;
pub use observe::{Event, LinkStatistics, MemberStatistics, Statistics, Traffic, Waiting};
pub use operations::Joining;
pub use own_plan::OwnPlan;
pub use peers::Dial;
use peers::Peers;
pub use planner::Planner;
pub use queue::{Ended, Inbox, Listener, QueueId};
pub use recovery::{Departure, Recovery, Resumption};
pub use replay::{Log, LogEntry, LogStatistics, Replacements};
pub use settings::{
    Distances, Generation, GroupName, MAX_BLOCK_BYTES, MAX_BLOCKS, MAX_HEADER_BYTES, MAX_MEMBERS,
    SMALL_BYTES, Settings, Tuning,
};
use slab::Slab;
pub use stream::{Delivery, Outgoing, Payload, Until};
use tickets::Tickets;
pub use tickets::{Outcome, Ticket};
use transfer::Slices;
use verbcast_fabric::{Address, Pool};

/// How often the owner should call [`Engine::tick`].
pub const TICK: Duration = Duration::from_millis(50);

/// The bytes that one group may move before the next has its turn.
const GROUP_TURN_BYTES: usize = 1 << 20;
/// The bytes after which a turn ends, so that the engine's lock is never held for long.
const TURN_BYTES: usize = 2 << 20;

/// Names a group of an engine. After the group has been left it names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupId {
    index: usize,
    serial: u64,
}

/// One node's groups and links.
pub struct Engine {
    address: Address,
    peers: Peers,
    groups: Slab<Group>,
    names: HashMap<GroupName, usize>,
    failures: failures::Failures,
    /// The groups that may have work, in the order of their turns.
    active: VecDeque<usize>,
    /// The logged groups. Each is taken out while it works on the groups of its generation.
    #[expect(clippy::vec_box, reason = "they move at every call")]
    jobs: Vec<Box<replay::Job>>,
    resources: Resources,
    serials: u64,
    now: Duration,
    said_goodbye: bool,
    /// Whether a call that borrows has moved since the last turn.
    has_resumed: bool,
}

/// What all groups of a node share.
struct Resources {
    settings: Settings,
    pool: Pool,
    tickets: Tickets,
    events: observe::Events,
    queues: Slab<queue::Queue>,
    /// How much of the memory budget is in use.
    charged: usize,
    /// Every running transfer has a clone: of the second if a slow wire paces it.
    transfers: [Arc<()>; 2],
}

#[inline]
fn find_group(groups: &mut Slab<Group>, id: GroupId) -> Option<&mut Group> {
    groups.get_mut(id.index).filter(|group| group.serial == id.serial && group.leaving.is_none())
}

#[inline]
fn group_mut(groups: &mut Slab<Group>, id: GroupId) -> Result<&mut Group, Error> {
    find_group(groups, id).ok_or_else(|| id.refusal())
}

impl Engine {
    /// An engine for the node at `address`, without groups, at time zero.
    pub fn new(address: Address, pool: Pool, settings: Settings) -> Self {
        Self {
            address,
            peers: Peers::default(),
            groups: Slab::new(),
            names: HashMap::new(),
            failures: Default::default(),
            active: VecDeque::new(),
            jobs: Vec::new(),
            resources: Resources {
                settings,
                pool,
                tickets: Tickets::default(),
                events: Default::default(),
                queues: Slab::new(),
                charged: 0,
                transfers: Default::default(),
            },
            serials: 0,
            now: Duration::ZERO,
            said_goodbye: false,
            has_resumed: false,
        }
    }

    fn next_serial(&mut self) -> u64 {
        self.serials += 1;
        self.serials
    }

    /// Reads all links and does a bounded amount of work. Returns whether anything moved; if so,
    /// another turn may find more.
    pub fn turn(&mut self) -> bool {
        self.turn_with(None, &mut 0)
    }

    /// Adds to `bytes` what the groups have used, and stops once that is a whole turn's.
    fn turn_with(&mut self, slices: Option<&Slices<'_>>, bytes: &mut usize) -> bool {
        let mut moved = std::mem::take(&mut self.has_resumed);
        // Backwards, because a link that goes down leaves the list.
        for position in (0..self.peers.linked.len()).rev() {
            moved |= self.read_link(self.peers.linked[position]);
        }
        let mut waiting = 0;
        // A group that moved goes to the back, so those that found no room are first next time.
        for _ in 0..self.active.len() {
            let Some(&index) = self.active.get(waiting).filter(|_| *bytes < TURN_BYTES) else {
                break;
            };
            let (group_moved, used, again) = self.run(index, slices);
            (moved, *bytes) = (moved | group_moved, *bytes + used);
            if again && !group_moved {
                waiting += 1;
                continue;
            }
            self.active.remove(waiting);
            match self.groups.get_mut(index) {
                Some(_) if again => self.active.push_back(index),
                Some(group) => group.active = false,
                None => {}
            }
        }
        self.peers.flush();
        moved |= self.resources.tickets.drain(Duration::ZERO);
        (!self.jobs.is_empty() && self.advance_jobs()) || moved
    }

    /// One turn of one group: whether it moved, the bytes that it used, and whether it needs
    /// another without being woken.
    fn run(&mut self, index: usize, slices: Option<&Slices<'_>>) -> (bool, usize, bool) {
        let Some(group) = self.groups.get_mut(index) else { return (false, 0, false) };
        let (peers, resources) = (&mut self.peers, &mut self.resources);
        let (allowance, (moved, again, needs_caller)) = (GROUP_TURN_BYTES, Default::default());
        let mut turn = Turn { peers, resources, allowance, moved, again, slices, needs_caller };
        group.advance(&mut turn);
        let (moved, used, again) = (turn.moved, GROUP_TURN_BYTES - turn.allowance, turn.again);
        let lingers = group.leaving.is_some() && !group.roster.spares.are_idle();
        let formed = group.forming.is_some() && self.form(index);
        // No message says when peers have let go of a leaver's parcels and trays.
        let result = (moved || formed, used, again || formed || lingers);
        if self.groups[index].finish_leaving(&mut self.peers, &mut self.resources) {
            self.form(index);
            let group = self.groups.remove(index);
            self.resources.events.left(&group.roster);
            self.release(index, group);
            return (true, result.1, false);
        }
        result
    }

    /// Gives a group a turn out of order, so that what the application just asked for starts at once.
    fn run_now(&mut self, index: usize) {
        self.run_now_with(index, None);
    }

    /// Returns whether anything moved.
    fn run_now_with(&mut self, index: usize, slices: Option<&Slices<'_>>) -> bool {
        let (moved, _, again) = self.run(index, slices);
        match (again, self.groups.contains(index)) {
            (true, _) => self.activate(index),
            (false, true) => {}
            (false, false) => self.active.retain(|&active| active != index),
        }
        self.peers.flush();
        moved
    }

    #[inline]
    fn activate(&mut self, index: usize) {
        if !std::mem::replace(&mut self.groups[index].active, true) {
            self.active.push_back(index);
        }
    }

    /// Lets go of all that a group had, which is no longer at `index`.
    fn release(&mut self, index: usize, mut group: Group) {
        self.failures.note(&group, &self.peers, self.now);
        group.recovery.resumed.into_iter().for_each(|resumed| self.abandon(resumed.ticket));
        self.names.remove(&group.roster.name);
        group.streams.receiver.release_budget(&mut self.resources);
        for member in &group.roster.members {
            let route = member
                .channel
                .and_then(|channel| self.peers.all[member.peer].routes.get_mut(channel as usize));
            if let Some(route) = route {
                route.take_if(|(group, _)| *group == index);
            }
            self.peers.all[member.peer].past.absorb(member);
            self.peers.forget(member.peer);
        }
    }

    /// Tells the time, which only grows. Call it after a [`turn`](Self::turn), about every [`TICK`].
    pub fn tick(&mut self, now: Duration) {
        let timeout = self.resources.settings.heartbeat_timeout;
        // If this node was stopped for a while, that is not the peers' silence.
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.now, now)).min(timeout / 4);
        for peer in self.peers.beat(elapsed, timeout) {
            self.link_down(peer, Some(Cause::Silent));
        }
        for (index, group) in &mut self.groups {
            if group.tick(elapsed, &mut self.peers, &mut self.resources)
                && !std::mem::replace(&mut group.active, true)
            {
                self.active.push_back(index);
            }
        }
        self.resources.tickets.drain(elapsed);
        self.peers.flush();
    }

    /// Prepares the links for sleep. Returns `false` if there is work after all.
    pub fn arm(&mut self) -> bool {
        let Peers { all, linked, .. } = &mut self.peers;
        linked.iter().all(|&peer| all[peer].link.as_mut().is_none_or(|link| link.arm()))
            && !self.turn()
    }

    /// Says goodbye to all peers once every group has been left. Returns whether they have all
    /// hung up, so that nothing that was sent can be lost any more.
    pub fn close(&mut self) -> bool {
        let is_done = self.groups.is_empty() && !self.failures.linger(self.now);
        if is_done && !std::mem::replace(&mut self.said_goodbye, true) {
            for peer in self.peers.linked.clone() {
                self.peers
                    .sending(peer)
                    .into_iter()
                    .for_each(|link| _ = Control::Goodbye.send(link, 0));
            }
            self.peers.flush();
        }
        is_done && self.peers.linked.is_empty()
    }

    /// The next link that the engine needs. Its outcome goes to [`attach`](Self::attach).
    #[inline]
    pub fn next_dial(&mut self) -> Option<Dial> {
        self.peers.dials.pop()
    }

    /// Whether there are dials to make, wakers to wake or events to log.
    #[inline]
    pub fn needs_owner(&self) -> bool {
        let Resources { tickets, events, .. } = &self.resources;
        self.peers.dials.len() | tickets.wakers.due.len() | events.0.len() != 0
    }

    /// What has happened since the last call, if `tracing` has a subscriber.
    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.resources.events.0)
    }

    /// The wakers that are due. They are user code, so the owner wakes them outside its lock.
    pub fn take_wakers(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.resources.tickets.wakers.due)
    }

    /// Whether any waker is registered, so that someone relies on turns that it does not make.
    pub fn has_sleepers(&self) -> bool {
        self.resources.tickets.wakers.waiting != 0
    }

    /// Whether any large payload is on its way.
    pub fn has_transfers(&self) -> bool {
        self.resources.transfers.iter().any(|running| Arc::strong_count(running) > 1)
    }

    /// Whether all large payloads wait for slow wires, so that spinning would gain nothing.
    pub fn is_paced(&self) -> bool {
        self.has_transfers() && Arc::strong_count(&self.resources.transfers[0]) == 1
    }

    /// Whether no group, ticket, grant, tray or part of the memory budget is in use.
    pub fn is_empty(&self) -> bool {
        let mut links = self.peers.linked.iter().filter_map(|&peer| self.peers.link(peer));
        self.groups.is_empty()
            && self.resources.tickets.is_empty()
            && self.resources.charged == 0
            && !links.any(|link| link.lends() || link.borrows())
    }

    /// How many links there are.
    pub fn links(&self) -> usize {
        self.peers.linked.len()
    }
}
