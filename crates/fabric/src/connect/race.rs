//! Dialling a host that has several IP addresses: attempts start one after another, best first,
//! and the first that reaches the right node wins.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, Type};

use super::channel::HANDSHAKE_TIME;
use super::key::Proof;
use crate::{Address, Error, Key};

/// The longest time between two attempts, be they on one way or on two.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// How long a way that has connected goes without rivals, and how long those that have not
/// connected may keep a final answer waiting.
const HEAD_START: Duration = Duration::from_secs(1);

/// Why a dial got no link, which decides whether to dial again.
#[derive(Clone)]
pub(super) enum Failure {
    /// The peer may not have started yet.
    Absent(Error),
    /// The peer is there, and turned this connection away.
    Busy(Error),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Closed => Self::Busy(error),
            Error::TimedOut => Self::Absent(error),
            _ => Self::Final(error),
        }
    }
}

impl Failure {
    pub(super) fn into_error(self) -> Error {
        let (Self::Absent(error) | Self::Busy(error) | Self::Final(error)) = self;
        error
    }
}

/// The attempts on one IP address.
struct Way {
    to: SocketAddr,
    /// The attempt under way; it has a proof once it is connected.
    attempt: Option<(TcpStream, Option<Proof>)>,
    started: Option<Instant>,
    failure: Option<Failure>,
    /// Whether a host said that nothing listens there.
    refused: bool,
}

/// Returns what `greet` makes of the first connection that proves the key and that it accepts.
pub(super) fn race<T>(
    ways: &[SocketAddr],
    key: &Key,
    is_wanted: impl Fn() -> bool,
    greet: impl Fn(TcpStream) -> Result<T, Error>,
) -> Result<T, Failure> {
    let way = |&to| Way { to, attempt: None, started: None, failure: None, refused: false };
    let (mut ways, start): (Vec<_>, _) = (ways.iter().map(way).collect(), Instant::now());
    while start.elapsed() < HANDSHAKE_TIME && is_wanted() {
        let mut held_back = false;
        for way in &mut ways {
            if way.is_due(held_back) {
                way.start();
            }
            held_back |= way.holds_others_back();
        }
        let is_open = |way: &Way| match way.attempt {
            Some((_, Some(_))) => true,
            Some((_, None)) => {
                way.age() < HEAD_START || !matches!(verdict(&ways), Failure::Final(_))
            }
            None => way.started.is_none(),
        };
        if !ways.iter().any(is_open) {
            break;
        }
        for index in ready(&ways) {
            let way = &mut ways[index];
            match way.advance(key).and_then(|proved| Ok(proved.map(&greet).transpose()?)) {
                Ok(Some(won)) => return Ok(won),
                Ok(None) => {}
                Err(failure) => way.failure = Some(failure),
            }
        }
        if ways.iter().all(|way| way.started.is_some() && way.attempt.is_none()) {
            break;
        }
    }
    for way in &mut ways {
        match way.attempt.take() {
            Some((_, Some(_))) => way.failure = Some(Error::TimedOut.into()),
            Some(_) if way.failure.is_none() => {
                way.failure = Some(way.unreached(ErrorKind::TimedOut.into()))
            }
            _ => {}
        }
    }
    Err(verdict(&ways))
}

/// The failure that says most.
fn verdict(ways: &[Way]) -> Failure {
    let mut refused = false;
    let failures = ways.iter().filter_map(|way| {
        refused |= way.refused;
        Some(match way.failure.clone()? {
            busy @ Failure::Busy(_) => (0, busy),
            // A better way leads to a host where the peer may yet start, so this may be a stranger.
            Failure::Final(error) if refused => (2, Failure::Absent(error)),
            last @ Failure::Final(_) => (1, last),
            absent => (if way.refused { 3 } else { 4 }, absent),
        })
    });
    failures.min_by_key(|(order, _)| *order).map_or(Error::TimedOut.into(), |(_, failure)| failure)
}

