//! The plain model: `f64`, unfused, a head at a time. It is written to be checked by eye, and so it
//! spells a layer out again, on purpose.

use rayon::prelude::*;

use crate::{
    Activations, Model, Result, Site,
    SiteKind::*,
    error::ensure,
    kernels::{Activation, Norm, Weights},
    model::{Attention, Linear, Mlp, Qkv, Router},
};

/// A row of values for each position, laid out as in [`Activations`].
///
/// ```
/// use residuum::reference::Table;
///
/// let two_positions: Table = vec![vec![1.0, 2.0], vec![3.0, 4.0]];
/// assert_eq!(two_positions[1][0], 3.0);
/// ```
pub type Table = Vec<Vec<f64>>;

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
    let visit = &mut |site: Site, mut table: Table| {
        if model.has_site(site) {
            hook(site, &mut table.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>());
        }
        table
    };
    let embedding = |table: &Linear, index: usize, scale: f64| {
        table.weights().column(index).map(|weight| f64::from(weight) * scale).collect()
    };

    let embeddings = tokens
        .iter()
        .map(|&token| embedding(model.embedding(), token as usize, model.embedding_scale()));
    let mut stream = visit(Embed.at(0), embeddings.collect());
    if let Some(table) = model.position_embedding() {
        let embeddings = (0..tokens.len()).map(|position| embedding(table, position, 1.0));
        stream = add(&stream, &visit(PosEmbed.at(0), embeddings.collect()));
    }
    for (layer, block) in model.blocks().iter().enumerate() {
        let input = visit(ResidPre.at(layer), stream);
        stream = add(&input, &attention(model, layer, block.attention(), &input, visit));
        stream = visit(ResidMid.at(layer), stream);
        if let Some(weights) = block.mlp() {
            let mlp_input = if block.is_parallel() { &input } else { &stream };
            stream = add(&stream, &mlp(layer, weights, mlp_input, visit));
        }
        stream = visit(ResidPost.at(layer), stream);
    }
    let stream = visit(Final.at(0), stream);
    let mut logits = linear(model.unembedding(), &normalize(Some(model.final_norm()), &stream));
    logits.iter_mut().flatten().for_each(|x| *x = soft_cap(model.logit_cap(), *x));
    Ok(logits)
}

/// One layer's attention pattern as the plain model has it, from the stream at the layer's input.
///
/// # Errors
/// If there is no such layer, or the stream is empty or has another width than the model's.
pub fn pattern(model: &Model, layer: usize, stream: &Activations) -> Result<Table> {
    let weights = model.block(layer)?.attention();
    let width = model.dims().d_model;
    ensure!(stream.positions() > 0 && stream.width() == width, "expected rows of {width} values");
    let stream = stream.rows().map(|row| row.iter().copied().map(f64::from).collect()).collect();
    let normed = normalize(weights.norm_before(), &stream);
    let [w_q, w_k, _] = &weights.qkv;
    let q = normalize(weights.norm_across_heads(Qkv::Query), &linear(w_q, &normed));
    let k = normalize(weights.norm_across_heads(Qkv::Key), &linear(w_k, &normed));
    Ok(attention_pattern(weights, attention_scores(model, weights, &q, &k)))
}

/// Lets the caller read or change a site.
type Visit<'a> = &'a mut dyn FnMut(Site, Table) -> Table;

/// What a layer's attention adds to the stream.
fn attention(
    model: &Model,
    layer: usize,
    weights: &Attention,
    stream: &Table,
    visit: Visit,
) -> Table {
    let dims = model.dims();
    let unit = visit(AttnUnit.at(layer), to_unit_variance(weights.norm_before(), stream));
    let normed = visit(AttnNormed.at(layer), apply_gain(weights.norm_before(), unit));
    let [w_q, w_k, w_v] = &weights.qkv;
    let q = visit(Q.at(layer), linear(w_q, &normed));
    let k = visit(K.at(layer), linear(w_k, &normed));
    let v = visit(V.at(layer), linear(w_v, &normed));
    let q = visit(QNormed.at(layer), normalize(weights.norm_across_heads(Qkv::Query), &q));
    let k = visit(KNormed.at(layer), normalize(weights.norm_across_heads(Qkv::Key), &k));
    let scores = visit(Scores.at(layer), attention_scores(model, weights, &q, &k));
    let pattern = visit(Pattern.at(layer), attention_pattern(weights, scores));
    let z = visit(Z.at(layer), weighted_values(model, weights, &pattern, &v));

    // Each head's z · W_O[head], and then the bias plus those, one by one.
    let of_head =
        |head| product(weights.output().rows(dims.columns(head)), &columns(&z, dims.columns(head)));
    let results = visit(AttnResult.at(layer), side_by_side((0..dims.heads).map(of_head), z.len()));
    let mut sum = vec![bias(weights.output()); stream.len()];
    for head in 0..dims.heads {
        sum = add(&sum, &columns(&results, head * dims.d_model..(head + 1) * dims.d_model));
    }
    let sum = visit(AttnRaw.at(layer), sum);
    visit(AttnOut.at(layer), normalize(weights.norm_after(), &sum))
}

