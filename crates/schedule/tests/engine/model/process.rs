//! The application's way from one generation to the next.

use verbcast_schedule::engine::{Error, GroupId, Inbox, Ticket, Tuning};

use super::ledger::{DECREE, Ledger, Rare, check_error};
use super::work::{Seat, Work};
use crate::application::{Member, Operation, Reader, name};
use crate::world::{World, address};

/// What the world asks of all processes.
#[derive(Default)]
pub struct Orders {
    pub tuning: Tuning,
    /// The authority's last generation.
    pub decree: u64,
    /// Whether the run is to come to an end.
    pub ending: bool,
}

pub struct Process {
    node: usize,
    takes_offers: bool,
    own_buffers: bool,
    /// It reads, and recovers, in one of this many steps.
    paces: [u32; 2],
    /// How many more messages it sends.
    messages: u32,
    /// The last generation of the authority that it has acted on.
    obeyed: u64,
    pub seat: Option<Seat>,
    forming: Option<(GroupId, Operation)>,
    /// Whether only the authority can help.
    stranded: bool,

    work: Work,
}

impl Process {
    /// A process that waits for the authority's next list.
    pub fn new(node: usize, obeyed: u64, world: &mut World) -> Self {
        Self {
            node,
            takes_offers: world.random.u32(..3) == 0,
            own_buffers: world.random.u32(..3) == 0,
            paces: [world.pick(&[1, 1, 3, 30]), world.pick(&[1, 1, 3, 20])],
            messages: world.random.u32(..6),
            obeyed,
            seat: None,
            forming: None,
            stranded: true,

            work: Work::default(),
        }
    }

    pub fn join(&mut self, orders: &Orders, world: &mut World, log: &Ledger) {
        let (generation, nodes) = (orders.decree, &log.lists[&orders.decree]);
        trace!("node {} enters {generation}", self.node);
        (self.obeyed, self.stranded) = (generation, false);
        if let Some(seat) = &self.seat {
            let list = Vec::from_iter(nodes.iter().copied().map(address));
            let started =
                world.engine(self.node).rejoin(seat.member.group, generation.into(), &list);
            return self.enter(started);
        }
        let settings = (orders.tuning, self.own_buffers);
        let (member, join) = world.join(self.node, name(0, generation), nodes, settings);
        self.forming = Some((member.group, join));
    }

    fn enter(&mut self, started: Result<(GroupId, Ticket), Error>) {
        let (group, ticket) = started.unwrap();
        self.seat.iter_mut().for_each(|seat| seat.has_failed = true);
        self.forming = Some((group, Operation::new(self.node, Err(ticket))));
    }

    fn strand(&mut self, error: &Error, log: &mut Ledger) {
        trace!("node {} is stranded: {error}", self.node);
        check_error(error);
        self.stranded = true;
        match error {
            Error::NoMajority { .. } => log.rare.push(Rare::NoMajority),
            Error::Expelled => log.rare.push(Rare::Expelled),
            _ => {}
        }
    }

    /// Its seat, if it knows of no failure.
    pub fn running(&mut self) -> Option<&mut Seat> {
        self.seat.as_mut().filter(|seat| !seat.has_failed)
    }

    /// Whether it has nothing to do or to wait for, but messages.
    pub fn is_at_rest(&self, orders: &Orders, log: &Ledger) -> bool {
        let is_over = |seat: &Seat| !seat.has_failed && seat.has_ended && seat.has_called();
        let is_listed = log.lists[&orders.decree].contains(&self.node);
        self.forming.is_none()
            && self.work.is_done()
            && (self.obeyed == orders.decree || !is_listed)
            && (self.stranded || self.seat.as_ref().is_some_and(is_over))
    }

    pub fn describe(&self) -> String {
        let Self { node, forming, work, .. } = self;
        format!("node {node}, forming: {}, {}", forming.is_some(), work.describe())
    }

    /// Leaves all generations. What is under way is still checked.
    pub fn leave(&mut self, world: &mut World) {
        if let Some((group, join)) = self.forming.take() {
            world.engine(self.node).leave(group);
            join.abandon(world);
        }
        self.seat.take().into_iter().for_each(|seat| world.leave(seat.member));
        self.stranded = true;
    }

