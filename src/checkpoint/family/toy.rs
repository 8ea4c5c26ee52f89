//! TransformerLens's toy models: GPT-2's layout, with or without MLPs, under that library's own
//! config and tensor names.

use serde_json::{Value, json};

use crate::{
    Dims, Result,
    checkpoint::{config::Config, tensors::Origin, tensors::Tensors},
    kernels::{
        Layout::{self, InOut, OutIn},
        Norm, Shape,
    },
    limits,
    model::{Attention, Block, Linear, Mlp, Parts},
};

/// TransformerLens writes this for a scale or a cap that is not set.
const UNSET: f64 = -1.0;

/// Such a config names no family.
pub(super) fn is_described_by(config: &Config) -> bool {
    let has = |name| config.values.contains_key(name);
    !has("model_type") && has("d_model") && has("n_layers")
}

pub(super) fn build(config: &Config, origin: &Origin) -> Result<Parts> {
    if config.flag("shortformer_pos", false)? {
        let reason = "Shortformer models add positions to queries and keys, not to the stream";
        return Err(config.unsupported("shortformer_pos", true, reason));
    }
    config.only(&json!({
        "positional_embedding_type": "standard", "attention_dir": "causal",
        "use_attn_scale": true, "use_local_attn": false, "parallel_attn_mlp": false, "gated_mlp": false,
        "attn_scores_soft_cap": UNSET, "output_logits_soft_cap": UNSET,
        "use_qk_norm": false, "post_embedding_ln": false, "use_normalization_before_and_after": false,
        "load_in_4bit": false,
    }))?;
    let has_mlps = !config.flag("attn_only", false)?;
    let named = config.text(&["act_fn"], Some("gelu")).unwrap_or_default();
    if has_mlps && named.starts_with("solu") {
        let reason =
            "in SoLU models each neuron depends on the others; take the GELU model of that size";
        return Err(config.unsupported("act_fn", named, reason));
    }
    // An attention-only model's config still names an activation, which may be any.
    let activation = has_mlps.then(|| config.activation("act_fn", "gelu")).transpose()?;
    let dims = dims(config, has_mlps)?;
    let Dims { d_model: d, d_mlp, heads, d_head, vocab, context, .. } = dims;
    if config.value("attn_scale").as_f64() != Some(UNSET) {
        config.only(&json!({"attn_scale": (d_head as f64).sqrt()}))?;
    }
    let norms = Norms::read(config, d)?;
    let final_norms =
        Norms { centred: norms.centred && !config.flag("final_rms", false)?, ..norms };

    let tensors = &mut Tensors::open(config, origin, "")?;
    let embed = matrix(tensors, "embed.W_E", &[vocab, d], OutIn, [d, vocab])?;
    let positions = Some(matrix(tensors, "pos_embed.W_pos", &[context, d], OutIn, [d, context])?);
    // TransformerLens takes a missing bias to be zero.
    let unembed = match tensors.has("unembed.b_U") {
        true => affine(tensors, "unembed", "U", &[d, vocab])?,
        false => matrix(tensors, "unembed.W_U", &[d, vocab], InOut, [d, vocab])?,
    };
    let final_norm = final_norms.take(tensors, "ln_final")?;
    let mut blocks = Vec::new();
    for layer in 0..dims.layers {
        let name = |part| format!("blocks.{layer}.{part}");
        let norm_before = Some(norms.take(tensors, &name("ln1"))?);
        let mut project = |input| to_heads(tensors, &name("attn"), input, &dims);
        let qkv = [project("Q")?, project("K")?, project("V")?];
        let output = affine(tensors, &name("attn"), "O", &[heads, d_head, d])?;
        let attention = Attention { norm_before, ..Attention::new(&dims, qkv, output) };
        let mlp = activation.map(|activation| -> Result<Mlp> {
            let norm = norms.take(tensors, &name("ln2"))?;
            let input = affine(tensors, &name("mlp"), "in", &[d, d_mlp])?;
            Ok(Mlp::plain(
                norm,
                activation,
                input,
                affine(tensors, &name("mlp"), "out", &[d_mlp, d])?,
            ))
        });
        blocks.push(Block::new(attention, mlp.transpose()?));
    }
    tensors.finish(dims.layers)?;
    let parts = Parts::new(dims, [embed, unembed], blocks, final_norm, config.special_tokens());
    Ok(Parts { positions, ..parts })
}

