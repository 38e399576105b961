//! The plan of every reduction, and of the allgather: up the tree of teams, and down it.
//!
//! Each block has an owner, who acts for the whole group. Partials rise to it through one agent
//! for each team, and the result comes down through the same agents. With a single team this is
//! the direct algorithm, and on shared memory one pass that loads all inputs and stores all
//! outputs. Owners take equal runs of the blocks, so all links carry the least that they can.
//!
//! On a ring, each host's agent adds its team to what comes from the host before, and the result
//! goes round once more. A host then sends on one link only, which TCP fills best.

use verbcast_schedule::engine::Kind;
use verbcast_schedule::plan::{Place, Plan, Rank, Shape, Step};

use crate::teams::{Teams, agent};

/// All of an owner's blocks go the same way, one in each round, so the plan is a table of one
/// round. Each level runs a round behind the one that feeds it, which keeps the links busy.
pub(crate) struct Tree {
    table: Vec<Entry>,
    /// The sources and sinks of all entries.
    places: Vec<Place>,
    blocks: u64,
    blocks_per_owner: u64,
    rounds: u64,
    /// In a cursor the round lies this far above the entry's index, which spares a division.
    shift: u32,
}

struct Entry {
    /// How many rounds it runs behind the first level.
    delay: u64,
    /// Orders a round: sends go first, and each member starts with another peer.
    turn: usize,
    /// Counts the owners.
    owner: u64,
    /// Where its sources start, where its sinks do, and where those end.
    places: [usize; 3],
    delivers: bool,
    only_receives: bool,
}

impl Tree {
    pub(crate) fn new(kind: Kind, teams: &Teams, owners: &[Rank], shape: Shape) -> Self {
        let blocks_per_owner = shape.blocks.div_ceil(owners.len() as u64).max(1);
        let (table, places, rounds, shift) = Default::default();
        let mut plan =
            Self { table, places, blocks: shape.blocks, blocks_per_owner, rounds, shift };
        let mut place_of = vec![0; teams.order.len()];
        teams.order.iter().enumerate().for_each(|(place, rank)| place_of[rank.index()] = place);
        let mut route = Route {
            teams,
            agents: Vec::new(),
            owner: 0,
            ring: (0, [Place::Input; 2]),
            plan: &mut plan,
        };
        for (owner, rank) in (0..shape.blocks.div_ceil(blocks_per_owner)).zip(owners) {
            route.start(owner, place_of[rank.index()]);
            route.add(kind, shape.root);
        }
        plan.table.sort_by_key(|entry| (entry.delay, entry.turn));
        plan.rounds = plan.table.last().map_or(0, |last| last.delay + blocks_per_owner);
        plan.shift = usize::BITS - plan.table.len().leading_zeros();
        plan
    }
}

/// One member's part in the way that one owner's blocks take.
struct Route<'a> {
    teams: &'a Teams,
    /// The agent of each team on the member's path, and last the member itself.
    agents: Vec<usize>,
    owner: u64,
    /// How far round the ring this member's team is from the owner's, and the agents of the teams
    /// before and after it.
    ring: (usize, [Place; 2]),
    plan: &'a mut Tree,
}

impl<'a> Route<'a> {
    fn start(&mut self, owner: u64, place: usize) {
        self.owner = owner;
        self.agents.clear();
        let ring = &self.teams.ring;
        let [first, own] =
            [place, self.teams.place].map(|it| ring.partition_point(|team| team.end <= it));
        let beside = [own + ring.len() - 1, own + 1]
            .map(|team| self.peer(agent(&ring[team % ring.len()], place)));
        self.ring = ((own + ring.len() - first) % ring.len(), beside);
        self.agents.push(agent(&ring[own], place));
        for (level, parts) in self.teams.path.iter().enumerate() {
            let own = parts.partition_point(|part| part.end <= self.teams.place);
            self.agents.push(agent(&parts[own], self.agents[level]));
        }
    }

    fn peer(&self, place: usize) -> Place {
        Place::Peer(self.teams.order[place])
    }

