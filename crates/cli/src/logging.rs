//! The library's spans and events on stderr, as `RUST_LOG` selects them.

use std::{env, io};

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Warnings show unless `RUST_LOG` gives another level for all.
fn parse(text: &str) -> Result<Targets, String> {
    let parts = text.split(',').map(|part| part.replace(char::is_whitespace, ""));
    let parts: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
    let targets = match parts.is_empty() {
        true => Targets::new(),
        false => parts.join(",").parse().map_err(|error| {
            format!(
                "RUST_LOG={text:?} is ignored ({error}); give a level such as debug, or a list \
                 such as info,verbcast::link=debug"
            )
        })?,
    };
    let level = targets.default_level().unwrap_or(LevelFilter::WARN);
    Ok(targets.with_default(level))
}

pub fn start() {
    // The variable may be meant for a program that `run` starts, so a strange one is no failure.
    let text = env::var_os("RUST_LOG").unwrap_or_default();
    let targets = parse(&text.to_string_lossy()).unwrap_or_else(|mistake| {
        _ = io::Write::write_all(&mut io::stderr(), format!("warning: {mistake}\n").as_bytes());
        Targets::new().with_default(LevelFilter::WARN)
    });
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr);
    let lines = lines.with_ansi(false).log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(targets).init();
}
