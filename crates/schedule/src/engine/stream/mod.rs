//! Streams of messages from any member, to all others or to one.
//!
//! A message is a post, which the sender sends to each receiver itself, and for a large payload a
//! broadcast by the group's plan. Posts of one sender share one link to each receiver, which keeps
//! multicasts and direct messages in order without any relay having to stay for that.

mod awaited;
mod by_id;
mod confirm;
mod credit;
mod direct;
mod inherit;
mod log;
mod outgoing;
mod post;
mod receive;
mod resend;
mod rest;
mod send;
mod waiting;

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasherDefault, DefaultHasher};

use by_id::ById;
use bytemuck::Zeroable;
use credit::Account;
use direct::Direct;
use inherit::Ending;
use log::Log;
pub use outgoing::{Outgoing, Payload, Until};
pub use receive::Delivery;
use receive::{Arrival, Large, Receiver};
use rest::Rest;
use send::Sender;
use verbcast_fabric::{Buffer, Loan};

use super::collective::{BROADCAST, Call};
use super::group::{Roster, Turn};
use super::message::{Key, Open, Post};
use super::peers::Peers;
use super::recovery::Handover;
use super::transfer::{Job, Shelf, Transfer};
use super::{Cause, Error, Resources};
use crate::plan::{Layout, Plan, Rank, Schedule, Shape};

/// The most edges that peers may have opened before this member has begun their transfers.
const MAX_EARLY: usize = 1 << 20;
/// How many transfers are kept for later messages: as many as one sender's credit allows at once.
const SHELVED: usize = 64;

/// All that the plan for a whole message follows from.
#[derive(Clone, Copy, PartialEq)]
struct Way {
    root: Rank,
    only: Option<Rank>,
    schedule: u8,
    blocks: u64,
}

/// The streams between this member and one other.
#[derive(Default)]
pub(super) struct Lane {
    outbound: Account,
    /// The other member holds every message of this one's up to this ID.
    held: u64,
    /// This member's messages to it alone.
    log: Log,
    inbound: Account,
    /// The ID of its last post.
    seen: u64,
    /// All members hold its multicasts up to this ID.
    stable: u64,
    /// The ID of its last post that asked for a report, and the last ID reported as held.
    to_report: u64,
    reported: u64,
    /// Its messages that the application has yet to take, in order.
    arrivals: VecDeque<Arrival>,
    /// Its large messages that have not both landed and been taken, by ID.
    large: ById<Large>,
}

#[derive(Default)]
pub(super) struct Streams {
    sender: Sender,
    pub(super) receiver: Receiver,
    /// Oldest first, which is also their priority. One that resumes a message has no way.
    transfers: Vec<(Box<Transfer>, Option<Way>)>,
    shelf: Shelf<Way, SHELVED>,
    /// Openings of transfers that this member has yet to start. Their order is the same in every run.
    early: HashMap<(Key, Rank), Open, BuildHasherDefault<DefaultHasher>>,
    /// What the members brought from earlier generations.
    pub(super) handover: Handover,
    endings: Vec<Ending>,
}

impl Streams {
    /// Whether nobody depends on this member for anything that has been started.
    #[inline]
    pub(super) fn is_idle(&self, roster: &Roster) -> bool {
        let settled = !roster.planner.tuning.stable || self.sender.is_settled();
        self.sender.is_clear() && self.transfers.is_empty() && settled
    }

    /// The ID of this member's last post.
    pub(super) fn last_id(&self) -> u64 {
        self.sender.last_id
    }

    /// All members have taken over their streams, so these may go on.
    pub(super) fn unpause(&mut self) {
        self.sender.paused = false;
    }

    pub(super) fn transfer(&mut self, key: Key) -> Option<&mut Transfer> {
        self.transfers
            .iter_mut()
            .map(|(transfer, _)| &mut **transfer)
            .find(|transfer| transfer.key() == key)
    }

    pub(super) fn on_open(&mut self, from: Rank, open: Open) -> Result<(), Error> {
        if let Some(transfer) = self.transfer(open.key) {
            return transfer.on_open(from, open);
        }
        if self.early.len() >= MAX_EARLY || self.early.contains_key(&(open.key, from)) {
            return Err(Error::protocol(from, "it opened too many edges"));
        }
        self.early.insert((open.key, from), open);
        Ok(())
    }

