//! Streams pass from one generation to the next.

use std::collections::HashMap;
use std::mem;

use super::{Large, Streams};
use crate::engine::group::Roster;
use crate::engine::recovery::{Departure, Entry, Origin, Recovery};
use crate::engine::{Error, Generation, Resources};
use crate::plan::Rank;

/// Where a departed member's stream ended here. Members that missed the generation in which it
/// did must come to the same end.
pub(super) struct Ending {
    origin: Origin,
    id: u64,
    generation: Generation,
}

impl Streams {
    /// What this member holds of the others' streams.
    pub(in crate::engine) fn holdings(&self, roster: &Roster) -> Vec<Entry> {
        let mut entries: Vec<_> =
            self.endings.iter().map(|it| Entry::Seen(it.origin, it.id)).collect();
        for member in roster.members.iter().filter(|member| member.stream.seen != 0) {
            entries.push(Entry::Seen(member.origin, member.stream.seen));
            for (id, large) in member.stream.large.iter() {
                entries
                    .extend(large.partly_held().map(|runs| Entry::Lacks(member.origin, id, runs)));
            }
        }
        entries
    }

    /// Takes over from the `old` streams, by the reports. Those of departed members stay there,
    /// to be read to their end.
    pub(in crate::engine) fn inherit(
        &mut self,
        roster: &mut Roster,
        old: Option<(&mut Self, &mut Roster)>,
        recovery: &mut Recovery,
        resources: &mut Resources,
    ) -> Result<(), Error> {
        self.sender.paused = true;
        let old = old.filter(|_| self.handover.legacy(roster.rank).is_some());
        let mut ranks = HashMap::new();
        for (rank, legacy) in self.handover.legacies() {
            let member = &mut roster.members[rank.index()];
            member.origin = legacy.origin;
            // A new member starts with each sender's next message.
            if old.is_none() {
                let lane = &mut member.stream;
                (lane.seen, lane.reported) = (legacy.last_id, legacy.last_id);
            }
            ranks.insert(legacy.origin, rank);
        }
        let Some((old, old_roster)) = old else { return Ok(()) };
        recovery.carried_on = true;
        let renumbered: Vec<_> =
            old_roster.members.iter().map(|it| ranks.get(&it.origin).copied()).collect();
        let oldest = self.handover.legacies().map(|(_, legacy)| legacy.committed.0).min();
        self.endings = mem::take(&mut old.endings);
        self.endings.retain(|ending| oldest < Some(ending.generation));

        for was in old_roster.others() {
            let member = &mut old_roster.members[was.index()];
            let held: Vec<_> =
                self.handover.progress(member.origin, old_roster.name.generation).collect();
            let (origin, lane) = (member.origin, &mut member.stream);
            lane.stable = lane.stable.max(held.iter().map(|&(_, id)| id).min().unwrap_or(0));
            match renumbered[was.index()] {
                Some(rank) => {
                    self.receiver.inherit(&mut old.receiver, lane, roster, rank, resources)
                }
                None => {
                    let id =
                        if roster.planner.tuning.stable { lane.stable } else { lane.held_here() };
                    self.endings.push(Ending { origin, id, generation: roster.name.generation });
                    recovery.departed.push(Departure { rank: was, held });
                }
            }
        }
        old.receiver.notify(resources);
        let large =
            roster.members.iter().flat_map(|member| member.stream.large.iter().map(|it| it.1));
        let runs = large.filter_map(Large::partly_held).flatten();
        recovery.kept_blocks = runs.map(|run| run.end - run.start).sum();
        let ranks = |was: Rank| renumbered[was.index()];
        recovery.resumed =
            self.resume_sending(roster, (&mut old.sender, old_roster), ranks, resources)?;
        self.resume_receiving(roster, resources)
    }
}
