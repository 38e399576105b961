//! The broadcast plans by name.

use std::fmt;
use std::str::FromStr;

use super::circulant::doublings;
use super::{Binomial, Chain, Plan, Sequential, Shape, Tree};

/// Which plan a broadcast or multicast follows.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
pub enum Schedule {
    /// The library chooses.
    #[default]
    Auto,
    /// The root sends everything to each member in turn: [`Sequential`].
    Sequential,
    /// Each member passes every block on to the next: [`Chain`].
    Chain,
    /// The holders of the whole message double in each stage: [`Tree`].
    Tree,
    /// All members send and receive in every round: [`Binomial`].
    Binomial,
}

impl Schedule {
    /// Every schedule but [`Auto`](Self::Auto).
    pub const ALL: [Self; 4] = [Self::Sequential, Self::Chain, Self::Tree, Self::Binomial];

    /// The plan of the member `shape.rank`. [`Auto`](Self::Auto) gives the binomial pipeline.
    pub fn plan(self, shape: Shape) -> Box<dyn Plan> {
        match self {
            Self::Sequential => Box::new(Sequential::new(shape)),
            Self::Chain => Box::new(Chain::new(shape)),
            Self::Tree => Box::new(Tree::new(shape)),
            Self::Auto | Self::Binomial => Box::new(Binomial::new(shape)),
        }
    }

    /// How many rounds it takes to bring `blocks` blocks to all `members`, saturating.
    pub fn steps(self, members: u32, blocks: u64) -> u64 {
        if members <= 1 || blocks == 0 {
            return 0;
        }
        let (others, doublings) = (u64::from(members - 1), u64::from(doublings(members)));
        match self {
            Self::Sequential => blocks.saturating_mul(others),
            Self::Chain => (blocks - 1).saturating_add(others),
            Self::Tree => blocks.saturating_mul(doublings),
            Self::Auto | Self::Binomial => (blocks - 1).saturating_add(doublings),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Sequential => "sequential",
            Self::Chain => "chain",
            Self::Tree => "tree",
            Self::Binomial => "binomial",
        }
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Schedule {
    type Err = UnknownSchedule;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::ALL
            .into_iter()
            .chain([Self::Auto])
            .find(|schedule| name.eq_ignore_ascii_case(schedule.name()))
            .ok_or_else(|| UnknownSchedule(name.to_owned()))
    }
}

/// A name that no [`Schedule`] has.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown schedule {0:?}: use auto, sequential, chain, tree or binomial")]
pub struct UnknownSchedule(String);
