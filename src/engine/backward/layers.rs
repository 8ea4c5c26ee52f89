//! The forward pass in reverse.
//!
//! Each step turns the gradient of a site into those of its inputs, with the values that the trace
//! recorded on the way forward. The positions of all the objectives in a batch form one tall matrix,
//! so a step through a projection is one product with its transposed weights.
//!
//! ```text
//! stream = nothing
//! for each layer, from the latest seed down to the earliest site that is wanted:
//!     stream += back through the MLP (stream)
//!     stream += back through attention (stream)
//! and at each site on the way:
//!     add its seeds, report it or show it to a hook, and stop what an intervention or the rule holds
//! ```

use std::{collections::BTreeMap, ops::Range};

use super::state::{Backward, Gradient, sum};
use crate::{
    Result,
    SiteKind::*,
    kernels::Activation,
    model::{Attention, Gate, Mlp, Network, PerLayerEmbedding, Projections, Qkv},
};

/// For a layer that lends its keys and values, what the later layers have added to their gradients.
type Lent = BTreeMap<usize, [Gradient; 2]>;

/// Goes back through some layers, from the stream after the last of them.
pub(super) fn backward(back: &mut Backward, layers: Range<usize>) -> Result<()> {
    let model = back.model;
    let mut stream = back.visit(ResidPre.at(layers.end), None);
    let (mut lent, mut embedding) = (Lent::new(), None);
    for layer in layers.clone().rev() {
        back.begin_layer(layer)?;
        let block = &model.blocks()[layer];
        if let Some(rows) = stream.as_mut().filter(|_| block.scale != 1.0) {
            rows.for_each_row(|_, row| row.iter_mut().for_each(|x| *x *= block.scale));
        }
        if let Some(weights) = &block.ple {
            let [from_gate, own] = per_layer_embedding(back, layer, weights, &stream)?;
            stream = back.visit(ResidLate.at(layer), sum(stream, from_gate));
            if back.is_wanted(Embed.at(0)) {
                embedding = sum(embedding, back.through_embedding_for_layer(weights, own)?);
            }
        }
        let mut from_mlp = None;
        if let Some(weights) = block.mlp() {
            from_mlp = mlp(back, layer, weights, &stream)?;
        }
        if !block.parallel {
            stream = back.visit(ResidMid.at(layer), sum(stream, from_mlp.take()));
        }
        let from_attention = attention(back, layer, &block.attention, &stream, &mut lent)?;
        stream = back.visit(ResidPre.at(layer), sum(sum(stream, from_attention), from_mlp));
        back.check()?;
    }
    if layers.start == 0 {
        let embedding = embedding.map(|rows| sum(Some(rows), stream.clone()));
        back.visit_term(Embed.at(0), embedding.as_ref().unwrap_or(&stream));
        back.visit_term(PosEmbed.at(0), &stream);
    }
    back.check()
}