/// What a layer's MLP adds to the stream. A dense one counts as one expert, whose weight is 1.
/// Every expert is computed, and those that are not chosen are then set to zero.
fn mlp(layer: usize, weights: &Mlp, stream: &Table, visit: Visit) -> Table {
    let network = &weights.network;
    let input = visit(MlpIn.at(layer), stream.clone());
    let unit = visit(MlpUnit.at(layer), to_unit_variance(weights.norm_before(), &input));
    let normed = visit(MlpNormed.at(layer), apply_gain(weights.norm_before(), unit));
    let routing = match network.router() {
        Some(router) => visit(Routing.at(layer), route(router, &normed)),
        None => vec![vec![1.0]; stream.len()],
    };

    // For each neuron, the weight of its expert. Padding has none.
    let width = network.neurons_of(0).len();
    let spread = |row: &Vec<f64>| {
        (0..network.neurons())
            .map(|neuron| row.get(neuron / width).copied().unwrap_or(0.0))
            .collect()
    };
    let expert_weights: Table = routing.iter().map(spread).collect();
    let of_chosen = |projections: Vec<&Linear>| {
        let mut all =
            side_by_side(projections.into_iter().map(|one| linear(one, &normed)), stream.len());
        all.iter_mut().for_each(|row| row.resize(network.neurons(), 0.0));
        combine(&all, &expert_weights, |x, weight| if weight == 0.0 { 0.0 } else { x })
    };

    let experts = network.parts().iter();
    let mut neurons =
        visit(MlpPre.at(layer), of_chosen(experts.clone().map(|one| &one.input).collect()));
    neurons.iter_mut().flatten().for_each(|x| *x = activate(weights.activation(), *x));
    if network.is_gated() {
        let gate = of_chosen(experts.clone().flat_map(|one| &one.linear).collect());
        neurons = combine(&neurons, &visit(MlpLinear.at(layer), gate), |a, b| a * b);
    }
    let neurons = visit(MlpPost.at(layer), combine(&neurons, &expert_weights, |a, b| a * b));
    let mut sum = vec![vec![0.0; stream[0].len()]; stream.len()];
    for (index, expert) in experts.enumerate() {
        sum = add(&sum, &linear(&expert.output, &columns(&neurons, network.neurons_of(index))));
    }
    let sum = visit(MlpRaw.at(layer), sum);
    visit(MlpOut.at(layer), normalize(weights.norm_after(), &sum))
}

/// Each expert's weight: its probability if it is among the likeliest, and otherwise zero.
fn route(router: &Router, normed: &Table) -> Table {
    let mut table = linear(&router.logits, normed);
    for row in &mut table {
        let mut ranked: Vec<usize> = (0..row.len()).collect();
        ranked.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
        softmax(row);
        ranked[router.chosen..].iter().for_each(|&expert| row[expert] = 0.0);
        if router.renormalizes {
            let total: f64 = row.iter().sum();
            row.iter_mut().for_each(|weight| *weight /= total);
        }
    }
    table
}

/// The keys that a query sees.
fn visible(attention: &Attention, query: usize) -> std::ops::Range<usize> {
    (query + 1).saturating_sub(attention.window)..query + 1
}

/// One head's queries (`which` is 0) or keys (1), normalised and rotated as the model does.
fn head_vectors(
    model: &Model,
    attention: &Attention,
    which: usize,
    table: &Table,
    head: usize,
) -> Table {
    let d_head = model.dims().d_head;
    let mut vectors: Table =
        table.iter().map(|row| row[head * d_head..][..d_head].to_vec()).collect();
    if let Some(norms) = &attention.qk_norms {
        vectors = normalize(Some(&norms[which]), &vectors);
    }
    if let Some(rotation) = &attention.rotation {
        let rope = &rotation.rope;
        for (pair, frequency) in rope.frequencies().into_iter().enumerate() {
            for (position, x) in vectors.iter_mut().enumerate() {
                let (sin, cos) = libm::sincos(position as f64 * frequency);
                let (sin, cos) = (sin * rope.amplitude, cos * rope.amplitude);
                let (i, j) = if rope.interleaved {
                    (2 * pair, 2 * pair + 1)
                } else {
                    (pair, pair + rope.dims / 2)
                };
                (x[i], x[j]) = (x[i] * cos - x[j] * sin, x[j] * cos + x[i] * sin);
            }
        }
    }
    vectors
}

