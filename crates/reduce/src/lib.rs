//! Reductions: element types, operators, the kernels that fold them, and the plans that say who
//! folds what.
//!
//! Every member gets the same bits: the order of a fold follows from the member list and the call.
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

mod accumulator;
mod all_pairs;
mod calls;
mod element;
mod kernel;
mod method;
mod operator;
mod teams;
mod tree;

pub use accumulator::{Batch, Tally};
pub use calls::{allgather, allreduce, exchange, reduce, reduce_scatter};
pub use element::{Element, Located, Number};
pub use half::{bf16, f16};
pub use kernel::fold;
pub use operator::{And, Max, MaxLoc, Min, MinLoc, Operator, Or, Product, Sum, Xor, id};
