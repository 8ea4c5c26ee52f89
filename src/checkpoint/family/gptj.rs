//! GPT-J: interleaved partial rotary, one LayerNorm for attention and the MLP beside it, and a bias
//! on the unembedding.

use serde_json::json;

use crate::{
    Result,
    checkpoint::{config::Config, tensors::Origin, tensors::Tensors},
    kernels::Layout::OutIn,
    model::{Attention, Block, Parts, Rope, Rotation},
};

pub(super) fn build(config: &Config, origin: &Origin) -> Result<Parts> {
    let config = config.with_defaults(&json!({"rotary_dim": 64}));
    let dims = super::gpt2::dims(&config)?;
    let d = dims.d_model;
    let epsilon = config.non_negative(&["layer_norm_epsilon"], 1e-5)?;
    let activation = config.activation("activation_function", "gelu_new")?;
    let rotated = config.size(&["rotary_dim"], None, dims.d_head)?;
    if !rotated.is_multiple_of(2) {
        return Err(config.invalid(format!("`rotary_dim` is {rotated}; expected an even number")));
    }
    let rotation =
        Rotation::new(Rope { interleaved: true, ..Rope::plain(10_000.0, rotated) }, &dims);
    let tied = config.flag("tie_word_embeddings", false)?;

    let mut tensors = Tensors::open(&config, origin, "transformer.")?;
    let [embed, mut unembed] = tensors.embeddings(["wte", "lm_head"], tied, &dims)?;
    unembed.bias = Some(tensors.vector("lm_head.bias", dims.vocab)?);
    let final_norm = tensors.layer_norm("ln_f", d, epsilon)?;
    let block = |layer| {
        let name = |part| format!("h.{layer}.{part}");
        let norm = tensors.layer_norm(&name("ln_1"), d, epsilon)?;
        let qkv = tensors.separate_qkv(&name("attn"), &dims, false)?;
        let output = tensors.linear(&name("attn.out_proj"), OutIn, [d, d], false)?;
        let attention = Attention {
            norm_before: Some(norm.clone()),
            rotation: Some(rotation.clone()),
            ..Attention::new(&dims, qkv, output)
        };
        let names = [&*name("mlp.fc_in"), &*name("mlp.fc_out")];
        let mlp = tensors.plain_mlp(norm, activation, names, OutIn, &dims, true)?;
        Ok(Block { parallel: true, ..Block::new(attention, Some(mlp)) })
    };
    let blocks = (0..dims.layers).map(block).collect::<Result<_>>()?;
    tensors.finish(dims.layers)?;
    Ok(Parts::new(dims, [embed, unembed], blocks, final_norm, config.special_tokens()))
}
