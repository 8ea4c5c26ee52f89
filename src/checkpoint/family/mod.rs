//! One file for each way of naming and laying out a transformer's weights.

mod experts;
mod gated;
mod gemma;
mod gemma4;
mod gpt2;
mod gpt_neo;
mod gpt_oss;
mod gptj;
mod llama;
mod llama_like;
mod multimodal;
mod neox;
mod olmo;
mod opt;
mod phi;
mod phi3;
mod qwen3_5;
mod smollm3;
mod toy;

use super::{config::Config, tensors::Origin};
use crate::{Result, model::Parts};

type Build = fn(&Config, &Origin) -> Result<Parts>;

/// Each `model_type`, and what reads it.
const FAMILIES: [(&str, Build); 28] = [
    ("gemma", gemma::first),
    ("gemma2", gemma::second),
    ("gemma3", gemma::third_with_vision),
    ("gemma3_text", gemma::third),
    ("gemma4", gemma4::build),
    ("gemma4_text", gemma4::build),
    ("gpt2", gpt2::build),
    ("gpt_neo", gpt_neo::build),
    ("gpt_neox", neox::build),
    ("gpt_oss", gpt_oss::build),
    ("gptj", gptj::build),
    ("llama", llama::llama),
    ("mistral", llama::mistral),
    ("mixtral", experts::mixtral),
    ("olmo2", olmo::second),
    ("olmo3", olmo::third),
    ("olmoe", experts::olmoe),
    ("opt", opt::build),
    ("phi", phi::build),
    ("phi3", phi3::build),
    ("qwen2", llama::qwen2),
    ("qwen3", llama::qwen3),
    ("qwen3_5", qwen3_5::dense),
    ("qwen3_5_moe", qwen3_5::with_experts),
    ("qwen3_5_moe_text", qwen3_5::with_experts),
    ("qwen3_5_text", qwen3_5::dense),
    ("qwen3_moe", experts::qwen3_moe),
    ("smollm3", smollm3::build),
];

pub(super) fn build(config: &Config, origin: &Origin) -> Result<Parts> {
    if toy::is_described_by(config) {
        return toy::build(config, origin);
    }
    let model_type = config.text(&["model_type"], None)?;
    let Some((_, build)) = FAMILIES.iter().find(|(name, ..)| *name == model_type) else {
        let names = FAMILIES.map(|(name, ..)| name).join(", ");
        return Err(config.unsupported(
            "model_type",
            model_type,
            &format!("the families are {names}"),
        ));
    };
    build(config, origin)
}
