//! GPT-2: learned positions, LayerNorm, and matrices stored `[in, out]`.

use crate::{
    Result,
    checkpoint::{Repo, config::Config, tensors::Tensors},
    kernels::Layout::InOut,
    model::{Block, Parts, Positions},
};

pub(super) fn build(config: &Config, repo: &Repo) -> Result<Parts> {
    let dims = config.dims([
        &["n_layer", "num_hidden_layers"],
        &["n_head", "num_attention_heads"],
        &["n_embd", "hidden_size"],
        &["n_inner"],
        &["n_positions", "max_position_embeddings"],
    ])?;
    config.divides(("n_head", dims.heads), ("n_embd", dims.d_model))?;
    let (d, d_mlp) = (dims.d_model, dims.d_mlp);
    let epsilon = config.non_negative(&["layer_norm_epsilon"], 1e-5)?;
    let activation = config.activation("activation_function", "gelu_new")?;
    let tied = config.flag("tie_word_embeddings", true)?;

    let mut tensors = Tensors::open(repo, "transformer.")?;
    let [embed, unembed] = tensors.embeddings(["wte", "lm_head"], tied, &dims)?;
    let positions = Positions::Learned(tensors.table("wpe", dims.context, &dims)?);
    let final_norm = tensors.layer_norm("ln_f", d, epsilon)?;
    let block = |layer| {
        let name = |part| format!("h.{layer}.{part}");
        Ok(Block {
            attn_norm: tensors.layer_norm(&name("ln_1"), d, epsilon)?,
            qkv: tensors.linear(&name("attn.c_attn"), InOut, [d, 3 * d], true)?.thirds(),
            qk_norms: None,
            window: usize::MAX,
            attn_out: tensors.linear(&name("attn.c_proj"), InOut, [d, d], true)?,
            mlp_norm: tensors.layer_norm(&name("ln_2"), d, epsilon)?,
            mlp_in: tensors.linear(&name("mlp.c_fc"), InOut, [d, d_mlp], true)?,
            mlp_linear: None,
            mlp_out: tensors.linear(&name("mlp.c_proj"), InOut, [d_mlp, d], true)?,
        })
    };
    let blocks = (0..dims.layers).map(block).collect::<Result<_>>()?;
    tensors.finish(dims.layers)?;
    let special = config.special_tokens();
    Ok(Parts {
        dims,
        embed,
        positions,
        blocks,
        parallel: false,
        activation,
        final_norm,
        unembed,
        special,
    })
}
