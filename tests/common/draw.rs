//! Random checkpoints in any shape, with a function for each family.
//!
//! The digests in `tests/engine/same_bits.rs` depend on the order in which tensors are drawn.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    checkpoint::{Checkpoint, Tensor},
    random::Random,
    spec::Spec,
};

/// A checkpoint while its tensors are drawn. Its config starts with the settings that most
/// families spell alike.
pub struct Draw<'a> {
    spec: &'a Spec,
    random: Random,
    config: Value,
    tensors: BTreeMap<String, Tensor>,
}

/// How a family stores its norms.
#[derive(Clone, Copy)]
enum Norm {
    Rms,
    /// Gemma's tensor holds the gain less 1.
    RmsLessOne,
    Layer,
    /// A LayerNorm under TransformerLens's names.
    Toy,
}

impl<'a> Draw<'a> {
    pub fn checkpoint(spec: &'a Spec, family: fn(&mut Draw)) -> Checkpoint {
        let config = json!({
            "model_type": spec.family, "vocab_size": spec.vocab, "num_hidden_layers": spec.layers,
            "num_attention_heads": spec.heads, "hidden_size": spec.d_model,
            "max_position_embeddings": spec.context, "tie_word_embeddings": true,
        });
        let random = Random::new(spec.seed);
        let mut draw = Self { spec, random, config, tensors: BTreeMap::new() };
        family(&mut draw);
        let misalignment = (spec.seed as usize + 3) % 4;
        Checkpoint { config: draw.config, tensors: draw.tensors, misalignment }
    }

    fn set(&mut self, settings: Value) {
        for (name, value) in settings.as_object().unwrap() {
            self.config[name] = value.clone();
        }
    }

    fn around(&mut self, centre: f32, spread: f32, name: String, shape: &[usize]) {
        let values = self.random.floats(shape.iter().product(), spread);
        let values = values.into_iter().map(|x| centre + x);
        self.tensors.insert(name, Tensor::new(self.spec.dtype, shape.into(), values));
    }

    fn matrix(&mut self, name: String, shape: &[usize]) {
        self.around(0.0, 1.5 / (self.spec.d_model as f32).sqrt(), name, shape);
    }

    fn linear(&mut self, name: &str, inputs: usize, outputs: usize, bias: bool) {
        self.matrix(format!("{name}.weight"), &[outputs, inputs]);
        if bias {
            self.around(0.0, 0.3, format!("{name}.bias"), &[outputs]);
        }
    }

    /// A projection as GPT-2 stores it, by input.
    fn conv1d(&mut self, name: &str, inputs: usize, outputs: usize) {
        self.matrix(format!("{name}.weight"), &[inputs, outputs]);
        self.around(0.0, 0.3, format!("{name}.bias"), &[outputs]);
    }

    fn norm(&mut self, kind: Norm, name: &str, width: usize) {
        let (centre, gain, bias) = match kind {
            Norm::Rms => (1.0, "weight", None),
            Norm::RmsLessOne => (0.0, "weight", None),
            Norm::Layer => (1.0, "weight", Some("bias")),
            Norm::Toy => (1.0, "w", Some("b")),
        };
        self.around(centre, 0.3, format!("{name}.{gain}"), &[width]);
        if let Some(bias) = bias {
            self.around(0.0, 0.3, format!("{name}.{bias}"), &[width]);
        }
    }

    /// What Llama's relatives have outside their layers.
    fn llama_outside(&mut self, norm: Norm) {
        let Spec { d_model, d_head, kv_heads, d_mlp, vocab, activation, .. } = *self.spec;
        self.set(json!({
            "head_dim": d_head, "num_key_value_heads": kv_heads, "intermediate_size": d_mlp,
            "hidden_act": activation,
        }));
        self.linear("embed_tokens", d_model, vocab, false);
        self.norm(norm, "norm", d_model);
    }

    fn stream_norms(&mut self, kind: Norm, layer: usize, names: &[&str]) {
        for name in names {
            self.norm(kind, &format!("layers.{layer}.{name}_layernorm"), self.spec.d_model);
        }
    }

    fn qk_norms(&mut self, layer: usize, [of_query, of_key]: [usize; 2]) {
        self.norm(Norm::Rms, &format!("layers.{layer}.self_attn.q_norm"), of_query);
        self.norm(Norm::Rms, &format!("layers.{layer}.self_attn.k_norm"), of_key);
    }

