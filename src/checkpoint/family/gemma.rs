//! Gemma: Llama with scaled embeddings and gains of `1 + w`.
//!
//! Gemma 2 adds norms after attention and the MLP, soft caps, and a window in every other layer.
//! Gemma 3 has norms on queries and keys in place of the caps, and another rotary base in the layers
//! that have a window.

use serde_json::json;

use super::{
    llama_like::{Design, QkNorms, windows},
    multimodal::{text_config, text_tensors},
};
use crate::{
    Result,
    checkpoint::{
        config::Config,
        rope::{self, Defaults},
        tensors::Origin,
    },
    model::Parts,
};

pub(super) fn first(config: &Config, origin: &Origin) -> Result<Parts> {
    let mut config = config.with_defaults(&json!({"num_key_value_heads": 16}));
    // The published configs say `gelu`, and mean its approximation.
    if config.text(&["hidden_act"], Some("gelu"))? == "gelu" {
        config.values.insert("hidden_act".into(), "gelu_pytorch_tanh".into());
    }
    // Releases of transformers disagree on which of the two names counts, so they must agree.
    config.get(&["hidden_act", "hidden_activation"])?;
    read(&config, Defaults::WHOLE_HEAD)?.build(origin)
}

pub(super) fn second(config: &Config, origin: &Origin) -> Result<Parts> {
    let config = config.with_defaults(&json!({
        "vocab_size": 256_000, "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
    }));
    read_later(&config, Defaults::WHOLE_HEAD, 2)?.build(origin)
}

pub(super) fn third(config: &Config, origin: &Origin) -> Result<Parts> {
    read_third(config)?.build(origin)
}

/// The text model of a multimodal checkpoint. The vision tower is left out.
pub(super) fn third_with_vision(config: &Config, origin: &Origin) -> Result<Parts> {
    let text = text_config(config, "gemma3_text")?;
    // The multimodal class of transformers does not apply this cap either.
    text.only(&json!({"final_logit_softcapping": null}))?;
    let design = read_third(&text)?;
    design.build_from(text_tensors(config, &text, origin)?)
}

/// What all three have.
fn read(config: &Config, rotary: Defaults) -> Result<Design> {
    let config = config.with_defaults(&json!({
        "head_dim": 256, "tie_word_embeddings": true, "bos_token_id": 2, "eos_token_id": 1,
    }));
    let mut design = Design::read(&config, rotary)?;
    design.gains_start_at_one = true;
    design.embed_scale = (design.dims.d_model as f64).sqrt();
    Ok(design)
}

/// What Gemma 2 and 3 have. Unless the config lists the layers' types, the last layer of each
/// `period` sees every key, and the others have the window.
pub(super) fn read_later(config: &Config, rotary: Defaults, period: usize) -> Result<Design> {
    // The text model of a multimodal checkpoint states only what differs from these.
    let config = &config.with_defaults(&json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096,
    }));
    let mut design = read(config, rotary)?;
    design.attention_norms[1] = Some("post_attention_layernorm");
    design.mlp_norms = [Some("pre_feedforward_layernorm"), Some("post_feedforward_layernorm")];
    design.activation = config.activation("hidden_activation", "gelu_pytorch_tanh")?;
    design.scale = 1.0 / config.positive(&["query_pre_attn_scalar"], Some(256.0))?.sqrt();
    design.score_cap = config.positive_if_any(&["attn_logit_softcapping"])?;
    design.logit_cap = config.positive_if_any(&["final_logit_softcapping"])?;
    let window = config.size(&["sliding_window"], None, usize::MAX - 1)?;
    design.windows = windows(config, &design.dims, window, |layer| (layer + 1) % period != 0)?;
    Ok(design)
}

fn read_third(config: &Config) -> Result<Design> {
    // transformers reads a cap on Gemma 3's scores and then does not apply it.
    config.only(&json!({"attn_logit_softcapping": null}))?;
    let config =
        config.with_defaults(&json!({"vocab_size": 262_208, "max_position_embeddings": 131_072}));
    let period = config.size(&["sliding_window_pattern"], Some(6), usize::MAX)?;
    let [full, mut sliding] = rope::by_type_of_layer(&config)?;
    sliding.values.insert("rope_theta".into(), config.value("rope_local_base_freq").clone());
    let mut design = read_later(&full, Defaults { theta: 1e6, share: None }, period)?;
    design.qk_norms = QkNorms::EachHead;
    design.read_local_rotary(&sliding, Defaults::WHOLE_HEAD)?;
    Ok(design)
}
