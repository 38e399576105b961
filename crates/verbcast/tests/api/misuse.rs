//! Reductions whose members disagree, or whose operands or operators are at fault.

use verbcast::{Cause, Element, Error, Group, Max, Operator, Sum, bf16};

use crate::reductions::{Compose, check_slices};
use crate::rig::{Rig, each, join};

on_fabrics!(
    every_mismatch_is_an_error,
    a_wrong_length_is_refused_and_the_group_goes_on,
    an_operator_that_panics_fails_the_group,
    operators_that_share_a_name_each_run_their_own_fold,
);

fn every_mismatch_is_an_error(rig: &Rig) {
    struct Other;
    impl<T: Element> Operator<T> for Other {
        const NAME: &str = "other";

        fn apply(left: T, _: T) -> T {
            left
        }
    }
    type Call = fn(&Group, usize) -> Result<(), Error>;
    let usual: Call = |group, n| group.allreduce_in_place(Sum, &mut vec![1u32; 3 * n]);
    let mine: Call = |group, n| group.allreduce_in_place(Compose, &mut vec![[1u32; 3]; n]);
    let generic: Call = |group, n| group.allreduce_in_place(Other, &mut vec![[1u32; 3]; n]);
    let rooted: Call = |group, n| group.reduce_in_place(0, Sum, &mut vec![1u32; 3 * n]);
    let gathers: Call = |group, n| group.allgather_in_place(&mut vec![1u32; 3 * n]);
    let pairs: [(Call, Call); 13] = [
        (usual, |group, n| group.allreduce_in_place(Sum, &mut vec![1u32; 3 * n + 1])),
        (usual, |group, n| group.allreduce_in_place(Sum, &mut vec![1i32; 3 * n])),
        (usual, |group, n| group.allreduce_in_place(Sum, &mut vec![bf16::ONE; 6 * n])),
        (usual, |group, n| group.allreduce_in_place(Max, &mut vec![1u32; 3 * n])),
        (usual, |group, n| group.reduce_scatter_in_place(Sum, &mut vec![1u32; 3 * n])),
        (usual, |group, n| group.broadcast(0, &mut vec![1; 12 * n])),
        (usual, rooted),
        (usual, gathers),
        (usual, mine),
        (mine, generic),
        (generic, |group, n| group.allreduce_in_place(Other, &mut vec![[1f32; 3]; n])),
        (rooted, |group, n| group.reduce_in_place(1, Sum, &mut vec![1u32; 3 * n])),
        (gathers, |group, n| group.allgather_in_place(&mut vec![1f32; 3 * n])),
    ];
    let (nodes, mut ids) = (rig.nodes(3), 0..);
    for (case, (first, second)) in pairs.into_iter().enumerate() {
        for &count in rig.scaled(&[2, 5000][..], &[[2, 5000][case % 2]]) {
            each(join(&nodes, ids.next().unwrap()), |group| {
                let call = if group.rank().index() == case % 3 { second } else { first };
                let outcome = call(group, count);
                // Only a member that gets nothing from the call may learn of it later.
                assert!(outcome.is_err() || [5, 6, 11].contains(&case), "{case}, {count}");
                let error = outcome.and_then(|()| group.barrier());
                assert!(matches!(error, Err(Error::Mismatch { .. })), "{case}: {error:?}");
            });
        }
    }
}

fn a_wrong_length_is_refused_and_the_group_goes_on(rig: &Rig) {
    each(rig.group::<2>().1, |group| {
        for count in [5, 5001] {
            let (input, mut output) = (vec![1u32; count], vec![0; count + 1]);
            let mut ragged = group.node().buffer(4 * count + 1).unwrap();
            for refused in [
                group.allreduce(Sum, &input, &mut output),
                group.reduce(group.rank(), Sum, &input, &mut []),
                group.reduce(2, Sum, &input, &mut []),
                group.reduce_scatter(Sum, &input, &mut output[..count]),
                group.allgather(&input, &mut output),
                group.allreduce_buffer_in_place::<u32, _>(Sum, &mut ragged),
            ] {
                assert!(matches!(refused, Err(Error::Invalid(_))), "{refused:?}");
            }
            assert!(output.iter().all(|&value| value == 0) && ragged.len() == 4 * count + 1);
            check_slices::<u32, _>(group, || Sum, count, 0);
        }
    });
}

fn an_operator_that_panics_fails_the_group(rig: &Rig) {
    struct Checked;
    impl Operator<u8> for Checked {
        const NAME: &str = "checked";

        fn apply(left: u8, right: u8) -> u8 {
            left.checked_add(right).expect("this test overflows on purpose")
        }
    }
    let nodes = rig.nodes(2);
    for count in [1, 20_000] {
        each(join(&nodes, count as u64), |group| {
            match group.allreduce_in_place(Checked, &mut vec![200; count]) {
                Err(
                    Error::Invalid(reason) | Error::Failed { cause: Cause::GaveUp(reason), .. },
                ) => {
                    assert!(reason.contains("panicked"), "{reason}")
                }
                other => panic!("{other:?}"),
            }
        });
    }
}

fn operators_that_share_a_name_each_run_their_own_fold(rig: &Rig) {
    struct AddMod<const P: u32>;
    impl<const P: u32> Operator<u32> for AddMod<P> {
        const NAME: &str = "add-mod";

        fn apply(left: u32, right: u32) -> u32 {
            (left + right) % P
        }
    }
    let (_nodes, groups) = rig.group::<2>();
    each(groups, |group| {
        for count in [1, 20_000] {
            let [mut first, mut second] = [(); 2].map(|()| vec![6; count]);
            group.allreduce_in_place(AddMod::<7>, &mut first).unwrap();
            group.allreduce_in_place(AddMod::<11>, &mut second).unwrap();
            assert!(first == vec![5; count] && second == vec![1; count]);
        }
    });
}
