//! Which of a collective's forms is timed.
//!
//! Each blocking form holds a copy of the engine's path for small calls, 10 KiB of code, and all
//! types and operators would need a thousand of them. So only the defaults use those.

use std::mem;

use anyhow::Result;
use verbcast::{Buffer, Error, Group, Sum};

use super::calls::{self, Start, Started, elements, elements_mut};
use super::{Fold, Operator, ROOT, Type};
use crate::bench::Op;
use crate::bench::data::Memory::{self, Registered};

pub enum Form {
    Blocking,
    /// The `start_` form, and a wait.
    Waited(Start),
}

impl Form {
    pub fn new(op: Op, fold: Fold) -> Result<Self> {
        Ok(match (op.folds(), fold.number, fold.operator) {
            (true, Type::F32, Operator::Sum) | (false, Type::U8, _) => Self::Blocking,
            _ => Self::Waited(calls::find(fold)?.start),
        })
    }

    /// Without an input it works in place. `gets` says whether this member gets a result.
    pub fn call(
        &self,
        group: &Group,
        op: Op,
        mut input: Option<&mut Memory>,
        output: &mut Memory,
        gets: bool,
    ) -> Result<()> {
        let &Self::Waited(start) = self else { return Ok(block(group, op, input, output)?) };
        let pool = group.node().pool();
        // Plain memory goes through the pool, as the blocking forms' large slices do.
        let lend = |memory: &mut Memory, is_read| match memory {
            Registered(buffer) => Ok(mem::take(buffer)),
            plain if is_read => pool.copy_of(plain),
            plain => pool.recycled(plain.len()),
        };
        let restore = |memory: &mut Memory, buffer: Buffer, is_written| match memory {
            Registered(own) => *own = buffer,
            plain if is_written => plain.copy_from_slice(&buffer),
            _ => {}
        };
        let given = input.as_deref_mut().map(|input| lend(input, true)).transpose()?;
        let (given, got) = match start(group, op, given, lend(output, input.is_none())?) {
            Started::Apart(handle) => handle.wait().map_err(Error::from)?,
            Started::InPlace(handle) => (Buffer::default(), handle.wait().map_err(Error::from)?),
        };
        if let Some(input) = input {
            restore(input, given, false);
        }
        restore(output, got, gets);
        Ok(())
    }
}

fn block(
    group: &Group,
    op: Op,
    input: Option<&mut Memory>,
    output: &mut Memory,
) -> Result<(), Error> {
    macro_rules! forms {
        ($slices:ident, $slice:ident, $buffers:ident, $buffer:ident: <$($generic:ty),*>($($argument:expr),*)) => {
            match (input, output) {
                (Some(Registered(input)), Registered(output)) => {
                    group.$buffers::<$($generic),*>($($argument,)* input, output)
                }
                (None, Registered(data)) => group.$buffer::<$($generic),*>($($argument,)* data),
                (Some(input), output) => {
                    group.$slices::<$($generic),*>($($argument,)* elements(input), elements_mut(output))
                }
                (None, data) => group.$slice::<$($generic),*>($($argument,)* elements_mut(data)),
            }
        };
    }
    match op {
        Op::Reduce => forms!(
            reduce, reduce_in_place, reduce_buffers, reduce_buffer_in_place: <f32, _>(ROOT, Sum)
        ),
        Op::ReduceScatter => forms!(
            reduce_scatter, reduce_scatter_in_place, reduce_scatter_buffers,
            reduce_scatter_buffer_in_place: <f32, _>(Sum)
        ),
        Op::Allgather => forms!(
            allgather, allgather_in_place, allgather_buffers, allgather_buffer_in_place: <u8>()
        ),
        _ => forms!(
            allreduce, allreduce_in_place, allreduce_buffers, allreduce_buffer_in_place: <f32, _>(Sum)
        ),
    }
}
