//! The lists that may follow one that an authority gave, and the majority rule.
//!
//! Suspicions only grow, and they alone fix the list and its generation. So members that exchange
//! them come to the same attempt, and no member ever enters two lists of one generation.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use verbcast_fabric::Address;

use crate::engine::{Error, Generation, GroupName};

/// A generation, and the digest of its list.
pub(in crate::engine) type Edition = (Generation, [u8; 16]);

/// What has been ruled out since the authority's list.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::engine) struct Suspicions {
    /// A bit for each member of that list.
    suspects: Vec<u8>,
    /// Generations that ended with nobody to blame.
    retired: u64,
}

impl Suspicions {
    fn has(&self, index: usize) -> bool {
        self.suspects.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
    }

    fn add(&mut self, index: usize) {
        self.suspects[index / 8] |= 1 << (index % 8);
    }
}

#[derive(Clone)]
pub(in crate::engine) struct Lineage {
    /// The authority's generation, and its list.
    pub(super) base: GroupName,
    members: Arc<[Address]>,
    me: usize,
    pub(super) suspicions: Suspicions,
    /// The list that this member last committed, and those of authorities that it has entered
    /// since. Its own later attempts lie within the last, so a majority of that is one of them.
    quorums: Vec<Arc<[Address]>>,
    /// The committed generation, and then each that it has entered since.
    pub(super) entered: Vec<Edition>,
    /// Why this member can enter no further list of the lineage.
    pub(super) out: Option<Error>,
}

impl Lineage {
    pub(in crate::engine) fn new(base: GroupName, members: &[Address], me: usize) -> Self {
        let suspicions = Suspicions { suspects: vec![0; members.len().div_ceil(8)], retired: 0 };
        let (members, entered) = (Arc::<[_]>::from(members), Vec::new());
        Self { base, quorums: vec![members.clone()], members, me, suspicions, entered, out: None }
    }

    /// Takes on what `earlier` owes: nobody knows yet whether this list or that one will stand.
    pub(super) fn succeeding(mut self, earlier: &Self) -> Self {
        self.quorums.splice(..0, earlier.quorums.iter().cloned());
        Self { entered: earlier.entered.clone(), ..self }
    }

    /// The list last entered has formed.
    pub(super) fn commit(&mut self, list: Vec<Address>) {
        self.quorums = vec![list.into()];
        self.entered.drain(..self.entered.len().saturating_sub(1));
    }

    fn index_of(&self, address: &Address) -> Option<usize> {
        self.members.iter().position(|member| member == address)
    }

    /// Whether `address` is in the authority's list and not suspected.
    pub(super) fn trusts(&self, address: &Address) -> bool {
        self.index_of(address).is_some_and(|index| !self.suspicions.has(index))
    }

    pub(super) fn suspect(&mut self, address: &Address) {
        self.index_of(address).into_iter().for_each(|index| self.suspicions.add(index));
    }

    /// Whether `theirs` has a bit for each member of the authority's list, and no other.
    pub(super) fn fits(&self, theirs: &Suspicions) -> bool {
        let bytes = self.suspicions.suspects.len();
        theirs.suspects.len() == bytes && !(self.members.len()..8 * bytes).any(|it| theirs.has(it))
    }

    /// Adds the suspicions of a trusted member. If they would leave no majority, that member is
    /// the one that is cut off, and it is suspected in their place.
    pub(super) fn merge(&mut self, from: &Address, theirs: &Suspicions) {
        let before = self.suspicions.clone();
        (0..self.members.len()).filter(|&it| theirs.has(it)).for_each(|it| self.suspicions.add(it));
        self.suspicions.retired = before.retired.max(theirs.retired);
        if !theirs.has(self.me) && self.check_majority(&self.list()).is_err() {
            self.suspicions = before;
            self.suspect(from);
        }
    }

    /// What to tell others: all suspicions, or once this member is out, only that.
    pub(super) fn news(&self) -> Suspicions {
        if self.out.is_none() {
            return self.suspicions.clone();
        }
        let mut only_me =
            Suspicions { suspects: vec![0; self.suspicions.suspects.len()], retired: 0 };
        only_me.add(self.me);
        only_me
    }

    fn list(&self) -> Vec<Address> {
        let trusted = self.members.iter().enumerate().filter(|(at, _)| !self.suspicions.has(*at));
        trusted.map(|(_, address)| address.clone()).collect()
    }

    fn check_majority(&self, list: &[Address]) -> Result<(), Error> {
        let present: HashSet<_> = list.iter().collect();
        self.quorums.iter().try_for_each(|quorum| {
            let left = quorum.iter().filter(|member| present.contains(member)).count();
            match 2 * left + usize::from(present.contains(&quorum[0])) > quorum.len() {
                true => Ok(()),
                false => Err(Error::NoMajority { left, of: quorum.len() }),
            }
        })
    }

    /// The next attempt. Its generation counts all that has been ruled out.
    pub(super) fn next(&mut self) -> Result<(GroupName, Vec<Address>), Error> {
        if let Some(error) = &self.out {
            return Err(error.clone());
        } else if self.suspicions.has(self.me) {
            return Err(Error::Expelled);
        }
        let list = self.list();
        self.check_majority(&list)?;
        let suspects = (self.members.len() - list.len()) as u64;
        let generation =
            |retired| self.base.generation.0.checked_add(suspects)?.checked_add(retired);
        let used = self.entered.last().map(|(generation, _)| generation.0);
        if generation(self.suspicions.retired) == used {
            self.suspicions.retired = self.suspicions.retired.saturating_add(1);
        }
        match generation(self.suspicions.retired).filter(|&generation| Some(generation) > used) {
            Some(generation) => {
                Ok((GroupName { generation: generation.into(), ..self.base }, list))
            }
            None => Err(Error::Invalid("the group's generations are used up".into())),
        }
    }
}
