//! The circulant graph, in which every member talks to those a few fixed distances away.

use super::Rank;

/// ceil(log2 `members`): how many times one holder must double to reach everyone.
#[inline]
pub(crate) fn doublings(members: u32) -> u32 {
    u32::BITS - members.saturating_sub(1).leading_zeros()
}

/// The graph's distances: the member count, halved again and again, rounding up.
///
/// `level` runs from 0, whose skip is 1, to `doublings(members)`, whose skip is `members`.
#[inline]
pub(super) fn skip(members: u32, level: u32) -> u32 {
    (u64::from(members - 1) >> (doublings(members) - level)) as u32 + 1
}

/// The member `distance` ranks after `rank`, for a distance of at most one lap.
#[inline]
pub(super) fn ahead(members: u32, rank: Rank, distance: u32) -> Rank {
    let until_wrap = members - rank.0;
    Rank(if distance < until_wrap { rank.0 + distance } else { distance - until_wrap })
}

/// The member `distance` ranks before `rank`, for a distance of at most one lap.
#[inline]
pub(super) fn behind(members: u32, rank: Rank, distance: u32) -> Rank {
    ahead(members, rank, members - distance)
}

/// The distinct neighbours of `rank` on the circulant graph: at most 2·ceil(log2 `members`).
///
/// The relation is symmetric, and covers every peer that [`Binomial`](super::Binomial), from any
/// root, and [`Barrier`](super::Barrier) use.
///
/// # Panics
///
/// If `rank` is not a member.
pub fn overlay(members: u32, rank: Rank) -> impl Iterator<Item = Rank> {
    assert!(rank.0 < members, "rank {rank} is not among {members} members");
    let forward = (0..doublings(members)).map(move |level| skip(members, level));
    let listed = forward.clone();
    let backward = forward
        .clone()
        .map(move |skip| members - skip)
        .filter(move |&distance| listed.clone().all(|skip| skip != distance));
    forward.chain(backward).map(move |distance| ahead(members, rank, distance))
}
