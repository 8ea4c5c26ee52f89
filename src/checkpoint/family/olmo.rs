//! OLMo 2: norms after attention and the MLP instead of before, and on queries and keys across heads.

use serde_json::json;

use super::llama_like::{Design, QkNorms};
use crate::{
    Result,
    checkpoint::{config::Config, rope::Defaults, tensors::Origin},
    model::Parts,
};

pub(super) fn build(config: &Config, origin: &Origin) -> Result<Parts> {
    let config = config.with_defaults(&json!({"rms_norm_eps": 1e-5}));
    let mut design = Design::read(&config, Defaults::WHOLE_HEAD)?;
    design.attention_norms = [None, Some("post_attention_layernorm")];
    design.mlp_norms = [None, Some("post_feedforward_layernorm")];
    design.qk_norms = QkNorms::AcrossHeads;
    design.build(origin)
}
