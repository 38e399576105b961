//! The lagged allreduce: a ring of buffers, each in one sweep's allreduce or ready for the next.

use std::alloc::Layout;
use std::collections::VecDeque;
use std::fmt;
use std::marker::PhantomData;

use bytemuck::cast_slice;
use verbcast_schedule::engine::Collective;

use crate::reductions::in_place;
use crate::terms::{Term, slots_bytes};
use crate::{Buffer, Element, Error, Group, Handle, Operator};

/// The greatest lag of a [`LaggedAllreduce`].
pub const MAX_LAG: usize = 1024;

/// An allreduce for each sweep of a solver, whose result is read `lag` sweeps later.
///
/// What [`result`](Self::result) gives depends on the sweep alone, never on timing, so all members
/// stop at the same sweep. It runs in a [duplicate](Group::duplicate) of its group, and so is not
/// ordered against the group's other calls. It may be dropped at any time: the other members still
/// get the results that this one has contributed to.
///
/// ```
/// # use verbcast::{Key, Node, Sum};
/// # let node = Node::builder().key(Key::generate()?).build()?;
/// # let group = node.join(1, 0, &[node.address().clone()])?;
/// let mut residual = group.lagged_allreduce(Sum, 1)?;
/// residual.contribute(&[0.5])?;
/// assert_eq!(residual.result()?, None);
/// residual.contribute(&[0.25])?;
/// assert_eq!(residual.result()?, Some(&[0.5][..]));
/// # Ok::<(), verbcast::Error>(())
/// ```
pub struct LaggedAllreduce<T, O> {
    sweeps: Sweeps,
    _fold: PhantomData<fn() -> (T, O)>,
}

/// All of it that works on bytes, and so is compiled once for all types and operators.
struct Sweeps {
    /// The phase's own group, or why the phase has failed.
    group: Result<Group, Error>,
    allreduce: fn(usize) -> Collective,
    element: Layout,
    len: usize,
    lag: usize,
    /// The sweeps whose results have not been read, oldest first.
    running: VecDeque<Handle<Buffer>>,
    /// The result that has been read in this sweep.
    result: Option<Buffer>,
    spare: Vec<Buffer>,
}

impl Group {
    /// A collective that makes a [`LaggedAllreduce`] of `len` elements, with a lag of one sweep.
    pub fn lagged_allreduce<T: Element, O: Operator<T>>(
        &self,
        operator: O,
        len: usize,
    ) -> Result<LaggedAllreduce<T, O>, Error> {
        self.lagged_allreduce_with(operator, len, 1)
    }

    /// [`lagged_allreduce`](Self::lagged_allreduce), with a lag from 0 to [`MAX_LAG`].
    pub fn lagged_allreduce_with<T: Element, O: Operator<T>>(
        &self,
        _operator: O,
        len: usize,
        lag: usize,
    ) -> Result<LaggedAllreduce<T, O>, Error> {
        let mut sweeps = Sweeps {
            group: Err(Error::Alone),
            allreduce: verbcast_reduce::allreduce::<T, O>,
            element: Layout::new::<T>(),
            len,
            lag,
            running: VecDeque::new(),
            result: None,
            spare: Vec::new(),
        };
        sweeps.reset(self)?;
        Ok(LaggedAllreduce { sweeps, _fold: PhantomData })
    }
}

impl<T: Element, O: Operator<T>> LaggedAllreduce<T, O> {
    /// Begins the next sweep with this member's `values`. It never waits for another member.
    ///
    /// It is refused, and changes nothing, if the last sweep had a [`result`](Self::result) that
    /// was not read. So no member is more than `lag + 1` contributions ahead of another.
    pub fn contribute(&mut self, values: &[T]) -> Result<(), Error> {
        self.sweeps.contribute(cast_slice(values))
    }

    /// In sweep `i`, counted from 0, the result of sweep `i - lag`. It waits until all members have
    /// contributed to that one. It is `None` exactly while `i < lag`, and before the first sweep.
    ///
    /// After an error, every call gives that error until the next [`reset`](Self::reset).
    pub fn result(&mut self) -> Result<Option<&[T]>, Error> {
        Ok(self.sweeps.result()?.map(cast_slice))
    }

