//! `verbcast key`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use verbcast::{KeyFile, Node};

#[derive(clap::Args)]
pub struct Args {
    /// Where the key is kept [default: ~/.config/verbcast/key]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Prints the key itself, for VERBCAST_KEY, in place of the file's path
    #[arg(long)]
    show: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let builder = args.key_file.iter().fold(Node::builder(), |it, file| it.key_file(file.clone()));
    let KeyFile { path, key, is_new, .. } = builder.create_key_file()?;
    if args.show {
        return Ok(writeln!(io::stdout(), "{}", key.to_hex())?);
    }
    let path = path.to_string_lossy();
    writeln!(io::stdout(), "{path}")?;
    let news =
        if is_new { "This file holds a new key" } else { "This file was there, and is kept" };
    Ok(writeln!(
        io::stderr(),
        "{news}. Every host of a job needs the same one. To copy it to a host that lacks it:\n    \
         ssh HOST mkdir -p .config/verbcast && scp -p -- {} HOST:.config/verbcast/key\n\
         Members look there, unless VERBCAST_KEY or VERBCAST_KEY_FILE is set.",
        shlex::try_quote(&path)?
    )?)
}
