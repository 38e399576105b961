//! The endpoint: listens, dials, and is where a node sleeps.

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use parking_lot::Mutex;

use super::channel::HANDSHAKE_TIME;
use super::handshake::{Handshake, Role};
use super::interfaces::Network;
use super::listen::listen;
use super::lobby::Lobby;
use super::race::{Failure, LONGEST_PAUSE, race};
use super::refusals::Refusals;
use crate::{Address, Config, Error, LOG, Link, Pool, Refusal};

/// How long a dial goes by what a name server has said.
const RESOLVED_TIME: Duration = Duration::from_secs(1);

/// A node's door: it makes at most one [`Link`] to each peer, whichever end dials.
///
/// An incoming connection proves the key within [`wait`](Self::wait), which someone must keep
/// calling. Only then does it get a short-lived thread, so a silent or slow one delays no other.
pub struct Endpoint {
    lobby: Box<Lobby>,
    shared: Arc<Shared>,
}

struct Shared {
    handshake: Handshake,
    outcomes: Mutex<VecDeque<(Address, Result<Link, Error>)>>,
    has_outcomes: AtomicBool,
    refusals: Refusals,
}

impl Endpoint {
    /// Starts listening. A forced fabric that this host cannot use is an error here.
    pub fn bind(config: Config) -> Result<Self, Error> {
        let network = match Network::of_host(&config.interfaces) {
            // A sandbox may forbid the listing, which a node with one given address can do without.
            Err(_) if !config.listen.ip().is_unspecified() => Network::default(),
            network => network?,
        };
        let (listeners, address) = listen(&config, &network)?;
        tracing::debug!(target: LOG, %address, "listening");
        let handshake = Handshake::new(config, address, network)?;
        let lobby = Box::new(Lobby::new(listeners, handshake.key.clone(), &handshake.poller)?);
        let (outcomes, has_outcomes, refusals) = Default::default();
        Ok(Self { lobby, shared: Arc::new(Shared { handshake, outcomes, has_outcomes, refusals }) })
    }

    /// What peers dial.
    pub fn address(&self) -> &Address {
        self.shared.handshake.address()
    }

    /// The pool whose buffers peers on this host can map.
    pub fn pool(&self) -> &Pool {
        &self.shared.handshake.pool
    }

    /// Starts making a link, unless there is one. [`outcome`](Self::outcome) gives the result.
    /// While `patience` lasts, a peer that is not listening yet is dialled again. A node that
    /// answers under another address gives [`Error::WrongPeer`].
    pub fn dial(&self, address: &Address, patience: Duration) {
        self.start_dial(address, patience, true);
    }

    /// Like [`dial`](Self::dial), but for whichever node with the key listens at `address`, even
    /// if it goes by another. The outcome is reported under `address`.
    pub fn dial_any(&self, address: &Address, patience: Duration) {
        self.start_dial(address, patience, false);
    }

    fn start_dial(&self, address: &Address, patience: Duration, exact: bool) {
        let Some(ticket) = self.shared.handshake.peers.start_dial(address, patience) else {
            return;
        };
        let (shared, peer) = (self.shared.clone(), address.clone());
        if let Err(error) = spawn(move || shared.dial(peer, ticket, exact))
            && self.shared.handshake.peers.end_dial(address, ticket, |_, _| false)
        {
            self.shared.report(address.clone(), Err(Error::during("start a thread")(error)));
        }
    }

    /// The next link that has been made, by either end, or the next dial that has failed.
    #[inline]
    pub fn outcome(&self) -> Option<(Address, Result<Link, Error>)> {
        if !self.shared.has_outcomes.load(Ordering::Relaxed) {
            return None;
        }
        let mut outcomes = self.shared.outcomes.lock();
        self.shared.has_outcomes.store(outcomes.len() > 1, Ordering::Relaxed);
        let outcome = outcomes.pop_front();
        drop(outcomes);
        if let Some((peer, Ok(_))) = &outcome {
            self.shared.handshake.peers.mark_taken(peer);
        }
        outcome
    }

    /// Calls [`dial_any`](Self::dial_any), and waits for the link. It drops other outcomes, so it
    /// suits a node with one peer. It fails while an earlier link to that peer has not been dropped.
    pub fn connect(&self, address: &Address, patience: Duration) -> Result<Link, Error> {
        loop {
            // Checked first: the peer may have dialled already.
            match self.outcome() {
                Some((peer, outcome)) if peer == *address => return outcome,
                Some(_) => continue,
                None if self.shared.handshake.peers.is_taken(address) => {
                    return Err(Error::Invalid(format!(
                        "there is a link to {address} already; drop it first"
                    )));
                }
                None => self.dial_any(address, patience),
            }
            while !self.wait(LONGEST_PAUSE) {}
        }
    }

