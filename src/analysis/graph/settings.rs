//! What is asked of a graph.

use super::{basis::Basis, node::Feature};
use crate::{Corpus, Result, error::ensure, limits, macros::builder_methods};

/// All neurons are active, so only the most influential can be nodes.
const USUAL_NEURONS: usize = 1000;
/// This is enough for every active feature of most prompts.
const USUAL_FEATURES: usize = 16_384;
/// The contexts that are found for each feature.
pub(super) const CONTEXTS: usize = 5;
/// `<bos><start_of_turn>user\n` in the vocabulary of Gemma 3.
const GEMMA_3_OPENING: [u32; 4] = [2, 105, 2364, 107];

/// How a graph is built and pruned. The defaults are circuit-tracer's.
///
/// ```
/// use residuum::analysis::graph::Settings;
///
/// let settings = Settings::default().max_features(200).node_threshold(0.5);
/// assert_eq!(settings.link_threshold, 0.98);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The most features that become nodes: by default 1,000 neurons, or 16,384 of transcoders'.
    pub max_features: Option<usize>,
    /// The likeliest tokens are explained, until they hold this probability.
    pub probability: f64,
    /// At most so many of them are.
    pub max_logits: usize,
    /// If there are any, these tokens are explained in place of the likeliest.
    pub logits: Vec<u32>,
    /// The share of the nodes' influence that pruning keeps.
    pub node_threshold: f64,
    /// The share of the links' influence that pruning keeps.
    pub link_threshold: f64,
    /// How many of the most influential features are ablated in the model.
    pub ablations: usize,
    /// The positions before this one have no features and no errors. A model treats its first token
    /// unlike any other, and transcoders are not trained there. So by default it is 1, but 4 for
    /// transcoders on a chat with Gemma 3, whose first four tokens are always the same.
    pub first_position: Option<usize>,
    /// Features whose activations are multiplied by a factor, in the model and so in the graph.
    pub scaled: Vec<(Feature, f32)>,
    /// The longest sequence of the corpus in which contexts will be found.
    pub(super) corpus_len: Option<usize>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_features: None,
            probability: 0.95,
            max_logits: 10,
            logits: Vec::new(),
            node_threshold: 0.8,
            link_threshold: 0.98,
            ablations: 32,
            first_position: None,
            scaled: Vec::new(),
            corpus_len: None,
        }
    }
}

impl Settings {
    builder_methods!(
        max_features: usize,
        probability: f64,
        max_logits: usize,
        logits: Vec<u32>,
        node_threshold: f64,
        link_threshold: f64,
        ablations: usize,
        first_position: usize,
        scaled: Vec<(Feature, f32)>,
    );

    /// Says that [`Graph::triggers`](super::Graph::triggers) will read this corpus, if there is one. A
    /// budget that is too small for that is then refused before the graph is built.
    ///
    /// # Errors
    /// If the corpus is unreadable.
    pub fn with_room_for(mut self, corpus: Option<&dyn Corpus>) -> Result<Self> {
        for sequence in corpus.into_iter().flat_map(Corpus::sequences) {
            self.corpus_len = self.corpus_len.max(Some(sequence?.len()));
        }
        Ok(self)
    }

    /// How many of so many active features become nodes.
    pub(super) fn features_among(&self, basis: &Basis, active: usize) -> usize {
        let usual = if basis.transcoders.is_some() { USUAL_FEATURES } else { USUAL_NEURONS };
        self.max_features.unwrap_or(usual).min(active)
    }

    pub(super) fn first_position_in(&self, basis: &Basis, tokens: &[u32]) -> usize {
        let skips_opening = basis.transcoders.is_some() && tokens.starts_with(&GEMMA_3_OPENING);
        self.first_position.unwrap_or(if skips_opening { GEMMA_3_OPENING.len() } else { 1 })
    }

    pub(super) fn check(&self) -> Result<()> {
        let shares = [
            ("probability", self.probability),
            ("node threshold", self.node_threshold),
            ("link threshold", self.link_threshold),
        ];
        for (name, share) in shares {
            ensure!((0.0..=1.0).contains(&share), "the {name} must be from 0 to 1, not {share}");
        }
        ensure!(self.max_logits > 0, "a graph needs at least one logit");
        let nodes = [("features", self.max_features.unwrap_or(0)), ("logits", self.max_logits)];
        for (what, count) in nodes.into_iter().chain([("logits", self.logits.len())]) {
            limits::check(format_args!("the number of {what} in a graph"), count, limits::NODES)?;
        }
        Ok(())
    }
}
