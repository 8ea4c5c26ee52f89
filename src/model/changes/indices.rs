//! Layers, heads and neurons as people type them: lists and ranges.

use std::{collections::HashSet, fmt, str::FromStr};

use super::places::absolute;
use crate::{Dims, Error, Result, SiteKind, error::ensure};

/// Some of a model's layers, or some heads or neurons of a layer.
///
/// It parses from `all`, or from a list of indices and ranges such as `0,3..7,-2..`. A range leaves
/// out its end, and a negative number counts from the end.
///
/// ```
/// let layers: residuum::targets::Indices = "0,3..5,-2..".parse()?;
/// assert_eq!(layers.among(12, "layer")?, [0, 3, 4, 10, 11]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Indices(Vec<Entry>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Entry {
    One(isize),
    Range(Option<isize>, Option<isize>),
}

impl Indices {
    /// Every one.
    pub fn all() -> Self {
        Self(vec![Entry::Range(None, None)])
    }

    /// The indices among `count` things, in the order given and each once. `noun` names one of the
    /// things in an error.
    ///
    /// # Errors
    /// If there is no such index, or a range holds none. A range is cut at the ends.
    pub fn among(&self, count: usize, noun: &str) -> Result<Vec<usize>> {
        let mut indices = Vec::new();
        for entry in &self.0 {
            indices.extend(entry.among(count, noun)?);
        }
        Ok(each_once(indices))
    }
}

impl Entry {
    fn among(self, count: usize, noun: &str) -> Result<std::ops::Range<usize>> {
        let from_start = |index: isize| absolute(index, count);
        let range = match self {
            Self::One(index) => from_start(index).map_or(0..0, |one| one..count.min(one + 1)),
            Self::Range(start, end) => {
                let cut = |bound: isize| from_start(bound).unwrap_or(0).min(count);
                start.map_or(0, cut)..end.map_or(count, cut)
            }
        };
        match self {
            _ if !range.is_empty() => Ok(range),
            // A model may have no layers, and `all` of them is then no slip.
            Self::Range(None, None) => Ok(range),
            Self::One(index) => {
                Err(Error::Input(format!("there is no {noun} {index}: there are {count} {noun}s")))
            }
            Self::Range(..) => Err(Error::Input(format!(
                "{self} holds none of the {count} {noun}s; a range leaves out its end"
            ))),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let bound = |text: &str| match text.trim() {
            "" => Some(None),
            number => number.parse().ok().map(Some),
        };
        match (text.trim(), text.split_once("..")) {
            ("all", _) => Some(Self::Range(None, None)),
            ("last", _) => Some(Self::One(-1)),
            (_, Some((start, end))) => Some(Self::Range(bound(start)?, bound(end)?)),
            (number, None) => number.parse().ok().map(Self::One),
        }
    }
}

impl Default for Indices {
    fn default() -> Self {
        Self::all()
    }
}

impl FromIterator<usize> for Indices {
    fn from_iter<I: IntoIterator<Item = usize>>(indices: I) -> Self {
        let entry = |index: usize| Entry::One(index.try_into().unwrap_or(isize::MAX));
        Self(indices.into_iter().map(entry).collect())
    }
}

/// Joins several lists, as when a flag is repeated.
impl FromIterator<Self> for Indices {
    fn from_iter<I: IntoIterator<Item = Self>>(lists: I) -> Self {
        Self(lists.into_iter().flat_map(|list| list.0).collect())
    }
}

impl FromStr for Indices {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let entries = text.split(',').map(Entry::parse).collect::<Option<_>>();
        entries.map(Self).ok_or_else(|| {
            Error::Input(format!(
                "expected `all`, or numbers and ranges such as 0,3..7, not {text:?}"
            ))
        })
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bound = |bound: Option<isize>| bound.map(|index| index.to_string()).unwrap_or_default();
        match *self {
            Self::One(index) => write!(f, "{index}"),
            Self::Range(None, None) => write!(f, "all"),
            Self::Range(start, end) => write!(f, "{}..{}", bound(start), bound(end)),
        }
    }
}

impl fmt::Display for Indices {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0.iter().map(Entry::to_string).collect::<Vec<_>>().join(","))
    }
}

/// Some layers, or some heads or neurons in them.
///
/// It parses from a list such as `9.6,9.9`. Each entry is layers, a dot, and indices in those
/// layers. Either side may be a range or `all`, and an entry with no dot means whole layers.
///
/// ```
/// let heads: residuum::targets::Selection = "9.6,10..12.0,3.1..3".parse()?;
/// assert_eq!(heads.members(12, 12, "head")?, [(9, 6), (10, 0), (11, 0), (3, 1), (3, 2)]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection(Vec<(Entry, Option<Entry>)>);

impl Selection {
    /// Whether nothing is selected.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether any entry names something inside a layer.
    pub fn has_members(&self) -> bool {
        self.0.iter().any(|(_, members)| members.is_some())
    }

    /// Each layer with an index in it, or with `None` for the whole layer, in the order given and
    /// each once: a whole layer stands for its members too. A layer has `count` members, of which `noun` names one.
    ///
    /// # Errors
    /// If there is no such layer or member, or there are more than a sweep may have cells.
    pub fn parts(
        &self,
        layers: usize,
        count: usize,
        noun: &str,
    ) -> Result<Vec<(usize, Option<usize>)>> {
        self.parts_among(layers, |_| count, noun)
    }

