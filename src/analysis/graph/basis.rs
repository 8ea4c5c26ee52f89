//! What a graph's features are: the model's neurons, or those of some transcoders.

use std::ops::Range;

use super::node::Feature;
use crate::analysis::vectors::SameLength;
use crate::{
    Intervention, Model, Result, Seed, Site,
    SiteKind::{self, *},
    Trace,
    analysis::{
        sae::{Active, Transcoder, Transcoders},
        tokens,
    },
    kernels::Matrix,
};

#[derive(Clone, Debug)]
pub(super) struct Basis {
    pub model: Model,
    pub transcoders: Option<Transcoders>,
    /// Where features write. It is the site whose values the graph holds constant.
    pub output: SiteKind,
}

impl Basis {
    pub fn new(model: &Model, transcoders: Option<&Transcoders>) -> Result<Self> {
        let output = match transcoders {
            Some(transcoders) => transcoders.check_fit(model).map(|()| transcoders.output())?,
            None if model.has_site(SiteKind::MlpParts.at(0)) => {
                let problem =
                    "an MLP with norms among its experts has no graph of neurons; give transcoders";
                return Err(crate::Error::Input(problem.into()));
            }
            None if model.has_site(MlpRaw.at(0)) => MlpRaw,
            None => MlpOut,
        };
        Ok(Self { model: model.clone(), transcoders: transcoders.cloned(), output })
    }

    /// The layers that have an MLP: all of them, or none.
    pub fn layers(&self) -> Range<usize> {
        0..if self.model.has_site(MlpOut.at(0)) { self.model.dims().layers } else { 0 }
    }

    pub fn transcoder(&self, layer: usize) -> Option<&Transcoder> {
        self.transcoders.as_ref()?.layer(layer)
    }

    /// The number of a layer's features, active or not.
    pub fn width(&self, layer: usize) -> usize {
        match &self.transcoders {
            Some(_) => self.transcoder(layer).map_or(0, Transcoder::features),
            None => self.model.dims().of_layer(layer).d_mlp,
        }
    }

    /// The sites of a layer that its features are read off.
    pub fn sites(&self, layer: usize) -> Vec<Site> {
        let mut sites = match &self.transcoders {
            Some(_) => self.transcoder(layer).map(Transcoder::input).into_iter().collect(),
            None => [MlpPre, MlpLinear, MlpPost].map(|kind| kind.at(layer)).to_vec(),
        };
        sites.retain(|&site| self.model.has_site(site));
        sites
    }

    /// A layer's active features at each position.
    pub fn encode(&self, trace: &Trace, layer: usize) -> Result<Vec<Active>> {
        if self.transcoders.is_none() {
            let not_zero = |row: &[f32]| {
                row.iter().copied().enumerate().filter(|&(_, value)| value != 0.0).collect()
            };
            return Ok(trace.activations(MlpPost.at(layer))?.rows().map(not_zero).collect());
        }
        match self.transcoder(layer) {
            Some(transcoder) => transcoder.encode(trace.activations(transcoder.input())?),
            None => Ok(vec![Active::new(); trace.tokens().len()]),
        }
    }

    /// The layers at which the features of a layer write.
    pub fn written_layers(&self, layer: usize) -> Range<usize> {
        layer..layer + self.transcoder(layer).map_or(1, Transcoder::reach)
    }

    /// A row for each of some features of a layer: what one unit of it writes at the layer `at`.
    pub fn directions(
        &self,
        layer: usize,
        indices: impl IntoIterator<Item = usize>,
        at: usize,
    ) -> Result<Matrix> {
        match &self.transcoders {
            Some(transcoders) => transcoders.require(layer)?.decoder_rows(indices, at),
            None => self.model.mlp(layer)?.values(indices),
        }
    }

    /// Likewise what it adds to the stream in all, apart from the scale of any norm after an MLP.
    pub fn directions_in_stream(&self, layer: usize, indices: &[usize]) -> Result<Matrix> {
        let mut sum = Matrix::zeros(indices.len(), self.model.dims().d_model);
        for at in self.written_layers(layer) {
            let norm = self.model.mlp(at)?.norm_after().filter(|_| self.output == MlpRaw);
            let directions = self.directions(layer, indices.iter().copied(), at)?;
            sum.add_matrix(&tokens::through_norm(norm, directions))?;
        }
        Ok(sum)
    }

    /// What a feature reads, as the start of a backward pass.
    pub fn seed(&self, trace: &Trace, feature: Feature) -> Result<Seed> {
        let Feature { layer, index, position } = feature;
        if let Some(transcoder) = self.transcoder(layer) {
            let direction = transcoder.encoder_rows([index])?.to_vec();
            return Ok(Seed::new(transcoder.input(), position, direction));
        }
        let mlp = self.model.mlp(layer)?;
        let key = mlp.keys([index])?;
        let Some(linear_key) = mlp.linear_keys([index])? else {
            return Ok(Seed::new(MlpNormed.at(layer), position, key.to_vec()));
        };
        // A gated neuron is the product of its two projections and of a factor that is held: the
        // sigmoid in SiLU, and an expert's weight. Each projection is credited with half of that
        // product, which is the half rule of Arora et al. 2026.
        let value_at =
            |kind: SiteKind| trace.activations(kind.at(layer)).map(|t| t[position][index]);
        let half = value_at(MlpPost)? / 2.0;
        let mut direction = vec![0.0; key.columns()];
        let linear = value_at(MlpLinear)? + mlp.linear_offset();
        for (projection, key) in [(value_at(MlpPre)?, &key), (linear, &linear_key)] {
            if projection != 0.0 {
                self.model.kernels().add_times(&mut direction, half / projection, &key[0]);
            }
        }
        Ok(Seed::new(MlpNormed.at(layer), position, direction))
    }

    /// What the links into a feature add up to, with the constants. `encoded` is its activation as
    /// [`encode`](Self::encode) gave it.
    pub fn value(&self, trace: &Trace, feature: Feature, encoded: f32) -> Result<f32> {
        let Feature { layer, index, position } = feature;
        if self.transcoders.is_some() || self.model.has_site(MlpLinear.at(layer)) {
            return Ok(encoded);
        }
        Ok(trace.activations(MlpPre.at(layer))?[position][index])
    }

    /// What removes a feature from the model, given its activation. The error stays as it is.
    pub fn ablation(
        &self,
        feature: Feature,
        activation: f32,
    ) -> Result<Vec<Intervention<'static>>> {
        let position = [feature.position.cast_signed()];
        let Some(transcoders) = &self.transcoders else {
            let neuron = Intervention::zero(MlpPost.at(feature.layer)).neuron(feature.index);
            return Ok(vec![neuron.at(position)]);
        };
        let steps = feature.steps(transcoders, -activation)?.into_iter();
        Ok(steps.map(|(site, step)| Intervention::add(site, step).at(position)).collect())
    }
}
