//! A graph as one HTML file. Its data travels as JSON, which the script draws as text nodes and on
//! a canvas, so that no token can become markup.

use std::{fmt, io::Write, path::Path};

use rayon::prelude::*;
use serde_json::{Value, json};

use super::{Graph, Kind, Node, file::text_of};
use crate::{
    Corpus, Error, Result,
    analysis::{Extremes, Ranked, Triggers, neurons, tokens},
    files,
    kernels::Matrix,
    report::PAGE_SCRIPT,
    text::{Tokenizer, printable},
};

/// The tokens that are listed for a feature, at each end.
const TOKENS: usize = 8;
/// The contexts that are listed for a feature.
pub(super) const CONTEXTS: usize = 5;

/// A graph's [page](Graph::page). Display it, or [`save`](Self::save) it.
///
/// ```
/// use residuum::analysis::graph::{self, Settings};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let graph = graph::attribute(&model, &[5, 17, 42], None, &Settings::default(), &|_, _| ())?;
/// let page = graph.page("tiny", None, None)?.warnings(&graph.warnings());
/// assert!(page.to_string().starts_with("<!DOCTYPE html>"));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Debug)]
pub struct GraphPage<'a> {
    graph: &'a Graph,
    /// All but the links. There may be millions of those, so they become text only as they are written.
    data: Value,
    /// The nodes that pruning keeps, which the page numbers anew.
    kept: Vec<usize>,
}

impl GraphPage<'_> {
    /// Sets the warnings that the page shows at its top.
    #[must_use]
    pub fn warnings(mut self, warnings: &[String]) -> Self {
        self.data["warnings"] = warnings.iter().map(|warning| printable(warning)).collect();
        self
    }

    /// Writes the page atomically.
    ///
    /// # Errors
    /// If it cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        files::write_with(path, |out| write!(out, "{self}").map_err(Error::io(path)))
    }
}

impl fmt::Display for GraphPage<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{}<style>{}</style>\n<script id=\"data\" type=\"application/json\">[{},[",
            include_str!("page/page.html"),
            include_str!("page/style.css"),
            self.data.to_string().replace('<', "\\u003c"),
        )?;
        for (nth, link) in self.graph.links.iter().enumerate() {
            let [source, target] = [link.source, link.target].map(|node| number(&self.kept, node));
            write!(
                f,
                "{}[{source},{target},{:.3e}]",
                if nth == 0 { "" } else { "," },
                link.weight
            )?;
        }
        let script = concat!(
            include_str!("page/state.js"),
            include_str!("page/canvas.js"),
            include_str!("page/details.js"),
            include_str!("page/find.js"),
            include_str!("page/pins.js"),
            include_str!("page/show.js"),
        );
        writeln!(f, "]]</script>\n<script>{PAGE_SCRIPT}{script}</script>\n</html>")
    }
}

/// A node's place among the kept ones.
fn number(kept: &[usize], node: usize) -> usize {
    kept.partition_point(|&other| other < node)
}

impl Graph {
    /// A self-contained page on which to explore what pruning keeps. `title` heads it, and usually
    /// names the model. With a corpus, each feature shows the contexts in which it is most active.
    ///
    /// # Errors
    /// As for [`Model::collect`](crate::Model::collect), and if the weights are not finite.
    pub fn page(
        &self,
        title: &str,
        tokenizer: Option<&Tokenizer>,
        corpus: Option<&dyn Corpus>,
    ) -> Result<GraphPage<'_>> {
        let text = |token: u32| printable(&text_of(tokenizer, token));
        // The page numbers the kept nodes, and the features without their positions.
        let kept: Vec<usize> = (0..self.nodes.len()).filter(|&at| self.nodes[at].is_kept).collect();
        let features = kept.iter().filter_map(|&node| self.nodes[node].feature());
        let mut features: Vec<_> = features.map(|any| (any.layer, any.index)).collect();
        features.sort_unstable();
        features.dedup();

