//! A GGUF's tensors, as a Hugging Face checkpoint would name and divide them.

use crate::{
    Error, Result,
    checkpoint::{config::Config, formats::Stored},
    kernels::Dtype,
    limits,
};

/// Pairs of words: llama.cpp's name for a module, and the checkpoint's. `blk` is the list of layers.
const USUAL: &str = "
    token_embd embed_tokens  output lm_head  output_norm norm  blk layers
    attn_norm input_layernorm  ffn_norm post_attention_layernorm
    post_attention_norm post_attention_layernorm  post_ffw_norm post_feedforward_layernorm
    attn_q self_attn.q_proj  attn_k self_attn.k_proj  attn_v self_attn.v_proj
    attn_qkv self_attn.qkv_proj  attn_output self_attn.o_proj
    attn_q_norm self_attn.q_norm  attn_k_norm self_attn.k_norm
    ffn_gate mlp.gate_proj  ffn_up mlp.up_proj  ffn_down mlp.down_proj  ffn_gate_inp mlp.gate
    ffn_gate_exps gate_proj  ffn_up_exps up_proj  ffn_down_exps down_proj
";

/// The pairs in which an architecture differs.
fn own_names(architecture: &str) -> &'static str {
    match architecture {
        "gemma2" | "gemma3" => "ffn_norm pre_feedforward_layernorm",
        "llama" => "ffn_gate_exps w1  ffn_up_exps w3  ffn_down_exps w2",
        "phi3" => "ffn_up mlp.gate_up_proj",
        "phi2" => {
            "output_norm final_layernorm  attn_output self_attn.dense  ffn_up mlp.fc1  ffn_down mlp.fc2"
        }
        "gpt2" => {
            "token_embd wte  position_embd wpe  output_norm ln_f  blk h  attn_norm ln_1  ffn_norm ln_2
             attn_qkv attn.c_attn  attn_output attn.c_proj  ffn_up mlp.c_fc  ffn_down mlp.c_proj"
        }
        "gptneox" => {
            "token_embd embed_in  output_norm final_layer_norm  attn_qkv attention.query_key_value
             attn_output attention.dense  ffn_up mlp.dense_h_to_4h  ffn_down mlp.dense_4h_to_h"
        }
        _ => "",
    }
}

/// A tensor whose name is not known keeps it, and the family then refuses it.
pub(super) fn translate(
    tensors: Vec<Stored>,
    architecture: &str,
    config: &Config,
) -> Result<Vec<Stored>> {
    let words = Vec::from_iter(
        [own_names(architecture), USUAL].map(str::split_whitespace).into_iter().flatten(),
    );
    let pairs = words.as_chunks::<2>().0;
    let name_of =
        |module: &str| pairs.iter().find(|[theirs, _]| *theirs == module).map(|[_, own]| *own);
    let mut translated = Vec::new();
    for mut tensor in tensors {
        let old_name = tensor.name.clone();
        let (prefix, module, kind) = match old_name.split('.').collect::<Vec<_>>()[..] {
            ["blk", layer, module, kind] => {
                (format!("{}.{layer}.", name_of("blk").unwrap_or_default()), module, kind)
            }
            [module, kind] => (String::new(), module, kind),
            _ => Default::default(),
        };
        let Some(name) = name_of(module) else {
            translated.push(tensor);
            continue;
        };
        if architecture.starts_with("gemma") && module.ends_with("norm") {
            tensor = less_one(&tensor)?;
        }
        let whole = |name: &str| format!("{prefix}{name}.{kind}");
        if let (true, &[count, rows, columns]) = (module.ends_with("_exps"), &tensor.shape[..]) {
            let what = "the number of tensors, with one for each expert,";
            limits::check(what, translated.len().saturating_add(count), limits::NEURONS)?;
            let experts =
                (0..count).map(|index| (whole(&format!("mlp.experts.{index}.{name}")), rows));
            tensor.shape = vec![count.saturating_mul(rows), columns];
            translated.extend(cut_by_rows(&tensor, experts.collect())?);
        } else if name == "self_attn.qkv_proj" && architecture != "phi3" {
            let size = |key| config.size(&[key], None, limits::WIDTH);
            let (heads, kv_heads) = (size("num_attention_heads")?, size("num_key_value_heads")?);
            let d_head = size("head_dim")?;
            let parts = [("q", heads), ("k", kv_heads), ("v", kv_heads)]
                .map(|(which, heads)| (whole(&format!("self_attn.{which}_proj")), heads * d_head));
            translated.extend(cut_by_rows(&tensor, parts.into())?);
        } else {
            translated.push(Stored { name: whole(name), ..tensor });
        }
    }
    Ok(translated)
}

/// Gemma's gains are stored with the 1 that the family adds to them.
fn less_one(gains: &Stored) -> Result<Stored> {
    let bytes = Vec::from_iter(gains.to_vec()?.iter().flat_map(|gain| (gain - 1.0).to_le_bytes()));
    let Stored { path, name, shape, .. } = gains.clone();
    Ok(Stored::of_weights(path, name, Dtype::F32, shape, bytes.into()))
}

/// Cuts a tensor along its first axis into parts, each with a name and a number of rows.
fn cut_by_rows(tensor: &Stored, parts: Vec<(String, usize)>) -> Result<Vec<Stored>> {
    let rows = parts.iter().fold(0, |rows: usize, (_, own)| rows.saturating_add(*own));
    let (dtype, mut offset) = (tensor.float_type()?, 0);
    let part = |(name, own_rows)| {
        let (_, rest) = tensor.shape.split_first().filter(|&(&first, _)| first == rows)?;
        let shape = [&[own_rows], rest].concat();
        let bytes = tensor.bytes.part(offset, dtype.bytes_for(&shape)?)?;
        offset += bytes.range.len();
        Some(Stored { name, shape, bytes, ..tensor.clone() })
    };
    parts.into_iter().map(part).collect::<Option<_>>().ok_or_else(|| {
        let Stored { path, name, shape, .. } = tensor;
        Error::file(path, format!("tensor `{name}` has shape {shape:?}; expected {rows} rows"))
    })
}