    fn attention(&mut self, layer: usize, qkv_bias: bool, output_bias: bool) {
        let Spec { d_model, d_head, heads, kv_heads, .. } = *self.spec;
        let name = |part| format!("layers.{layer}.self_attn.{part}_proj");
        for (part, heads) in [("q", heads), ("k", kv_heads), ("v", kv_heads)] {
            self.linear(&name(part), d_model, heads * d_head, qkv_bias);
        }
        self.linear(&name("o"), heads * d_head, d_model, output_bias);
    }

    fn gated_mlp(&mut self, name: &str, neurons: usize, bias: bool) {
        let d_model = self.spec.d_model;
        self.linear(&format!("{name}.gate_proj"), d_model, neurons, bias);
        self.linear(&format!("{name}.up_proj"), d_model, neurons, bias);
        self.linear(&format!("{name}.down_proj"), neurons, d_model, bias);
    }

    fn dense_mlp(&mut self, layer: usize, bias: bool) {
        self.gated_mlp(&format!("layers.{layer}.mlp"), self.spec.d_mlp, bias);
    }

    /// Llama's layers, with a bias on queries, keys and values, and on the other projections.
    fn llama_layer(&mut self, layer: usize, qkv_bias: bool, other_biases: bool) {
        self.attention(layer, qkv_bias, other_biases);
        self.dense_mlp(layer, other_biases);
        self.stream_norms(Norm::Rms, layer, &["input", "post_attention"]);
    }
}

pub fn gpt2(draw: &mut Draw) {
    let Spec { layers, d_model, d_mlp, vocab, context, activation, .. } = *draw.spec;
    draw.set(json!({"n_inner": d_mlp, "activation_function": activation}));
    draw.linear("wte", d_model, vocab, false);
    draw.linear("wpe", d_model, context, false);
    draw.norm(Norm::Layer, "ln_f", d_model);
    for layer in 0..layers {
        let name = |part| format!("h.{layer}.{part}");
        draw.norm(Norm::Layer, &name("ln_1"), d_model);
        draw.norm(Norm::Layer, &name("ln_2"), d_model);
        draw.conv1d(&name("attn.c_attn"), d_model, 3 * d_model);
        draw.conv1d(&name("attn.c_proj"), d_model, d_model);
        draw.conv1d(&name("mlp.c_fc"), d_model, d_mlp);
        draw.conv1d(&name("mlp.c_proj"), d_mlp, d_model);
    }
}

/// The variant has parallel layers.
pub fn gpt_neox(draw: &mut Draw) {
    let Spec { layers, d_model, d_mlp, vocab, activation, variant, .. } = *draw.spec;
    draw.set(json!({
        "intermediate_size": d_mlp, "hidden_act": activation, "rotary_pct": 0.5,
        "use_parallel_residual": variant,
    }));
    draw.linear("embed_in", d_model, vocab, false);
    draw.norm(Norm::Layer, "final_layer_norm", d_model);
    for layer in 0..layers {
        let name = |part| format!("layers.{layer}.{part}");
        draw.linear(&name("attention.query_key_value"), d_model, 3 * d_model, true);
        draw.linear(&name("attention.dense"), d_model, d_model, true);
        draw.linear(&name("mlp.dense_h_to_4h"), d_model, d_mlp, true);
        draw.linear(&name("mlp.dense_4h_to_h"), d_mlp, d_model, true);
        draw.stream_norms(Norm::Layer, layer, &["input", "post_attention"]);
    }
}

/// The variant has biases, and Llama 3's scaled rotary.
pub fn llama(draw: &mut Draw) {
    let Spec { layers, variant, .. } = *draw.spec;
    if variant {
        draw.set(json!({
            "attention_bias": true, "mlp_bias": true,
            "rope_scaling": {
                "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
                "original_max_position_embeddings": 32,
            },
        }));
    }
    draw.llama_outside(Norm::Rms);
    (0..layers).for_each(|layer| draw.llama_layer(layer, variant, variant));
}

pub fn mistral(draw: &mut Draw) {
    draw.set(json!({"sliding_window": draw.spec.window}));
    draw.llama_outside(Norm::Rms);
    (0..draw.spec.layers).for_each(|layer| draw.llama_layer(layer, false, false));
}

