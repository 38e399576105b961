//! Workers stream a histogram to a slow reader, and its totals are exact. Threads stand in for hosts.
//!
//!     cargo run --example histogram

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use verbcast::accumulator::{Accumulator, Flush, Reader, Sender};
use verbcast::{Address, Key, Node, Sum};

const WORKERS: u32 = 3;
const ROUNDS: usize = 5000;
const BINS: usize = 33;

/// What a worker finds in each round: how often 32 coins showed so many heads, in 100 throws.
fn findings(worker: u32) -> impl Iterator<Item = [u64; BINS]> {
    let mut rng = fastrand::Rng::with_seed(worker.into());
    (0..ROUNDS).map(move |_| {
        let mut bins = [0; BINS];
        (0..100).for_each(|_| bins[rng.u32(..).count_ones() as usize] += 1);
        bins
    })
}

fn add_up(sums: &mut [u64; BINS], part: [u64; BINS]) {
    sums.iter_mut().zip(part).for_each(|(sum, count)| *sum += count);
}

fn work(worker: u32, sender: Sender<u64>) -> Result<()> {
    // `add` does not wait for the reader, or for the network.
    findings(worker).try_for_each(|bins| sender.add(&bins))?;
    ensure!(sender.flush(Duration::from_secs(60))? == Flush::Delivered, "the reader is stuck");
    let statistics = sender.statistics();
    println!(
        "worker {worker}: {} additions, {} merged here",
        statistics.additions, statistics.merges
    );
    Ok(())
}

fn read(reader: Reader<u64>) -> Result<()> {
    let (mut histogram, mut total) = ([0; BINS], [0; BINS]);
    let (mut additions, mut staleness) = (0, Duration::ZERO);
    loop {
        thread::sleep(Duration::from_millis(20));
        let got = reader.withdraw(&mut total)?;
        ensure!(total.iter().sum::<u64>() == 100 * got.additions, "total and count differ");
        add_up(&mut histogram, total);
        (additions, staleness) = (additions + got.additions, staleness.max(got.staleness));
        if got.senders == 0 {
            break;
        }
    }
    let mut expected = [0; BINS];
    (1..=WORKERS).flat_map(findings).for_each(|bins| add_up(&mut expected, bins));
    ensure!(histogram == expected, "the histogram is wrong");
    println!("ok: {additions} additions gave the exact histogram, at most {staleness:.0?} stale");
    Ok(())
}

fn member(node: Node, addresses: &[Address]) -> Result<()> {
    let group = node.join(1, 0, addresses)?;
    match group.accumulator(Sum, 0, BINS)? {
        Accumulator::Sender(sender) => work(group.rank().0, sender),
        Accumulator::Reader(reader) => read(reader),
    }
}

fn main() -> Result<()> {
    let settings = Node::builder().key(Key::generate()?);
    let nodes = (0..=WORKERS).map(|_| settings.clone().build()).collect::<Result<Vec<_>, _>>()?;
    let addresses: Vec<_> = nodes.iter().map(|node| node.address().clone()).collect();
    thread::scope(|scope| {
        let members: Vec<_> =
            nodes.into_iter().map(|node| scope.spawn(|| member(node, &addresses))).collect();
        members.into_iter().try_for_each(|member| member.join().expect("a member does not panic"))
    })
}
