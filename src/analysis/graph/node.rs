//! What a graph is made of.

use std::{fmt, str::FromStr};

use crate::{At, Error, Result, Site, SiteKind, Target, analysis::sae::Transcoders};

/// A neuron or a transcoder's feature, at one position. It prints and parses as its node's id.
///
/// ```
/// use residuum::analysis::graph::Feature;
///
/// let feature: Feature = "8_430_10".parse()?;
/// assert_eq!(feature, Feature { layer: 8, index: 430, position: 10 });
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Feature {
    /// The layer that it reads at.
    pub layer: usize,
    /// Which of that layer's neurons or features it is.
    pub index: usize,
    /// Where in the prompt it is active.
    pub position: usize,
}

impl Feature {
    fn at(self) -> At {
        At::index(self.position.try_into().unwrap_or(isize::MAX))
    }

    /// What multiplies this feature by a factor, if it is a neuron.
    pub fn scaled_neuron(self, factor: f32) -> Target {
        let neuron = Target::new(SiteKind::MlpPost.at(self.layer)).neuron(self.index);
        neuron.at(self.at()).scale(factor)
    }

    /// What adds `change` to this feature's activation, if it is one of some transcoders'.
    pub(super) fn shifted(self, transcoders: &Transcoders, change: f32) -> Result<Vec<Target>> {
        let steps = self.steps(transcoders, change)?.into_iter();
        Ok(steps.map(|(site, step)| Target::new(site).at(self.at()).steer(step)).collect())
    }

    /// The vector that such a change adds at each site where the feature writes.
    pub(super) fn steps(
        self,
        transcoders: &Transcoders,
        change: f32,
    ) -> Result<Vec<(Site, Vec<f32>)>> {
        let transcoder = transcoders.require(self.layer)?;
        let step = |layer| {
            let direction = transcoder.decoder_rows([self.index], layer)?;
            Ok((transcoders.output().at(layer), direction[0].iter().map(|x| x * change).collect()))
        };
        (self.layer..self.layer + transcoder.reach()).map(step).collect()
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{}_{}_{}", self.layer, self.index, self.position))
    }
}

impl FromStr for Feature {
    type Err = Error;

    fn from_str(id: &str) -> Result<Self> {
        let numbers: Option<Vec<usize>> = id.trim().split('_').map(|n| n.parse().ok()).collect();
        let Some(&[layer, index, position]) = numbers.as_deref() else {
            return Err(Error::Input(format!(
                "{id:?} is not a feature's node; expected its layer, index and position, as in 8_430_10"
            )));
        };
        Ok(Self { layer, index, position })
    }
}

/// What a [`Node`] stands for.
///
/// ```
/// use residuum::analysis::graph::{self, Kind, Settings};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let graph = graph::attribute(&model, &[5, 17, 42], None, &Settings::default(), &|_, _| ())?;
/// assert_eq!(graph.nodes()[1].kind, Kind::Token(17));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Kind {
    /// A token of the prompt. It writes its embedding, without that of its position.
    Token(u32),
    /// An active feature.
    Feature(Feature),
    /// What the transcoders miss of an MLP's output, in this layer.
    Error(usize),
    /// A token that may come next.
    Logit(u32),
}

/// A node of a [`Graph`](super::Graph).
///
/// ```
/// use residuum::analysis::graph::{self, Settings};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let graph = graph::attribute(&model, &[5, 17, 42], None, &Settings::default(), &|_, _| ())?;
/// let token = &graph.nodes()[2];
/// assert!(token.id == "E_42_2" && token.is_kept && token.influence > 0.0);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Node {
    /// Its name in the graph's file: `8_430_10`, `error_8_10`, `E_464_1`, or for a logit `13_6342_10`.
    pub id: String,
    /// What it stands for.
    pub kind: Kind,
    /// Its position in the prompt.
    pub position: usize,
    /// A feature's activation, or a logit's probability. It is 0 for the others.
    pub activation: f32,
    /// What the links into it add up to, with the constants and any features that were left out.
    /// For a feature that is its value before the activation function, and for a gated neuron its
    /// activation. For a logit it is how far that lies above the mean logit, before any soft cap.
    pub value: f32,
    /// The sum, over its paths to the logits, of the product of the links' shares along the path
    /// and the logit's probability. A link's share is of the absolute weight into its target.
    pub influence: f64,
    /// The share of all influence that this node and the more influential ones hold.
    pub running_share: f64,
    /// Whether pruning keeps it.
    pub is_kept: bool,
}

impl Node {
    pub(super) fn new(kind: Kind, position: usize, layers: usize) -> Self {
        let id = match kind {
            Kind::Token(token) => format!("E_{token}_{position}"),
            Kind::Feature(feature) => feature.to_string(),
            Kind::Error(layer) => format!("error_{layer}_{position}"),
            Kind::Logit(token) => format!("{}_{token}_{position}", layers + 1),
        };
        Self {
            id,
            kind,
            position,
            activation: 0.0,
            value: 0.0,
            influence: 0.0,
            running_share: 0.0,
            is_kept: false,
        }
    }

    /// The feature that it stands for, if it stands for one.
    pub fn feature(&self) -> Option<Feature> {
        if let Kind::Feature(feature) = self.kind { Some(feature) } else { None }
    }

    /// Whether it is one of the tokens that are explained.
    pub fn is_logit(&self) -> bool {
        matches!(self.kind, Kind::Logit(_))
    }

    pub(super) fn is_error(&self) -> bool {
        matches!(self.kind, Kind::Error(_))
    }

    pub(super) fn is_token(&self) -> bool {
        matches!(self.kind, Kind::Token(_))
    }

    /// Its probability if it is a logit, and otherwise 0: where all influence starts.
    pub(super) fn probability(&self) -> f64 {
        if self.is_logit() { self.activation.into() } else { 0.0 }
    }
}

/// What one node adds to the value of a later one.
///
/// ```
/// use residuum::analysis::graph::{self, Settings};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let graph = graph::attribute(&model, &[5, 17, 42], None, &Settings::default(), &|_, _| ())?;
/// assert!(graph.links().iter().all(|link| link.source < link.target));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Link {
    /// The place among the graph's nodes of the one that writes.
    pub source: usize,
    /// That of the one that reads.
    pub target: usize,
    /// What the source writes, carried through the frozen attention, times what the target reads.
    pub weight: f32,
}
