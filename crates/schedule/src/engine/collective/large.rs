//! Runs a large collective as a transfer, which the next call of its kind uses again.

use super::{Call, Collective, rings, shape};
use crate::engine::Error;
use crate::engine::group::Roster;
use crate::engine::message::{Fixed, Notice, Open, Stage};
use crate::engine::transfer::{Job, Shelf, Transfer};

/// How many transfers a group keeps.
const TRANSFERS: usize = 16;

/// All that a transfer's job follows from. Two operators may share a name, and so the signature,
/// but not the address of their method.
type Name = (u64, u64, bool, usize);

/// The transfers of recent calls.
#[derive(Default)]
pub(super) struct Large(Shelf<Name, TRANSFERS>);

fn name(call: &Call, collective: &Collective) -> Name {
    (call.len, call.shape_key, collective.in_place, std::ptr::from_ref(collective.method).addr())
}

impl Large {
    pub(super) fn take(
        &mut self,
        call: &Call,
        collective: &Collective,
        roster: &Roster,
    ) -> Box<Transfer> {
        if let Some(transfer) = self.0.take(&name(call, collective)) {
            return transfer;
        }
        let method = collective.method;
        let (plan, layout) = (method.large)(&roster.planner, collective, shape(collective, roster));
        let [input, output] = collective.extents(roster.rank, roster.len());
        let job = Job {
            plan,
            kernel: method.kernel,
            layout,
            starts: [input.start, output.start],
            touched_bytes: input.len() + output.len(),
            in_place: collective.in_place,
            starts_full: collective.starts_full(roster.rank),
            sends_direct: false,
        };
        Transfer::new(job, roster)
    }

    pub(super) fn keep(&mut self, call: &Call, collective: &Collective, transfer: Box<Transfer>) {
        self.0.keep(name(call, collective), transfer);
    }
}

/// Hands the transfer what its peers sent before it had taken their openings.
pub(super) fn take_stashed(
    transfer: &mut Transfer,
    call: &Call,
    roster: &mut Roster,
) -> Result<(), Error> {
    let mut index = 0;
    while let Some((from, has_opened)) = transfer.peer(index) {
        let lane = &mut roster.members[from.index()].calls;
        match (lane.front(), has_opened) {
            (Some(message), false) => match Open::parse(message) {
                Some((open, _)) if open.call == *call => transfer.on_open(from, open)?,
                _ => return Err(rings::unexpected(message, *call, roster.rank, from)),
            },
            (message, _) => match (message.and_then(Notice::parse), message.and_then(Stage::parse))
            {
                (Some((notice, _)), _) if notice.key == transfer.key() => {
                    transfer.on_notice(from, notice)?
                }
                (_, Some((stage, _))) if stage.key == transfer.key() => {
                    transfer.on_stage(from, stage)?
                }
                _ => {
                    index += 1;
                    continue;
                }
            },
        }
        lane.pop();
    }
    Ok(())
}
