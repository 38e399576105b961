//! The node, and what keeps it alive.

use std::fmt;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use verbcast_fabric::Endpoint;
use verbcast_schedule::engine::{Engine, Inbox, Settings, Tuning};

use crate::progress::Progress;
use crate::{
    Address, Buffer, Error, Generation, Group, GroupName, GroupOptions, Handle, LinkStatistics,
    NodeBuilder, Pool, Queue,
};

/// A process's presence in any number of groups: one address, one pool, one background thread,
/// and at most one link to each peer.
///
/// Clones share the node. It closes when the last clone, group, queue and handle is gone; that
/// drop blocks until peers have what was sent to them, or have failed.
#[derive(Clone)]
pub struct Node {
    pub(crate) scope: Arc<Scope>,
    pub(crate) tuning: Tuning,
}

/// Keeps a node running, and with it a group or a queue.
pub(crate) struct Scope {
    pub(crate) progress: Arc<Progress>,
    owns: Option<Inbox>,
    background: Arc<Background>,
}

struct Background {
    progress: Arc<Progress>,
    thread: Option<JoinHandle<()>>,
}

impl Node {
    /// The settings for a new node.
    pub fn builder() -> NodeBuilder {
        NodeBuilder::default()
    }

    pub(crate) fn start(
        endpoint: Endpoint,
        settings: Settings,
        tuning: Tuning,
    ) -> Result<Self, Error> {
        let engine = Engine::new(endpoint.address().clone(), endpoint.pool().clone(), settings);
        let progress = Arc::new(Progress::new(engine, endpoint));
        let theirs = progress.clone();
        let thread = spawn("verbcast", move || theirs.run())?;
        let background = Arc::new(Background { progress: progress.clone(), thread: Some(thread) });
        Ok(Self { scope: Arc::new(Scope { progress, owns: None, background }), tuning })
    }

    /// What goes into member lists.
    pub fn address(&self) -> &Address {
        self.scope.progress.endpoint.address()
    }

    /// Where buffers come from, and where the caller's own memory is [adopted](Pool::adopt).
    pub fn pool(&self) -> &Pool {
        self.scope.progress.endpoint.pool()
    }

    /// A buffer of `len` zeros.
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        Ok(self.pool().zeroed(len)?)
    }

    /// How many links the node has.
    pub fn links(&self) -> usize {
        self.scope.progress.with(|engine| engine.links())
    }

    /// What has travelled over each link, in all groups.
    pub fn statistics(&self) -> Vec<LinkStatistics> {
        self.scope.progress.with(|engine| engine.link_statistics())
    }

    /// A queue that receives from many groups.
    pub fn queue(&self) -> Queue {
        Queue::new(&self.scope)
    }

    /// Joins a group, and returns once all members have.
    ///
    /// All members pass the same `id`, `generation` and list, in which a node's position is its
    /// rank. The caller sees to it that a generation of a group has only one list.
    pub fn join(
        &self,
        id: u64,
        generation: impl Into<Generation>,
        members: &[Address],
    ) -> Result<Group, Error> {
        Ok(self.start_join(id, generation, members).wait()?)
    }

    /// Starts a [`join`](Self::join).
    pub fn start_join(
        &self,
        id: u64,
        generation: impl Into<Generation>,
        members: &[Address],
    ) -> Handle<Group> {
        self.start_join_with(id, generation, members, &GroupOptions::default())
    }

    /// [`join`](Self::join), with settings for this group alone.
    pub fn join_with(
        &self,
        id: u64,
        generation: impl Into<Generation>,
        members: &[Address],
        options: &GroupOptions,
    ) -> Result<Group, Error> {
        Ok(self.start_join_with(id, generation, members, options).wait()?)
    }

    /// Starts a [`join_with`](Self::join_with).
    pub fn start_join_with(
        &self,
        id: u64,
        generation: impl Into<Generation>,
        members: &[Address],
        options: &GroupOptions,
    ) -> Handle<Group> {
        Group::join(self, GroupName { id, generation: generation.into() }, members, options)
    }
}

pub(crate) fn spawn(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>, Error> {
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    thread.map_err(|error| {
        Error::System(format!("cannot start a thread: {error}; raise `ulimit -u`"))
    })
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Node({})", self.address())
    }
}

impl Scope {
    /// A scope on the same node, which lets go of `owns` when it is dropped.
    pub(crate) fn owning(&self, owns: Inbox) -> Arc<Self> {
        Arc::new(Self {
            progress: self.progress.clone(),
            owns: Some(owns),
            background: self.background.clone(),
        })
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        match self.owns {
            Some(Inbox::Group(group)) => self.progress.with(|engine| engine.leave(group)),
            Some(Inbox::Queue(queue)) => self.progress.with(|engine| engine.drop_queue(queue)),
            None => {}
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        self.progress.close(thread.thread());
        // A waker may drop the last handle, on the background thread itself.
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}
