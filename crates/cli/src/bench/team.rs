//! The members of a run, and how they tell each other things between the timed parts.
//!
//! Values travel along a tree whose edges a group has anyway, so that measuring adds no links.

use std::iter;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use verbcast::{Fabric, Group, Outgoing, Rank, Until};

/// The members that take part. Rank 0 leads.
pub trait Team {
    fn index(&self) -> usize;
    fn members(&self) -> usize;
    /// The fabric of each of this member's links.
    fn links(&self) -> Vec<Fabric>;
    fn barrier(&mut self) -> Result<()>;
    fn send_bytes(&mut self, to: usize, bytes: &[u8]) -> Result<()>;
    /// The next message, from any member.
    fn receive_bytes(&mut self) -> Result<Vec<u8>>;

    fn tell(&mut self, to: usize, value: &impl Serialize) -> Result<()> {
        self.send_bytes(to, &postcard::to_vec(value)?)
    }

    fn hear<V: DeserializeOwned>(&mut self) -> Result<V> {
        postcard::from_bytes(&self.receive_bytes()?).ok().context(OUT_OF_STEP)
    }

    fn parent(&self) -> Option<usize> {
        parent(self.index(), self.members())
    }

    fn children(&self) -> Vec<usize> {
        children(self.index(), self.members()).collect()
    }

    /// Gives every member the leader's value.
    fn spread<V: Serialize + DeserializeOwned>(&mut self, value: V) -> Result<V> {
        let value = if self.index() == 0 { value } else { self.hear()? };
        self.children().into_iter().try_for_each(|child| self.tell(child, &value))?;
        Ok(value)
    }

    /// Merges the values of this member and of those below it, and passes the result up.
    fn pass_up<V: Serialize + DeserializeOwned>(
        &mut self,
        mut value: V,
        merge: impl Fn(V, V) -> V,
    ) -> Result<V> {
        for _ in self.children() {
            value = merge(value, self.hear()?);
        }
        self.parent().into_iter().try_for_each(|parent| self.tell(parent, &value))?;
        Ok(value)
    }

    /// Merges all members' values, and gives every member the same result. The first argument of
    /// `merge` is from a member nearer to the leader; otherwise the order is any.
    fn combine<V: Serialize + DeserializeOwned>(
        &mut self,
        value: V,
        merge: impl Fn(V, V) -> V,
    ) -> Result<V> {
        let merged = self.pass_up(value, merge)?;
        self.spread(merged)
    }

    /// Like [`combine`](Self::combine), with a result for the leader alone.
    fn fold<V: Serialize + DeserializeOwned>(
        &mut self,
        value: V,
        merge: impl Fn(V, V) -> V,
    ) -> Result<Option<V>> {
        let merged = self.pass_up(value, merge)?;
        // Or a quick member's next value could overtake a slow one's.
        self.barrier()?;
        Ok((self.index() == 0).then_some(merged))
    }

    /// All members' values, in rank order.
    fn gather<V: Serialize + DeserializeOwned>(&mut self, value: V) -> Result<Vec<V>> {
        let mut all = self.combine(vec![(self.index(), value)], |mut all, more| {
            all.extend(more);
            all
        })?;
        all.sort_by_key(|(index, _)| *index);
        Ok(all.into_iter().map(|(_, value)| value).collect())
    }
}

pub const OUT_OF_STEP: &str =
    "the members are out of step; run the same version of verbcast on all";

/// The member count halved again and again, rounding up, each with the value before it. These are
/// the distances of a group's overlay.
fn halvings(members: usize) -> impl Iterator<Item = (usize, usize)> {
    iter::successors(Some(members), |span| Some(span.div_ceil(2)))
        .take_while(|&span| span > 1)
        .map(|span| (span.div_ceil(2), span))
}

fn parent(index: usize, members: usize) -> Option<usize> {
    halvings(members).find_map(|(half, _)| index.checked_sub(half))
}

fn children(index: usize, members: usize) -> impl Iterator<Item = usize> {
    halvings(members)
        .filter(move |(half, span)| index + half < *span)
        .map(move |(half, _)| index + half)
}

impl Team for Group {
    fn index(&self) -> usize {
        self.rank().index()
    }

    fn members(&self) -> usize {
        self.size()
    }

    fn links(&self) -> Vec<Fabric> {
        self.ranks().filter_map(|rank| self.fabric(rank)).collect()
    }

    fn barrier(&mut self) -> Result<()> {
        Ok(Group::barrier(self)?)
    }

    fn send_bytes(&mut self, to: usize, bytes: &[u8]) -> Result<()> {
        Ok(self.send_to(Rank(to as u32), Outgoing::new(bytes).until(Until::Free))?)
    }

    fn receive_bytes(&mut self) -> Result<Vec<u8>> {
        Ok(self.recv()?.payload.to_vec())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tree_reaches_every_member_once_and_is_narrow() {
        for members in 1..=300 {
            let mut reached = vec![0];
            for index in 0..members {
                let below: Vec<_> = children(index, members).collect();
                assert!(below.len() <= members.next_power_of_two().ilog2() as usize);
                assert!(below.iter().all(|&it| it > index && parent(it, members) == Some(index)));
                reached.extend(below);
            }
            reached.sort_unstable();
            assert!(reached.into_iter().eq(0..members) && parent(0, members).is_none());
        }
    }
}
