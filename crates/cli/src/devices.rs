//! `verbcast devices`.

use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use verbcast::verbs::{DeviceInfo, GidEntry, Library, LinkLayer, memlock_limit};

use crate::format::Format;
use crate::units::size_text;

/// Below this, large buffers are unlikely to be registered.
const AMPLE_MEMLOCK_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// Shows only this device
    #[arg(short, long, value_name = "NAME", env = "VERBCAST_DEVICE")]
    device: Option<String>,
    /// Chooses this port
    #[arg(short, long, value_name = "PORT", env = "VERBCAST_IB_PORT")]
    ib_port: Option<u8>,
    /// Chooses this GID
    #[arg(short = 'x', long, value_name = "INDEX", env = "VERBCAST_GID_INDEX")]
    gid_index: Option<u8>,
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
}

#[derive(Default, Serialize)]
struct Survey {
    devices: Vec<DeviceInfo>,
    /// What a node would use.
    chosen: Option<Choice>,
    /// `None` if there is no limit.
    memlock_limit_bytes: Option<u64>,
    /// What is missing, and what to do about it.
    advice: Vec<String>,
}

#[derive(Serialize)]
struct Choice {
    device: String,
    port: u8,
    gid: GidEntry,
}

/// A host without RDMA is not a failure, unless a device was asked for by name.
pub fn run(args: &Args) -> Result<()> {
    let mut survey = Survey { memlock_limit_bytes: memlock_limit(), ..Survey::default() };
    if let Err(error) = survey.look(args) {
        if args.device.is_some() && survey.devices.is_empty() {
            bail!("{error}");
        }
        survey.advice.push(error.to_string());
        survey.advice.push(
            "without RDMA, verbcast uses shared memory within a host and TCP between hosts".into(),
        );
    }
    if survey.memlock_limit_bytes.is_some_and(|limit| limit < AMPLE_MEMLOCK_BYTES) {
        let advice = "over RDMA, buffers beyond half of the memlock limit cost an extra copy; raise it with \
                      `ulimit -l unlimited` (LimitMEMLOCK=infinity under systemd, --ulimit memlock=-1 under Docker)";
        survey.advice.push(advice.into());
    }
    match args.format {
        Format::Table => Ok(survey.print(&mut io::stdout().lock())?),
        Format::Json => Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&survey)?)?),
    }
}

impl Survey {
    fn look(&mut self, args: &Args) -> Result<()> {
        let (library, name) = (Library::system()?, args.device.as_deref());
        self.devices = library.devices()?;
        self.devices.retain(|device| name.is_none_or(|name| device.name == name));
        let device = library.open(name, args.ib_port)?;
        let port = device.query_port()?;
        let gid = match args.gid_index {
            None => port.preferred_gid,
            Some(index) => port.gids.iter().copied().find(|entry| entry.index == index),
        };
        let gid = gid.context("the chosen port has no such GID; choose one that is listed")?;
        self.chosen = Some(Choice { device: device.name().into(), port: port.number, gid });
        Ok(())
    }

    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        for DeviceInfo { name, ports, problem, .. } in &self.devices {
            if let Some(problem) = problem {
                writeln!(out, "{name}: {problem}")?;
            }
            for port in ports {
                write!(
                    out,
                    "{name} port {}: {}, {}, MTU {}",
                    port.number, port.state, port.link_layer, port.mtu_bytes
                )?;
                if port.rate_mbit_s != 0 {
                    write!(out, ", {} Gbit/s", f64::from(port.rate_mbit_s) / 1e3)?;
                }
                if port.link_layer == LinkLayer::InfiniBand {
                    write!(out, ", LID {}", port.lid)?;
                }
                writeln!(out)?;
                for entry in &port.gids {
                    let mark =
                        if port.preferred_gid == Some(*entry) { "  (preferred)" } else { "" };
                    writeln!(
                        out,
                        "  GID {:<3} {:<11} {}{mark}",
                        entry.index,
                        entry.kind.to_string(),
                        entry.gid
                    )?;
                }
            }
        }
        match &self.chosen {
            Some(Choice { device, port, gid }) => {
                writeln!(out, "chosen: {device} port {port}, GID {}", gid.index)?
            }
            None => writeln!(out, "chosen: none")?,
        }
        let limit =
            self.memlock_limit_bytes.map_or("unlimited".into(), |limit| size_text(limit as usize));
        writeln!(out, "memlock limit: {limit}")?;
        self.advice.iter().try_for_each(|advice| writeln!(out, "note: {advice}"))
    }
}
