//! The run that a graph explains: its active features, its errors and its likeliest tokens.

use super::{basis::Basis, node::Feature, scaling, settings::Settings};
use crate::analysis::vectors::SameLength;
use crate::{
    Activations, Error, Example, Keep, Logits, Model, Reservation, Result, Run, Seed,
    SiteKind::{Final, MlpIn, Pattern},
    Trace,
    analysis::{sae::Active, tokens},
    kernels::Matrix,
    top_tokens,
};

/// An active feature's index and value, and about as much again for choosing among them.
pub(super) const ACTIVE_BYTES: usize = 2 * size_of::<(usize, f32)>();

pub(super) struct Prompt<'a> {
    pub basis: &'a Basis,
    /// The basis's model, under any scaled features.
    pub model: Model,
    pub trace: Trace,
    pub first_position: usize,
    /// By layer, then position. A transcoder's features are as its encoder gave them.
    pub active: Vec<Vec<Active>>,
    /// By layer, a row for each position. Neurons have none.
    pub errors: Vec<Activations>,
    pub logits: Vec<Logit>,
    /// The transcoders' features that the model has scaled, which their encoders know nothing of.
    scaled: &'a [(Feature, f32)],
    _memory: Reservation,
}

/// A token that the graph explains.
pub(super) struct Logit {
    pub token: u32,
    pub probability: f32,
    /// Its column of `W_U` less the mean column, since only differences between logits matter.
    direction: Vec<f32>,
    /// Likewise of the unembedding's bias.
    bias: f32,
}

impl<'a> Prompt<'a> {
    pub fn run(basis: &'a Basis, tokens: &[u32], settings: &'a Settings) -> Result<Self> {
        let first_position = settings.first_position_in(basis, tokens);
        let model = scaling::under_scaled(basis, tokens, &settings.scaled)?;
        let trace = model.record(Run::new(tokens), &keep(basis))?;

        let mut active = Vec::new();
        let mut bytes = 0;
        for layer in basis.layers() {
            let mut rows = basis.encode(&trace, layer)?;
            rows[..first_position].fill(Active::new());
            if !rows.iter().flatten().all(|(_, value)| value.is_finite()) {
                return Err(Error::NotFinite("a neuron".into()));
            }
            bytes += ACTIVE_BYTES * rows.iter().map(Vec::len).sum::<usize>();
            active.push(rows);
        }
        let errors = errors(basis, &trace, &active)?;
        bytes += errors.iter().map(|table| size_of_val(table.as_slice())).sum::<usize>();
        Ok(Self {
            logits: logits(&trace, &model, settings)?,
            _memory: model.reserve("the active features", bytes)?,
            scaled: if basis.transcoders.is_some() { &settings.scaled } else { &[] },
            basis,
            model,
            trace,
            first_position,
            active,
            errors,
        })
    }

    pub fn len(&self) -> usize {
        self.trace.tokens().len()
    }

    pub fn nodes_besides_features(&self) -> usize {
        self.len() + self.errors.len() * (self.len() - self.first_position) + self.logits.len()
    }

    /// A feature's activation in the model, given what [`active`](Self::active) has for it.
    pub fn activation(&self, feature: Feature, encoded: f32) -> f32 {
        let factors = self.scaled.iter().filter(|(scaled, _)| *scaled == feature);
        factors.fold(encoded, |activation, (_, factor)| activation * factor)
    }

    /// What a logit reads, through the final norm with its scale held.
    pub fn seed(&self, logit: &Logit) -> Result<Seed> {
        let last = self.len() - 1;
        let norm = self.model.final_norm();
        let stream = &self.trace.activations(Final.at(0))?[last];
        let scale = self.model.kernels().scale_of_norm(norm, stream)?;
        let mut direction: Vec<f32> = logit.direction.iter().map(|x| x * scale).collect();
        tokens::fold(Some(norm), &mut direction);
        Ok(Seed::new(Final.at(0), last, direction))
    }

