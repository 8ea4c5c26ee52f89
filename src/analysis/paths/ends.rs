//! Where patched paths begin and end.

use std::{fmt, str::FromStr};

use crate::{Error, Model, Result, Selection, Site, SiteKind, error::ensure, weights::Qkv};

/// What is patched in each cell. It parses from `heads` or `mlps`.
///
/// ```
/// use residuum::analysis::Senders;
///
/// assert_eq!("mlps".parse::<Senders>()?, Senders::Mlps);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Senders {
    /// Each head's `z`.
    #[default]
    Heads,
    /// Each layer's MLP output.
    Mlps,
}

impl FromStr for Senders {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim() {
            "heads" | "head" => Ok(Self::Heads),
            "mlps" | "mlp" => Ok(Self::Mlps),
            _ => Err(Error::Input(format!("expected `heads` or `mlps`, not {text:?}"))),
        }
    }
}

impl fmt::Display for Senders {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(if *self == Self::Heads { "heads" } else { "mlps" })
    }
}

/// Where the patched paths end. It parses from `logits`, or a list such as `q:9.6,9.9` or `mlp:8..11`.
///
/// ```
/// use residuum::{At, analysis::{Receivers, paths}};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let task = [residuum::Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// # let experiment = residuum::Experiment::new(&model, &task);
/// let receivers: Receivers = "k:1.2".parse()?;
/// let sweep = paths(&experiment, &receivers, &At::All)?;
/// // No path leads from a head to a key of its own layer.
/// assert_eq!(sweep.get(&[1, 0]), Some(&sweep.measurements.baseline));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Receivers {
    /// The final stream.
    Logits,
    /// The [`Q`](SiteKind::Q), [`K`](SiteKind::K) or [`V`](SiteKind::V) of some heads, each a layer
    /// and a head. Keys and values count key-value heads.
    Heads(SiteKind, Vec<(usize, usize)>),
    /// The same for heads that are given as ranges or whole layers, or else some layers'
    /// [`MlpIn`](SiteKind::MlpIn).
    Selected(SiteKind, Selection),
}

impl Receivers {
    /// Each site that receives, with its head if it has heads. The logits are no site.
    pub(super) fn sites(&self, model: &Model) -> Result<Vec<(Site, Option<usize>)>> {
        let dims = model.dims();
        let (kind, parts) = match self {
            Self::Logits => return Ok(Vec::new()),
            Self::Heads(kind, heads) => {
                (*kind, heads.iter().map(|&(layer, head)| (layer, Some(head))).collect())
            }
            Self::Selected(kind, selection) => {
                let heads = kind.heads(dims);
                ensure!(
                    heads.is_some() || !selection.has_members(),
                    "MLPs receive as whole layers, such as mlp:10"
                );
                (*kind, selection.clone().having(*kind, model).parts_at(*kind, dims)?)
            }
        };
        ensure!(
            KINDS.iter().any(|&(_, known)| known == kind) && !parts.is_empty(),
            "paths end at the queries, keys or values of at least one head, or at an MLP's input"
        );
        let input = Qkv::ALL.into_iter().zip(KINDS).find(|(_, known)| known.1 == kind);
        let mut sites = Vec::new();
        for (layer, head) in parts {
            let site = kind.at(layer);
            head.map_or_else(|| model.check_site(site), |head| model.check_head(site, head))?;
            // A gate goes with the input that it follows in a circuit, so that a path equals its edge.
            let fed = input.map(|(input, _)| model.blocks()[layer].attention().fed_by(input));
            let others = fed.into_iter().flatten().filter(|&(other, _)| other != kind);
            sites.push((site, head));
            sites.extend(others.map(|(other, _)| (other.at(layer), head)));
        }
        Ok(sites)
    }
}

const KINDS: [(&str, SiteKind); 4] =
    [("q", SiteKind::Q), ("k", SiteKind::K), ("v", SiteKind::V), ("mlp", SiteKind::MlpIn)];

impl FromStr for Receivers {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = || {
            let (name, parts) = text.split_once(':')?;
            let (_, kind) = KINDS.into_iter().find(|(known, _)| *known == name.trim())?;
            match parts.split(',').map(super::super::heads::parse).collect() {
                Some(heads) if kind != SiteKind::MlpIn => Some(Self::Heads(kind, heads)),
                _ => Some(Self::Selected(kind, parts.parse().ok()?)),
            }
        };
        let receivers = if text.trim() == "logits" { Some(Self::Logits) } else { parts() };
        receivers.ok_or_else(|| {
            Error::Input(
                "expected `logits`, or q, k or v with heads, such as q:9.6,9.9, or mlp with \
                 layers, such as mlp:10"
                    .into(),
            )
        })
    }
}