    /// The incoming connections that were last refused, oldest first: at most 32, and one for
    /// each IP address and reason. Those that said nothing are left out.
    pub fn refusals(&self) -> Vec<Refusal> {
        self.shared.refusals.list()
    }

    /// Sleeps until a link that was [armed](Link::arm) has work, an outcome is ready,
    /// [`wake`](Self::wake) is called or the time is up. Returns whether there is something to do.
    ///
    /// TCP links, and the death of any peer, are noticed only here, so a caller that never sleeps
    /// calls this with a zero timeout.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.shared.handshake.log_journals();
        let raised = self.shared.handshake.poller.wait(timeout);
        if self.lobby.has_work() {
            for (socket, from) in self.lobby.serve(&self.shared.refusals) {
                let shared = self.shared.clone();
                // If no thread can be had, the connection closes and the peer dials again.
                let _ = spawn(move || shared.answer(socket, from));
            }
        }
        raised || self.shared.has_outcomes.load(Ordering::Relaxed)
    }

    /// Has the calling thread unparked whenever a link begins to [hold messages back](Link::flush),
    /// so that it can poll for a sender that has gone. Only the first thread to call this counts.
    pub fn mind_bursts(&self) {
        self.shared.handshake.pacer.minder.get_or_init(thread::current);
    }

    /// Whether that has happened since the last call.
    pub fn take_new_burst(&self) -> bool {
        self.shared.handshake.pacer.take_new_burst()
    }

    /// Ends the current [`wait`](Self::wait), or the next one that would sleep.
    pub fn wake(&self) {
        self.shared.handshake.poller.wake();
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name("verbcast-connect".into()).spawn(work).map(drop)
}

impl Shared {
    fn answer(&self, socket: TcpStream, from: SocketAddr) {
        let _span = tracing::debug_span!(target: LOG, "accept", %from).entered();
        let greeted = self.handshake.greet(socket, Role::Listener);
        match greeted.and_then(|greeted| self.handshake.finish(greeted)) {
            Ok(Some((peer, link))) => self.report(peer, Ok(link)),
            Ok(None) => {}
            Err(error) => self.refusals.note(from, error),
        }
    }

    /// Reports the outcome, unless the peer's own dial makes the link.
    fn dial(&self, address: Address, ticket: u64, exact: bool) {
        let _span = tracing::debug_span!(target: LOG, "connect", peer = %address).entered();
        tracing::debug!(target: LOG, "dialling");
        let (handshake, mut pause) = (&self.handshake, Duration::from_micros(500));
        let role = Role::Dialler { dialled: &address, exact };
        let is_wanted = || handshake.peers.is_dialling(&address, ticket);
        let resolve = || (handshake.network.ways_to(&address), Instant::now());
        let mut resolved = resolve();
        while is_wanted() {
            if resolved.1.elapsed() > RESOLVED_TIME {
                resolved = resolve();
            }
            let greet = |socket| handshake.greet(socket, role);
            let ways = resolved.0.as_ref().map_err(|error| Failure::Absent(error.clone()));
            let greeted = ways.and_then(|ways| race(ways, &handshake.key, is_wanted, greet));
            let failure = match greeted.and_then(|greeted| Ok(handshake.finish(greeted)?)) {
                Ok(Some((_, link))) => return self.report(address, Ok(link)),
                Ok(None) => Failure::Busy(Error::Incompatible(
                    "the peer has another link to this address".into(),
                )),
                Err(failure) => failure,
            };
            // A peer that answers is alive, and worth a few more tries even without patience.
            let goes_on = |age, patience: Duration| match failure {
                Failure::Absent(_) => age < patience,
                Failure::Busy(_) => age < patience.max(HANDSHAKE_TIME),
                Failure::Final(_) => false,
            };
            if handshake.peers.end_dial(&address, ticket, goes_on) {
                return self.report(address, Err(failure.into_error()));
            }
            thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn report(&self, peer: Address, outcome: Result<Link, Error>) {
        if let Err(error) = &outcome {
            tracing::info!(target: LOG, %peer, %error, "cannot connect");
        }
        let mut outcomes = self.outcomes.lock();
        outcomes.push_back((peer, outcome));
        self.has_outcomes.store(true, Ordering::Relaxed);
        drop(outcomes);
        self.handshake.poller.wake();
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.shared.handshake.peers.end_all_dials();
        self.shared.outcomes.lock().clear();
        self.shared.handshake.log_journals();
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({})", self.address())
    }
}
