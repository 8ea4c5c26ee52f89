//! The plain model: `f64`, unfused, a head at a time. It is written to be checked by eye, and so it
//! spells a layer out again, on purpose.

use super::{
    point::Point,
    table::{Table, add, add_weighted, columns, combine, product, side_by_side},
};
use crate::{
    Activations, Model, Result, Site,
    SiteKind::*,
    error::ensure,
    kernels::{Activation, Norm, Weights},
    model::{Attention, Linear, Mlp, Qkv, Router},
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
    let mut stream = embed(model, tokens, 0, visit);
    for index in 0..model.dims().layers {
        stream = layer(model, index, stream, &mut Past::new(tokens.len()), visit);
    }
    Ok(unembed(model, stream, visit))
}

/// Lets the caller read or change a table. Sites that the model lacks are visited too.
pub(super) type Visit<'a> = &'a mut dyn FnMut(Point, Table) -> Table;

/// A layer's keys and values at the positions before those that are being computed, so that a long
/// prompt can go through it in parts.
pub(super) struct Past {
    /// The length of the whole prompt.
    len: usize,
    keys: Table,
    values: Table,
}

impl Past {
    pub fn new(len: usize) -> Self {
        Self { len, keys: Vec::new(), values: Vec::new() }
    }
}

/// The stream before the first layer, for tokens from position `first` on.
pub(super) fn embed(model: &Model, tokens: &[u32], first: usize, visit: Visit) -> Table {
    let embedding = |table: &Linear, index: usize, scale: f64| {
        table.weights().column(index).map(|weight| f64::from(weight) * scale).collect()
    };
    let embeddings = tokens
        .iter()
        .map(|&token| embedding(model.embedding(), token as usize, model.embedding_scale()));
    let stream = visit(Embed.at(0).into(), embeddings.collect());
    let Some(table) = model.position_embedding() else { return stream };
    let embeddings = (first..first + tokens.len()).map(|position| embedding(table, position, 1.0));
    add(stream, &visit(PosEmbed.at(0).into(), embeddings.collect()))
}

