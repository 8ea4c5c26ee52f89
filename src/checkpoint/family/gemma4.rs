//! Gemma 4: Gemma 3 with plain gains, a norm on values, wider heads in the layers without a window, and
//! a factor on the stream after each layer.
//!
//! The small models share keys and values between layers, and look each token up again in every layer.
//! The one with experts keeps the dense MLP beside them, which is a shared expert here.

use serde_json::{Value, json};

use super::{
    gated::{GATED, Mixture, gated},
    gemma::read_later,
    llama_like::{Design, QkNorms},
    multimodal::{text_config, text_tensors},
};
use crate::{
    Dims, Result,
    checkpoint::{
        config::Config,
        rope::{self, Defaults},
        tensors::{Origin, Tensors},
    },
    kernels::{Layout::OutIn, Norm},
    limits,
    model::{Block, Branch, Experts, Linear, Parts, PerLayerEmbedding, Router, Shared},
};

pub(super) fn build(config: &Config, origin: &Origin) -> Result<Parts> {
    let text = text_config(config, "gemma4_text")?.with_defaults(&json!({
        "vocab_size": 262_144, "num_hidden_layers": 30, "max_position_embeddings": 131_072,
        "sliding_window": 512,
    }));
    let design = read(&text)?;
    let lenders = lenders(&text, &design)?;
    let Dims { layers, d_model, d_ple, vocab, .. } = design.dims;
    let rows_of_table = text.size(&["vocab_size_per_layer_input"], Some(262_144), limits::VOCAB)?;
    if d_ple > 0 && rows_of_table < vocab {
        return Err(text.refuse("vocab_size_per_layer_input", "every token needs an embedding"));
    }

    // The published files hold weights for keys and values that a layer does not use.
    let is_unused = |name: &str| match name.split('.').collect::<Vec<_>>()[..] {
        ["layers", layer, "self_attn", "k_proj" | "v_proj" | "k_norm" | "v_norm", ..] => {
            layer.parse().is_ok_and(|layer: usize| lenders.get(layer).is_some_and(Option::is_some))
        }
        _ => false,
    };
    let tensors = text_tensors(config, &text, origin)?;
    let mut tensors = tensors.rename(|name| (!is_unused(name)).then_some(name))?;
    let shared = (d_ple > 0 && layers > 0).then(|| -> Result<_> {
        let table = tensors.linear(
            "embed_tokens_per_layer",
            OutIn,
            [layers * d_ple, rows_of_table],
            false,
        )?;
        let all = tensors.linear(
            "per_layer_model_projection",
            OutIn,
            [d_model, layers * d_ple],
            false,
        )?;
        let epsilon = design.epsilon * d_model as f64;
        Ok((table, all, tensors.rms_norm("per_layer_projection_norm", d_ple, epsilon)?))
    });
    let shared = shared.transpose()?;

    design.build_with(tensors, |tensors, layer, earlier| {
        let lender = lenders[layer].map(|lender| (lender, &earlier[lender].attention));
        let mut attention = design.attention(tensors, layer, lender)?;
        let without_gain = |width| Some(Norm::rms(vec![1.0; width], design.epsilon));
        attention.value_norm = without_gain(design.shapes[layer].d_head);
        let mut mlp = design.mlp(tensors, layer)?;
        mlp.norm_before = mlp.norm_before.or_else(|| without_gain(d_model));
        let ple =
            shared.as_ref().map(|shared| per_layer_embedding(&design, tensors, layer, shared));
        let scale = tensors.vector(&format!("layers.{layer}.layer_scalar"), 1)?[0];
        Ok(Block { ple: ple.transpose()?, scale, ..Block::new(attention, Some(mlp)) })
    })
}

