//! The plain model's MLPs, and its per-layer embeddings.

use super::{
    Point, Visit, activate, apply_gain, gated, linear, normalize, softmax, to_unit_variance,
};
use crate::{
    SiteKind::*,
    kernels::Activation,
    model::{Linear, Mlp, PerLayerEmbedding, Projections, Router},
    reference::table::{Table, add, columns, combine, side_by_side},
};

/// What a layer's MLP adds to the stream. A dense one counts as one expert, whose weight is 1.
/// Every expert is computed, and those that are not chosen are then set to zero.
pub(super) fn mlp(layer: usize, weights: &Mlp, stream: Table, visit: Visit) -> Table {
    let (network, rows, d_model) = (&weights.network, stream.len(), stream[0].len());
    let at = |kind: crate::SiteKind| Point::from(kind.at(layer));
    let input = visit(at(MlpIn), stream);
    let unit = visit(at(MlpUnit), to_unit_variance(weights.norm_before(), input));
    let normed = visit(at(MlpNormed), apply_gain(weights.norm_before(), unit));
    let routing = match network.router() {
        Some(router) => {
            let input = times_gain(normed.clone(), router.gain.as_ref());
            let all = [&router.logits].into_iter().chain(router.gate_of_shared());
            let mut logits = side_by_side(all.map(|one| linear(one, &input)), rows);
            logits.iter_mut().for_each(|row| row.resize(network.parts().len(), 0.0));
            let logits = visit(Point::RouterLogits(layer), logits);
            visit(at(Routing), route(router, logits))
        }
        None => vec![vec![1.0]; rows],
    };

    // For each neuron, the weight of its expert. Padding has none.
    let spread = |row: &Vec<f64>| {
        let of_expert = |(expert, &weight)| vec![weight; network.neurons_of(expert).len()];
        let mut all = row.iter().enumerate().map(of_expert).collect::<Table>().concat();
        all.resize(network.neurons(), 0.0);
        all
    };
    let expert_weights: Table = routing.iter().map(spread).collect();
    let of_chosen = |projection: fn(&Projections) -> &Linear| {
        let of_expert = |(index, expert)| {
            let gain = network.branch_of(index).map(|branch| &branch.gain);
            linear(projection(expert), &times_gain(normed.clone(), gain))
        };
        let mut all = side_by_side(network.parts().iter().enumerate().map(of_expert), rows);
        all.iter_mut().for_each(|row| row.resize(network.neurons(), 0.0));
        combine(all, &expert_weights, |x, weight| if weight == 0.0 { 0.0 } else { x })
    };

    let mut neurons = visit(at(MlpPre), of_chosen(|one| &one.input));
    let clamp = network.experts().and_then(|experts| experts.clamp);
    let (limit, steepness) =
        clamp.map_or((f64::INFINITY, 1.0), |it| (it.limit.into(), it.steepness.into()));
    for x in neurons.iter_mut().flatten() {
        *x = activate(weights.activation(), x.clamp(f64::NEG_INFINITY, limit) * steepness)
            / steepness;
    }
    if network.is_gated() {
        let gate = of_chosen(Projections::gate);
        let gated = |a: f64, b: f64| a * (b.clamp(-limit, limit) + f64::from(clamp.is_some()));
        neurons = combine(neurons, &visit(at(MlpLinear), gate), gated);
    }
    let neurons = visit(at(MlpPost), combine(neurons, &expert_weights, |a, b| a * b));
    let biases = weights.biases_of_experts().map(|biases| linear(biases, &routing));
    let sum_of = |start: Option<Table>, experts: std::ops::Range<usize>| {
        experts.fold(start.unwrap_or_else(|| vec![vec![0.0; d_model]; rows]), |sum, index| {
            let own = columns(&neurons, network.neurons_of(index));
            add(sum, &linear(&network.parts()[index].output, &own))
        })
    };
    let count = network.parts().len();
    let sum = match network.branches() {
        None => sum_of(biases, 0..count),
        Some(branches) => {
            let parts = [0..count - 1, count - 1..count].map(|experts| sum_of(None, experts));
            let parts = visit(at(MlpParts), side_by_side(parts.into_iter(), rows));
            let [routed, shared] = [0, 1].map(|index| {
                let own = columns(&parts, index * d_model..(index + 1) * d_model);
                normalize(
                    Some(&branches[index].norm_after),
                    own.into_iter().map(Vec::from).collect(),
                )
            });
            add(routed, &shared)
        }
    };
    let sum = visit(at(MlpRaw), sum);
    visit(at(MlpOut), normalize(weights.norm_after(), sum))
}

fn times_gain(mut table: Table, gain: Option<&Vec<f32>>) -> Table {
    for row in &mut table {
        row.iter_mut().zip(gain.into_iter().flatten()).for_each(|(x, &gain)| *x *= f64::from(gain));
    }
    table
}

/// Each expert's weight: its probability if it is among the likeliest, and otherwise zero.
fn route(router: &Router, mut table: Table) -> Table {
    for (row, shared) in table.iter_mut().map(|row| row.split_at_mut(router.routed())) {
        let mut ranked: Vec<usize> = (0..row.len()).collect();
        ranked.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
        softmax(row, None);
        ranked[router.chosen..].iter().for_each(|&expert| row[expert] = 0.0);
        if router.renormalizes {
            let total: f64 = row.iter().sum();
            row.iter_mut().for_each(|weight| *weight /= total);
        }
        row.iter_mut().enumerate().for_each(|(expert, weight)| *weight *= router.scale_of(expert));
        for weight in shared {
            *weight =
                router.gate_of_shared().map_or(1.0, |_| activate(Activation::Sigmoid, *weight));
        }
    }
    table
}

/// What a layer's own embedding of some tokens adds to the stream, given their usual embeddings.
pub(super) fn per_layer_embedding(
    layer: usize,
    weights: &PerLayerEmbedding,
    stream: Table,
    (tokens, usual): (&[u32], &[Vec<f64>]),
    visit: Visit,
) -> Table {
    let at = |kind: crate::SiteKind| Point::from(kind.at(layer));
    let projected =
        normalize(Some(&weights.norm_of_embedding), linear(&weights.from_embedding, usual));
    let scale = (weights.gate.shape.outputs as f64).sqrt();
    let look_up = |&token: &u32| weights.look_up(layer, token).map(f64::from).collect();
    let own: Table = tokens.iter().map(look_up).collect();
    let own = visit(at(PleEmbed), combine(projected, &own, |a, b| (a + scale * b) / 2_f64.sqrt()));
    let input = visit(at(PleIn), stream);
    let pre = visit(at(PlePre), linear(&weights.gate, &input));
    let post = visit(at(PlePost), gated(weights.activation, pre, &own));
    let raw = visit(at(PleRaw), linear(&weights.output, &post));
    visit(at(PleOut), normalize(Some(&weights.norm_after), raw))
}
