//! Runs a small collective straight through the rings.
//!
//! Its compiled plan works on the caller's own slices, and reads a peer's block where it lies in
//! the ring.

use verbcast_fabric::{Link, Sink, Source, Stores};

use super::program::{Combine, Instruction, Local, Program};
use super::{Call, Collective, Kernel, shape};
use crate::engine::Error;
use crate::engine::group::Roster;
use crate::engine::message::{Data, Fixed, HEAD_BYTES, Open, head_of};
use crate::engine::peers::Peers;
use crate::plan::Rank;

/// How many compiled plans a group keeps.
const PROGRAMS: usize = 64;

/// What small collectives keep between calls.
#[derive(Default)]
pub(super) struct Small {
    /// By the signature, with its length rounded up to a power of two. Newest last.
    programs: Vec<((u64, usize), Program)>,
    /// Scratch and spare.
    memory: Vec<u8>,
}

/// A small collective, and how far it has come.
pub(super) struct Attempt<'a> {
    pub(super) sequence: u64,
    pub(super) call: Call,
    pub(super) collective: &'a Collective,
    pub(super) input: &'a [u8],
    pub(super) output: &'a mut [u8],
    /// The next instruction.
    pub(super) next: &'a mut usize,
}

/// One call's use of a program. Its views are of the block at hand.
struct Run<'a> {
    sequence: u64,
    call: Call,
    kernel: Kernel,
    input: Source<'a>,
    /// Output, scratch and spare.
    sinks: [Sink<'a>; 3],
    /// How many more times to look at a link before giving up for now.
    spins: u32,
}

impl Small {
    /// Returns whether the collective has ended.
    #[inline(always)]
    pub(super) fn run(
        &mut self,
        attempt: Attempt<'_>,
        spins: u32,
        roster: &mut Roster,
        peers: &mut Peers,
    ) -> Result<bool, Error> {
        let Attempt { sequence, call, collective, input, output, next } = attempt;
        let (key, len) = ((call.shape_key, collective.len.next_power_of_two()), collective.len);
        let known = self.programs.iter().rposition(|(known, _)| *known == key);
        let index = known.unwrap_or_else(|| self.compile(key, *collective, roster));
        if self.memory.len() < 2 * len {
            self.memory.resize(2 * len, 0);
        }
        let (scratch, spare) = self.memory[..2 * len].split_at_mut(len);
        let sinks = [output, scratch, spare].map(Sink::from);
        let input = if collective.in_place { sinks[0].source() } else { input.into() };
        let mut run = Run { sequence, call, kernel: collective.method.kernel, input, sinks, spins };
        let program = &self.programs[index].1;
        match collective.shares(roster.len()) {
            1 => run.follow(program, next, |_, _| true, roster, peers),
            _ => run.follow_in_shares(program, next, *collective, roster, peers),
        }
    }

    #[cold]
    fn compile(&mut self, key: (u64, usize), collective: Collective, roster: &Roster) -> usize {
        if self.programs.len() == PROGRAMS {
            self.programs.remove(0);
        }
        let shape = shape(&collective, roster);
        let plan = (collective.method.small)(&roster.planner, &collective, shape);
        self.programs.push((key, Program::compile(&*plan)));
        self.programs.len() - 1
    }
}

impl<'a> Run<'a> {
    /// Runs from instruction `*next` on, and returns whether it reached the end. `focus` sets the
    /// views to a block, or says that it is to be left out.
    #[inline(always)]
    fn follow(
        &mut self,
        program: &Program,
        next: &mut usize,
        focus: impl Fn(&mut Self, u32) -> bool,
        roster: &mut Roster,
        peers: &mut Peers,
    ) -> Result<bool, Error> {
        while let Some(&(instruction, block)) = program.0.get(*next) {
            let stalled_on = match instruction {
                _ if !focus(self, block) => None,
                Instruction::Send { from, to } => {
                    (!self.send(from, to, roster, peers)?).then_some(to)
                }
                Instruction::Receive { from, then, to } => {
                    (!self.receive(from, then, to, roster, peers)?).then_some(from)
                }
                Instruction::Local { from, then, to } => {
                    self.store(self.source(from), then, to)?;
                    None
                }
            };
            if let Some(rank) = stalled_on {
                return roster.await_member(rank, Some(self.sequence), peers).map(|()| false);
            }
            *next += 1;
        }
        Ok(true)
    }

