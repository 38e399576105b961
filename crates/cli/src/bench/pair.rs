//! `write` and `latency`: one link, without groups or the engine.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use verbcast::fabric::{Access, Endpoint, Grant, Link, Loan, MAX_MESSAGE, Sink};
use verbcast::{Address, Buffer, Fabric, SMALL_BYTES};

use super::method::Workload;
use super::team::{OUT_OF_STEP, Team};
use super::{Buffers, Op, Work, data};

/// How long the link may move nothing while this end waits for it. A bare link has no heartbeats,
/// so by default this allows for the other end making its data.
const PATIENCE: Duration = Duration::from_secs(60);
/// How many writes share a doorbell, at most.
const CHAIN: u64 = 32;
/// How long an idle end spins before it gives up its core, which SoftRoCE needs to move the data.
const SPIN_TIME: Duration = Duration::from_micros(30);
/// Until then an end that times latency only yields, because waking would be most of its time.
const YIELD_TIME: Duration = Duration::from_millis(5);

pub struct Pair {
    link: Link,
    endpoint: Endpoint,
    leads: bool,
    /// How long to be idle before sleeping.
    awake: Duration,
    patience: Duration,
}

impl Pair {
    pub fn connect(
        endpoint: Endpoint,
        peer: &Address,
        leads: bool,
        patience: Option<Duration>,
    ) -> Result<Self> {
        let link = endpoint.connect(peer, Duration::ZERO)?;
        let patience = patience.unwrap_or(PATIENCE);
        Ok(Self { link, endpoint, leads, awake: SPIN_TIME, patience })
    }

    /// The link, in the direction in which the leader writes.
    pub fn name(&self) -> String {
        let route = self.link.route();
        let ends = [&route.host, &route.peer_host].map(|host| host.escape_debug());
        format!("the link from {} to {}", ends[self.index()], ends[1 - self.index()])
    }

    fn fabric(&self) -> Fabric {
        self.link.fabric()
    }

    /// Polls the link until `look` finds something.
    #[inline]
    fn until<T>(&mut self, mut look: impl FnMut(&mut Link) -> Option<T>) -> Result<T> {
        let (mut polls, mut idle_since) = (0u32, None);
        let yields = self.link.needs_cores() && self.awake == YIELD_TIME;
        loop {
            if let Some(found) = look(&mut self.link) {
                return Ok(found);
            } else if let Some(failure) = self.link.failure() {
                bail!("{failure}");
            }
            polls = polls.wrapping_add(1);
            if self.fabric() == Fabric::Tcp || polls.is_multiple_of(4096) {
                self.endpoint.wait(Duration::ZERO);
            }
            if self.link.poll() {
                idle_since = None;
            } else if polls.is_multiple_of(if yields { 256 } else { 16 }) {
                self.rest(idle_since.get_or_insert_with(Instant::now).elapsed())?;
            } else if yields {
                thread::yield_now();
            }
        }
    }

    fn rest(&mut self, idle: Duration) -> Result<()> {
        ensure!(
            idle < self.patience,
            "nothing has come from the other member for {:?}",
            self.patience
        );
        if idle >= self.awake && self.link.arm() {
            self.endpoint.wait(Duration::from_secs(1));
        } else if idle >= SPIN_TIME {
            thread::yield_now();
        }
        Ok(())
    }

    #[inline]
    fn receive<T>(&mut self, mut read: impl FnMut(&[u8]) -> T) -> Result<T> {
        let value = self.until(|link| link.peek().map(&mut read))?;
        self.link.consume();
        Ok(value)
    }

    /// Gives the other member a value, and returns its.
    fn swap<const N: usize>(&mut self, value: [u8; N]) -> Result<[u8; N]> {
        self.link.send(&value)?;
        self.link.flush();
        self.receive(|message| message.try_into().ok())?.context(OUT_OF_STEP)
    }

    /// The leader hangs up once it has heard the other's last word, so that neither loses one.
    pub fn close(mut self) -> Result<()> {
        if self.leads {
            return self.receive(|_| ());
        }
        self.link.send(&[])?;
        self.link.flush();
        self.until(|link| link.failure().map(|_| ()))
    }
}

impl Team for Pair {
    fn index(&self) -> usize {
        (!self.leads).into()
    }

    fn members(&self) -> usize {
        2
    }

    fn links(&self) -> Vec<Fabric> {
        vec![self.fabric()]
    }

    fn barrier(&mut self) -> Result<()> {
        self.swap([0]).map(drop)
    }

