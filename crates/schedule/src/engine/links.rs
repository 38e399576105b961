//! Links come and go, and their messages are routed to groups.

use verbcast_fabric::{Address, Link};

use super::group::{Contact, Group, Life};
use super::message::{CONTROL, Control, GroupControl, Hello, MAX_CHANNELS, grants_in, head_of};
use super::peers::Peer;
use super::{Cause, Engine, Error};

/// The most messages read from one link in one turn.
const MESSAGES_PER_TURN: usize = 512;

/// What ended a run of ordinary messages.
enum Interruption {
    Control(u32, Control),
    GroupError(usize, Error),
    Down(Cause),
}

impl Engine {
    /// Takes a link that either end has made, or the failure of a [dial](Self::next_dial).
    pub fn attach(&mut self, address: &Address, outcome: Result<Link, verbcast_fabric::Error>) {
        let known = self.peers.find(address);
        let linked = known.filter(|&peer| self.peers.link(peer).is_some());
        match (outcome, known) {
            (Ok(link), _) => {
                if let Some(peer) = linked {
                    self.link_down(peer, Some(Cause::Died));
                }
                let peer =
                    self.peers.attach(address, link, self.resources.settings.heartbeat_timeout);
                self.said_goodbye = false;
                self.for_groups_with(peer, |engine, index, rank| {
                    let Group { roster, life, .. } = &mut engine.groups[index];
                    if let Contact::Dialling = roster.members[rank.index()].contact
                        && !matches!(life, Life::Failed(_))
                    {
                        _ = roster.reach(rank, &mut engine.peers);
                    }
                });
            }
            (Err(error), Some(peer)) if linked.is_none() => {
                self.for_groups_with(peer, |engine, index, rank| {
                    let group = &mut engine.groups[index];
                    if let Contact::Dialling = group.roster.members[rank.index()].contact {
                        group.lose(
                            rank,
                            Error::Unreachable { rank, reason: error.to_string() },
                            &mut engine.resources,
                        );
                    }
                })
            }
            (Err(_), _) => {}
        }
        self.peers.flush();
    }

    /// Calls `visit` with each group that lists `peer`, and the peer's rank there, and wakes it.
    fn for_groups_with(
        &mut self,
        peer: usize,
        mut visit: impl FnMut(&mut Self, usize, crate::plan::Rank),
    ) {
        let listed = self
            .groups
            .iter()
            .filter_map(|(index, group)| Some((index, group.roster.rank_of(peer)?)));
        for (index, rank) in listed.collect::<Vec<_>>() {
            visit(self, index, rank);
            self.activate(index);
        }
    }

    /// Fences the link, and tells the groups that list the peer. No cause means that it said goodbye.
    pub(super) fn link_down(&mut self, peer: usize, cause: Option<Cause>) {
        // Hanging up is the answer to a goodbye.
        let unexpected = cause.as_ref().filter(|_| !self.said_goodbye);
        self.resources.events.link_down(&self.peers.all[peer].address, unexpected);
        self.peers.detach(peer);
        self.for_groups_with(peer, |engine, index, rank| {
            engine.groups[index].on_link_down(
                rank,
                cause.as_ref(),
                &mut engine.peers,
                &mut engine.resources,
            );
        });
        self.peers.forget(peer);
    }

    /// Polls one link and reads its messages. Returns whether anything moved.
    #[inline]
    pub(super) fn read_link(&mut self, peer: usize) -> bool {
        let Some(link) = self.peers.link_mut(peer) else { return false };
        let polled = link.poll();
        if !link.has_arrivals() && link.failure().is_none() {
            return polled;
        }
        let mut allowance = MESSAGES_PER_TURN;
        while let Some(interruption) = self.read_messages(peer, &mut allowance) {
            match interruption {
                Interruption::Control(channel, control) => self.on_control(peer, channel, control),
                Interruption::GroupError(index, error) => {
                    self.groups[index].fail(error, &mut self.peers, &mut self.resources)
                }
                Interruption::Down(cause) => self.link_down(peer, Some(cause)),
            }
        }
        true
    }

