//! A solver in which only a member that dies redoes its work. Alone it is a group of one.
//!
//!     cargo build --bin verbcast --example solver
//!     target/debug/verbcast run --members 3 --restarts 2 -- target/debug/examples/solver FOLDER 1@8 0@19
//!
//! It finds the slowest mode of heat flow in a plate, which is cut into strips of rows. Checkpoints
//! go into FOLDER. Each RANK@ITERATION has that member killed once, at a random moment soon after
//! it has begun that iteration. `--spares 2` can stand in for `--restarts 2`, and the digests are
//! the same whoever is killed.

use std::env;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use rustix::process::{Signal, getpid, kill_process};
use verbcast::{Group, Log, Mailbox, Node, Rank, Sum};

const WIDTH: usize = 1100;
/// Of each member.
const ROWS: usize = 6;
const ITERATIONS: u64 = 24;
const CHECKPOINT_EVERY: u64 = 5;

/// A halo row, the strip, another halo row, and the sum of the profiles of which this member was the root.
type State = [[f64; WIDTH]; ROWS + 3];
const PROFILES: usize = ROWS + 2;

fn iterate(
    group: &Group,
    halos: &mut Mailbox<f64>,
    state: &mut State,
    iteration: u64,
) -> Result<()> {
    let (me, size) = (group.rank().0, group.size() as u32);
    let borders = [(me.wrapping_sub(1), 1, 0), (me + 1, ROWS, ROWS + 1)];
    let borders = borders.into_iter().filter(|&(neighbour, ..)| neighbour < size);
    for (neighbour, edge, _) in borders.clone() {
        halos.extend(Rank(neighbour), &state[edge])?;
    }
    let inbox = halos.exchange(true)?;
    borders.for_each(|(neighbour, _, halo)| {
        state[halo].copy_from_slice(inbox.sent_by(Rank(neighbour)))
    });

    let (old, mut profile, mut squares) = (*state, [0.0; WIDTH], [0.0]);
    for (y, x) in (1..=ROWS).flat_map(|y| (1..WIDTH - 1).map(move |x| (y, x))) {
        state[y][x] = (old[y - 1][x] + old[y + 1][x] + old[y][x - 1] + old[y][x + 1]) / 4.0;
        profile[x] += state[y][x];
        squares[0] += state[y][x].powi(2);
    }

    let root = Rank(iteration as u32 % size);
    group.reduce_in_place(root, Sum, &mut profile)?;
    if root == group.rank() {
        state[PROFILES].iter_mut().zip(profile).for_each(|(sum, value)| *sum += value);
    }
    group.allreduce_in_place(Sum, &mut squares)?;
    state[1..=ROWS].as_flattened_mut().iter_mut().for_each(|value| *value /= squares[0].sqrt());
    Ok(())
}

/// The log comes first, where `verbcast log` looks for it.
fn save(path: &Path, log: &Log, state: &State) -> io::Result<()> {
    let draft = path.with_extension("draft");
    let mut file = File::create(&draft)?;
    log.write_to(&mut file)?;
    file.write_all(cast_slice(state))?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    File::open(path.with_file_name("."))?.sync_all()
}

fn load(path: &Path, state: &mut State) -> io::Result<Option<Log>> {
    let mut file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => BufReader::new(file?),
    };
    let log = Log::read_from(&mut file)?;
    file.read_exact(cast_slice_mut(state)).map(|()| Some(log))
}

/// Kills this process within a millisecond or so.
fn doom() -> JoinHandle<()> {
    thread::spawn(|| {
        thread::sleep(Duration::from_micros(fastrand::u64(..1000)));
        _ = kill_process(getpid(), Signal::KILL);
    })
}

fn solve(folder: &Path, deaths: &[String]) -> Result<()> {
    let Some(group) = Node::builder().join_logged_job()? else { return Ok(()) };
    let me = group.rank();
    let mut random = fastrand::Rng::with_seed(me.0.into());
    let mut state: State = [[0.0; WIDTH]; ROWS + 3];
    state[1..=ROWS].iter_mut().for_each(|row| row[1..WIDTH - 1].fill_with(|| random.f64()));

    let path = folder.join(format!("{me}.checkpoint"));
    let log = load(&path, &mut state).with_context(|| format!("cannot load {path:?}"))?;
    let first = log.map_or(Ok(0), |log| group.resume(log))?;
    let mut halos = group.mailbox(WIDTH)?;

    // A byte for each iteration that any process has begun with this rank.
    let mut work = File::options().create(true).append(true).open(path.with_extension("work"))?;
    let mut doomed = None;
    for iteration in first..ITERATIONS {
        let death = format!("{me}@{iteration}");
        if deaths.contains(&death) {
            doomed.map(JoinHandle::join);
            doomed = File::create_new(folder.join(death)).ok().map(|_| doom());
        }
        group.region(iteration)?;
        if iteration.is_multiple_of(CHECKPOINT_EVERY) && iteration != first {
            group.checkpoint(|log| save(&path, log, &state))?;
        }
        work.write_all(b".")?;
        iterate(&group, &mut halos, &mut state, iteration)?;
    }
    doomed.map(JoinHandle::join);

    // Results go out before `close`, after which nobody is replaced any more.
    let (mut digest, stats) = (DefaultHasher::new(), group.log_statistics()?);
    digest.write(cast_slice(&state));
    println!(
        "rank {me}: digest {:016x}, {} iterations repeated, {} calls replayed",
        digest.finish(),
        work.metadata()?.len().saturating_sub(ITERATIONS),
        stats.replayed
    );
    Ok(group.close()?)
}

fn main() -> Result<()> {
    let (folder, deaths) = (env::args_os().nth(1), Vec::from_iter(env::args().skip(2)));
    let Some(folder) = folder.map(PathBuf::from) else {
        ensure!(env::var_os("VERBCAST_RANK").is_none(), "name a folder for the checkpoints");
        return solve(tempfile::tempdir()?.path(), &[]);
    };
    for death in &deaths {
        let is_number = |text: &str| text.parse().is_ok_and(|it: u64| it.to_string() == text);
        let fits = death.split_once('@').is_some_and(|it| is_number(it.0) && is_number(it.1));
        ensure!(fits, "{death:?} is not RANK@ITERATION, such as 1@8");
    }
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {folder:?}"))?;
    solve(&folder, &deaths)
}
