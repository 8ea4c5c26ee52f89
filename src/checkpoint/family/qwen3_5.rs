//! Qwen3.5: Qwen3 with a Gated DeltaNet in three layers of four, a gate on the other layers' heads, and
//! gains of `1 + w`. Its mixture has a shared expert, with a gate of its own.

use std::sync::Arc;

use serde_json::json;

use super::{
    gated::{GATED, Mixture, gated},
    llama_like::{Design, QkNorms, layers_of_type},
    multimodal::{text_config, text_tensors},
};
use crate::{
    Dims, Result,
    checkpoint::{
        config::Config,
        rope::Defaults,
        tensors::{Origin, Tensors},
    },
    kernels::{Activation, DeltaRule, Layout::OutIn, Matrix},
    limits,
    model::{Attention, Block, DeltaKeys, DeltaNet, Experts, Gate, Parts, Qkv, Shared},
};

/// The longest convolution that is read. The published ones have 4.
const MOST_TAPS: usize = 64;

pub(super) fn dense(config: &Config, origin: &Origin) -> Result<Parts> {
    let text =
        text_config(config, "qwen3_5_text")?.with_defaults(&json!({"num_key_value_heads": 4}));
    build(config, read(&text, origin)?, origin)
}

pub(super) fn with_experts(config: &Config, origin: &Origin) -> Result<Parts> {
    let text = text_config(config, "qwen3_5_moe_text")?;
    let text = text.with_defaults(&json!({"num_key_value_heads": 2}));
    let mut design = read(&text, origin)?;
    let width = |name| text.size(&[name], Some(512), limits::NEURONS);
    design.mixture = Some(Mixture {
        renormalizes: true,
        shared_width: Some(width("shared_expert_intermediate_size")?),
        read_layer: Box::new(experts),
        ..Mixture::read(&text, [256, 8], width("moe_intermediate_size")?)?
    });
    build(config, design, origin)
}

fn read(config: &Config, origin: &Origin) -> Result<Design> {
    let mut config = config.with_defaults(&json!({"head_dim": 256}));
    // The published configs state these, which transformers takes for granted.
    config.only(
        &json!({"attn_output_gate": true, "output_gate_type": "swish", "mlp_only_layers": []}),
    )?;
    // Text has one position for all three sections of the multimodal rotary embedding.
    for object in ["rope_parameters", "rope_scaling"] {
        let settings = config.values.get_mut(object).and_then(|object| object.as_object_mut());
        settings.into_iter().for_each(|all| all.retain(|key, _| !key.starts_with("mrope_")));
    }
    let mut design = Design::read(&config, Defaults::share(0.25))?;
    if design.activation != Activation::Silu {
        return Err(config.refuse("hidden_act", "a DeltaNet's convolution takes silu"));
    }
    (design.qk_norms, design.gains_start_at_one, design.has_gates) =
        (QkNorms::EachHead, true, true);

    let size = |name, default, limit| config.size(&[name], Some(default), limit);
    let heads = size("linear_num_value_heads", 32, limits::HEADS)?;
    let key_heads = size("linear_num_key_heads", 16, limits::HEADS)?;
    config.divides(("linear_num_key_heads", key_heads), ("linear_num_value_heads", heads))?;
    let keys = DeltaKeys {
        heads: key_heads,
        width: size("linear_key_head_dim", 128, limits::WIDTH)?,
        take_turns: matches!(origin, Origin::Gguf(..)) && (2..heads).contains(&key_heads),
    };
    let d_head = size("linear_value_head_dim", 128, limits::WIDTH)?;
    let period = size("full_attention_interval", 4, usize::MAX)?;
    let is_linear = |layer| (layer + 1) % period != 0;
    let is_linear = layers_of_type(&config, &design.dims, Some("linear_attention"), is_linear)?;
    for (shape, _) in design.shapes.iter_mut().zip(is_linear).filter(|(_, is_linear)| *is_linear) {
        *shape = Dims { heads, kv_heads: heads, d_head, delta_keys: Some(keys), ..*shape };
    }
    Ok(design)
}

