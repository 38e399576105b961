//! What the members of a new generation tell each other about the streams of earlier ones.
//!
//! Each member's report reaches all others over the overlay. From the same reports they all work
//! out the same: who carries on, who lacks which blocks, and where a departed sender's stream ends.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Edition;
use crate::engine::group::Roster;
use crate::engine::message::{Control, GroupControl};
use crate::engine::peers::Peers;
use crate::engine::{Error, Generation, MAX_BLOCKS};
use crate::plan::{Binomial, Place, Plan, Rank, Shape, Step};

/// The most runs of blocks that are reported for one message. Later ones are sent again.
pub(in crate::engine) const MAX_RUNS: usize = 32;
const ENTRIES_PER_MESSAGE: usize = 16;
/// The most entries of one member's report.
const MAX_ENTRIES: usize = 1 << 20;

/// Names a member's stream of messages in all generations: where it first joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(in crate::engine) struct Origin(pub(in crate::engine) Generation, pub(in crate::engine) Rank);

/// What a member brings of its own.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(in crate::engine) struct Legacy {
    pub(in crate::engine) origin: Origin,
    /// The last generation that it saw formed.
    pub(in crate::engine) committed: Edition,
    /// The ID of its last post.
    pub(in crate::engine) last_id: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::engine) enum Entry {
    /// It took part in this generation, or tried to.
    Entered(Edition),
    /// The last post of a stream that it has seen, if any.
    Seen(Origin, u64),
    /// Of this message it has seen the post, and holds only these blocks.
    Lacks(Origin, u64, Vec<Range<u64>>),
    /// The last entry. A new member has no legacy.
    End(Option<Legacy>),
    /// The generation that it last saw formed struck this legacy, whose member may not know.
    Struck(Origin),
}

#[derive(Default)]
struct Report {
    entered: Vec<Edition>,
    struck: Vec<Origin>,
    seen: HashMap<Origin, u64>,
    lacks: BTreeMap<(Origin, u64), Vec<Range<u64>>>,
    legacy: Option<Legacy>,
    ended: bool,
}

/// All members' reports, by rank.
#[derive(Default)]
pub(in crate::engine) struct Handover {
    reports: Vec<Report>,
    ended: usize,
    /// The legacies that [`settle`](Self::settle) has struck.
    pub(super) struck: Vec<Origin>,
}

impl Handover {
    /// Sends this member's report.
    pub(super) fn send(
        &mut self,
        entries: &[Entry],
        roster: &Roster,
        peers: &mut Peers,
    ) -> Result<(), Error> {
        entries
            .chunks(ENTRIES_PER_MESSAGE)
            .try_for_each(|entries| self.take(roster.rank, entries.to_vec(), roster, peers))
    }

    /// Takes a part of the report of `author`, and passes it on.
    pub(in crate::engine) fn take(
        &mut self,
        author: Rank,
        entries: Vec<Entry>,
        roster: &Roster,
        peers: &mut Peers,
    ) -> Result<(), Error> {
        let malformed = || Error::protocol(author, "its report is malformed");
        self.reports.resize_with(roster.members.len(), Report::default);
        let report = self.reports.get_mut(author.index()).ok_or_else(malformed)?;
        for entry in entries.iter().cloned() {
            let Report { entered, struck, seen, lacks, .. } = &*report;
            if report.ended
                || entered.len() + struck.len() + seen.len() + lacks.len() >= MAX_ENTRIES
            {
                return Err(malformed());
            }
            match entry {
                Entry::Entered(edition) => report.entered.push(edition),
                Entry::Struck(origin) => report.struck.push(origin),
                Entry::Seen(origin, id) => _ = report.seen.insert(origin, id),
                Entry::Lacks(origin, id, runs) => {
                    let bounds =
                        runs.iter().flat_map(|run| [run.start, run.end]).chain([MAX_BLOCKS]);
                    if id == 0 || runs.len() > MAX_RUNS || !bounds.is_sorted() {
                        return Err(malformed());
                    }
                    report.lacks.insert((origin, id), runs);
                }
                Entry::End(legacy) => {
                    (report.legacy, report.ended) = (legacy, true);
                    self.ended += 1;
                }
            }
        }
        let message = Control::Group(GroupControl::Report { author, entries });
        let tree = Binomial::new(Shape {
            members: roster.len(),
            rank: roster.rank,
            root: author,
            blocks: 1,
        });
        let (mut cursor, mut step) = (0, Step::default());
        while tree.next(&mut cursor, &mut step) {
            if let [Place::Peer(child)] = step.sinks[..]
                && let Some(link) = roster.sending(child, peers)
            {
                message.send(link, roster.channel);
            }
        }
        Ok(())
    }