fn dims(config: &Config, has_mlps: bool) -> Result<Dims> {
    let heads = config.size(&["n_heads"], None, limits::HEADS)?;
    Ok(Dims {
        layers: config.count(&["n_layers"], None, limits::LAYERS)?,
        heads,
        kv_heads: heads,
        d_head: config.size(&["d_head"], None, limits::WIDTH)?,
        d_model: config.size(&["d_model"], None, limits::WIDTH)?,
        d_mlp: if has_mlps { config.size(&["d_mlp"], None, limits::NEURONS)? } else { 0 },
        experts: 0,
        d_ple: 0,
        delta_keys: None,
        by_layer: None,
        vocab: config.size(&["d_vocab"], None, limits::VOCAB)?,
        context: config.size(&["n_ctx"], None, limits::CONTEXT)?,
    })
}

/// The kind of norm that a model has.
#[derive(Clone, Copy)]
struct Norms {
    centred: bool,
    /// It has none if they were folded into the projections.
    has_weights: bool,
    width: usize,
    epsilon: f64,
}

impl Norms {
    fn read(config: &Config, width: usize) -> Result<Self> {
        let names = ["normalization", "normalization_type"];
        let supported = "the norms are LN, LNPre, RMS and RMSPre";
        // Here a null does not leave the setting out: it asks for a model without norms.
        if config.get(&names)?.is_none()
            && let Some(name) = names.into_iter().find(|&name| config.values.contains_key(name))
        {
            return Err(config.unsupported(name, Value::Null, supported));
        }
        let (centred, has_weights) = match config.text(&names, None)? {
            "LN" => (true, true),
            "LNPre" => (true, false),
            "RMS" => (false, true),
            "RMSPre" => (false, false),
            other => return Err(config.unsupported(names[0], other, supported)),
        };
        Ok(Self {
            centred,
            has_weights,
            width,
            epsilon: config.non_negative(&["eps", "ln_eps"], 1e-5)?,
        })
    }

    fn take(self, tensors: &mut Tensors, name: &str) -> Result<Norm> {
        let mut vector = |part, neutral| match self.has_weights {
            true => tensors.vector(&format!("{name}.{part}"), self.width),
            false => Ok(vec![neutral; self.width]),
        };
        let gain = vector("w", 1.0)?;
        match self.centred {
            true => Norm::layer(gain, vector("b", 0.0)?, self.epsilon),
            false => Ok(Norm::rms(gain, self.epsilon)),
        }
    }
}

fn matrix(
    tensors: &mut Tensors,
    name: &str,
    stored: &[usize],
    layout: Layout,
    [inputs, outputs]: [usize; 2],
) -> Result<Linear> {
    let tensor = tensors.take(name, stored)?;
    let shape = Shape::new(tensor.float_type()?, layout, inputs, outputs);
    Ok(Linear::new(tensor.name.into(), tensor.bytes, shape, None))
}

/// `W_x` and `b_x` of a module. The last axis of `stored` is the outputs, and the rest the inputs.
fn affine(tensors: &mut Tensors, module: &str, x: &str, stored: &[usize]) -> Result<Linear> {
    let outputs = stored[stored.len() - 1];
    let inputs = stored[..stored.len() - 1].iter().product();
    let weights = matrix(tensors, &format!("{module}.W_{x}"), stored, InOut, [inputs, outputs])?;
    Ok(Linear { bias: Some(tensors.vector(&format!("{module}.b_{x}"), outputs)?), ..weights })
}

/// `W_Q`, `W_K` or `W_V`, with its bias. It is stored as `[head, d_model, d_head]`, which is no one
/// matrix, so it is copied with its heads side by side.
fn to_heads(tensors: &mut Tensors, module: &str, input: &str, dims: &Dims) -> Result<Linear> {
    let Dims { heads, d_model, d_head, .. } = *dims;
    let tensor = tensors.take(&format!("{module}.W_{input}"), &[heads, d_model, d_head])?;
    let dtype = tensor.float_type()?;
    let pieces: Vec<&[u8]> = tensor.bytes.get().chunks(d_head * dtype.block_bytes()).collect();
    let of_row = |row| pieces.iter().copied().skip(row).step_by(d_model);
    let bytes = (0..d_model).flat_map(of_row).collect::<Vec<_>>().concat();
    let bias = tensors.take(&format!("{module}.b_{input}"), &[heads, d_head])?.to_vec()?;
    let shape = Shape::new(dtype, InOut, d_model, heads * d_head);
    Ok(Linear::new(tensor.name.into(), bytes.into(), shape, Some(bias)))
}
