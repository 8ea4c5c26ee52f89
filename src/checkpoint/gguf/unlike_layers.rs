//! The settings of the architectures whose layers differ in shape. What cannot be put into a config's
//! words is left unread, and so is refused.

use serde_json::{Value, json};

use super::settings::Own;
use crate::{Error, Result, checkpoint::formats::gguf::Gguf, limits};

fn layer_types(flags: &[Value], special: &str) -> Value {
    flags.iter().map(|flag| if flag == true { special } else { "full_attention" }).collect()
}

pub(super) fn qwen35(own: &mut Own, config: &mut Value) {
    let number = |value: &Value| value.as_u64().unwrap_or(0);
    let drafting = number(&own.take("nextn_predict_layers"));
    config["num_hidden_layers"] =
        number(&config["num_hidden_layers"]).saturating_sub(drafting).into();
    let of_all_heads = number(&own.take("ssm.inner_size"));
    config["linear_value_head_dim"] =
        json!(of_all_heads.checked_div(number(&config["linear_num_value_heads"])));
    if let Value::Array(flags) = own.take("attention.recurrent_layers") {
        config["layer_types"] = layer_types(&flags, "linear_attention");
    }
    // Text has one position for all the sections of the rotary embedding.
    own.take("rope.dimension_sections");
}

/// Gives the rotary settings of the layers without a window, and leaves those of the others, and the
/// width of their heads, under the usual keys.
pub(super) fn gemma4(gguf: &mut Gguf, own: &mut Own, config: &mut Value) -> Result<Value> {
    let path = gguf.path.clone();
    let missing = |key: &str| Error::file(&path, format!("expected `gemma4.{key}`"));
    let Value::Array(slides) = own.take("attention.sliding_window_pattern") else {
        return Err(missing("attention.sliding_window_pattern"));
    };
    config["layer_types"] = layer_types(&slides, "sliding_attention");
    config["enable_moe_block"] = own.0.get("expert_count").is_some_and(|count| count != 0).into();

    // The tensors' shapes are checked against what these lists are taken to say.
    if let Value::Array(widths) = config["intermediate_size"].clone() {
        config["use_double_wide_mlp"] = (widths.first() != widths.last()).into();
        config["intermediate_size"] = json!(widths.first());
    }
    let mut global_heads = config["num_key_value_heads"].clone();
    if let Value::Array(heads) = global_heads {
        let of_sliding = heads.iter().zip(&slides).find(|(_, slides)| **slides == true);
        config["num_key_value_heads"] = json!(of_sliding.map(|(heads, _)| heads).or(heads.last()));
        global_heads = json!(heads.last());
    }
    let d_head = own.take("attention.key_length");
    own.take_if("attention.value_length", d_head.clone());
    own.take_if("rope.dimension_count", d_head.clone());
    let global = (0..slides.len()).filter(|&layer| slides[layer] != true);
    let sizes = json!({"head_dim": d_head, "num_key_value_heads": global_heads});
    config["per_layer_config"] = global.map(|layer| (layer.to_string(), sizes.clone())).collect();
    let first_global = slides.iter().take_while(|slides| **slides == true).count();
    let values = format!("blk.{first_global}.attn_v.weight");
    config["attention_k_eq_v"] = gguf.tensors.iter().all(|tensor| tensor.name != values).into();

    // A pair that does not turn has a huge factor, and the others have 1.
    let mut stored = gguf.tensors.extract_if(.., |tensor| tensor.name == "rope_freqs.weight");
    let stored = stored.next().ok_or_else(|| Error::file(&path, "expected `rope_freqs.weight`"))?;
    limits::check("the number of rotary factors", stored.shape.iter().product(), limits::WIDTH)?;
    let factors = stored.to_vec()?;
    let turning = factors.iter().take_while(|&&factor| factor == 1.0).count();
    if factors.is_empty() || factors[turning..].iter().any(|&factor| factor < 1e20) {
        return Err(Error::file(
            &path,
            "expected `rope_freqs.weight` to hold ones, and then huge factors",
        ));
    }
    let share = (turning as f64 + 0.25) / factors.len() as f64;
    let theta = own.take("rope.freq_base");
    for key in
        ["attention.key_length", "attention.value_length", "rope.dimension_count", "rope.freq_base"]
    {
        if !own.0.contains_key(key)
            && let Some(value) = own.0.remove(&format!("{key}_swa"))
        {
            own.0.insert(key.into(), value);
        }
    }
    Ok(json!({"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": share}))
}