    /// Starts this member's part in moving the payload of `post`, which `lend` puts in its
    /// argument. `only` is the receiver of a direct message.
    fn begin(
        &mut self,
        roster: &Roster,
        (root, only): (Rank, Option<Rank>),
        post: &Post,
        lend: impl FnOnce(&mut Loan),
        resources: &Resources,
    ) -> Result<(), Error> {
        let layout = Layout::new(post.len as usize, 1, 1).in_blocks(post.block_bytes as usize);
        let (blocks, starts_full) = (layout.blocks(), root == roster.rank);
        let rest = Rest::new(&self.handover, roster, (root, only), post, blocks);
        let held = rest.as_ref().map_or_else(Vec::new, |rest| rest.held.clone());
        let way = rest.is_none().then_some(Way { root, only, schedule: post.schedule, blocks });
        let mut transfer = way.and_then(|way| self.shelf.take(&way)).unwrap_or_else(|| {
            let shape = Shape { members: roster.len(), rank: roster.rank, root, blocks };
            let schedule = Schedule::ALL[post.schedule as usize];
            let plan: Box<dyn Plan> = match (rest, only) {
                (Some(rest), _) => Box::new(rest),
                (None, None) => roster.planner.broadcast(schedule, shape),
                (None, Some(to)) => Box::new(Direct {
                    other: if starts_full { to } else { root },
                    sends: starts_full,
                    blocks,
                }),
            };
            let job = Job {
                plan,
                kernel: BROADCAST.kernel,
                layout,
                starts: [0; 2],
                touched_bytes: layout.bytes(),
                in_place: false,
                starts_full,
                sends_direct: starts_full && only.is_some(),
            };
            Transfer::new(job, roster)
        });
        let key = Key::message(root, post.id);
        transfer.resize(layout, layout.bytes(), roster);
        lend(transfer.output_mut());
        transfer.start(key, Call::zeroed(), false, resources);
        held.into_iter().flatten().for_each(|block| transfer.hold(block));
        transfer.take_openings(|from| match self.early.is_empty() {
            true => None,
            false => self.early.remove(&(key, from)),
        });
        self.transfers.push((transfer, way));
        Ok(())
    }

    pub(super) fn advance(
        &mut self,
        roster: &mut Roster,
        turn: &mut Turn<'_>,
    ) -> Result<(), Error> {
        if self.sender.paused {
            return Ok(());
        }
        self.post_queued(roster, turn)?;
        self.accept_within_budget(roster, turn.resources)?;
        let mut index = 0;
        while let Some((transfer, _)) = self.transfers.get_mut(index) {
            let key = transfer.key();
            let over = match transfer.advance(roster, turn) {
                // Nobody else waits for this payload, so the group can go on without it.
                Err(gone @ (Error::Left { .. } | Error::Failed { cause: Cause::Died, .. }))
                    if transfer.sends_direct() =>
                {
                    drop(self.transfers.remove(index).0.abort(roster, turn.peers));
                    self.sender.awaited.settle(key.id, Some(gone), turn.resources);
                    turn.moved = true;
                    continue;
                }
                over => over?,
            };
            let sender = key.sender().filter(|&sender| sender != roster.rank);
            if let Some(sender) = sender {
                turn.moved |= self.receiver.check_landed(roster, sender, transfer, turn.resources);
            }
            if !over {
                index += 1;
                continue;
            }
            turn.moved = true;
            let (mut transfer, way) = self.transfers.remove(index);
            if let Some(sender) = sender {
                self.receiver.on_over(roster, sender, &mut transfer, turn.resources);
            }
            transfer.output_mut().renew(Buffer::default());
            if let Some(way) = way {
                self.shelf.keep(way, transfer);
            }
            if sender.is_none() {
                self.sender.awaited.on_released(key.id, turn.resources);
            }
        }
        self.receiver.report(roster, turn.peers);
        Ok(())
    }

    /// Fails all that is under way. Messages that have landed can still be taken, and the blocks
    /// of others are kept for the next generation.
    pub(super) fn abort(
        &mut self,
        error: &Error,
        roster: &mut Roster,
        peers: &mut Peers,
        resources: &mut Resources,
    ) {
        for (transfer, _) in std::mem::take(&mut self.transfers) {
            let (key, held) = (transfer.key(), transfer.held_runs());
            let loans = transfer.abort(roster, peers);
            let lane = key.sender().map(|sender| &mut roster.members[sender.index()].stream);
            if let Some(large) = lane.and_then(|lane| lane.large.get_mut(key.id)) {
                large.interrupt(loans, held, error, resources);
            }
        }
        for ((_, from), open) in std::mem::take(&mut self.early) {
            if let Some(link) = roster.granting(from, peers) {
                open.grants().into_iter().for_each(|grant| link.release(grant));
            }
        }
        self.sender.abort(error, resources);
        self.receiver.abort(resources);
    }
}
