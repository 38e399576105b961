//! What the application does within a generation: it sends, receives and calls collectives.

use verbcast_schedule::engine::{
    Collective, Delivery, Error, Outgoing, SMALL_BYTES, Ticket, Until,
};

use super::ledger::{Ledger, Who, check_error, header};
use crate::application::{Member, Operation, Reader, rank};
use crate::folds::{allreduce, fold};
use crate::world::World;

const LENGTHS: [usize; 6] = [0, 65, SMALL_BYTES, SMALL_BYTES + 1, SMALL_BYTES + 1, 12_000];
/// The collectives of each generation.
const CALLS: usize = 2;

/// A member's place in a generation that it has seen formed.
pub struct Seat {
    pub member: Member,
    pub who: Who,
    pub generation: u64,
    pub list: Vec<usize>,
    pub reader: Reader,
    pub calls: usize,
    /// Whether its last multicast has been sent, which finds out who has left.
    pub has_ended: bool,
    /// Whether any operation has failed.
    pub has_failed: bool,
}

enum Purpose {
    Send(usize),
    Resume,
    Accept(Delivery),
    Call(Vec<u8>),
}

/// What is under way, each with the life and the generation that began it.
#[derive(Default)]
pub struct Work {
    operations: Vec<(Who, u64, Purpose, Operation)>,
    offers: Vec<(Who, u64, Delivery)>,
}

impl Seat {
    fn fail(&mut self, error: &Error) {
        check_error(error);
        if !std::mem::replace(&mut self.has_failed, true) {
            trace!("node {} fails in {}: {error}", self.member.node, self.generation);
        }
    }

    fn rank(&self) -> usize {
        self.list.iter().position(|&node| node == self.member.node).unwrap()
    }

    pub fn has_called(&self) -> bool {
        self.calls == CALLS
    }
}

impl Work {
    pub fn is_done(&self) -> bool {
        self.operations.is_empty() && self.offers.is_empty()
    }

    pub fn describe(&self) -> String {
        let words = self.operations.iter().map(|(_, at, purpose, _)| match purpose {
            Purpose::Send(index) => format!("send {index} in {at}"),
            Purpose::Resume => format!("a resumed send in {at}"),
            Purpose::Accept(offer) => format!("accepting ID {} in {at}", offer.id),
            Purpose::Call(_) => format!("a collective in {at}"),
        });
        Vec::from_iter(words).join(", ")
    }

    /// Whether it is still open what becomes of an offer that was made before `generation`.
    pub fn has_offers_before(&self, generation: u64) -> bool {
        let accepts = self.operations.iter().filter(|it| matches!(it.2, Purpose::Accept(_)));
        accepts.map(|it| it.1).chain(self.offers.iter().map(|it| it.1)).any(|at| at < generation)
    }

    fn begin(&mut self, seat: &Seat, purpose: Purpose, operation: Operation) {
        self.operations.push((seat.who, seat.generation, purpose, operation));
    }

    pub fn resume(&mut self, seat: &Seat, ticket: Ticket) {
        self.begin(seat, Purpose::Resume, Operation::new(seat.member.node, Err(ticket)));
    }

    pub fn send(&mut self, seat: &Seat, may_be_direct: bool, world: &mut World, log: &mut Ledger) {
        let to = Some(world.random.usize(..2 * seat.list.len()))
            .filter(|&to| may_be_direct && to < seat.list.len() && to != seat.rank());
        let some = world.random.usize(..=to.map_or(seat.list.len() - 1, |_| 1));
        let until = world.pick(&[
            Until::Free,
            Until::AllHold,
            Until::Held(some),
            Until::Acknowledged(some),
        ]);
        let index = log.send(seat.who, to.map(|to| seat.list[to]), world.pick(&LENGTHS));
        let (header, payload) = (header(seat.who, index), log.payload(seat.who, index));
        trace!("life {} sends {index} to {to:?}: {} bytes, {until:?}", seat.who, payload.len());
        let send = world.send(seat.member, to, Outgoing::new(payload).header(&header).until(until));
        self.begin(seat, Purpose::Send(index), send);
    }

