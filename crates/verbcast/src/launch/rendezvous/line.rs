//! A link that carries whole values of any length, in pieces.

use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use verbcast_fabric::{Error, Link, MAX_MESSAGE};

/// Each piece follows a byte that says whether it is the last.
const PIECE_BYTES: usize = MAX_MESSAGE - 1;
/// Room for the addresses of the largest job.
const MAX_VALUE_BYTES: usize = 64 << 20;

/// A value on its way. All lines that send it share its bytes.
#[derive(Clone)]
pub(super) struct Letter {
    bytes: Rc<[u8]>,
    sent: usize,
}

impl Letter {
    pub(super) fn new(value: &impl Serialize) -> Self {
        let bytes = postcard::to_vec(value).expect("numbers, text and lists serialise");
        Self { bytes: bytes.into(), sent: 0 }
    }
}

pub(in crate::launch) struct Line {
    link: Link,
    outgoing: VecDeque<Letter>,
    incoming: Vec<u8>,
}

impl Line {
    pub(in crate::launch) fn new(link: Link) -> Self {
        Self { link, outgoing: VecDeque::new(), incoming: Vec::new() }
    }

    pub(super) fn send(&mut self, letter: Letter) {
        self.outgoing.push_back(letter);
        self.flush();
    }

    fn flush(&mut self) {
        while let Some(letter) = self.outgoing.front_mut()
            && self.link.can_reserve(MAX_MESSAGE)
        {
            let rest = &letter.bytes[letter.sent..];
            let piece = &rest[..rest.len().min(PIECE_BYTES)];
            let is_last = piece.len() == rest.len();
            let message = self.link.reserve(1 + piece.len());
            message[0] = is_last.into();
            message[1..].copy_from_slice(piece);
            self.link.flush();
            letter.sent += piece.len();
            if is_last {
                self.outgoing.pop_front();
            }
        }
    }

    /// Sends what has room, and gives the next value. After `None` the caller may sleep.
    pub(in crate::launch) fn poll<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        const MALFORMED: Error = Error::Protocol("a message of the rendezvous is malformed");
        loop {
            let is_idle = self.link.arm();
            self.flush();
            while let Some(message) = self.link.peek() {
                let (&is_last, piece) = message.split_first().ok_or(MALFORMED)?;
                if self.incoming.len() + piece.len() > MAX_VALUE_BYTES {
                    return Err(Error::Protocol("a message of the rendezvous is too long"));
                }
                self.incoming.extend(piece);
                self.link.consume();
                if is_last != 0 {
                    let bytes = mem::take(&mut self.incoming);
                    return postcard::from_bytes(&bytes).map(Some).or(Err(MALFORMED));
                }
            }
            match self.link.failure() {
                Some(error) => return Err(error.clone()),
                None if is_idle => return Ok(None),
                None => {}
            }
        }
    }
}