pub fn qwen2(draw: &mut Draw) {
    draw.llama_outside(Norm::Rms);
    (0..draw.spec.layers).for_each(|layer| draw.llama_layer(layer, true, false));
}

pub fn qwen3(draw: &mut Draw) {
    draw.llama_outside(Norm::Rms);
    for layer in 0..draw.spec.layers {
        draw.llama_layer(layer, false, false);
        draw.qk_norms(layer, [draw.spec.d_head; 2]);
    }
}

/// The variant has biases in attention.
pub fn gemma2(draw: &mut Draw) {
    let Spec { layers, activation, window, variant, .. } = *draw.spec;
    draw.set(json!({
        "hidden_activation": activation, "sliding_window": window, "attention_bias": variant,
        "query_pre_attn_scalar": 7, "attn_logit_softcapping": 2, "final_logit_softcapping": 3,
    }));
    draw.llama_outside(Norm::RmsLessOne);
    for layer in 0..layers {
        let norms = ["input", "post_attention", "pre_feedforward", "post_feedforward"];
        draw.stream_norms(Norm::RmsLessOne, layer, &norms);
        draw.attention(layer, variant, variant);
        draw.dense_mlp(layer, false);
    }
}

/// The variant has YaRN.
pub fn olmo2(draw: &mut Draw) {
    let Spec { layers, heads, kv_heads, d_head, variant, .. } = *draw.spec;
    if variant {
        draw.set(json!({
            "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64},
        }));
    }
    draw.llama_outside(Norm::Rms);
    for layer in 0..layers {
        draw.stream_norms(Norm::Rms, layer, &["post_attention", "post_feedforward"]);
        draw.qk_norms(layer, [heads * d_head, kv_heads * d_head]);
        draw.attention(layer, false, false);
        draw.dense_mlp(layer, false);
    }
}

/// Layer 1 sees every key, and in the variant only that layer has YaRN.
pub fn olmo3(draw: &mut Draw) {
    let kind = |layer| if layer == 1 { "full_attention" } else { "sliding_attention" };
    let kinds = Vec::from_iter((0..draw.spec.layers).map(kind));
    draw.set(json!({"sliding_window": draw.spec.window, "layer_types": kinds}));
    olmo2(draw);
}

pub fn smollm3(draw: &mut Draw) {
    draw.set(json!({"no_rope_layer_interval": 2}));
    llama(draw);
}

/// The limit is low enough for many neurons to reach it.
pub fn gpt_oss(draw: &mut Draw) {
    let Spec { layers, heads, d_model, d_mlp, window, variant, .. } = *draw.spec;
    let (experts, width) = (4, d_mlp.div_ceil(4));
    draw.llama_outside(Norm::Rms);
    draw.set(json!({
        "num_local_experts": experts, "num_experts_per_tok": 2, "intermediate_size": width,
        "sliding_window": window, "swiglu_limit": 1.5, "attention_bias": variant,
    }));
    for layer in 0..layers {
        let name = |part: &str| format!("layers.{layer}.{part}");
        draw.stream_norms(Norm::Rms, layer, &["input", "post_attention"]);
        draw.attention(layer, variant, variant);
        draw.around(0.0, 2.0, name("self_attn.sinks"), &[heads]);
        draw.linear(&name("mlp.router"), d_model, experts, true);
        for (part, inputs, outputs) in [("gate_up", d_model, 2 * width), ("down", width, d_model)] {
            draw.matrix(name(&format!("mlp.experts.{part}_proj")), &[experts, inputs, outputs]);
            draw.around(
                0.0,
                0.3,
                name(&format!("mlp.experts.{part}_proj_bias")),
                &[experts, outputs],
            );
        }
    }
}

