//! A graph as one HTML file. Its data travels as JSON, which the script draws as text nodes and on
//! a canvas, so that no token can become markup.

use std::{
    io::{self, Write},
    sync::Arc,
};

use crate::{
    Corpus,
    analysis::{
        Extremes, Ranked, Triggers,
        graph::{Graph, Kind, Node},
    },
    methods::prelude::*,
    report::PAGE_SCRIPT,
    text::printable,
};

/// The tokens that are listed as a feature's most promoted, and as its most suppressed.
const TOKENS: usize = 8;

/// A page on which to explore what pruning keeps of a graph.
pub struct GraphPage {
    graph: Arc<Graph>,
    data: Value,
    /// The page numbers these nodes from 0.
    kept: Vec<usize>,
}

impl GraphPage {
    /// With a corpus, it shows each feature's top contexts there.
    ///
    /// # Errors
    /// If the corpus cannot be read.
    pub fn new(
        graph: Arc<Graph>,

        tokenizer: Option<&Tokenizer>,
        corpus: Option<&dyn Corpus>,
    ) -> Result<Self> {
        let text = |token: u32| printable(&text_of(tokenizer, token));
        // The page numbers the kept nodes, and the features without their positions.
        let kept = graph.kept();
        let features = kept.iter().filter_map(|&node| graph.nodes()[node].feature());
        let mut features: Vec<_> = features.map(|any| (any.layer, any.index)).collect();
        features.sort_unstable();
        features.dedup();

        let layers = graph.model().dims().layers;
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
        let ablations = graph.ablations().iter().map(|ablation| {
        json!({"node": number(&kept, ablation.node), "predicted": ablation.predicted, "measured": ablation.measured})
    });
        let data = json!({
            "basis": graph.transcoders().map(|set| printable(set.name())),
            "layers": layers,
            "tokens": graph.tokens().iter().map(|&token| text(token)).collect::<Vec<_>>(),
            "threshold": graph.node_threshold(),
            "influence": graph.nodes().iter().map(|node| node.influence).sum::<f64>(),
            "scores": graph.scores(),
            "active": graph.active_features(),
            "correlation": graph.correlation(),
            "rankCorrelation": graph.rank_correlation(),
            "nodes": kept.iter().map(|&at| node(&graph.nodes()[at])).collect::<Vec<_>>(),
            "ablations": ablations.collect::<Vec<_>>(),
            "features": describe(&graph, &features, corpus, &text)?,
        });
        Ok(Self { graph, data, kept })
    }

    /// Writes it, under the title and the warnings of a view.
    ///
    /// # Errors
    /// If `out` fails.
    pub fn write(&self, view: &View, out: &mut dyn Write) -> io::Result<()> {
        let title: Vec<_> =
            ["command", "model"].into_iter().filter_map(|name| view.stated(name)).collect();
        let mut data = self.data.clone();
        data["title"] = title.join(" · ").into();
        data["warnings"] = view.warned().into();
        write!(
            out,
            "{}<style>{}</style>\n<script id=\"data\" type=\"application/json\">[{},[",
            include_str!("page/page.html"),
            include_str!("page/style.css"),
            data.to_string().replace('<', "\\u003c"),
        )?;
        for (nth, link) in self.graph.links().iter().enumerate() {
            let [source, target] = [link.source, link.target].map(|node| number(&self.kept, node));
            write!(
                out,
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
        writeln!(out, "]]</script>\n<script>{PAGE_SCRIPT}{script}</script>\n</html>")
    }
}

/// A node's place among the kept ones.
fn number(kept: &[usize], node: usize) -> usize {
    kept.partition_point(|&other| other < node)
}

/// For each feature, the tokens that it promotes and suppresses, and any contexts.
fn describe(
    graph: &Graph,
    features: &[(usize, usize)],
    corpus: Option<&dyn Corpus>,
    text: &dyn Fn(u32) -> String,
) -> Result<Vec<Value>> {
    let triggers =
        corpus.map(|corpus| graph.triggers(corpus, features)).transpose()?.unwrap_or_default();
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
    let promoted = graph.promoted(features, TOKENS)?;
    let describe = |(nth, Extremes { top, bottom, .. }): (usize, &Extremes)| {
        let contexts = triggers.get(nth).map(contexts);
        json!({"promotes": ranked(top), "suppresses": ranked(bottom), "contexts": contexts})
    };
    Ok(promoted.iter().enumerate().map(describe).collect())
}

/// Four significant digits are all that the page shows, and they keep it small.
fn rounded(value: f32) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(f64::NAN)
}
