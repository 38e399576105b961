//! Whom a group waits for. It is sampled at each tick, so the operations themselves read no clock.
//!
//! A member that waits in a collective often waits for one that only waits itself. So those that
//! wait tell their contacts for whom, and the name of the absent member travels to all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::engine::Kind;
use crate::engine::group::{Group, Life};
use crate::engine::message::{Control, GroupControl};
use crate::engine::peers::Peers;
use crate::plan::Rank;

/// How often a call that waits tells the other members so.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// After this long without a word, a member may be the one that holds the others up.
const WORD_LIFE: Duration = Duration::from_millis(750);
const MAX_SUSPECTS: usize = 16;
/// Members can wait for each other in a circle, where a name would otherwise go round for ever.
const MAX_HOPS: u32 = 32;

/// The members that seem to hold a call up, each with how many others have passed its name on.
pub(in crate::engine) type Suspects = Vec<(Rank, u32)>;

#[derive(Default)]
pub(in crate::engine) struct Watch {
    /// The call that was waiting at the last tick, and how long ago the others were told.
    call: Option<(u64, Duration)>,
    words: BTreeMap<Rank, Word>,
}

/// What a member that waits has last said.
struct Word {
    sequence: u64,
    suspects: Suspects,
    age: Duration,
}

impl Group {
    /// The sequence number of the call that waits. A join is call 0, from its greetings on.
    fn waiting_call(&self) -> Option<u64> {
        match self.life {
            Life::Greeting => Some(0),
            Life::Running => self.collectives.first().map(|(sequence, _)| sequence),
            Life::Failed(_) => None,
        }
    }

    /// Those from whom that call needs something next.
    fn needed(&self, peers: &Peers) -> Vec<Rank> {
        match self.life {
            Life::Greeting => Vec::from_iter(BTreeSet::from_iter(self.silent_neighbours())),
            _ => self.collectives.awaited(&self.roster, peers),
        }
    }

    /// The `needed` members, with each that waits itself replaced by those that it waits for.
    fn suspects(&self, sequence: u64, needed: &[Rank]) -> Suspects {
        let word = |rank| self.watch.words.get(&rank).filter(|word| word.sequence <= sequence);
        let mut suspects = Suspects::new();
        for &rank in needed {
            let Some(Word { suspects: theirs, .. }) = word(rank) else {
                suspects.push((rank, 0));
                continue;
            };
            let absent = theirs
                .iter()
                .filter(|(rank, _)| *rank != self.roster.rank && word(*rank).is_none());
            suspects.extend(absent.map(|&(rank, hops)| (rank, hops + 1)));
        }
        suspects.sort_unstable();
        suspects.dedup_by_key(|(rank, _)| *rank);
        suspects
    }

    /// The members that hold up the join or the first collective, in rank order.
    pub(super) fn holding_up(&self, peers: &Peers) -> Vec<Rank> {
        let Some(sequence) = self.waiting_call() else { return Vec::new() };
        let needed = self.needed(peers);
        match self.suspects(sequence, &needed) {
            none if none.is_empty() => needed,
            suspects => suspects.into_iter().map(|(rank, _)| rank).collect(),
        }
    }

    pub(in crate::engine) fn on_waiting(
        &mut self,
        from: Rank,
        sequence: u64,
        mut suspects: Suspects,
    ) {
        let members = self.roster.len();
        suspects.retain(|&(rank, hops)| rank.0 < members && hops < MAX_HOPS.min(members - 1));
        self.watch.words.insert(from, Word { sequence, suspects, age: Duration::ZERO });
    }

    /// Lets time pass.
    pub(in crate::engine) fn watch(&mut self, elapsed: Duration, peers: &mut Peers) {
        self.watch.words.retain(|_, word| {
            word.age += elapsed;
            word.age < WORD_LIFE
        });
        if self.check_running().is_ok() {
            self.sample(elapsed, peers);
        }
        self.probe(elapsed, peers);
    }

    fn sample(&mut self, elapsed: Duration, peers: &Peers) {
        let mut without_credit = self.streams.without_credit(&self.roster);
        let needed = self.collectives.awaited(&self.roster, peers).into_iter();
        let planner = &self.roster.planner;
        let longest = planner.longest_small(Kind::Broadcast).min(planner.piece_bytes());
        without_credit
            .extend(needed.filter(|it| self.roster.members[it.index()].calls.is_spent(longest)));
        let mut all = without_credit.clone();
        all.extend(self.holding_up(peers));
        all.extend(self.streams.behind(&self.roster));
        all.sort_unstable();
        all.dedup();
        without_credit.sort_unstable();
        for rank in all {
            let counters = &mut self.roster.members[rank.index()].counters;
            counters.waited += elapsed;
            if without_credit.binary_search(&rank).is_ok() {
                counters.waited_for_credit += elapsed;
            }
        }
    }

    /// Members that disagree may all wait and send nothing, so a call that waits also says what it is.
    fn probe(&mut self, elapsed: Duration, peers: &mut Peers) {
        let earlier = self.watch.call.take();
        let Some(sequence) = self.waiting_call() else { return };
        let same = earlier.filter(|(known, _)| *known == sequence);
        let waited = same.map_or(Duration::ZERO, |(_, waited)| waited + elapsed);
        let is_due = waited >= PROBE_INTERVAL;
        self.watch.call = Some((sequence, if is_due { Duration::ZERO } else { waited }));
        if is_due {
            let mut suspects = self.suspects(sequence, &self.needed(peers));
            suspects.truncate(MAX_SUSPECTS);
            let call = self.collectives.first().map(|(_, call)| call);
            self.roster.tell_all(
                &Control::Group(GroupControl::Pending { sequence, call, suspects }),
                peers,
            );
        }
    }
}
