//! What an experiment changes, in terms that fit every prompt of a task.

use std::{fmt, str::FromStr, sync::Arc};

use super::{
    Example,
    intervention::{Part, resolve},
};
use crate::{Error, Result, Site, error::ensure};

/// The positions of each prompt that are changed or measured.
///
/// It parses from `all`, `last`, or a list such as `0,-1,S2`, which `except:` may precede.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum At {
    /// Every position.
    #[default]
    All,
    /// These positions.
    Places(Vec<Place>),
    /// Every position of the prompt but these.
    Except(Vec<Place>),
}

/// One position of each prompt.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Place {
    /// Counted from 0, or from the prompt's end if negative.
    Index(isize),
    /// Named in each example's `marks`.
    Mark(String),
}

impl At {
    /// Each prompt's own last token.
    pub fn last() -> Self {
        Self::index(-1)
    }

    /// One position: counted from 0, or from the prompt's end if negative.
    pub fn index(position: isize) -> Self {
        Self::Places(vec![Place::Index(position)])
    }

    /// The listed positions in an example's prompt, rising and each once; `None` for all of them.
    pub(crate) fn resolve(&self, example: &Example) -> Result<Option<Vec<usize>>> {
        let (Self::Places(places) | Self::Except(places)) = self else { return Ok(None) };
        let len = example.clean.len();
        let position = |place: &Place| match place {
            Place::Index(index) => resolve(*index, len, len),
            Place::Mark(name) => {
                let known = || example.marks.keys().collect::<Vec<_>>();
                let missing = || {
                    Error::Input(format!("there is no mark {name:?}; the marks are {:?}", known()))
                };
                resolve(*example.marks.get(name).ok_or_else(missing)?, len, len)
            }
        };
        let mut positions = places.iter().map(position).collect::<Result<Vec<_>>>()?;
        positions.sort_unstable();
        positions.dedup();
        if matches!(self, Self::Except(_)) {
            positions = (0..len).filter(|p| positions.binary_search(p).is_err()).collect();
        }
        Ok(Some(positions))
    }
}

impl FromStr for At {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim() == "all" {
            return Ok(Self::All);
        }
        let place = |word: &str| {
            ensure!(
                !["", "all", "each"].contains(&word),
                "expected `all`, `last`, or positions and marks such as 0,-1,S2"
            );
            Ok(word.parse().map_or_else(
                |_| if word == "last" { Place::Index(-1) } else { Place::Mark(word.into()) },
                Place::Index,
            ))
        };
        let places = |list: &str| list.split(',').map(str::trim).map(place).collect::<Result<_>>();
        match text.trim().strip_prefix("except:") {
            Some(list) => places(list).map(Self::Except),
            None => places(text).map(Self::Places),
        }
    }
}

impl fmt::Display for At {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Places(places) | Self::Except(places)) = self else { return f.pad("all") };
        let word = |place: &Place| match place {
            Place::Index(index) => index.to_string(),
            Place::Mark(name) => name.clone(),
        };
        let prefix = if matches!(self, Self::Except(_)) { "except:" } else { "" };
        f.pad(&format!("{prefix}{}", places.iter().map(word).collect::<Vec<_>>().join(",")))
    }
}

/// A site, or one head or neuron of it, that an [`Experiment`](crate::Experiment) changes in every
/// prompt. By default it is changed at every position, to the values of the experiment's source.
#[derive(Clone, Debug)]
#[must_use]
pub struct Target {
    pub(crate) site: Site,
    pub(crate) part: Part,
    pub(crate) at: At,
    pub(crate) change: Change,
}

/// What is done to a target.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Change {
    /// It takes the values of the experiment's source.
    Source,
    /// It keeps the values of the unchanged run.
    Freeze,
    Add(Arc<[f32]>),
    ProjectOut(Arc<[f32]>),
}

impl Target {
    /// A whole site.
    pub fn new(site: Site) -> Self {
        Self { site, part: Part::Whole, at: At::All, change: Change::Source }
    }

    /// Only one head: a key-value head, for keys and values. A second call replaces the first: each
    /// head takes a target of its own.
    pub fn head(self, head: usize) -> Self {
        Self { part: Part::Head(head), ..self }
    }

    /// Only one neuron of an MLP's `MlpPre` or `MlpPost`.
    pub fn neuron(self, neuron: usize) -> Self {
        Self { part: Part::Neuron(neuron), ..self }
    }

    /// Only these positions.
    pub fn at(self, at: At) -> Self {
        Self { at, ..self }
    }

    /// Adds a vector, as [`Intervention::add`](crate::Intervention::add) does, in place of taking
    /// the source's values.
    pub fn steer(self, vector: impl Into<Arc<[f32]>>) -> Self {
        Self { change: Change::Add(vector.into()), ..self }
    }

    /// Removes the part along a direction, as
    /// [`Intervention::project_out`](crate::Intervention::project_out) does.
    pub fn project_out(self, direction: impl Into<Arc<[f32]>>) -> Self {
        Self { change: Change::ProjectOut(direction.into()), ..self }
    }

    /// Holds the values that the unchanged run has, whatever the cell's other targets do.
    pub fn freeze(self) -> Self {
        Self { change: Change::Freeze, ..self }
    }
}
