//! `verbcast copy`: rank 0's files onto every other host. [`protocol`] has the course of a copy.

mod board;
mod claim;
mod commit;
mod line;
mod list;
mod local;
mod protocol;
mod pulse;
mod receive;
mod send;
mod show;
mod source;
mod survey;
mod target;
mod write;

use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStringExt;
use std::path::{self, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use rustix::process::{Signal, set_parent_process_death_signal};
use signal_hook::low_level::emulate_default_handler;
use verbcast::{NodeBuilder, parse_seconds};

use crate::run::Reported;
use crate::settings::Settings;
use line::Line;
use local::Receivers;
use pulse::Interrupted;

#[derive(clap::Args)]
pub struct Args {
    /// Rank 0's files and folders. One that ends in . or .. stands for what is in it
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// The folder that gets them on every other host
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// Runs N members on this host, which write to DIR/rank-1, DIR/rank-2 and so on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(2..=1024))]
    #[arg(conflicts_with_all = ["rank", "size", "rendezvous", "job"])]
    members: Option<u16>,
    /// How many members the job has; it goes with --rank [default: the launcher's]
    #[arg(long, value_name = "N")]
    size: Option<usize>,
    /// How long a disk may take over one step before its host counts as failed
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, default_value = "300")]
    #[arg(env = "VERBCAST_DISK_TIMEOUT")]
    disk_timeout: Duration,
    /// This is a receiver that `--members` has started.
    #[arg(long, hide = true)]
    local: bool,
    #[command(flatten)]
    settings: Settings,
}

impl Args {
    pub fn check(&self) -> Result<(), String> {
        self.settings.check()?;
        if self.disk_timeout < Duration::from_millis(500) {
            return Err("--disk-timeout must be at least 0.5 s".into());
        }
        if self.members.is_none() {
            let placement = self.node().placement().map_err(|error| error.to_string())?;
            placement.filter(|it| it.size > 1).ok_or(
                "there is nobody to copy to; run this on each host under a launcher such as srun \
                 or mpirun, or with --rank, --size and --rendezvous, or try it here with --members N",
            )?;
        }
        Ok(())
    }

    fn node(&self) -> NodeBuilder {
        let node = self.settings.builder();
        match (self.members, self.size) {
            (Some(_), _) => node.listen((Ipv4Addr::LOCALHOST, 0).into()),
            (None, Some(size)) => node.size(size),
            (None, None) => node,
        }
    }

    /// Where a member writes.
    fn folder(&self, rank: usize) -> PathBuf {
        if self.local { self.to.join(format!("rank-{rank}")) } else { self.to.clone() }
    }

    /// That folder in a form that the members of a host can compare.
    fn place(&self, rank: usize) -> Vec<u8> {
        let folder = self.folder(rank);
        let folder = path::absolute(&folder).unwrap_or(folder);
        PathBuf::from_iter(folder.components()).into_os_string().into_vec()
    }
}

pub fn run(args: &Args) -> Result<()> {
    let Err(error) = take_part(args) else { return Ok(()) };
    if let Some(&Interrupted(signal)) = error.downcast_ref() {
        // Only a death by the signal makes a shell stop its script too.
        emulate_default_handler(signal)?;
    }
    // Rank 0 speaks for its children. As text, no error passes for a closed stdout, which succeeds.
    Err(if args.local { Reported(1).into() } else { anyhow!("{error:#}") })
}

fn take_part(args: &Args) -> Result<()> {
    let (_receivers, node) = match args.members {
        Some(_) if args.local => {
            set_parent_process_death_signal(Some(Signal::TERM))?;
            (None, args.node())
        }
        Some(members) => Receivers::start(members, args.node()).map(|it| (Some(it.0), it.1))?,
        None => (None, args.node()),
    };
    let line = Arc::new(Line::new(node.join_job()?));
    if line.rank == 0 { send::run(args, line) } else { receive::run(args, line) }
}
