//! The site `feature`, whose parts are the nodes of an attribution graph.

use std::path::PathBuf;

use crate::{
    Error, Model, Result, Target,
    analysis::{
        graph::{self, Feature},
        sae::Transcoders,
    },
};

#[derive(Clone, Debug)]
pub(super) struct Features {
    pub nodes: Vec<Feature>,
    /// Without them the nodes are neurons.
    pub transcoders: Option<PathBuf>,
    /// A transcoder's feature is no part of the model. It is scaled by adding a multiple of its
    /// decoder's rows, which takes knowing how active it is on the graph's prompt.
    pub prompt: Option<Vec<u32>>,
}

impl Features {
    pub fn parse(nodes: &str, transcoders: Option<&str>) -> Result<Self> {
        Ok(Self {
            nodes: nodes.split(',').map(str::parse).collect::<Result<_>>()?,
            transcoders: transcoders.map(PathBuf::from),
            prompt: None,
        })
    }

    pub fn targets_by_factor(&self, model: &Model, factors: &[f32]) -> Result<Vec<Vec<Target>>> {
        let model = model.unchanged();
        let Some(name) = &self.transcoders else {
            let targets_at = |&factor: &f32| {
                let targets = self.nodes.iter().map(|node| node.scaled_neuron(factor));
                // This refuses a neuron that the model lacks here, where the instruction can be named.
                Ok(model.under(targets)?.changes().to_vec())
            };
            return factors.iter().map(targets_at).collect();
        };
        let problem = "a transcoder's feature is scaled on one prompt, that of its graph";
        let prompt = self.prompt.as_ref().ok_or_else(|| Error::Input(problem.into()))?;
        let transcoders = Transcoders::load(name, &model, |_, _, _| ())?;
        let targets_at = |&factor: &f32| {
            let scaled: Vec<_> = self.nodes.iter().map(|&node| (node, factor)).collect();
            Ok(graph::scale(&model, prompt, Some(&transcoders), &scaled)?.changes().to_vec())
        };
        factors.iter().map(targets_at).collect()
    }
}
