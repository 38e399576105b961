//! A plan for small blocks, compiled into instructions that each involve at most one peer.

use std::ops::Range;

use crate::plan::{Layout, Place, Plan, Rank, Step};

/// Local memory. All but the input can be stored to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Local {
    Output,
    Scratch,
    /// Holds a fold that is not finished, or has no local sink.
    Spare,
    Input,
}

#[derive(Clone, Copy)]
pub(super) enum Instruction {
    Send { from: Local, to: Rank },
    Receive { from: Rank, then: Combine, to: Local },
    Local { from: Local, then: Combine, to: Local },
}

/// What happens to a value before it is stored.
#[derive(Clone, Copy)]
pub(super) enum Combine {
    Copy,
    /// It is folded in after this one.
    After(Local),
    /// It is folded in before this one.
    Before(Local),
}

pub(super) struct Line {
    pub(super) instruction: Instruction,
    /// The part of the vector that it works on, once the program has been fitted.
    pub(super) part: Range<usize>,
    /// Whether that is the end of its block.
    pub(super) is_last: bool,
}

pub(super) struct Program {
    /// Each instruction, with its block.
    code: Box<[(Instruction, u32)]>,
    pub(super) lines: Vec<Line>,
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
        let (mut cursor, mut step, mut code, mut all) =
            (0, Step::default(), Vec::new(), Vec::new());
        while plan.next(&mut cursor, &mut step) {
            let last = step.sinks.iter().find_map(|&sink| local(sink).ok()).unwrap_or(Local::Spare);
            let value = Self::compile_fold(&step.sources, last, &mut code);
            // Peers go first, so that the local copies take place while the value travels.
            let (away, here): (Vec<_>, Vec<_>) =
                step.sinks.iter().partition(|it| local(**it).is_err());
            code.extend(away.into_iter().chain(here).filter_map(|sink| match local(sink) {
                Ok(to) if to == value => None,
                Ok(to) => Some(Instruction::Local { from: value, then: Combine::Copy, to }),
                Err(to) => Some(Instruction::Send { from: value, to }),
            }));
            all.extend(code.drain(..).map(|instruction| (instruction, step.block as u32)));
        }
        let line = |&(instruction, _)| Line { instruction, part: 0..0, is_last: true };
        Self { lines: all.iter().map(line).collect(), code: all.into() }
    }

    /// Gives each instruction a line for each piece of its block. An empty block has none, which
    /// keeps a call within its credit in any group.
    pub(super) fn fit(&mut self, layout: &Layout, piece_bytes: usize) {
        self.lines.clear();
        for &(instruction, block) in &self.code {
            let Range { mut start, end } = layout.share(block as usize);
            while start < end {
                let part = start..end.min(start + piece_bytes);
                start = part.end;
                self.lines.push(Line { instruction, part, is_last: start == end });
            }
        }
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
}
