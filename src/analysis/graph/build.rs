//! A graph, and the order of the work that builds it.

use super::{
    ablate::{self, Ablation},
    basis::Basis,
    choose,
    influence::{GraphScores, Weights},
    links::Sources,
    memory,
    node::{Link, Node},
    prompt::Prompt,
    settings::Settings,
};
use crate::{
    Model, Reservation, Result,
    analysis::{Progress, sae::Transcoders},
    error::ensure,
};

/// An attribution graph: all of it, what pruning keeps, and how it fared against ablations.
///
/// ```
/// use residuum::analysis::graph::{self, Settings};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let graph = graph::attribute(&model, &[5, 17, 42, 8], None, &Settings::default(), &|_, _| ())?;
/// for link in graph.links() {
///     assert_eq!(link.weight, graph.weight(link.source, link.target));
/// }
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Debug)]
pub struct Graph {
    pub(super) basis: Basis,
    pub(super) tokens: Vec<u32>,
    pub(super) node_threshold: f64,
    pub(super) nodes: Vec<Node>,
    pub(super) weights: Weights,
    pub(super) links: Vec<Link>,
    pub(super) scores: GraphScores,
    pub(super) active_features: usize,
    pub(super) ablations: Vec<Ablation>,
    pub(super) _memory: Reservation,
}

/// Explains the prediction after a prompt, which should come from [`with_first_token`](super::with_first_token).
/// Without `transcoders`, the features are the model's neurons.
///
/// If more features are active than [`Settings::max_features`], the most influential become nodes.
/// The model's [budget](Model::with_memory) changes no figure.
///
/// # Errors
/// If the prompt, the transcoders or a setting does not fit, or an activation is not finite. A budget
/// that is too small is refused before the work, with one that will do.
pub fn attribute(
    model: &Model,
    tokens: &[u32],
    transcoders: Option<&Transcoders>,
    settings: &Settings,
    progress: Progress,
) -> Result<Graph> {
    settings.check()?;
    let basis = Basis::new(model, transcoders)?;
    model.check_tokens(tokens)?;
    let first_position = settings.first_position_in(&basis, tokens);
    ensure!(
        first_position < tokens.len(),
        "a graph has features from position {first_position} on, and the prompt has only {} token(s)",
        tokens.len()
    );
    memory::check(&basis, tokens, settings)?;
    let prompt = Prompt::run(&basis, tokens, settings)?;
    let active_features = prompt.active.iter().flatten().map(Vec::len).sum();
    let count = settings.features_among(&basis, active_features);
    let bytes = memory::of_links(count + prompt.nodes_besides_features(), settings);
    let memory = model.reserve("the graph's links", bytes)?;

    let chosen;
    let mut coverage = 1.0;
    let features = if count < active_features {
        (chosen, coverage) = choose::most_influential(&prompt, count, progress)?;
        &chosen
    } else {
        &prompt.active
    };
    let sources = Sources::new(&prompt, features);
    let mut nodes = sources.nodes()?;
    let weights = Weights::compute(&sources, &nodes, progress)?;
    let scores = weights.rank(&mut nodes, coverage);
    let links = weights.prune(&mut nodes, settings);
    let ablations = ablate::verify(&prompt, &nodes, &weights, settings.ablations)?;
    drop(prompt);
    Ok(Graph {
        basis,
        tokens: tokens.to_vec(),
        node_threshold: settings.node_threshold,
        nodes,
        weights,
        links,
        scores,
        active_features,
        ablations,
        _memory: memory,
    })
}

impl Graph {
    /// The model that it explains.
    pub fn model(&self) -> &Model {
        &self.basis.model
    }

    /// The transcoders whose features its nodes are, unless they are neurons.
    pub fn transcoders(&self) -> Option<&Transcoders> {
        self.basis.transcoders.as_ref()
    }

    /// The share of the nodes' influence that pruning kept.
    pub fn node_threshold(&self) -> f64 {
        self.node_threshold
    }

    /// The places among the [`nodes`](Self::nodes) of those that pruning keeps, rising.
    pub fn kept(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&node| self.nodes[node].is_kept).collect()
    }

    /// The prompt.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Every node, pruned or not: the tokens, each layer's features and errors, and the logits from
    /// the likeliest down. Everything else names a node by its place here.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The place of the node that has an [`id`](Node::id), if there is one.
    pub fn find(&self, id: &str) -> Option<usize> {
        self.nodes.iter().position(|node| node.id == id)
    }

    /// The links that pruning keeps, by target and then by source.
    pub fn links(&self) -> &[Link] {
        &self.links
    }

    /// The weight of the link between any two nodes, pruned or not. It is 0 if there is none.
    pub fn weight(&self, source: usize, target: usize) -> f32 {
        self.weights.into_node(target).get(source).copied().unwrap_or(0.0)
    }

    /// How much of the model the graph explains.
    pub fn scores(&self) -> GraphScores {
        self.scores
    }

    /// How many features are active on the prompt, whether or not they became nodes.
    pub fn active_features(&self) -> usize {
        self.active_features
    }

    /// What a reader of the graph might wrongly assume.
    pub fn warnings(&self) -> Vec<String> {
        let layers = self.basis.layers().len();
        let lacking = self.basis.transcoders.as_ref().map_or(0, |set| layers - set.iter().count());
        let warning = || {
            format!(
                "{lacking} of {layers} layers have no transcoder, so their MLPs are error nodes"
            )
        };
        (lacking > 0).then(warning).into_iter().collect()
    }

    /// What ablating each of the most influential features does, most influential first.
    pub fn ablations(&self) -> &[Ablation] {
        &self.ablations
    }

    /// Pearson's correlation between the predicted and the measured effects, unless there are fewer
    /// than three or one side is constant.
    pub fn correlation(&self) -> Option<f64> {
        ablate::correlation(&self.ablations, |effects| effects)
    }

    /// Likewise Spearman's, which one large effect cannot make high.
    pub fn rank_correlation(&self) -> Option<f64> {
        ablate::correlation(&self.ablations, ablate::ranks)
    }
}
