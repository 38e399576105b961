//! `--type` and `--op`.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::calls;
use crate::bench::work::name;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Type {
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
}

impl Type {
    pub fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operator {
    Sum,
    #[value(alias = "prod")]
    Product,
    Min,
    Max,
    And,
    Or,
    Xor,
    Minloc,
    Maxloc,
}

/// An operator on a type.
#[derive(Clone, Copy, Debug)]
pub struct Fold {
    pub number: Type,
    pub operator: Operator,
}

impl Fold {
    pub fn is_located(self) -> bool {
        matches!(self.operator, Operator::Minloc | Operator::Maxloc)
    }

    pub fn element_bytes(self) -> usize {
        let bytes = self.number.bytes();
        if self.is_located() { 2 * bytes.max(4) } else { bytes }
    }

    /// Why there is no such fold.
    pub(super) fn impossible(self) -> String {
        let Self { number, operator } = self;
        let (wrong_type, wrong_operator) = (name(number), name(operator));
        format!(
            "--op {wrong_operator} does not apply to {wrong_type}; {wrong_type} takes {}, and \
             {wrong_operator} takes {}",
            possible(|operator| Self { number, operator }),
            possible(|number| Self { number, operator }),
        )
    }

    pub fn check(self) -> Result<(), String> {
        calls::find(self).map(drop).map_err(|error| error.to_string())
    }
}

/// The names of the values with which there is a fold.
fn possible<V: ValueEnum + Copy>(fold: impl Fn(V) -> Fold) -> String {
    let values = V::value_variants().iter().filter(|&&value| calls::of(fold(value)).is_some());
    values.map(|&value| name(value)).collect::<Vec<_>>().join(", ")
}
