//! Llama and its nearest relatives. Mistral adds a sliding window, Qwen2 biases on queries, keys and
//! values, and Qwen3 a norm on each query and key.

use serde_json::json;

use super::llama_like::{Design, QkNorms, stated_window, windows};
use crate::{
    Result,
    checkpoint::{config::Config, rope::Defaults, tensors::Origin},
    model::Parts,
};

pub(super) fn llama(config: &Config, origin: &Origin) -> Result<Parts> {
    // The first conversions of Llama state no context.
    let config = &config.with_defaults(&json!({"max_position_embeddings": 2048}));
    let design = read(config)?;
    let window = stated_window(config)?;
    if window < design.dims.context {
        return Err(config.unsupported(
            "sliding_window",
            window,
            "llama has no window; mistral has",
        ));
    }
    with_windows(design, config, usize::MAX, 0)?.build(origin)
}

pub(super) fn mistral(config: &Config, origin: &Origin) -> Result<Parts> {
    let config = &config.with_defaults(&json!({"num_key_value_heads": 8}));
    with_windows(read(config)?, config, usual_window(config)?, 0)?.build(origin)
}

pub(super) fn qwen2(config: &Config, origin: &Origin) -> Result<Parts> {
    let mut design = qwen(config)?;
    design.qkv_bias = true;
    design.out_bias = false;
    design.build(origin)
}

pub(super) fn qwen3(config: &Config, origin: &Origin) -> Result<Parts> {
    let mut config = config.clone();
    if config.get(&["head_dim"])?.is_none() {
        config.values.insert("head_dim".into(), 128.into());
    }
    let mut design = qwen(&config)?;
    design.qk_norms = QkNorms::EachHead;
    design.build(origin)
}

fn read(config: &Config) -> Result<Design> {
    let mut design = Design::read(config, Defaults::WHOLE_HEAD)?;
    design.mlp_bias = config.flag("mlp_bias", false)?;
    Ok(design)
}

fn qwen(config: &Config) -> Result<Design> {
    let first = config.count(&["max_window_layers"], Some(28), usize::MAX)?;
    with_windows(read(config)?, config, qwens_window(config)?, first)
}

/// Unless the config lists the layers' types, those from `first` on have the window.
fn with_windows(
    mut design: Design,
    config: &Config,
    window: usize,
    first: usize,
) -> Result<Design> {
    design.windows = windows(config, &design.dims, window, |layer| layer >= first)?;
    Ok(design)
}

pub(super) fn qwens_window(config: &Config) -> Result<usize> {
    if config.flag("use_sliding_window", false)? {
        return usual_window(config);
    }
    config.ignore("sliding_window");
    Ok(usize::MAX)
}

fn usual_window(config: &Config) -> Result<usize> {
    stated_window(&config.with_defaults(&json!({"sliding_window": 4096})))
}
