//! MLPs as key-value memories (Geva et al. 2021).
//!
//! A neuron is given as its layer and its index. Its *key* is what makes it fire, and its *value*
//! the vector that it then adds to the stream. For one prompt's neurons, see
//! [`Detail::Neurons`](super::Detail::Neurons).

use rayon::prelude::*;

use super::{Extremes, Share, Triggers, tokens};
use crate::{
    Corpus, Model, Result, Site, SiteKind, error::ensure, kernels::Matrix, limits, random::Random,
    top_tokens,
};

/// A layer and a neuron in it.
///
/// ```
/// use residuum::analysis::neurons::{self, Neuron};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let neuron: Neuron = (1, 7);
/// assert_eq!(neurons::value(&model, neuron)?.len(), model.dims().d_model);
/// # Ok::<(), residuum::Error>(())
/// ```
pub type Neuron = (usize, usize);

/// The memory of one context: its tokens, and the neuron's activation on each.
const CONTEXT_BYTES: usize = 320;

fn check(model: &Model, (layer, neuron): Neuron) -> Result<()> {
    model.check_neuron(SiteKind::MlpPost.at(layer), neuron)
}

/// A row for each of some neurons of a layer: what its value adds to each logit.
fn promoted_by(
    model: &Model,
    layer: usize,
    neurons: impl IntoIterator<Item = usize>,
) -> Result<Matrix> {
    let mlp = model.mlp(layer)?;
    let mut values = tokens::through_norm(mlp.norm_after(), mlp.values(neurons)?);
    let carried = model.carried(layer..) as f32;
    values.for_each_row(|_, row| row.iter_mut().for_each(|x| *x *= carried));
    tokens::promoted(model, values)
}

/// A neuron's value vector.
///
/// # Errors
/// If the model has no such neuron.
pub fn value(model: &Model, neuron: Neuron) -> Result<Vec<f32>> {
    check(model, neuron)?;
    Ok(model.mlp(neuron.0)?.values([neuron.1])?.to_vec())
}

/// The tokens that a neuron's value promotes and suppresses, `count` of each, through the final
/// norm's centring and gain.
///
/// # Errors
/// If the model has no such neuron, or its weights are not finite.
pub fn promotes(model: &Model, neuron: Neuron, count: usize) -> Result<Extremes> {
    check(model, neuron)?;
    Extremes::of(&promoted_by(model, neuron.0, [neuron.1])?[0], count)
}

/// The `count` neurons whose values promote a token most, with the figures of [`promotes`].
///
/// # Errors
/// If the token is past the vocabulary, or the weights are not finite.
pub fn promoting(model: &Model, token: u32, count: usize) -> Result<Vec<(Neuron, f32)>> {
    model.check_ids(&[token])?;
    let dims = model.dims();
    let kernels = model.kernels();
    // Each neuron has a score, and a place in the ranking.
    let values = dims.vocab + 4 * dims.layers * dims.d_mlp;
    let _scores = model.reserve("scoring every neuron", values * size_of::<f32>())?;
    // The direction in the stream that raises this token's logit above the mean of all logits.
    let mut centred_token = vec![-1.0 / dims.vocab as f32; dims.vocab];
    centred_token[token as usize] += 1.0;
    let unembedding = model.unembedding().weights().transposed();
    let mut readout = kernels.multiply(&Matrix::of_row(&centred_token), unembedding)?;
    tokens::fold(Some(model.final_norm()), &mut readout[0]);

    let (mut scores, mut starts) = (Vec::new(), Vec::new());
    for layer in 0..dims.layers {
        starts.push(scores.len());
        let mlp = model.mlp(layer)?;
        let mut readout = readout.clone();
        tokens::fold(mlp.norm_after(), &mut readout[0]);
        let carried = model.carried(layer..) as f32;
        scores.extend(mlp.dots_with_values(kernels, &readout)?[0].iter().map(|dot| dot * carried));
    }
    let neuron_of = |index: u32| {
        let layer = starts.partition_point(|&start| start <= index as usize) - 1;
        (layer, index as usize - starts[layer])
    };
    let top = top_tokens(&scores, count)?;
    Ok(top.into_iter().map(|(index, score)| (neuron_of(index), score)).collect())
}

