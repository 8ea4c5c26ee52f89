//! Where an experiment's new values come from.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// Where a [`Target`](crate::Target)'s new values come from.
///
/// ```
/// assert!(residuum::Source::Corrupt.is_a_prompt());
/// assert!(!residuum::Source::Mean.is_a_prompt());
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Zeros, on the clean prompt.
    Zero,
    /// The mean over the tokens of every clean prompt, on the clean prompt. The first position is
    /// an attention sink, whose huge activations would swamp the rest, so it has a mean of its own.
    Mean,
    /// The corrupt prompt's values, on the clean prompt.
    #[default]
    Corrupt,
    /// Each position's mean over the corrupt prompts of the same group, on the clean prompt.
    /// Examples without a group are grouped by length.
    CorruptMean,
    /// The clean prompt's values, on the corrupt prompt.
    Clean,
    /// The values of the clean prompt in the experiment's [`other`](crate::Experiment::other) model.
    Other,
}

impl Source {
    /// Whether the values are those of the example's other prompt, which is then called the donor.
    pub fn is_a_prompt(self) -> bool {
        matches!(self, Self::Corrupt | Self::Clean)
    }
}

/// Each source under the name that it parses from and prints as.
const NAMES: [(&str, Source); 6] = [
    ("zero", Source::Zero),
    ("mean", Source::Mean),
    ("corrupt", Source::Corrupt),
    ("corrupt-mean", Source::CorruptMean),
    ("clean", Source::Clean),
    ("other", Source::Other),
];

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        crate::error::by_name("source", text, NAMES)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(NAMES.iter().find(|(_, source)| source == self).map_or("", |(name, _)| name))
    }
}
