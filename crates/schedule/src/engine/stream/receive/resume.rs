//! A receiver takes a sender's stream into the next generation.

use std::mem;

use verbcast_fabric::{Buffer, Loan};

use super::large::{Claim, Large, State};
use super::{Arrival, Receiver};
use crate::engine::group::Roster;
use crate::engine::message::Post;
use crate::engine::stream::{Lane, Streams};
use crate::engine::{Error, Resources};
use crate::plan::{Layout, Rank};

impl Receiver {
    /// Moves all that has come from `sender` out of its `lane` of the generation before.
    pub(in crate::engine::stream) fn inherit(
        &mut self,
        old: &mut Self,
        lane: &mut Lane,
        roster: &mut Roster,
        sender: Rank,
        resources: &mut Resources,
    ) {
        let (reported, mut arrivals) = (lane.held_here(), Vec::from(mem::take(&mut lane.arrivals)));
        let offered = arrivals.len();
        for (id, Large { post, header, state }) in lane.large.iter() {
            // An offer that was taken, and neither received nor dropped, is made again.
            if arrivals[..offered].binary_search_by_key(&id, |it| it.post.id).is_err()
                && !matches!(state, State::Interrupted(.., Claim::Discard))
            {
                arrivals.push(Arrival {
                    post: *post,
                    header: header.clone(),
                    payload: None,
                    cost: 0,
                });
            }
            match state {
                State::Offered => self.offered.push_back((sender, id)),
                _ => {
                    (old.charged, self.charged) =
                        (old.charged - post.len as usize, self.charged + post.len as usize)
                }
            }
        }
        arrivals.sort_by_key(|arrival| arrival.post.id);
        for arrival in &mut arrivals {
            (arrival.cost, arrival.post.flags) = (0, arrival.post.flags & !Post::ANSWER);
        }
        if !arrivals.is_empty() {
            self.senders.push_back(sender);
            self.notify(resources);
        }
        let (arrivals, large, seen, stable) =
            (arrivals.into(), mem::take(&mut lane.large), lane.seen, lane.stable);
        let lane =
            Lane { seen, stable, to_report: seen, reported, arrivals, large, ..Lane::default() };
        roster.members[sender.index()].stream = lane;
    }
}

impl Streams {
    /// Goes on with the messages that were on their way into the pool.
    pub(in crate::engine::stream) fn resume_receiving(
        &mut self,
        roster: &mut Roster,
        resources: &mut Resources,
    ) -> Result<(), Error> {
        for sender in roster.others() {
            for id in roster.members[sender.index()].stream.large.ids() {
                let large = roster.members[sender.index()].stream.large.get_mut(id);
                if let Some((post, loan)) = large.map_or(Ok(None), |it| it.resume(resources))? {
                    self.begin_receiving(roster, sender, &post, |it| *it = loan, resources)?;
                }
            }
        }
        Ok(())
    }
}

impl Large {
    /// If the message was interrupted: memory with the blocks that had come.
    fn resume(&mut self, resources: &Resources) -> Result<Option<(Post, Loan)>, Error> {
        let State::Interrupted(loan, runs, claim) = &mut self.state else { return Ok(None) };
        // A member that was declared dead may yet wake up, and write to what it was granted.
        let fresh = if loan.is_idle() {
            None
        } else {
            Some(Loan::from(resources.pool.recycled(loan.len())?))
        };
        let layout = Layout::new(loan.len(), 1, 1).in_blocks(self.post.block_bytes as usize);
        for (fresh, run) in fresh.iter().flat_map(|fresh| runs.iter().map(move |run| (fresh, run)))
        {
            let bytes = layout.block(run.start).start..layout.block(run.end - 1).end;
            fresh
                .sink(bytes.clone())
                .zip(loan.source(bytes))
                .into_iter()
                .for_each(|(to, from)| to.copy_from(from));
        }
        let old = mem::replace(loan, Loan::from(Buffer::default()));
        self.state = State::Pooled(mem::replace(claim, Claim::None));
        Ok(Some((self.post, fresh.unwrap_or(old))))
    }
}