/// The stream after a layer, at the positions that follow `past`.
pub(super) fn layer(
    model: &Model,
    layer: usize,
    stream: Table,
    past: &mut Past,
    visit: Visit,
) -> Table {
    let block = &model.blocks()[layer];
    let input = visit(ResidPre.at(layer).into(), stream);
    let stream = add(attention(model, layer, block.attention(), &input, past, visit), &input);
    let mut stream = visit(ResidMid.at(layer).into(), stream);
    if let Some(weights) = block.mlp() {
        let mlp_input = if block.is_parallel() { input } else { stream.clone() };
        stream = add(stream, &mlp(layer, weights, mlp_input, visit));
    }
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

/// One layer's attention pattern as the plain model has it, from the stream at the layer's input.
///
/// # Errors
/// If there is no such layer, or the stream is empty or has another width than the model's.
pub fn pattern(model: &Model, layer: usize, stream: &Activations) -> Result<Table> {
    let weights = model.block(layer)?.attention();
    let width = model.dims().d_model;
    ensure!(stream.positions() > 0 && stream.width() == width, "expected rows of {width} values");
    let stream = stream.rows().map(|row| row.iter().copied().map(f64::from).collect()).collect();
    let normed = normalize(weights.norm_before(), stream);
    let [q, k] = [Qkv::Query, Qkv::Key].map(|which| {
        let projected = linear(weights.projection(which), &normed);
        rotate(model, weights, which, 0, normalize(weights.norm_across_heads(which), projected))
    });
    let scores = attention_scores(model, weights, &q, &k, k.len());
    Ok(attention_pattern(weights, 0, k.len(), scores))
}

/// What a layer's attention adds to the stream.
fn attention(
    model: &Model,
    layer: usize,
    weights: &Attention,
    stream: &Table,
    past: &mut Past,
    visit: Visit,
) -> Table {
    let (dims, first) = (model.dims(), past.keys.len());
    let at = |kind: crate::SiteKind| Point::from(kind.at(layer));
    let unit = visit(at(AttnUnit), to_unit_variance(weights.norm_before(), stream.clone()));
    let normed = visit(at(AttnNormed), apply_gain(weights.norm_before(), unit));
    let [w_q, w_k, w_v] = &weights.qkv;
    let q = visit(at(Q), linear(w_q, &normed));
    let k = visit(at(K), linear(w_k, &normed));
    past.values.extend(visit(at(V), linear(w_v, &normed)));
    let q = visit(at(QNormed), normalize(weights.norm_across_heads(Qkv::Query), q));
    let k = visit(at(KNormed), normalize(weights.norm_across_heads(Qkv::Key), k));
    let q = visit(Point::RotatedQ(layer), rotate(model, weights, Qkv::Query, first, q));
    past.keys.extend(visit(Point::RotatedK(layer), rotate(model, weights, Qkv::Key, first, k)));
    let scores = visit(at(Scores), attention_scores(model, weights, &q, &past.keys, past.len));
    let pattern = visit(at(Pattern), attention_pattern(weights, first, past.len, scores));
    let z = visit(at(Z), weighted_values(model, weights, first, &pattern, &past.values));

    // Each head's z · W_O[head], and then the bias plus those, one by one.
    let of_head =
        |head| times(&columns(&z, dims.columns(head)), weights.output().rows(dims.columns(head)));
    let results = visit(at(AttnResult), side_by_side((0..dims.heads).map(of_head), z.len()));
    let mut sum = vec![bias(weights.output()); stream.len()];
    for head in 0..dims.heads {
        sum = add(sum, &columns(&results, head * dims.d_model..(head + 1) * dims.d_model));
    }
    let sum = visit(at(AttnRaw), sum);
    visit(at(AttnOut), normalize(weights.norm_after(), sum))
}

/// What a layer's MLP adds to the stream. A dense one counts as one expert, whose weight is 1.
/// Every expert is computed, and those that are not chosen are then set to zero.
fn mlp(layer: usize, weights: &Mlp, stream: Table, visit: Visit) -> Table {
    let (network, rows, d_model) = (&weights.network, stream.len(), stream[0].len());
    let at = |kind: crate::SiteKind| Point::from(kind.at(layer));
    let input = visit(at(MlpIn), stream);
    let unit = visit(at(MlpUnit), to_unit_variance(weights.norm_before(), input));
    let normed = visit(at(MlpNormed), apply_gain(weights.norm_before(), unit));
    let routing = match network.router() {
        Some(router) => {
            let logits = visit(Point::RouterLogits(layer), linear(&router.logits, &normed));
            visit(at(Routing), route(router, logits))
        }
        None => vec![vec![1.0]; rows],
    };

    // For each neuron, the weight of its expert. Padding has none.
    let width = network.neurons_of(0).len();
    let spread = |row: &Vec<f64>| {
        let mut all = row.iter().map(|&weight| vec![weight; width]).collect::<Table>().concat();
        all.resize(network.neurons(), 0.0);
        all
    };
    let expert_weights: Table = routing.iter().map(spread).collect();
    let of_chosen = |projections: Vec<&Linear>| {
        let mut all = side_by_side(projections.into_iter().map(|one| linear(one, &normed)), rows);
        all.iter_mut().for_each(|row| row.resize(network.neurons(), 0.0));
        combine(all, &expert_weights, |x, weight| if weight == 0.0 { 0.0 } else { x })
    };

    let experts = network.parts().iter();
    let mut neurons = visit(at(MlpPre), of_chosen(experts.clone().map(|one| &one.input).collect()));
    let clamp = network.experts().and_then(|experts| experts.clamp);
    let (limit, steepness) =
        clamp.map_or((f64::INFINITY, 1.0), |it| (it.limit.into(), it.steepness.into()));
    for x in neurons.iter_mut().flatten() {
        *x = activate(weights.activation(), x.clamp(f64::NEG_INFINITY, limit) * steepness)
            / steepness;
    }
    if network.is_gated() {
        let gate = of_chosen(experts.clone().flat_map(|one| &one.linear).collect());
        let gated = |a: f64, b: f64| a * (b.clamp(-limit, limit) + f64::from(clamp.is_some()));
        neurons = combine(neurons, &visit(at(MlpLinear), gate), gated);
    }
    let neurons = visit(at(MlpPost), combine(neurons, &expert_weights, |a, b| a * b));
    let biases = weights.biases_of_experts().map(|biases| linear(biases, &routing));
    let mut sum = biases.unwrap_or_else(|| vec![vec![0.0; d_model]; rows]);
    for (index, expert) in experts.enumerate() {
        sum = add(sum, &linear(&expert.output, &columns(&neurons, network.neurons_of(index))));
    }
    let sum = visit(at(MlpRaw), sum);
    visit(at(MlpOut), normalize(weights.norm_after(), sum))
}

/// Each expert's weight: its probability if it is among the likeliest, and otherwise zero.
fn route(router: &Router, mut table: Table) -> Table {
    for row in &mut table {
        let mut ranked: Vec<usize> = (0..row.len()).collect();
        ranked.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
        softmax(row, None);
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

/// Queries or keys from position `first` on, with each head normalised and rotated as the model does.
fn rotate(model: &Model, attention: &Attention, which: Qkv, first: usize, table: Table) -> Table {
    let d_head = model.dims().d_head;
    let rope = attention.rotation.as_ref().map(|rotation| &rotation.rope);
    let frequencies = rope.map_or(Vec::new(), |rope| rope.frequencies());
    let one_row = |(position, row): (usize, Vec<f64>)| {
        let heads = row.chunks(d_head).map(<[f64]>::to_vec).collect();
        let mut heads = normalize(attention.head_norm(which), heads);
        let Some(rope) = rope else { return heads.concat() };
        for (pair, frequency) in frequencies.iter().enumerate() {
            let (sin, cos) = libm::sincos(position as f64 * frequency);
            let (sin, cos) = (sin * rope.amplitude, cos * rope.amplitude);
            let (i, j) = if rope.interleaved {
                (2 * pair, 2 * pair + 1)
            } else {
                (pair, pair + rope.dims / 2)
            };
            for x in &mut heads {
                (x[i], x[j]) = (x[i] * cos - x[j] * sin, x[j] * cos + x[i] * sin);
            }
        }
        heads.concat()
    };
    (first..).zip(table).map(one_row).collect()
}

/// The columns of the key-value head that a head reads.
fn shared_columns(model: &Model, head: usize) -> std::ops::Range<usize> {
    let dims = model.dims();
    dims.columns(head / (dims.heads / dims.kv_heads))
}

/// `scale · q · k` under any cap for the visible keys, and minus infinity for the others of the
/// prompt's `len`: `[query][head · key]`. The queries are those of the last positions that have keys.
fn attention_scores(
    model: &Model,
    attention: &Attention,
    q: &Table,
    k: &Table,
    len: usize,
) -> Table {
    let dims = model.dims();
    let mut scores = vec![vec![f64::NEG_INFINITY; dims.heads * len]; q.len()];
    for head in 0..dims.heads {
        let keys = columns(k, shared_columns(model, head));
        let dots =
            product(&columns(q, dims.columns(head)), k.len(), |key| keys[key].iter().copied());
        for ((query, scores), dots) in (k.len() - q.len()..).zip(&mut scores).zip(dots) {
            for key in visible(attention, query) {
                scores[head * len + key] =
                    soft_cap(attention.score_cap, dots[key] * attention.scale);
            }
        }
    }
    scores
}

/// The softmax of each head's scores over the visible keys.
fn attention_pattern(attention: &Attention, first: usize, len: usize, mut table: Table) -> Table {
    for (query, row) in (first..).zip(&mut table) {
        let keys = visible(attention, query);
        for (head, by_key) in row.chunks_mut(len).enumerate() {
            by_key[..keys.start].fill(0.0);
            softmax(&mut by_key[keys.clone()], attention.sinks().map(|sinks| sinks[head].into()));
            by_key[keys.end..].fill(0.0);
        }
    }
    table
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

/// Each head's sum of the visible values, weighted by its pattern.
fn weighted_values(
    model: &Model,
    attention: &Attention,
    first: usize,
    pattern: &Table,
    v: &Table,
) -> Table {
    let dims = model.dims();
    let len = pattern[0].len() / dims.heads;
    let mut z = vec![vec![0.0; dims.heads * dims.d_head]; pattern.len()];
    for head in 0..dims.heads {
        let values = columns(v, shared_columns(model, head));
        for ((query, z), pattern) in (first..).zip(&mut z).zip(pattern) {
            let terms =
                visible(attention, query).map(|key| (pattern[head * len + key], values[key]));
            add_weighted(&mut z[dims.columns(head)], terms);
        }
    }
    z
}

fn normalize(norm: Option<&Norm>, table: Table) -> Table {
    apply_gain(norm, to_unit_variance(norm, table))
}

fn to_unit_variance(norm: Option<&Norm>, mut table: Table) -> Table {
    let Some(norm) = norm else { return table };
    for x in &mut table {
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
    for row in &mut table {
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
    }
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
