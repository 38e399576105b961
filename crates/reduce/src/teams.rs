//! The tree of teams, which fixes the order of every fold.
//!
//! The members stand in a row, and a team is a run of it. A team's value is the fold, from the
//! left, of those of its parts. A host is a team, so that its members' inputs leave it as one.
//! For long vectors the hosts form a ring instead, and the tree is within each.

use std::ops::Range;

use verbcast_schedule::plan::{Hosts, Rank};

/// A team of up to this many hosts, or members of one host, is not divided further.
const FLAT: usize = 16;
/// A larger one has at most this many parts, and so has each of those.
const RADIX: usize = 8;

/// One member's view of the tree.
pub(crate) struct Teams {
    /// The row.
    pub(crate) order: Vec<Rank>,
    /// The member's own place in it.
    pub(crate) place: usize,
    /// The teams that form the ring. Without a ring it is the whole group alone.
    pub(crate) ring: Vec<Range<usize>>,
    /// The parts of each team that the member is in, from its team on the ring down.
    pub(crate) path: Vec<Vec<Range<usize>>>,
    /// No member's path is longer.
    pub(crate) depth: usize,
}

/// How many levels of teams there are above `count` things.
fn levels(count: usize) -> u32 {
    if count <= FLAT { (count > 1).into() } else { (count - 1).ilog(RADIX) + 1 }
}

/// Descends from all of `bounds.len() - 1` things to the one that holds `place`, and returns that.
fn descend(bounds: &[usize], place: usize, path: &mut Vec<Vec<Range<usize>>>) -> Range<usize> {
    let mut team = 0..bounds.len() - 1;
    for left in (1..=levels(team.len())).rev() {
        let (start, len) = (team.start, team.len());
        let count = (1..len).find(|count| count.saturating_pow(left) >= len).unwrap_or(len);
        let parts = (0..count).map(|at| start + len * at / count..start + len * (at + 1) / count);
        if count > 1 {
            path.push(parts.clone().map(|part| bounds[part.start]..bounds[part.end]).collect());
        }
        team = parts.into_iter().find(|part| place < bounds[part.end]).unwrap_or(team);
    }
    bounds[team.start]..bounds[team.end]
}

/// How far a fold may depart from the order of the ranks.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    /// Not at all, so only consecutive ranks of a host count as being on it together.
    Ranks,
    /// Host by host.
    Hosts,
    /// Host by host, around a ring that ends at each block's owner.
    Ring,
}

impl Teams {
    pub(crate) fn new(hosts: &Hosts, rank: Rank, by: Order) -> Self {
        let mut order = hosts.members().concat();
        if by == Order::Ranks {
            order.sort_unstable();
        }
        let mut bounds = vec![0];
        for host in order.chunk_by(|&a, &b| hosts.of(a) == hosts.of(b)) {
            bounds.push(bounds[bounds.len() - 1] + host.len());
        }
        let place = order.iter().position(|&other| other == rank).expect("the rank is a member");
        let (mut path, all) = (Vec::new(), bounds.windows(2).map(|host| host[0]..host[1]));
        let host = descend(&bounds, place, &mut path);
        let (ring, above) = match by {
            Order::Ring => (all.clone().collect(), 0),
            _ => (Vec::from_iter(Some(0..order.len())), levels(bounds.len() - 1)),
        };
        path.truncate(above as usize);
        descend(&Vec::from_iter(host.start..=host.end), place, &mut path);
        let depth = (above + all.map(|host| levels(host.len())).max().unwrap_or(0)) as usize;
        Self { order, place, ring, path, depth }
    }
}

/// The place in `part` that acts for it when `above` acts for the whole team. That is `above`
/// itself if it lies in the part. Otherwise places correspond, which spreads the work evenly and
/// keeps each member to a few partners in each team.
pub(crate) fn agent(part: &Range<usize>, above: usize) -> usize {
    part.start + (above as isize - part.start as isize).rem_euclid(part.len() as isize) as usize
}
