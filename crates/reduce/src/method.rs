//! Which plan a reduction takes, who owns its blocks, and how large those are.
//!
//! Only the teams fix the order of a fold. The rest may follow the speed of the links.

use verbcast_schedule::engine::{Collective, Kernel, Kind, Method, Planner};
use verbcast_schedule::plan::{Layout, Plan, Rank, Shape};

use crate::exchange::Exchange;
use crate::teams::Teams;
use crate::tree::Tree;

/// Up to this many members, a small allreduce is one exchange between all of them.
const EXCHANGE_MEMBERS: u32 = 8;
/// Large enough to hide a notice, and small enough for sending and folding to overlap.
const BLOCK_BYTES: [usize; 2] = [4 << 10, 256 << 10];
/// On a wire a block takes this many times its overhead. Longer ones lose more in the last round,
/// when links run dry, than they save.
const OVERHEADS: f64 = 80.0;
const LINE_BYTES: usize = 64;

pub(crate) const fn method(kernel: Kernel, element_bytes: usize, commutative: bool) -> Method {
    Method { small, large, kernel, element_bytes, commutative }
}

fn small(planner: &Planner, collective: &Collective, shape: Shape) -> Box<dyn Plan> {
    match collective.kind {
        Kind::Allreduce if shape.members <= EXCHANGE_MEMBERS => Box::new(Exchange(shape)),
        Kind::Allreduce | Kind::Reduce => tree(planner, collective, &[shape.root], shape),
        _ => tree(planner, collective, &Vec::from_iter((0..shape.members).map(Rank)), shape),
    }
}

fn large(planner: &Planner, collective: &Collective, shape: Shape) -> (Box<dyn Plan>, Layout) {
    // A root's link is full with the results alone, so between hosts the others do the folding.
    let spares_root = collective.kind == Kind::Reduce && planner.hosts.count() > 1;
    let owns = |&rank: &Rank| !spares_root || (rank == shape.root) == (shape.members == 2);
    let owners: Vec<_> = (0..shape.members).map(Rank).filter(owns).collect();
    let (cost, [least, most]) = (planner.cost, BLOCK_BYTES);
    let most = match cost.cores {
        Some(_) => most,
        None => ((OVERHEADS * cost.block_s / cost.byte_s) as usize).clamp(least, most),
    };
    // Every owner gets as many blocks, of whole cache lines where the elements allow.
    let share = collective.len.div_ceil(owners.len());
    let even = share.div_ceil(share.div_ceil(most)).max(least).next_multiple_of(LINE_BYTES);
    let layout =
        collective.layout(shape.members).in_blocks(planner.tuning.block_bytes.unwrap_or(even));
    (tree(planner, collective, &owners, Shape { blocks: layout.blocks(), ..shape }), layout)
}

fn tree(
    planner: &Planner,
    collective: &Collective,
    owners: &[Rank],
    shape: Shape,
) -> Box<dyn Plan> {
    let teams = Teams::new(&planner.hosts, shape.rank, !collective.method.commutative);
    Box::new(Tree::new(collective.kind, &teams, owners, shape))
}
