//! Which plan a reduction takes, who owns its blocks, and how large those are.
//!
//! The order of a fold follows from the teams, and on a ring from the shares. The rest may follow the speed of the links.

use verbcast_schedule::engine::{Collective, Kernel, Kind, Method, Planner};
use verbcast_schedule::plan::{Layout, Plan, Rank, Shape};

use crate::all_pairs::AllPairs;
use crate::teams::{Order, Teams};
use crate::tree::Tree;

/// Up to this many members, a small allreduce is one round between all pairs of them.
const ALL_PAIRS_MEMBERS: u32 = 8;
/// Where members share cores, that round may have each send this much more than a tree would.
const CROWDED_PAIRS_BYTES: usize = 4 << 10;
/// Large enough to hide a notice, and small enough for sending and folding to overlap.
const BLOCK_BYTES: [usize; 2] = [4 << 10, 256 << 10];
/// On a wire a block takes this many times its overhead. Longer ones lose more in the last round,
/// when links run dry, than they save.
const OVERHEADS: f64 = 80.0;
/// With this much of the vector for each host, a ring's many hops cost little.
const RING_BYTES: usize = 128 << 10;
const LINE_BYTES: usize = 64;

pub(crate) const fn method(kernel: Kernel, element_bytes: usize, commutative: bool) -> Method {
    Method { small, large, kernel, element_bytes, commutative, has_own_blocks: false }
}

fn small(planner: &Planner, collective: &Collective, shape: Shape) -> Box<dyn Plan> {
    // Cores are known only within one host, where both plans fold in rank order.
    let is_crowded = planner.cost.crowded(shape.members).is_some();
    let extra_bytes = collective.len.next_power_of_two() * shape.members.saturating_sub(2) as usize;
    let has_time = !is_crowded || extra_bytes <= CROWDED_PAIRS_BYTES;
    match collective.kind {
        Kind::Allreduce if shape.members <= ALL_PAIRS_MEMBERS && has_time => {
            Box::new(AllPairs(shape))
        }
        Kind::Allreduce | Kind::Reduce => tree(planner, collective, &[shape.root], shape),
        _ => tree(planner, collective, &Vec::from_iter((0..shape.members).map(Rank)), shape),
    }
}

fn large(planner: &Planner, collective: &Collective, shape: Shape) -> (Box<dyn Plan>, Layout) {
    let ring = order(planner, collective) == Order::Ring;
    let owns = |&rank: &Rank| match collective.kind {
        // A root's link is full with one vector, so between hosts, or on a single wire, it folds all or nothing.
        Kind::Reduce
            if planner.hosts.count() > 1 || (shape.members == 2 && !planner.cost.fetched) =>
        {
            (rank == shape.root) == (ring || shape.members == 2)
        }
        _ => true,
    };
    let owners: Vec<_> = (0..shape.members).map(Rank).filter(owns).collect();
    let (cost, [least, most]) = (planner.cost, BLOCK_BYTES);
    let most = match cost.cores {
        Some(_) => most,
        None => ((OVERHEADS * cost.block_s / cost.byte_s) as usize).clamp(least, most),
    };
    // Every owner gets as many blocks, of whole cache lines where the elements allow.
    let share = collective.len.div_ceil(owners.len());
    let even = share.div_ceil(share.div_ceil(most)).max(least).next_multiple_of(LINE_BYTES);
    let shares = if ring { owners.len() as u32 } else { collective.shares(shape.members) };
    let layout = Layout::new(collective.len, collective.method.element_bytes, shares)
        .in_blocks(planner.tuning.block_bytes.unwrap_or(even));
    (tree(planner, collective, &owners, Shape { blocks: layout.blocks(), ..shape }), layout)
}

fn order(planner: &Planner, collective: &Collective) -> Order {
    match planner.hosts.count() as usize {
        _ if !collective.method.commutative => Order::Ranks,
        hosts @ 3.. if collective.len >= hosts * RING_BYTES => Order::Ring,
        _ => Order::Hosts,
    }
}

fn tree(
    planner: &Planner,
    collective: &Collective,
    owners: &[Rank],
    shape: Shape,
) -> Box<dyn Plan> {
    let teams = Teams::new(&planner.hosts, shape.rank, order(planner, collective));
    Box::new(Tree::new(collective.kind, &teams, owners, shape))
}
