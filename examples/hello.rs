//! One program for any launcher: rank 0 greets all members, and they count themselves.
//!
//!     cargo build --example hello
//!     mpirun -n 4 target/debug/examples/hello
//!
//! `srun`, `mpiexec`, `torchrun --no-python` and `verbcast run` start it likewise. Started by
//! itself, it is a job of one member.

use anyhow::{Result, ensure};
use verbcast::{Group, Rank, Sum};

const GREETING: [u8; 5] = *b"hello";

fn main() -> Result<()> {
    let group = Group::from_env()?;
    let (rank, size) = (group.rank(), group.size());

    let mut greeting = if rank == Rank(0) { GREETING } else { [0; 5] };
    group.broadcast(0, &mut greeting)?;
    ensure!(greeting == GREETING, "rank {rank} got wrong bytes");

    // Each member adds a one, so the sum counts them.
    let mut count = [0.0f32];
    group.allreduce(Sum, &[1.0], &mut count)?;
    ensure!(count[0] == size as f32, "rank {rank} counted {} members", count[0]);

    println!("ok: rank {rank} of {size}");
    Ok(group.close()?)
}
