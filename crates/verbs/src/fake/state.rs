//! Everything that the fake knows, as plain data. Objects are keyed by the address of their C
//! struct, except regions, by key, and queue pairs, by number.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use super::{Config, PortConfig};
use crate::sys::{self, WorkCompletion, ibv_wr_opcode::*};
use crate::{Gid, Status};

/// What the devices of a fake have done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Work requests posted to send queues.
    pub work_requests: u64,
    /// Those of them that were inline.
    pub inline_requests: u64,
    /// Calls that posted to a send queue.
    pub doorbells: u64,
    /// Receives posted.
    pub receives: u64,
    /// Calls that posted to a receive queue.
    pub receive_doorbells: u64,
    /// Completions of either kind of request.
    pub completions: u64,
    /// Regions registered.
    pub registrations: u64,
    /// Payload bytes that have landed.
    pub bytes: u64,
    /// Calls of `ibv_fork_init`.
    pub fork_inits: u64,
}

/// The attributes that a queue pair was given, under verbs' names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Path {
    pub port_num: u8,
    pub pkey_index: u16,
    pub dlid: u16,
    pub sl: u8,
    /// Set if there is a global route header.
    pub dgid: Option<Gid>,
    pub sgid_index: u8,
    pub traffic_class: u8,
    pub mtu_bytes: u32,
    pub dest_qp_num: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
}

pub(super) struct State {
    pub config: Config,
    pub counters: Counters,
    pub violations: Vec<String>,
    pub paused: bool,
    pub stuck: bool,
    pub reject_after: Option<usize>,
    pub locked_bytes: u64,
    pub last_number: u32,
    pub random: u64,
    pub contexts: BTreeMap<usize, Context>,
    /// The context of each domain.
    pub domains: BTreeMap<usize, usize>,
    pub regions: BTreeMap<u32, Region>,
    pub channels: BTreeMap<usize, Channel>,
    pub queues: BTreeMap<usize, Queue>,
    pub pairs: BTreeMap<u32, Pair>,
}

pub(super) struct Context {
    pub device: usize,
    /// Each event's type, and the port or the object that it is about.
    pub events: Events<(sys::ibv_event_type, usize)>,
    pub unacknowledged: Vec<usize>,
}

impl Context {
    pub fn raise(&mut self, kind: sys::ibv_event_type, element: usize) {
        self.events.push((kind, element));
    }
}

pub(super) struct Region {
    pub domain: usize,
    pub addr: u64,
    pub len: u64,
    pub access: u32,
}

pub(super) struct Channel {
    pub context: usize,
    /// The queue that each event is for.
    pub events: Events<usize>,
}

pub(super) struct Queue {
    pub context: usize,
    pub channel: usize,
    pub capacity: usize,
    /// Each with the number of send slots that polling it frees.
    pub entries: VecDeque<(WorkCompletion, u32)>,
    pub armed: bool,
    /// Whether it has raised an event that has not been taken.
    pub fired: bool,
    pub ruined: bool,
    pub unacknowledged: u32,
}

pub(super) struct Pair {
    pub address: usize,
    pub context: usize,
    pub device: usize,
    pub domain: usize,
    pub queue: usize,
    pub caps: sys::ibv_qp_cap,
    pub state: sys::ibv_qp_state::Type,
    pub access: u32,
    pub path: Path,
    pub sends: VecDeque<Work>,
    pub receives: VecDeque<(u64, sys::ibv_sge)>,
    pub used_send_slots: u32,
    /// Requests that are done, and whose slots the next completion frees.
    pub unreported: u32,
    pub doomed: Option<Status>,
}

/// A request of a send queue.
pub(super) struct Work {
    pub id: u64,
    pub opcode: sys::ibv_wr_opcode::Type,
    pub signalled: bool,
    pub from: sys::ibv_sge,
    pub fenced: bool,
    /// In place, so that tests can count the allocations of the fake's user.
    pub inline: Option<[u8; 256]>,
    pub remote_addr: u64,
    pub rkey: u32,
    /// An atomic's `compare_add` and `swap`.
    pub operands: [u64; 2],
    pub imm_data: u32,
    /// A bit for each fragment that has not landed.
    pub fragments: u16,
}

impl Work {
    pub fn is_atomic(&self) -> bool {
        matches!(self.opcode, IBV_WR_ATOMIC_FETCH_AND_ADD | IBV_WR_ATOMIC_CMP_AND_SWP)
    }

