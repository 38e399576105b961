//! A group: joining it, sending and receiving messages, and leaving it.

use std::fmt;
use std::sync::Arc;

use verbcast_schedule::engine::{GroupId, Inbox, Joining, Kind, Payload, Planner, Tuning};

use crate::fabric::Route;
use crate::node::Scope;
use crate::plan::Choice;
use crate::{
    Address, Error, Fabric, GroupName, Handle, Message, Node, Offer, Outgoing, Rank, SMALL_BYTES,
    Schedule, Statistics, trace,
};

/// Settings for one group, in place of the node's.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GroupOptions {
    schedule: Option<Schedule>,
    block_size: Option<usize>,
    own_buffers: bool,
    stable: bool,
}

impl GroupOptions {
    /// The plan for broadcasts and multicasts. All members must agree on it.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule: Some(schedule), ..self }
    }

    /// The block size for payloads above 8 KiB. All members must agree on it.
    pub fn block_size(self, bytes: usize) -> Self {
        Self { block_size: Some(bytes), ..self }
    }

    /// Makes large payloads wait until this member asks for them, so that an
    /// [accepted](Offer::accept) one is written straight into its buffer. By default they are
    /// taken into the pool as they come, and accepting one then costs a copy.
    pub fn own_buffers(self, own_buffers: bool) -> Self {
        Self { own_buffers, ..self }
    }

    /// Delivers a multicast only once all members hold it, which costs a round trip. When its
    /// sender dies, the survivors then deliver exactly the same messages. All members must agree on
    /// it. Payloads always land in the pool, so [`own_buffers`](Self::own_buffers) has no effect.
    pub fn stable(self, stable: bool) -> Self {
        Self { stable, ..self }
    }

    /// Takes from `tuning` what is not set.
    pub(crate) fn or(&self, tuning: Tuning) -> Self {
        let (schedule, block_size) =
            (self.schedule.or(Some(tuning.schedule)), self.block_size.or(tuning.block_bytes));
        Self { schedule, block_size, ..self.clone() }
    }

    /// Whether collectives run by these settings as they do by `tuning`.
    pub(crate) fn keeps(&self, tuning: Tuning) -> bool {
        let Self { schedule, block_size, .. } = self.or(tuning);
        (schedule, block_size) == (Some(tuning.schedule), tuning.block_bytes)
    }
}

/// One member's view of a group.
///
/// Clones share it. When the last clone and handle is gone the member leaves, after finishing what
/// it has started. Leaving is not failing: only operations that need this member then fail.
#[derive(Clone)]
pub struct Group {
    pub(crate) scope: Arc<Scope>,
    pub(crate) id: GroupId,
    pub(crate) name: GroupName,
    pub(crate) rank: Rank,
    pub(crate) members: Arc<[Address]>,
    pub(crate) node: Node,
    pub(crate) tuning: Tuning,
}

impl Group {
    pub(crate) fn join(
        node: &Node,
        name: GroupName,
        members: &[Address],
        options: &GroupOptions,
    ) -> Handle<Self> {
        let GroupOptions { schedule, block_size, own_buffers, stable } = options.or(node.tuning);
        let tuning =
            Tuning { schedule: schedule.unwrap_or_default(), block_bytes: block_size, stable };
        let span = trace::join(name, members.len());
        match node.scope.progress.with(|engine| engine.join(name, members, tuning, own_buffers)) {
            Err(error) => Handle::refused(error, name, None),
            Ok(Joining { group: id, rank, ticket }) => {
                let scope = node.scope.owning(Inbox::Group(id));
                let (members, node) = (members.into(), node.clone());
                let group = Self { scope: scope.clone(), id, name, rank, members, node, tuning };
                Handle::running(&scope, name, ticket, |outcome| {
                    outcome.error.is_none().then_some(group)
                })
            }
        }
        .within(span)
    }

    /// The group's ID and generation.
    pub fn name(&self) -> GroupName {
        self.name
    }

    /// This member's position in the list.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// How many members there are.
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// All members' ranks, this one's included, in order.
    pub fn ranks(&self) -> impl Iterator<Item = Rank> + Clone + use<> {
        (0..self.size() as u32).map(Rank)
    }

    /// The members' addresses, by rank. Further groups can be made from them.
    pub fn members(&self) -> &[Address] {
        &self.members
    }

    /// This member's node, for buffers and further groups.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// The group's schedule, as it was set.
    pub fn schedule(&self) -> Schedule {
        self.tuning.schedule
    }

    /// The schedule and block size with which `len` bytes are broadcast.
    pub fn choice(&self, len: usize) -> Choice {
        self.with_planner(|planner, members| match planner.is_small(Kind::Broadcast, len) {
            true => planner.choose_whole(members, len),
            false => planner.choose(members, len),
        })
    }

    /// The same for a multicast. Up to 8 KiB it follows no plan, and goes to each receiver directly.
    pub fn multicast_choice(&self, len: usize) -> Option<Choice> {
        (len > SMALL_BYTES)
            .then(|| self.with_planner(|planner, members| planner.choose(members, len)))
    }

