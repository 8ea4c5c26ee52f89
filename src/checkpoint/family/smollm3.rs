//! SmolLM3: Llama with no rotary embedding in every fourth layer.

use serde_json::json;

use super::llama_like::{Design, stated_window, windows};
use crate::{
    Result,
    checkpoint::{config::Config, rope::Defaults, tensors::Origin},
    model::Parts,
};

pub(super) fn build(config: &Config, origin: &Origin) -> Result<Parts> {
    let config =
        &config.with_defaults(&json!({"num_key_value_heads": 4, "tie_word_embeddings": true}));
    let mut design = Design::read(config, Defaults { theta: 2e6, share: None })?;
    design.mlp_bias = config.flag("mlp_bias", false)?;

    // Despite its name, the list has a 1 for each layer that has the embedding.
    let layers = design.dims.layers;
    let period = config.size(&["no_rope_layer_interval"], Some(4), usize::MAX)?;
    let flag = |value: &serde_json::Value| value.as_bool().or(value.as_u64().map(|flag| flag != 0));
    let is_rotary = config.list("no_rope_layers", "0 and 1", flag)?;
    let is_rotary = is_rotary.unwrap_or_else(|| (1..=layers).map(|n| n % period != 0).collect());
    if is_rotary.len() < layers {
        return Err(config.invalid(format!("expected `no_rope_layers` to list {layers} layers")));
    }
    for (rotation, &is_rotary) in design.rotations.iter_mut().zip(&is_rotary) {
        rotation.take_if(|_| !is_rotary);
    }
    let slides = config.flag("use_sliding_window", false)?;
    let window = stated_window(config)?;
    design.windows = windows(config, &design.dims, window, |layer| slides && !is_rotary[layer])?;
    design.build(origin)
}
