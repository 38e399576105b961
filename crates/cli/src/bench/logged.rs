//! `--logged`: the operations run in a logged group of the same members.

use anyhow::{Context, Result};
use verbcast::Group;

use super::Work;
use super::method::{Measured, Workload, measure};
use super::progress::Progress;
use super::team::Team;

/// A workload, and the group that it runs in. The team's own group carries everything else.
struct Logged<W>(W, Group);

/// Measures the workload that `make` gives, with a log if `work` asks for one.
pub fn measure_calls<W: Workload<Group>>(
    team: &mut Group,
    work: &Work,
    progress: &Progress,
    make: impl FnOnce(&Group) -> Result<W>,
) -> Result<Measured> {
    if !work.logged {
        let mut workload = make(team)?;
        return measure(team, &mut workload, work, progress);
    }
    let id = team.spread(fastrand::u64(..))?;
    let group =
        team.node().join_logged(id, Group::members(team), 0)?.context("there are no spares")?;
    let mut logged = Logged(make(&group)?, group);
    let measured = measure(team, &mut logged, work, progress)?;
    logged.1.close()?;
    Ok(measured)
}

impl<W: Workload<Group>> Workload<Group> for Logged<W> {
    /// Each batch follows a checkpoint, so the log's memory is used again as in a long run.
    fn prepare(&mut self, _: &Group, batch: u64) -> Result<()> {
        self.1.region(batch)?;
        self.1.checkpoint(|_| Ok(()))?;
        self.0.prepare(&self.1, batch)
    }

    fn run(&mut self, _: &mut Group, count: u64) -> Result<()> {
        self.0.run(&mut self.1, count)
    }

    fn verify(&mut self, _: &mut Group, batch: u64) -> Result<bool> {
        self.0.verify(&mut self.1, batch)
    }
}
