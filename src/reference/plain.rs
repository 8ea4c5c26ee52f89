//! The plain model: `f64`, unfused, a head at a time. It is written to be checked by eye.

use rayon::prelude::*;

use crate::{
    Model, Result, Site,
    SiteKind::*,
    kernels::{Activation, Norm, Weights},
    model::{Block, Linear, Positions},
};

/// A row of values for each position, laid out as in [`Activations`](crate::Activations).
pub type Table = Vec<Vec<f64>>;

/// Runs the plain model and returns every position's logits.
///
/// `hook` is called at each of [`Model::sites`] in order, and may read or change the rows.
///
/// # Errors
/// If the prompt is empty, longer than the context, or holds an id past the vocabulary.
pub fn forward(
    model: &Model,
    tokens: &[u32],
    mut hook: impl FnMut(Site, &mut [&mut [f64]]),
) -> Result<Table> {
    model.check_tokens(tokens)?;
    let (parts, dims) = (&model.parts, model.dims());
    let mut visit = |site: Site, mut table: Table| {
        hook(site, &mut table.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>());
        table
    };
    let embedding =
        |table: &Linear, index: usize| table.weights().column(index).map(f64::from).collect();

    let mut stream = visit(
        Embed.at(0),
        tokens.iter().map(|&token| embedding(&parts.embed, token as usize)).collect(),
    );
    if let Positions::Learned(table) = &parts.positions {
        let positions = visit(
            PosEmbed.at(0),
            (0..tokens.len()).map(|position| embedding(table, position)).collect(),
        );
        stream = add(&stream, &positions);
    }
    for (layer, block) in parts.blocks.iter().enumerate() {
        let input = visit(ResidPre.at(layer), stream);
        let normed = normalize(&block.attn_norm, &input);
        let q = visit(Q.at(layer), linear(&block.qkv[0], &normed));
        let k = visit(K.at(layer), linear(&block.qkv[1], &normed));
        let v = visit(V.at(layer), linear(&block.qkv[2], &normed));
        let pattern = visit(Pattern.at(layer), attention_pattern(model, block, &q, &k));
        let z = visit(Z.at(layer), weighted_values(model, block, &pattern, &v));

        // The bias, and then each head's z · W_O[head], one by one.
        let mut attention = vec![bias(&block.attn_out); tokens.len()];
        for head in 0..dims.heads {
            let own = head * dims.d_head..(head + 1) * dims.d_head;
            let z: Table = z.iter().map(|row| row[own.clone()].to_vec()).collect();
            attention = add(&attention, &product(block.attn_out.rows(own), &z));
        }
        stream = add(&input, &visit(AttnOut.at(layer), attention));

        if !parts.parallel {
            stream = visit(ResidMid.at(layer), stream);
        }
        let normed = normalize(&block.mlp_norm, if parts.parallel { &input } else { &stream });
        let mut neurons = visit(MlpPre.at(layer), linear(&block.mlp_in, &normed));
        neurons.iter_mut().flatten().for_each(|x| *x = activate(parts.activation, *x));
        if let Some(gate) = &block.mlp_linear {
            neurons = combine(&neurons, &linear(gate, &normed), |a, b| a * b);
        }
        let neurons = visit(MlpPost.at(layer), neurons);
        stream = add(&stream, &visit(MlpOut.at(layer), linear(&block.mlp_out, &neurons)));
        stream = visit(ResidPost.at(layer), stream);
    }
    Ok(linear(&parts.unembed, &normalize(&parts.final_norm, &visit(Final.at(0), stream))))
}

/// One layer's attention pattern, from the stream at its input.
pub(crate) fn pattern_from(model: &Model, layer: usize, stream: &Table) -> Table {
    let block = &model.parts.blocks[layer];
    let normed = normalize(&block.attn_norm, stream);
    attention_pattern(
        model,
        block,
        &linear(&block.qkv[0], &normed),
        &linear(&block.qkv[1], &normed),
    )
}

/// The keys that a query sees.
fn visible(block: &Block, query: usize) -> std::ops::Range<usize> {
    (query + 1).saturating_sub(block.window)..query + 1
}

