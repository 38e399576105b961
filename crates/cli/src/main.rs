//! The `verbcast` command. Results go to stdout and logs to stderr; the exit status is 0 for
//! success, 1 for failure and 2 for a wrong call.

#![forbid(unsafe_code)]

mod bench;
mod copy;
#[cfg(feature = "verbs")]
mod devices;
mod format;
mod key;
mod log;
mod logging;
mod manual;
mod plan;
mod plot;
mod run;
mod settings;
mod units;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Args, Parser};
use rustix::io::Errno;

/// Measures and plans multicast, starts local members, and shows this host's RDMA devices.
#[derive(Parser)]
#[command(name = "verbcast", version)]
enum Command {
    /// Times an operation among local processes, and checks the data.
    Bench(Box<bench::Args>),
    /// Copies files and folders from rank 0 to every other host, in the time of one copy.
    Copy(Box<copy::Args>),
    /// Lists RDMA devices, their ports and GIDs, and what verbcast would choose.
    #[cfg(feature = "verbs")]
    Devices(devices::Args),
    /// Lists, times and draws the transfers of a broadcast, without sending anything.
    Plan(plan::Args),
    /// Makes the key file that members on several hosts need.
    Key(key::Args),
    /// Checks a stored replay log, and lists its entries.
    Log(log::Args),
    /// Runs a program as the members of a group on this host.
    Run(run::Args),
    /// Prints a script that completes this command's arguments in a shell.
    Completions(manual::CompletionsArgs),
    /// Writes the manual pages into a folder.
    Man(manual::ManArgs),
    #[command(name = run::keeper::NAME, hide = true)]
    Keep(run::keeper::Args),
}

/// Exits as for a mistake in a single flag.
fn wrong_call<A: Args>(command: &'static str, mistake: String) -> ! {
    A::augment_args(clap::Command::new(command)).error(ErrorKind::ValueValidation, mistake).exit()
}

/// In one write, because members share their stderr.
fn report(error: &anyhow::Error) {
    let cause = error.root_cause();
    let errno =
        cause.downcast_ref().copied().or_else(|| Errno::from_io_error(cause.downcast_ref()?));
    let remedy = if errno == Some(Errno::MFILE) { "; raise `ulimit -n`" } else { "" };
    _ = io::stderr().write_all(format!("error: {error:#}{remedy}\n").as_bytes());
}

fn main() -> ExitCode {
    logging::start();
    let outcome = match Command::parse() {
        Command::Bench(args) => match args.check() {
            Ok(()) => bench::run(&args),
            Err(mistake) => wrong_call::<bench::Args>("verbcast bench", mistake),
        },
        Command::Copy(args) => match args.check() {
            Ok(()) => copy::run(&args),
            Err(mistake) => wrong_call::<copy::Args>("verbcast copy", mistake),
        },
        #[cfg(feature = "verbs")]
        Command::Devices(args) => devices::run(&args),
        Command::Plan(args) => plan::run(&args),
        Command::Key(args) => key::run(&args),
        Command::Log(args) => log::run(&args),
        Command::Run(args) => run::run(&args),
        Command::Completions(args) => manual::completions(&args),
        Command::Man(args) => manual::man(&args),
        Command::Keep(args) => run::keeper::run(&args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever reads the output, such as `head`, has had enough.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            if let Some(run::Reported(status)) = error.downcast_ref() {
                return ExitCode::from(*status);
            }
            report(&error);
            ExitCode::FAILURE
        }
    }
}
