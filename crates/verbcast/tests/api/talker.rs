//! A member that multicasts to all and checks all that it gets, through any number of generations.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use verbcast::{Address, Error, Group, Handle, Message, Outgoing, Rank, Recovered};

use crate::pattern;

/// How many messages a member sends in a round: a small one, one of many blocks, and one between.
const BURST: usize = 3;
const LAST: &[u8] = b"last";

pub struct Talker {
    pub group: Group,
    large: usize,
    /// How many of this member's messages the group has taken on.
    sent: u64,
    sending: Vec<Handle<()>>,
    /// The number of each sender's latest message.
    pub heard: HashMap<Address, u64>,
}

impl Talker {
    pub fn new(group: Group, large: usize) -> Self {
        Self { group, large, sent: 0, sending: Vec::new(), heard: HashMap::new() }
    }

    /// The pattern and length of a message.
    fn shape(&self, sender: &Address, number: u64) -> (usize, usize) {
        let mut hasher = DefaultHasher::new();
        (sender, number).hash(&mut hasher);
        (hasher.finish() as usize / 2, [9_001, 100, self.large][number as usize % BURST])
    }

    fn send(&mut self, header: &[u8]) {
        let number = self.sent + self.sending.len() as u64 + 1;
        let (seed, len) = self.shape(self.group.node().address(), number);
        let payload = pattern::buffer(self.group.node(), seed, len).freeze();
        self.sending.push(self.group.start_multicast(Outgoing::new(&payload).header(header)));
    }

    fn check(&mut self, sender: Address, message: &Message) {
        let (seed, len) = self.shape(&sender, message.number);
        pattern::check(&message.payload, seed, len);
        // Only in the first generation does everybody hear everything.
        let first = if self.group.name().generation.0 == 0 { 1 } else { message.number };
        let expected = self.heard.insert(sender, message.number).map_or(first, |it| it + 1);
        assert_eq!(message.number, expected, "from rank {}", message.sender);
    }

    fn receive(&mut self) -> Result<Message, Error> {
        let message = self.group.recv()?;
        self.check(self.group.members()[message.sender.index()].clone(), &message);
        Ok(message)
    }

    fn settle(&mut self) -> Result<(), Error> {
        let mut outcome = Ok(());
        for sent in self.sending.drain(..).map(Handle::wait) {
            self.sent += u64::from(sent.as_ref().err().is_none_or(|failure| failure.resumable));
            outcome = outcome.and(sent.map_err(Error::from));
        }
        outcome
    }

    /// Sends a burst and receives as many. `meanwhile` runs when the burst is under way.
    pub fn round(&mut self, meanwhile: impl FnOnce()) -> Result<(), Error> {
        (0..BURST).for_each(|_| self.send(&[]));
        meanwhile();
        let received =
            (BURST..BURST * self.group.size()).try_for_each(|_| self.receive().map(drop));
        received.and(self.settle())
    }

    /// Repeats rounds until one fails.
    pub fn talk(&mut self) -> Error {
        std::iter::repeat_with(|| self.round(|| ())).find_map(Result::err).unwrap()
    }

    /// Moves to the next generation. Returns each departed member's old rank, and the number at
    /// which its stream has ended here.
    pub fn go_on(&mut self, next: Recovered) -> Vec<(Rank, u64)> {
        let mut ends = Vec::new();
        for departed in next.departed {
            departed.messages.iter().for_each(|it| self.check(departed.address.clone(), it));
            let end = self.heard.remove(&departed.address).unwrap_or(0);
            let held = departed.held.iter().find(|(rank, _)| *rank == next.group.rank());
            assert!(held.is_some_and(|(_, held)| *held >= end), "{end} of {:?}", departed.held);
            ends.push((departed.rank, end));
        }
        self.group = next.group;
        next.resumed.into_iter().for_each(|resumed| resumed.handle.wait().unwrap());
        ends
    }

    /// Sends a last burst, and receives all that the others have sent up to theirs.
    pub fn finish(&mut self) {
        [&[], &[], LAST].into_iter().for_each(|header| self.send(header));
        for _ in 1..self.group.size() {
            while self.receive().unwrap().header[..] != *LAST {}
        }
        self.settle().unwrap();
        self.group.barrier().unwrap();
    }
}
