//! What a member keeps of its calls, and for how long.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use verbcast_fabric::Frozen;

use crate::engine::collective::Signature;
use crate::engine::{Kind, SMALL_BYTES};
use crate::plan::Rank;

/// What an entry counts for beside its data.
const ENTRY_BYTES: usize = 128;
/// The track of the whole group.
pub(super) const ROOT: u64 = 0;

/// A region's label, or `None` for the prologue: the calls before the first region.
pub(super) type Region = Option<u64>;

#[derive(Clone)]
pub(super) enum Data {
    Own(SmallVec<u8, 16>),
    Shared(Frozen),
}

/// All that members must agree on about a call, but for its index.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub(super) region: Region,
    pub(super) signature: Signature,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) index: u64,
    pub(super) stamp: Stamp,
    pub(super) sent: Data,
    pub(super) result: Data,
}

/// The calls of the whole group, or of one of its parts or duplicates.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Track {
    /// Its members' ranks in the whole group.
    pub(super) seats: Vec<Rank>,
    pub(super) born: Region,
    /// The region in which this member let go of it, and how many calls it had made.
    pub(super) closed: Option<(Region, u64)>,
    /// How many calls have completed.
    pub(super) done: u64,
    /// How many of the last entries never go, because the application has yet to read them.
    pub(super) keeps: usize,
    #[serde(skip)]
    pub(super) prologue: VecDeque<Entry>,
    #[serde(skip)]
    pub(super) entries: VecDeque<Entry>,
}

/// One member's record of its collectives, which goes into the application's checkpoint.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Log {
    /// Tells runs apart. It is 0 until the members have agreed on it.
    pub(super) run: u64,
    pub(super) rank: Rank,
    /// Each rank's host when the run began. The order of all folds follows from it.
    pub(super) hosts: Vec<u32>,
    pub(super) region: Region,
    pub(super) tracks: BTreeMap<u64, Track>,
    #[serde(skip)]
    pub(super) bytes: usize,
    #[serde(skip)]
    pub(super) has_lost_prologue: bool,
}

/// What a [`Log`] holds of one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogEntry<'a> {
    /// 0 for the logged group itself, or else the ID of its part, mailbox or lagged allreduce.
    pub group: u64,
    /// The call's number in that group, from 0.
    pub index: u64,
    /// The label of its region, or `None` if it came before the first.
    pub region: Option<u64>,
    /// What it does.
    pub kind: Kind,
    /// The length of its whole vector in bytes.
    pub len: u64,
    /// The root of a broadcast or a reduce.
    pub root: Option<Rank>,
    /// Tells element types and operators apart.
    pub fold: u32,
    /// This member's contribution, if others may need it again.
    pub sent: &'a [u8],
    /// This member's result, if it is kept.
    pub result: &'a [u8],
}

impl Data {
    pub(super) fn copy_of(bytes: &[u8]) -> Self {
        Self::Own(SmallVec::from(bytes))
    }
}

impl Default for Data {
    fn default() -> Self {
        Self::Own(SmallVec::new())
    }
}

impl From<Frozen> for Data {
    /// Small bytes are copied, as they may be a piece of a larger buffer.
    fn from(bytes: Frozen) -> Self {
        if bytes.len() <= SMALL_BYTES { Self::copy_of(&bytes) } else { Self::Shared(bytes) }
    }
}

impl From<Vec<u8>> for Data {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Own(bytes.into())
    }
}

impl Deref for Data {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Own(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.region {
            Some(label) => write!(f, "{} in region {label}", self.signature),
            None => write!(f, "{} before the first region", self.signature),
        }
    }
}

impl Entry {
    pub(super) fn bytes(&self) -> usize {
        ENTRY_BYTES + self.sent.len() + self.result.len()
    }
}

impl Track {
    pub(super) fn find(&self, index: u64) -> Option<&Entry> {
        [&self.entries, &self.prologue].into_iter().find_map(|entries| {
            entries.get(usize::try_from(index.checked_sub(entries.front()?.index)?).ok()?)
        })
    }