/// `scale · q · k` under any cap for the visible keys, and minus infinity for the others:
/// `[query][head · key]`.
fn attention_scores(model: &Model, attention: &Attention, q: &Table, k: &Table) -> Table {
    let dims = model.dims();
    let len = q.len();
    let mut scores = vec![vec![f64::NEG_INFINITY; dims.heads * len]; len];
    for head in 0..dims.heads {
        let q = head_vectors(model, attention, 0, q, head);
        let k = head_vectors(model, attention, 1, k, head / (dims.heads / dims.kv_heads));
        for query in 0..len {
            for key in visible(attention, query) {
                let score = dot(&q[query], &k[key]) * attention.scale;
                scores[query][head * len + key] = soft_cap(attention.score_cap, score);
            }
        }
    }
    scores
}

/// The softmax of each head's scores over the visible keys.
fn attention_pattern(attention: &Attention, mut table: Table) -> Table {
    let len = table.len();
    for (query, row) in table.iter_mut().enumerate() {
        let keys = visible(attention, query);
        for by_key in row.chunks_mut(len) {
            by_key[..keys.start].fill(0.0);
            softmax(&mut by_key[keys.clone()]);
            by_key[keys.end..].fill(0.0);
        }
    }
    table
}

/// If every value is minus infinity, the result is zeros.
fn softmax(values: &mut [f64]) {
    if values.iter().all(|&x| x == f64::NEG_INFINITY) {
        return values.fill(0.0);
    }
    let top = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = values.iter().map(|x| libm::exp(x - top)).sum();
    values.iter_mut().for_each(|x| *x = libm::exp(*x - top) / total);
}

fn soft_cap(cap: Option<f64>, x: f64) -> f64 {
    cap.map_or(x, |cap| cap * libm::tanh(x / cap))
}

/// Each head's sum of the visible values, weighted by its pattern.
fn weighted_values(model: &Model, attention: &Attention, pattern: &Table, v: &Table) -> Table {
    let dims = model.dims();
    let len = v.len();
    let mut z = vec![vec![0.0; dims.heads * dims.d_head]; len];
    for (query, z) in z.iter_mut().enumerate() {
        for (head, z) in z.chunks_mut(dims.d_head).enumerate() {
            for key in visible(attention, query) {
                let value = &v[key][head / (dims.heads / dims.kv_heads) * dims.d_head..];
                z.iter_mut()
                    .zip(value)
                    .for_each(|(z, value)| *z += pattern[query][head * len + key] * value);
            }
        }
    }
    z
}

fn normalize(norm: Option<&Norm>, table: &Table) -> Table {
    apply_gain(norm, to_unit_variance(norm, table))
}

fn to_unit_variance(norm: Option<&Norm>, table: &Table) -> Table {
    let Some(norm) = norm else { return table.clone() };
    let one = |x: &Vec<f64>| {
        let width = x.len() as f64;
        let mean = if norm.centred { x.iter().sum::<f64>() / width } else { 0.0 };
        let deviation =
            (x.iter().map(|x| (x - mean) * (x - mean)).sum::<f64>() / width + norm.epsilon).sqrt();
        x.iter().map(|x| (x - mean) / deviation).collect()
    };
    table.iter().map(one).collect()
}

fn apply_gain(norm: Option<&Norm>, mut table: Table) -> Table {
    let Some(norm) = norm else { return table };
    for (i, x) in table.iter_mut().flat_map(|row| row.iter_mut().enumerate()) {
        *x = *x * f64::from(norm.gain[i]) + f64::from(norm.bias[i]);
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

fn columns(table: &Table, columns: std::ops::Range<usize>) -> Table {
    table.iter().map(|row| row[columns.clone()].to_vec()).collect()
}

/// Joins tables of `rows` rows each, the first on the left.
fn side_by_side(tables: impl Iterator<Item = Table>, rows: usize) -> Table {
    let mut joined = vec![Vec::new(); rows];
    for table in tables {
        joined.iter_mut().zip(table).for_each(|(joined, row)| joined.extend(row));
    }
    joined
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
