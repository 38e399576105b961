//! The nodes that this one knows, and its links to them. All groups share these links.

use std::collections::HashMap;
use std::time::Duration;

use slab::Slab;
use verbcast_fabric::{Address, Link};

use super::message::{Control, Hello};
use super::observe::Counters;
use crate::plan::Rank;

pub(super) struct Peer {
    pub(super) address: Address,
    pub(super) link: Option<Link>,
    /// The group and the sender's rank, by the peer's channel.
    pub(super) routes: Vec<Option<(usize, Rank)>>,
    /// Greetings for groups that this node has yet to join, with their channels.
    pub(super) early: Vec<(u32, Hello)>,
    pub(super) pulse: Pulse,
    /// What was counted in groups that are gone.
    pub(super) past: Counters,
    /// For how long the link has had no room.
    pub(super) full: Duration,
    /// How many groups list this peer.
    users: usize,
    unflushed: bool,
}

/// The heartbeats of one link.
#[derive(Default)]
pub(super) struct Pulse {
    /// The shorter of the two ends' timeouts.
    pub(super) timeout: Duration,
    heard: u64,
    silence: Duration,
    since_beat: Duration,
}

/// A link that the engine wants its owner to make.
#[derive(Debug)]
pub struct Dial {
    /// The peer.
    pub address: Address,
    /// How long to keep trying while it is not listening.
    pub patience: Duration,
}

#[derive(Default)]
pub(super) struct Peers {
    pub(super) all: Slab<Peer>,
    by_address: HashMap<Address, usize>,
    /// Those with a link.
    pub(super) linked: Vec<usize>,
    /// How many of them the links have been told of.
    counted: usize,
    unflushed: Vec<usize>,
    pub(super) dials: Vec<Dial>,
}

impl Peers {
    pub(super) fn find(&self, address: &Address) -> Option<usize> {
        self.by_address.get(address).copied()
    }

    /// The peer with this address, which stays known until [`forget`](Self::forget).
    pub(super) fn know(&mut self, address: &Address) -> usize {
        let peer = self.find(address).unwrap_or_else(|| {
            let peer = self.all.insert(Peer {
                address: address.clone(),
                link: None,
                routes: Vec::new(),
                early: Vec::new(),
                pulse: Pulse::default(),
                past: Counters::default(),
                full: Duration::ZERO,
                users: 0,
                unflushed: false,
            });
            self.by_address.insert(address.clone(), peer);
            peer
        });
        self.all[peer].users += 1;
        peer
    }

    pub(super) fn forget(&mut self, peer: usize) {
        self.all[peer].users -= 1;
        if self.all[peer].users == 0 {
            self.by_address.remove(&self.all.remove(peer).address);
        }
    }

    pub(super) fn attach(&mut self, address: &Address, mut link: Link, timeout: Duration) -> usize {
        Control::Heartbeat(timeout).send(&mut link, 0);
        link.flush();
        let peer = self.know(address);
        self.all[peer].link = Some(link);
        self.all[peer].pulse = Pulse { timeout, ..Pulse::default() };
        self.linked.push(peer);
        self.count_links();
        peer
    }

    /// Drops the link, which fences it. The caller then calls [`forget`](Self::forget).
    pub(super) fn detach(&mut self, peer: usize) {
        self.linked.retain(|&linked| linked != peer);
        self.count_links();
        let peer = &mut self.all[peer];
        peer.link = None;
        peer.routes.clear();
        peer.early.clear();
    }

    fn count_links(&mut self) {
        let links = self.linked.len().next_power_of_two();
        // The others are told only when the count has doubled or halved.
        let has_changed = std::mem::replace(&mut self.counted, links) != links;
        for &peer in self.linked.iter().rev().take(if has_changed { links } else { 1 }) {
            self.all[peer].link.iter_mut().for_each(|link| link.set_links(links));
        }
    }

    /// The link, for a caller that flushes it itself.
    #[inline]
    pub(super) fn link_mut(&mut self, peer: usize) -> Option<&mut Link> {
        self.all.get_mut(peer)?.link.as_mut()
    }

    #[inline]
    pub(super) fn link(&self, peer: usize) -> Option<&Link> {
        self.all.get(peer)?.link.as_ref()
    }

    /// The link, which the next [`flush`](Self::flush) will flush.
    #[inline]
    pub(super) fn sending(&mut self, index: usize) -> Option<&mut Link> {
        let peer = self.all.get_mut(index)?;
        if !std::mem::replace(&mut peer.unflushed, true) {
            self.unflushed.push(index);
        }
        peer.link.as_mut()
    }

    /// Whether any link has a message to read. If not, it pauses for a moment.
    #[inline]
    pub(super) fn look(&self) -> bool {
        let found = self.linked.iter().any(|&peer| self.link(peer).is_some_and(Link::has_arrivals));
        if !found {
            std::hint::spin_loop();
        }
        found
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        self.flush_where(|_| true);
    }

    /// Flushes the links on which that costs no system call or doorbell.
    #[inline]
    pub(super) fn flush_mapped(&mut self) {
        self.flush_where(|link| link.maps());
    }

    #[inline(always)]
    fn flush_where(&mut self, is_due: impl Fn(&Link) -> bool) {
        // `retain` takes more instructions.
        let mut kept = 0;
        for at in 0..self.unflushed.len() {
            let index = self.unflushed[at];
            let Some(Peer { link, unflushed, .. }) = self.all.get_mut(index) else { continue };
            *unflushed = link.as_ref().is_some_and(|link| !is_due(link));
            if *unflushed {
                self.unflushed[kept] = index;
                kept += 1;
            } else if let Some(link) = link {
                link.flush();
            }
        }
        self.unflushed.truncate(kept);
    }

    /// Sends the heartbeats that are due, and returns the peers that have been silent too long.
    pub(super) fn beat(&mut self, elapsed: Duration, timeout: Duration) -> Vec<usize> {
        let mut silent = Vec::new();
        for &index in &self.linked {
            let Peer { link: Some(link), pulse, full, .. } = &mut self.all[index] else { continue };
            link.tick();
            if !link.has_room() {
                *full += elapsed;
            }
            let quiet = std::mem::replace(&mut pulse.heard, link.heard()) == link.heard();
            pulse.silence = if quiet { pulse.silence + elapsed } else { Duration::ZERO };
            pulse.since_beat += elapsed;
            if pulse.silence >= timeout {
                silent.push(index);
            } else if pulse.since_beat >= (pulse.timeout / 5).min(Duration::from_secs(1))
                && !link.has_backlog()
            {
                pulse.since_beat = Duration::ZERO;
                Control::Heartbeat(timeout).send(link, 0);
                link.flush();
            }
        }
        silent
    }
}
