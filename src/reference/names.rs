//! What transformers and llama.cpp call the points of a forward pass.

use super::point::Point;
use crate::{
    Model,
    SiteKind::{self, *},
    model::Block,
};

/// The point that a node of llama.cpp's graph holds, such as `ffn_inp-3`.
pub(super) fn in_llama_cpp(model: &Model, name: &str) -> Option<Point> {
    let (name, is_unrotated) =
        name.strip_suffix(" (before rope)").map_or((name, false), |name| (name, true));
    let Some((node, layer)) = name.rsplit_once('-') else {
        return Some(match name {
            "embd" | "inp_embd" if model.embedding_scale() == 1.0 => Embed.at(0).into(),
            "inp_scaled" => Embed.at(0).into(),
            "pos_embd" => PosEmbed.at(0).into(),
            "result_norm" => Point::FinalNormed,
            "result_output" => Point::Logits,
            _ => return None,
        });
    };
    let layer: usize = layer.parse().ok()?;
    let block = model.blocks().get(layer)?;
    let is_gemma4 = block.attention.value_norm.is_some();
    // In every other family, the node after the rotation has the name of the node before it.
    let is_rotated = block.attention.is_rotary() && !is_unrotated && !is_gemma4;
    let dense = block.mlp().and_then(|mlp| mlp.network.dense());
    let up = dense.map(|dense| dense.linear.as_ref().unwrap_or(&dense.input));
    let up_kind = if block.lacks(MlpLinear).is_some() { MlpPre } else { MlpLinear };
    let is_fused =
        up_kind == MlpLinear && dense.map(|dense| &dense.input.name) == up.map(|up| &up.name);
    let has_shared_expert =
        block.mlp().and_then(|it| it.network.router()?.shared.as_ref()).is_some();
    let kind = match node {
        "Qcur" if is_rotated => return Some(Point::RotatedQ(layer)),
        "Kcur" if is_rotated => return Some(Point::RotatedK(layer)),
        "Qcur_pos" => return Some(Point::RotatedQ(layer)),
        "Kcur_pos" => return Some(Point::RotatedK(layer)),
        "attn_norm" => AttnNormed,
        "ffn_norm" | "ffn_out" | "ffn_moe_out" if has_shared_expert => return None,
        "Qcur" => Q,
        "Kcur" => K,
        "Vcur" => V,
        "Qcur_normed" => QNormed,
        "Kcur_normed" => KNormed,
        "Vcur_normed" => VNormed,
        "z" => AttnGate,
        "alpha" => Decay,
        "beta" => Strength,
        "kqv_out" | "attn_pregate" if block.lacks(Ungated).is_none() => Ungated,
        "kqv_out" | "attn_gated" | "final_output" => Z,
        "attn_out" if is_gemma4 => ResidMid,
        "attn_out" | "linear_attn_out" => before_norm(block, AttnRaw, AttnOut),
        "attn_post_norm" if block.lacks(AttnRaw).is_none() => AttnOut,
        "ffn_inp" | "sa_out" | "attn_residual" => ResidMid,
        "ffn_norm" | "attn_post_norm" => MlpNormed,
        "ffn_gate" if dense?.input.bias.is_none() => MlpPre,
        "ffn_gate_b" => MlpPre,
        "ffn_up" if up?.bias.is_none() && !is_fused => up_kind,
        "ffn_up_b" => up_kind,
        "ffn_swiglu" | "ffn_geglu" | "ffn_gate_par" if dense.is_some() => MlpPost,
        "ffn_gelu" | "ffn_relu" if up_kind == MlpPre => MlpPost,
        "ffn_out" | "ffn_moe_out" => before_norm(block, MlpRaw, MlpOut),
        "ffn_post_norm" => MlpOut,
        "pe_in" => ResidLate,
        "per_layer_embd_out" => PleOut,
        "l_out" => ResidPost,
        _ => return None,
    };
    Some(kind.at(layer).into())
}

/// Which of a module's tensors a name stands for.
#[derive(Clone, Copy)]
enum Side {
    Input,
    Output,
    SecondOutput,
}

/// What may follow a module's name. Those with an underscore are from transformers' debugger.
const SIDES: [(&str, Side); 7] = [
    (".input", Side::Input),
    ("_inputs_args_0", Side::Input),
    (".output", Side::Output),
    ("_outputs", Side::Output),
    ("_outputs_0", Side::Output),
    ("_outputs_1", Side::SecondOutput),
    ("", Side::Output),
];

