//! Sub-groups, which share their parent's links and nothing else.

use std::hash::{BuildHasher, RandomState};

use verbcast_schedule::engine::TICK;

use crate::{Error, Group, GroupOptions, Rank};

impl Group {
    /// A collective that puts the members with the same `color` into a new group, ranked by `key`
    /// and then by their ranks here. It has this group's schedule and block size, and an ID that
    /// is drawn at random. It lives on when this group is left, or fails for lack of another member.
    pub fn split(&self, color: u64, key: u64) -> Result<Self, Error> {
        self.split_with(color, key, &GroupOptions::default())
    }

    /// [`split`](Self::split), with settings for the new group.
    pub fn split_with(&self, color: u64, key: u64, options: &GroupOptions) -> Result<Self, Error> {
        if self.id.is_logged() && !options.keeps(self.tuning) {
            let reason = "a part of a logged group has the whole's schedule and block size";
            return Err(Error::Invalid(reason.into()));
        }
        let mut wishes = vec![[0; 3]; self.size()];
        self.allgather(&[[color, key, RandomState::new().hash_one(color)]], &mut wishes)?;
        let mut ranks: Vec<_> = (0..self.size()).filter(|&rank| wishes[rank][0] == color).collect();
        ranks.sort_by_key(|&rank| wishes[rank][1]);
        let members: Vec<_> = ranks.iter().map(|&rank| self.members()[rank].clone()).collect();
        let (id, generation) = (wishes[ranks[0]][2], self.name.generation);
        if self.id.is_logged() {
            return self.logged_part(id, &Vec::from_iter(ranks.iter().map(|&it| Rank(it as u32))));
        }
        let mut joining =
            self.node().start_join_with(id, generation, &members, &options.or(self.tuning));
        // A join waits long for a member that is not there. This group knows at once if one has died.
        loop {
            match joining.wait_timeout(TICK) {
                Ok(Ok(group)) => return Ok(group),
                // Another member may have given up on hearing of that.
                Ok(Err(failure)) => return self.check().and(Err(failure.error)),
                Err(timeout) => joining = timeout.handle,
            }
            self.check()?;
        }
    }

    fn check(&self) -> Result<(), Error> {
        self.scope.progress.with(|engine| engine.check(self.id))
    }

    /// A collective that makes a new group of the same members. Its calls and messages are not
    /// ordered against this group's, so another thread or a library can have it to itself.
    pub fn duplicate(&self) -> Result<Self, Error> {
        self.split(0, 0)
    }
}
