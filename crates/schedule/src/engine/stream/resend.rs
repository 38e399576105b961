//! A sender finishes its messages of earlier generations.

use std::mem;

use smallvec::SmallVec;

use super::awaited::Wait;
use super::log::Log;
use super::post::{Terms, send_post};
use super::send::{Queued, Sender};
use super::{Streams, Until, credit};
use crate::engine::group::{Roster, Turn};
use crate::engine::message::Post;
use crate::engine::recovery::Resumption;
use crate::engine::{Error, Resources, Ticket};
use crate::plan::Rank;

impl Streams {
    fn log<'a>(&'a mut self, to: Option<Rank>, roster: &'a mut Roster) -> &'a mut Log {
        to.map_or(&mut self.sender.log, |to| &mut roster.members[to.index()].stream.log)
    }

    /// Takes the logs and the queue of the generation before, whose ranks `renumber` translates.
    /// What was for a departed member alone is dropped.
    pub(super) fn resume_sending(
        &mut self,
        roster: &mut Roster,
        (old, old_roster): (&mut Sender, &mut Roster),
        renumber: impl Fn(Rank) -> Option<Rank>,
        resources: &mut Resources,
    ) -> Result<Vec<Resumption>, Error> {
        let (origin, last_id) = (roster.members[roster.rank.index()].origin, old.last_id);
        (self.sender.last_id, self.sender.log) = (last_id, mem::take(&mut old.log));
        for rank in roster.others() {
            let held = self.handover.legacy(rank).map(|_| self.handover.held(rank, origin));
            roster.members[rank.index()].stream.held = held.unwrap_or(last_id).min(last_id);
        }
        for (was, rank) in old_roster.others().filter_map(|was| Some((was, renumber(was)?))) {
            roster.members[rank.index()].stream.log =
                mem::take(&mut old_roster.members[was.index()].stream.log);
        }
        let mut unfinished = Vec::new();
        for to in roster.others().map(Some).chain([None]) {
            let receivers = Terms { to, until: Until::AllHold }.receivers(roster);
            let held: Vec<_> =
                receivers.map(|it| (it, roster.members[it.index()].stream.held)).collect();
            let log = self.log(to, roster);
            for kept in &mut log.messages {
                let lacking = held.iter().filter(|(_, held)| *held < kept.post.id);
                let open: SmallVec<_, _> = lacking.map(|&(rank, _)| rank).collect();
                kept.lacking = open.len() as u32;
                kept.post.flags = kept.post.flags & !Post::ANSWER | Post::REPORT;
                unfinished.extend((!open.is_empty()).then_some((kept.post, to, open)));
            }
            while log.pop().is_some() {}
        }
        unfinished.sort_by_key(|(post, ..)| post.id);

        let mut resumed = Vec::new();
        for (post, to, open) in unfinished {
            let (_, inline) = self.log(to, roster).get(post.id).expect("a receiver lacks it");
            let header = resources.pool.copy_of(&inline[..post.header_len.into()])?.freeze();
            let ticket = resources.tickets.issue();
            let wait = Wait { ticket, answers: false, wanted: open.len(), got: 0, open, users: 0 };
            self.sender.awaited.insert(post.id, wait, resources);
            self.sender.unfinished.push_back((post.id, to));
            resumed.push(Resumption { header, to, ticket: Ticket(ticket) });
        }
        for Queued { terms, header, payload, .. } in mem::take(&mut old.queue) {
            let Some(to) = terms.to.map_or(Some(None), |was| renumber(was).map(Some)) else {
                continue;
            };
            let ticket = resources.tickets.issue();
            resumed.push(Resumption { header: header.clone(), to, ticket: Ticket(ticket) });
            let terms = Terms { to, until: Until::AllHold };
            self.sender.queue.push_back(Queued {
                terms,
                header,
                payload,
                ticket: Some(ticket),
                is_resumed: true,
            });
        }
        Ok(resumed)
    }

    /// Posts each unfinished message to those that have not seen it, and sends what they lack.
    /// Returns whether none is left.
    pub(super) fn repost(
        &mut self,
        roster: &mut Roster,
        turn: &mut Turn<'_>,
    ) -> Result<bool, Error> {
        let origin = roster.members[roster.rank.index()].origin;
        while let Some(&(id, to)) = self.sender.unfinished.front() {
            if let Some((kept, inline)) = self.log(to, roster).get(id) {
                let (post, payload) = (kept.post, kept.payload.clone());
                let receivers = Terms { to, until: Until::AllHold }.receivers(roster);
                let lacking = receivers
                    .clone()
                    .filter(|&rank| self.handover.lacks(rank, origin, id).is_some());
                let unaware = lacking.clone().filter(|&rank| self.handover.seen(rank, origin) < id);
                let cost = credit::cost(post.header_len.into(), post.len);
                // Those that hold it may yet have to hear that it is stable.
                if !Terms::can_post(receivers, cost, roster, turn.peers)? {
                    return Ok(false);
                }
                unaware.for_each(|rank| send_post(&post, [&inline, &[]], rank, roster, turn.peers));
                if !post.is_small() && lacking.count() != 0 {
                    self.begin(
                        roster,
                        (roster.rank, to),
                        &post,
                        |it| it.renew_frozen(payload),
                        turn.resources,
                    )?;
                }
            }
            self.sender.unfinished.pop_front();
            turn.moved = true;
        }
        Ok(true)
    }
}
