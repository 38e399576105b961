//! Accumulators: senders add vectors to one reader's total, and never wait for it.
//!
//! [`Group::accumulator`] makes one. Additions are combined in no particular order.

// Each sender shares a private group of two with the reader, so that its death costs the others
// nothing. Both ends are wakers that the engine calls on whichever thread turns it. They take their
// own lock before the engine's, and let go of it before the engine wakes anybody. They hold the
// node only weakly, so it is always the application's drop that closes it.

mod reader;
mod sender;

use std::hash::{BuildHasher, RandomState};

pub use reader::{Reader, Withdrawal};
pub use sender::{Flush, Sender, Statistics};
use verbcast_reduce::Tally;
use verbcast_schedule::engine::Collective;

use crate::terms::Term;
use crate::{Cause, Element, Error, Group, GroupOptions, Operator, Rank};

/// One member's end of an accumulator.
#[derive(Debug)]
#[must_use = "dropping it leaves the accumulator"]
pub enum Accumulator<T> {
    /// Every member but one adds.
    Sender(Sender<T>),
    /// That one withdraws.
    Reader(Reader<T>),
}

/// The ranks that the reader and a sender have in the application's group. In their private group
/// they are 0 and 1.
#[derive(Clone, Copy)]
struct Pair([Rank; 2]);

impl Group {
    /// A collective that makes an accumulator of `len` elements, which `reader` reads and all
    /// other members add to. It is independent of the group from then on.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use verbcast::accumulator::{Accumulator, Flush};
    /// # use verbcast::{Error, Group, Sum};
    /// fn count(group: &Group) -> Result<(), Error> {
    ///     match group.accumulator::<u64, _>(Sum, 0, 2)? {
    ///         Accumulator::Sender(sender) => {
    ///             sender.add(&[1, 10])?;
    ///             assert_eq!(sender.flush(Duration::from_secs(60))?, Flush::Delivered);
    ///             group.barrier()
    ///         }
    ///         Accumulator::Reader(reader) => {
    ///             group.barrier()?;
    ///             let mut total = [0; 2];
    ///             let additions = reader.withdraw(&mut total)?.additions;
    ///             Ok(assert_eq!((additions, total), (1, [1, 10])))
    ///         }
    ///     }
    /// }
    /// # let settings = verbcast::Node::builder().key(verbcast::Key::generate()?);
    /// # let nodes = [settings.clone().build()?, settings.build()?];
    /// # let members = nodes.each_ref().map(|node| node.address().clone());
    /// # let member = |node: &verbcast::Node| count(&node.join(1, 0, &members)?);
    /// # std::thread::scope(|scope| {
    /// #     scope.spawn(|| member(&nodes[0]).unwrap());
    /// #     member(&nodes[1])
    /// # })?;
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// An operator that is not [commutative](Operator::COMMUTATIVE), or has no
    /// [identity](Operator::IDENTITY), does not compile:
    ///
    /// ```compile_fail,E0080
    /// struct First;
    /// impl verbcast::Operator<u8> for First {
    ///     const NAME: &str = "first";
    ///     const IDENTITY: Option<u8> = Some(0);
    ///     fn apply(left: u8, right: u8) -> u8 {
    ///         if left == 0 { right } else { left }
    ///     }
    /// }
    /// _ = verbcast::Group::from_env().unwrap().accumulator(First, 0, 1);
    /// ```
    pub fn accumulator<T: Element, O: Operator<T>>(
        &self,
        _operator: O,
        reader: impl Into<Rank>,
        len: usize,
    ) -> Result<Accumulator<T>, Error> {
        let identity = const {
            assert!(O::COMMUTATIVE, "an accumulator's operator must be COMMUTATIVE");
            O::IDENTITY.expect("an accumulator's operator must have an IDENTITY")
        };
        let reader = reader.into();
        let tally = self.agree_on_tally(verbcast_reduce::reduce::<T, O>(reader, 0), len)?;
        let mut pairs = self.join_pairs(reader)?;
        Ok(match pairs.pop_if(|_| self.rank() != reader) {
            Some((pair, group)) => Accumulator::Sender(Sender::new(pair, group, tally)),
            None => Accumulator::Reader(Reader::new(self.node(), pairs, tally, identity)),
        })
    }

    /// An empty total of `len` elements, which folds as `reduce` does and is read by its root.
    fn agree_on_tally(&self, reduce: Collective, len: usize) -> Result<Tally, Error> {
        if self.id.is_logged() {
            return Err(self.id.refusal());
        }
        self.agree_on([
            Term::Number("reader", reduce.root.index()),
            Term::Number("length", len),
            Term::Id("element types or operators", reduce.fold),
        ])?;
        let bytes = len
            .checked_mul(reduce.method.element_bytes)
            .filter(|&bytes| bytes <= isize::MAX as usize);
        let bytes = bytes.ok_or_else(|| Error::Invalid(format!("no vector has {len} elements")))?;
        Ok(Tally::new(self.node().pool().clone(), reduce.method.kernel, bytes))
    }

    /// Joins this member's private groups: one at a sender, and one for each sender at the reader.
    fn join_pairs(&self, reader: Rank) -> Result<Vec<(Pair, Group)>, Error> {
        let mut first_id = RandomState::new().hash_one(());
        self.broadcast(reader, bytemuck::bytes_of_mut(&mut first_id))?;
        let options = GroupOptions::default().or(self.tuning);
        let start = |pair: Pair| {
            let members = pair.0.map(|rank| self.members()[rank.index()].clone());
            let id = first_id.wrapping_add(pair.0[1].0.into());
            (pair, self.node().start_join_with(id, self.name.generation, &members, &options))
        };
        let senders = self.ranks().filter(|&sender| sender != reader);
        let pairs = senders.map(|sender| Pair([reader, sender]));
        let joining: Vec<_> =
            pairs.filter(|pair| pair.0.contains(&self.rank())).map(start).collect();
        let joined = joining.into_iter().map(|(pair, joining)| match joining.wait() {
            Ok(group) => Ok((pair, group)),
            Err(failure) => Err(pair.translate(failure.error)),
        });
        joined.collect()
    }
}

impl Pair {
    /// Makes an error of the private group name the application's ranks.
    fn translate(self, mut error: Error) -> Error {
        let translate = |rank: &mut Rank| *rank = *self.0.get(rank.index()).unwrap_or(rank);
        match &mut error {
            Error::Failed { rank, .. } | Error::Left { rank } | Error::Unreachable { rank, .. } => {
                translate(rank)
            }
            Error::Unacknowledged { .. } => {
                let cause = Cause::GaveUp("it could not add a batch to its total".into());
                return Error::Failed { rank: self.0[0], cause };
            }
            Error::Mismatch { ranks: (first, second), .. } => {
                [first, second].into_iter().for_each(translate)
            }
            _ => {}
        }
        error
    }
}