fn read(config: &Config) -> Result<Design> {
    // Only the tokens of an image see those after them.
    config
        .only(&json!({"use_bidirectional_attention": "vision", "attn_logit_softcapping": null}))?;
    let mut config = config.clone();
    if config.value("rope_parameters").is_null() {
        let full =
            json!({"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6});
        config.values.insert("rope_parameters".into(), json!({"full_attention": full}));
    }
    let [full, sliding] = rope::by_type_of_layer(&config)?;
    let mut design = read_later(&sliding, Defaults::WHOLE_HEAD, 6)?;
    (design.qk_norms, design.gains_start_at_one, design.scale) = (QkNorms::EachHead, false, 1.0);
    design.has_keys_for_values = config.flag("attention_k_eq_v", false)?;
    design.dims.d_ple = config.count(&["hidden_size_per_layer_input"], Some(256), limits::WIDTH)?;
    // transformers gives the last layer every key, whatever the config says.
    design.windows.last_mut().into_iter().for_each(|window| *window = usize::MAX);

    let mut global = global_dims(&config, &design)?;
    let rotation = rope::read(&full, &mut global, Defaults { theta: 1e6, share: None })?;
    let first_sharing = design.dims.layers - shared_layers(&config, &design)?;
    let is_doubled = config.flag("use_double_wide_mlp", false)?;
    for (layer, shape) in design.shapes.iter_mut().enumerate() {
        if design.windows[layer] == usize::MAX {
            (*shape, design.rotations[layer]) = (global, Some(rotation.clone()));
        }
        shape.d_mlp *= if is_doubled && layer >= first_sharing { 2 } else { 1 };
    }

    if config.flag("enable_moe_block", false)? {
        if first_sharing < design.dims.layers {
            config.only(&json!({"use_double_wide_mlp": false}))?;
        }
        let names = ["moe_intermediate_size", "expert_intermediate_size"];
        let (width, epsilon) = (config.size(&names, None, limits::NEURONS)?, design.epsilon);
        design.mlp_norms[0] = None;
        design.mixture = Some(Mixture {
            shared_width: Some(design.dims.d_mlp),
            read_layer: Box::new(move |mixture, tensors, layer, dims| {
                experts(mixture, tensors, layer, dims, epsilon)
            }),
            ..Mixture::read(&config, [128, 8], width)?
        });
    } else {
        config.ignore("num_experts top_k_experts");
    }
    Ok(design)
}

/// The sizes of the layers without a window. The published configs state them once, and transformers
/// saves them for each layer.
fn global_dims(config: &Config, design: &Design) -> Result<Dims> {
    let (usual, by_layer) = (design.dims, config.inner("per_layer_config")?);
    let mut stated = config.clone();
    let mut names = ["global_head_dim", "num_global_key_value_heads"];
    let mut defaults = [512, usual.kv_heads];
    if config.has("per_layer_config") {
        let is_global = |layer: &usize| design.windows[*layer] == usize::MAX;
        let mut listed = vec![&Value::Null; usual.layers];
        for (layer, settings) in &by_layer.values {
            let place = layer.parse().ok().and_then(|layer: usize| listed.get_mut(layer));
            place.into_iter().for_each(|place| *place = settings);
        }
        let last = listed.last().copied().unwrap_or(&Value::Null);
        let expected = |layer| if is_global(&layer) { last } else { &Value::Null };
        if (0..usual.layers).any(|layer| listed[layer] != expected(layer)) {
            let supported = "it must list each layer of full_attention alike, and no other";
            return Err(config.refuse("per_layer_config", supported));
        }
        stated = Config::new(config.path(), json!({"per_layer_config": last}))?
            .inner("per_layer_config")?;
        (names, defaults[0]) = (["head_dim", "num_key_value_heads"], usual.d_head);
        stated.ignore("head_dim num_key_value_heads");
        stated.finish("only head_dim and num_key_value_heads may differ by layer")?;
    } else if !design.has_keys_for_values {
        stated.values.remove(names[1]);
    }
    let d_head = stated.size(&names[..1], Some(defaults[0]), limits::WIDTH)?;
    let kv_heads = stated.size(&names[1..], Some(defaults[1]), limits::HEADS)?;
    config.divides((names[1], kv_heads), ("num_attention_heads", usual.heads))?;
    Ok(Dims { d_head, kv_heads, ..usual })
}

fn shared_layers(config: &Config, design: &Design) -> Result<usize> {
    config.count(&["num_kv_shared_layers"], Some(0), design.dims.layers)
}

/// For each of the last layers, the last one before them all that has the same window.
fn lenders(config: &Config, design: &Design) -> Result<Vec<Option<usize>>> {
    let own = &design.windows[..design.dims.layers - shared_layers(config, design)?];
    let mut lenders = vec![None; own.len()];
    for window in &design.windows[own.len()..] {
        lenders.push(Some(own.iter().rposition(|own| own == window).ok_or_else(|| {
            config
                .refuse("num_kv_shared_layers", "each type of layer needs one with keys of its own")
        })?));
    }
    Ok(lenders)
}

fn per_layer_embedding(
    design: &Design,
    tensors: &mut Tensors,
    layer: usize,
    (table, all, norm): &(Linear, Linear, Norm),
) -> Result<PerLayerEmbedding> {
    let Dims { d_model, d_ple, .. } = design.dims;
    let name = |part: &str| format!("layers.{layer}.{part}");
    Ok(PerLayerEmbedding {
        table: table.clone(),
        from_embedding: all.outputs(layer * d_ple..(layer + 1) * d_ple),
        norm_of_embedding: norm.clone(),
        gate: tensors.linear(&name("per_layer_input_gate"), OutIn, [d_model, d_ple], false)?,
        activation: design.activation,
        output: tensors.linear(&name("per_layer_projection"), OutIn, [d_ple, d_model], false)?,
        norm_after: design.norm(tensors, &name("post_per_layer_input_norm"), d_model)?,
    })
}

fn experts(
    mixture: &Mixture,
    tensors: &mut Tensors,
    layer: usize,
    dims: &Dims,
    epsilon: f64,
) -> Result<Experts> {
    let (Dims { d_model, d_mlp, .. }, count) = (*dims, mixture.count);
    let name = |part: &str| format!("layers.{layer}.{part}");
    let logits = tensors.linear(&name("router.proj"), OutIn, [d_model, count], false)?;
    let gain = tensors.vector(&name("router.scale"), d_model)?.into_iter();
    let router = Router {
        gain: Some(gain.map(|gain| gain / (d_model as f32).sqrt()).collect()),
        scales: Some(tensors.vector(&name("router.per_expert_scale"), count)?),
        shared: Some(Shared::One),
        ..Router::new(logits, mixture.chosen, true)
    };
    let mut each = mixture.experts(tensors, &name("experts"), d_model)?;
    each.push(gated(tensors, &name("mlp"), GATED, [d_model, d_mlp], false)?);
    let mut branch = |before: &str, after: &str| -> Result<Branch> {
        let gain =
            tensors.vector(&name(&format!("pre_feedforward_layernorm{before}.weight")), d_model)?;
        let after = name(&format!("post_feedforward_layernorm{after}"));
        Ok(Branch { gain, norm_after: tensors.rms_norm(&after, d_model, epsilon)? })
    };
    let branches = Some([branch("_2", "_2")?, branch("", "_1")?]);
    Ok(Experts { branches, ..Experts::new(Some(router), each, mixture.widen(*dims).d_mlp) })
}