    /// A collective of `group` that starts again at sweep 0, in the same buffers. No earlier
    /// contribution counts any more.
    ///
    /// `group` is the same as before or any other of this node, such as a [part](Group::split) of
    /// it. Members that are new to it call [`Group::lagged_allreduce_with`] instead. The call first
    /// waits until the old phase's members have contributed as often as this one, or have left it.
    pub fn reset(&mut self, group: &Group) -> Result<(), Error> {
        self.sweeps.reset(group)
    }
}

impl Sweeps {
    fn contribute(&mut self, values: &[u8]) -> Result<(), Error> {
        if self.follow_checkpoint() {
            self.result()?;
        }
        let group = self.group.as_ref().map_err(Error::clone)?;
        if values.len() != self.len * self.element.size() {
            return Err(Error::Invalid(format!(
                "the contribution has {} elements, and must have {}",
                values.len() / self.element.size(),
                self.len
            )));
        }
        let mut buffer = self.result.take().or_else(|| self.spare.pop()).ok_or_else(|| {
            Error::Invalid("the last sweep's result has not been read; call `result` first".into())
        })?;
        buffer.copy_from_slice(values);
        let call = in_place((self.allreduce)(buffer.len()));
        self.running.push_back(group.start_owned(call, [Buffer::default(), buffer], |[_, it]| it));
        Ok(())
    }

    fn result(&mut self) -> Result<Option<&[u8]>, Error> {
        self.follow_checkpoint();
        if self.running.len() > self.lag
            && self.group.is_ok()
            && let Some(oldest) = self.running.pop_front()
        {
            match oldest.wait() {
                Ok(buffer) => self.result = Some(buffer),
                Err(failure) => {
                    self.spare.extend(failure.buffers);
                    self.group = Err(failure.error);
                }
            }
        }
        self.group.as_ref().map_err(Error::clone)?;
        Ok(self.result.as_deref())
    }

    fn reset(&mut self, group: &Group) -> Result<(), Error> {
        self.gather_buffers();
        // Members that have contributed more often wait for this one to leave the old group.
        self.group = Err(Error::Alone);
        self.group = self.begin(group);
        self.group.as_ref().map(drop).map_err(Error::clone)
    }

    /// The errors of unread sweeps end here.
    fn gather_buffers(&mut self) {
        let unread = self.running.drain(..).map(Handle::wait);
        self.spare.extend(unread.filter_map(|ended| ended.map_or_else(|it| it.buffers, Some)));
        self.spare.extend(self.result.take());
    }

    /// If a logged group has leapt to its checkpoint, takes up the last sweeps before that.
    fn follow_checkpoint(&mut self) -> bool {
        let leap = self.group.as_ref().ok().and_then(Group::take_leap);
        let Some((_, results)) = leap else { return false };
        self.gather_buffers();
        for result in results {
            let Some(mut buffer) = self.spare.pop().filter(|it| it.len() == result.len()) else {
                self.group = Err(Error::Replay("the log has another lagged allreduce".into()));
                break;
            };
            buffer.copy_from_slice(&result);
            self.running.push_back(Handle::ready(buffer));
        }
        true
    }

    fn begin(&mut self, group: &Group) -> Result<Group, Error> {
        let Self { allreduce, element, len, lag, .. } = *self;
        let group = group.duplicate_on([
            Term::Number("lag", lag),
            Term::Number("length", len),
            Term::Id("element types or operators", allreduce(0).fold),
        ])?;
        if lag > MAX_LAG {
            return Err(Error::Invalid(format!("the lag is {lag}, and may be at most {MAX_LAG}")));
        }
        if group.id.is_logged() {
            group.engine(|engine| engine.keep_results(group.id, lag + 1))?;
        }
        // After the first phase, only those are missing that a failed member could still touch.
        let missing = lag + 1 - self.spare.len();
        let mut memory = group.node().buffer(slots_bytes(element, missing, len, 0)?)?;
        for left in (1..=missing).rev() {
            let mut buffer = memory.split_off(memory.len() - memory.len() / left);
            buffer.truncate(len * element.size());
            self.spare.push(buffer);
        }
        Ok(group)
    }
}

impl<T, O> fmt::Debug for LaggedAllreduce<T, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LaggedAllreduce")
            .field("len", &self.sweeps.len)
            .field("lag", &self.sweeps.lag)
            .finish_non_exhaustive()
    }
}