fn attention(
    back: &mut Backward,
    layer: usize,
    weights: &Attention,
    stream: &Gradient,
    lent: &mut Lent,
) -> Result<Gradient> {
    let sites = [AttnRaw.at(layer), AttnOut.at(layer)];
    let sum_of_heads = back.out_of_stream(weights.norm_after(), sites, stream)?;
    let z = back.through_results(layer, weights, &sum_of_heads);
    let mut z = back.visit(Z.at(layer), z);
    // The gradient of each projection to the heads, once it has visited its site.
    let mut inputs = BTreeMap::new();
    if let Some(Gate { activation, norm, .. }) = &weights.gate {
        let (ungated, norm) = (Ungated.at(layer), norm.as_ref());
        let [gate, normed] =
            back.through_gate(*activation, AttnGate.at(layer), Some(ungated), norm, z)?;
        inputs.insert(AttnGate, back.visit(AttnGate.at(layer), gate));
        z = back.through_norm(norm, ungated, normed)?;
        z = back.visit(ungated, z);
    }
    if let Some(delta) = &weights.delta {
        let all = back.through_recurrence(layer, &delta.rule, &z)?;
        for (kind, gradient) in Attention::RECURRENT_INPUTS.into_iter().zip(all).rev() {
            inputs.insert(kind, back.visit(kind.at(layer), gradient));
        }
    } else {
        let [q, k, v] = back.through_attention(layer, weights, &z)?;
        let sites = [Q.at(layer), QNormed.at(layer)];
        inputs
            .insert(Q, back.through_norm_if_any(weights.norm_across_heads(Qkv::Query), sites, q)?);
        let owner = weights.lender.unwrap_or(layer);
        let [later_k, later_v] = lent.remove(&owner).unwrap_or_default();
        let [k, v] = [sum(k, later_k), sum(v, later_v)];
        if owner == layer {
            let sites = [K.at(layer), KNormed.at(layer)];
            inputs.insert(
                K,
                back.through_norm_if_any(weights.norm_across_heads(Qkv::Key), sites, k)?,
            );
            let sites = [V.at(layer), VNormed.at(layer)];
            inputs.insert(V, back.through_norm_if_any(weights.head_norm(Qkv::Value), sites, v)?);
        } else {
            lent.insert(owner, [k, v]);
        }
    }
    let mut normed = None;
    for reader in weights.readers() {
        normed = sum(normed, back.through_linear(reader.projection, &inputs[&reader.kind]));
    }
    let normed = back.visit(AttnNormed.at(layer), normed);
    back.through_input_norm(weights.norm_before(), [ResidPre.at(layer), AttnUnit.at(layer)], normed)
}

fn mlp(back: &mut Backward, layer: usize, weights: &Mlp, stream: &Gradient) -> Result<Gradient> {
    let sites = [MlpRaw.at(layer), MlpOut.at(layer)];
    let output = back.out_of_stream(weights.norm_after(), sites, stream)?;
    let normed = match &weights.network {
        Network::Dense(projections) => {
            dense(back, layer, weights.activation, projections, &output)?
        }
        Network::Experts(experts) => {
            back.through_experts(layer, weights.activation, experts, &output)?
        }
    };
    let normed = back.visit(MlpNormed.at(layer), normed);
    let sites = [MlpIn.at(layer), MlpUnit.at(layer)];
    let input = back.through_input_norm(weights.norm_before(), sites, normed)?;
    Ok(back.visit(MlpIn.at(layer), input))
}

/// From a dense MLP's output to its normalised input.
fn dense(
    back: &mut Backward,
    layer: usize,
    activation: Activation,
    mlp: &Projections,
    output: &Gradient,
) -> Result<Gradient> {
    let neurons = back.through_linear(&mlp.output, output);
    let neurons = back.visit(MlpPost.at(layer), neurons);
    let linear = mlp.linear.as_ref().map(|_| MlpLinear.at(layer));
    let [pre, linear] = back.through_gate(activation, MlpPre.at(layer), linear, None, neurons)?;
    let pre = back.visit(MlpPre.at(layer), pre);
    let mut normed = back.through_linear(&mlp.input, &pre);
    if let Some(projection) = &mlp.linear {
        let linear = back.visit(MlpLinear.at(layer), linear);
        normed = sum(normed, back.through_linear(projection, &linear));
    }
    Ok(normed)
}

/// To the stream that gates a per-layer embedding, and to that embedding.
fn per_layer_embedding(
    back: &mut Backward,
    layer: usize,
    weights: &PerLayerEmbedding,
    stream: &Gradient,
) -> Result<[Gradient; 2]> {
    let sites = [PleRaw.at(layer), PleOut.at(layer)];
    let raw = back.out_of_stream(Some(&weights.norm_after), sites, stream)?;
    let gated = back.through_linear(&weights.output, &raw);
    let gated = back.visit(PlePost.at(layer), gated);
    let (pre, own) = (PlePre.at(layer), PleEmbed.at(layer));
    let [of_pre, of_own] = back.through_gate(weights.activation, pre, Some(own), None, gated)?;
    let of_pre = back.visit(pre, of_pre);
    let input = back.through_linear(&weights.gate, &of_pre);
    Ok([back.visit(PleIn.at(layer), input), back.visit(own, of_own)])
}
