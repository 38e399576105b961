//! Runs a plan on one small block, straight through the rings.
//!
//! The plan is compiled once into instructions that each involve at most one peer. They work on
//! the caller's own slices, and read a peer's block where it lies in the ring.

use verbcast_fabric::{Link, Sink, Source, Stores};

use super::{Call, Kernel};
use crate::engine::Error;
use crate::engine::group::Roster;
use crate::engine::message::{Data, Fixed, HEAD_BYTES, Open, head_of};
use crate::engine::peers::Peers;
use crate::plan::{Place, Plan, Rank, Step};

/// Local memory. All but the input can be stored to.
#[derive(Clone, Copy, PartialEq)]
enum Local {
    Output,
    Scratch,
    /// Holds a fold that is not finished, or has no local sink.
    Spare,
    Input,
}

#[derive(Clone, Copy)]
enum Instruction {
    Send { from: Local, to: Rank },
    Receive { from: Rank, then: Combine, to: Local },
    Local { from: Local, then: Combine, to: Local },
}

/// What happens to a value before it is stored.
#[derive(Clone, Copy)]
enum Combine {
    Copy,
    /// It is folded in after this one.
    After(Local),
    /// It is folded in before this one.
    Before(Local),
}

pub(super) struct Program(Box<[Instruction]>);

/// One call's use of a program.
pub(super) struct Run<'a> {
    pub(super) sequence: u64,
    pub(super) call: Call,
    pub(super) kernel: Kernel,
    pub(super) input: Source<'a>,
    /// Output, scratch and spare.
    pub(super) sinks: [Sink<'a>; 3],
    /// How many more times to look at a link before giving up for now.
    pub(super) spins: u32,
}

fn local(place: Place) -> Result<Local, Rank> {
    match place {
        Place::Input => Ok(Local::Input),
        Place::Output => Ok(Local::Output),
        Place::Scratch => Ok(Local::Scratch),
        Place::Peer(rank) => Err(rank),
    }
}

impl Program {
    pub(super) fn compile(plan: &dyn Plan) -> Self {
        let (mut cursor, mut step, mut code) = (0, Step::default(), Vec::new());
        while plan.next(&mut cursor, &mut step) {
            let last = step.sinks.iter().find_map(|&sink| local(sink).ok()).unwrap_or(Local::Spare);
            let value = Self::compile_fold(&step.sources, last, &mut code);
            code.extend(step.sinks.iter().filter_map(|&sink| match local(sink) {
                Ok(to) if to == value => None,
                Ok(to) => Some(Instruction::Local { from: value, then: Combine::Copy, to }),
                Err(to) => Some(Instruction::Send { from: value, to }),
            }));
        }
        Self(code.into())
    }

    /// Folds pairwise, from the left, with the last fold storing to `last`. Returns where the
    /// value is then.
    fn compile_fold(sources: &[Place], last: Local, code: &mut Vec<Instruction>) -> Local {
        let mut value = local(sources[0]);
        for (index, &source) in sources.iter().enumerate().skip(1) {
            let to = if index + 1 == sources.len() { last } else { Local::Spare };
            match (value, local(source)) {
                (Ok(left), Ok(from)) => {
                    code.push(Instruction::Local { from, then: Combine::After(left), to })
                }
                (Ok(left), Err(from)) => {
                    code.push(Instruction::Receive { from, then: Combine::After(left), to })
                }
                (Err(from), Ok(right)) => {
                    code.push(Instruction::Receive { from, then: Combine::Before(right), to })
                }
                (Err(first), Err(from)) => code.extend([
                    Instruction::Receive { from: first, then: Combine::Copy, to: Local::Spare },
                    Instruction::Receive { from, then: Combine::After(Local::Spare), to },
                ]),
            }
            value = Ok(to);
        }
        value.unwrap_or_else(|from| {
            code.push(Instruction::Receive { from, then: Combine::Copy, to: last });
            last
        })
    }

    /// Runs from instruction `*next` on. Returns whether it reached the end.
    #[inline(always)]
    pub(super) fn run(
        &self,
        next: &mut usize,
        run: &mut Run<'_>,
        roster: &mut Roster,
        peers: &mut Peers,
    ) -> Result<bool, Error> {
        while let Some(&instruction) = self.0.get(*next) {
            let stalled_on = match instruction {
                Instruction::Send { from, to } => {
                    (!run.send(from, to, roster, peers)?).then_some(to)
                }
                Instruction::Receive { from, then, to } => {
                    (!run.receive(from, then, to, roster, peers)?).then_some(from)
                }
                Instruction::Local { from, then, to } => {
                    run.store(run.source(from), then, to)?;
                    None
                }
            };
            if let Some(rank) = stalled_on {
                return roster.await_member(rank, Some(run.sequence), peers).map(|()| false);
            }
            *next += 1;
        }
        Ok(true)
    }
}

impl<'a> Run<'a> {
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
        if let Some(credit) = member.calls.consumed(self.call.len as usize)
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
            Some((data, block))
                if data.call == self.call && block.len() as u64 == self.call.len =>
            {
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
