//! A blocking socket with one deadline, for the handshake.

use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;

use super::key::Proof;
use crate::{Error, Key};

/// How long a whole handshake may take.
pub(super) const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

pub(crate) struct Channel {
    pub(crate) socket: Socket,
    deadline: Instant,
}

/// A value, behind a 16-bit length.
pub(super) fn framed(value: &impl Serialize) -> Result<Vec<u8>, Error> {
    let bytes = postcard::to_vec(value).ok();
    let framed = bytes.and_then(|bytes| {
        Some([&u16::try_from(bytes.len()).ok()?.to_le_bytes()[..], &bytes].concat())
    });
    framed.ok_or(Error::Protocol("a handshake message is too long"))
}

impl Channel {
    pub(super) fn new(socket: impl Into<Socket>) -> Self {
        Self { socket: socket.into(), deadline: Instant::now() + HANDSHAKE_TIME }
    }

    /// Moves `len` bytes by repeating `call`, which gets the count so far.
    fn transfer(
        &self,
        len: usize,
        mut call: impl FnMut(usize) -> Result<usize, Errno>,
    ) -> Result<(), Error> {
        let mut done = 0;
        while done < len {
            let left = self.deadline.saturating_duration_since(Instant::now());
            if left < Duration::from_millis(1) {
                return Err(Error::TimedOut);
            }
            self.socket.set_read_timeout(Some(left)).map_err(Error::on_socket)?;
            self.socket.set_write_timeout(Some(left)).map_err(Error::on_socket)?;
            match call(done) {
                Ok(0) => return Err(Error::Closed),
                Ok(count) => done += count,
                Err(Errno::INTR | Errno::AGAIN) => {}
                Err(error) => return Err(Error::on_socket(error)),
            }
        }
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.transfer(bytes.len(), |done| {
            net::send(&self.socket, &bytes[done..], SendFlags::NOSIGNAL)
        })
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        self.transfer(bytes.len(), |done| {
            Ok(net::recv(&self.socket, &mut bytes[done..], RecvFlags::empty())?.0)
        })
    }

    fn read<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    /// Proves the key in both directions; see [`Proof::start`].
    pub(super) fn prove(&mut self, key: &Key, place: &str, dials: bool) -> Result<(), Error> {
        let mut proof = Proof::start(key, place, dials, &self.socket)?;
        while !proof.advance(&self.socket)? {
            self.transfer(1, |_| Ok(net::recv(&self.socket, &mut [0], RecvFlags::PEEK)?.0))?;
        }
        Ok(())
    }

    pub(super) fn send(&mut self, value: &impl Serialize) -> Result<(), Error> {
        self.write(&framed(value)?)
    }

    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        let mut bytes = vec![0; u16::from_le_bytes(self.read()?).into()];
        self.fill(&mut bytes)?;
        postcard::from_bytes(&bytes).or(Err(Error::Protocol("a handshake message is malformed")))
    }

    /// Sends a value, and receives the one that the peer sends at the same point.
    pub(crate) fn swap<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<T, Error> {
        self.send(value)?;
        self.receive()
    }
}
