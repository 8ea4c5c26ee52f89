//! OLMo 2: norms after attention and the MLP instead of before, and on queries and keys across heads.
//!
//! OLMo 3 has a window in three layers of four, and scales its rotary embedding only in the others.

use serde_json::json;

use super::llama_like::{Design, QkNorms, stated_window, windows};
use crate::{
    Result,
    checkpoint::{
        config::Config,
        rope::{self, Defaults},
        tensors::Origin,
    },
    model::Parts,
};

pub(super) fn second(config: &Config, origin: &Origin) -> Result<Parts> {
    read(config, Defaults::WHOLE_HEAD)?.build(origin)
}

pub(super) fn third(config: &Config, origin: &Origin) -> Result<Parts> {
    const ROTARY: Defaults = Defaults { theta: 500_000.0, share: None };
    let config = &config.with_defaults(&json!({"sliding_window": 4096}));
    let [full, sliding] = rope::by_type_of_layer(config)?;
    // transformers 4 gives another base at the top to every layer, and transformers 5 only to some.
    if sliding.get(&["rope_parameters.rope_theta"])?.is_none() {
        config.only(&json!({"rope_theta": ROTARY.theta}))?;
    }
    let mut design = read(&full, ROTARY)?;
    design.windows = windows(config, &design.dims, stated_window(config)?, |layer| layer % 4 != 3)?;
    design.read_local_rotary(&sliding, ROTARY)?;
    design.build(origin)
}

fn read(config: &Config, rotary: Defaults) -> Result<Design> {
    let mut design = Design::read(&config.with_defaults(&json!({"rms_norm_eps": 1e-5})), rotary)?;
    design.attention_norms = [None, Some("post_attention_layernorm")];
    design.mlp_norms = [None, Some("post_feedforward_layernorm")];
    design.qk_norms = QkNorms::AcrossHeads;
    Ok(design)
}
