//! OPT: GPT-2 with other names, and two unused rows at the start of its table of positions.

use crate::{
    Result,
    checkpoint::{config::Config, tensors::Origin, tensors::Tensors},
    kernels::Layout::OutIn,
    model::{Attention, Block, Parts},
};

const FIRST_POSITION: usize = 2;
/// The config has no setting for it.
const EPSILON: f64 = 1e-5;

pub(super) fn build(config: &Config, origin: &Origin) -> Result<Parts> {
    let dims = config.dims([
        &["num_hidden_layers"],
        &["num_attention_heads"],
        &["hidden_size"],
        &["ffn_dim"],
        &["max_position_embeddings"],
    ])?;
    config.divides(("num_attention_heads", dims.heads), ("hidden_size", dims.d_model))?;
    let d = dims.d_model;
    if !config.flag("do_layer_norm_before", true)? {
        let reason = "OPT-350m normalises the stream itself, which then is no sum of terms";
        return Err(config.unsupported("do_layer_norm_before", false, reason));
    }
    config.only(&serde_json::json!({
        "word_embed_proj_dim": d, "_remove_final_layer_norm": false,
        "layer_norm_elementwise_affine": true,
    }))?;
    let activation = config.activation("activation_function", "relu")?;
    let bias = config.flag("enable_bias", true)?;
    let tied = config.flag("tie_word_embeddings", true)?;

    let mut tensors = Tensors::open(config, origin, "model.")?
        .rename(|name| Some(name.strip_prefix("decoder.").unwrap_or(name)))?
        // Conversions from fairseq may carry its format's number as a tensor.
        .rename(|name| (name != "version").then_some(name))?;
    let embeddings = tensors.embeddings(["embed_tokens", "lm_head"], tied, &dims)?;
    let rows = FIRST_POSITION + dims.context;
    let positions =
        Some(tensors.table("embed_positions", rows, &dims)?.outputs(FIRST_POSITION..rows));
    let final_norm = tensors.layer_norm("final_layer_norm", d, EPSILON)?;
    let block = |layer| {
        let name = |part| format!("layers.{layer}.{part}");
        let norm_before = Some(tensors.layer_norm(&name("self_attn_layer_norm"), d, EPSILON)?);
        let qkv = tensors.separate_qkv(&name("self_attn"), &dims, bias)?;
        let output = tensors.linear(&name("self_attn.out_proj"), OutIn, [d, d], bias)?;
        let attention = Attention { norm_before, ..Attention::new(&dims, qkv, output) };
        let norm = tensors.layer_norm(&name("final_layer_norm"), d, EPSILON)?;
        let mlp = tensors.plain_mlp(
            norm,
            activation,
            [&name("fc1"), &name("fc2")],
            OutIn,
            &dims,
            bias,
        )?;
        Ok(Block::new(attention, Some(mlp)))
    };
    let blocks = (0..dims.layers).map(block).collect::<Result<_>>()?;
    tensors.finish(dims.layers)?;
    let parts = Parts::new(dims, embeddings, blocks, final_norm, config.special_tokens());
    Ok(Parts { positions, ..parts })
}