    pub fn step(&mut self, orders: &Orders, world: &mut World, log: &mut Ledger) {
        let [reads, recovers] =
            self.paces.map(|pace| world.is_calm() || world.random.u32(..pace) == 0);
        if let Some((group, join)) = self.forming.take_if(|(_, join)| join.is_done(world)) {
            world.stir();
            match join.outcome().error {
                None => self.take_seat(group, orders, world, log),
                Some(error) => {
                    world.engine(self.node).leave(group);
                    // The members of a list that did not form may still agree on a part of it.
                    let is_final = matches!(error, Error::NoMajority { .. } | Error::Expelled);
                    self.strand(&error, log);
                    self.stranded = is_final || self.seat.is_none();
                }
            }
        }
        let is_listed = log.lists[&orders.decree].contains(&self.node);
        if !is_listed && self.forming.is_none() {
            // The authority sees to it that those whom it leaves out do not go on.
            self.seat.iter_mut().for_each(|seat| seat.has_failed = true);
            self.stranded = true;
        } else if recovers && self.forming.is_none() {
            self.recover(orders, world, log);
        }
        if let Some(seat) = &mut self.seat {
            if !seat.has_failed {
                let wants =
                    |world: &mut World, one_in| orders.ending || world.random.u32(..one_in) == 0;
                if self.messages != 0 && wants(world, 6) {
                    self.messages -= 1;
                    // Now and then, more than a window holds.
                    let burst = if world.random.u32(..200) == 0 { 90 } else { 1 };
                    (0..burst).for_each(|_| self.work.send(seat, true, world, log));
                    world.stir();
                } else if orders.ending && !std::mem::replace(&mut seat.has_ended, true) {
                    self.work.send(seat, false, world, log);
                    world.stir();
                }
                if !seat.has_called() && wants(world, 20) {
                    self.work.call(seat, world, log);
                    world.stir();
                }
            }
            let may_read = is_listed && !self.work.has_offers_before(seat.generation);
            if reads && may_read && self.forming.is_none() && self.work.read(seat, world, log) {
                world.stir();
            }
        }
        if world.is_calm() || world.random.u32(..3) == 0 {
            self.work.decide(self.node, world, log);
        }
        self.work.collect(self.seat.as_mut(), world, log);
    }

    fn recover(&mut self, orders: &Orders, world: &mut World, log: &mut Ledger) {
        if self.obeyed != orders.decree {
            self.join(orders, world, log);
        } else if let Some(seat) = self.seat.as_ref().filter(|it| it.has_failed && !self.stranded) {
            trace!("node {} shrinks {}", self.node, seat.generation);
            match world.engine(self.node).shrink(seat.member.group) {
                Err(error) => self.strand(&error, log),
                started => self.enter(started),
            }
        } else {
            return;
        }
        world.stir();
    }

    fn take_seat(&mut self, group: GroupId, orders: &Orders, world: &mut World, log: &mut Ledger) {
        let (name, _, addresses, recovery) = world.engine(self.node).recovered(group).unwrap();
        let node_at = |at| (0..).find(|&node| address(node) == at).unwrap();
        let (list, generation) =
            (Vec::from_iter(addresses.into_iter().map(node_at)), name.generation.0);
        let before = self.seat.as_ref().filter(|_| recovery.carried_on).map(|seat| seat.who);
        let who = log.form(self.node, before, generation, &list);
        trace!(
            "node {} is life {who} in {generation} {list:?}: {:?}",
            self.node, recovery.departed
        );
        let seat = Seat {
            member: Member { node: self.node, group },
            who,
            generation,
            list,
            reader: Reader::new(self.node, Inbox::Group(group), self.takes_offers),
            calls: 0,
            has_ended: false,
            has_failed: false,
        };
        log.rare.extend((recovery.kept_blocks != 0).then_some(Rare::PartialMessage));
        recovery.resumed.into_iter().for_each(|it| self.work.resume(&seat, it.ticket));
        self.messages += world.random.u32(..2);
        match self.seat.take() {
            Some(mut old) if recovery.carried_on => {
                // A member that is alone can form within its call, with no turn to wake the reader.
                world.engine(self.node).take_wakers().into_iter().for_each(|waker| waker.wake());
                while self.work.read(&mut old, world, log) {
                    log.rare.push(Rare::LastWords);
                }
                for departure in recovery.departed {
                    let held = departure.held.iter().map(|&(it, id)| (seat.list[it.index()], id));
                    let reads_all = !orders.tuning.stable && !self.takes_offers;
                    let from = old.list[departure.rank.index()];
                    log.depart(who, from, &Vec::from_iter(held), reads_all);
                }
                world.leave(old.member);
            }
            Some(old) => {
                log.rare.push(Rare::MissedGeneration);
                world.leave(old.member);
            }
            None => log.rare.extend((generation >= DECREE).then_some(Rare::NewMember)),
        }
        self.seat = Some(seat);
    }
}
