//! The client, which keeps the primary busy, and the checker.

use std::{fs, io};

use anyhow::{Context, Result, ensure};
use tokio::task::JoinSet;
use verbcast::{Error, Failure, Group, Outgoing, Until};

use crate::disk::Disk;
use crate::{QUORUM, Request};

const IN_FLIGHT: usize = 8;

#[derive(Default)]
pub struct Client {
    puts: JoinSet<(u64, Result<(), Failure<()>>)>,
    next_id: u64,
    pub acknowledged: Vec<u64>,
    pub repeated: usize,
}

impl Client {
    /// Goes on until `count` more puts are acknowledged, and leaves further ones in flight.
    pub async fn load(&mut self, primary: &Group, disks: &[Disk], count: usize) -> Result<()> {
        let goal = self.acknowledged.len() + count;
        loop {
            while self.puts.len() < IN_FLIGHT {
                self.put(primary, self.next_id);
                self.next_id += 1;
            }
            if self.acknowledged.len() == goal {
                return Ok(());
            }
            match self.puts.join_next().await.context("no put is in flight")?? {
                (id, Ok(())) => {
                    check(id, disks)?;
                    self.acknowledged.push(id);
                }
                // A chunk never changes, so putting it twice does no harm.
                (id, Err(Failure { error, group, .. })) => {
                    let refused = matches!(error, Error::Unacknowledged { .. });
                    ensure!(refused || group != primary.name(), "the primary is gone: {error}");
                    self.repeated += 1;
                    self.put(primary, id);
                }
            }
        }
    }

    fn put(&mut self, primary: &Group, id: u64) {
        let (chunk, header) = (chunk(id), Request::Put(id).header());
        let put = Outgoing::new(&chunk).header(&header).until(Until::Acknowledged(1));
        let answer = primary.start_send_to(1, put);
        self.puts.spawn(async move { (id, answer.await) });
    }
}

/// A chunk's bytes follow from its ID. Lengths are of every magnitude, from 0 to 2 MiB.
fn chunk(id: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(id);
    let mut chunk = vec![0; random.usize(..1 << (id % 22))];
    random.fill(&mut chunk);
    chunk
}

/// A quorum of `disks` must have the chunk, and no copy may be wrong.
pub fn check(id: u64, disks: &[Disk]) -> Result<()> {
    let (chunk, mut copies) = (chunk(id), 0);
    for path in disks.iter().map(|disk| disk.path(id)) {
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            copy => ensure!(copy? == chunk, "{} is wrong", path.display()),
        }
        copies += 1;
    }
    ensure!(copies >= QUORUM, "chunk {id} was acknowledged, and is on {copies} disks");
    Ok(())
}
