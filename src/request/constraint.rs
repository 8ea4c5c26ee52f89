//! Which parameters go together.

use super::flag;
use crate::{Result, error::ensure};

/// A condition on which parameters are given. One that has its default value counts as left out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Constraint {
    /// The first goes only with at least one of the others.
    Needs(&'static str, Vec<&'static str>),
    /// The first goes with none of the others.
    Excludes(&'static str, Vec<&'static str>),
    /// Exactly one of these is given.
    OneOf(Vec<&'static str>),
    /// At least one of these is given.
    AnyOf(Vec<&'static str>),
}

impl Constraint {
    pub(crate) fn check(&self, is_given: impl Fn(&str) -> bool) -> Result<()> {
        let given = |names: &[&'static str]| -> Vec<&str> {
            names.iter().copied().filter(|name| is_given(name)).collect()
        };
        let clash = |first, second| format!("{} cannot be used with {}", flag(first), flag(second));
        match self {
            Self::Needs(name, any) if is_given(name) => {
                ensure!(!given(any).is_empty(), "{} goes with {}", flag(name), either(any));
            }
            Self::Excludes(name, others) if is_given(name) => {
                let others = given(others);
                ensure!(others.is_empty(), "{}", clash(name, others[0]));
            }
            Self::OneOf(names) | Self::AnyOf(names) => {
                let given = given(names);
                ensure!(!given.is_empty(), "give {}", either(names));
                let may_be_several = matches!(self, Self::AnyOf(_));
                ensure!(may_be_several || given.len() == 1, "{}", clash(given[0], given[1]));
            }
            Self::Needs(..) | Self::Excludes(..) => {}
        }
        Ok(())
    }

    /// Every parameter that it names.
    pub fn names(&self) -> Vec<&'static str> {
        match self {
            Self::Needs(name, others) | Self::Excludes(name, others) => {
                [&[*name], &others[..]].concat()
            }
            Self::OneOf(names) | Self::AnyOf(names) => names.clone(),
        }
    }
}

/// `--a`, `--a or --b`, `--a, --b or --c`.
fn either(names: &[&str]) -> String {
    let flags: Vec<_> = names.iter().map(|name| flag(name)).collect();
    match flags.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => flags.concat(),
    }
}