    /// Once all reports are here, strikes the legacy of members that missed the newest generation
    /// which any saw formed, or were struck in it: their streams have gaps, so they start afresh.
    pub(super) fn settle(&mut self) -> bool {
        if self.ended == 0 || self.ended != self.reports.len() {
            return false;
        }
        let newest = self.legacies().map(|(_, legacy)| legacy.committed).max();
        let is_newest = |report: &&Report| report.legacy.map(|it| it.committed) == newest;
        let struck: HashSet<_> =
            self.reports.iter().filter(is_newest).flat_map(|it| &it.struck).copied().collect();
        for report in &mut self.reports {
            let missed = newest.is_none_or(|newest| !report.entered.contains(&newest));
            let legacy = report.legacy.take_if(|it| missed || struck.contains(&it.origin));
            self.struck.extend(legacy.map(|it| it.origin));
        }
        true
    }

    /// Whether all of a member's report is here.
    pub(in crate::engine) fn has_ended(&self, rank: Rank) -> bool {
        self.reports.get(rank.index()).is_some_and(|report| report.ended)
    }

    /// What a member brings, if it carries on from an earlier generation.
    pub(in crate::engine) fn legacy(&self, rank: Rank) -> Option<Legacy> {
        self.reports.get(rank.index())?.legacy
    }

    /// All members that carry on.
    pub(in crate::engine) fn legacies(&self) -> impl Iterator<Item = (Rank, Legacy)> {
        (0..).map(Rank).zip(&self.reports).filter_map(|(rank, report)| Some((rank, report.legacy?)))
    }

    /// The last post of a stream that a member has seen.
    pub(in crate::engine) fn seen(&self, rank: Rank, origin: Origin) -> u64 {
        self.reports[rank.index()].seen.get(&origin).copied().unwrap_or(0)
    }

    /// The ID up to which a member holds all of a stream's messages to it.
    pub(in crate::engine) fn held(&self, rank: Rank, origin: Origin) -> u64 {
        let first = self.reports[rank.index()].lacks.range((origin, 0)..=(origin, u64::MAX)).next();
        first.map_or(self.seen(rank, origin), |((_, id), _)| id - 1)
    }

    /// If a member that carries on lacks a message to it: the runs of blocks that it has.
    pub(in crate::engine) fn lacks(
        &self,
        rank: Rank,
        origin: Origin,
        id: u64,
    ) -> Option<&[Range<u64>]> {
        self.legacy(rank).filter(|legacy| legacy.origin != origin)?;
        let partly = self.reports[rank.index()].lacks.get(&(origin, id));
        partly.map(Vec::as_slice).or((id > self.seen(rank, origin)).then_some(&[]))
    }

    /// How far each receiver of a stream got, of those that had joined by `generation`.
    pub(in crate::engine) fn progress(
        &self,
        origin: Origin,
        generation: Generation,
    ) -> impl Iterator<Item = (Rank, u64)> {
        let receivers =
            self.legacies().filter(move |(_, it)| it.origin != origin && it.origin.0 <= generation);
        receivers.map(move |(rank, _)| (rank, self.held(rank, origin)))
    }
}