/// One head's queries (`which` is 0) or keys (1), normalised and rotated as the model does.
fn head_vectors(model: &Model, block: &Block, which: usize, table: &Table, head: usize) -> Table {
    let d_head = model.dims().d_head;
    let mut vectors: Table =
        table.iter().map(|row| row[head * d_head..][..d_head].to_vec()).collect();
    if let Some(norms) = &block.qk_norms {
        vectors = normalize(&norms[which], &vectors);
    }
    if let Positions::Rotary(rope, _) = &model.parts.positions {
        for (i, frequency) in rope.frequencies().into_iter().enumerate() {
            for (position, x) in vectors.iter_mut().enumerate() {
                let ((sin, cos), j) =
                    (libm::sincos(position as f64 * frequency), i + rope.dims / 2);
                (x[i], x[j]) = (x[i] * cos - x[j] * sin, x[j] * cos + x[i] * sin);
            }
        }
    }
    vectors
}

/// `softmax(q · k / √d_head)` over the visible keys: `[query][head · key]`.
fn attention_pattern(model: &Model, block: &Block, q: &Table, k: &Table) -> Table {
    let (dims, len) = (model.dims(), q.len());
    let mut pattern = vec![vec![0.0; dims.heads * len]; len];
    for head in 0..dims.heads {
        let q = head_vectors(model, block, 0, q, head);
        let k = head_vectors(model, block, 1, k, head / (dims.heads / dims.kv_heads));
        for query in 0..len {
            let keys = visible(block, query);
            let scores: Vec<f64> = keys
                .clone()
                .map(|key| dot(&q[query], &k[key]) / (dims.d_head as f64).sqrt())
                .collect();
            let top = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let total: f64 = scores.iter().map(|score| libm::exp(score - top)).sum();
            for (key, score) in keys.zip(scores) {
                pattern[query][head * len + key] = libm::exp(score - top) / total;
            }
        }
    }
    pattern
}

/// Each head's sum of the visible values, weighted by its pattern.
fn weighted_values(model: &Model, block: &Block, pattern: &Table, v: &Table) -> Table {
    let (dims, len) = (model.dims(), v.len());
    let mut z = vec![vec![0.0; dims.heads * dims.d_head]; len];
    for (query, z) in z.iter_mut().enumerate() {
        for (head, z) in z.chunks_mut(dims.d_head).enumerate() {
            for key in visible(block, query) {
                let value = &v[key][head / (dims.heads / dims.kv_heads) * dims.d_head..];
                z.iter_mut()
                    .zip(value)
                    .for_each(|(z, value)| *z += pattern[query][head * len + key] * value);
            }
        }
    }
    z
}

fn normalize(norm: &Norm, table: &Table) -> Table {
    let one = |x: &Vec<f64>| {
        let width = x.len() as f64;
        let mean = if norm.centred { x.iter().sum::<f64>() / width } else { 0.0 };
        let deviation =
            (x.iter().map(|x| (x - mean) * (x - mean)).sum::<f64>() / width + norm.epsilon).sqrt();
        (0..x.len())
            .map(|i| (x[i] - mean) / deviation * f64::from(norm.gain[i]) + f64::from(norm.bias[i]))
            .collect()
    };
    table.iter().map(one).collect()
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
    }
}

fn linear(layer: &Linear, table: &Table) -> Table {
    add(&product(layer.weights(), table), &vec![bias(layer); table.len()])
}

fn bias(layer: &Linear) -> Vec<f64> {
    (0..layer.shape.outputs)
        .map(|output| layer.bias.as_ref().map_or(0.0, |bias| bias[output].into()))
        .collect()
}

fn product(weights: Weights, table: &Table) -> Table {
    let by_input = transpose(table);
    let one_output = |output| {
        let mut sums = vec![0.0; table.len()];
        for (weight, inputs) in weights.column(output).zip(&by_input) {
            sums.iter_mut().zip(inputs).for_each(|(sum, x)| *sum += x * f64::from(weight));
        }
        sums
    };
    transpose(&(0..weights.shape().outputs).into_par_iter().map(one_output).collect())
}

fn transpose(table: &Table) -> Table {
    (0..table[0].len()).map(|column| table.iter().map(|row| row[column]).collect()).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(a: &Table, b: &Table) -> Table {
    combine(a, b, |a, b| a + b)
}

fn combine(a: &Table, b: &Table, operation: impl Fn(f64, f64) -> f64) -> Table {
    a.iter()
        .zip(b)
        .map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| operation(a, b)).collect())
        .collect()
}
