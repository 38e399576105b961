//! Starting a collective, and seeing it through while its caller is at hand.

use super::group::Group;
use super::transfer::Slices;
use super::{
    Collective, Engine, Error, GROUP_TURN_BYTES, GroupId, Kind, Operands, TURN_BYTES, Ticket,
    find_group,
};

/// How many turns a caller that stays may make.
const MOST_TURNS: usize = 32;

/// How a collective gets at slices, which no peer may touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passage {
    /// It runs inline on [`Operands::Slices`], unless it stalls.
    Inline,
    /// It passes [`Operands::Borrowed`] on block by block.
    Borrowed,
    /// It needs whole copies in the pool, which are best made outside the engine.
    Copied,
}

impl Engine {
    /// Starts a collective. A small one runs inline, and so does one of up to 1 MiB within a host,
    /// looking at the links up to `spins` times before it is queued. Returns `None` if it is
    /// complete. On an error the operands are not taken.
    ///
    /// The whole path is inlined, and the error boxed, so that the call and its result stay in
    /// registers: copying them through the stack costs more than all the rest.
    #[inline(always)]
    pub fn start(
        &mut self,
        id: GroupId,
        collective: &Collective,
        mut operands: Operands<'_>,
        spins: u32,
    ) -> Result<Option<Ticket>, Box<Error>> {
        let Some(group) = find_group(&mut self.groups, id) else {
            return self.start_logged(id, *collective, operands.reborrow(), spins);
        };
        let ((input, output), roster) = (operands.as_slices(), &group.roster);
        group.check_running()?;
        let lens = [input.len(), output.len()];
        collective.admit(roster.rank, roster.len(), lens, &roster.planner.tuning)?;
        let spins = spins.min(roster.most_spins);
        let (peers, resources) = (&mut self.peers, &mut self.resources);
        match group.collectives.start(
            collective,
            &mut operands,
            spins,
            &mut group.roster,
            peers,
            resources,
        ) {
            Ok(None) => Ok(None),
            Ok(Some(ticket)) => {
                let planner = &group.roster.planner;
                let fits = planner.is_in_memory()
                    && !collective.is_small(planner)
                    && collective.len <= GROUP_TURN_BYTES;
                Ok(self.see_through(
                    id.index,
                    ticket,
                    operands.reborrow(),
                    if fits { spins } else { 0 },
                ))
            }
            Err(error) => Err(self.fail(id.index, error).into()),
        }
    }

    /// Gives a call that has been queued its first turn, and more while the `spins` last. If it
    /// has succeeded by then, it needs no ticket.
    #[inline(never)]
    fn see_through(
        &mut self,
        index: usize,
        ticket: usize,
        mut operands: Operands<'_>,
        spins: u32,
    ) -> Option<Ticket> {
        let stays = spins != 0 && !matches!(operands, Operands::Slices(..));
        let slices = match &mut operands {
            Operands::Borrowed(input, output) => {
                Some(Slices { ticket, input: (*input).into(), output: (*output).into() })
            }
            _ => None,
        };
        self.run_now_with(index, slices.as_ref());
        if !stays {
            return Some(Ticket(ticket));
        }
        // Other work may come in too, so all of these turns together get the bytes of one.
        let (mut looks, mut bytes) = (0..spins, 0);
        while self.resources.tickets.is_pending(ticket)
            && bytes < TURN_BYTES
            && looks.any(|_| self.peers.look())
        {
            self.turn_with(slices.as_ref(), &mut bytes);
            bytes += TURN_BYTES / MOST_TURNS;
        }
        let Some([input, output]) = self.resources.tickets.take_success(ticket) else {
            return Some(Ticket(ticket));
        };
        if let Operands::Buffers(input_place, output_place) = operands {
            (*input_place, *output_place) = (input, output);
        }
        None
    }

    /// For a caller that begins to wait for a collective: gives it a turn before the links are read.
    /// A small one then spins as in [`start`](Self::start), and reads its messages where they lie.
    /// Returns whether it was the call that runs.
    pub fn hasten(&mut self, id: GroupId, ticket: &Ticket, spins: u32) -> bool {
        let runs = find_group(&mut self.groups, id).is_some_and(|group| {
            group.collectives.hasten(ticket.0, spins.min(group.roster.most_spins))
        });
        if runs {
            self.run_now(id.index);
        }
        runs
    }

    /// How a collective is best given the caller's slices.
    pub fn passage(&mut self, id: GroupId, collective: &Collective) -> Passage {
        // A logged group is not found. It never borrows, since it may have to run a call again.
        let Some(Group { roster, .. }) = find_group(&mut self.groups, id) else {
            return Passage::Copied;
        };
        // A root with several receivers does better to copy its vector once for all of them.
        let feeds_many = collective.starts_full(roster.rank) && roster.len() > 2;
        if collective.is_small(&roster.planner) {
            Passage::Inline
        } else if roster.planner.is_in_memory() && collective.kind != Kind::Exchange && !feeds_many
        {
            Passage::Borrowed
        } else {
            Passage::Copied
        }
    }

    /// Moves the collective of `ticket` on, with the operands that it borrows. Its waker is woken
    /// whenever this is needed. The next [`turn`](Self::turn) says whether anything has moved.
    pub fn resume(&mut self, id: GroupId, ticket: &Ticket, input: &[u8], output: &mut [u8]) {
        // A group that is being left still finishes its calls.
        if self.groups.get(id.index).is_some_and(|group| group.serial == id.serial) {
            let slices = Slices { ticket: ticket.0, input: input.into(), output: output.into() };
            self.has_resumed |= self.run_now_with(id.index, Some(&slices));
        }
    }
}
