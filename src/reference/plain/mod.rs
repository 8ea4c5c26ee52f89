//! The plain model: `f64`, unfused, a head at a time. It is written to be checked by eye, and so it
//! spells a layer out again, on purpose.

mod attention;
mod mlp;
mod recurrence;

use std::{collections::BTreeMap, ops::Range};

pub use attention::pattern;

use super::{
    point::Point,
    table::{Table, add, combine, product},
};
use crate::{
    Model, Result, Site,
    SiteKind::*,
    kernels::{Activation, Norm, Weights},
    model::Linear,
};

/// Runs the plain model and returns every position's logits.
///
/// `hook` is called at each of [`Model::all_sites`] in order, and may read or change the rows.
///
/// # Errors
/// If the prompt is empty, longer than the context, or holds an id past the vocabulary.
pub fn forward(
    model: &Model,
    tokens: &[u32],
    mut hook: impl FnMut(Site, &mut [&mut [f64]]),
) -> Result<Table> {
    model.check_tokens(tokens)?;
    let visit = &mut |point: Point, mut table: Table| {
        if let Some(site) = point.site().filter(|&site| model.has_site(site)) {
            hook(site, &mut table.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>());
        }
        table
    };
    let past = &mut Past::new(tokens);
    let mut stream = embed(model, 0..tokens.len(), past, visit);
    for index in 0..model.dims().layers {
        stream = layer(model, index, 0, stream, past, visit);
    }
    Ok(unembed(model, stream, visit))
}

/// Lets the caller read or change a table. Sites that the model lacks are visited too.
pub(super) type Visit<'a> = &'a mut dyn FnMut(Point, Table) -> Table;

/// What a layer reads beside the stream at the positions that are being computed: earlier positions, so
/// that a long prompt can go through it in parts, and what earlier layers have left for it.
#[derive(Clone, Default)]
pub(super) struct Past {
    /// The whole prompt.
    tokens: Vec<u32>,
    /// Its usual embeddings, in a model that has others for each layer.
    embeddings: Table,
    /// The keys and values of the current layer, and of those that lend theirs.
    keys_and_values: BTreeMap<usize, [Table; 2]>,
    recurrence: recurrence::Memory,
}

impl Past {
    pub fn new(tokens: &[u32]) -> Self {
        Self { tokens: tokens.into(), ..Self::default() }
    }
}

/// The stream before the first layer, at some positions.
pub(super) fn embed(
    model: &Model,
    positions: Range<usize>,
    past: &mut Past,
    visit: Visit,
) -> Table {
    let (tokens, first) = (&past.tokens[positions.clone()], positions.start);
    let embedding = |table: &Linear, index: usize, scale: f64| {
        table.weights().column(index).map(|weight| f64::from(weight) * scale).collect()
    };
    let embeddings = tokens
        .iter()
        .map(|&token| embedding(model.embedding(), token as usize, model.embedding_scale()));
    let stream = visit(Embed.at(0).into(), embeddings.collect());
    if model.dims().d_ple > 0 {
        past.embeddings.splice(first.., stream.clone());
    }
    let Some(table) = model.position_embedding() else { return stream };
    let embeddings = positions.map(|position| embedding(table, position, 1.0));
    add(stream, &visit(PosEmbed.at(0).into(), embeddings.collect()))
}

/// The stream after a layer, at the positions from `first` on.
pub(super) fn layer(
    model: &Model,
    layer: usize,
    first: usize,
    stream: Table,
    past: &mut Past,
    visit: Visit,
) -> Table {
    let block = &model.blocks()[layer];
    if first == 0 {
        let later = &model.blocks()[layer..];
        let is_lent = |owner| later.iter().any(|block| block.attention.lender == Some(owner));
        past.keys_and_values.retain(|&owner, _| owner < layer && is_lent(owner));
        past.recurrence = Default::default();
    }
    let input = visit(ResidPre.at(layer).into(), stream);
    let stream = add(attention::attention(model, layer, first, &input, past, visit), &input);
    let mut stream = visit(ResidMid.at(layer).into(), stream);
    if let Some(weights) = block.mlp() {
        let mlp_input = if block.is_parallel() { input } else { stream.clone() };
        stream = add(stream, &mlp::mlp(layer, weights, mlp_input, visit));
    }
    if let Some(weights) = &block.ple {
        stream = visit(ResidLate.at(layer).into(), stream);
        let own = first..first + stream.len();
        let prompt = (&past.tokens[own.clone()], &past.embeddings[own]);
        let added = mlp::per_layer_embedding(layer, weights, stream.clone(), prompt, visit);
        stream = add(stream, &added);
    }
    stream.iter_mut().flatten().for_each(|x| *x *= f64::from(block.scale()));
    visit(ResidPost.at(layer).into(), stream)
}