    pub fn fetches(&self) -> bool {
        self.is_atomic() || self.opcode == IBV_WR_RDMA_READ
    }

    pub fn uses_a_receive(&self) -> bool {
        matches!(self.opcode, IBV_WR_SEND | IBV_WR_RDMA_WRITE_WITH_IMM)
    }

    /// Whether it may take effect before the request just ahead of it has.
    pub fn may_overtake(&self, ahead: &Self) -> bool {
        match ahead.opcode {
            IBV_WR_RDMA_WRITE => !self.fetches(),
            IBV_WR_RDMA_READ => !self.fenced,
            _ => false,
        }
    }
}

impl State {
    pub fn new(config: Config) -> Self {
        Self {
            random: config.seed,
            config,
            counters: Counters::default(),
            violations: Vec::new(),
            paused: false,
            stuck: false,
            reject_after: None,
            locked_bytes: 0,
            last_number: 0x100,
            contexts: BTreeMap::new(),
            domains: BTreeMap::new(),
            regions: BTreeMap::new(),
            channels: BTreeMap::new(),
            queues: BTreeMap::new(),
            pairs: BTreeMap::new(),
        }
    }

    pub fn live_objects(&self) -> usize {
        let memory = self.contexts.len() + self.domains.len() + self.regions.len();
        memory + self.channels.len() + self.queues.len() + self.pairs.len()
    }

    pub fn context(&mut self, address: usize) -> &mut Context {
        self.contexts.get_mut(&address).expect("the context is open")
    }

    pub fn channel(&mut self, address: usize) -> &mut Channel {
        self.channels.get_mut(&address).expect("the channel exists")
    }

    pub fn queue(&mut self, address: usize) -> &mut Queue {
        self.queues.get_mut(&address).expect("the completion queue exists")
    }

    pub fn pair(&mut self, number: u32) -> &mut Pair {
        self.pairs.get_mut(&number).expect("the queue pair exists")
    }

    pub fn port(&self, device: usize, number: u8) -> Option<&PortConfig> {
        self.config.devices[device].ports.get(usize::from(number).checked_sub(1)?)
    }

    /// Notes a violation unless the rule `holds`.
    pub fn require(&mut self, holds: bool, broken: &str) -> Result<(), Errno> {
        if holds {
            return Ok(());
        }
        self.violations.push(broken.into());
        Err(Errno::INVAL)
    }

    pub fn lock_memory(&mut self, bytes: u64) -> Result<(), Errno> {
        match self.config.memlock_limit {
            Some(0) => Err(Errno::PERM),
            Some(limit) if self.locked_bytes + bytes > limit => Err(Errno::NOMEM),
            _ => {
                self.locked_bytes += bytes;
                Ok(())
            }
        }
    }

    /// A number that no key or queue pair has had.
    pub fn fresh_number(&mut self) -> u32 {
        self.last_number += 2;
        self.last_number
    }

    pub fn random_below(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (self.random >> 33) as usize % bound
    }
}

/// A list of events, and a descriptor that is readable while it has any.
pub(super) struct Events<T> {
    fd: OwnedFd,
    list: VecDeque<T>,
}

impl<T> Events<T> {
    pub fn new() -> Result<Self, Errno> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE)?;
        Ok(Self { fd, list: VecDeque::new() })
    }

    pub fn fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    pub fn is_nonblocking(&self) -> bool {
        rustix::fs::fcntl_getfl(&self.fd).is_ok_and(|f| f.contains(rustix::fs::OFlags::NONBLOCK))
    }

    pub fn push(&mut self, event: T) {
        self.list.push_back(event);
        rustix::io::write(&self.fd, &1u64.to_ne_bytes()).expect("the counter has room");
    }

    pub fn pop(&mut self) -> Option<T> {
        let event = self.list.pop_front()?;
        rustix::io::read(&self.fd, &mut [0; 8]).expect("the counter is the list's length");
        Some(event)
    }

    /// Forgets the events of an object that is being destroyed.
    pub fn discard(&mut self, unwanted: impl Fn(&T) -> bool) {
        for _ in 0..self.list.len() {
            if let Some(event) = self.pop().filter(|event| !unwanted(event)) {
                self.push(event);
            }
        }
    }
}
