//! Who writes to whom, and when.

use crate::bench::work::Pattern;

/// One member's part in a round.
#[derive(Default)]
pub struct Round {
    pub targets: Vec<usize>,
    pub sources: Vec<usize>,
}

/// The rounds of member `me`. All members have equally many.
pub fn rounds(pattern: Pattern, both_ways: bool, me: usize, members: usize) -> Vec<Round> {
    // Each member starts with another, so that they do not all start with member 0.
    let others: Vec<_> = (1..members).map(|distance| (me + distance) % members).collect();
    match pattern {
        Pattern::AllToAll => vec![Round { targets: others.clone(), sources: others }],
        Pattern::Incast if me == 0 => vec![Round { targets: vec![], sources: others }],
        Pattern::Incast => vec![Round { targets: vec![0], sources: vec![] }],
        Pattern::Pairs => partners(me, members)
            .flat_map(|partner| {
                let round = |writes: bool, reads: bool| Round {
                    targets: partner.filter(|_| writes).into_iter().collect(),
                    sources: partner.filter(|_| reads).into_iter().collect(),
                };
                let first = Some(me) < partner;
                match both_ways {
                    true => vec![round(true, true)],
                    false => vec![round(first, !first), round(!first, first)],
                }
            })
            .collect(),
    }
}

/// A round-robin tournament on an odd circle: in each turn, those whose ranks add up to the turn
/// meet. One is left over, and meets the member outside the circle if there is one.
fn partners(me: usize, members: usize) -> impl Iterator<Item = Option<usize>> {
    let circle = (members - 1) | 1;
    (0..circle).map(move |turn| {
        let left_over = turn * circle.div_ceil(2) % circle;
        match me {
            _ if me == circle => Some(left_over),
            _ if me == left_over => (circle < members).then_some(circle),
            _ => Some((turn + circle - me) % circle),
        }
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_link_of_a_pattern_is_timed_once_and_pairs_are_disjoint() {
        use Pattern::*;
        for n in 2..=33usize {
            let (turns, all) = (n.next_multiple_of(2) - 1, n * (n - 1));
            for (pattern, both_ways, count, links) in [
                (Pairs, false, 2 * turns, all),
                (Pairs, true, turns, all),
                (Incast, false, 1, n - 1),
                (AllToAll, false, 1, all),
            ] {
                let plans: Vec<_> = (0..n).map(|me| rounds(pattern, both_ways, me, n)).collect();
                let (mut written, mut read) = (HashSet::new(), HashSet::new());
                for (me, plan) in plans.iter().enumerate() {
                    assert_eq!(plan.len(), count);
                    for (round, Round { targets, sources }) in plan.iter().enumerate() {
                        let partners: HashSet<_> = targets.iter().chain(sources).collect();
                        assert!(
                            !partners.contains(&me) && (pattern != Pairs || partners.len() < 2)
                        );
                        written.extend(targets.iter().map(|&to| (round, me, to)));
                        read.extend(sources.iter().map(|&from| (round, from, me)));
                    }
                }
                let distinct: HashSet<_> = written.iter().map(|it| (it.1, it.2)).collect();
                assert!(written == read && written.len() == links && distinct.len() == links);
            }
        }
    }
}