/// The logits, from the stream after the last layer.
pub(super) fn unembed(model: &Model, stream: Table, visit: Visit) -> Table {
    let stream = visit(Final.at(0).into(), stream);
    let normed = visit(Point::FinalNormed, normalize(Some(model.final_norm()), stream));
    let mut logits = linear(model.unembedding(), &normed);
    logits.iter_mut().flatten().for_each(|x| *x = soft_cap(model.logit_cap(), *x));
    visit(Point::Logits, logits)
}

/// If every value is minus infinity, the result is zeros. A sink takes its share, and is dropped.
fn softmax(values: &mut [f64], sink: Option<f64>) {
    if values.iter().all(|&x| x == f64::NEG_INFINITY) {
        return values.fill(0.0);
    }
    let top = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    values.iter_mut().for_each(|x| *x = libm::exp(*x - top));
    let total = values.iter().sum::<f64>() + sink.map_or(0.0, |sink| libm::exp(sink - top));
    values.iter_mut().for_each(|x| *x /= total);
}

fn soft_cap(cap: Option<f64>, x: f64) -> f64 {
    cap.map_or(x, |cap| cap * libm::tanh(x / cap))
}

fn normalize(norm: Option<&Norm>, table: Table) -> Table {
    apply_gain(norm, to_unit_variance(norm, table))
}

fn to_unit_variance(norm: Option<&Norm>, mut table: Table) -> Table {
    let Some(norm) = norm else { return table };
    // A norm that is narrower than a row takes each head on its own.
    for x in table.iter_mut().flat_map(|row| row.chunks_mut(norm.gain.len())) {
        let width = x.len() as f64;
        let mean = if norm.centred { x.iter().sum::<f64>() / width } else { 0.0 };
        let deviation =
            (x.iter().map(|x| (x - mean) * (x - mean)).sum::<f64>() / width + norm.epsilon).sqrt();
        x.iter_mut().for_each(|x| *x = (*x - mean) / deviation);
    }
    table
}

fn apply_gain(norm: Option<&Norm>, mut table: Table) -> Table {
    let Some(norm) = norm else { return table };
    for row in table.iter_mut().flat_map(|row| row.chunks_mut(norm.gain.len())) {
        for ((x, &gain), &bias) in row.iter_mut().zip(&norm.gain).zip(&norm.bias) {
            *x = *x * f64::from(gain) + f64::from(bias);
        }
    }
    table
}

fn activate(activation: Activation, x: f64) -> f64 {
    use std::f64::consts::{FRAC_2_PI, SQRT_2};
    match activation {
        Activation::Relu => {
            if x < 0.0 {
                0.0
            } else {
                x
            }
        }
        Activation::Gelu => 0.5 * x * libm::erfc(-x / SQRT_2),
        Activation::GeluTanh => {
            0.5 * x * (1.0 + libm::tanh(FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)))
        }
        Activation::Silu => x / (1.0 + libm::exp(-x)),
        Activation::Tanh => libm::tanh(x),
        Activation::Sigmoid => 1.0 / (1.0 + libm::exp(-x)),
    }
}

/// `activation(pre) ⊙ other`.
fn gated(activation: Activation, pre: Table, other: &Table) -> Table {
    combine(pre, other, |pre, other| activate(activation, pre) * other)
}

fn linear(layer: &Linear, rows: &[impl AsRef<[f64]>]) -> Table {
    let rows = Vec::from_iter(rows.iter().map(AsRef::as_ref));
    add(times(&rows, layer.weights()), &vec![&bias(layer); rows.len()])
}

fn times(rows: &[&[f64]], weights: Weights) -> Table {
    product(rows, weights.shape().outputs, |output| weights.column(output).map(f64::from))
}

fn bias(layer: &Linear) -> Vec<f64> {
    (0..layer.shape.outputs)
        .map(|output| layer.bias.as_ref().map_or(0.0, |bias| bias[output].into()))
        .collect()
}
