//! GPT-2: learned positions, LayerNorm, and matrices stored `[in, out]`.

use crate::{
    Dims, Result,
    checkpoint::{config::Config, tensors::Origin, tensors::Tensors},
    kernels::Layout::InOut,
    model::{Attention, Block, Parts},
};

pub(super) fn build(config: &Config, origin: &Origin) -> Result<Parts> {
    let dims = dims(config)?;
    let d = dims.d_model;
    let epsilon = config.non_negative(&["layer_norm_epsilon"], 1e-5)?;
    let activation = config.activation("activation_function", "gelu_new")?;
    let tied = config.flag("tie_word_embeddings", true)?;

    let mut tensors = Tensors::open(config, origin, "transformer.")?;
    let embeddings = tensors.embeddings(["wte", "lm_head"], tied, &dims)?;
    let positions = Some(tensors.table("wpe", dims.context, &dims)?);
    let final_norm = tensors.layer_norm("ln_f", d, epsilon)?;
    let block = |layer| {
        let name = |part| format!("h.{layer}.{part}");
        let norm_before = Some(tensors.layer_norm(&name("ln_1"), d, epsilon)?);
        let qkv = tensors.linear(&name("attn.c_attn"), InOut, [d, 3 * d], true)?.thirds();
        let output = tensors.linear(&name("attn.c_proj"), InOut, [d, d], true)?;
        let attention = Attention { norm_before, ..Attention::new(&dims, qkv, output) };
        let norm = tensors.layer_norm(&name("ln_2"), d, epsilon)?;
        let names = [&*name("mlp.c_fc"), &*name("mlp.c_proj")];
        let mlp = tensors.plain_mlp(norm, activation, names, InOut, &dims, true)?;
        Ok(Block::new(attention, Some(mlp)))
    };
    let blocks = (0..dims.layers).map(block).collect::<Result<_>>()?;
    tensors.finish(dims.layers)?;
    let parts = Parts::new(dims, embeddings, blocks, final_norm, config.special_tokens());
    Ok(Parts { positions, ..parts })
}

/// The sizes, under the names that GPT-J has too.
pub(super) fn dims(config: &Config) -> Result<Dims> {
    let dims = config.dims([
        &["n_layer", "num_hidden_layers"],
        &["n_head", "num_attention_heads"],
        &["n_embd", "hidden_size"],
        &["n_inner"],
        &["n_positions", "max_position_embeddings"],
    ])?;
    config.divides(("n_head", dims.heads), ("n_embd", dims.d_model))?;
    Ok(dims)
}
