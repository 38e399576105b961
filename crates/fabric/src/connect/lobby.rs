//! Where incoming connections wait until they have proved the key, at no cost but a descriptor.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::channel::HANDSHAKE_TIME;
use super::key::Proof;
use super::refusals::Refusals;
use super::{Poller, Signal};
use crate::{Address, Error, Key};

/// The most connections that wait; they also get at most a quarter of the process's descriptors.
/// The oldest makes way for the next, and dials again if it is a node.
const MAX_GUESTS: u64 = 512;
/// The most that one turn accepts from a listener, so that links are served during a flood.
const ACCEPTS_PER_TURN: usize = 32;

pub(super) struct Lobby {
    listeners: Vec<TcpListener>,
    key: Key,
    room: usize,
    /// Raised by listeners and guests alike.
    knocked: Signal,
    poller: Arc<Poller>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Oldest first.
    guests: VecDeque<Guest>,
    /// Whether the last `accept` failed, so that a run of failures is logged once.
    accept_fails: bool,
}

struct Guest {
    socket: TcpStream,
    from: SocketAddr,
    proof: Proof,
    deadline: Instant,
}

impl Lobby {
    pub(super) fn new(
        listeners: Vec<TcpListener>,
        key: Key,
        poller: &Arc<Poller>,
    ) -> Result<Self, Error> {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let room = (descriptors / 4).clamp(1, MAX_GUESTS) as usize;
        let knocked = poller.watch(&Vec::from_iter(listeners.iter().map(AsFd::as_fd)), false)?;
        Ok(Self { listeners, key, room, knocked, poller: poller.clone(), state: Mutex::default() })
    }

    /// Whether to call [`serve`](Self::serve). It reads the clock only while a guest waits.
    pub(super) fn has_work(&self) -> bool {
        let is_due = |guest: &Guest| guest.deadline <= Instant::now();
        self.knocked.take()
            || self.state.try_lock().is_some_and(|it| it.guests.front().is_some_and(is_due))
    }

    /// Takes one turn, and returns the connections that have proved the key.
    pub(super) fn serve(&self, refusals: &Refusals) -> Vec<(TcpStream, SocketAddr)> {
        let mut state = self.state.lock();
        // Guests are heard first, so that none is evicted with its proof unread.
        let proved = self.hear(&mut state.guests, refusals);
        self.listeners.iter().for_each(|listener| self.accept(listener, &mut state));
        proved
    }

    fn hear(
        &self,
        guests: &mut VecDeque<Guest>,
        refusals: &Refusals,
    ) -> Vec<(TcpStream, SocketAddr)> {
        let mut fds: Vec<_> =
            guests.iter().map(|it| PollFd::new(&it.socket, PollFlags::IN)).collect();
        let failed = poll(&mut fds, Some(&Timespec::default())).is_err();
        let ready: Vec<_> = fds.iter().map(|fd| failed || !fd.revents().is_empty()).collect();
        let (now, mut proved) = (Instant::now(), Vec::new());
        for (mut guest, ready) in std::mem::take(guests).into_iter().zip(ready) {
            match if ready { guest.proof.advance(&guest.socket) } else { Ok(false) } {
                Ok(true) => {
                    self.knocked.remove(guest.socket.as_fd());
                    proved.push((guest.socket, guest.from));
                }
                Ok(false) if now < guest.deadline => guests.push_back(guest),
                Ok(false) => {}
                Err(error) => refusals.note(guest.from, error),
            }
        }
        proved
    }

    fn accept(&self, listener: &TcpListener, state: &mut State) {
        for _ in 0..ACCEPTS_PER_TURN.min(self.room.div_ceil(4)) {
            match listener.accept() {
                Ok((socket, from)) => {
                    state.accept_fails = false;
                    if state.guests.len() == self.room {
                        state.guests.pop_front();
                    }
                    state.guests.extend(self.admit(socket, from).ok());
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                // Linux says so even if nobody is calling, so the newest guest keeps its place.
                Err(error)
                    if Errno::from_io_error(&error) == Some(Errno::MFILE)
                        && state.guests.len() > 1 =>
                {
                    state.guests.pop_front();
                }
                Err(error) => {
                    if !std::mem::replace(&mut state.accept_fails, true) {
                        tracing::warn!(target: crate::LOG, "{}", Error::during("accept a connection")(error));
                    }
                    return self.knocked.raise();
                }
            }
        }
        self.knocked.raise();
        self.poller.wake();
    }

    fn admit(&self, socket: TcpStream, from: SocketAddr) -> Result<Guest, Error> {
        let place = Address::from(socket.local_addr().map_err(Error::on_socket)?);
        let proof = Proof::start(&self.key, &place.to_string(), false, &socket)?;
        self.knocked.add(socket.as_fd(), false)?;
        Ok(Guest { socket, from, proof, deadline: Instant::now() + HANDSHAKE_TIME })
    }
}