    /// How far a logit lies above the mean logit, given the last row of the final stream.
    pub fn value(&self, logit: &Logit, stream: &[f32]) -> Result<f32> {
        let kernels = self.model.kernels();
        let mut normed = vec![0.0; stream.len()];
        kernels.normalize(self.model.final_norm(), stream, &mut normed)?;
        Ok(kernels.inner(&normed, &logit.direction) + logit.bias)
    }
}

/// What the prompt's trace keeps.
pub(super) fn keep(basis: &Basis) -> Keep {
    let patterns = basis.model.sites_of(Pattern);
    let of_features = basis.layers().flat_map(|layer| basis.sites(layer));
    let of_norms = basis.layers().map(|layer| MlpIn.at(layer));
    let outputs = basis.layers().map(|layer| basis.output.at(layer));
    Keep::for_resuming().and(patterns).and(of_features).and(of_norms).and(outputs)
}

/// What the transcoders miss of each MLP's output. In a layer without one, that is all of it.
fn errors(basis: &Basis, trace: &Trace, active: &[Vec<Active>]) -> Result<Vec<Activations>> {
    let Some(transcoders) = &basis.transcoders else { return Ok(Vec::new()) };
    let error_in = |layer| {
        let mut error = output_before_changes(basis, trace, layer)?;
        if let Some(transcoder) = transcoders.layer(layer) {
            let input = trace.activations(transcoder.input())?;
            let rebuilt = transcoders.reconstruct(layer, input, active)?;
            basis.model.kernels().add_times(error.as_mut_slice(), -1.0, rebuilt.as_slice());
        }
        Ok(error)
    };
    basis.layers().map(error_in).collect()
}

/// What an MLP computed. The trace has that only after any of the model's changes at the same site.
fn output_before_changes(basis: &Basis, trace: &Trace, layer: usize) -> Result<Activations> {
    let site = basis.output.at(layer);
    let model = trace.model();
    if model.changes().iter().all(|change| change.site() != site) {
        return trace.activations(site).cloned();
    }
    let mut earlier = model.interventions(&Example::new(trace.tokens()))?;
    earlier.retain(|change| change.site() != site);
    let run = Run::new(trace.tokens()).with_all(earlier).read(site).logits(Logits::None);
    Ok(basis.model.unchanged().run(run)?.reads()[0].clone())
}

/// The tokens to explain, from the likeliest down.
fn logits(trace: &Trace, model: &Model, settings: &Settings) -> Result<Vec<Logit>> {
    let kernels = model.kernels();
    let output = model.run(Run::resume(trace))?;
    let all = output.logits().as_slice();
    let log_sum = kernels.log_sum_exp(all);
    let probability = |token: u32| libm::exp(f64::from(all[token as usize]) - log_sum);

    let mut chosen = Vec::new();
    let mut held = 0.0;
    for (token, _) in top_tokens(all, settings.max_logits)? {
        chosen.push(token);
        held += probability(token);
        if held >= settings.probability {
            break;
        }
    }
    if !settings.logits.is_empty() {
        model.check_ids(&settings.logits)?;
        chosen.clone_from(&settings.logits);
        chosen.sort_by(|&a, &b| probability(b).total_cmp(&probability(a)).then(a.cmp(&b)));
        chosen.dedup();
    }

    let unembedding = model.unembedding();
    let uniform = vec![1.0 / all.len() as f32; all.len()];
    let mean = kernels.multiply(&Matrix::of_row(&uniform), unembedding.weights().transposed())?;
    let mut columns = unembedding.weights().gather_outputs(chosen.iter().map(|&id| id as usize))?;
    columns.for_each_row(|_, column| kernels.add_times(column, -1.0, &mean[0]));
    let bias = |token: u32| {
        unembedding.bias().map_or(0.0, |bias| bias[token as usize] - kernels.inner(bias, &uniform))
    };
    let logit = |(&token, column): (&u32, &[f32])| Logit {
        token,
        probability: probability(token) as f32,
        direction: column.to_vec(),
        bias: bias(token),
    };
    Ok(chosen.iter().zip(columns.iter()).map(logit).collect())
}
