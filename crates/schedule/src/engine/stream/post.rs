//! Making a message's post, and sending it to each receiver.

use verbcast_fabric::Frozen;

use super::send::Sender;
use super::{Until, credit};
use crate::engine::group::Roster;
use crate::engine::message::{Fixed, Post};
use crate::engine::peers::Peers;
use crate::engine::{Error, Traffic};
use crate::plan::{Choice, Rank, Schedule};

/// Who a message is for, and what its sender waits for.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub(super) to: Option<Rank>,
    pub(super) until: Until,
}

impl Terms {
    #[inline]
    pub(super) fn receivers(self, roster: &Roster) -> impl Iterator<Item = Rank> + Clone + use<> {
        let (me, ranks) = (roster.rank.0, self.to.map_or(0..roster.len(), |to| to.0..to.0 + 1));
        ranks.filter(move |&rank| rank != me).map(Rank)
    }

    #[inline]
    pub(super) fn count(self, roster: &Roster) -> usize {
        if self.to.is_some() { 1 } else { roster.members.len() - 1 }
    }

    /// Whether every receiver has a link, and credit for a message of this cost.
    #[inline]
    pub(super) fn can_post(
        receivers: impl Iterator<Item = Rank>,
        cost: u64,
        roster: &mut Roster,
        peers: &mut Peers,
    ) -> Result<bool, Error> {
        let mut ready = true;
        for rank in receivers {
            ready &= roster.reach(rank, peers)?
                && roster.members[rank.index()].stream.outbound.affords(cost);
        }
        Ok(ready)
    }
}

/// Sends a post to one receiver, with the two parts that follow it.
#[inline]
pub(super) fn send_post(
    post: &Post,
    [first, second]: [&[u8]; 2],
    to: Rank,
    roster: &mut Roster,
    peers: &mut Peers,
) {
    let member = &mut roster.members[to.index()];
    member.stream.outbound.post(credit::cost(post.header_len.into(), post.len));
    member.counters.sent(Traffic::message(first.len() + second.len()));
    if let Some(link) = roster.sending(to, peers) {
        let fill = |header: &mut [u8]| {
            let (own, rest) = header.split_at_mut(Post::BYTES);
            post.write(roster.channel, own);
            rest.copy_from_slice(first);
        };
        link.send_parts(Post::BYTES + first.len(), fill, second.into());
    }
}

impl Sender {
    #[inline]
    pub(super) fn post(
        &mut self,
        terms: Terms,
        inline: [&[u8]; 2],
        large: Option<&Frozen>,
        roster: &mut Roster,
        peers: &mut Peers,
    ) -> Post {
        self.last_id += 1;
        // A large payload is kept, and a multicast is not stable, until all say that they hold it.
        let reports = matches!(terms.until, Until::Held(_) | Until::AllHold)
            || large.is_some()
            || roster.planner.tuning.stable;
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let mut post = Post {
            id: self.last_id,
            len: inline[1].len() as u64,
            block_bytes: 0,
            header_len: inline[0].len() as u16,
            schedule: 0,
            flags: flag(Post::REPORT, reports)
                | flag(Post::ANSWER, matches!(terms.until, Until::Acknowledged(_)))
                | flag(Post::DIRECT, terms.to.is_some()),
        };
        if let Some(payload) = large {
            let Choice { schedule, block_bytes } = match terms.to {
                None => roster.planner.choose(roster.len(), payload.len()),
                Some(_) => roster.planner.choose_direct(payload.len()),
            };
            let schedule = Schedule::ALL.iter().position(|&it| it == schedule).unwrap_or_default();
            (post.len, post.block_bytes, post.schedule) =
                (payload.len() as u64, block_bytes as u32, schedule as u8);
        }
        terms.receivers(roster).for_each(|rank| send_post(&post, inline, rank, roster, peers));
        let lacking = terms.count(roster) as u32;
        if lacking != 0 {
            let log =
                terms.to.map_or(&mut self.log, |to| &mut roster.members[to.index()].stream.log);
            log.keep(post, inline, large.cloned().unwrap_or_default(), lacking);
        }
        post
    }
}
