//! What a sender hears back from its receivers, which completes sends and frees their payloads.

use super::awaited::Wait;
use super::post::Terms;
use super::send::Sender;
use super::{Lane, Streams, Until};
use crate::engine::group::{Member, Roster};
use crate::engine::message::{Answer, Post, Status};
use crate::engine::{Error, Resources};
use crate::plan::Rank;

impl Streams {
    pub(in crate::engine) fn on_status(
        &mut self,
        roster: &mut Roster,
        from: Rank,
        status: Status,
        resources: &mut Resources,
    ) -> Result<(), Error> {
        let lane = &mut roster.members[from.index()].stream;
        if status.held < lane.held
            || status.held > self.sender.last_id
            || status.taken_bytes < lane.outbound.taken
        {
            return Err(Error::protocol(from, "its status is impossible"));
        }
        lane.outbound.taken = status.taken_bytes;
        self.sender.awaited.on_held(from, lane.held, status.held, resources);
        self.sender.release(lane, status.held, roster.planner.tuning.stable, resources);
        Ok(())
    }

    pub(in crate::engine) fn on_answer(
        &mut self,
        from: Rank,
        answer: Answer,
        resources: &mut Resources,
    ) {
        self.sender.awaited.on_answer(from, answer.id, answer.acknowledged != 0, resources);
    }

    /// A member of a running group is gone. Only one that has left needs no message any more.
    pub(in crate::engine) fn on_gone(
        &mut self,
        roster: &mut Roster,
        rank: Rank,
        error: &Error,
        resources: &mut Resources,
    ) {
        let (Member { stream: lane, .. }, sender) =
            (&mut roster.members[rank.index()], &mut self.sender);
        let stable = roster.planner.tuning.stable;
        sender.awaited.on_gone(rank, error, resources);
        match error {
            Error::Left { .. } => sender.release(lane, sender.last_id, stable, resources),
            _ if stable && !sender.log.messages.is_empty() => sender.stuck = Some(error.clone()),
            _ => {}
        }
        self.receiver.notify(resources);
    }
}

impl Sender {
    pub(super) fn await_post(
        &mut self,
        terms: Terms,
        post: &Post,
        ticket: usize,
        roster: &Roster,
        resources: &mut Resources,
    ) {
        let (wanted, frees) = match terms.until {
            Until::Free => (0, true),
            Until::AllHold => (terms.count(roster), true),
            Until::Held(wanted) | Until::Acknowledged(wanted) => (wanted, false),
        };
        let open = terms.receivers(roster).filter(|_| wanted != 0).collect();
        let users =
            if frees && !post.is_small() { 1 + u8::from(terms.count(roster) != 0) } else { 0 };
        let answers = post.flags & Post::ANSWER != 0;
        self.awaited.insert(
            post.id,
            Wait { ticket, answers, wanted, got: 0, open, users },
            resources,
        );
    }

    /// A receiver needs no message up to ID `held` any more. The logs drop what none needs.
    fn release(&mut self, lane: &mut Lane, held: u64, stable: bool, resources: &mut Resources) {
        let before = std::mem::replace(&mut lane.held, held);
        for log in [&mut lane.log, &mut self.log] {
            log.credit(before, held);
            while let Some(post) = log.pop() {
                if !post.is_small() {
                    self.awaited.on_released(post.id, resources);
                }
                if stable && post.flags & Post::DIRECT == 0 {
                    self.stable = Some(post.id);
                }
            }
        }
    }
}