    /// The agents of the parts of a team that this member acts for, with `None` for itself.
    fn parts(&self, level: usize) -> impl Iterator<Item = Option<Place>> + Clone + use<'a> {
        let Teams { order, place, path, .. } = self.teams;
        let agents = path[level].iter().map(move |part| agent(part, *place));
        agents.map(move |agent| (agent != *place).then(|| Place::Peer(order[agent])))
    }

    fn push(
        &mut self,
        delay: usize,
        sources: impl IntoIterator<Item = Place>,
        sinks: impl IntoIterator<Item = Place>,
    ) -> &mut Entry {
        let (Tree { table, places, .. }, members) = (&mut *self.plan, self.teams.order.len());
        let start = places.len();
        places.extend(sources);
        let middle = places.len();
        places.extend(sinks);
        let only_receives = Step::result_in(&places[start..middle], &places[middle..]).is_some();
        let turn = match places[start..] {
            [Place::Input, Place::Peer(to)] if middle == start + 1 => {
                (to.index() + members - self.teams.order[self.teams.place].index()) % members
            }
            _ => members + usize::from(only_receives),
        };
        let (places, last) = ([start, middle, places.len()], table.len());
        table.push(Entry {
            delay: delay as u64,
            turn,
            owner: self.owner,
            places,
            delivers: false,
            only_receives,
        });
        &mut table[last]
    }

    /// The highest level of the path at which the member is the agent, as it is of all below.
    /// Unless that is the top, also the agent above it.
    fn highest(&self) -> (usize, Option<Place>) {
        let highest = self.agents.partition_point(|&agent| agent != self.teams.place);
        (highest, highest.checked_sub(1).map(|level| self.peer(self.agents[level])))
    }

    fn add(&mut self, kind: Kind, root: Rank) {
        let (gathers, me) = (kind == Kind::Allgather, self.teams.order[self.teams.place]);
        let is_owner = self.ring.0 == 0 && self.highest().0 == 0;
        let done = if gathers { 0 } else { self.teams.ring.len() - 1 + self.teams.depth };
        let value = if gathers { vec![Place::Input] } else { self.rise(is_owner) };
        match kind {
            Kind::Allreduce | Kind::Allgather => self.descend(done, is_owner.then_some(value)),
            Kind::Reduce if is_owner && me != root => {
                self.push(done, value, [Place::Peer(root)]).delivers = true
            }
            _ if is_owner => _ = self.push(done, value, [Place::Output]),
            // Only a ring's root owns blocks, so here the top agent is the owner.
            Kind::Reduce if me == root => {
                self.push(done, [self.peer(self.agents[0])], [Place::Output]);
            }
            _ => {}
        }
    }

    /// Adds the steps towards the owner, but for its own last fold, whose sources it returns.
    fn rise(&mut self, is_owner: bool) -> Vec<Place> {
        let (teams, lowest) = (self.teams.ring.len(), self.teams.path.len());
        let ((highest, superior), (distance, [before, after])) = (self.highest(), self.ring);
        let earlier = (distance + teams - 1) % teams;
        let (top, mut value) = (earlier + self.teams.depth, vec![Place::Input]);
        for level in (highest..lowest).rev() {
            if level + 1 != lowest {
                let lower = std::mem::replace(&mut value, vec![Place::Scratch]);
                self.push(top - level - 1, lower, [Place::Scratch]);
            }
            value = self.parts(level).map(|agent| agent.unwrap_or(value[0])).collect();
        }
        if highest == 0 && earlier != 0 {
            value.insert(0, before);
        }
        if !is_owner {
            self.push(top - highest, value.drain(..), [superior.unwrap_or(after)]);
        }
        value
    }

    /// Adds the steps away from the owner, which folds `value` in round `done`.
    fn descend(&mut self, done: usize, value: Option<Vec<Place>>) {
        let ((highest, superior), (distance, [before, after])) = (self.highest(), self.ring);
        let onward = (highest == 0 && distance + 1 != self.teams.ring.len()).then_some(after);
        let below = (highest..self.teams.path.len()).flat_map(|level| self.parts(level)).flatten();
        let sinks: Vec<_> = onward.into_iter().chain(below).collect();
        if let Some(value) = value {
            self.push(done, value, [Place::Output].into_iter().chain(sinks));
            return;
        }
        let hops =
            distance + self.agents[..=highest].windows(2).filter(|it| it[0] != it[1]).count();
        self.push(done + hops - 1, [superior.unwrap_or(before)], [Place::Output]);
        if !sinks.is_empty() {
            self.push(done + hops, [Place::Output], sinks);
        }
    }
}

impl Tree {
    /// The next step, which may only receive a result if `all` are wanted.
    #[inline(always)]
    fn find(&self, all: bool, cursor: &mut u64, step: &mut Step) -> bool {
        let Self { rounds, shift, .. } = *self;
        while *cursor >> shift < rounds {
            let (round, index) = (*cursor >> shift, *cursor & ((1 << shift) - 1));
            // On a long ring nearly all entries are idle in a round, so those are jumped over.
            let is_over = |entry: &Entry| entry.delay + self.blocks_per_owner <= round;
            let Some(entry) = self.table.get(index as usize).filter(|it| it.delay <= round) else {
                *cursor = (round + 1) << shift;
                continue;
            };
            if is_over(entry) {
                *cursor = round << shift | self.table.partition_point(is_over) as u64;
                continue;
            }
            *cursor += 1;
            let block = entry.owner * self.blocks_per_owner + round - entry.delay;
            if block < self.blocks && (all || !entry.only_receives) {
                let [start, middle, end] = entry.places;
                let places = |range: std::ops::Range<usize>| self.places[range].iter().copied();
                step.set(round, block, places(start..middle), places(middle..end));
                step.delivers = entry.delivers;
                return true;
            }
        }
        false
    }
}

impl Plan for Tree {
    fn next(&self, cursor: &mut u64, step: &mut Step) -> bool {
        self.find(true, cursor, step)
    }

    fn next_work(&self, cursor: &mut u64, step: &mut Step) -> bool {
        self.find(false, cursor, step)
    }

    fn lead(&self) -> u64 {
        2
    }
}
