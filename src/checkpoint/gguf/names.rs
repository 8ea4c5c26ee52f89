//! A GGUF's tensors, as a Hugging Face checkpoint would name and divide them.

use crate::{
    Error, Result,
    checkpoint::{config::Config, formats::Stored},
    kernels::Dtype,
    limits,
};

/// Pairs of words: llama.cpp's name for a module, and the checkpoint's. `blk` is the list of layers.
///
/// A `#` stands for each expert's index, and a `+` joins the parts of a fused tensor. A name that has
/// its `.weight` or the like is that of one tensor.
const USUAL: &str = "
    token_embd embed_tokens  output lm_head  output_norm norm  blk layers
    attn_norm input_layernorm  ffn_norm post_attention_layernorm
    post_attention_norm post_attention_layernorm  post_ffw_norm post_feedforward_layernorm
    attn_q self_attn.q_proj  attn_k self_attn.k_proj  attn_v self_attn.v_proj
    attn_qkv self_attn.q_proj+self_attn.k_proj+self_attn.v_proj  attn_output self_attn.o_proj
    attn_q_norm self_attn.q_norm  attn_k_norm self_attn.k_norm
    ffn_gate mlp.gate_proj  ffn_up mlp.up_proj  ffn_down mlp.down_proj  ffn_gate_inp mlp.gate
    ffn_gate_exps mlp.experts.#.gate_proj  ffn_up_exps mlp.experts.#.up_proj
    ffn_down_exps mlp.experts.#.down_proj
    ffn_gate_up_exps mlp.experts.#.gate_proj+mlp.experts.#.up_proj
";

/// The pairs in which an architecture differs.
fn own_names(architecture: &str) -> &'static str {
    match architecture {
        "gemma2" | "gemma3" => "ffn_norm pre_feedforward_layernorm",
        "gemma4" => {
            "ffn_norm pre_feedforward_layernorm  layer_output_scale.weight layer_scalar
             per_layer_token_embd embed_tokens_per_layer  per_layer_model_proj per_layer_model_projection
             per_layer_proj_norm per_layer_projection_norm  inp_gate per_layer_input_gate
             proj per_layer_projection  post_norm post_per_layer_input_norm
             pre_ffw_norm_2 pre_feedforward_layernorm_2  post_ffw_norm_1 post_feedforward_layernorm_1
             post_ffw_norm_2 post_feedforward_layernorm_2  ffn_gate_inp.scale router.scale
             ffn_gate_inp router.proj  ffn_down_exps.scale router.per_expert_scale
             ffn_gate_exps experts.#.gate_proj  ffn_up_exps experts.#.up_proj
             ffn_down_exps experts.#.down_proj  ffn_gate_up_exps experts.#.gate_proj+experts.#.up_proj"
        }
        "gpt-oss" => {
            "attn_sinks.weight self_attn.sinks  ffn_gate_inp mlp.router
             ffn_down_exps.bias mlp.experts.down_proj_bias"
        }
        "llama" => {
            "ffn_gate_exps mlp.experts.#.w1  ffn_up_exps mlp.experts.#.w3  ffn_down_exps mlp.experts.#.w2"
        }
        "phi3" => "ffn_up mlp.gate_up_proj  attn_qkv self_attn.qkv_proj",
        "qwen35" | "qwen35moe" => {
            "attn_qkv linear_attn.in_proj_qkv  attn_gate linear_attn.in_proj_z
             attn_qkv_gate linear_attn.in_proj_qkv+linear_attn.in_proj_z
             ssm_beta linear_attn.in_proj_b  ssm_alpha linear_attn.in_proj_a
             ssm_beta_alpha linear_attn.in_proj_b+linear_attn.in_proj_a
             ssm_a linear_attn.A_log  ssm_dt.bias linear_attn.dt_bias  ssm_conv1d linear_attn.conv1d
             ssm_norm linear_attn.norm  ssm_out linear_attn.out_proj
             ffn_gate_shexp mlp.shared_expert.gate_proj  ffn_up_shexp mlp.shared_expert.up_proj
             ffn_down_shexp mlp.shared_expert.down_proj  ffn_gate_inp_shexp mlp.shared_expert_gate"
        }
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
    let layers = config.count(&["num_hidden_layers"], None, limits::LAYERS)?;
    let mut translated = Vec::new();
    for mut tensor in tensors {
        let old_name = tensor.name.clone();
        let (prefix, own) = match old_name.splitn(3, '.').collect::<Vec<_>>()[..] {
            // Layers past the last one draft tokens for speculative decoding.
            ["blk", layer, _] if layer.parse().is_ok_and(|layer: usize| layer >= layers) => {
                continue;
            }
            ["blk", layer, own] => {
                (format!("{}.{layer}.", name_of("blk").unwrap_or_default()), own)
            }
            _ => (String::new(), &*old_name),
        };
        let (module, ending) = own.split_at(own.find('.').unwrap_or(own.len()));
        let found =
            name_of(own).map(|name| (name, "")).or_else(|| Some((name_of(module)?, ending)));
        let Some((names, ending)) = found else {
            translated.push(tensor);
            continue;
        };
        let adds_one =
            matches!(architecture, "gemma" | "gemma2" | "gemma3" | "qwen35" | "qwen35moe");
        match (module, &tensor.shape[..]) {
            ("ssm_norm", _) => {}
            (_, _) if adds_one && module.ends_with("norm") => tensor = less_one(&tensor)?,
            ("ssm_conv1d", [_, _]) => tensor.shape.insert(1, 1),
            ("ffn_gate_inp_shexp", [_]) => tensor.shape.insert(0, 1),
            _ => {}
        }
        let names = Vec::from_iter(names.split('+').map(|name| format!("{prefix}{name}{ending}")));
        match (&names[..], &tensor.shape[..]) {
            ([first, ..], &[count, rows, ref rest @ ..]) if first.contains('#') => {
                let what = "the number of tensors, with one for each expert,";
                limits::check(what, translated.len().saturating_add(count), limits::NEURONS)?;
                let of_expert = |index: usize| {
                    let own = names.iter().map(move |name| name.replace('#', &index.to_string()));
                    own.map(|name| (name, rows / names.len()))
                };
                tensor.shape = [&[count.saturating_mul(rows)], rest].concat();
                translated.extend(cut_by_rows(&tensor, (0..count).flat_map(of_expert).collect())?);
            }
            ([name], _) => translated.push(Stored { name: name.clone(), ..tensor }),
            _ => {
                let part = |name: String| rows_of(&name, config).map(|rows| (name, rows));
                translated.extend(cut_by_rows(
                    &tensor,
                    names.into_iter().map(part).collect::<Result<_>>()?,
                )?);
            }
        }
    }
    Ok(translated)
}

/// The rows that one part of a fused tensor has.
fn rows_of(name: &str, config: &Config) -> Result<usize> {
    let size = |key| config.size(&[key], None, limits::WIDTH);
    let of_values = || Ok(size("linear_num_value_heads")? * size("linear_value_head_dim")?);
    match name.rsplit('.').nth(1).unwrap_or_default() {
        "q_proj" => Ok(size("num_attention_heads")? * size("head_dim")?),
        "in_proj_qkv" => {
            Ok(2 * size("linear_num_key_heads")? * size("linear_key_head_dim")? + of_values()?)
        }
        "in_proj_z" => of_values(),
        "in_proj_a" | "in_proj_b" => size("linear_num_value_heads"),
        _ => Ok(size("num_key_value_heads")? * size("head_dim")?),
    }
}

/// For gains that are stored with the 1 that their family adds to them.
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
