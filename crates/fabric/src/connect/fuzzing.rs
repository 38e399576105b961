//! Doors to the decoders, for their harnesses. Nothing here is a promise to users.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use super::Poller;
use super::channel::{Channel, HANDSHAKE_TIME, framed};
use super::handshake::{Handshake, Role, VERSIONS};
use super::interfaces::Network;
use crate::link::Gauge;
use crate::ring::Epoch;
use crate::wire::immediate::Immediate;
use crate::wire::{Burst, Pacer, tcp};
use crate::{Config, Error, Fabric, Key, Link};

/// That of a link's first slot.
pub const FIRST_EPOCH: u64 = Epoch::ORIGIN.0 + 1;

/// Stores `bytes` and the epoch word at the end of a slot of the link's own ring, if they fit.
pub fn store_slot(link: &mut Link, epoch: u64, bytes: &[u8]) -> bool {
    let bytes = [bytes, &epoch.to_ne_bytes()].concat();
    // SAFETY: the link is borrowed mutably, so nobody has a record of it.
    let slot = unsafe { link.ends.reader.ring.slot_tail(Epoch(epoch), bytes.len()) };
    slot.map(|slot| slot.copy_from(bytes[..].into())).is_some()
}

/// The immediate of the slot of `epoch`.
pub fn immediate(epoch: u64) -> u32 {
    Immediate::new(Some(Epoch(epoch)), Epoch::ORIGIN).0
}

/// Acts as on the completion of a write with this immediate.
pub fn land(link: &mut Link, immediate: u32) -> Result<(), Error> {
    Immediate(immediate).land(&mut link.ends)
}

/// A link on `socket`, without a handshake.
pub fn tcp_link(socket: TcpStream) -> Result<Link, Error> {
    tcp::link(socket, &Poller::new()?, Burst::new(&Pacer::new(Instant::now)))
}

/// One end's part in measuring a link.
pub fn measure(link: &mut Link, leads: bool) -> Result<(), Error> {
    Gauge::default().tune(link, leads, HANDSHAKE_TIME)
}

/// One end's part in proving a fresh key.
pub fn prove(socket: UnixStream, dials: bool) -> Result<(), Error> {
    Channel::new(socket).prove(&Key::generate()?, "here", dials)
}

/// It is forced to TCP, so it uses no socket but the one that it is given.
fn handshake(port: u16) -> Result<Handshake, Error> {
    let config = Config { fabric: Some(Fabric::Tcp), ..Config::new(Key::from([0; 32])) };
    Handshake::new(config, SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into(), Network::default())
}

/// All that a peer says in a handshake.
pub fn greeting() -> Vec<u8> {
    let hello = handshake(2).and_then(|peer| framed(&peer.hello));
    [framed(&VERSIONS), hello, framed(&true)].into_iter().flatten().flatten().collect()
}

/// One end's part in the handshake after the proof. Returns whether it made a link.
pub fn shake_hands(socket: TcpStream, dials: bool) -> Result<bool, Error> {
    let (handshake, dialled) = (handshake(1)?, &SocketAddr::from((Ipv4Addr::LOCALHOST, 2)).into());
    let role = if dials { Role::Dialler { dialled, exact: false } } else { Role::Listener };
    Ok(handshake.finish(handshake.greet(socket, role)?)?.is_some())
}