    fn read_messages(&mut self, peer: usize, allowance: &mut usize) -> Option<Interruption> {
        let Peer { link: Some(link), routes, .. } = self.peers.all.get_mut(peer)? else {
            return None;
        };
        let malformed = || {
            Some(Interruption::Down(
                (&verbcast_fabric::Error::Protocol("a message is malformed")).into(),
            ))
        };
        while *allowance != 0 {
            *allowance -= 1;
            let Some(message) = link.peek() else {
                return link.failure().map(|error| Interruption::Down(error.into()));
            };
            let head = head_of(message).filter(|&head| head as usize >> 8 < MAX_CHANNELS);
            let Some(head) = head else { return malformed() };
            let (channel, tag) = (head >> 8, head as u8);
            if tag == CONTROL {
                let Some(control) = Control::parse(message) else { return malformed() };
                link.consume();
                return Some(Interruption::Control(channel, control));
            }
            let route = routes.get(channel as usize).copied().flatten();
            let route =
                route.filter(|&(index, _)| !matches!(self.groups[index].life, Life::Failed(_)));
            let outcome = route.map(|(index, from)| {
                let group = &mut self.groups[index];
                if !std::mem::replace(&mut group.active, true) {
                    self.active.push_back(index);
                }
                group
                    .receive(from, tag, message, &mut self.resources)
                    .map_err(|error| (index, error))
            });
            if let Some(Ok(())) = outcome {
                link.consume();
                continue;
            }
            let unwanted = grants_in(message);
            link.consume();
            unwanted.into_iter().for_each(|grant| link.release(grant));
            link.flush();
            if let Some(Err((index, error))) = outcome {
                return Some(Interruption::GroupError(index, error));
            }
        }
        None
    }

    fn on_control(&mut self, peer: usize, channel: u32, control: Control) {
        match control {
            Control::Heartbeat(theirs) => {
                self.peers.all[peer].pulse.timeout =
                    theirs.min(self.resources.settings.heartbeat_timeout)
            }
            Control::Goodbye => self.link_down(peer, None),
            Control::Hello(hello) => {
                if let Some((base, suspicions)) = &hello.shrunk {
                    self.on_suspicions(peer, *base, Some(suspicions), true);
                }
                self.on_hello(peer, channel, hello)
            }
            Control::Suspicions(base, theirs) => {
                self.on_suspicions(peer, base, theirs.as_ref(), false)
            }
            Control::Refuse { name, differs } => {
                if let Some(&index) = self.names.get(&name)
                    && let Some(from) = self.groups[index].roster.rank_of(peer)
                {
                    self.groups[index].on_refusal(
                        from,
                        differs,
                        &mut self.peers,
                        &mut self.resources,
                    );
                    self.activate(index);
                }
            }
            Control::Failed(name, error) => {
                // A member that tries a join again has heard how the last try ended.
                let has_heard = matches!(self.failures.of(name), Some(Error::Mismatch { .. }));
                if let Some(&index) = self.names.get(&name)
                    && self.groups[index].roster.rank_of(peer).is_some()
                    && !(has_heard && self.groups[index].roster.joining.is_some())
                {
                    self.fail(index, error);
                    self.activate(index);
                }
            }
            Control::Group(control) => {
                let Peer { routes, early, .. } = &mut self.peers.all[peer];
                if let Some(&Some((index, from))) = routes.get(channel as usize) {
                    self.groups[index].on_control(
                        from,
                        control,
                        &mut self.peers,
                        &mut self.resources,
                    );
                    self.activate(index);
                } else if let GroupControl::Leave | GroupControl::Fail(_) = control {
                    early.retain(|(known, _)| *known != channel);
                }
            }
        }
    }

    pub(super) fn on_hello(&mut self, peer: usize, channel: u32, hello: Hello) {
        // The peer uses a channel again only when its earlier group is over.
        let Peer { routes, early, .. } = &mut self.peers.all[peer];
        early.retain(|(known, _)| *known != channel);
        routes.resize(routes.len().max(channel as usize + 1), None);
        if let Some((index, rank)) = routes[channel as usize].take() {
            self.groups[index].on_channel_reused(rank, &mut self.resources);
            self.activate(index);
        }
        let answer = match self.names.get(&hello.name) {
            Some(&index) => self.groups[index]
                .on_hello(peer, channel, &hello, &mut self.peers, &mut self.resources)
                .map(|()| index),
            None => Err(None),
        };
        let has_left = answer.is_err() && hello.formed && !self.has_moved_on(hello.name);
        match answer.map_err(|refusal| {
            refusal.or(has_left.then_some(Control::Refuse { name: hello.name, differs: None }))
        }) {
            Ok(index) => {
                self.peers.all[peer].routes[channel as usize] = Some((index, hello.rank));
                self.activate(index);
            }
            Err(Some(refusal)) => {
                // Without the news of the failure, the peer would take this member for its cause.
                let news = self
                    .failures
                    .of(hello.name)
                    .filter(|_| !self.names.contains_key(&hello.name))
                    .map(|error| Control::Failed(hello.name, error.clone()));
                if let Some(link) = self.peers.sending(peer) {
                    news.iter().chain([&refusal]).for_each(|answer| _ = answer.send(link, 0));
                }
            }
            Err(None) => {
                if !self.names.contains_key(&hello.name)
                    && let Some(error) =
                        self.failures.owed_to(&self.peers.all[peer].address, hello.name)
                    && let Some(link) = self.peers.sending(peer)
                {
                    Control::Failed(hello.name, error).send(link, 0);
                }
                self.peers.all[peer].early.push((channel, hello))
            }
        }
    }
}
