//! A Jacobi solver whose convergence check overlaps with its sweeps. Threads stand in for hosts.
//!
//!     cargo run --example jacobi
//!
//! It solves Laplace's equation on a square with a boundary of zeros, cut into strips of rows. The
//! first guess is the iteration's slowest eigenvector, so each sweep shrinks the residual by
//! exactly cos(pi / (SIDE + 1)), and theory says at which sweep the solver must stop.

use std::array;
use std::f64::consts::PI;
use std::thread;

use anyhow::{Result, bail, ensure};
use verbcast::{Address, Group, Key, Node, Sum};

const MEMBERS: usize = 3;
/// The points of one side, without the boundary.
const SIDE: usize = 13;
const ANGLE: f64 = PI / (SIDE + 1) as f64;
/// The part of the first residual that may be left.
const TOLERANCE: f64 = 1e-2;
const LAG: usize = 2;

type Row = [f64; SIDE + 2];

/// A neighbouring strip: a group with its member, the row that it needs, and where its own goes.
struct Border {
    pair: Group,
    edge: usize,
    halo: usize,
}

fn exchange_halos(borders: &[Border], rows: &mut [Row]) -> Result<()> {
    for Border { pair, edge, halo } in borders {
        let mut both = [rows[*edge]; 2];
        pair.allgather_in_place(&mut both)?;
        rows[*halo] = both[1 - pair.rank().index()];
    }
    Ok(())
}

/// One sweep. Returns the sum of the squares of the changes, which is that of the residual.
fn relax(rows: &mut [Row]) -> f64 {
    let (old, mut squares) = (rows.to_vec(), 0.0);
    for y in 1..rows.len() - 1 {
        for x in 1..=SIDE {
            rows[y][x] = (old[y - 1][x] + old[y + 1][x] + old[y][x - 1] + old[y][x + 1]) / 4.0;
            squares += (rows[y][x] - old[y][x]).powi(2);
        }
    }
    squares
}

/// Returns the sweep at which this member stopped.
fn member(node: Node, addresses: &[Address]) -> Result<usize> {
    let group = node.join(1, 0, addresses)?;
    let (rank, strip) = (group.rank().index(), group.share(group.rank(), SIDE));
    let wave = |at: usize| (ANGLE * (at % (SIDE + 1)) as f64).sin();
    let mut rows: Vec<Row> =
        (strip.start..strip.end + 2).map(|y| array::from_fn(|x| wave(x) * wave(y))).collect();

    let mut borders = Vec::new();
    for shift in 0..2 {
        let pair = group.split((rank as u64 + shift) / 2, 0)?;
        let (edge, halo) =
            if pair.rank().index() == 0 { (strip.len(), strip.len() + 1) } else { (1, 0) };
        borders.extend((pair.size() == 2).then_some(Border { pair, edge, halo }));
    }

    let (mut residual, mut first) = (group.lagged_allreduce_with(Sum, 1, LAG)?, None);
    for sweep in 0..10_000 {
        residual.contribute(&[relax(&mut rows)])?;
        exchange_halos(&borders, &mut rows)?;
        let Some(&[squares]) = residual.result()? else { continue };
        let left = (squares / *first.get_or_insert(squares)).sqrt();
        let theory = ANGLE.cos().powi((sweep - LAG) as i32);
        ensure!((left / theory - 1.0).abs() < 1e-9, "sweep {sweep} read {left}, not {theory}");
        if left < TOLERANCE {
            group.close()?;
            return Ok(sweep);
        }
    }
    bail!("the solver does not converge")
}

fn main() -> Result<()> {
    let settings = Node::builder().key(Key::generate()?);
    let nodes = (0..MEMBERS).map(|_| settings.clone().build()).collect::<Result<Vec<_>, _>>()?;
    let addresses: Vec<_> = nodes.iter().map(|node| node.address().clone()).collect();
    let stops = thread::scope(|scope| {
        let members: Vec<_> =
            nodes.into_iter().map(|node| scope.spawn(|| member(node, &addresses))).collect();
        let stops =
            members.into_iter().map(|member| member.join().expect("a member does not panic"));
        stops.collect::<Result<Vec<_>>>()
    })?;
    let theory = (TOLERANCE.ln() / ANGLE.cos().ln()).ceil() as usize;
    ensure!(stops == [theory + LAG; MEMBERS], "members stopped at {stops:?}, not {theory} + {LAG}");
    println!(
        "ok: {MEMBERS} members stopped at sweep {}: {theory} by theory, and a lag of {LAG}",
        stops[0]
    );
    Ok(())
}
