//! Going through the sizes: measuring, printing and judging each, and drawing them all.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::output::{self, Outcome};
use super::progress::Progress;
use super::team::Team;
use super::work::name;
use super::{Args, Op, Work, job};
use crate::plot;
use crate::units::size_text;

/// What those who print have found, which all members then act on.
#[derive(Default, Serialize, Deserialize)]
pub struct Verdict {
    failure: Option<String>,
    stop: bool,
}

impl Verdict {
    fn fatal(failure: Option<String>) -> Self {
        Self { stop: failure.is_some(), failure }
    }

    fn merge(self, other: Self) -> Self {
        Self { failure: self.failure.or(other.failure), stop: self.stop || other.stop }
    }

    pub fn into_result(self) -> Result<()> {
        self.failure.map_or(Ok(()), |failure| bail!(failure))
    }
}

/// `measure` gives an outcome at least at the members that print.
pub fn sweep<T: Team, O: Outcome>(
    args: &Args,
    work: &Work,
    team: &mut T,
    prints: bool,
    mut measure: impl FnMut(&mut T, usize, &Progress) -> Result<Option<O>>,
) -> Result<Verdict> {
    // The members that `recover` starts would inherit the core.
    if work.op != Op::Recover {
        job::pin(team)?;
    }
    let (picture, mut curves) = (args.plot.as_deref().filter(|_| prints), BTreeMap::new());
    let unwritable = picture.and_then(|path| {
        Some(format!("cannot write {}: {}", path.display(), try_writing(path).err()?))
    });
    let mut verdict = team.combine(Verdict::fatal(unwritable), Verdict::merge)?;
    let sizes = work.sizes();
    for (index, &bytes) in sizes.iter().enumerate() {
        if verdict.stop {
            break;
        }
        let subject = format!("size {} of {}, {}", index + 1, sizes.len(), size_text(bytes));
        let outcome = Progress::show(prints.then_some(subject), |it| measure(team, bytes, it))?;
        if let Some(outcome) = outcome.filter(|_| prints) {
            let reader_left = match output::print(&outcome, args.format, index == 0) {
                // Whoever reads the output, such as `head`, has had enough.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => true,
                printed => printed.map(|()| false).context("cannot print the result")?,
            };
            let wrong = (!outcome.verified())
                .then(|| "the data that arrived is not the data that was sent".into());
            let slow = work.min_gbit_s.and_then(|limit| {
                Some(format!("below --min-gbit-s {limit}: {}", outcome.slower_than(limit)?))
            });
            let slow = Verdict { failure: slow, stop: reader_left };
            verdict = Verdict::fatal(wrong).merge(verdict).merge(slow);
            for (curve, gbit_s) in outcome.points() {
                curves.entry(curve).or_insert_with(Vec::new).push((bytes, gbit_s));
            }
        }
        verdict = team.combine(verdict, Verdict::merge)?;
    }
    if let (Some(path), false) = (picture, curves.is_empty()) {
        let pattern = work.pattern.map(|it| format!(" {}", name(it))).unwrap_or_default();
        let both = if work.bidirectional { ", both directions" } else { "" };
        let title = format!("{}{pattern}, {} members{both}", name(work.op), team.members());
        plot::bandwidth(path, &title, &Vec::from_iter(curves))?;
    }
    Ok(verdict)
}

/// Leaves the file as it was, or absent.
fn try_writing(path: &Path) -> io::Result<()> {
    match File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(_) => File::options().append(true).create(true).open(path).map(drop),
    }
}
