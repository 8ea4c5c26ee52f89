//! Mixtures of experts: Mixtral is Mistral with them, and Qwen3-MoE is Qwen3. OLMoE has Llama's
//! layout, with OLMo 2's norms on queries and keys.

use serde_json::json;

use super::{
    gated::Mixture,
    llama::qwens_window,
    llama_like::{Design, QkNorms, stated_window},
};
use crate::{
    Result,
    checkpoint::{config::Config, rope::Defaults, tensors::Origin},
    limits,
    model::Parts,
};

pub(super) fn mixtral(config: &Config, origin: &Origin) -> Result<Parts> {
    let config = config.with_defaults(&json!({"rms_norm_eps": 1e-5, "num_key_value_heads": 8}));
    let mut design = Design::read(&config, Defaults { theta: 1e6, share: None })?;
    design.windows.fill(stated_window(&config)?);
    design.mixture = Some(Mixture {
        module: "block_sparse_moe",
        names: ["w1", "w3", "w2"],
        renormalizes: true,
        ..Mixture::read(&config, [8, 2], design.dims.d_mlp)?
    });
    design.build(origin)
}

pub(super) fn olmoe(config: &Config, origin: &Origin) -> Result<Parts> {
    let config = config.with_defaults(&json!({"rms_norm_eps": 1e-5}));
    let mut design = Design::read(&config, Defaults::WHOLE_HEAD)?;
    design.qk_norms = QkNorms::AcrossHeads;
    design.mixture = Some(Mixture::read(&config, [64, 8], design.dims.d_mlp)?);
    design.build(origin)
}

pub(super) fn qwen3_moe(config: &Config, origin: &Origin) -> Result<Parts> {
    let config = config.with_defaults(&json!({"num_key_value_heads": 4}));
    let mut design = Design::read(&config, Defaults::WHOLE_HEAD)?;
    design.qk_norms = QkNorms::EachHead;
    design.windows.fill(qwens_window(&config)?);
    let width = config.size(&["moe_intermediate_size"], Some(768), limits::NEURONS)?;
    let step = config.size(&["decoder_sparse_step"], Some(1), usize::MAX)?;
    let listed =
        config.list("mlp_only_layers", "layers", |layer| layer.as_u64())?.unwrap_or_default();
    let is_dense = |&layer: &usize| listed.contains(&(layer as u64)) || (layer + 1) % step != 0;
    let dense_layers = (0..design.dims.layers).filter(is_dense).collect();
    design.mixture = Some(Mixture { dense_layers, ..Mixture::read(&config, [128, 8], width)? });
    design.build(origin)
}
