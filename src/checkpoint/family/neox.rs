//! GPT-NeoX and Pythia: partial rotary, LayerNorm, and attention beside the MLP.

use crate::{
    Result,
    checkpoint::{
        Repo,
        config::{Config, USUAL_DIMS},
        rope,
        tensors::Tensors,
    },
    kernels::Layout::OutIn,
    model::{Block, Parts},
};

pub(super) fn build(config: &Config, repo: &Repo) -> Result<Parts> {
    let dims = config.dims(USUAL_DIMS)?;
    config.divides(("num_attention_heads", dims.heads), ("hidden_size", dims.d_model))?;
    let (d, d_mlp) = (dims.d_model, dims.d_mlp);
    let epsilon = config.non_negative(&["layer_norm_eps"], 1e-5)?;
    let activation = config.activation("hidden_act", "gelu")?;
    let positions = rope::read(config, &dims, Some(0.25))?;
    let parallel = config.flag("use_parallel_residual", true)?;
    let bias = config.flag("attention_bias", true)?;
    let tied = config.flag("tie_word_embeddings", false)?;

    let mut tensors = Tensors::open(repo, "gpt_neox.")?;
    let [embed, unembed] = tensors.embeddings(["embed_in", "embed_out"], tied, &dims)?;
    let final_norm = tensors.layer_norm("final_layer_norm", d, epsilon)?;
    let block = |layer| {
        let name = |part| format!("layers.{layer}.{part}");
        Ok(Block {
            attn_norm: tensors.layer_norm(&name("input_layernorm"), d, epsilon)?,
            qkv: tensors
                .linear(&name("attention.query_key_value"), OutIn, [d, 3 * d], bias)?
                .thirds_by_head(dims.d_head),
            qk_norms: None,
            window: usize::MAX,
            attn_out: tensors.linear(&name("attention.dense"), OutIn, [d, d], bias)?,
            mlp_norm: tensors.layer_norm(&name("post_attention_layernorm"), d, epsilon)?,
            mlp_in: tensors.linear(&name("mlp.dense_h_to_4h"), OutIn, [d, d_mlp], true)?,
            mlp_linear: None,
            mlp_out: tensors.linear(&name("mlp.dense_4h_to_h"), OutIn, [d_mlp, d], true)?,
        })
    };
    let blocks = (0..dims.layers).map(block).collect::<Result<_>>()?;
    tensors.finish(dims.layers)?;
    let special = config.special_tokens();
    Ok(Parts { dims, embed, positions, blocks, parallel, activation, final_norm, unembed, special })
}
