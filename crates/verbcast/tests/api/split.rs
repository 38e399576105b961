//! Groups that are split from others.

use verbcast::{Cause, Error};

use crate::reductions::{Compose, check_slices};
use crate::rig::{Rig, each};

on_fabrics!(split_groups_work_side_by_side, a_split_does_not_wait_for_a_member_that_has_failed,);

fn split_groups_work_side_by_side(rig: &Rig) {
    let (nodes, groups) = rig.group::<5>();
    each(groups, |group| {
        let rank = u64::from(group.rank().0);
        let (half, twin) = (group.split(rank % 2, 9 - rank).unwrap(), group.duplicate().unwrap());
        let mut ranks = vec![0; half.size()];
        half.allgather(&[rank], &mut ranks).unwrap();
        assert_eq!(ranks, if rank % 2 == 0 { &[4, 2, 0][..] } else { &[3, 1] });
        assert_eq!((twin.members(), twin.rank()), (group.members(), group.rank()));
        // The twin's call starts before the parent's at some members, and after it at others.
        let start = || twin.start_barrier();
        let early = (rank < 2).then(start);
        check_slices(group, || Compose, 1000, 3);
        early.unwrap_or_else(start).wait().unwrap();
        check_slices(&half, || Compose, 1000 + rank as usize % 2, 1);
        assert_eq!(half.split(rank, 0).unwrap().size(), 1);
    });
    assert!(nodes.iter().all(|node| node.links() <= 4));
}

fn a_split_does_not_wait_for_a_member_that_has_failed(rig: &Rig) {
    each(rig.group::<3>().1, |group| {
        if group.rank().0 == 2 {
            // It takes part in choosing the members, and fails before it joins them.
            group.allgather(&[[0u64; 3]], &mut [[0; 3]; 3]).unwrap();
            return group.evict(2).unwrap();
        }
        let error = group.duplicate().unwrap_err();
        assert!(matches!(error, Error::Failed { cause: Cause::Evicted { .. }, .. }), "{error}");
    });
}