    /// Empty shares are left out, which keeps a call within its credit in any group.
    #[inline(never)]
    fn follow_in_shares(
        mut self,
        program: &Program,
        next: &mut usize,
        collective: Collective,
        roster: &mut Roster,
        peers: &mut Peers,
    ) -> Result<bool, Error> {
        let (layout, input, [output, scratch, spare]) =
            (collective.layout(roster.len()), self.input, self.sinks);
        let [read, written] = collective.extents_with(|| layout.share(roster.rank.index()));
        let focus = |run: &mut Self, block: u32| {
            let share = layout.share(block as usize);
            let from = |start| share.start.wrapping_sub(start)..share.end.wrapping_sub(start);
            // A plan never uses an input or an output that lacks the share.
            let spare = spare.slice(from(0)).unwrap_or(spare);
            run.input = input.slice(from(read.start)).unwrap_or(spare.source());
            let output = output.slice(from(written.start)).unwrap_or(spare);
            run.sinks = [output, scratch.slice(from(0)).unwrap_or(spare), spare];
            !share.is_empty()
        };
        self.follow(program, next, focus, roster, peers)
    }

    #[inline(always)]
    fn len(&self) -> usize {
        self.source(Local::Spare).len()
    }

    #[inline(always)]
    fn source(&self, place: Local) -> Source<'a> {
        if place == Local::Input { self.input } else { self.sink(place).source() }
    }

    #[inline(always)]
    fn sink(&self, place: Local) -> Sink<'a> {
        let [output, scratch, spare] = self.sinks;
        match place {
            Local::Output => output,
            Local::Scratch => scratch,
            Local::Spare | Local::Input => spare,
        }
    }

    #[inline(always)]
    fn store(&self, value: Source<'_>, then: Combine, to: Local) -> Result<(), Error> {
        let sink = self.sink(to);
        let sources = match then {
            Combine::Copy => {
                sink.copy_from(value);
                return Ok(());
            }
            Combine::After(left) => [self.source(left), value],
            Combine::Before(right) => [value, self.source(right)],
        };
        Error::unless_folded((self.kernel)(&sources, &[sink], Stores::Cached))
    }

    /// Polls `link` until `ready`, for as long as the spins last.
    #[inline(always)]
    fn spin(&mut self, link: &mut Link, ready: impl Fn(&mut Link) -> bool) {
        while !ready(link) && self.spins > 0 {
            self.spins -= 1;
            // Looking less often leaves the line with the peer while it writes.
            std::hint::spin_loop();
            if self.spins.is_multiple_of(16) {
                link.poll();
            }
        }
    }

    #[inline(always)]
    fn send(
        &mut self,
        from: Local,
        to: Rank,
        roster: &mut Roster,
        peers: &mut Peers,
    ) -> Result<bool, Error> {
        let (block, reached) = (self.source(from), roster.reach(to, peers)?);
        let member = &mut roster.members[to.index()];
        let Some(link) =
            peers.link_mut(member.peer).filter(|_| reached && member.calls.spend(block.len()))
        else {
            return Ok(false);
        };
        if link.has_backlog() {
            // The receiver is far behind, so waiting would not pay: messages batch in the backlog.
            link.poll();
        } else {
            self.spin(link, |link| link.can_reserve(HEAD_BYTES + size_of::<Data>() + block.len()));
        }
        Sink::from(Data { call: self.call }.send(link, roster.channel, block.len()))
            .copy_from(block);
        link.flush();
        Ok(true)
    }

    #[inline(always)]
    fn receive(
        &mut self,
        from: Rank,
        then: Combine,
        to: Local,
        roster: &mut Roster,
        peers: &mut Peers,
    ) -> Result<bool, Error> {
        let member = &mut roster.members[from.index()];
        if let Some(message) = member.calls.front() {
            self.take(message, then, to, roster.rank, from)?;
            member.calls.pop();
        } else {
            let Some((channel, link)) = member.channel.zip(peers.link_mut(member.peer)) else {
                return Ok(false);
            };
            self.spin(link, |link| link.has_arrivals());
            // Anything else in the ring is for the engine's next turn.
            match link.peek() {
                Some(message) if head_of(message) == Some(Data::head(channel)) => {
                    self.take(message, then, to, roster.rank, from)?
                }
                _ => return Ok(false),
            }
            link.consume();
        }
        if let Some(credit) = member.calls.consumed(self.len())
            && let Some(link) = roster.sending(from, peers)
        {
            credit.send(link, roster.channel, 0);
            link.flush();
        }
        Ok(true)
    }

    #[inline(always)]
    fn take(
        &self,
        message: &[u8],
        then: Combine,
        to: Local,
        me: Rank,
        from: Rank,
    ) -> Result<(), Error> {
        match Data::parse(message) {
            Some((data, block)) if data.call == self.call && block.len() == self.len() => {
                self.store(block.into(), then, to)
            }
            _ => Err(unexpected(message, self.call, me, from)),
        }
    }
}

/// Why a message of a collective is not what `call` needs next from its sender.
#[cold]
pub(super) fn unexpected(message: &[u8], call: Call, me: Rank, from: Rank) -> Error {
    let theirs = Data::parse(message).map(|(data, _)| data.call);
    let theirs = theirs.or_else(|| Open::parse(message).map(|(open, _)| open.call));
    let mismatch = theirs.and_then(|theirs| call.agree(&theirs, me, from).err());
    mismatch.unwrap_or_else(|| Error::protocol(from, "a message does not fit its call"))
}