    pub(super) fn push(&mut self, entry: Entry) {
        match entry.stamp.region {
            None => self.prologue.push_back(entry),
            Some(_) => self.entries.push_back(entry),
        }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Entry> {
        self.prologue.iter().chain(&self.entries)
    }

    /// The region of the oldest entry that may go.
    fn oldest(&self) -> Region {
        self.entries.front().filter(|_| self.entries.len() > self.keeps)?.stamp.region
    }
}

impl Log {
    pub(super) fn new(rank: Rank, size: usize) -> Self {
        let root = Track { seats: (0..size as u32).map(Rank).collect(), ..Track::default() };
        Self { rank, tracks: [(ROOT, root)].into(), ..Self::default() }
    }

    /// The member that made it.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// How many members its group has.
    pub fn size(&self) -> usize {
        self.tracks[&ROOT].seats.len()
    }

    /// The label of the region at whose start it was taken.
    pub fn region(&self) -> u64 {
        self.region.unwrap_or_default()
    }

    /// The entries, group by group, oldest first.
    pub fn entries(&self) -> impl Iterator<Item = LogEntry<'_>> {
        let entries = self.tracks.iter().flat_map(|(&id, it)| it.all().map(move |it| (id, it)));
        entries.map(|(group, Entry { index, stamp, sent, result })| {
            let Stamp { region, signature } = *stamp;
            let Signature { len, fold, root, .. } = signature;
            let kind = kind_of(signature).expect("entries are checked when they are read");
            let root = matches!(kind, Kind::Broadcast | Kind::Reduce).then_some(Rank(root.into()));
            LogEntry { group, index: *index, region, kind, len, root, fold, sent, result }
        })
    }

    /// The same place in the run, without the entries that only other members could need. A
    /// checkpoint with this log is smaller. If this member resumes from it while another has yet to
    /// get that far, or later goes back to an earlier one, the group may end with
    /// [`Error::Replay`](crate::engine::Error::Replay).
    #[must_use]
    pub fn without_history(&self) -> Self {
        let mut log = self.clone();
        log.trim(u64::MAX);
        log
    }

    pub(super) fn track(&mut self, id: u64) -> &mut Track {
        self.tracks.get_mut(&id).expect("a channel has its track")
    }

    /// Adds the next entry of a track, and lets the oldest go until the log is within `most` bytes.
    pub(super) fn record(&mut self, id: u64, entry: Entry, most: usize) {
        self.bytes += entry.bytes();
        let track = self.track(id);
        track.done += 1;
        track.push(entry);
        while self.bytes > most {
            let Some(entry) = self.evict() else { break };
            self.bytes -= entry.bytes();
        }
    }

    fn evict(&mut self) -> Option<Entry> {
        let aged = self.tracks.values_mut().filter(|it| it.oldest().is_some());
        if let Some(track) = aged.min_by_key(|it| (it.oldest(), Reverse(it.entries.len()))) {
            return track.entries.pop_front();
        }
        // Every replacement needs the prologue, so once that is over it stays.
        let tracks = self.tracks.values_mut().filter(|_| self.region.is_none());
        let evicted = tracks.max_by_key(|it| it.prologue.len())?.prologue.pop_front();
        self.has_lost_prologue = true;
        evicted
    }

    /// Lets the regions before `label` go.
    pub(super) fn trim(&mut self, label: u64) {
        for track in self.tracks.values_mut() {
            while track.oldest().is_some_and(|region| region < label) {
                self.bytes -= track.entries.pop_front().map_or(0, |entry| entry.bytes());
            }
        }
    }
}

pub(super) fn kind_of(signature: Signature) -> Option<Kind> {
    use Kind::*;
    let kinds = [Barrier, Broadcast, Allreduce, Reduce, ReduceScatter, Allgather, Exchange];
    kinds.into_iter().find(|&kind| kind as u16 == signature.kind)
}

impl fmt::Debug for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Log")
            .field("rank", &self.rank)
            .field("region", &self.region)
            .field("bytes", &self.bytes)
            .finish_non_exhaustive()
    }
}