    /// Starts the next collective, which all members derive from the generation.
    pub fn call(&mut self, seat: &mut Seat, world: &mut World, log: &Ledger) {
        let mut random = fastrand::Rng::with_seed(log.seed ^ seat.generation);
        let mut random = (0..=seat.calls).map(|_| random.fork()).last().unwrap();
        let (len, me, members) =
            ([100, 100, 8400][random.usize(..3)], seat.rank(), seat.list.len());
        let input = |rank| log.bytes(seat.generation as usize + seat.calls + 7 * rank, len);
        let (call, expected) = if members == 1 || random.bool() {
            let root = random.usize(..members);
            let call = Collective::broadcast(rank(root), len);
            (world.start(seat.member, call, [&[], input(me)]), input(root).to_vec())
        } else {
            let call = allreduce(random.usize(..3), len);
            let inputs = Vec::from_iter((0..members).map(|rank| input(rank).to_vec()));
            (world.start(seat.member, call, [input(me), input(0)]), fold(&inputs))
        };
        seat.calls += 1;
        self.begin(seat, Purpose::Call(expected), call);
    }

    /// Takes the next message or offer. Returns whether there was one.
    pub fn read(&mut self, seat: &mut Seat, world: &mut World, log: &mut Ledger) -> bool {
        match seat.reader.poll(world) {
            Some(Ok(delivery)) => {
                let Delivery { group, sender, id, .. } = delivery;
                trace!("life {} gets ID {id} of node {}", seat.who, seat.list[sender.index()]);
                log.deliver(seat.who, seat.list[sender.index()], &delivery);
                if delivery.wants_answer {
                    let acknowledged = world.random.u32(..8) != 0;
                    world.engine(seat.member.node).answer(group, sender, id, acknowledged);
                }
                if delivery.payload.is_none() {
                    self.offers.push((seat.who, seat.generation, delivery));
                }
                return true;
            }
            Some(Err(ended)) if seat.list.len() > 1 && !seat.has_failed => seat.fail(&ended.error),
            _ => {}
        }
        false
    }

    /// Accepts or drops an offer, perhaps one of a generation that has ended.
    pub fn decide(&mut self, node: usize, world: &mut World, log: &mut Ledger) {
        if self.offers.is_empty() {
            return;
        }
        world.stir();
        let (who, at, offer) = self.offers.remove(world.random.usize(..self.offers.len()));
        if world.random.u32(..4) == 0 {
            assert!(world.engine(node).accept(&offer, None).is_none());
            log.settle_offer(who, &offer, None);
        } else {
            let accept = world.accept(node, &offer);
            self.operations.push((who, at, Purpose::Accept(offer), accept));
        }
    }

    /// Checks the operations that have ended.
    pub fn collect(&mut self, mut seat: Option<&mut Seat>, world: &mut World, log: &mut Ledger) {
        for (who, at, purpose, operation) in
            self.operations.extract_if(.., |it| it.3.is_done(world))
        {
            let outcome = operation.outcome();
            let output = outcome.buffers.map(|[_, output]| output.freeze());
            match (purpose, &outcome.error) {
                (Purpose::Send(index), error) => {
                    log.lives[who].sent[index].promised = Some(error.is_none() || outcome.kept)
                }
                (Purpose::Accept(offer), None) => {
                    let mut payload = outcome.payload.or(output).unwrap();
                    payload.truncate(offer.len as usize);
                    log.settle_offer(who, &offer, Some(payload));
                }
                // What was offered in a group that has been left is refused as invalid.
                (Purpose::Accept(_), Some(Error::Invalid(_))) => continue,
                (Purpose::Call(expected), None) => {
                    assert!(*output.unwrap() == *expected, "a collective's result is wrong")
                }
                _ => {}
            }
            match (outcome.error, seat.as_deref_mut().filter(|seat| seat.generation == at)) {
                (None | Some(Error::Unacknowledged { .. }), _) => {}
                (Some(error), Some(seat)) => seat.fail(&error),
                (Some(error), None) => check_error(&error),
            }
        }
    }
}
