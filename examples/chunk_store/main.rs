//! A replicated chunk store on tokio, which loses no acknowledged put when its servers are killed.
//!
//!     cargo run --example chunk_store
//!
//! Three servers, each a process with a folder, acknowledge a put once two have synced it. When one
//! dies the other two go on by themselves. This process is their client, and the authority that
//! adds a new server. Under load it kills and replaces one at a time, until none of the first three
//! is left. Then it kills the rest, and looks for every acknowledged put in their folders.

mod client;
mod disk;
mod server;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tokio::task::{JoinSet, block_in_place};
use verbcast::{Group, Key, Message, Node, Outgoing, Until};

use crate::client::{Client, check};
use crate::disk::Disk;

/// The ID of the servers' group.
const STORE: u64 = 0;
const SERVERS: usize = 3;
const QUORUM: usize = 2;
/// The ranks to kill, in turn: a replica, and then two primaries.
const VICTIMS: [usize; 3] = [1, 0, 0];
/// How many puts are acknowledged between one event and the next.
const PUTS: usize = 16;

/// What a message's header says.
enum Request {
    /// The payload is the chunk with this ID.
    Put(u64),
    /// The payload lists the servers of this generation, one to a line.
    Members(u64),
}

impl Request {
    fn header(&self) -> Vec<u8> {
        match self {
            Self::Put(id) => format!("put {id}").into(),
            Self::Members(generation) => format!("members {generation}").into(),
        }
    }

    fn of(message: &Message) -> Result<Self> {
        match str::from_utf8(&message.header)?.split_once(' ') {
            Some(("put", id)) => Ok(Self::Put(id.parse()?)),
            Some(("members", generation)) => Ok(Self::Members(generation.parse()?)),
            _ => bail!("unknown request"),
        }
    }
}

/// A server's process. Dropping it sends SIGKILL.
struct Process {
    child: Child,
    /// This process is rank 0, and the server rank 1.
    line: Group,
}

impl Process {
    fn start(node: &Node, key: &Key, line: u64, disk: &Disk) -> Result<Self> {
        fs::create_dir(&disk.0)?;
        let mut child = Command::new(env::current_exe()?)
            .arg(&disk.0)
            .args([node.address().to_string(), line.to_string()])
            .env("VERBCAST_KEY", key.to_hex())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().context("the server has no output")?);
        let address = output.lines().next().context("the server did not start")??.parse()?;
        Ok(Self { child, line: node.join(line, 0, &[node.address().clone(), address])? })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Gives the servers a new list. They answer once the newest has caught up.
async fn announce(generation: u64, servers: &[Process]) -> Result<()> {
    let list: Vec<_> = servers.iter().map(|server| server.line.members()[1].to_string()).collect();
    let (list, header) = (list.join("\n"), Request::Members(generation).header());
    let request = Outgoing::new(list.as_str()).header(&header).until(Until::Acknowledged(1));
    let answers: JoinSet<_> = servers.iter().map(|it| it.line.start_send_to(1, request)).collect();
    Ok(answers.join_all().await.into_iter().collect::<Result<(), _>>()?)
}

async fn trial() -> Result<()> {
    let (key, folder) = (Key::generate()?, tempfile::tempdir()?);
    let node = Node::builder().key(key.clone()).build()?;
    let disks = (0..SERVERS + VICTIMS.len()).map(|it| Disk(folder.path().join(it.to_string())));
    let disks: Vec<_> = disks.collect();
    let start = |(line, disk)| block_in_place(|| Process::start(&node, &key, line, disk));
    let mut servers = (STORE + 1..).zip(&disks).map(start).collect::<Result<Vec<_>>>()?;
    let spares = servers.split_off(SERVERS);

    let mut client = Client::default();
    announce(0, &servers).await?;
    // A shrink takes the next generation or few, so the authority leaves gaps.
    for ((victim, spare), generation) in VICTIMS.into_iter().zip(spares).zip((100..).step_by(100)) {
        client.load(&servers[0].line, &disks, PUTS).await?;
        drop(servers.remove(victim));
        client.load(&servers[0].line, &disks, PUTS).await?;
        servers.push(spare);
        let load = client.load(&servers[0].line, &disks, PUTS);
        tokio::try_join!(announce(generation, &servers), load)?;
        let role = if victim == 0 { "the primary" } else { "a replica" };
        println!("killed {role}; the others went on, and a new replica has caught up");
    }
    // As in a power cut, none sees the others go.
    servers.iter().try_for_each(|it| kill_process(Pid::from_child(&it.child), Signal::STOP))?;
    drop(servers);

    let Client { acknowledged, repeated, .. } = client;
    acknowledged.iter().try_for_each(|&id| check(id, &disks[VICTIMS.len()..]))?;
    println!("ok: none of {} acknowledged puts is lost ({repeated} retries)", acknowledged.len());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => trial().await,
        [disk, client, line] => {
            server::serve(Disk(disk.into()), client.parse()?, line.parse()?).await
        }
        _ => bail!("this example takes no arguments"),
    }
}
