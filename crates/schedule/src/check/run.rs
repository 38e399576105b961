//! The symbolic run, and whether it ends at the goal.
//!
//! Nothing that one member does can disable another's step, so all interleavings end alike and
//! one run stands for them all.

use std::collections::{HashMap, VecDeque};

use super::script::{Line, Script};
use super::value::{Ranks, Value, Values};
use super::{Fault, FaultKind, Goal};
use crate::plan::{Place, Rank};

/// How far a member has come.
#[derive(Clone, Copy, Default)]
struct Progress {
    line: usize,
    /// The line's value, once its sources are consumed and it only needs room at its sinks.
    folded: Option<Value>,
    /// How many sources, or then sinks, are known to be ready, so that none is looked at twice.
    ready: usize,
    waits_for: Option<Rank>,
}

pub(super) struct Run<'a> {
    script: &'a Script,
    values: Values,
    progress: Vec<Progress>,
    /// Members that may be able to go on.
    runnable: Vec<Rank>,
    /// By cell.
    output: Vec<Option<Value>>,
    /// By cell.
    scratch: Vec<Option<Value>>,
    /// The unconsumed partials and the room for them, by sender and receiver.
    partials: HashMap<(Rank, Rank), (VecDeque<Value>, usize)>,
    /// For a barrier, whom each member has heard from.
    heard: Vec<Ranks>,
}

impl<'a> Run<'a> {
    pub fn new(script: &'a Script) -> Self {
        let mut output = vec![None; script.cells()];
        let mut heard = Vec::new();
        match script.goal {
            Goal::Broadcast => output[script.cell(script.root, 0)..][..script.blocks as usize]
                .fill(Some(Value::input(script.root))),
            Goal::Barrier => heard.extend(script.ranks().map(Ranks::only)),
            _ => {}
        }
        Self {
            script,
            values: Values::new(script.members),
            progress: vec![Progress::default(); script.members as usize],
            runnable: script.ranks().collect(),
            output,
            scratch: vec![None; script.cells()],
            partials: HashMap::new(),
            heard,
        }
    }

    /// Runs to the end, and returns whether every output was folded in rank order.
    pub fn finish(mut self) -> Result<bool, Fault> {
        let script = self.script;
        while let Some(rank) = self.runnable.pop() {
            let mut progress = self.progress[rank.index()];
            progress.waits_for = self.advance(rank, &mut progress).err();
            self.progress[rank.index()] = progress;
        }
        for (rank, progress) in script.ranks().zip(&self.progress) {
            if let Some(peer) = progress.waits_for {
                return Err(script.lines_of(rank)[progress.line].fault(FaultKind::Deadlock(peer)));
            }
        }
        for rank in script.ranks() {
            for block in 0..script.blocks {
                self.judge(rank, block).map_err(|kind| script.fault_at_end(rank, block, kind))?;
            }
        }
        let mut outputs = self.output.iter().flatten();
        Ok(outputs.all(|&value| self.values.facts(value).ascending.is_some()))
    }

    /// Takes a member's steps until they end, or one has to wait for the peer returned.
    fn advance(&mut self, rank: Rank, progress: &mut Progress) -> Result<(), Rank> {
        let script = self.script;
        for line in &script.lines_of(rank)[progress.line..] {
            if line.result_from.is_none() {
                let value = match progress.folded {
                    Some(value) => value,
                    None => self.fold(line, &mut progress.ready)?,
                };
                progress.folded = Some(value);
                self.store(line, value, &mut progress.ready)?;
                progress.folded = None;
            }
            progress.line += 1;
        }
        Ok(())
    }