    /// Like [`parts`](Self::parts), among the heads or neurons that each layer has at one kind of site.
    ///
    /// # Errors
    /// If a layer or a member does not exist.
    pub fn parts_at(&self, kind: SiteKind, dims: &Dims) -> Result<Vec<(usize, Option<usize>)>> {
        let noun = if kind.has_neurons() { "neuron" } else { "head" };
        self.parts_among(dims.layers, |layer| kind.at(layer).members(dims).unwrap_or(0), noun)
    }

    /// Like [`members`](Self::members), among those that each layer has at one kind of site.
    ///
    /// # Errors
    /// If a layer or a member does not exist.
    pub fn members_at(&self, kind: SiteKind, dims: &Dims) -> Result<Vec<(usize, usize)>> {
        self.spelled_out().parts_at(kind, dims).map(only_members)
    }

    /// This selection, with each range of layers cut down to those that have a kind of site. A range in
    /// which none has it stays, so that its use is refused with the reason.
    #[must_use]
    pub fn having(self, kind: SiteKind, model: &crate::Model) -> Self {
        let cut = |(layers, members): (Entry, Option<Entry>)| {
            let named = layers.among(model.dims().layers, "layer").unwrap_or_default();
            let kept = named.filter(|&layer| model.has_site(kind.at(layer)));
            let kept = Vec::from_iter(kept.map(|layer| (Entry::One(layer as isize), members)));
            if kept.is_empty() { vec![(layers, members)] } else { kept }
        };
        Self(self.0.into_iter().flat_map(cut).collect())
    }

    fn spelled_out(&self) -> Self {
        let every = Entry::Range(None, None);
        Self(self.0.iter().map(|&(layers, members)| (layers, members.or(Some(every)))).collect())
    }

    fn parts_among(
        &self,
        layers: usize,
        count: impl Fn(usize) -> usize,
        noun: &str,
    ) -> Result<Vec<(usize, Option<usize>)>> {
        let mut parts = Vec::new();
        for (layers_named, members) in &self.0 {
            for layer in layers_named.among(layers, "layer")? {
                match members.map(|members| members.among(count(layer), noun)).transpose()? {
                    Some(members) => parts.extend(members.map(|member| (layer, Some(member)))),
                    None => parts.push((layer, None)),
                }
                crate::limits::check("the number of parts", parts.len(), crate::limits::CELLS)?;
            }
        }
        let whole: HashSet<_> =
            parts.iter().filter(|(_, member)| member.is_none()).map(|&(layer, _)| layer).collect();
        parts.retain(|(layer, member)| member.is_none() || !whole.contains(layer));
        Ok(each_once(parts))
    }

    /// Like [`parts`](Self::parts), with a whole layer as each of its members.
    ///
    /// # Errors
    /// As for [`parts`](Self::parts).
    pub fn members(&self, layers: usize, count: usize, noun: &str) -> Result<Vec<(usize, usize)>> {
        self.spelled_out().parts(layers, count, noun).map(only_members)
    }
}

fn only_members(parts: Vec<(usize, Option<usize>)>) -> Vec<(usize, usize)> {
    parts.into_iter().filter_map(|(layer, member)| Some((layer, member?))).collect()
}

impl FromIterator<Self> for Selection {
    fn from_iter<I: IntoIterator<Item = Self>>(lists: I) -> Self {
        Self(lists.into_iter().flat_map(|list| list.0).collect())
    }
}

impl FromStr for Selection {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let entry = |text: &str| {
            // The dots of a range come in pairs, so the one that stands alone divides the two sides.
            let is_alone =
                |&dot: &usize| !text[..dot].ends_with('.') && !text[dot + 1..].starts_with('.');
            match text.match_indices('.').map(|(dot, _)| dot).find(is_alone) {
                Some(dot) => {
                    Some((Entry::parse(&text[..dot])?, Some(Entry::parse(&text[dot + 1..])?)))
                }
                None => Some((Entry::parse(text)?, None)),
            }
        };
        let entries: Option<Vec<_>> = text.split(',').map(entry).collect();
        ensure!(
            entries.is_some(),
            "expected layers such as 3..6, or a layer, a dot and an index such as 9.6,9.9 or \
             9.0..4, not {text:?}"
        );
        Ok(Self(entries.unwrap_or_default()))
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // An open range is spelled with `0` and `all`, which keeps its dots apart from the lone one.
        let entry = |(layers, members): &(Entry, Option<Entry>)| match members {
            Some(Entry::Range(None, Some(end))) => format!("{layers}.0..{end}"),
            Some(members) => format!("{layers}.{members}"),
            None => layers.to_string(),
        };
        f.pad(&self.0.iter().map(entry).collect::<Vec<_>>().join(","))
    }
}

fn each_once<T: Copy + Eq + std::hash::Hash>(mut items: Vec<T>) -> Vec<T> {
    let mut seen = HashSet::new();
    items.retain(|&item| seen.insert(item));
    items
}
