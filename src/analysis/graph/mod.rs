//! Attribution graphs: which features, at which tokens, lead to one prediction (Ameisen et al. 2025).
//!
//! Hold every attention pattern, every norm's scale and every MLP's output at its value on one
//! prompt. What is left is linear, so each node's value is a sum of what earlier nodes write. A
//! *link* is one term of that sum. The features are those of some [`Transcoders`], or else the
//! model's own neurons (Arora et al. 2026).
//!
//! ```
//! use residuum::analysis::graph::{self, Kind, Settings};
//!
//! # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
//! let graph = graph::attribute(&model, &[5, 17, 42, 8], None, &Settings::default(), &|_, _| ())?;
//! for ablation in graph.ablations() {
//!     let node = &graph.nodes()[ablation.node];
//!     assert!(matches!(node.kind, Kind::Feature(_)));
//!     println!("{}: {} predicted, {} measured", node.id, ablation.predicted, ablation.measured);
//! }
//! # Ok::<(), residuum::Error>(())
//! ```

// The files, in the order of the work:
//
//   settings, node  what is asked, and what the graph is made of
//   start           the special token that a prompt begins with
//   memory          what all the work will take
//   basis           what a feature is: a neuron, or a transcoder's
//   prompt          the run, its active features and its errors
//   links           the links into some targets, from the engine's backward pass
//   choose          the most influential features, where not all can be nodes
//   influence       influence, the two scores, and pruning
//   ablate          what the graph predicts, beside what the model does
//   paths           the strongest paths
//   file, page, view   the field's JSON, the page, and the summary
mod ablate;
mod basis;
mod choose;
mod file;
mod influence;
mod links;
mod memory;
mod node;
mod page;
mod paths;
mod prompt;
mod settings;
mod start;
mod view;

pub use ablate::{Ablation, scale};
pub use file::GraphFile;
pub use node::{Feature, Kind, Link, Node};
pub use page::GraphPage;
pub use paths::Path;
pub use settings::Settings;
pub use start::{prompt_options, with_first_token};

use self::{basis::Basis, influence::Weights, links::Sources, prompt::Prompt};
use super::{Progress, sae::Transcoders};
use crate::{Model, Reservation, Result, error::ensure};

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
    basis: Basis,
    tokens: Vec<u32>,
    node_threshold: f64,
    nodes: Vec<Node>,
    weights: Weights,
    links: Vec<Link>,
    scores: Scores,
    active_features: usize,
    ablations: Vec<Ablation>,
    _memory: Reservation,
}

/// How much of the model a graph explains, before pruning.
///
/// ```
/// use residuum::analysis::graph::{self, Settings};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// // Neurons leave no error.
/// let graph = graph::attribute(&model, &[5, 17, 42], None, &Settings::default(), &|_, _| ())?;
/// assert_eq!(graph.scores().replacement, 1.0);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Scores {
    /// The tokens' influence, over that of tokens and errors together.
    pub replacement: f64,
    /// The share of a node's incoming weight that is not from errors, averaged by influence.
    pub completeness: f64,
    /// The share of the logits' incoming weight that is from nodes, and not from active features
    /// that were left out. The other two scores do not count those.
    pub coverage: f64,
}

/// Explains the prediction after a prompt, which should come from [`with_first_token`].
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
    pub fn scores(&self) -> Scores {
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