/// In the variant, layer 1 is dense, and the chosen experts' weights sum to 1.
pub fn qwen3_moe(draw: &mut Draw) {
    let Spec { layers, d_model, d_head, d_mlp, variant, .. } = *draw.spec;
    let (experts, expert_width) = (5, d_mlp.div_ceil(4));
    let dense_layers: &[usize] = if variant { &[1] } else { &[] };
    draw.set(json!({
        "num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": expert_width,
        "norm_topk_prob": variant, "mlp_only_layers": dense_layers,
    }));
    draw.llama_outside(Norm::Rms);
    for layer in 0..layers {
        draw.stream_norms(Norm::Rms, layer, &["input", "post_attention"]);
        draw.qk_norms(layer, [d_head; 2]);
        draw.attention(layer, false, false);
        if dense_layers.contains(&layer) {
            draw.dense_mlp(layer, false);
            continue;
        }
        draw.linear(&format!("layers.{layer}.mlp.gate"), d_model, experts, false);
        for expert in 0..experts {
            draw.gated_mlp(&format!("layers.{layer}.mlp.experts.{expert}"), expert_width, false);
        }
    }
}

/// Layer 0 has a window, unless it is the last. In the variant, layer 2 reads the keys and values of layer 1
/// and has a wider MLP, and there are per-layer embeddings. Otherwise the layers without a window have one
/// key-value head, whose key is its value.
pub fn gemma4(draw: &mut Draw) {
    let Spec { layers, heads, kv_heads, d_head, d_model, d_mlp, vocab, variant, .. } = *draw.spec;
    let (d_ple, is_sharing) = (if variant { 5 } else { 0 }, variant && layers > 2);
    let slides = |layer| layer == 0 && layers > 1;
    let kind = |layer| if slides(layer) { "sliding_attention" } else { "full_attention" };
    draw.llama_outside(Norm::Rms);
    draw.set(json!({
        "hidden_activation": draw.spec.activation, "sliding_window": draw.spec.window,
        "layer_types": Vec::from_iter((0..layers).map(kind)), "global_head_dim": d_head + 8,
        "num_global_key_value_heads": 1, "attention_k_eq_v": !variant, "use_double_wide_mlp": true,
        "num_kv_shared_layers": if is_sharing { layers - 2 } else { 0 },
        "hidden_size_per_layer_input": d_ple, "vocab_size_per_layer_input": vocab,
    }));
    if variant && layers > 0 {
        draw.linear("embed_tokens_per_layer", layers * d_ple, vocab, false);
        draw.linear("per_layer_model_projection", d_model, layers * d_ple, false);
        draw.norm(Norm::Rms, "per_layer_projection_norm", d_ple);
    }
    for layer in 0..layers {
        let name = |part: &str| format!("layers.{layer}.{part}");
        let (d_head, is_alone) =
            if slides(layer) { (d_head, false) } else { (d_head + 8, !variant) };
        let d_kv = if is_alone { d_head } else { kv_heads * d_head };
        let norms = ["input", "post_attention", "pre_feedforward", "post_feedforward"];
        draw.stream_norms(Norm::Rms, layer, &norms);
        // Scores are not scaled, so the gains are small.
        for norm in ["q", "k"] {
            draw.around(0.5, 0.2, name(&format!("self_attn.{norm}_norm.weight")), &[d_head]);
        }
        draw.linear(&name("self_attn.q_proj"), d_model, heads * d_head, false);
        // As in the published files, a layer that shares keys and values has weights for them too.
        for part in &["k", "v"][..if is_alone { 1 } else { 2 }] {
            draw.linear(&name(&format!("self_attn.{part}_proj")), d_model, d_kv, false);
        }
        draw.linear(&name("self_attn.o_proj"), heads * d_head, d_model, false);
        draw.gated_mlp(
            &name("mlp"),
            if is_sharing && layer > 1 { 2 * d_mlp } else { d_mlp },
            false,
        );
        draw.around(0.8, 0.3, name("layer_scalar"), &[1]);
        if variant {
            draw.linear(&name("per_layer_input_gate"), d_model, d_ple, false);
            draw.linear(&name("per_layer_projection"), d_ple, d_model, false);
            draw.norm(Norm::Rms, &name("post_per_layer_input_norm"), d_model);
        }
    }
}