        let layers = self.basis.model.dims().layers;
        let node = |node: &Node| {
            let (kind, row, label) = match node.kind {
                Kind::Token(token) => ("token", 0, text(token)),
                Kind::Feature(any) => {
                    ("feature", any.layer + 1, format!("{}.{}", any.layer, any.index))
                }
                Kind::Error(layer) => ("error", layer + 1, format!("error {layer}")),
                Kind::Logit(token) => ("logit", layers + 1, text(token)),
            };
            let feature =
                node.feature().and_then(|any| features.binary_search(&(any.layer, any.index)).ok());
            json!({
                "id": node.id, "kind": kind, "row": row, "position": node.position, "label": label,
                "activation": rounded(node.activation), "influence": rounded(node.influence as f32),
                "share": node.running_share, "feature": feature,
            })
        };
        let ablations = self.ablations.iter().map(|ablation| {
            json!({"node": number(&kept, ablation.node), "predicted": ablation.predicted, "measured": ablation.measured})
        });
        let data = json!({
            "title": printable(title),
            "basis": self.basis.transcoders.as_ref().map(|set| printable(set.name())),
            "layers": layers,
            "tokens": self.tokens.iter().map(|&token| text(token)).collect::<Vec<_>>(),
            "threshold": self.node_threshold,
            "warnings": [],
            "influence": self.nodes.iter().map(|node| node.influence).sum::<f64>(),
            "scores": self.scores,
            "active": self.active_features,
            "correlation": self.correlation(),
            "rankCorrelation": self.rank_correlation(),
            "nodes": kept.iter().map(|&at| node(&self.nodes[at])).collect::<Vec<_>>(),
            "ablations": ablations.collect::<Vec<_>>(),
            "features": self.describe(&features, corpus, &text)?,
        });
        Ok(GraphPage { graph: self, data, kept })
    }

    /// For each feature, the tokens that it promotes and suppresses, and any contexts.
    fn describe(
        &self,
        features: &[(usize, usize)],
        corpus: Option<&dyn Corpus>,
        text: &dyn Fn(u32) -> String,
    ) -> Result<Vec<Value>> {
        let model = &self.basis.model;
        let triggers = match (corpus, &self.basis.transcoders) {
            (Some(corpus), Some(set)) => set.triggers(model, corpus, features, CONTEXTS)?,
            (Some(corpus), None) => neurons::triggers(model, corpus, features, CONTEXTS)?,
            (None, _) => Vec::new(),
        };
        let ranked = |tokens: &Ranked| -> Vec<Value> {
            tokens.iter().map(|&(token, logit)| json!([text(token), rounded(logit)])).collect()
        };
        let contexts = |triggers: &Triggers| -> Vec<Value> {
            let contexts = triggers.contexts.iter().map(|context| {
                let tokens: Vec<_> = context.tokens.iter().map(|&token| text(token)).collect();
                let values: Vec<_> = context.values.iter().copied().map(rounded).collect();
                json!({"tokens": tokens, "values": values, "peak": context.peak})
            });
            contexts.collect()
        };
        let promoted = self.promoted(features, TOKENS)?;
        let describe = |(nth, Extremes { top, bottom }): (usize, &Extremes)| {
            let contexts = triggers.get(nth).map(contexts);
            json!({"promotes": ranked(top), "suppresses": ranked(bottom), "contexts": contexts})
        };
        Ok(promoted.iter().enumerate().map(describe).collect())
    }

    /// The `count` tokens that each of some features promotes and suppresses on the direct path. A
    /// feature is given as its layer and its index.
    ///
    /// # Errors
    /// If there is no such feature, or its weights are not finite.
    pub fn promoted(&self, features: &[(usize, usize)], count: usize) -> Result<Vec<Extremes>> {
        let model = &self.basis.model;
        let dims = model.dims();
        let mut promoted = Vec::new();
        for block in
            features.chunks(model.how_many_fit(dims.vocab * size_of::<f32>(), tokens::BLOCK))
        {
            let mut directions = Matrix::zeros(block.len(), dims.d_model);
            for (row, &(layer, index)) in block.iter().enumerate() {
                directions[row]
                    .copy_from_slice(&self.basis.directions_in_stream(layer, &[index])?[0]);
            }
            let logits = tokens::promoted(model, directions)?;
            let rows =
                (0..block.len()).into_par_iter().map(|row| Extremes::of(&logits[row], count));
            promoted.extend(rows.collect::<Result<Vec<_>>>()?);
            model.check_cancelled()?;
        }
        Ok(promoted)
    }
}

/// Four significant digits are all that the page shows, and they keep it small.
fn rounded(value: f32) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(f64::NAN)
}
