//! All that any member has done, and the invariants that hold over it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use fastrand::Rng;
use verbcast_fabric::Frozen;
use verbcast_schedule::engine::{Cause, Delivery, Error};

/// The authority's generations are multiples of this, and those of `shrink` lie between.
pub const DECREE: u64 = 1000;

/// Paths that a run should take now and then.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rare {
    Straggler,
    MissedGeneration,
    RetiredGeneration,
    NoMajority,
    Expelled,
    PartialMessage,
    OfferedAgain,
    LastWords,
    NewMember,
    Bystanders,
}

/// Indexes the lives. A life lasts for as long as a member's streams carry on.
pub type Who = usize;

pub struct Message {
    generation: u64,
    /// The node of its one receiver.
    to: Option<usize>,
    len: usize,
    /// Whether the engine has undertaken to deliver it, once that is known.
    pub promised: Option<bool>,
    /// Who has been given it, and in which generation.
    deliveries: Vec<(Who, u64)>,
}

/// How far a receiver is in one sender's stream.
struct Cursor {
    sender: Who,
    next: usize,
    last_id: u64,
    /// Offers that have not been received: their generation, and whether they are still wanted.
    offers: BTreeMap<usize, (u64, bool)>,
}

#[derive(Default)]
pub struct Life {
    node: usize,
    /// The generations that it has seen formed.
    formed: Vec<u64>,
    pub sent: Vec<Message>,
    /// By the sender's node.
    cursors: BTreeMap<usize, Cursor>,
    /// The streams that have ended here, and the first message of each that did not come.
    endings: Vec<(Who, usize)>,
}

#[derive(Default)]
pub struct Ledger {
    pub seed: u64,
    /// Makes payloads differ from those that earlier runs left in memory.
    salt: usize,
    pub lives: Vec<Life>,
    /// The nodes of each generation that the authority has named, or any member has seen formed.
    pub lists: BTreeMap<u64, Vec<usize>>,
    pub formed: BTreeSet<u64>,
    /// What `Departure::held` has said, by generation, departed life and surviving node.
    claims: BTreeMap<(u64, Who, usize), u64>,
    /// Payloads that have been handed over, which nobody may write to any more.
    kept: Vec<(Frozen, &'static [u8])>,
    pub rare: Vec<Rare>,
}

/// Fails on an error that no fault of the model explains.
pub fn check_error(error: &Error) {
    let is_wrong = matches!(
        error,
        Error::Mismatch { .. }
            | Error::Invalid(_)
            | Error::System(_)
            | Error::Failed { cause: Cause::Link(_) | Cause::GaveUp(_), .. }
    );
    assert!(!is_wrong, "unexplained error: {error}");
}

pub fn header(sender: Who, index: usize) -> [u8; 2 * size_of::<usize>()] {
    bytemuck::cast([sender, index])
}

fn names(delivery: &Delivery) -> [usize; 2] {
    bytemuck::pod_read_unaligned(&delivery.header)
}

impl Ledger {
    pub fn new(seed: u64, salt: usize) -> Self {
        Self { seed, salt: seed as usize + salt, ..Self::default() }
    }

