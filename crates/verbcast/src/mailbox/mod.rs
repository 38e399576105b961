//! The mailbox: two sets of boxes going out and two coming in, which change hands whole.

mod inbox;

use std::alloc::Layout;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::cast_slice;
pub use inbox::Inbox;
use parking_lot::Mutex;
use verbcast_fabric::Bins;
use verbcast_schedule::engine::{Label, Operands, Outcome, check_rank};

use crate::progress::Spinning;
use crate::terms::{Term, slots_bytes};
use crate::{Buffer, Element, Error, Group, Handle, Rank};

const SETS: usize = 4;
/// The flags of a label: its sender is active, and has sent something to somebody.
const ACTIVE: u64 = 1;
const SENT: u64 = 2;

/// A box of `T`s for each member, for programs that go in supersteps.
///
/// Any number of threads fill the boxes, and an [exchange](Self::exchange) delivers them. It runs
/// in a [duplicate](Group::duplicate) of its group, and so is not ordered against the group's other
/// calls.
///
/// ```
/// # use verbcast::{Key, Node};
/// # let node = Node::builder().key(Key::generate()?).build()?;
/// # let group = node.join(1, 0, &[node.address().clone()])?;
/// let mut mailbox = group.mailbox::<u32>(100)?;
/// mailbox.push(0, 7)?;
/// mailbox.extend(0, &[8, 9])?;
/// let inbox = mailbox.exchange(false)?;
/// assert_eq!(inbox.sent_by(0), [7, 8, 9]);
/// assert!(inbox.anyone_sent() && !inbox.anyone_active());
/// # Ok::<(), verbcast::Error>(())
/// ```
pub struct Mailbox<T> {
    group: Group,
    capacity: usize,
    filling: Bins,
    shelf: Arc<Mutex<Shelf>>,
    superstep: u64,
    _element: PhantomData<fn(T) -> T>,
}

/// The sets of boxes that are not being filled, travelling or read.
struct Shelf {
    outgoing: Option<Buffer>,
    incoming: Vec<Buffer>,
    failure: Option<Error>,
}

impl Group {
    /// A collective that makes a [`Mailbox`] whose boxes hold `capacity` elements each.
    ///
    /// Its memory is reserved now, and [locked](crate::Pool::locked) if the memlock limit allows.
    pub fn mailbox<T: Element>(&self, capacity: usize) -> Result<Mailbox<T>, Error> {
        Mailbox::new(self, capacity, |len| Ok(self.node().pool().locked(len)?))
    }

    /// [`mailbox`](Self::mailbox) in the caller's `memory`, such as [adopted](crate::Pool::adopt)
    /// CUDA pinned memory. It must have [`mailbox_bytes`](Self::mailbox_bytes), aligned for a `T`.
    pub fn mailbox_in<T: Element>(
        &self,
        capacity: usize,
        memory: Buffer,
    ) -> Result<Mailbox<T>, Error> {
        Mailbox::new(self, capacity, |len| {
            if memory.len() >= len && memory.as_ptr().cast::<T>().is_aligned() {
                return Ok(memory);
            }
            Err(Error::Invalid(format!(
                "the memory has {} bytes at {:p}; the mailbox needs {len}, aligned to {}",
                memory.len(),
                memory.as_ptr(),
                align_of::<T>()
            )))
        })
    }

    /// The memory that a mailbox of this group takes: four boxes for each member.
    pub fn mailbox_bytes<T: Element>(&self, capacity: usize) -> Result<usize, Error> {
        slots_bytes(Layout::new::<T>(), SETS * self.size(), capacity, size_of::<Label>())
    }
}

impl<T: Element> Mailbox<T> {
    fn new(
        group: &Group,
        capacity: usize,
        provide: impl FnOnce(usize) -> Result<Buffer, Error>,
    ) -> Result<Self, Error> {
        let group = group.duplicate_on([
            Term::Number("capacity", capacity),
            Term::Id("element types", verbcast_reduce::exchange::<T>(0).fold),
        ])?;
        let len = group.mailbox_bytes::<T>(capacity)?;
        let mut memory = provide(len)?;
        memory.truncate(len);
        let [second, third, fourth] = [3, 2, 1].map(|set| memory.split_off(set * (len / SETS)));
        let filling = Bins::new(memory, group.size(), capacity * size_of::<T>());
        let shelf = Shelf { outgoing: Some(second), incoming: vec![third, fourth], failure: None };
        let shelf = Arc::new(Mutex::new(shelf));
        Ok(Self { group, capacity, filling, shelf, superstep: 0, _element: PhantomData })
    }

