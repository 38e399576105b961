//! The messages of small calls: sent on credit, and read where they lie in the ring.

use verbcast_fabric::{Link, Source};

use super::Call;
use crate::engine::Error;
use crate::engine::group::{Member, Roster};
use crate::engine::message::{Credit, Data, Fixed, Open, head_of};
use crate::engine::peers::Peers;
use crate::plan::Rank;

/// A group's links, as one call uses them.
pub(super) struct Rings<'a> {
    pub(super) roster: &'a mut Roster,
    pub(super) peers: &'a mut Peers,
    /// How many more times to look at a link before giving up for now.
    pub(super) spins: u32,
}

impl Rings<'_> {
    /// Sends `prefix` and `block` as one message, and returns `false` if that has to wait. Unless it
    /// `is_last`, it may leave only with the next.
    #[inline(always)]
    pub(super) fn send<const N: usize>(
        &mut self,
        to: Rank,
        call: Call,
        (prefix, block): ([u8; N], Source<'_>),
        is_last: bool,
    ) -> Result<bool, Error> {
        let Self { roster, peers, spins } = self;
        let (len, reached) = (N + block.len(), roster.reach(to, peers)?);
        let member = &mut roster.members[to.index()];
        let Some(link) = peers.link_mut(member.peer).filter(|_| reached) else { return Ok(false) };
        if !link.carries(Data::BYTES + len) {
            return Err(unmapped(to));
        }
        while !member.calls.spend(len) {
            *spins = await_credit(*spins, link);
            if !take_credit(member, to, link)? {
                return Ok(false);
            }
        }
        if !link.can_reserve(Data::BYTES + len) {
            *spins = await_room(*spins, link, Data::BYTES + len);
        }
        let (data, channel) = (Data { call }, roster.channel);
        link.send_parts(
            Data::BYTES + N,
            #[inline(always)]
            move |header| {
                let (own, rest) = header.split_at_mut(Data::BYTES);
                data.write(channel, own);
                rest.copy_from_slice(&prefix);
            },
            block,
        );
        if is_last {
            link.flush();
        }
        Ok(true)
    }

    /// Gives the next message of a call to `take`, which returns the length of its body. So does
    /// this, unless it has to wait.
    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        from: Rank,
        take: impl FnOnce(&[u8]) -> Result<usize, Error>,
    ) -> Result<Option<usize>, Error> {
        let Self { roster, peers, spins } = self;
        let member = &mut roster.members[from.index()];
        let len;
        if let Some(message) = member.calls.front() {
            len = take(message)?;
            member.calls.pop();
        } else {
            let Some((channel, link)) = member.channel.zip(peers.link_mut(member.peer)) else {
                return Ok(None);
            };
            len = loop {
                spin(spins, link, |link| link.has_arrivals());
                let Some(message) = link.peek() else { return Ok(None) };
                if head_of(message) == Some(Data::head(channel)) {
                    break take(message)?;
                } else if !take_credit(member, from, link)? {
                    // Anything else in the ring is for the engine's next turn.
                    return Ok(None);
                }
            };
            link.consume();
        }
        if let Some(credit) = member.calls.consumed(len)
            && let Some(link) = roster.sending(from, peers)
        {
            credit.send(link, roster.channel, 0);
            link.flush();
        }
        Ok(Some(len))
    }
}

/// Polls `link` until `ready`, for as long as the spins last.
#[inline(always)]
fn spin(spins: &mut u32, link: &mut Link, ready: impl Fn(&mut Link) -> bool) {
    while !ready(link) && *spins > 0 {
        *spins = link.pause(*spins);
    }
}

/// Returns the spins that are left.
#[cold]
fn await_credit(mut spins: u32, link: &mut Link) -> u32 {
    // The credit may be for earlier pieces.
    link.flush();
    spin(&mut spins, link, |link| link.has_arrivals());
    spins
}

/// Returns the spins that are left.
#[cold]
fn await_room(mut spins: u32, link: &mut Link, len: usize) -> u32 {
    if link.has_backlog() {
        // The receiver is far behind, so waiting would not pay: messages batch in the backlog.
        link.poll();
    } else {
        spin(&mut spins, link, |link| link.can_reserve(len));
    }
    spins
}

/// Takes the member's credit, if that is next in the ring.
#[inline(never)]
fn take_credit(member: &mut Member, from: Rank, link: &mut Link) -> Result<bool, Error> {
    let head = member.channel.map(Credit::head);
    let Some((credit, _)) = link.peek().filter(|it| head_of(it) == head).and_then(Credit::parse)
    else {
        return Ok(false);
    };
    link.consume();
    member.calls.take_credit(from, credit).map(|()| true)
}

/// The group was made on links that map, so this one leads to another process.
#[cold]
fn unmapped(rank: Rank) -> Error {
    Error::Unreachable { rank, reason: "the node at its address no longer shares memory".into() }
}

/// Why a message of a collective is not what `call` needs next from its sender.
#[cold]
pub(super) fn unexpected(message: &[u8], call: Call, me: Rank, from: Rank) -> Error {
    let theirs = Data::parse(message).map(|(data, _)| data.call);
    let theirs = theirs.or_else(|| Open::parse(message).map(|(open, _)| open.call));
    let mismatch = theirs.and_then(|theirs| call.agree(&theirs, me, from).err());
    mismatch.unwrap_or_else(|| Error::protocol(from, "a message does not fit its call"))
}
