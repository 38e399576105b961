//! Making a verbs link over an authenticated connection.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use verbcast_verbs::raw::{Access, Completion, CompletionQueue, QueuePair, Region, Remote};
use verbcast_verbs::{ConnectOptions, Endpoint, QueuePairOptions};

use super::{Nic, REFILL, SLOTS, Verbs, Watchdog};
use crate::connect::{Channel, Poller};
use crate::ring::{Epoch, Reader, Ring, Writer};
use crate::wire::{Burst, InFlight};
use crate::{Error, Link, Speed};

/// Every slot and every credit uses up a receive, and a lap has at most two credits of their own.
const RECEIVES: u32 = SLOTS as u32 + 8 + REFILL;
const SENDS: u32 = 256;

/// What the peer needs in order to write to this end.
#[derive(Serialize, Deserialize)]
struct Offer {
    endpoint: Endpoint,
    /// Address and key of the ring, where slots go.
    ring: (u64, u32),
}

/// One end, before it is connected.
struct End {
    pair: QueuePair,
    queue: CompletionQueue,
    nic: Arc<Nic>,
    ring: (Ring, Region),
    mirror: (Ring, Region),
}

impl End {
    fn new(nic: &Arc<Nic>, gid_index: u8) -> Result<Self, Box<dyn std::error::Error>> {
        let ring = |access| {
            let (ring, _) = Ring::create(SLOTS, crate::MAX_MESSAGE)?;
            let mapping = ring.mapping();
            // SAFETY: the registration keeps the mapping, and the peer writes only slots that the
            // reader has given back.
            let region = unsafe {
                Region::register(
                    &nic.device,
                    mapping.start(),
                    mapping.len(),
                    access,
                    mapping.clone(),
                )
            }?;
            Ok::<_, Box<dyn std::error::Error>>((ring, region))
        };
        let options = QueuePairOptions {
            send_depth: SENDS,
            receive_depth: RECEIVES,
            connect: ConnectOptions { gid_index: Some(gid_index), ..nic.connect.clone() },
            ..QueuePairOptions::default()
        };
        let queue = CompletionQueue::new(&nic.device, options.completions())?;
        let mut pair = QueuePair::new(&queue, 0, &options)?;
        pair.post_empty_receives(RECEIVES as usize)?;
        Ok(Self {
            pair,
            queue,
            nic: nic.clone(),
            ring: ring(Access::RemoteWrite)?,
            mirror: ring(Access::ReadOnly)?,
        })
    }

    fn offer(&self) -> Offer {
        Offer { endpoint: self.pair.endpoint(), ring: (self.ring.1.addr(), self.ring.1.rkey()) }
    }
}

/// The inner error says why RDMA cannot be used. Both ends then know, and `channel` is in step.
pub(crate) fn link(
    nic: &Arc<Nic>,
    gid_index: u8,
    channel: &mut Channel,
    poller: &Arc<Poller>,
    burst: Burst,
) -> Result<Result<Link, String>, Error> {
    let at_peer = |reason| format!("at the peer, {reason}");
    let end = End::new(nic, gid_index).map_err(|error| error.to_string());
    let offer = channel.swap(&end.as_ref().map(End::offer).map_err(String::clone))?;
    let (mut end, offer) = match end.and_then(|end| Ok((end, offer.map_err(at_peer)?))) {
        Ok(both) => both,
        Err(reason) => return Ok(Err(reason)),
    };
    // Neither end writes until both are connected.
    let connected = end.pair.connect(&offer.endpoint).map_err(|error| error.to_string());
    let peer_connected = channel.swap(&connected)?;
    if let Err(reason) = connected.and(peer_connected.map_err(at_peer)) {
        return Ok(Err(reason));
    }
    let socket = channel.socket.try_clone().map_err(Error::during("keep a socket"))?;
    let local = end.pair.endpoint();
    let wire = Verbs {
        pair: Some(end.pair),
        qp_number: local.qp_number,
        notified: poller.watch(&[end.queue.as_fd()], false)?,
        queue: end.queue,
        hung_up: poller.watch(&[socket.as_fd()], false)?,
        socket,
        nic: end.nic,
        _ring: end.ring.1,
        mirror: end.mirror.1,
        peer_ring: Remote { addr: offer.ring.0, rkey: offer.ring.1 },
        waiting: VecDeque::new(),
        in_flight: InFlight::default(),
        speed: Speed::DEVICE,
        burst,
        watchdog: Watchdog::Resting,
        queued: 0,
        credited: Epoch::ORIGIN,
        unpolled_slots: 0,
        has_moved: false,
        completions: [Completion::default(); 16],
    };
    let mut link = Link::new(wire, Writer::new(end.mirror.0), Reader::new(end.ring.0));
    let route = &mut link.route;
    (route.device, route.port) = (Some(nic.device.name().into()), Some(nic.device.port()));
    (route.gid, route.gid_index) = (Some(local.gid.0), Some(gid_index));
    route.mtu_bytes = Some(local.mtu_bytes.min(offer.endpoint.mtu_bytes));
    Ok(Ok(link))
}
