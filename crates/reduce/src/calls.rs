//! The collectives, ready to start. Each takes the length of the whole vector in bytes.

use verbcast_schedule::engine::{Collective, Kind};
use verbcast_schedule::plan::Rank;

use crate::kernel::copy;
use crate::method::method;
use crate::{Element, Operator, fold, id};

#[inline]
fn reduction<T: Element, O: Operator<T>>(kind: Kind, len: usize) -> Collective {
    let method = &const { method(fold::<T, O>, size_of::<T>(), O::COMMUTATIVE) };
    Collective { fold: id::<T, O>(), ..Collective::new(kind, len, method) }
}

/// Folds all members' inputs into every output.
#[inline]
pub fn allreduce<T: Element, O: Operator<T>>(len: usize) -> Collective {
    reduction::<T, O>(Kind::Allreduce, len)
}

/// Folds all members' inputs into the root's output.
#[inline]
pub fn reduce<T: Element, O: Operator<T>>(root: Rank, len: usize) -> Collective {
    Collective { root, ..reduction::<T, O>(Kind::Reduce, len) }
}

/// Folds all members' inputs, and gives each its share.
#[inline]
pub fn reduce_scatter<T: Element, O: Operator<T>>(len: usize) -> Collective {
    reduction::<T, O>(Kind::ReduceScatter, len)
}

/// Copies each member's input to its share of every output.
#[inline]
pub fn allgather<T: Element>(len: usize) -> Collective {
    let method = &const { method(copy, size_of::<T>(), true) };
    Collective { fold: type_id::<T>(), ..Collective::new(Kind::Allgather, len, method) }
}

/// Delivers a box of `T`s from every member to every member.
#[inline]
pub fn exchange<T: Element>(len: usize) -> Collective {
    Collective { fold: type_id::<T>(), ..Collective::exchange(len) }
}

/// Tells element types apart, as [`id`] does for an operator of the caller's.
#[inline]
fn type_id<T: Element>() -> u32 {
    struct Keep;

    impl<T: Element> Operator<T> for Keep {
        const NAME: &str = "";

        fn apply(left: T, _: T) -> T {
            left
        }
    }
    id::<T, Keep>()
}