fn build(config: &Config, design: Design, origin: &Origin) -> Result<Parts> {
    let taps = design.config.size(&["linear_conv_kernel_dim"], Some(4), MOST_TAPS)?;
    design.build_with(text_tensors(config, &design.config, origin)?, |tensors, layer, _| {
        let attention = match design.shapes[layer].delta_keys {
            Some(keys) => delta_net(&design, tensors, layer, keys, taps)?,
            None => design.attention(tensors, layer, None)?,
        };
        Ok(Block::new(attention, Some(design.mlp(tensors, layer)?)))
    })
}

fn delta_net(
    design: &Design,
    tensors: &mut Tensors,
    layer: usize,
    keys: DeltaKeys,
    taps: usize,
) -> Result<Attention> {
    let dims @ Dims { heads, d_head, d_model, .. } = design.shapes[layer];
    let name = |part: &str| format!("layers.{layer}.linear_attn.{part}");
    let (d_qk, d_v) = (keys.heads * keys.width, heads * d_head);
    let parts = [0..d_qk, d_qk..2 * d_qk, 2 * d_qk..2 * d_qk + d_v];
    let channels = 2 * d_qk + d_v;

    // Each channel's last weight is on its own position.
    let stored = tensors.take(&name("conv1d.weight"), &[channels, 1, taps])?.to_vec()?;
    let taps = parts.clone().map(|part| {
        Matrix::from_fn(taps, part.len(), |back, row| {
            row.iter_mut()
                .zip(part.clone())
                .for_each(|(x, it)| *x = stored[(it + 1) * taps - 1 - back]);
        })
    });
    // A GGUF has the rates negated, in place of their logarithms.
    let rate = if tensors.are_of_gguf { |x: f32| -x } else { |x: f32| libm::exp(x.into()) as f32 };
    let rates = tensors.vector(&name("A_log"), heads)?.into_iter().map(rate);
    let decays = rates.zip(tensors.vector(&name("dt_bias"), heads)?).map(Into::into).collect();
    let key_of_head = (0..heads).map(|head| dims.head_read_by(head, Qkv::Key)).collect();
    let rule = DeltaRule { d_key: keys.width, d_head, key_of_head, taps, decays };

    let mut project = |part, outputs| tensors.linear(&name(part), OutIn, [d_model, outputs], false);
    let (fused, projection) = (project("in_proj_qkv", channels)?, project("in_proj_z", d_v)?);
    let (decay, strength) = (project("in_proj_a", heads)?, project("in_proj_b", heads)?);
    // This is the one norm whose tensor holds the whole gain.
    let norm = Some(tensors.rms_norm(&name("norm"), d_head, design.epsilon)?);
    let output = tensors.linear(&name("out_proj"), OutIn, [d_v, d_model], false)?;
    Ok(Attention {
        norm_before: design.stream_norm(tensors, layer, design.attention_norms[0])?,
        gate: Some(Gate { projection, activation: Activation::Silu, norm }),
        delta: Some(Arc::new(DeltaNet { decay, strength, rule })),
        ..Attention::new(&dims, parts.map(|part| fused.outputs(part)), output)
    })
}

fn experts(mixture: &Mixture, tensors: &mut Tensors, layer: usize, dims: &Dims) -> Result<Experts> {
    let mut experts = mixture.usual_layer(tensors, layer, dims)?;
    let module = format!("layers.{layer}.mlp.shared_expert");
    let sizes = [dims.d_model, mixture.shared_width.unwrap_or(0)];
    experts.each.push(gated(tensors, &module, GATED, sizes, false)?);
    let gate = tensors.linear(&format!("{module}_gate"), OutIn, [dims.d_model, 1], false)?;
    if let Some(router) = &mut experts.router {
        router.shared = Some(Shared::SigmoidOf(gate.into()));
    }
    Ok(experts)
}
