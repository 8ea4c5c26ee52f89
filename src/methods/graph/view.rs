//! A graph in brief, for a terminal, and its nodes as figures.

use crate::{
    analysis::graph::{Graph, Kind, Node},
    methods::prelude::*,
};

/// The nodes that pruning keeps, with each one's influence and the effects of any ablation.
/// Tokens are in layer −1 and logits above the last, and `feature` is −1 for all but features.
fn figures(graph: &Graph, tokenizer: Option<&Tokenizer>) -> Result<Figures> {
    let kept = || graph.nodes().iter().enumerate().filter(|(_, node)| node.is_kept);
    let nodes = || kept().map(|(_, node)| node);
    let ablations = || kept().map(|(at, _)| graph.ablations().iter().find(|any| any.node == at));
    let layers = graph.model().dims().layers.cast_signed();
    let describe = |node: &Node| match node.kind {
        Kind::Token(token) => ("token", -1, token),
        Kind::Feature(any) => ("feature", any.layer.cast_signed(), graph.tokens()[node.position]),
        Kind::Error(layer) => ("error", layer.cast_signed(), graph.tokens()[node.position]),
        Kind::Logit(token) => ("logit", layers, token),
    };
    let index = |node: &Node| node.feature().map_or(-1, |any| any.index.cast_signed());
    (Figures::new().axis("node", nodes().map(|node| &*node.id)))
        .value("kind", nodes().map(|node| describe(node).0))?
        .value("layer", nodes().map(|node| describe(node).1))?
        .value("feature", nodes().map(index))?
        .value("position", nodes().map(|node| node.position))?
        .value("token", nodes().map(|node| text_of(tokenizer, describe(node).2)))?
        .value("activation", nodes().map(|node| node.activation))?
        .value("influence", nodes().map(|node| node.influence))?
        .value("predicted", ablations().map(|any| any.map(|any| any.predicted)))?
        .value("measured", ablations().map(|any| any.map(|any| any.measured)))
}

/// The graph's size and scores, and `count` each of its strongest paths and of its ablations.
pub fn summary(graph: &Graph, count: usize, tokenizer: Option<&Tokenizer>) -> Result<View> {
    let quoted = |token: u32| quoted(tokenizer, token);
    let name = |&node: &usize| match &graph.nodes()[node] {
        Node { kind: Kind::Token(token) | Kind::Logit(token), .. } => quoted(*token),
        other => other.id.clone(),
    };
    let logits = || (0..graph.nodes().len()).filter(|&node| graph.nodes()[node].is_logit());
    let answer = logits().next().map(|logit| name(&logit)).unwrap_or_default();
    let with_probability = |node| format!("{} {:.3}", name(&node), graph.nodes()[node].activation);
    let mut view = View::default();
    view.text(format!(
        "Explaining {}\n{}",
        logits().map(with_probability).collect::<Vec<_>>().join(", "),
        size_and_scores(graph)
    ));

    let paths = graph.strongest_paths(count).into_iter().map(|path| {
        let names: Vec<_> = path.nodes.iter().map(name).collect();
        [format!("{:.3}%", 100.0 * path.share), names.join(" → ")]
    });
    view.table(format!("Strongest paths to {answer}"), ["share", "path"], paths);

    let listed = &graph.ablations()[..count.min(graph.ablations().len())];
    let features = || listed.iter().filter_map(|ablation| graph.nodes()[ablation.node].feature());
    let promoted: Vec<_> = features().map(|feature| (feature.layer, feature.index)).collect();
    let promoted = graph.promoted(&promoted, 3)?;
    let rows = listed.iter().zip(features()).zip(promoted).map(|((ablation, feature), ends)| {
        let is_negative = graph.nodes()[ablation.node].activation < 0.0;
        let tokens = if is_negative { ends.bottom } else { ends.top };
        [
            feature.to_string(),
            quoted(graph.tokens()[feature.position]),
            format!("{:+.3}", ablation.predicted),
            format!("{:+.3}", ablation.measured),
            tokens.iter().map(|&(token, _)| quoted(token)).collect::<Vec<_>>().join(" "),
        ]
    });
    if !listed.is_empty() {
        let title = format!("Change in the logit of {answer} when a node is ablated");
        view.table(title, ["node", "at", "predicted", "measured", "promotes"], rows);
    }
    if let Some((correlation, by_rank)) = graph.correlation().zip(graph.rank_correlation()) {
        view.text(format!(
            "Over the {} most influential, predicted and measured have a correlation of {correlation:.2}, and by rank {by_rank:.2}.",
            graph.ablations().len()
        ));
    }
    view.add_figures(figures(graph, tokenizer)?);
    Ok(view)
}

fn size_and_scores(graph: &Graph) -> String {
    let features = || graph.nodes().iter().filter(|node| node.feature().is_some());
    let noun = if graph.transcoders().is_some() { "features" } else { "neurons" };
    let active = graph.active_features();
    let mut text = match features().count() {
        all if all == active => format!("All {active} active {noun} are nodes. "),
        some => format!(
            "The {some} most influential of {active} active {noun} are nodes, with a coverage of {:.3}.\n",
            graph.scores().coverage
        ),
    };
    let kept = features().filter(|node| node.is_kept).count();
    text += &format!("Pruning keeps {kept} of them, and {} links.", graph.links().len());
    if graph.transcoders().is_some() {
        let scores = graph.scores();
        text += &format!(
            "\nReplacement is {:.3}, and completeness {:.3}.",
            scores.replacement, scores.completeness
        );
    }
    text
}
