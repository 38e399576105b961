//! Runs a large collective as a transfer, which the next call of its kind uses again.

use verbcast_fabric::{Buffer, Loan};

use super::{Call, Collective, shape, small};
use crate::engine::Error;
use crate::engine::group::Roster;
use crate::engine::message::{Fixed, Notice, Open, Stage};
use crate::engine::transfer::{Job, Transfer};

/// How many transfers a group keeps.
const TRANSFERS: usize = 16;

/// All that a transfer's job follows from.
type Name = (u64, u64, bool);

/// The transfers of recent calls, the newest last.
#[derive(Default)]
pub(super) struct Large(Vec<(Name, Box<Transfer>)>);

fn name(call: &Call, collective: &Collective) -> Name {
    (call.len, call.shape_key, collective.in_place)
}

/// A transfer that has no memory yet.
pub(super) fn transfer(job: Job, roster: &Roster) -> Box<Transfer> {
    Transfer::new(job, <[Buffer; 2]>::default().map(Loan::from), roster)
}

impl Large {
    pub(super) fn take(
        &mut self,
        call: &Call,
        collective: &Collective,
        roster: &Roster,
    ) -> Box<Transfer> {
        if let Some(index) = self.0.iter().rposition(|it| it.0 == name(call, collective)) {
            return self.0.remove(index).1;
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
        transfer(job, roster)
    }

    pub(super) fn keep(&mut self, call: &Call, collective: &Collective, transfer: Box<Transfer>) {
        if self.0.len() == TRANSFERS {
            self.0.remove(0);
        }
        self.0.push((name(call, collective), transfer));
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
                _ => return Err(small::unexpected(message, *call, roster.rank, from)),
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
