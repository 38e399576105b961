//! Streams of messages from any member, to all others or to one.
//!
//! A message is a post, which the sender sends to each receiver itself, and for a large payload a
//! broadcast by the group's plan. Posts of one sender share one link to each receiver, which keeps
//! multicasts and direct messages in order without any relay having to stay for that.

mod credit;
mod direct;
mod outgoing;
mod receive;
mod send;

use std::collections::{BTreeMap, HashMap, VecDeque};

use bytemuck::Zeroable;
use credit::Account;
use direct::Direct;
pub use outgoing::{Outgoing, Payload, Until};
pub use receive::Delivery;
use receive::{Arrival, Large, Receiver};
use send::Sender;
use verbcast_fabric::{Buffer, Loan};

use super::collective::{BROADCAST, Call};
use super::group::{Roster, Turn};
use super::message::{Key, Open, Post};
use super::peers::Peers;
use super::transfer::{Job, Transfer};
use super::{Cause, Error, Resources};
use crate::plan::{Layout, Plan, Rank, Schedule, Shape};

/// The streams between this member and one other.
#[derive(Default)]
pub(super) struct Lane {
    outbound: Account,
    /// The other member holds every message of this one's up to this ID.
    held: u64,
    inbound: Account,
    /// The ID of its last post.
    seen: u64,
    /// The ID of its last post that asked for a report, and the last ID reported as held.
    to_report: u64,
    reported: u64,
    /// Its messages that the application has yet to take, in order.
    arrivals: VecDeque<Arrival>,
    /// Its large messages that have not both landed and been taken, by ID.
    large: BTreeMap<u64, Large>,
}

#[derive(Default)]
pub(super) struct Streams {
    sender: Sender,
    pub(super) receiver: Receiver,
    /// Oldest first, which is also their priority.
    transfers: Vec<Transfer>,
    /// Openings of transfers that this member has yet to start.
    early: HashMap<Key, Vec<(Rank, Open)>>,
}

impl Streams {
    /// Whether nobody depends on this member for anything that has been started.
    pub(super) fn is_idle(&self) -> bool {
        self.sender.is_idle() && self.transfers.is_empty()
    }

    pub(super) fn transfer(&mut self, key: Key) -> Option<&mut Transfer> {
        self.transfers.iter_mut().find(|transfer| transfer.key() == key)
    }

    pub(super) fn on_open(&mut self, from: Rank, open: Open) -> Result<(), Error> {
        match self.transfer(open.key) {
            Some(transfer) => return transfer.on_open(from, open),
            None => self.early.entry(open.key).or_default().push((from, open)),
        }
        Ok(())
    }

    pub(super) fn on_gone(&mut self, rank: Rank, error: &Error, resources: &mut Resources) {
        self.sender.on_gone(rank, error, resources);
        self.receiver.notify(resources);
    }

    /// Starts this member's part in moving the payload of `post`. `other` is the other end of a
    /// direct message.
    fn begin(
        &mut self,
        roster: &Roster,
        root: Rank,
        other: Rank,
        post: &Post,
        output: Loan,
        resources: &Resources,
    ) -> Result<(), Error> {
        let layout = Layout::new(post.len as usize, 1, 1).in_blocks(post.block_bytes as usize);
        let (blocks, starts_full) = (layout.blocks(), root == roster.rank);
        let plan: Box<dyn Plan> = match post.flags & Post::DIRECT {
            0 => roster.planner.broadcast(
                Schedule::ALL[post.schedule as usize],
                Shape { members: roster.len(), rank: roster.rank, root, blocks },
            ),
            _ => Box::new(Direct { other, sends: starts_full, blocks }),
        };
        let key = Key::message(root, post.id);
        let job = Job {
            key,
            call: Call::zeroed(),
            plan,
            kernel: BROADCAST.kernel,
            layout,
            starts: [0; 2],
            in_place: false,
            starts_full,
            sends_direct: starts_full && post.flags & Post::DIRECT != 0,
        };
        self.transfers.push(Transfer::new(
            job,
            [Buffer::default().into(), output],
            roster,
            resources,
        ));
        self.early
            .remove(&key)
            .into_iter()
            .flatten()
            .try_for_each(|(from, open)| self.on_open(from, open))
    }

    pub(super) fn advance(
        &mut self,
        roster: &mut Roster,
        turn: &mut Turn<'_>,
    ) -> Result<(), Error> {
        self.post_queued(roster, turn)?;
        self.accept_within_budget(roster, turn.resources)?;
        let mut index = 0;
        while let Some(transfer) = self.transfers.get_mut(index) {
            let key = transfer.key();
            let over = match transfer.advance(roster, turn) {
                // Nobody else waits for this payload, so the group can go on without it.
                Err(gone @ (Error::Left { .. } | Error::Failed { cause: Cause::Died, .. }))
                    if transfer.sends_direct() =>
                {
                    drop(self.transfers.remove(index).abort(roster, turn.peers));
                    self.sender.settle(key.id, Some(gone), turn.resources);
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
            let loans = self.transfers.remove(index).into_loans();
            match sender {
                Some(sender) => {
                    self.receiver.on_over(roster, sender, key.id, loans, turn.resources)
                }
                None => {
                    drop(loans);
                    self.sender.on_sent(key.id, turn.resources);
                }
            }
        }
        self.receiver.report(roster, turn.peers);
        Ok(())
    }

    /// Fails all that is under way. Messages that have landed can still be taken.
    pub(super) fn abort(
        &mut self,
        error: &Error,
        roster: &mut Roster,
        peers: &mut Peers,
        resources: &mut Resources,
    ) {
        for transfer in std::mem::take(&mut self.transfers) {
            let key = transfer.key();
            let loans = transfer.abort(roster, peers);
            if let Some(ticket) = key
                .sender()
                .and_then(|sender| roster.members[sender.index()].stream.take_own_ticket(key.id))
            {
                resources.tickets.fail_after_drain(ticket, error.clone(), loans);
            }
        }
        for (from, open) in self.early.drain().flat_map(|(_, opens)| opens) {
            if let Some(link) = roster.granting(from, peers) {
                open.grants().into_iter().for_each(|grant| link.release(grant));
            }
        }
        self.sender.abort(error, resources);
        self.receiver.abort(error, roster, resources);
    }
}