    fn with_planner<T>(&self, ask: impl FnOnce(&Planner, u32) -> T) -> T {
        let members = self.size() as u32;
        let answer =
            self.scope.progress.with(|engine| engine.planner(self.id).map(|it| ask(it, members)));
        answer.expect("a member stays in its group while it holds the group")
    }

    /// The fabric of the link to a member, or `None` while no operation has needed one.
    pub fn fabric(&self, rank: impl Into<Rank>) -> Option<Fabric> {
        let rank = rank.into();
        self.scope.progress.with(|engine| Some(engine.route(self.id, rank)?.fabric))
    }

    /// This end of the link to a member: its host, device and counters. `None` while there is none.
    pub fn route(&self, rank: impl Into<Rank>) -> Option<Route> {
        let rank = rank.into();
        self.scope.progress.with(|engine| engine.route(self.id, rank).cloned())
    }

    /// What has travelled to and from each member, and how long each has been waited for.
    pub fn statistics(&self) -> Statistics {
        let statistics = self.scope.progress.with(|engine| engine.statistics(self.id));
        statistics.expect("a member stays in its group while it holds the group")
    }

    /// Sends a message to every other member, and waits [until](Outgoing::until) they hold it.
    ///
    /// Each sender's messages arrive whole, in order and once, whether they go to all or to one.
    /// A receiver holds a message without having asked for it, up to its memory budget and a
    /// window of 64 large messages or 256 KiB of small ones. Beyond that this waits for it to read.
    #[inline]
    pub fn multicast<'a>(&self, message: impl Into<Outgoing<'a>>) -> Result<(), Error> {
        Ok(self.start_multicast(message).wait()?)
    }

    /// Starts a [`multicast`](Self::multicast). Any number may be in flight.
    #[inline]
    pub fn start_multicast<'a>(&self, message: impl Into<Outgoing<'a>>) -> Handle<()> {
        self.send(None, message.into())
    }

    /// Like [`multicast`](Self::multicast), to one member.
    #[inline]
    pub fn send_to<'a>(
        &self,
        rank: impl Into<Rank>,
        message: impl Into<Outgoing<'a>>,
    ) -> Result<(), Error> {
        Ok(self.start_send_to(rank, message).wait()?)
    }

    /// Starts a [`send_to`](Self::send_to).
    #[inline]
    pub fn start_send_to<'a>(
        &self,
        rank: impl Into<Rank>,
        message: impl Into<Outgoing<'a>>,
    ) -> Handle<()> {
        self.send(Some(rank.into()), message.into())
    }

    #[inline]
    fn send(&self, to: Option<Rank>, message: Outgoing<'_>) -> Handle<()> {
        if trace::is_on() { self.send_traced(to, message) } else { self.send_untraced(to, message) }
    }

    pub(crate) fn send_untraced(&self, to: Option<Rank>, message: Outgoing<'_>) -> Handle<()> {
        // A long copy must not hold the engine's lock.
        let copy;
        let mut message = message;
        if let Payload::Slice(bytes) = message.payload
            && bytes.len() > SMALL_BYTES
        {
            copy = match self.scope.progress.endpoint.pool().copy_of(bytes) {
                Ok(buffer) => buffer.freeze(),
                Err(error) => return Handle::refused(error.into(), self.name, None),
            };
            message.payload = Payload::Frozen(&copy);
        }
        match self.scope.progress.with(|engine| engine.send(self.id, to, &message)) {
            Ok(None) => Handle::ready(()),
            Ok(Some(ticket)) => Handle::running(&self.scope, self.name, ticket, |_| Some(())),
            Err(error) => Handle::refused(error, self.name, None),
        }
    }

    /// Waits for the next whole message, from any sender.
    ///
    /// After a failure, messages that had arrived still come first. It also fails once every
    /// other member has left.
    pub fn recv(&self) -> Result<Message, Error> {
        Message::wait_for(&self.scope, Inbox::Group(self.id)).map_err(|ended| ended.error)
    }

    /// A handle for [`recv`](Self::recv). Dropping it loses no message.
    pub fn start_recv(&self) -> Handle<Message> {
        Handle::receiving(&self.scope, Inbox::Group(self.id), false, Message::new)
    }

    /// Waits for the header and exact length of the next message, to accept it into a buffer of
    /// the caller's. See [`GroupOptions::own_buffers`].
    pub fn recv_offer(&self) -> Result<Offer, Error> {
        Ok(self.start_recv_offer().wait()?)
    }

    /// A handle for [`recv_offer`](Self::recv_offer). Dropping it loses no message.
    pub fn start_recv_offer(&self) -> Handle<Offer> {
        Handle::receiving(&self.scope, Inbox::Group(self.id), true, Offer::new)
    }

    /// Leaves after a barrier, which also tells a member that only sent whether all calls matched.
    /// A logged group also waits for a member that dies meanwhile to be replaced and catch up.
    pub fn close(self) -> Result<(), Error> {
        self.barrier()?;
        self.linger()
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("name", &self.name)
            .field("rank", &self.rank)
            .field("size", &self.size())
            .finish()
    }
}
