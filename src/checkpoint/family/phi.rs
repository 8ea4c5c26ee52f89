//! Phi-1 and Phi-2: partial rotary, one LayerNorm for attention and the MLP beside it, and a bias on
//! the unembedding.

use super::llama_like::grouped_dims;
use crate::{
    Result,
    checkpoint::{config::Config, rope, tensors::Origin, tensors::Tensors},
    kernels::Layout::OutIn,
    model::{Attention, Block, Parts},
};

pub(super) fn build(config: &Config, origin: &Origin) -> Result<Parts> {
    let mut dims = grouped_dims(config)?;
    let d = dims.d_model;
    let epsilon = config.non_negative(&["layer_norm_eps"], 1e-5)?;
    let activation = config.activation("hidden_act", "gelu_new")?;
    let rotation = rope::read(config, &mut dims, rope::Defaults::share(0.5))?;
    let has_qk_norms = config.flag("qk_layernorm", false)?;
    let tied = config.flag("tie_word_embeddings", false)?;

    let mut tensors = Tensors::open(config, origin, "model.")?;
    let [embed, mut unembed] = tensors.embeddings(["embed_tokens", "lm_head"], tied, &dims)?;
    unembed.bias = Some(tensors.vector("lm_head.bias", dims.vocab)?);
    let final_norm = tensors.layer_norm("final_layernorm", d, epsilon)?;
    let block = |layer| {
        let name = |part| format!("layers.{layer}.{part}");
        let norm = tensors.layer_norm(&name("input_layernorm"), d, epsilon)?;
        let mut head_norm = |part| tensors.layer_norm(&name(part), dims.d_head, epsilon);
        let qk_norms = match has_qk_norms {
            true => {
                Some([head_norm("self_attn.q_layernorm")?, head_norm("self_attn.k_layernorm")?])
            }
            false => None,
        };
        let qkv = tensors.separate_qkv(&name("self_attn"), &dims, true)?;
        let output =
            tensors.linear(&name("self_attn.dense"), OutIn, [dims.heads * dims.d_head, d], true)?;
        let attention = Attention {
            norm_before: Some(norm.clone()),
            qk_norms,
            rotation: Some(rotation.clone()),
            ..Attention::new(&dims, qkv, output)
        };
        let names = [&*name("mlp.fc1"), &*name("mlp.fc2")];
        let mlp = tensors.plain_mlp(norm, activation, names, OutIn, &dims, true)?;
        Ok(Block { parallel: true, ..Block::new(attention, Some(mlp)) })
    };
    let blocks = (0..dims.layers).map(block).collect::<Result<_>>()?;
    tensors.finish(dims.layers)?;
    Ok(Parts::new(dims, [embed, unembed], blocks, final_norm, config.special_tokens()))
}
