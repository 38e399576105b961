//! The job's key, and its proof by challenge and response.

use std::fmt;
use std::os::fd::AsFd;
use std::str::FromStr;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use crate::Error;

const MAGIC: [u8; 8] = *b"verbcast";
const GREETING_BYTES: usize = MAGIC.len() + 32;
const ACCEPTED: u8 = 1;

/// The secret that all members of a job share. It proves membership; it does not encrypt.
///
/// As text it is 64 hexadecimal digits. `Debug` does not show it.
#[derive(Clone)]
pub struct Key([u8; 32]);

impl Key {
    /// A fresh random key.
    pub fn generate() -> Result<Self, Error> {
        random().map(Self)
    }

    /// The key as text, to hand to the other members.
    pub fn to_hex(&self) -> String {
        blake3::Hash::from_bytes(self.0).to_hex().to_string()
    }

    /// The key for proofs made to whatever listens at `place`. A stranger who has taken a port
    /// that a member dials can therefore not pass the proof on to another member.
    fn for_listener(&self, place: &str) -> Self {
        Self(blake3::keyed_hash(&self.0, place.as_bytes()).into())
    }

    /// What only a holder of the key can say in this role, on this connection.
    fn proof(&self, role: &[u8; 4], challenges: &[[u8; 32]; 2]) -> blake3::Hash {
        blake3::Hasher::new_keyed(&self.0).update(role).update(challenges.as_flattened()).finalize()
    }
}

/// One end's part in proving the key. It never blocks, and reads nothing beyond the proof.
///
/// Each end sends the magic word and a challenge. The dialler then proves first, so that a
/// stranger who connects learns nothing, and the listener answers with a verdict and its proof.
pub(super) struct Proof {
    key: Key,
    dials: bool,
    mine: [u8; 32],
    heard: [u8; GREETING_BYTES + 33],
    heard_bytes: usize,
}

impl Proof {
    /// `place` names the listener's end of this connection, in the same words at both ends.
    pub(super) fn start(
        key: &Key,
        place: &str,
        dials: bool,
        socket: impl AsFd,
    ) -> Result<Self, Error> {
        let (key, mine) = (key.for_listener(place), random()?);
        if dials {
            say(socket, &[&MAGIC, &mine])?;
        }
        Ok(Self { key, dials, mine, heard: [0; _], heard_bytes: 0 })
    }

    /// Takes in what has arrived, and answers it. Returns whether the peer has proved the key.
    pub(super) fn advance(&mut self, socket: impl AsFd) -> Result<bool, Error> {
        let all = GREETING_BYTES + 32 + usize::from(self.dials);
        while self.heard_bytes < all {
            let end = if self.heard_bytes < GREETING_BYTES { GREETING_BYTES } else { all };
            match net::recv(&socket, &mut self.heard[self.heard_bytes..end], RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(Error::Closed),
                Ok((count, _)) => self.heard_bytes += count,
                Err(Errno::AGAIN) => return Ok(false),
                Err(error) => return Err(Error::on_socket(error)),
            }
            self.answer(&socket)?;
        }
        Ok(true)
    }

    fn answer(&self, socket: impl AsFd) -> Result<(), Error> {
        let heard = &self.heard[..self.heard_bytes];
        if heard.iter().zip(MAGIC).any(|(byte, magic)| *byte != magic) {
            let who = if self.dials { "listens there" } else { "connected" };
            return Err(Error::Incompatible(format!("what {who} is not a verbcast node")));
        }
        let Some((greeting, rest)) = heard.split_at_checked(GREETING_BYTES) else { return Ok(()) };
        let mut challenges = [self.mine; 2];
        challenges[usize::from(self.dials)].copy_from_slice(&greeting[MAGIC.len()..]);
        let [dial, take] = [b"dial", b"take"].map(|role| self.key.proof(role, &challenges));
        // `Hash` compares in constant time.
        match (self.dials, rest) {
            (true, []) => say(socket, &[dial.as_bytes()]),
            (true, [ACCEPTED, proof @ ..]) if proof.len() < 32 || take == *proof => Ok(()),
            (true, _) => Err(Error::WrongKey),
            (false, []) => say(socket, &[&MAGIC, &self.mine]),
            (false, proof) if proof.len() < 32 => Ok(()),
            (false, proof) if dial == *proof => say(socket, &[&[ACCEPTED], take.as_bytes()]),
            (false, _) => say(socket, &[&[0]]).and(Err(Error::WrongKey)),
        }
    }
}

/// A whole proof is far less than any socket's buffer holds.
fn say(socket: impl AsFd, parts: &[&[u8]]) -> Result<(), Error> {
    let bytes = parts.concat();
    let sent = net::send(socket, &bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    if sent.map_err(Error::on_socket)? == bytes.len() { Ok(()) } else { Err(Error::Closed) }
}

pub(super) fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| Error::System {
        action: "get random bytes".into(),
        reason: error.to_string(),
    })?;
    Ok(bytes)
}

impl From<[u8; 32]> for Key {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |_| {
            Error::Invalid(
                "a key is 64 hexadecimal digits, as `openssl rand -hex 32` prints".into(),
            )
        };
        blake3::Hash::from_hex(text.trim()).map(|bytes| Self(bytes.into())).map_err(invalid)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}
