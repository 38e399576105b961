//! Going on to a group's next generation, with its streams.

use verbcast_schedule::engine::{Departure, Engine, GroupId, Inbox, Recovery, Resumption, Ticket};

use crate::{Address, Error, Frozen, Generation, Group, Handle, Message, Rank, trace};

/// A group's next generation, and what became of the messages that were under way.
///
/// What a survivor had sent and this member had not yet received comes from the new group, whole,
/// in order and once. A receipt of an earlier generation acknowledges nothing.
#[derive(Debug)]
#[must_use = "it has the new group, and the last messages of departed members"]
#[non_exhaustive]
pub struct Recovered {
    /// The new generation.
    pub group: Group,
    /// The members that are not in it, or are there as new processes.
    pub departed: Vec<Departed>,
    /// This member's unfinished messages, in order. They go on without a further call. Every other
    /// [resumable](crate::Failure::resumable) message is with all of its surviving receivers.
    pub resumed: Vec<Resumed>,
    /// `false` if this member had missed a generation. It is then a new member: nothing is
    /// resumed, and it gets each sender's messages from the next on.
    pub carried_on: bool,
}

/// A member whose stream has ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Departed {
    /// Its address.
    pub address: Address,
    /// Its rank in the generation before.
    pub rank: Rank,
    /// How far each survivor, by its new rank, got: it holds all of the member's messages up to
    /// this [number](Message::number).
    pub held: Vec<(Rank, u64)>,
    /// Its last messages, which this member had not yet received. With
    /// [stable](crate::GroupOptions::stable) delivery, all survivors end at the same multicast.
    pub messages: Vec<Message>,
}

/// A message that is being finished in the new generation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Resumed {
    /// Its header.
    pub header: Frozen,
    /// Its receiver's new rank, if it is not a multicast.
    pub to: Option<Rank>,
    /// Completes once its receivers hold it. It may be dropped.
    pub handle: Handle<()>,
}

impl Group {
    /// Goes on without the members that have failed, left or been evicted. Every survivor calls it,
    /// usually on getting an error; if the group still runs, this ends it for all.
    ///
    /// The survivors agree on a list, in their old order, whatever fails meanwhile. One that does
    /// not call within the join timeout is left out. They need a majority of this generation's
    /// list, or half of it with rank 0, so that two parts never both go on. Otherwise the error is
    /// [`Error::NoMajority`], and a member that the others have left out gets [`Error::Expelled`].
    pub fn shrink(&self) -> Result<Recovered, Error> {
        Ok(self.start_shrink().wait()?)
    }

    /// Starts a [`shrink`](Self::shrink).
    pub fn start_shrink(&self) -> Handle<Recovered> {
        self.succeed(|engine| engine.shrink(self.id))
    }

    /// Goes on to a later `generation` with a list that the caller vouches for, as in
    /// [`Node::join`](crate::Node::join), which new members call. It needs no majority. If the
    /// group still runs, this ends it for all. After an error it can be called again.
    pub fn rejoin(
        &self,
        generation: impl Into<Generation>,
        members: &[Address],
    ) -> Result<Recovered, Error> {
        Ok(self.start_rejoin(generation, members).wait()?)
    }

    /// Starts a [`rejoin`](Self::rejoin).
    pub fn start_rejoin(
        &self,
        generation: impl Into<Generation>,
        members: &[Address],
    ) -> Handle<Recovered> {
        let generation = generation.into();
        self.succeed(|engine| engine.rejoin(self.id, generation, members))
    }

    /// Fails the group at every member in the name of `rank`, say for being slow, so that the next
    /// [`shrink`](Self::shrink) leaves it out. Its other groups go on.
    pub fn evict(&self, rank: impl Into<Rank>) -> Result<(), Error> {
        let rank = rank.into();
        self.scope.progress.with(|engine| engine.evict(self.id, rank))
    }

    fn succeed(
        &self,
        start: impl FnOnce(&mut Engine) -> Result<(GroupId, Ticket), Error>,
    ) -> Handle<Recovered> {
        let span = trace::recovery(self);
        let (id, ticket) = match self.scope.progress.with(start) {
            Ok(started) => started,
            Err(error) => return Handle::refused(error, self.name, None).within(span),
        };
        let (scope, old) = (self.scope.owning(Inbox::Group(id)), self.clone());
        Handle::running(&scope.clone(), self.name, ticket, move |outcome| {
            let formed =
                outcome.error.is_none().then(|| scope.progress.with(|it| it.recovered(id)));
            let (name, rank, members, recovery) = formed?.ok()?;
            let group = Self { scope, id, name, rank, members: members.into(), ..old.clone() };
            Some(old.bequeath(group, recovery))
        })
        .within(span)
    }

    fn bequeath(
        &self,
        group: Self,
        Recovery { carried_on, departed, resumed, .. }: Recovery,
    ) -> Recovered {
        let departed = departed.into_iter().map(|Departure { rank, held }| Departed {
            address: self.members[rank.index()].clone(),
            rank,
            held,
            messages: Vec::new(),
        });
        let mut departed: Vec<_> = departed.collect();
        // Only their streams are left in this generation, and it has failed, so nothing blocks.
        while carried_on && let Ok(message) = self.recv() {
            let sender = departed.iter_mut().find(|departed| departed.rank == message.sender);
            sender.into_iter().zip([message]).for_each(|(it, message)| it.messages.push(message));
        }
        trace::recovered(&group, &departed, resumed.len());
        let resumed = resumed.into_iter().map(|Resumption { header, to, ticket }| Resumed {
            header,
            to,
            handle: Handle::running(&group.scope, group.name, ticket, |_| Some(())),
        });
        Recovered { resumed: resumed.collect(), group, departed, carried_on }
    }
}