/// The point that a module of transformers gives, such as `model.layers.3.mlp.down_proj`.
pub(super) fn in_transformers(model: &Model, name: &str) -> Option<Point> {
    use Side::*;
    if name.ends_with("_outputs_logits") {
        return Some(Point::Logits);
    }
    let (module, side) =
        SIDES.iter().find_map(|&(suffix, side)| Some((name.strip_suffix(suffix)?, side)))?;
    let path = Vec::from_iter(module.split('.'));
    let Some(number) = path.iter().position(|part| part.parse::<usize>().is_ok()) else {
        return Some(match (*path.last()?, side) {
            ("embed_tokens" | "wte" | "embed_in", Output) => Embed.at(0).into(),
            ("wpe" | "embed_positions", Output) => PosEmbed.at(0).into(),
            ("norm" | "ln_f" | "final_layer_norm" | "final_layernorm", side) => match side {
                Input => Final.at(0).into(),
                _ => Point::FinalNormed,
            },
            ("lm_head" | "embed_out", Output) if model.logit_cap().is_none() => Point::Logits,
            _ => return None,
        });
    };
    let layer: usize = path[number].parse().ok()?;
    match *path[..number].last()? {
        // The last of the hidden states has been through the final norm.
        "hidden_states" if layer == model.dims().layers => return Some(Point::FinalNormed),
        "hidden_states" => return Some(ResidPre.at(layer).into()),
        "layers" | "h" if !module.contains("vision") => {}
        _ => return None,
    }
    let block = model.blocks().get(layer)?;
    let (attn_out, mlp_out) =
        (before_norm(block, AttnRaw, AttnOut), before_norm(block, MlpRaw, MlpOut));
    let (input, output) = match path[number + 1..] {
        [] => (Some(ResidPre), ResidPost),
        ["input_layernorm" | "ln_1" | "self_attn_layer_norm"] => (Some(ResidPre), AttnNormed),
        // Under a gate this module gives the queries and the gates together.
        [.., "q_proj"] if block.lacks(AttnGate).is_some() => (None, Q),
        [.., "v_norm"] => (None, VNormed),
        [.., "in_proj_z"] => (None, AttnGate),
        [.., "in_proj_a"] => (None, Decay),
        [.., "in_proj_b"] => (None, Strength),
        ["linear_attn"] => (None, attn_out),
        ["per_layer_input_gate"] => (Some(ResidLate), PlePre),
        ["per_layer_projection"] => (Some(PlePost), PleRaw),
        ["post_per_layer_input_norm"] => (Some(PleRaw), PleOut),
        // Beside experts, these modules are those of the shared one alone.
        ["pre_feedforward_layernorm" | "mlp", ..] if block.lacks(MlpParts).is_none() => {
            return None;
        }
        [.., "k_proj"] => (None, K),
        [.., "v_proj"] => (None, V),
        [.., "o_proj" | "out_proj" | "dense"] | ["attn", "c_proj"] => (Some(Z), attn_out),
        ["self_attn" | "attn" | "attention"] => match side {
            SecondOutput => return Some(Pattern.at(layer).into()),
            _ => (None, attn_out),
        },
        ["post_attention_layernorm"] if attn_out == AttnRaw => (Some(AttnRaw), AttnOut),
        [
            "post_attention_layernorm" | "pre_feedforward_layernorm" | "ln_2" | "final_layer_norm",
        ] => (Some(ResidMid), MlpNormed),
        ["mlp", "gate_proj" | "c_fc" | "dense_h_to_4h" | "fc1" | "fc_in"] | ["fc1"] => {
            (None, MlpPre)
        }
        ["mlp", "up_proj"] => (None, MlpLinear),
        ["mlp", "act" | "act_fn" | "activation_fn"] if block.lacks(MlpLinear).is_some() => {
            (None, MlpPost)
        }
        ["mlp", "down_proj" | "c_proj" | "dense_4h_to_h" | "fc2" | "fc_out"] | ["fc2"] => {
            (Some(MlpPost), mlp_out)
        }
        ["mlp"] => (None, mlp_out),
        ["post_feedforward_layernorm"] => (Some(MlpRaw), MlpOut),
        _ => return None,
    };
    match side {
        Input => Some(input?.at(layer).into()),
        Output => Some(output.at(layer).into()),
        SecondOutput => None,
    }
}

/// Where a sublayer's last projection ends: before the norm that follows it, if there is one.
fn before_norm(block: &Block, raw: SiteKind, out: SiteKind) -> SiteKind {
    if block.lacks(raw).is_some() { out } else { raw }
}
