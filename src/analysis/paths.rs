//! Path patching (Wang et al. 2022).

use std::str::FromStr;

use crate::{
    At, Error, Experiment, Intervention, Result, SiteKind, Sweep, Target, engine::Part,
    error::ensure,
};

/// Where the patched paths end. It parses from `logits`, or a list such as `q:9.6,9.9`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Receivers {
    /// The final stream.
    Logits,
    /// The [`Q`](SiteKind::Q), [`K`](SiteKind::K) or [`V`](SiteKind::V) of some heads, each a layer
    /// and a head. Keys and values count key-value heads.
    Heads(SiteKind, Vec<(usize, usize)>),
}

impl FromStr for Receivers {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let heads = || {
            let (kind, heads) = text.split_once(':')?;
            let kinds = [("q", SiteKind::Q), ("k", SiteKind::K), ("v", SiteKind::V)];
            let kind = kinds.into_iter().find(|(name, _)| *name == kind.trim())?.1;
            Some(Self::Heads(
                kind,
                heads.split(',').map(super::heads::parse).collect::<Option<_>>()?,
            ))
        };
        let found = if text.trim() == "logits" { Some(Self::Logits) } else { heads() };
        found.ok_or_else(|| {
            Error::Input("expected `logits`, or q, k or v with heads, such as q:9.6,9.9".into())
        })
    }
}

/// For each head in turn, the metric when only its paths to the receivers carry the source's values.
///
/// The sender's `z` is patched at `at`, every other head is frozen, and norms and MLPs are
/// recomputed. What the receivers then get is patched into an otherwise unchanged run.
///
/// # Errors
/// As for [`Experiment::measure`], and if a receiver does not exist.
pub fn paths(experiment: &Experiment, receivers: &Receivers, at: &At) -> Result<Sweep> {
    let (model, dims) = (experiment.model, experiment.model.dims());
    let ends: Vec<_> = match receivers {
        Receivers::Logits => Vec::new(),
        Receivers::Heads(kind, heads) => {
            ensure!(
                matches!(kind, SiteKind::Q | SiteKind::K | SiteKind::V) && !heads.is_empty(),
                "paths end at the queries, keys or values of at least one head"
            );
            heads.iter().map(|&(layer, head)| (kind.at(layer), head)).collect()
        }
    };
    ends.iter().try_for_each(|&(site, head)| Part::Head(head).check(model, site))?;
    let top = ends.iter().map(|(site, _)| site.layer).max().unwrap_or(dims.layers);

    let mut grid = experiment.grid(SiteKind::Z, Some(at))?;
    for (index, cell) in grid.cells.iter_mut().enumerate() {
        let frozen =
            (index / dims.heads..top).map(|layer| Target::new(SiteKind::Z.at(layer)).freeze());
        cell.splice(..0, frozen);
    }
    grid.fill(|cells| {
        if ends.is_empty() {
            return experiment.measure(cells);
        }
        experiment.drive(cells.len(), cells.iter().flatten(), [], |chunk, figures| {
            // A layer of senders at a time, so that few receivers' values are in memory.
            for (layer, senders) in cells.chunks(dims.heads).enumerate().take(top) {
                let later = || ends.iter().filter(|(site, _)| site.layer > layer);
                let (runs, places): (Vec<_>, Vec<_>) = (chunk.cells(senders))
                    .map(|(run, head, at)| (run.read_all(later().map(|end| end.0)), (head, at)))
                    .unzip();
                let received = figures.engine.read(runs)?;
                figures.score(received.iter().zip(places).map(|(tables, (head, at))| {
                    let patches = later()
                        .zip(tables)
                        .map(|(&(site, head), new)| Intervention::patch(site, new).head(head));
                    (chunk.run(at).with_all(patches), layer * dims.heads + head, at)
                }))?;
            }
            Ok(())
        })
    })
}
