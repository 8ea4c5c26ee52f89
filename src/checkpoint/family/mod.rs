//! One file for each way of naming and laying out a transformer's weights.

mod gpt2;
mod llama;
mod neox;

use super::{Repo, config::Config};
use crate::{Result, model::Parts};

/// Each family reads its whole config before it opens the weights, so that a refusal costs no download.
pub(super) fn build(config: &Config, repo: &Repo) -> Result<Parts> {
    let build = match config.text(&["model_type"], None)? {
        "gpt2" => gpt2::build,
        "gpt_neox" => neox::build,
        "llama" | "mistral" | "qwen2" | "qwen3" => llama::build,
        other => {
            let supported = "the families are gpt2, gpt_neox, llama, mistral, qwen2 and qwen3";
            return Err(config.unsupported("model_type", other, supported));
        }
    };
    config.refuse_unimplemented()?;
    build(config, repo)
}
