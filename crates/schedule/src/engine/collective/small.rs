//! Runs a small collective straight through the rings.
//!
//! Its compiled plan works on the caller's own slices, and reads a peer's block where it lies in
//! the ring.

use std::ops::Range;

use verbcast_fabric::{Sink, Source, Stores};

use super::program::{Combine, Instruction, Line, Local, Program};
use super::rings::{Rings, unexpected};
use super::{Call, Collective, Kernel, shape};
use crate::engine::group::Roster;
use crate::engine::message::{Data, Fixed};
use crate::engine::{Error, SMALL_BYTES};
use crate::plan::{Rank, from};

/// How many compiled plans a group keeps.
const PROGRAMS: usize = 64;
const HAS_PART: &str = "a plan uses only memory that has the part";

/// What small collectives keep between calls.
#[derive(Default)]
pub(super) struct Small {
    /// Newest last.
    programs: Vec<Compiled>,
    /// Scratch and spare, for the longest call of any program.
    memory: Vec<u8>,
}

struct Compiled {
    /// The rest of the signature, and all lengths that round up to one power of two.
    shape_key: u64,
    lens: Range<usize>,
    program: Program,
    /// The length that the program has been fitted to, and this member's share of it.
    fitted: Option<usize>,
    own: Range<usize>,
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

/// One call's use of a program.
struct Run<'a> {
    sequence: u64,
    call: Call,
    kernel: Kernel,
    input: Source<'a>,
    /// Output, scratch and spare.
    sinks: [Sink<'a>; 3],
    /// Whether the vector has several shares, or is cut into pieces. Each use is compiled with this as a constant.
    in_parts: bool,
    /// Where in the vector the input and the output start, and the part at hand.
    starts: [usize; 2],
    part: Range<usize>,
}

impl Small {
    /// Returns whether the collective has ended.
    #[inline(always)]
    pub(super) fn run(&mut self, attempt: Attempt<'_>, rings: Rings<'_>) -> Result<bool, Error> {
        let Attempt { sequence, call, collective, input, output, next } = attempt;
        let roster = &*rings.roster;
        let len = collective.len;
        let serves = |it: &Compiled| it.shape_key == call.shape_key && it.lens.contains(&len);
        let known = self.programs.iter().rposition(serves);
        let index = known.unwrap_or_else(|| self.compile(call.shape_key, *collective, roster));
        let (scratch, spare) = self.memory[..2 * len].split_at_mut(len);
        let sinks = [output, scratch, spare].map(Sink::from);
        let input = if collective.in_place { sinks[0].source() } else { input.into() };
        let (kernel, Compiled { program, fitted, own, .. }) =
            (collective.method.kernel, &mut self.programs[index]);
        let mut run = Run {
            sequence,
            call,
            kernel,
            input,
            sinks,
            starts: [0; 2],
            part: 0..len,
            in_parts: false,
        };
        let is_whole = len <= SMALL_BYTES || len <= roster.planner.piece_bytes();
        if is_whole && collective.shares(roster.len()) == 1 {
            return run.follow(program, next, rings);
        }
        if fitted.replace(len) != Some(len) {
            let layout = collective.layout(roster.len());
            let piece_bytes = roster.planner.piece_bytes();
            program.fit(&layout, piece_bytes - piece_bytes % collective.method.element_bytes);
            *own = layout.share(roster.rank.index() % collective.shares(roster.len()) as usize);
        }
        (run.starts, run.in_parts) =
            (collective.extents_with(|| own.clone()).map(|extent| extent.start), true);
        run.follow(program, next, rings)
    }

    #[cold]
    fn compile(&mut self, shape_key: u64, collective: Collective, roster: &Roster) -> usize {
        if self.programs.len() == PROGRAMS {
            self.programs.remove(0);
        }
        let shape = shape(&collective, roster);
        let plan = (collective.method.small)(&roster.planner, &collective, shape);
        let most = collective.len.next_power_of_two();
        let lens = if most == 1 { 0..2 } else { most / 2 + 1..most + 1 };
        self.memory.resize(self.memory.len().max(2 * most), 0);
        self.programs.push(Compiled {
            shape_key,
            lens,
            program: Program::compile(&*plan),
            fitted: None,
            own: 0..0,
        });
        self.programs.len() - 1
    }
}

impl<'a> Run<'a> {
    /// Runs from instruction `*next` on, and returns whether it reached the end.
    #[inline(always)]
    fn follow(
        &mut self,
        program: &Program,
        next: &mut usize,
        mut rings: Rings<'_>,
    ) -> Result<bool, Error> {
        while let Some(&Line { instruction, ref part, is_last }) = program.lines.get(*next) {
            if self.in_parts {
                self.part = part.clone();
            }
            let stalled_on = match instruction {
                Instruction::Send { from, to } => {
                    let (body, is_last) = (([], self.source(from)), is_last || !self.in_parts);
                    (!rings.send(to, self.call.apart(), body, is_last)?).then_some(to)
                }
                Instruction::Receive { from, then, to } => {
                    let ranks = [rings.roster.rank, from];
                    let taken = rings.receive(
                        from,
                        #[inline(always)]
                        |message| self.take(message, then, to, ranks),
                    )?;
                    taken.is_none().then_some(from)
                }
                Instruction::Local { from, then, to } => {
                    self.store(self.source(from), then, to)?;
                    None
                }
            };
            if let Some(rank) = stalled_on {
                return rings
                    .roster
                    .await_member(rank, Some(self.sequence), rings.peers)
                    .map(|()| false);
            }
            *next += 1;
        }
        Ok(true)
    }

    #[inline(always)]
    fn source(&self, place: Local) -> Source<'a> {
        match place {
            Local::Input if self.in_parts => {
                self.input.slice(from(self.starts[0], &self.part)).expect(HAS_PART)
            }
            Local::Input => self.input,
            _ => self.sink(place).source(),
        }
    }

    #[inline(always)]
    fn sink(&self, place: Local) -> Sink<'a> {
        let [output, scratch, spare] = self.sinks;
        let (whole, start) = match place {
            Local::Output => (output, self.starts[1]),
            Local::Scratch => (scratch, 0),
            Local::Spare | Local::Input => (spare, 0),
        };
        if self.in_parts { whole.slice(from(start, &self.part)).expect(HAS_PART) } else { whole }
    }

    #[inline(always)]
    fn store(&self, value: Source<'_>, then: Combine, to: Local) -> Result<(), Error> {
        let sink = self.sink(to);
        let sources = match then {
            Combine::Copy => {
                sink.store_from(value, Stores::Cached);
                return Ok(());
            }
            Combine::After(left) => [self.source(left), value],
            Combine::Before(right) => [value, self.source(right)],
        };
        Error::unless_folded((self.kernel)(&sources, &[sink], Stores::Cached))
    }

    /// Returns the length of the message's block.
    #[inline(always)]
    fn take(
        &self,
        message: &[u8],
        then: Combine,
        to: Local,
        [me, from]: [Rank; 2],
    ) -> Result<usize, Error> {
        match Data::parse(message) {
            Some((data, block)) if data.call == self.call && block.len() == self.part.len() => {
                self.store(block.into(), then, to).map(|()| block.len())
            }
            _ => Err(unexpected(message, self.call.apart(), me, from)),
        }
    }
}
