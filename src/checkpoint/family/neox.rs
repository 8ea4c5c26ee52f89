//! GPT-NeoX and Pythia: partial rotary, LayerNorm, and attention beside the MLP.

use crate::{
    Result,
    checkpoint::{
        config::{Config, USUAL_DIMS},
        rope,
        tensors::Origin,
        tensors::Tensors,
    },
    kernels::Layout::OutIn,
    model::{Attention, Block, Parts},
};

pub(super) fn build(config: &Config, origin: &Origin) -> Result<Parts> {
    let mut dims = config.dims(USUAL_DIMS)?;
    config.divides(("num_attention_heads", dims.heads), ("hidden_size", dims.d_model))?;
    // transformers takes the number of rotated dimensions from this, and the heads' size from the width.
    config.only(&serde_json::json!({"head_dim": dims.d_head}))?;
    let d = dims.d_model;
    let epsilon = config.non_negative(&["layer_norm_eps"], 1e-5)?;
    let activation = config.activation("hidden_act", "gelu")?;
    let rotation = rope::read(config, &mut dims, rope::Defaults::share(0.25))?;
    let parallel = config.flag("use_parallel_residual", true)?;
    let bias = config.flag("attention_bias", true)?;
    let tied = config.flag("tie_word_embeddings", false)?;

    let mut tensors = Tensors::open(config, origin, "gpt_neox.")?;
    let unembedding = if tensors.has("lm_head.weight") { "lm_head" } else { "embed_out" };
    let embeddings = tensors.embeddings(["embed_in", unembedding], tied, &dims)?;
    let final_norm = tensors.layer_norm("final_layer_norm", d, epsilon)?;
    let block = |layer| {
        let name = |part| format!("layers.{layer}.{part}");
        let norm_before = Some(tensors.layer_norm(&name("input_layernorm"), d, epsilon)?);
        let fused = tensors.linear(&name("attention.query_key_value"), OutIn, [d, 3 * d], bias)?;
        let output = tensors.linear(&name("attention.dense"), OutIn, [d, d], bias)?;
        let qkv =
            if tensors.are_of_gguf { fused.thirds() } else { fused.split_by_head(dims.d_head) };
        let attention = Attention {
            norm_before,
            rotation: Some(rotation.clone()),
            ..Attention::new(&dims, qkv, output)
        };
        let norm = tensors.layer_norm(&name("post_attention_layernorm"), d, epsilon)?;
        let names = [&*name("mlp.dense_h_to_4h"), &*name("mlp.dense_4h_to_h")];
        let mlp = tensors.plain_mlp(norm, activation, names, OutIn, &dims, true)?;
        Ok(Block { parallel, ..Block::new(attention, Some(mlp)) })
    };
    let blocks = (0..dims.layers).map(block).collect::<Result<_>>()?;
    tensors.finish(dims.layers)?;
    Ok(Parts::new(dims, embeddings, blocks, final_norm, config.special_tokens()))
}
