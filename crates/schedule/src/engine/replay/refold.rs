//! A reduction done again at one member, from all contributions. It walks every member's plan, so
//! the order of the fold, and with it each bit, is that of the call itself.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use verbcast_fabric::{Sink, Source, Stores};

use super::part::Part;
use crate::engine::{Error, Planner};
use crate::plan::{Place, Rank, Shape, Step};

/// The bytes `wanted` of this member's result. `inputs` are those bytes of each contribution.
pub(super) fn refold(
    part: &Part,
    planner: &Planner,
    wanted: &Range<usize>,
    inputs: &[&[u8]],
) -> Result<Vec<u8>, Error> {
    let (call, members) = (part.live(), part.members);
    let plan = |rank| {
        let shape = Shape { members, rank, root: call.root, blocks: call.shares(members).into() };
        match call.is_small(planner) {
            true => ((call.method.small)(planner, &call, shape), call.layout(members)),
            false => (call.method.large)(planner, &call, shape),
        }
    };
    let mut plans: Vec<_> = (0..members).map(|rank| (Rank(rank), plan(Rank(rank)), 0)).collect();
    // By sender, receiver and block; and by member, whether it is the output, and block.
    let mut sent = HashMap::<_, VecDeque<Rc<[u8]>>>::new();
    let mut kept = HashMap::<_, Rc<[u8]>>::new();
    let (mut result, mut step, mut moved) = (vec![0; wanted.len()], Step::default(), true);
    while std::mem::take(&mut moved) {
        for (me, (plan, layout), cursor) in &mut plans {
            let (me, mut next) = (*me, *cursor);
            while plan.next(&mut next, &mut step) {
                let (block, bytes) = (step.block, layout.block(step.block));
                if !bytes.is_empty() && wanted.contains(&bytes.start) {
                    let range = bytes.start - wanted.start..bytes.end - wanted.start;
                    let is_late = |source: &Place| matches!(*source, Place::Peer(from) if sent.get(&(from, me, block)).is_none_or(VecDeque::is_empty));
                    if step.sources.iter().any(is_late) {
                        break;
                    }
                    let values = step.sources.iter().map(|&source| match source {
                        Place::Input => Some(inputs[me.index()][range.clone()].into()),
                        Place::Peer(from) => sent.get_mut(&(from, me, block))?.pop_front(),
                        _ => kept.get(&(me, source == Place::Output, block)).cloned(),
                    });
                    let values = values.collect::<Option<Vec<_>>>();
                    let value = fold(part, values.expect("a plan reads only what it has stored"))?;
                    for &sink in &step.sinks {
                        if sink == Place::Output && me == part.rank {
                            result[range.clone()].copy_from_slice(&value);
                        }
                        match sink {
                            Place::Peer(to) => {
                                sent.entry((me, to, block)).or_default().push_back(value.clone())
                            }
                            _ => _ = kept.insert((me, sink == Place::Output, block), value.clone()),
                        }
                    }
                }
                (*cursor, moved) = (next, true);
            }
        }
    }
    Ok(result)
}

fn fold(part: &Part, mut values: Vec<Rc<[u8]>>) -> Result<Rc<[u8]>, Error> {
    if values.len() == 1 {
        return Ok(values.remove(0));
    }
    let sources: Vec<_> = values.iter().map(|value| Source::from(&value[..])).collect();
    let mut folded = vec![0; values[0].len()];
    let kernel = part.collective.method.kernel;
    Error::unless_folded(kernel(&sources, &[Sink::from(&mut folded[..])], Stores::Cached))?;
    Ok(folded.into())
}
