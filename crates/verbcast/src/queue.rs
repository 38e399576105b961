//! One queue that receives from many groups.

use std::fmt;
use std::sync::Arc;

use verbcast_schedule::engine::{Ended, Inbox, QueueId};

use crate::node::Scope;
use crate::{Error, Failure, Group, Handle, Message, Offer};

/// Receives from any number of a node's groups, which take turns.
///
/// When a group fails, or its other members have left, the queue reports that once, with the
/// group's name, and goes on with the others. It does not keep a group alive.
#[derive(Clone)]
pub struct Queue {
    scope: Arc<Scope>,
    id: QueueId,
}

impl Queue {
    pub(crate) fn new(node: &Scope) -> Self {
        let id = node.progress.with(|engine| engine.new_queue());
        Self { scope: node.owning(Inbox::Queue(id)), id }
    }

    /// Serves `group` from now on, in place of any queue that did. Messages that it holds already
    /// are included.
    pub fn add(&self, group: &Group) -> Result<(), Error> {
        if !Arc::ptr_eq(&self.scope.progress, &group.scope.progress) {
            return Err(Error::Invalid("the group and the queue belong to different nodes".into()));
        }
        self.scope.progress.with(|engine| engine.serve(self.id, group.id));
        Ok(())
    }

    /// Like [`Group::recv`].
    pub fn recv(&self) -> Result<Message, Failure<()>> {
        Message::wait_for(&self.scope, Inbox::Queue(self.id)).map_err(Failure::ended)
    }

    /// Like [`Group::start_recv`].
    pub fn start_recv(&self) -> Handle<Message> {
        Handle::receiving(&self.scope, Inbox::Queue(self.id), false, Message::new)
    }

    /// Like [`Group::recv_offer`].
    pub fn recv_offer(&self) -> Result<Offer, Failure<()>> {
        self.start_recv_offer()
            .wait()
            .map_err(|Failure { error, group, .. }| Failure::ended(Ended { group, error }))
    }

    /// Like [`Group::start_recv_offer`].
    pub fn start_recv_offer(&self) -> Handle<Offer> {
        Handle::receiving(&self.scope, Inbox::Queue(self.id), true, Offer::new)
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").finish_non_exhaustive()
    }
}