/// All layers but layer 1 are DeltaNets, which in the variant have twice as many heads as that one.
pub fn qwen3_5(draw: &mut Draw) {
    let Spec { layers, heads, kv_heads, d_head, d_model, window, variant, .. } = *draw.spec;
    let (value_heads, d_key, d_value) = (heads << usize::from(variant), d_head + 3, 2 * d_head - 1);
    let (channels, taps) = (2 * kv_heads * d_key + value_heads * d_value, window.min(4));
    draw.llama_outside(Norm::RmsLessOne);
    draw.set(json!({
        "hidden_act": "silu", "full_attention_interval": 2, "partial_rotary_factor": 0.5,
        "linear_num_key_heads": kv_heads, "linear_num_value_heads": value_heads,
        "linear_key_head_dim": d_key, "linear_value_head_dim": d_value, "linear_conv_kernel_dim": taps,
    }));
    for layer in 0..layers {
        draw.stream_norms(Norm::RmsLessOne, layer, &["input", "post_attention"]);
        draw.dense_mlp(layer, false);
        if layer % 2 == 1 {
            draw.attention(layer, false, false);
            let name = |part: &str| format!("layers.{layer}.self_attn.{part}");
            draw.linear(&name("q_proj"), d_model, 2 * heads * d_head, false);
            ["q_norm", "k_norm"]
                .iter()
                .for_each(|it| draw.norm(Norm::RmsLessOne, &name(it), d_head));
            continue;
        }
        let name = |part: &str| format!("layers.{layer}.linear_attn.{part}");
        let d_v = value_heads * d_value;
        for (part, outputs) in
            [("qkv", channels), ("z", d_v), ("a", value_heads), ("b", value_heads)]
        {
            draw.linear(&name(&format!("in_proj_{part}")), d_model, outputs, false);
        }
        draw.around(0.0, 0.8, name("conv1d.weight"), &[channels, 1, taps]);
        draw.around(-1.5, 2.0, name("A_log"), &[value_heads]);
        draw.around(0.0, 1.0, name("dt_bias"), &[value_heads]);
        draw.norm(Norm::Rms, &name("norm"), d_value);
        draw.linear(&name("out_proj"), d_v, d_model, false);
    }
}

pub fn gptj(draw: &mut Draw) {
    let Spec { layers, d_model, d_mlp, vocab, .. } = *draw.spec;
    draw.linear("wte", d_model, vocab, false);
    draw.linear("lm_head", d_model, vocab, true);
    draw.norm(Norm::Layer, "ln_f", d_model);
    for layer in 0..layers {
        draw.norm(Norm::Layer, &format!("h.{layer}.ln_1"), d_model);
        for part in ["q", "k", "v", "out"] {
            draw.linear(&format!("h.{layer}.attn.{part}_proj"), d_model, d_model, false);
        }
        draw.linear(&format!("h.{layer}.mlp.fc_in"), d_model, d_mlp, true);
        draw.linear(&format!("h.{layer}.mlp.fc_out"), d_mlp, d_model, true);
    }
    draw.config = json!({
        "model_type": "gptj", "n_layer": layers, "n_head": draw.spec.heads, "n_embd": d_model,
        "n_inner": d_mlp, "n_positions": draw.spec.context, "vocab_size": vocab,
        "rotary_dim": draw.spec.d_head / 2, "activation_function": draw.spec.activation,
    });
}

pub fn toy_without_mlps(draw: &mut Draw) {
    let Spec { layers, heads, d_head, d_model, vocab, context, .. } = *draw.spec;
    draw.matrix("embed.W_E".into(), &[vocab, d_model]);
    draw.matrix("pos_embed.W_pos".into(), &[context, d_model]);
    draw.matrix("unembed.W_U".into(), &[d_model, vocab]);
    draw.matrix("unembed.b_U".into(), &[vocab]);
    draw.norm(Norm::Toy, "ln_final", d_model);
    for layer in 0..layers {
        draw.norm(Norm::Toy, &format!("blocks.{layer}.ln1"), d_model);
        for input in ["Q", "K", "V"] {
            draw.matrix(format!("blocks.{layer}.attn.W_{input}"), &[heads, d_model, d_head]);
            draw.matrix(format!("blocks.{layer}.attn.b_{input}"), &[heads, d_head]);
        }
        draw.matrix(format!("blocks.{layer}.attn.W_O"), &[heads, d_head, d_model]);
        draw.matrix(format!("blocks.{layer}.attn.b_O"), &[d_model]);
    }
    draw.config = json!({
        "n_layers": layers, "n_heads": heads, "d_head": d_head, "d_model": d_model, "d_vocab": vocab,
        "n_ctx": context, "attn_only": true, "act_fn": "solu_ln", "normalization": "LN",
    });
}
