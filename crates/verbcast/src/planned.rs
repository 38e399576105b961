//! Broadcasts by a plan of the application's.

use verbcast_schedule::engine::OwnPlan;

use crate::plan::{Layout, Plan, Shape};
use crate::{Buffer, Error, Group, Handle, Rank};

/// A broadcast of one length from one root, by a plan that has passed the checker. It can run any
/// number of times, each of which is a collective of its group, and it keeps the member in that.
#[derive(Clone, Debug)]
pub struct PlannedBroadcast {
    group: Group,
    plan: OwnPlan,
}

impl Group {
    /// [Checks](crate::check) the plans that `make` gives for all members, for a broadcast of `len`
    /// bytes from `root`. It sends nothing. Members whose plans differ get [`Error::Mismatch`] when
    /// they run them.
    ///
    /// Up to 8 KiB are one block. Above that, blocks have the [size](Self::multicast_choice) of a multicast's.
    pub fn plan_broadcast(
        &self,
        root: impl Into<Rank>,
        len: usize,
        make: impl Fn(Shape) -> Box<dyn Plan>,
    ) -> Result<PlannedBroadcast, Error> {
        let (members, whole) = (self.size() as u32, Layout::new(len, 1, 1));
        let layout = self.multicast_choice(len).map_or(whole, |it| whole.in_blocks(it.block_bytes));
        let blocks = layout.blocks().max(1);
        let shape = Shape { members, rank: self.rank, root: root.into(), blocks };
        let plan = OwnPlan::new(shape, layout, make)?;
        self.scope.progress.with(|engine| engine.give_plan(self.id, &plan))?;
        Ok(PlannedBroadcast { group: self.clone(), plan })
    }
}

impl PlannedBroadcast {
    /// Like [`Group::broadcast`].
    pub fn broadcast(&self, data: &mut [u8]) -> Result<(), Error> {
        let call = self.plan.collective();
        // A slice is copied before the engine sees it.
        call.check(self.group.rank, self.group.size() as u32, [0, data.len()])?;
        self.group.run_on_slices(&call, &[], data)
    }

    /// Like [`Group::broadcast_buffer`].
    pub fn broadcast_buffer(&self, data: &mut Buffer) -> Result<(), Error> {
        self.group.run_on_buffers(&self.plan.collective(), &mut Buffer::default(), data)
    }

    /// Like [`Group::start_broadcast`].
    pub fn start_broadcast(&self, data: Buffer) -> Handle<Buffer> {
        self.group.start_owned(self.plan.collective(), [Buffer::default(), data], |[_, data]| data)
    }
}