    /// The bytes that go with `key`.
    pub fn bytes(&self, key: usize, len: usize) -> &'static [u8] {
        static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
            let mut random = Rng::with_seed(0);
            (0..1 << 17).map(|_| random.u8(..)).collect()
        });
        &NOISE[(self.salt + key * 37) % (1 << 16)..][..len]
    }

    pub fn payload(&self, sender: Who, index: usize) -> &'static [u8] {
        self.bytes(sender * 101 + index, self.lives[sender].sent[index].len)
    }

    /// A member has seen a generation form. Returns its life, which is `before` if it carries on.
    pub fn form(&mut self, node: usize, before: Option<Who>, at: u64, list: &[usize]) -> Who {
        assert_eq!(self.lists.entry(at).or_insert(list.into()), list, "two lists at {at}");
        let base = at / DECREE * DECREE;
        for other in self.formed.range(base..base + DECREE) {
            let [earlier, later] = [at.min(*other), at.max(*other)].map(|it| &self.lists[&it]);
            let is_within = later.iter().all(|node| earlier.contains(node));
            assert!(is_within, "two lineages: {earlier:?} and {later:?}");
        }
        self.formed.insert(at);
        if (at - base) as usize > self.lists[&base].len() - list.len() {
            self.rare.push(Rare::RetiredGeneration);
        }
        let who = before.unwrap_or_else(|| {
            self.lives.push(Life { node, ..Life::default() });
            self.lives.len() - 1
        });
        if let Some(&last) = self.lives[who].formed.last() {
            assert!(last < at, "generation {at} follows {last}");
            self.rare.extend(self.formed.range(last + 1..at).next().map(|_| Rare::Straggler));
        }
        self.lives[who].formed.push(at);
        who
    }

    fn generation(&self, who: Who) -> u64 {
        *self.lives[who].formed.last().unwrap()
    }

    /// Records a message that is about to be sent, and returns its index.
    pub fn send(&mut self, who: Who, to: Option<usize>, len: usize) -> usize {
        let (generation, deliveries) = (self.generation(who), Vec::new());
        self.lives[who].sent.push(Message { generation, to, len, promised: None, deliveries });
        self.lives[who].sent.len() - 1
    }

    /// The messages of `sender`, from index `next` on, that are for `receiver`. One that joined
    /// later gets every multicast after its first.
    fn owed(&self, receiver: Who, sender: Who, next: usize) -> impl Iterator<Item = usize> {
        let (Life { node, formed, .. }, sent) = (&self.lives[receiver], &self.lives[sender].sent);
        (next..sent.len()).filter(move |&index| {
            let (message, was_there) = (&sent[index], sent[index].generation >= formed[0]);
            message.promised != Some(false)
                && message.to.map_or(was_there || next != 0, |to| was_there && to == *node)
        })
    }

    /// `who` has been given a message, or an offer, from node `from`.
    pub fn deliver(&mut self, who: Who, from: usize, delivery: &Delivery) {
        let ([sender, index], generation) = (names(delivery), self.generation(who));
        assert_eq!(self.lives[sender].node, from, "the wrong sender");
        let fresh = Cursor { sender, next: 0, last_id: 0, offers: BTreeMap::new() };
        let mut cursor = self.lives[who].cursors.remove(&from).unwrap_or(fresh);
        assert_eq!(cursor.sender, sender, "a stream of node {from} ended without a departure");
        if let Some((offered, _)) = cursor.offers.remove(&index) {
            assert!(offered < generation, "offered twice in one generation");
            self.rare.push(Rare::OfferedAgain);
        } else {
            let (due, message) =
                (self.owed(who, sender, cursor.next).next(), &self.lives[sender].sent[index]);
            let may_start = cursor.next == 0 && message.to.is_none();
            assert!(
                due == Some(index) || (may_start && due.is_none_or(|due| index < due)),
                "life {who} got message {index} of life {sender} in place of {due:?}"
            );
            assert!(message.promised != Some(false), "a refused message came");
            assert!(delivery.id > cursor.last_id, "IDs do not grow");
            (cursor.next, cursor.last_id) = (index + 1, delivery.id);
        }
        self.lives[sender].sent[index].deliveries.push((who, generation));
        match &delivery.payload {
            Some(payload) => self.keep(payload.clone(), delivery),
            None => _ = cursor.offers.insert(index, (generation, true)),
        }
        self.lives[who].cursors.insert(from, cursor);
    }

    fn keep(&mut self, payload: Frozen, delivery: &Delivery) {
        let [sender, index] = names(delivery);
        assert!(*payload == *self.payload(sender, index), "a payload is damaged");
        self.kept.push((payload, self.payload(sender, index)));
    }

    /// An offer has been received, or with `None` dropped. A dropped one may be made again.
    pub fn settle_offer(&mut self, who: Who, offer: &Delivery, payload: Option<Frozen>) {
        let [sender, index] = names(offer);
        if let Some(cursor) = self.lives[who].cursors.values_mut().find(|it| it.sender == sender) {
            match payload {
                Some(_) => _ = cursor.offers.remove(&index),
                None => _ = cursor.offers.entry(index).and_modify(|(_, wanted)| *wanted = false),
            }
        }
        payload.into_iter().for_each(|payload| self.keep(payload, offer));
    }

    /// `who` has read the stream of node `from` to its end, and was told how far each node got.
    /// If it `reads_all` that it holds, that is where its own count must be.
    pub fn depart(&mut self, who: Who, from: usize, held: &[(usize, u64)], reads_all: bool) {
        let (generation, life) = (self.generation(who), &mut self.lives[who]);

        let own = held.iter().find(|(node, _)| *node == life.node).expect("a survivor's count").1;
        let (cursor, before) = (life.cursors.remove(&from), life.formed[life.formed.len() - 2]);
        // Only an authority's list can have another life at that node.
        let was_there =
            |it: &Life| it.formed.iter().any(|at| (before / DECREE * DECREE..=before).contains(at));
        let sender = self.lives.iter().rposition(|it| it.node == from && was_there(it));
        let ending = cursor.as_ref().map(|it| (it.sender, it.next)).or(sender.map(|it| (it, 0)));
        for ((sender, _), &(node, id)) in ending.into_iter().cycle().zip(held) {
            let agreed = *self.claims.entry((generation, sender, node)).or_insert(id);
            assert_eq!(id, agreed, "survivors differ on what node {node} holds");
        }
        if let Some((sender, next)) = ending.filter(|_| reads_all) {
            // A message's ID is at most one more than its index.
            let lacking = self.owed(who, sender, next).next().unwrap_or(usize::MAX) as u64;
            let is_true = (cursor.map_or(0, |it| it.last_id)..=lacking).contains(&own);
            assert!(is_true, "`held` is not what is held");
        }
        self.lives[who].endings.extend(ending);
    }

    /// Whether `receiver` has all that `sender` has sent it.
    pub fn has_all(&self, receiver: Who, sender: Who) -> bool {
        let cursor = self.lives[receiver].cursors.get(&self.lives[sender].node);
        self.owed(receiver, sender, cursor.map_or(0, |it| it.next)).next().is_none()
            && cursor.is_none_or(|it| it.offers.values().all(|(_, wanted)| !wanted))
    }

    /// The checks that must wait for the end of a run.
    pub fn close(&self, survivors: &[Who], stable: bool) {
        assert!(self.kept.iter().all(|(now, then)| **now == **then), "a payload has changed");
        for message in self.lives.iter().flat_map(|life| &life.sent) {
            assert!(message.promised != Some(false) || message.deliveries.is_empty());
        }
        // An authority may discard a generation, with all that was delivered in it.
        let stands = |generation| {
            self.lists.keys().all(|&it| it < DECREE)
                || survivors.iter().any(|&who| self.lives[who].formed.contains(generation))
        };
        for &who in survivors.iter().filter(|_| stable) {
            for &(sender, next) in &self.lives[who].endings {
                for index in self.owed(who, sender, next) {
                    let Message { to, deliveries, .. } = &self.lives[sender].sent[index];
                    assert!(
                        to.is_some() || !deliveries.iter().any(|(_, at)| stands(at)),
                        "life {who} lacks stable message {index} of {sender}: {deliveries:?}"
                    );
                }
            }
        }
    }
}
