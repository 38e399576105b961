//! How a group's collectives start and end, and the two that fold nothing. All members make the
//! same calls, in the same order.

use verbcast_fabric::Sink;
use verbcast_schedule::engine::{Collective, Operands, Passage};

use crate::progress::Spinning;
use crate::trace::{self, Started};
use crate::{Buffer, Error, Group, Handle, Rank, SMALL_BYTES};

impl Group {
    /// Returns once every member has called it.
    pub fn barrier(&self) -> Result<(), Error> {
        self.run_on_slices(&Collective::barrier(), &[], &mut [])
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn start_barrier(&self) -> Handle<()> {
        self.start_owned(Collective::barrier(), Default::default(), drop)
    }

    /// Copies the root's `data` into every other member's. All pass the same length.
    ///
    /// It returns when this member's part is done, which others' may not be. A large slice is
    /// copied through the pool, which [`broadcast_buffer`](Self::broadcast_buffer) spares.
    pub fn broadcast(&self, root: impl Into<Rank>, data: &mut [u8]) -> Result<(), Error> {
        self.run_on_slices(&Collective::broadcast(root.into(), data.len()), &[], data)
    }

    /// [`broadcast`](Self::broadcast) without copying. If the group fails while a stalled peer
    /// could still touch the buffer, it is left empty.
    pub fn broadcast_buffer(&self, root: impl Into<Rank>, data: &mut Buffer) -> Result<(), Error> {
        self.run_on_buffers(
            &Collective::broadcast(root.into(), data.len()),
            &mut Buffer::default(),
            data,
        )
    }

    /// Starts a [`broadcast`](Self::broadcast). The handle gives the buffer back.
    ///
    /// ```
    /// # use verbcast::{Key, Node};
    /// # let node = Node::builder().key(Key::generate()?).build()?;
    /// # let group = node.join(1, 0, &[node.address().clone()])?;
    /// let mut data = node.buffer(1 << 20)?;
    /// data[0] = 1;
    /// let handle = group.start_broadcast(0, data);
    /// assert_eq!(handle.wait()?[0], 1);
    /// # Ok::<(), verbcast::Error>(())
    /// ```
    ///
    /// Until then it cannot be touched:
    ///
    /// ```compile_fail,E0382
    /// # use verbcast::{Key, Node};
    /// # let node = Node::builder().key(Key::generate()?).build()?;
    /// # let group = node.join(1, 0, &[node.address().clone()])?;
    /// let mut data = node.buffer(1 << 20)?;
    /// let handle = group.start_broadcast(0, data);
    /// data[0] = 1;
    /// assert_eq!(handle.wait()?[0], 1);
    /// # Ok::<(), verbcast::Error>(())
    /// ```
    pub fn start_broadcast(&self, root: impl Into<Rank>, data: Buffer) -> Handle<Buffer> {
        let collective = Collective::broadcast(root.into(), data.len());
        self.start_owned(collective, [Buffer::default(), data], |[_, data]| data)
    }

    /// Every collective starts here. Only a caller that is about to block `spins`.
    ///
    /// It is long, so a debug build has it once, and not for each element type and operator.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn start(
        &self,
        collective: &Collective,
        mut operands: Operands<'_>,
        spins: bool,
    ) -> Result<Option<Started>, Box<Error>> {
        match trace::is_on() {
            true => self.start_traced(*collective, operands.reborrow(), spins),
            false => self.start_untraced(collective, operands, spins),
        }
    }

    #[inline(always)]
    pub(crate) fn start_untraced(
        &self,
        collective: &Collective,
        operands: Operands<'_>,
        spins: bool,
    ) -> Result<Option<Started>, Box<Error>> {
        let ticket = self.scope.progress.with_spins(
            if spins { Spinning::of(collective.len) } else { Spinning::Never },
            #[inline(always)]
            |engine, spins| engine.start(self.id, collective, operands, spins),
            |started| Some(!matches!(started, Ok(None))),
        )?;
        Ok(ticket.map(Started::from))
    }

    pub(crate) fn start_owned<T: 'static>(
        &self,
        collective: Collective,
        mut buffers: [Buffer; 2],
        wrap: fn([Buffer; 2]) -> T,
    ) -> Handle<T> {
        let [input, output] = &mut buffers;
        match self.start(&collective, Operands::Buffers(input, output), false) {
            Ok(None) => Handle::ready(wrap(buffers)),
            Ok(Some(ticket)) => Handle::running(&self.scope, self.name, ticket, move |outcome| {
                outcome.buffers.map(wrap)
            })
            .of_collective(self.id, Spinning::of(collective.len)),
            Err(error) => Handle::refused(*error, self.name, Some(wrap(buffers))),
        }
    }

    /// Waits for a queued collective, and puts its buffers back.
    #[inline(never)]
    fn finish(
        &self,
        ticket: Started,
        input: &mut Buffer,
        output: &mut Buffer,
    ) -> Result<(), Error> {
        let (result, buffers) =
            match Handle::running(&self.scope, self.name, ticket, |outcome| outcome.buffers).wait()
            {
                Ok(buffers) => (Ok(()), Some(buffers)),
                Err(failure) => (Err(failure.error), failure.buffers),
            };
        [*input, *output] = buffers.unwrap_or_default();
        result
    }

    #[inline(always)]
    pub(crate) fn run_on_buffers(
        &self,
        collective: &Collective,
        input: &mut Buffer,
        output: &mut Buffer,
    ) -> Result<(), Error> {
        if let Some(ticket) = self.start(collective, Operands::Buffers(input, output), true)? {
            self.finish(ticket, input, output)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn run_on_slices(
        &self,
        collective: &Collective,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Error> {
        let passage = match collective.len {
            ..=SMALL_BYTES => Passage::Inline,
            _ => self.scope.progress.with(|engine| engine.passage(self.id, &{ *collective })),
        };
        match passage {
            Passage::Inline => {
                match self.start(collective, Operands::Slices(input, output), true)? {
                    None => Ok(()),
                    queued => self.run_on_copies(*collective, queued, input, output),
                }
            }
            Passage::Borrowed => self.run_on_borrowed(*collective, input, output),
            Passage::Copied => self.run_on_copies(*collective, None, input, output),
        }
    }

    #[inline(never)]
    fn run_on_borrowed(
        &self,
        collective: Collective,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Error> {
        if let Some(ticket) = self.start(&collective, Operands::Borrowed(input, output), true)? {
            Handle::running(&self.scope, self.name, ticket, |_| Some(()))
                .wait_with(|engine, ticket| engine.resume(self.id, ticket, input, output))?;
        }
        Ok(())
    }

    /// Runs on copies in the pool, which the engine has made already if the call is `queued`.
    #[inline(never)]
    fn run_on_copies(
        &self,
        collective: Collective,
        queued: Option<Started>,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Error> {
        let (pool, rank) = (self.scope.progress.endpoint.pool(), self.rank());
        let (mut input_copy, mut output_copy) = Default::default();
        if let Some(ticket) = queued {
            self.finish(ticket, &mut input_copy, &mut output_copy)?;
        } else {
            input_copy = pool.copy_of(input)?;
            if collective.reads_output(rank) {
                output_copy = pool.copy_of(output)?;
            } else if collective.writes_output(rank) {
                output_copy = pool.recycled(output.len())?;
            }
            self.run_on_buffers(&collective, &mut input_copy, &mut output_copy)?;
        }
        if collective.writes_output(rank) {
            Sink::from(output).copy_from(output_copy[..].into());
        }
        Ok(())
    }
}
