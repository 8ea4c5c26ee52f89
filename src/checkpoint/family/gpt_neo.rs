//! GPT-Neo: GPT-2 with unscaled scores, and a window in its *local* layers.

use serde_json::json;

use crate::{
    Result,
    checkpoint::{config::Config, tensors::Origin, tensors::Tensors},
    kernels::Layout::OutIn,
    model::{Attention, Block, Parts},
};

pub(super) fn build(config: &Config, origin: &Origin) -> Result<Parts> {
    let dims = config.dims([
        &["num_layers", "num_hidden_layers"],
        &["num_heads", "num_attention_heads"],
        &["hidden_size"],
        &["intermediate_size"],
        &["max_position_embeddings"],
    ])?;
    config.divides(("num_heads", dims.heads), ("hidden_size", dims.d_model))?;
    let d = dims.d_model;
    let epsilon = config.non_negative(&["layer_norm_epsilon"], 1e-5)?;
    let activation = config.activation("activation_function", "gelu_new")?;
    let windows = windows(config, dims.layers)?;
    let tied = config.flag("tie_word_embeddings", true)?;

    let mut tensors = Tensors::open(config, origin, "transformer.")?;
    let embeddings = tensors.embeddings(["wte", "lm_head"], tied, &dims)?;
    let positions = Some(tensors.table("wpe", dims.context, &dims)?);
    let final_norm = tensors.layer_norm("ln_f", d, epsilon)?;
    let block = |(layer, window)| {
        let name = |part| format!("h.{layer}.{part}");
        let norm_before = Some(tensors.layer_norm(&name("ln_1"), d, epsilon)?);
        let qkv = tensors.separate_qkv(&name("attn.attention"), &dims, false)?;
        let output = tensors.linear(&name("attn.attention.out_proj"), OutIn, [d, d], true)?;
        let attention =
            Attention { norm_before, scale: 1.0, window, ..Attention::new(&dims, qkv, output) };
        let norm = tensors.layer_norm(&name("ln_2"), d, epsilon)?;
        let names = [&*name("mlp.c_fc"), &*name("mlp.c_proj")];
        let mlp = tensors.plain_mlp(norm, activation, names, OutIn, &dims, true)?;
        Ok(Block::new(attention, Some(mlp)))
    };
    let blocks = windows.into_iter().enumerate().map(block).collect::<Result<_>>()?;
    tensors.finish(dims.layers)?;
    let parts = Parts::new(dims, embeddings, blocks, final_norm, config.special_tokens());
    Ok(Parts { positions, ..parts })
}

/// How many keys a query sees in each layer. `attention_types` lists pairs of some layers' types and
/// how often those repeat. `attention_layers` spells that out, and wins if it is there.
fn windows(config: &Config, layers: usize) -> Result<Vec<usize>> {
    let config = config.with_defaults(&json!({"attention_types": [[["global", "local"], 12]]}));
    let window = config.size(&["window_size"], Some(256), usize::MAX)?;
    let (name, types) = match config.list("attention_layers", "names", Some)? {
        Some(types) => {
            config.ignore("attention_types");
            ("attention_layers", types)
        }
        None => {
            let repeats =
                config.list("attention_types", "pairs of a list and a count", |pair| {
                    let types = pair.get(0)?.as_array()?;
                    let count = usize::try_from(pair.get(1)?.as_u64()?).ok()?;
                    Some(types.iter().cycle().take(count.saturating_mul(types.len())))
                })?;
            ("attention_types", repeats.into_iter().flatten().flatten().take(layers).collect())
        }
    };
    let types = types
        .get(..layers)
        .ok_or_else(|| config.invalid(format!("expected `{name}` to cover {layers} layers")))?;
    let window_of = |&layer_type: &&serde_json::Value| match layer_type.as_str() {
        Some("global") => Ok(usize::MAX),
        Some("local") => Ok(window),
        _ => Err(config.unsupported(name, layer_type.clone(), "a layer is global or local")),
    };
    types.iter().map(window_of).collect()
}
