//! Breadth-first search on a partitioned graph, with a superstep for each level. Threads stand in
//! for hosts, and each member has several more for its work.
//!
//!     cargo run --example bfs

use std::collections::VecDeque;
use std::thread;

use anyhow::{Result, ensure};
use verbcast::{Address, Key, Mailbox, Min, Node};

const MEMBERS: usize = 3;
const THREADS: usize = 2;
const VERTICES: usize = 30_000;
const DEGREE: usize = 3;
const UNREACHED: u32 = u32::MAX;

/// Each vertex's successors. A member reads only those of its own vertices.
type Graph = [[u32; DEGREE]];

fn owner(vertex: u32) -> u32 {
    vertex % MEMBERS as u32
}

/// Sends each successor of `frontier` to its owner.
fn expand(graph: &Graph, frontier: &[u32], mailbox: &Mailbox<u32>) -> Result<()> {
    let work = |part: &[u32]| {
        let mut successors = part.iter().flat_map(|&vertex| graph[vertex as usize]);
        successors.try_for_each(|next| mailbox.push(owner(next), next))
    };
    thread::scope(|scope| {
        let parts = frontier.chunks(frontier.len().div_ceil(THREADS).max(1));
        let workers: Vec<_> = parts.map(|part| scope.spawn(move || work(part))).collect();
        workers
            .into_iter()
            .try_for_each(|worker| Ok(worker.join().expect("a worker does not panic")?))
    })
}

/// Returns every vertex's distance from vertex 0.
fn member(node: Node, addresses: &[Address], graph: &Graph) -> Result<Vec<u32>> {
    let group = node.join(1, 0, addresses)?;
    // At worst, all of a member's edges lead to one other in one superstep.
    let mut mailbox = group.mailbox(VERTICES.div_ceil(MEMBERS) * DEGREE)?;
    let mut distances = vec![UNREACHED; VERTICES];
    if group.rank().0 == owner(0) {
        mailbox.push(owner(0), 0)?;
    }
    loop {
        let inbox = mailbox.exchange(false)?;
        if !inbox.anyone_sent() {
            break;
        }
        let mut frontier = Vec::new();
        for &vertex in inbox.iter().flat_map(|(_, vertices)| vertices) {
            if distances[vertex as usize] == UNREACHED {
                distances[vertex as usize] = inbox.superstep() as u32;
                frontier.push(vertex);
            }
        }
        expand(graph, &frontier, &mailbox)?;
    }
    group.allreduce_in_place(Min, &mut distances)?;
    group.close()?;
    Ok(distances)
}

fn serial(graph: &Graph) -> Vec<u32> {
    let (mut distances, mut queue) = (vec![UNREACHED; VERTICES], VecDeque::from([(0, 0)]));
    while let Some((vertex, distance)) = queue.pop_front() {
        if distances[vertex] == UNREACHED {
            distances[vertex] = distance;
            queue.extend(graph[vertex].map(|next| (next as usize, distance + 1)));
        }
    }
    distances
}

fn main() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(7);
    let graph: Vec<_> =
        (0..VERTICES).map(|_| [(); DEGREE].map(|()| random.u32(..VERTICES as u32))).collect();
    let expected = serial(&graph);

    let settings = Node::builder().key(Key::generate()?);
    let nodes = (0..MEMBERS).map(|_| settings.clone().build()).collect::<Result<Vec<_>, _>>()?;
    let addresses: Vec<_> = nodes.iter().map(|node| node.address().clone()).collect();
    thread::scope(|scope| {
        let members: Vec<_> = nodes
            .into_iter()
            .map(|node| scope.spawn(|| member(node, &addresses, &graph)))
            .collect();
        members.into_iter().try_for_each(|member| {
            let distances = member.join().expect("a member does not panic")?;
            ensure!(distances == expected, "the distances differ from a serial search's");
            Ok(())
        })
    })?;
    let reached = expected.iter().filter(|&&distance| distance != UNREACHED).count();
    println!(
        "ok: {MEMBERS} members reached {reached} of {VERTICES} vertices, as a serial search does"
    );
    Ok(())
}
