//! The forward pass. There is only this one: a full pass is the case in which every row is dirty.
//!
//! Each step is named after the site that it fills. It computes only the rows that a change has
//! reached and that something looks at, then applies the interventions there, and copies out what
//! is read. So nothing of that shows here. Shapes are those of one row: one position of one run.

use std::collections::BTreeMap;

use super::{rows::Rows, state::Pass};
use crate::{
    Result,
    SiteKind::*,
    engine::run::Receiver,
    model::{Attention, Mlp, Network, PerLayerEmbedding, Qkv},
};

/// The keys and values of the layers that lend theirs to later ones.
type Lent<'p> = BTreeMap<usize, [Rows<'p>; 2]>;

pub(super) fn forward(pass: &mut Pass) -> Result<()> {
    let model = pass.model;
    let (mut stream, embedding) = pass.embed(); // [d_model]
    // Only per-layer embeddings read it again, and otherwise its matrix can serve the layers.
    let embedding = (model.dims().d_ple > 0).then_some(embedding);
    let mut lent = Lent::new();
    for (layer, block) in model.blocks().iter().enumerate() {
        let attn_out = attention(pass, layer, &block.attention, &stream, &mut lent);
        let mut late = pass.add(ResidMid.at(layer), &stream, Some(&attn_out));
        let mlp_source = if block.parallel { &stream } else { &late };
        let mut last_term = block.mlp().map(|weights| mlp(pass, layer, weights, mlp_source));
        if let Some((weights, embedding)) = block.ple.as_ref().zip(embedding.as_ref()) {
            late = pass.add(ResidLate.at(layer), &late, last_term.as_ref());
            last_term = Some(per_layer_embedding(pass, layer, weights, &late, embedding));
        }
        stream = pass.add_and_scale(ResidPost.at(layer), &late, last_term.as_ref(), block.scale);
        pass.end_layer(block.scale)?;
    }
    pass.hand_to_unembedding(&stream);
    pass.check()
}

fn attention<'p>(
    pass: &mut Pass<'p>,
    layer: usize,
    weights: &Attention,
    stream: &Rows,
    lent: &mut Lent<'p>,
) -> Rows<'p> {
    let sites = [AttnUnit.at(layer), AttnNormed.at(layer)];
    let normed = pass.normalize_input(sites, weights.norm_before(), stream); // [d_model]
    let mut inputs = pass.project_to_heads(layer, weights, &normed, stream); // [heads, d_head] each
    let mut take = |kind| inputs.remove(&kind).expect("the layer has this projection");
    let site = if weights.gate.is_some() { Ungated } else { Z }.at(layer);
    let mut z = if let Some(delta) = &weights.delta {
        pass.recur(site, &delta.rule, &Attention::RECURRENT_INPUTS.map(&mut take))
    } else {
        let [of_query, of_key] = [Qkv::Query, Qkv::Key].map(|it| weights.norm_across_heads(it));
        let q = pass.normalize_if_any(QNormed.at(layer), of_query, take(Q));
        let owner = weights.lender.unwrap_or(layer);
        let [k, v] = lent.entry(owner).or_insert_with(|| {
            let k = pass.normalize_if_any(KNormed.at(layer), of_key, take(K));
            [k, pass.normalize_if_any(VNormed.at(layer), weights.head_norm(Qkv::Value), take(V))]
        });
        // This step also applies any norm within a query or a key, and the rotary embedding.
        let z = pass.attend(site, weights, [&q, k, v]); // [heads, d_head]
        let later = &pass.model.blocks()[layer + 1..];
        lent.retain(|&owner, _| later.iter().any(|block| block.attention.lender == Some(owner)));
        z
    };
    if let Some(gate) = &weights.gate {
        let gated =
            pass.gate(Z.at(layer), gate.activation, &take(AttnGate), Some(&z), gate.norm.as_ref());
        z = pass.intervene_and_read(gated);
    }
    let sum = if weights.norm_after().is_some() { AttnRaw } else { AttnOut };
    let sum = pass.sum_heads(sum.at(layer), weights, &z); // [d_model]
    pass.normalize_if_any(AttnOut.at(layer), weights.norm_after(), sum)
}

fn mlp<'p>(pass: &mut Pass<'p>, layer: usize, weights: &Mlp, stream: &Rows) -> Rows<'p> {
    let input = pass.hand_to(Receiver::Mlp(layer), MlpIn.at(layer), stream); // [d_model]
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

/// `embedding` is the tokens' usual one.
fn per_layer_embedding<'p>(
    pass: &mut Pass<'p>,
    layer: usize,
    weights: &PerLayerEmbedding,
    stream: &Rows,
    embedding: &Rows,
) -> Rows<'p> {
    let own = pass.embed_for_layer(layer, weights, embedding); // [d_ple]
    let input = pass.hand_to(Receiver::Ple(layer), PleIn.at(layer), stream); // [d_model]
    let pre = pass.project(PlePre.at(layer), &weights.gate, &input); // [d_ple]
    let gated = pass.gate(PlePost.at(layer), weights.activation, &pre, Some(&own), None);
    let gated = pass.intervene_and_read(gated);
    let raw = pass.project(PleRaw.at(layer), &weights.output, &gated); // [d_model]
    pass.normalize_if_any(PleOut.at(layer), Some(&weights.norm_after), raw)
}
