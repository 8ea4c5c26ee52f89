//! The forward pass. There is only this one: a full pass is the case in which every row is dirty.
//!
//! Each step is named after the site that it fills. It computes only the rows that a change has
//! reached and that something looks at, then applies the interventions there, and copies out what
//! is read. So nothing of that shows here. Shapes are those of one row: one position of one run.

use super::{rows::Rows, state::Pass};
use crate::{
    Result,
    SiteKind::*,
    model::{Attention, Mlp, Network, Qkv},
};

pub(super) fn forward(pass: &mut Pass) -> Result<()> {
    let model = pass.model;
    let mut stream = pass.embed(); // [d_model]
    for (layer, block) in model.blocks().iter().enumerate() {
        let attn_out = attention(pass, layer, &block.attention, &stream);
        let mid = pass.add(ResidMid.at(layer), &stream, Some(&attn_out));
        let mlp_source = if block.parallel { &stream } else { &mid };
        let mlp_out = block.mlp().map(|weights| mlp(pass, layer, weights, mlp_source));
        stream = pass.add(ResidPost.at(layer), &mid, mlp_out.as_ref());
        pass.end_layer()?;
    }
    pass.hand_to_unembedding(&stream);
    pass.check()
}

fn attention<'p>(
    pass: &mut Pass<'p>,
    layer: usize,
    weights: &Attention,
    stream: &Rows,
) -> Rows<'p> {
    let sites = [AttnUnit.at(layer), AttnNormed.at(layer)];
    let normed = pass.normalize_input(sites, weights.norm_before(), stream); // [d_model]
    let [q, k, v] = pass.project_to_heads(layer, weights, &normed, stream); // [heads, d_head] each
    let q = pass.normalize_if_any(QNormed.at(layer), weights.norm_across_heads(Qkv::Query), q);
    let k = pass.normalize_if_any(KNormed.at(layer), weights.norm_across_heads(Qkv::Key), k);
    // This step also applies any norm within a head, and the rotary embedding.
    let z = pass.attend(layer, weights, &[q, k, v]); // [heads, d_head]
    let sum = if weights.norm_after().is_some() { AttnRaw } else { AttnOut };
    let sum = pass.sum_heads(sum.at(layer), weights, &z); // [d_model]
    pass.normalize_if_any(AttnOut.at(layer), weights.norm_after(), sum)
}

fn mlp<'p>(pass: &mut Pass<'p>, layer: usize, weights: &Mlp, stream: &Rows) -> Rows<'p> {
    let input = pass.hand_to_mlp(layer, stream); // [d_model]
    let sites = [MlpUnit.at(layer), MlpNormed.at(layer)];
    let normed = pass.normalize_input(sites, weights.norm_before(), &input); // [d_model]
    let sum = if weights.norm_after().is_some() { MlpRaw } else { MlpOut };
    let sum = match &weights.network {
        Network::Dense(dense) => {
            let neurons = pass.neurons(layer, weights.activation, dense, &normed); // [d_mlp]
            pass.project(sum.at(layer), &dense.output, &neurons) // [d_model]
        }
        Network::Experts(experts) => {
            pass.mix_experts(sum.at(layer), weights.activation, experts, &normed)
        }
    };
    pass.normalize_if_any(MlpOut.at(layer), weights.norm_after(), sum)
}
