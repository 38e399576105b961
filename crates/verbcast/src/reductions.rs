//! Reductions and the allgather, each in its six forms.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use verbcast_reduce as calls;
use verbcast_schedule::engine::{Collective, check_rank};

use crate::plan::Layout;
use crate::{Buffer, Element, Error, Group, Handle, Operator, Rank};

#[inline(always)]
pub(crate) fn in_place(collective: Collective) -> Collective {
    Collective { in_place: true, ..collective }
}

/// `$whole` is whichever of the input and the output is the whole vector.
macro_rules! forms {
    (
        $(#[$doc:meta])*
        $name:ident [$($generics:tt)*] ($($argument:ident: $type:ty),*) ($input:ident, $output:ident), whole: $whole:ident, $call:expr;
        $(#[$in_place_doc:meta])*
        $in_place:ident, $buffers:ident, $buffer_in_place:ident, $start:ident, $start_in_place:ident
    ) => {
        $(#[$doc])*
        ///
        #[doc = concat!("Large slices are copied through the pool; [`", stringify!($buffers), "`](Self::", stringify!($buffers), ") are not.")]
        pub fn $name<$($generics)*>(&self, $($argument: $type,)* $input: &[T], $output: &mut [T]) -> Result<(), Error> {
            let call = $call(size_of_val($whole));
            self.run_on_slices(&call, cast_slice($input), cast_slice_mut($output))
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), ") on one whole vector.")]
        $(#[$in_place_doc])*
        pub fn $in_place<$($generics)*>(&self, $($argument: $type,)* data: &mut [T]) -> Result<(), Error> {
            self.run_on_slices(&in_place($call(size_of_val(data))), &[], cast_slice_mut(data))
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), ") without copying, on buffers of `T`s.")]
        /// The input is not changed. If the group fails while a stalled peer could still touch
        /// them, both are left empty.
        pub fn $buffers<$($generics)*>(&self, $($argument: $type,)* $input: &mut Buffer, $output: &mut Buffer) -> Result<(), Error> {
            self.run_on_buffers(&$call($whole.len()), $input, $output)
        }

        #[doc = concat!("[`", stringify!($in_place), "`](Self::", stringify!($in_place), ") without copying, on a buffer of `T`s.")]
        pub fn $buffer_in_place<$($generics)*>(&self, $($argument: $type,)* data: &mut Buffer) -> Result<(), Error> {
            self.run_on_buffers(&in_place($call(data.len())), &mut Buffer::default(), data)
        }

        #[doc = concat!("Starts [`", stringify!($name), "`](Self::", stringify!($name), "). The handle gives input and output back.")]
        pub fn $start<$($generics)*>(&self, $($argument: $type,)* $input: Buffer, $output: Buffer) -> Handle<(Buffer, Buffer)> {
            self.start_owned($call($whole.len()), [$input, $output], Into::into)
        }

        #[doc = concat!("Starts [`", stringify!($in_place), "`](Self::", stringify!($in_place), "). The handle gives the buffer back.")]
        pub fn $start_in_place<$($generics)*>(&self, $($argument: $type,)* data: Buffer) -> Handle<Buffer> {
            self.start_owned(in_place($call(data.len())), [Buffer::default(), data], |[_, data]| data)
        }
    };
}

impl Group {
    /// A member's share of a vector of `len` elements, in a reduce-scatter or an allgather. Shares
    /// are in rank order, and the first `len % size` have one element more than the others.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn share(&self, rank: impl Into<Rank>, len: usize) -> Range<usize> {
        let (rank, size) = (rank.into(), self.size());
        check_rank(rank, size).unwrap_or_else(|error| panic!("{error}"));
        Layout::new(len, 1, size as u32).share(rank.index())
    }

    forms! {
        /// Combines all members' inputs, element by element, into every output. All members get
        /// the same bits.
        allreduce [T: Element, O: Operator<T>] (_operator: O) (input, output), whole: input,
            calls::allreduce::<T, O>;
        allreduce_in_place, allreduce_buffers, allreduce_buffer_in_place, start_allreduce,
        start_allreduce_in_place
    }

    forms! {
        /// Combines all members' inputs, element by element, into the root's output. The others'
        /// outputs are not touched, and may be empty.
        reduce [T: Element, O: Operator<T>] (root: impl Into<Rank>, _operator: O) (input, output), whole: input,
            |len| calls::reduce::<T, O>(root.into(), len);
        /// Only the root's changes.
        reduce_in_place, reduce_buffers, reduce_buffer_in_place, start_reduce, start_reduce_in_place
    }

    forms! {
        /// Combines all members' inputs, element by element. The output is this member's
        /// [share](Self::share) of the result.
        reduce_scatter [T: Element, O: Operator<T>] (_operator: O) (input, output), whole: input,
            calls::reduce_scatter::<T, O>;
        /// Only this member's share of it changes.
        reduce_scatter_in_place, reduce_scatter_buffers, reduce_scatter_buffer_in_place,
        start_reduce_scatter, start_reduce_scatter_in_place
    }

    forms! {
        /// Copies each member's input to that member's [share](Self::share) of every output.
        allgather [T: Element] () (input, output), whole: output, calls::allgather::<T>;
        /// This member's share of it is the input.
        allgather_in_place, allgather_buffers, allgather_buffer_in_place, start_allgather,
        start_allgather_in_place
    }
}
