//! A server. The oldest one is the primary: it gets the puts, and multicasts them to the replicas.

use anyhow::{Context, Result, bail, ensure};
use tokio::task::JoinSet;
use verbcast::{
    Address, Error, Group, GroupOptions, Message, Node, Outgoing, Rank, Recovered, Until,
};

use crate::disk::Disk;
use crate::{QUORUM, Request, STORE};

/// How many chunks a server works on at once. Beyond that it stops reading, which slows the sender.
const WINDOW: usize = 16;

struct Server {
    disk: Disk,
    /// All servers, oldest first.
    group: Group,
    work: JoinSet<Result<()>>,
}

/// Serves until the client is gone. The two talk in the group `line`, which has no other member.
pub async fn serve(disk: Disk, client: Address, line: u64) -> Result<()> {
    let node = Node::builder().build()?;
    println!("{}", node.address());
    let client = node.start_join(line, 0, &[client, node.address().clone()]).await?;

    let first = client.start_recv().await?;
    let Request::Members(generation) = Request::of(&first)? else { bail!("no list came first") };
    // With stable delivery, the survivors of a primary all have every put that one of them has.
    let options = GroupOptions::default().stable(true);
    let group = node.start_join_with(STORE, generation, &members(&first)?, &options).await?;
    first.receipt.acknowledge();

    let mut server = Server { disk, group, work: JoinSet::new() };
    let mut superseded = false;
    loop {
        let has_room = server.work.len() < WINDOW;
        // Receiving is cancel-safe, so losing this race loses no message.
        tokio::select! {
            request = client.start_recv(), if has_room => {
                let Ok(request) = request else { return Ok(()) };
                match Request::of(&request)? {
                    Request::Put(id) => server.put(id, request),
                    Request::Members(generation) => {
                        server.admit(generation, request).await?;
                        superseded = false;
                    }
                }
            }
            copy = server.group.start_recv(), if has_room && !superseded => {
                match copy.map_err(Error::from) {
                    Ok(copy) => server.keep(copy)?,
                    // Another server has got a new list, so ours is on its way.
                    Err(Error::Superseded) => superseded = true,
                    Err(_) => server.go_on(server.group.start_shrink().await?)?,
                }
            }
            Some(done) = server.work.join_next() => done??,
        }
    }
}

fn members(request: &Message) -> Result<Vec<Address>> {
    str::from_utf8(&request.payload)?.lines().map(|line| Ok(line.parse()?)).collect()
}

impl Server {
    /// The disk and the network read the same frozen buffer, at the same time.
    fn put(&mut self, id: u64, Message { header, payload, receipt, .. }: Message) {
        let copy = Outgoing::new(&payload).header(&header).until(Until::Acknowledged(QUORUM - 1));
        let (replicated, disk) = (self.group.start_multicast(copy), self.disk.clone());
        self.work.spawn(async move {
            disk.store(id, payload).await?;
            // If the generation ends first, the receipt is dropped, and the client asks again.
            if replicated.await.is_ok() {
                receipt.acknowledge();
            }
            Ok(())
        });
    }

    fn keep(&mut self, copy: Message) -> Result<()> {
        let Request::Put(id) = Request::of(&copy)? else { bail!("a server sent a list") };
        let disk = self.disk.clone();
        self.work.spawn(async move {
            disk.store(id, copy.payload).await?;
            copy.receipt.acknowledge();
            Ok(())
        });
        Ok(())
    }

    fn go_on(&mut self, next: Recovered) -> Result<()> {
        ensure!(next.carried_on, "this server has missed puts, and must be replaced");
        self.group = next.group;
        next.departed.into_iter().flat_map(|it| it.messages).try_for_each(|copy| self.keep(copy))
    }

    /// Takes in the last server of a new list. It gets all later puts as any replica does, and the
    /// earlier ones from the primary's disk.
    async fn admit(&mut self, generation: u64, request: Message) -> Result<()> {
        self.go_on(self.group.start_rejoin(generation, &members(&request)?).await?)?;
        while let Some(done) = self.work.join_next().await {
            done??;
        }
        let earlier = if self.group.rank() == Rank(0) { self.disk.list()? } else { Vec::new() };
        let (group, disk) = (self.group.clone(), self.disk.clone());
        self.work.spawn(async move {
            if catch_up(&group, &disk, &earlier).await?.is_ok() {
                request.receipt.acknowledge();
            }
            Ok(())
        });
        Ok(())
    }
}

/// The outer error is the disk's, and the inner one the group's.
async fn catch_up(group: &Group, disk: &Disk, ids: &[u64]) -> Result<Result<(), Error>> {
    let newest = Rank(group.size() as u32 - 1);
    for batch in ids.chunks(WINDOW) {
        let mut copies = JoinSet::new();
        for &id in batch {
            let chunk = disk.read(id).await.with_context(|| format!("cannot read chunk {id}"))?;
            let header = Request::Put(id).header();
            let copy = Outgoing::new(&chunk).header(&header).until(Until::Acknowledged(1));
            copies.spawn(group.start_send_to(newest, copy));
        }
        if let Some(failure) = copies.join_all().await.into_iter().find_map(Result::err) {
            return Ok(Err(failure.error));
        }
    }
    Ok(Ok(()))
}
