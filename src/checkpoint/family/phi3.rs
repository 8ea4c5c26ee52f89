//! Phi-3 and Phi-4: Llama with fused projections, a window, and rotary that may be partial.

use serde_json::json;

use super::llama_like::{Design, stated_window};
use crate::{
    Result,
    checkpoint::{config::Config, rope::Defaults, tensors::Origin},
    model::Parts,
};

pub(super) fn build(config: &Config, origin: &Origin) -> Result<Parts> {
    let defaults = json!({"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096});
    let config = config.with_defaults(&defaults);
    config.only(&json!({"attention_bias": false}))?;
    let mut design = Design::read(&config, Defaults::share(1.0))?;
    design.is_fused = true;
    design.windows.fill(stated_window(&config)?);
    design.build(origin)
}
