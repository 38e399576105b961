//! The public API, used as an application would use it, on every fabric.

/// Makes a test of each function, for each fabric that is named or else for all three.
macro_rules! on_fabrics {
    ($($test:ident),* $(,)?) => {
        on_fabrics!(shm: $($test),*);
        on_fabrics!(tcp: $($test),*);
        on_fabrics!(rxe: $($test),*);
    };
    (shm: $($test:ident),*) => {
        mod shm { $(on_fabrics!(@one Shm, $test);)* }
    };
    (tcp: $($test:ident),*) => {
        mod tcp { $(on_fabrics!(@one Tcp, $test);)* }
    };
    (rxe: $($test:ident),*) => {
        #[cfg(feature = "verbs")]
        mod rxe {
            $(on_fabrics!(@one #[ignore = "needs an RDMA device: run scripts/test"] Verbs, $test);)*
        }
    };
    (@one $(#[$attribute:meta])? $fabric:ident, $test:ident) => {
        #[test]
        $(#[$attribute])?
        fn $test() {
            let path = concat!(module_path!(), "::", stringify!($test));
            crate::rig::Rig::run(verbcast::Fabric::$fabric, path, super::$test);
        }
    };
}

mod accumulator;
mod child;
mod collectives;
mod completion;
mod failures;
mod lagged;
mod leaving;
mod mailbox;
#[cfg(feature = "verbs")]
mod memlock;
mod messages;
mod misuse;
mod observing;
mod offers;
mod pattern;
mod plans;
mod progress;
mod queues;
mod recovery;
mod reductions;
mod refusals;
mod replay;
mod rig;
mod sizes;
mod split;
mod talker;
mod tracing;
mod victim;
mod waiting;