    /// A piece that is not full is the last.
    fn send_bytes(&mut self, _: usize, bytes: &[u8]) -> Result<()> {
        let (pieces, last) = bytes.as_chunks::<MAX_MESSAGE>();
        pieces
            .iter()
            .map(|piece| &piece[..])
            .chain([last])
            .try_for_each(|piece| self.link.send(piece))?;
        self.link.flush();
        self.until(|link| (!link.has_backlog()).then_some(()))
    }

    fn receive_bytes(&mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while self.receive(|piece| {
            bytes.extend_from_slice(piece);
            piece.len() == MAX_MESSAGE
        })? {}
        Ok(bytes)
    }
}

/// Writes from `source` into the other member's `target`: one way, both at once, or there and back.
pub struct Writes {
    answers: bool,
    both_ways: bool,
    /// The payload, and then what arrived, where no link can touch it.
    copy: Vec<u8>,
    source: Loan,
    target: Loan,
    theirs: Grant,
}

impl Writes {
    pub fn new(pair: &mut Pair, work: &Work, len: usize) -> Result<Self> {
        let (answers, both_ways) = (work.op == Op::Latency, work.bidirectional);
        pair.awake = if answers || pair.fabric() == Fabric::Shm { YIELD_TIME } else { SPIN_TIME };
        let pool = pair.endpoint.pool();
        let buffer = || -> Result<Buffer> {
            let registered = pool.zeroed(len)?;
            Ok(if work.buffers == Buffers::Plain {
                pool.adopt(registered.to_vec())
            } else {
                registered
            })
        };
        let (source, target) = (buffer()?.into(), buffer()?.into());
        let mine = pair.link.grant(&target, Access::Write)?;
        let theirs = Grant(u32::from_le_bytes(pair.swap(mine.0.to_le_bytes())?));
        Ok(Self { answers, both_ways, copy: vec![0; len], source, target, theirs })
    }

    pub fn finish(self, pair: &mut Pair) {
        pair.link.release(self.theirs);
    }

    /// Whether a payload and its epoch word travel as one write, into the ring.
    fn is_small(&self) -> bool {
        self.answers && self.copy.len() <= SMALL_BYTES
    }

    #[inline]
    fn send(&self, link: &mut Link) -> Result<()> {
        if self.is_small() {
            return Ok(link.send(&self.copy)?);
        }
        link.write(&self.source, 0..self.copy.len(), self.theirs, 0)?;
        Ok(link.send(&[])?)
    }

    #[inline]
    fn receive(&self, pair: &mut Pair) -> Result<()> {
        pair.receive(|message| {
            self.target.sink(0..message.len()).map(|sink| sink.copy_from(message.into()))
        })?
        .context("a message is too long")
    }

    /// Neither direction waits for the other.
    fn run_both_ways(&self, pair: &mut Pair, count: u64) -> Result<()> {
        let (mut unsent, mut unseen) = (count, count);
        while unsent + unseen > 0 {
            let ready = |link: &mut Link| {
                (unsent > 0 && link.has_room()) || (unseen > 0 && link.peek().is_some())
            };
            pair.until(|link| ready(link).then_some(()))?;
            for _ in 0..CHAIN.min(unsent) {
                if !pair.link.has_room() {
                    break;
                }
                self.send(&mut pair.link)?;
                unsent -= 1;
            }
            pair.link.flush();
            while unseen > 0 && pair.link.peek().is_some() {
                pair.link.consume();
                unseen -= 1;
            }
        }
        Ok(())
    }
}

impl Workload<Pair> for Writes {
    fn prepare(&mut self, pair: &Pair, batch: u64) -> Result<()> {
        data::fill(&mut self.copy, 2 * batch + u64::from(pair.leads));
        self.source
            .sink(0..self.copy.len())
            .context("the source is frozen")?
            .copy_from(self.copy[..].into());
        Ok(())
    }

    fn run(&mut self, pair: &mut Pair, count: u64) -> Result<()> {
        if self.both_ways {
            return self.run_both_ways(pair, count);
        }
        for index in 1..=count {
            if !pair.leads {
                self.receive(pair)?;
            }
            if pair.leads || self.answers {
                pair.until(|link| link.has_room().then_some(()))?;
                self.send(&mut pair.link)?;
                if self.answers || index % CHAIN == 0 || index == count || !pair.link.has_room() {
                    pair.link.flush();
                }
            }
            if pair.leads && self.answers {
                self.receive(pair)?;
            }
        }
        Ok(())
    }

    fn verify(&mut self, pair: &mut Pair, batch: u64) -> Result<bool> {
        let len = self.copy.len();
        self.target
            .source(0..len)
            .into_iter()
            .for_each(|arrived| Sink::from(&mut self.copy[..]).copy_from(arrived));
        Ok((pair.leads && !self.answers && !self.both_ways)
            || data::holds(&self.copy, len, 2 * batch + u64::from(!pair.leads)))
    }
}