    /// How many elements a box holds.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Appends `element` to the box for a member, which may be this one. It takes no lock.
    #[inline]
    pub fn push(&self, to: impl Into<Rank>, element: T) -> Result<(), Error> {
        self.extend(to, &[element])
    }

    /// Appends all of `elements` in one piece, or with [`Error::Full`] none of them.
    #[inline]
    pub fn extend(&self, to: impl Into<Rank>, elements: &[T]) -> Result<(), Error> {
        let rank = to.into();
        check_rank(rank, self.group.size())?;
        let appended = self.filling.append(rank.index(), cast_slice(elements));
        appended.map_err(|room| Error::Full { rank, room: room / size_of::<T>() })
    }

    /// A collective that ends the superstep: it delivers the used part of every box, and tells all
    /// members whether this one is `active`. The boxes are then empty.
    ///
    /// It is refused, and changes nothing, while the caller holds two inboxes.
    pub fn exchange(&mut self, active: bool) -> Result<Inbox<T>, Error> {
        Ok(self.start_exchange(active).wait()?)
    }

    /// Starts an [`exchange`](Self::exchange), which moves by itself while the next superstep's
    /// boxes are filled. The next one is refused until this handle has given its inbox, so the
    /// mailbox is of no more use if the handle is dropped.
    pub fn start_exchange(&mut self, active: bool) -> Handle<Inbox<T>> {
        if let Some((supersteps, _)) = self.group.take_leap() {
            self.superstep = supersteps;
        }
        let Group { scope, name, .. } = &self.group;
        let [next, mut incoming] = match self.shelf.lock().take() {
            Ok(sets) => sets,
            Err(error) => return Handle::refused(error, *name, None),
        };
        let sent = self.filling.used().any(|used| used != 0);
        let flags = if active { ACTIVE } else { 0 } | if sent { SENT } else { 0 };
        let mut outgoing = self
            .filling
            .replace(next, |whole, used| Label { used: used as u64, flags }.put_on(whole));
        let (shelf, members, superstep) = (self.shelf.clone(), self.group.size(), self.superstep);
        self.superstep += 1;

        let call = verbcast_reduce::exchange::<T>(outgoing.len());
        let finish = move |Outcome { error, buffers, .. }| {
            shelf.lock().failure.clone_from(&error);
            let [outgoing, incoming] = buffers.filter(|_| error.is_none())?;
            shelf.lock().outgoing = Some(outgoing);
            Some(Inbox::new(incoming, members, superstep, shelf))
        };
        match self.group.start(&call, Operands::Buffers(&mut outgoing, &mut incoming), false) {
            Ok(ticket) => {
                Handle::running(scope, *name, ticket.expect("an exchange is always queued"), finish)
                    .of_collective(self.group.id, Spinning::Fixed)
            }
            Err(error) => {
                self.shelf.lock().failure = Some(Error::clone(&error));
                Handle::refused(*error, *name, None)
            }
        }
    }
}

impl Shelf {
    /// The next set to fill, and one to receive into.
    fn take(&mut self) -> Result<[Buffer; 2], Error> {
        let refuse = |reason: &str| Error::Invalid(reason.into());
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        } else if self.incoming.is_empty() && self.outgoing.is_some() {
            return Err(refuse("the mailbox's two inboxes are both held; drop one first"));
        }
        let sets = self.outgoing.take().and_then(|next| Some([next, self.incoming.pop()?]));
        sets.ok_or_else(|| refuse("the last exchange has not given its inbox; wait for it first"))
    }
}

impl<T> fmt::Debug for Mailbox<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mailbox")
            .field("capacity", &self.capacity)
            .field("superstep", &self.superstep)
            .finish_non_exhaustive()
    }
}
