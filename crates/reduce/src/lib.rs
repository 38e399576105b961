//! Reductions: element types, operators, the kernels that fold them, and the plans that say who
//! folds what.
//!
//! Every member gets the same bits: elements are always combined in rank order, from the left.
//!
//! ```
//! use verbcast_fabric::{Sink, Source, Stores};
//! use verbcast_reduce::{Sum, allreduce};
//!
//! let (a, b, mut sum) = ([1f32, 2.0], [10f32, 20.0], [0f32; 2]);
//! let kernel = allreduce::<f32, Sum>(size_of_val(&sum)).method.kernel;
//! let sources = [&a, &b].map(|input| Source::from(bytemuck::bytes_of(input)));
//! kernel(&sources, &[Sink::from(bytemuck::bytes_of_mut(&mut sum))], Stores::Cached);
//! assert_eq!(sum, [11.0, 22.0]);
//! ```

mod direct;
mod element;
mod exchange;
mod kernel;
mod operator;

pub use element::{Element, Located, Number};
pub use half::{bf16, f16};
pub use kernel::fold;
pub use operator::{And, Max, MaxLoc, Min, MinLoc, Operator, Or, Product, Sum, Xor, id};
use verbcast_schedule::engine::{Collective, Method, Signature};
use verbcast_schedule::plan::Shape;

/// Up to this many members, a small allreduce is one exchange between all of them.
const EXCHANGE_MEMBERS: u32 = 8;

/// The collective that folds all members' inputs, of `len` bytes each, into every output.
#[inline]
pub fn allreduce<T: Element, O: Operator<T>>(len: usize) -> Collective {
    let signature = Signature {
        len: len as u64,
        root: 0,
        kind: Signature::ALLREDUCE,
        element: (id::<T, O>() >> 24) as u8,
        operator: id::<T, O>() as u16,
    };
    let method = &const {
        Method {
            small: |_, shape, _| match shape.members {
                ..=EXCHANGE_MEMBERS => Box::new(exchange::Exchange(shape)),
                _ => Box::new(direct::Direct(shape)),
            },
            large: |planner, shape, len| {
                let block_bytes = direct::block_bytes(&planner.tuning, shape.members, len);
                let blocks = len.div_ceil(block_bytes) as u64;
                (Box::new(direct::Direct(Shape { blocks, ..shape })), block_bytes)
            },
            kernel: kernel::fold::<T, O>,
        }
    };
    Collective { signature, method }
}