/// The `count` contexts that trigger each of some neurons most, from one pass over a corpus that
/// stops at the deepest of them.
///
/// # Errors
/// As for [`Model::collect`], and if a neuron does not exist or an activation is not finite.
pub fn triggers(
    model: &Model,
    corpus: &dyn Corpus,
    neurons: &[Neuron],
    count: usize,
) -> Result<Vec<Triggers>> {
    neurons.iter().try_for_each(|&neuron| check(model, neuron))?;
    limits::check("the number of contexts", neurons.len().saturating_mul(count), limits::CONTEXTS)?;
    // The first pass is refused if it does not fit beside them.
    let _contexts = model.count_memory(neurons.len() * count * CONTEXT_BYTES);
    let mut layers: Vec<usize> = neurons.iter().map(|neuron| neuron.0).collect();
    layers.sort_unstable();
    layers.dedup();
    let sites: Vec<Site> = layers.iter().map(|&layer| SiteKind::MlpPost.at(layer)).collect();
    let mut triggers = vec![Triggers::default(); neurons.len()];
    model.collect(corpus, &sites, |tokens, tables| {
        triggers.par_iter_mut().zip(neurons).try_for_each(|(triggers, &(layer, neuron))| {
            let table = &tables[layers.partition_point(|&other| other < layer)];
            let activations: Vec<_> = table.rows().map(|row| row[neuron]).collect();
            triggers.see(tokens, &activations, count)
        })
    })?;
    Ok(triggers)
}

/// For each layer, how often a value's top token is the token that follows one of its key's `count`
/// top triggers, over a seeded sample of `sample` neurons in each.
///
/// # Errors
/// As for [`triggers`], and if no trigger has a token after it.
pub fn agreement(
    model: &Model,
    corpus: &dyn Corpus,
    sample: usize,
    count: usize,
    seed: u64,
) -> Result<Vec<Share>> {
    ensure!(sample > 0 && count > 0, "agreement needs at least one neuron and one trigger");
    let dims = model.dims();
    let sample = dims.each_layer().map(|dims| dims.d_mlp).fold(sample, usize::min);
    let mut random = Random::new(seed);
    let mut neurons = Vec::new();
    for layer in 0..dims.layers {
        model.mlp(layer)?;
        let chosen = random.choose(dims.of_layer(layer).d_mlp, sample);
        neurons.extend(chosen.into_iter().map(|index| (layer, index)));
    }
    let triggers = triggers(model, corpus, &neurons, count)?;
    let layers = neurons.chunks(sample.max(1)).zip(triggers.chunks(sample.max(1)));
    layers.map(|(neurons, triggers)| agreement_in_layer(model, neurons, triggers)).collect()
}

fn agreement_in_layer(model: &Model, neurons: &[Neuron], triggers: &[Triggers]) -> Result<Share> {
    let mut by_neuron = Vec::new();
    let at_a_time = tokens::logit_rows(model);
    for (neurons, triggers) in neurons.chunks(at_a_time).zip(triggers.chunks(at_a_time)) {
        let (layer, _) = neurons[0];
        let logits = promoted_by(model, layer, neurons.iter().map(|&(_, index)| index))?;
        for (logits, triggers) in logits.iter().zip(triggers) {
            let (promoted, _) = top_tokens(logits, 1)?[0];
            let contexts = triggers.contexts.iter();
            let next = contexts.filter_map(|context| context.tokens.get(context.peak + 1));
            by_neuron.push(next.map(|&next| next == promoted).collect());
        }
    }
    let share = Share::of(&by_neuron);
    ensure!(!share.mean.is_nan(), "no trigger has a token after it; give a longer corpus");
    Ok(share)
}
