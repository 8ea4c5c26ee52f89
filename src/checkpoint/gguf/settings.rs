//! A GGUF's settings, as `config.json` would state them.

use serde_json::{Map, Value, json};

use super::unlike_layers;
use crate::{
    Error, Result,
    checkpoint::{config::Config, formats::gguf::Gguf},
};

/// Each architecture of llama.cpp that is read, and its `model_type`.
const ARCHITECTURES: [(&str, &str); 18] = [
    ("gemma", "gemma"),
    ("gemma2", "gemma2"),
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("gpt-oss", "gpt_oss"),
    ("gpt2", "gpt2"),
    ("gptneox", "gpt_neox"),
    ("llama", "llama"),
    ("olmo2", "olmo2"),
    ("olmoe", "olmoe"),
    ("phi2", "phi"),
    ("phi3", "phi3"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen35", "qwen3_5_text"),
    ("qwen35moe", "qwen3_5_moe_text"),
    ("qwen3moe", "qwen3_moe"),
    ("smollm3", "smollm3"),
];

/// Settings that only change their names: the architectures that have each, or `*` for all, the
/// key after the architecture's name, and the keys of the config.
const RENAMED: [(&str, &str, &str); 24] = [
    ("*", "block_count", "num_hidden_layers"),
    ("*", "context_length", "max_position_embeddings"),
    ("*", "embedding_length", "hidden_size"),
    ("*", "feed_forward_length", "intermediate_size n_inner"),
    ("*", "attention.head_count", "num_attention_heads"),
    ("*", "attention.head_count_kv", "num_key_value_heads"),
    ("*", "attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("*", "attention.layer_norm_epsilon", "layer_norm_eps layer_norm_epsilon"),
    ("*", "expert_used_count", "num_experts_per_tok"),
    ("gemma4 gpt-oss qwen3moe qwen35moe", "expert_feed_forward_length", "moe_intermediate_size"),
    ("qwen35moe", "expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("gptneox", "use_parallel_residual", "use_parallel_residual"),
    ("gemma2", "attn_logit_softcapping", "attn_logit_softcapping"),
    ("gemma2 gemma3 gemma4", "final_logit_softcapping", "final_logit_softcapping"),
    ("gemma3", "rope.freq_base_swa", "rope_local_base_freq"),
    ("smollm3", "attention.rope_pattern", "no_rope_layers"),
    ("gemma4 gpt-oss", "attention.sliding_window", "sliding_window"),
    ("gemma4", "attention.shared_kv_layers", "num_kv_shared_layers"),
    ("gemma4", "embedding_length_per_layer_input", "hidden_size_per_layer_input"),
    ("qwen35 qwen35moe", "full_attention_interval", "full_attention_interval"),
    ("qwen35 qwen35moe", "ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("qwen35 qwen35moe", "ssm.state_size", "linear_key_head_dim"),
    ("qwen35 qwen35moe", "ssm.group_count", "linear_num_key_heads"),
    ("qwen35 qwen35moe", "ssm.time_step_rank", "linear_num_value_heads"),
];

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// llama.cpp ends a text at these special tokens too, whichever ids the file names.
const ENDS_OF_TURNS: &str = "<|endoftext|> <|im_end|> <|eot_id|> <|eom_id|> <|end|> <end_of_turn> <turn|> <|return|> <|call|>";

/// The architecture's name, and the config. A tensor that holds rotary settings is taken out of the file.
///
/// A key of the architecture's that nothing here reads may change the arithmetic, and is refused.
pub(super) fn translate(gguf: &mut Gguf) -> Result<(&'static str, Config)> {
    let stated = gguf.setting("general.architecture");
    let Some(&(architecture, model_type)) = ARCHITECTURES.iter().find(|(name, _)| stated == name)
    else {
        let supported = format!("those are {}", ARCHITECTURES.map(|(name, _)| name).join(", "));
        return Err(Error::unsupported(&gguf.path, "general.architecture", stated, &supported));
    };
    let prefix = format!("{architecture}.");
    let own = gguf
        .settings
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.to_owned(), value.clone())));
    let mut own = Own(own.collect());

    let mut config = json!({ "model_type": model_type });
    for (architectures, key, names) in RENAMED {
        if architectures.split(' ').any(|name| name == "*" || name == architecture) {
            let value = own.take(key);
            names
                .split(' ')
                .filter(|_| !value.is_null())
                .for_each(|name| config[name] = value.clone());
        }
    }
    if architecture.starts_with("qwen35") {
        unlike_layers::qwen35(&mut own, &mut config);
    }
    let is_gemma4 = architecture == "gemma4";
    let global_rotary = is_gemma4.then(|| unlike_layers::gemma4(gguf, &mut own, &mut config));
    let number = |key: &str| config[key].as_u64().unwrap_or(0);
    let (layers, even_share) = (
        number("num_hidden_layers"),
        number("hidden_size").checked_div(number("num_attention_heads")),
    );
    let d_head = own.take("attention.key_length").as_u64().or(even_share);
    own.take_if("attention.value_length", json!(d_head));
    for idle in ["vocab_size", "pooling_type", "use_parallel_residual"] {
        own.take(idle);
    }
    own.take_if("tensor_data_layout", "Meta AI original pth".into());
    own.take_if("expert_shared_feed_forward_length", 0.into());
    own.take_if("attention.causal", true.into());
    config["head_dim"] = json!(d_head);
    if config["num_key_value_heads"].is_null() {
        config["num_key_value_heads"] = config["num_attention_heads"].clone();
    }

    own.take_if("expert_count", 0.into());
    if own.0.contains_key("expert_count") {
        config["num_experts"] = own.take("expert_count");
        config["norm_topk_prob"] = (architecture != "olmoe").into();
        if architecture == "llama" {
            config["model_type"] = "mixtral".into();
        }
    }
    // OLMo 3 is OLMo 2 with a window.
    let is_olmo3 = architecture == "olmo2" && own.0.contains_key("attention.sliding_window");
    if is_olmo3 {
        config["model_type"] = "olmo3".into();
    }
    if is_olmo3 || matches!(architecture, "gemma2" | "gemma3" | "phi3") {
        own.take_if("attention.sliding_window", 0.into());
        let usual = match architecture {
            "gemma2" => 4096.into(),
            _ => config["max_position_embeddings"].clone(),
        };
        config["sliding_window"] = own.0.remove("attention.sliding_window").unwrap_or(usual);
    }
    if matches!(architecture, "gemma2" | "gemma3") {
        // No file states the scale. llama.cpp knows the largest models, whose scale differs, by their depth.
        let is_largest = [("gemma2", 46), ("gemma3", 62)].contains(&(architecture, layers));
        config["query_pre_attn_scalar"] = json!(if is_largest { even_share } else { d_head });
    }
    if is_olmo3 || matches!(architecture, "gemma2" | "gemma3") {
        let kind =
            |slides: &Value| if slides == true { "sliding_attention" } else { "full_attention" };
        match own.take("attention.sliding_window_pattern") {
            Value::Array(slides) => config["layer_types"] = slides.iter().map(kind).collect(),
            period if is_olmo3 && !period.is_null() && period != 4 => {
                own.0.insert("attention.sliding_window_pattern".into(), period);
            }
            period => config["sliding_window_pattern"] = period,
        }
    }
    config["rope_parameters"] = rotary(gguf, &mut own, &config)?;
    // Phi-3 has a default for this at the top, which would contradict the object's.
    config[ORIGINAL_CONTEXT] = config["rope_parameters"][ORIGINAL_CONTEXT].clone();
    if architecture == "gemma3" {
        config["rope_parameters"] = json!({ "full_attention": config["rope_parameters"] });
    }
    if let Some(full) = global_rotary.transpose()? {
        config["rope_parameters"] =
            json!({"full_attention": full, "sliding_attention": config["rope_parameters"]});
    }
    if is_olmo3 {
        let full = config["rope_parameters"].take();
        let theta =
            own.0.remove("rope.freq_base_swa").unwrap_or_else(|| full["rope_theta"].clone());
        config["rope_parameters"] =
            json!({"full_attention": full, "sliding_attention": {"rope_theta": theta}});
    }
    if let Some((key, value)) = own.0.iter().next() {
        let key = format!("{prefix}{key}");
        return Err(Error::unsupported(&gguf.path, &key, value, "this setting is not implemented"));
    }

    let tensor = |name: &str| gguf.tensors.iter().find(|tensor| tensor.name == name);
    config["vocab_size"] = json!(tensor("token_embd.weight").and_then(|own| own.shape.first()));
    let table = tensor("per_layer_token_embd.weight");
    config["vocab_size_per_layer_input"] = json!(table.and_then(|own| own.shape.first()));
    config["tie_word_embeddings"] = tensor("output.weight").is_none().into();
    config["attention_bias"] =
        gguf.tensors.iter().any(|own| own.name.ends_with(".attn_output.bias")).into();
    config["mlp_bias"] = tensor("blk.0.ffn_down.bias").is_some().into();
    config["bos_token_id"] = json!(gguf.token_id("bos"));
    config["eos_token_id"] = stop_tokens(gguf).into();
    Ok((architecture, Config::new(&gguf.path, config)?))
}

/// The architecture's settings that nothing has read yet.
pub(super) struct Own(pub Map<String, Value>);

impl Own {
    pub fn take(&mut self, key: &str) -> Value {
        self.0.remove(key).unwrap_or_default()
    }

    /// Takes a setting if it has the value that says nothing new.
    pub fn take_if(&mut self, key: &str, usual: Value) {
        if self.0.get(key) == Some(&usual) {
            self.take(key);
        }
    }
}

fn rotary(gguf: &mut Gguf, own: &mut Own, config: &Value) -> Result<Value> {
    let theta = own.take("rope.freq_base");
    let mut rotary = json!({ "rope_theta": if theta.is_null() { 10_000.into() } else { theta } });
    let d_head = config["head_dim"].as_f64().unwrap_or(1.0);
    own.take_if("rope.dimension_count", config["head_dim"].clone());
    let family = config["model_type"].as_str().unwrap_or_default();
    if matches!(family, "gpt_neox" | "phi" | "phi3") || family.starts_with("qwen3_5") {
        // The share is multiplied by the head's width and rounded down, which must give the count again.
        let turned = own.take("rope.dimension_count").as_f64();
        rotary["partial_rotary_factor"] = turned.map_or(1.0, |dims| (dims + 0.5) / d_head).into();
    }
    own.take("rope.scaling.finetuned");
    let older_factor = own.0.remove("rope.scale_linear");
    if let Some(factor) = older_factor {
        own.0.entry("rope.scaling.factor").or_insert(factor);
    }
    own.take_if("rope.scaling.factor", 0.0.into());
    if own.0.get("rope.scaling.type").is_some_and(|kind| kind == "none") {
        own.take("rope.scaling.type");
        own.take("rope.scaling.factor");
    }
    let original_context = own.take("rope.scaling.original_context_length");

    // Llama 3's scaling and LongRoPE are stored as a factor for each pair of dimensions.
    let is_of_rotary =
        |name: &str| name == "rope_freqs.weight" || name.starts_with("rope_factors_");
    let tensors: Vec<_> = gguf.tensors.extract_if(.., |own| is_of_rotary(&own.name)).collect();
    if let Some(factors) = tensors.iter().find(|own| own.name != "rope_factors_long.weight") {
        let count = factors.shape.iter().product();
        crate::limits::check("the number of rotary factors", count, crate::limits::WIDTH)?;
        own.take_if("rope.scaling.type", "longrope".into());
        let is_llamas = factors.name == "rope_freqs.weight";
        let context =
            if is_llamas { &config["max_position_embeddings"] } else { &original_context };
        rotary["rope_type"] = "longrope".into();
        rotary["short_factor"] = factors.to_vec()?.into();
        rotary[ORIGINAL_CONTEXT] = context.clone();
        rotary["attention_factor"] =
            own.take("rope.scaling.attn_factor").as_f64().unwrap_or(1.0).into();
    } else if own.0.contains_key("rope.scaling.factor") {
        rotary["factor"] = own.take("rope.scaling.factor");
        rotary["rope_type"] = own.take("rope.scaling.type").as_str().unwrap_or("linear").into();
        if rotary["rope_type"] == "yarn" {
            rotary[ORIGINAL_CONTEXT] = original_context;
            rotary["attention_factor"] = own.take("rope.scaling.yarn_attn_factor");
            for key in ["beta_fast", "beta_slow", "truncate"] {
                rotary[key] = own.take(&format!("rope.scaling.yarn_{key}"));
            }
        }
    }
    Ok(rotary)
}

fn stop_tokens(gguf: &Gguf) -> Vec<u32> {
    const CONTROL: u32 = 3;
    let tokens =
        gguf.list("tokenizer.ggml.tokens").iter().zip(gguf.list("tokenizer.ggml.token_type"));
    let ends_turn = |(text, kind): (&Value, &Value)| {
        // gpt-oss ends each part of a reply with `<|end|>`, and goes on to the next.
        let goes_on = text == "<|end|>" && gguf.setting("general.architecture") == "gpt-oss";
        *kind == CONTROL && !goes_on && ENDS_OF_TURNS.split(' ').any(|end| text == end)
    };
    let mut ids =
        Vec::from_iter(["eos", "eot", "eom"].iter().filter_map(|name| gguf.token_id(name)));
    for (id, token) in (0..).zip(tokens) {
        if ends_turn(token) && !ids.contains(&id) {
            ids.push(id);
        }
    }
    ids
}
