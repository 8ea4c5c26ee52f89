//! The plain model's attention.

use std::collections::BTreeMap;

use super::{
    Past, Point, Visit, apply_gain, bias, gated, linear, normalize, recurrence::recur, soft_cap,
    softmax, times, to_unit_variance,
};
use crate::{
    Activations, Dims, Model, Result,
    SiteKind::*,
    error::ensure,
    model::{Attention, Qkv},
    reference::table::{Table, add, add_weighted, columns, product, side_by_side},
};

/// One layer's attention pattern as the plain model has it, from the stream at the layer's input.
///
/// # Errors
/// If the layer has no pattern or no keys of its own, or the stream is empty or has another width than the model's.
pub fn pattern(model: &Model, layer: usize, stream: &Activations) -> Result<Table> {
    model.check_site(Pattern.at(layer))?;
    model.check_site(K.at(layer))?;
    let (dims, weights) = (&model.dims().of_layer(layer), model.block(layer)?.attention());
    let width = model.dims().d_model;
    ensure!(stream.positions() > 0 && stream.width() == width, "expected rows of {width} values");
    let stream = stream.rows().map(|row| row.iter().copied().map(f64::from).collect()).collect();
    let normed = normalize(weights.norm_before(), stream);
    let [q, k] = [Qkv::Query, Qkv::Key].map(|which| {
        let projected = linear(weights.projection(which), &normed);
        rotate(dims, weights, which, 0, normalize(weights.norm_across_heads(which), projected))
    });
    let scores = attention_scores(dims, weights, &q, &k, k.len());
    Ok(attention_pattern(weights, 0, k.len(), scores))
}

/// What a layer's attention adds to the stream, at the positions from `first` on.
pub(super) fn attention(
    model: &Model,
    layer: usize,
    first: usize,
    stream: &Table,
    past: &mut Past,
    visit: Visit,
) -> Table {
    let (dims, weights) = (&model.dims().of_layer(layer), model.blocks()[layer].attention());
    let at = |kind: crate::SiteKind| Point::from(kind.at(layer));
    let unit = visit(at(AttnUnit), to_unit_variance(weights.norm_before(), stream.clone()));
    let normed = visit(at(AttnNormed), apply_gain(weights.norm_before(), unit));
    let mut inputs = BTreeMap::new();
    for reader in weights.readers() {
        inputs.insert(reader.kind, visit(at(reader.kind), linear(reader.projection, &normed)));
    }
    let mut take = |kind| inputs.remove(&kind).unwrap_or_default();
    let mut z = match &weights.delta {
        Some(delta) => {
            recur(&delta.rule, Attention::RECURRENT_INPUTS.map(&mut take), &mut past.recurrence)
        }
        None => attend(dims, (layer, weights), first, [Q, K, V].map(&mut take), past, visit),
    };
    if let Some(gate) = &weights.gate {
        let normed = normalize(gate.norm.as_ref(), visit(at(Ungated), z));
        z = gated(gate.activation, take(AttnGate), &normed);
    }
    let z = visit(at(Z), z);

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

/// Each head's weighted sum of values. A layer that reads another's keys and values is given none.
fn attend(
    dims: &Dims,
    (layer, weights): (usize, &Attention),
    first: usize,
    [q, k, v]: [Table; 3],
    past: &mut Past,
    visit: Visit,
) -> Table {
    let at = |kind: crate::SiteKind| Point::from(kind.at(layer));
    let (len, end) = (past.tokens.len(), first + q.len());
    let [keys, values] = past.keys_and_values.entry(weights.lender.unwrap_or(layer)).or_default();
    let q = visit(at(QNormed), normalize(weights.norm_across_heads(Qkv::Query), q));
    let k = weights.lender.is_none().then(|| {
        let k = visit(at(KNormed), normalize(weights.norm_across_heads(Qkv::Key), k));
        values.extend(visit(at(VNormed), normalize(weights.head_norm(Qkv::Value), v)));
        k
    });
    let q = visit(Point::RotatedQ(layer), rotate(dims, weights, Qkv::Query, first, q));
    if let Some(k) = k {
        keys.extend(visit(Point::RotatedK(layer), rotate(dims, weights, Qkv::Key, first, k)));
    }
    let scores = visit(at(Scores), attention_scores(dims, weights, &q, &keys[..end], len));
    let pattern = visit(at(Pattern), attention_pattern(weights, first, len, scores));
    weighted_values(dims, weights, first, &pattern, values)
}

/// The keys that a query sees.
fn visible(attention: &Attention, query: usize) -> std::ops::Range<usize> {
    (query + 1).saturating_sub(attention.window)..query + 1
}

/// Queries or keys from position `first` on, with each head normalised and rotated as the model does.
fn rotate(dims: &Dims, attention: &Attention, which: Qkv, first: usize, table: Table) -> Table {
    let d_head = dims.d_head;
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
fn shared_columns(dims: &Dims, head: usize) -> std::ops::Range<usize> {
    dims.columns(head / (dims.heads / dims.kv_heads))
}

/// `scale · q · k` under any cap for the visible keys, and minus infinity for the others of the
/// prompt's `len`: `[query][head · key]`. The queries are those of the last positions that have keys.
fn attention_scores(
    dims: &Dims,
    attention: &Attention,
    q: &Table,
    k: &[Vec<f64>],
    len: usize,
) -> Table {
    let mut scores = vec![vec![f64::NEG_INFINITY; dims.heads * len]; q.len()];
    for head in 0..dims.heads {
        let keys = columns(k, shared_columns(dims, head));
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

/// Each head's sum of the visible values, weighted by its pattern.
fn weighted_values(
    dims: &Dims,
    attention: &Attention,
    first: usize,
    pattern: &Table,
    v: &Table,
) -> Table {
    let len = pattern[0].len() / dims.heads;
    let mut z = vec![vec![0.0; dims.heads * dims.d_head]; pattern.len()];
    for head in 0..dims.heads {
        let values = columns(v, shared_columns(dims, head));
        for ((query, z), pattern) in (first..).zip(&mut z).zip(pattern) {
            let terms =
                visible(attention, query).map(|key| (pattern[head * len + key], values[key]));
            add_weighted(&mut z[dims.columns(head)], terms);
        }
    }
    z
}
