//! The library's generic calls, behind pointers that take bytes. Only this file is compiled for
//! each type and operator.

use std::time::Duration;

use anyhow::{Context, Result};
use bytemuck::{try_cast_slice, try_cast_slice_mut};
use verbcast::accumulator::{Accumulator, Flush, Reader, Sender};
use verbcast::{
    And, Buffer, Element, Error, Group, Handle, LaggedAllreduce, Located, Max, MaxLoc, Min, MinLoc,
    Or, Product, Sum, Xor, bf16, f16,
};

use super::{Fold, Operator, ROOT, Type};
use crate::bench::Op;

pub type Start = fn(&Group, Op, Option<Buffer>, Buffer) -> Started;

pub enum Started {
    Apart(Handle<(Buffer, Buffer)>),
    InPlace(Handle<Buffer>),
}

pub struct Calls {
    pub start: Start,
    /// Makes an accumulator of so many elements.
    pub accumulator: fn(&Group, usize) -> Result<End, Error>,
    /// Likewise, a lagged allreduce.
    pub lagged: Lags,
}

type Lags = fn(&Group, usize) -> Result<Box<dyn Sweeps>, Error>;

pub trait Sweeps {
    /// Contributes, and gives the result of the sweep before.
    fn sweep(&mut self, vector: &[u8]) -> Result<Option<&[u8]>, Error>;
}

impl<T: Element, O: verbcast::Operator<T>> Sweeps for LaggedAllreduce<T, O> {
    fn sweep(&mut self, vector: &[u8]) -> Result<Option<&[u8]>, Error> {
        self.contribute(elements(vector))?;
        Ok(self.result()?.map(bytemuck::cast_slice))
    }
}

pub enum End {
    Sender(Box<dyn Adds>),
    Reader(Box<dyn Withdraws>),
}

pub trait Adds {
    fn add(&self, vector: &[u8]) -> Result<(), Error>;
    fn flush(&self, timeout: Duration) -> Result<Flush, Error>;
}

pub trait Withdraws {
    /// Gives the count of additions.
    fn withdraw(&self, total: &mut [u8]) -> Result<u64, Error>;
}

impl<T: Element> Adds for Sender<T> {
    fn add(&self, vector: &[u8]) -> Result<(), Error> {
        Sender::add(self, elements(vector))
    }

    fn flush(&self, timeout: Duration) -> Result<Flush, Error> {
        Sender::flush(self, timeout)
    }
}

impl<T: Element> Withdraws for Reader<T> {
    fn withdraw(&self, total: &mut [u8]) -> Result<u64, Error> {
        Ok(Reader::withdraw(self, elements_mut(total))?.additions)
    }
}

/// Only empty memory may lack the alignment.
pub fn elements<T: Element>(bytes: &[u8]) -> &[T] {
    try_cast_slice(bytes).unwrap_or_default()
}

pub fn elements_mut<T: Element>(bytes: &mut [u8]) -> &mut [T] {
    try_cast_slice_mut(bytes).unwrap_or_default()
}

/// A collective from an input to an output, or without an input in place.
fn start<T: Element, O: verbcast::Operator<T>>(
    operator: O,
    group: &Group,
    op: Op,
    input: Option<Buffer>,
    output: Buffer,
) -> Started {
    use Started::{Apart, InPlace};
    match (op, input) {
        (Op::Reduce, Some(input)) => Apart(group.start_reduce(ROOT, operator, input, output)),
        (Op::Reduce, None) => InPlace(group.start_reduce_in_place(ROOT, operator, output)),
        (Op::ReduceScatter, Some(input)) => {
            Apart(group.start_reduce_scatter(operator, input, output))
        }
        (Op::ReduceScatter, None) => InPlace(group.start_reduce_scatter_in_place(operator, output)),
        (Op::Allgather, Some(input)) => Apart(group.start_allgather::<T>(input, output)),
        (Op::Allgather, None) => InPlace(group.start_allgather_in_place::<T>(output)),
        (_, Some(input)) => Apart(group.start_allreduce(operator, input, output)),
        (_, None) => InPlace(group.start_allreduce_in_place(operator, output)),
    }
}

fn end<T: Element>(accumulator: Accumulator<T>) -> End {
    match accumulator {
        Accumulator::Sender(sender) => End::Sender(Box::new(sender)),
        Accumulator::Reader(reader) => End::Reader(Box::new(reader)),
    }
}

macro_rules! calls {
    ($element:ty, $operator:ident) => {
        Calls {
            start: |group, op, input, output| {
                start::<$element, _>($operator, group, op, input, output)
            },
            accumulator: |group, len| {
                group.accumulator::<$element, _>($operator, ROOT, len).map(end)
            },
            lagged: |group, len| {
                Ok(Box::new(group.lagged_allreduce::<$element, _>($operator, len)?))
            },
        }
    };
}

macro_rules! operators {
    ($operator:expr, $number:ty $(, $bitwise:ident)*) => {
        match $operator {
            Operator::Minloc => Some(calls!(Located<$number>, MinLoc)),
            Operator::Maxloc => Some(calls!(Located<$number>, MaxLoc)),
            other => operators!(@ other, $number, Sum, Product, Min, Max $(, $bitwise)*),
        }
    };
    (@ $operator:ident, $number:ty, $($name:ident),*) => {
        match $operator {
            $(Operator::$name => Some(calls!($number, $name)),)*
            _ => None,
        }
    };
}

pub fn of(Fold { number, operator }: Fold) -> Option<Calls> {
    match number {
        Type::U8 => operators!(operator, u8, And, Or, Xor),
        Type::U16 => operators!(operator, u16, And, Or, Xor),
        Type::U32 => operators!(operator, u32, And, Or, Xor),
        Type::U64 => operators!(operator, u64, And, Or, Xor),
        Type::I8 => operators!(operator, i8, And, Or, Xor),
        Type::I16 => operators!(operator, i16, And, Or, Xor),
        Type::I32 => operators!(operator, i32, And, Or, Xor),
        Type::I64 => operators!(operator, i64, And, Or, Xor),
        Type::F16 => operators!(operator, f16),
        Type::Bf16 => operators!(operator, bf16),
        Type::F32 => operators!(operator, f32),
        Type::F64 => operators!(operator, f64),
    }
}

pub fn find(fold: Fold) -> Result<Calls> {
    of(fold).with_context(|| fold.impossible())
}