    fn read(&self, line: &Line, source: Place) -> Result<Value, Rank> {
        let cell = self.script.cell(line.rank, line.block);
        match source {
            Place::Input => Ok(Value::input(line.rank)),
            Place::Scratch => Ok(self.scratch[cell].expect("the script stores it first")),
            Place::Output => self.output[cell].ok_or_else(|| {
                let store = self.script.store(line.rank, line.block);
                store.and_then(|store| store.result_from).expect("only a result can be late")
            }),
            Place::Peer(peer) => self
                .partials
                .get(&(peer, line.rank))
                .and_then(|it| it.0.front())
                .copied()
                .ok_or(peer),
        }
    }

    fn fold(&mut self, line: &Line, ready: &mut usize) -> Result<Value, Rank> {
        let sources = self.script.sources(line);
        for &source in &sources[*ready..] {
            self.read(line, source)?;
            *ready += 1;
        }
        *ready = 0;
        let mut folded = None;
        for &source in sources {
            let value = self.read(line, source)?;
            folded = Some(folded.map_or(value, |left| self.values.fold(left, value)));
            if let Place::Peer(peer) = source {
                self.partials.entry((peer, line.rank)).and_modify(|it| _ = it.0.pop_front());
                self.hear(line.rank, value);
                self.wake(peer, line.rank);
            }
        }
        Ok(folded.expect("the script has no step without a source"))
    }

    fn store(&mut self, line: &Line, value: Value, ready: &mut usize) -> Result<(), Rank> {
        let (script, rank) = (self.script, line.rank);
        let sinks = script.sinks(line);
        for &sink in &sinks[*ready..] {
            if let Place::Peer(peer) = sink
                && !line.sends_result
                && self.partials.get(&(rank, peer)).is_some_and(|(sent, room)| sent.len() == *room)
            {
                return Err(peer);
            }
            *ready += 1;
        }
        *ready = 0;
        for &sink in sinks {
            match sink {
                Place::Input => unreachable!("the script never stores to the input"),
                Place::Output => self.output[script.cell(rank, line.block)] = Some(value),
                Place::Scratch => self.scratch[script.cell(rank, line.block)] = Some(value),
                Place::Peer(peer) => {
                    if line.sends_result {
                        self.output[script.cell(peer, line.block)] = Some(value);
                        self.hear(peer, value);
                    } else {
                        let edge = self.partials.entry((rank, peer));
                        edge.or_insert_with(|| (VecDeque::new(), script.room(rank, peer)))
                            .0
                            .push_back(value);
                    }
                    self.wake(peer, rank);
                }
            }
        }
        Ok(())
    }

    fn wake(&mut self, rank: Rank, by: Rank) {
        let waits_for = &mut self.progress[rank.index()].waits_for;
        if waits_for.take_if(|peer| *peer == by).is_some() {
            self.runnable.push(rank);
        }
    }

    fn hear(&mut self, rank: Rank, value: Value) {
        if self.script.goal == Goal::Barrier {
            self.heard[rank.index()].add(&self.values.facts(value).contributors);
        }
    }

    /// Whether a member is left with what the goal asks for in one block.
    fn judge(&self, rank: Rank, block: u64) -> Result<(), FaultKind> {
        let script = self.script;
        let complete = |contributors: &Ranks| match contributors.missing(script.members) {
            Some(missing) => Err(FaultKind::ContributorMissing(missing)),
            None => Ok(()),
        };
        if script.goal == Goal::Barrier {
            return complete(&self.heard[rank.index()]);
        } else if !script.has_output(rank, block) {
            return Ok(());
        }
        let value = self.output[script.cell(rank, block)].ok_or(FaultKind::NeverStored)?;
        let facts = self.values.facts(value);
        if let Some(repeated) = facts.repeated {
            return Err(FaultKind::ContributorRepeated(repeated));
        }
        // A broadcast or an allgather has one contributor, so without repeats the value is its own.
        if !matches!(script.goal, Goal::Broadcast | Goal::Allgather) {
            complete(&facts.contributors)?;
            if self.output[script.cell(Rank(0), block)].is_some_and(|first| first != value) {
                return Err(FaultKind::FoldDiffers);
            }
        }
        Ok(())
    }
}