/// Waits a little for attempts that can go on, and returns their indexes.
fn ready(ways: &[Way]) -> Vec<usize> {
    let (indexes, mut fds): (Vec<_>, Vec<_>) = (ways.iter().enumerate())
        .filter_map(|(index, way)| {
            let (socket, proof) = way.attempt.as_ref()?;
            let wanted = if proof.is_some() { PollFlags::IN } else { PollFlags::OUT };
            Some((index, PollFd::new(socket, wanted)))
        })
        .unzip();
    // After a failure none is ready, and the caller comes back.
    let _ = poll(&mut fds, Timespec::try_from(LONGEST_PAUSE).ok().as_ref());
    indexes.into_iter().zip(fds).filter(|(_, fd)| !fd.revents().is_empty()).map(|it| it.0).collect()
}

impl Way {
    fn age(&self) -> Duration {
        self.started.map_or(Duration::ZERO, |started| started.elapsed())
    }

    /// A way that failed is tried again for as long as another, which may drop packets, is open.
    fn is_due(&self, held_back: bool) -> bool {
        let may_change = !matches!(self.failure, Some(Failure::Final(_)));
        !held_back
            && self.attempt.is_none()
            && (self.started.is_none() || (may_change && self.age() >= LONGEST_PAUSE))
    }

    fn holds_others_back(&self) -> bool {
        let age = self.age();
        self.attempt.as_ref().is_some_and(|(socket, _)| {
            age < LONGEST_PAUSE || (age < HEAD_START && socket.peer_addr().is_ok())
        })
    }

    fn start(&mut self) {
        let connect = || {
            let socket =
                Socket::new(Domain::for_address(self.to), Type::STREAM.nonblocking(), None)?;
            match socket.connect(&self.to.into()) {
                Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error),
                _ => Ok(socket.into()),
            }
        };
        self.started = Some(Instant::now());
        match connect() {
            Ok(socket) => self.attempt = Some((socket, None)),
            Err(error) => self.failure = Some(self.unreached(error)),
        }
    }

    fn unreached(&mut self, error: io::Error) -> Failure {
        self.refused = error.kind() == ErrorKind::ConnectionRefused;
        match Error::on_socket(error.kind()) {
            Error::Closed => Failure::Busy(Error::Closed),
            _ => Failure::Absent(Error::during(format!("connect to {}", self.to))(error)),
        }
    }

    /// Returns the connection once the key is proved on it. A failure ends the attempt.
    fn advance(&mut self, key: &Key) -> Result<Option<TcpStream>, Failure> {
        let Some((socket, proof)) = self.attempt.take() else { return Ok(None) };
        let mut proof = match proof {
            Some(proof) => proof,
            None => {
                let place = reached(&socket).map_err(|error| self.unreached(error))?;
                self.refused = false;
                Proof::start(key, &Address::from(place).to_string(), true, &socket)?
            }
        };
        if proof.advance(&socket)? {
            return Ok(Some(socket));
        }
        self.attempt = Some((socket, Some(proof)));
        Ok(None)
    }
}

/// The far end of a socket that has finished connecting.
///
/// A dial to a local port on which nobody listens yet may be given that very port, and TCP then
/// connects the socket to itself. It would hear its own proof, and blame the key.
fn reached(socket: &TcpStream) -> io::Result<SocketAddr> {
    socket.take_error()?.map_or(Ok(()), Err)?;
    let peer = socket.peer_addr().or(Err(ErrorKind::ConnectionReset))?;
    if socket.local_addr()? != peer {
        return Ok(peer);
    }
    // A reset, so that the port is free at once for the node that is to listen on it.
    SockRef::from(socket).set_linger(Some(Duration::ZERO))?;
    Err(ErrorKind::ConnectionRefused.into())
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_socket_that_reached_itself_is_refused_and_frees_its_port() {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        // An address of its own on the loopback network, so that no other test can take the port.
        socket.bind(&SocketAddr::from(([127, 0, 0, 78], 0)).into()).unwrap();
        let address = socket.local_addr().unwrap();
        socket.connect(&address).unwrap();
        let error = reached(&socket.into()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        TcpListener::bind(address.as_socket().unwrap()).unwrap();
    }
}
