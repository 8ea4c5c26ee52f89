//! What Llama's relatives share: its tensors' names, rotary, RMSNorm, grouped-query attention and a
//! gated MLP. A family reads a [`Design`], changes what it has otherwise, and builds it.

use std::sync::Arc;

use serde_json::Value;

use super::gated::{GATED, Mixture, gated};
use crate::{
    Dims, Result,
    checkpoint::{
        config::{Config, USUAL_DIMS},
        rope,
        tensors::Origin,
        tensors::Tensors,
    },
    kernels::{Activation, Layout::OutIn, Norm},
    limits,
    model::{Attention, Block, Gate, Mlp, Network, Parts, Projections, Qkv, Rotation},
};

pub(super) struct Design {
    pub dims: Dims,
    /// Each layer's own sizes. Those of an MLP are a dense one's.
    pub shapes: Vec<Dims>,
    /// For each layer, unless it has none.
    pub rotations: Vec<Option<Arc<Rotation>>>,
    /// For each layer, how many keys a query sees.
    pub windows: Vec<usize>,
    /// The names of the norms before and after attention.
    pub attention_norms: [Option<&'static str>; 2],
    /// The names of the norms before and after the MLP.
    pub mlp_norms: [Option<&'static str>; 2],
    pub qk_norms: QkNorms,
    /// Whether a norm's tensor holds its gain less 1.
    pub gains_start_at_one: bool,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
    /// Whether queries, keys and values share a tensor, and likewise the MLP's two inputs.
    pub is_fused: bool,
    pub scale: f64,
    pub score_cap: Option<f64>,
    pub has_sinks: bool,
    /// Whether `q_proj` has a gate after each head's query.
    pub has_gates: bool,
    /// Whether the layers without a window project their values as they do their keys.
    pub has_keys_for_values: bool,
    pub embed_scale: f64,
    pub logit_cap: Option<f64>,
    pub mixture: Option<Mixture>,
    pub activation: Activation,
    pub epsilon: f64,
    tied: bool,
    pub config: Config,
}

/// What is normalised, of the queries and the keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum QkNorms {
    None,
    EachHead,
    AcrossHeads,
}

impl Design {
    /// Llama's own design, with no window and no bias in the MLP.
    pub fn read(config: &Config, rotary: rope::Defaults) -> Result<Self> {
        let mut dims = grouped_dims(config)?;
        let rotation = rope::read(config, &mut dims, rotary)?;
        let bias = config.flag("attention_bias", false)?;
        Ok(Self {
            dims,
            shapes: vec![dims; dims.layers],
            rotations: vec![Some(rotation); dims.layers],
            windows: vec![usize::MAX; dims.layers],
            attention_norms: [Some("input_layernorm"), None],
            mlp_norms: [Some("post_attention_layernorm"), None],
            qk_norms: QkNorms::None,
            gains_start_at_one: false,
            qkv_bias: bias,
            out_bias: bias,
            mlp_bias: false,
            is_fused: false,
            scale: 1.0 / (dims.d_head as f64).sqrt(),
            score_cap: None,
            has_sinks: false,
            has_gates: false,
            has_keys_for_values: false,
            embed_scale: 1.0,
            logit_cap: None,
            mixture: None,
            activation: config.activation("hidden_act", "silu")?,
            epsilon: config.non_negative(&["rms_norm_eps"], 1e-6)?,
            tied: config.flag("tie_word_embeddings", false)?,
            config: config.clone(),
        })
    }

    /// Gives the layers that have a window a rotary embedding of their own, which `config` describes.
    pub fn read_local_rotary(&mut self, config: &Config, defaults: rope::Defaults) -> Result<()> {
        let local = rope::read(config, &mut self.dims, defaults)?;
        for (rotation, &window) in self.rotations.iter_mut().zip(&self.windows) {
            if window != usize::MAX {
                *rotation = Some(local.clone());
            }
        }
        Ok(())
    }

    pub fn build(self, origin: &Origin) -> Result<Parts> {
        let tensors = Tensors::open(&self.config, origin, "model.")?;
        self.build_from(tensors)
    }

    pub fn build_from(&self, tensors: Tensors) -> Result<Parts> {
        self.build_with(tensors, |tensors, layer, _| {
            Ok(Block::new(self.attention(tensors, layer, None)?, Some(self.mlp(tensors, layer)?)))
        })
    }

    /// Builds a family that makes its own layers, each from its index and the layers before it.
    pub fn build_with(
        &self,
        mut tensors: Tensors,
        block: impl Fn(&mut Tensors, usize, &[Block]) -> Result<Block>,
    ) -> Result<Parts> {
        let embeddings = tensors.embeddings(["embed_tokens", "lm_head"], self.tied, &self.dims)?;
        let final_norm = self.norm(&mut tensors, "norm", self.dims.d_model)?;
        let mut blocks = Vec::new();
        for layer in 0..self.dims.layers {
            blocks.push(block(&mut tensors, layer, &blocks)?);
        }
        tensors.finish(self.dims.layers)?;
        let widen = |dims: Dims| self.mixture.as_ref().map_or(dims, |mixture| mixture.widen(dims));
        let dims = widen(self.dims).with_layers(self.shapes.iter().copied().map(widen));
        let dims = dims.ok_or_else(|| {
            let most = Dims::MOST_UNLIKE_LAYERS;
            self.config.invalid(format!("layers that differ may be at most {most}, of four shapes"))
        })?;
        let parts = Parts::new(dims, embeddings, blocks, final_norm, self.config.special_tokens());
        Ok(Parts { embed_scale: self.embed_scale, logit_cap: self.logit_cap, ..parts })
    }

    pub fn norm(&self, tensors: &mut Tensors, name: &str, width: usize) -> Result<Norm> {
        let mut norm = tensors.rms_norm(name, width, self.epsilon)?;
        if self.gains_start_at_one {
            norm.gain.iter_mut().for_each(|gain| *gain += 1.0);
        }
        Ok(norm)
    }

    /// One of a layer's norms on the stream, if it has a name.
    pub fn stream_norm(
        &self,
        tensors: &mut Tensors,
        layer: usize,
        name: Option<&str>,
    ) -> Result<Option<Norm>> {
        name.map(|name| self.norm(tensors, &format!("layers.{layer}.{name}"), self.dims.d_model))
            .transpose()
    }

    /// `lender` is any earlier layer whose keys and values this one reads, with its attention.
    pub fn attention(
        &self,
        tensors: &mut Tensors,
        layer: usize,
        lender: Option<(usize, &Attention)>,
    ) -> Result<Attention> {
        let Dims { d_model, d_head, heads, kv_heads, .. } = self.shapes[layer];
        let d_q = heads * d_head;
        let d_kv = kv_heads * d_head;
        let name = |part: &str| format!("layers.{layer}.self_attn.{part}");
        let norm_before = self.stream_norm(tensors, layer, self.attention_norms[0])?;
        let mut qk_norms = |kind, [of_query, of_key]: [usize; 2]| -> Result<_> {
            if self.qk_norms != kind {
                return Ok(None);
            }
            let query = self.norm(tensors, &name("q_norm"), of_query)?;
            let lent = lender.and_then(|(_, theirs)| theirs.head_norm(Qkv::Key)).cloned();
            Ok(Some([query, lent.map_or_else(|| self.norm(tensors, &name("k_norm"), of_key), Ok)?]))
        };
        let norms_across_heads = qk_norms(QkNorms::AcrossHeads, [d_q, d_kv])?;
        let qk_norms = qk_norms(QkNorms::EachHead, [d_head; 2])?;
        let mut project =
            |part, outputs| tensors.linear(&name(part), OutIn, [d_model, outputs], self.qkv_bias);
        let mut gate = None;
        let qkv = if self.is_fused {
            let fused = project("qkv_proj", d_q + 2 * d_kv)?;
            [0..d_q, d_q..d_q + d_kv, d_q + d_kv..d_q + 2 * d_kv].map(|part| fused.outputs(part))
        } else {
            let mut query = project("q_proj", if self.has_gates { 2 * d_q } else { d_q })?;
            if self.has_gates {
                let projection;
                [query, projection] = query.split_by_head(d_head);
                gate = Some(Gate { projection, activation: Activation::Sigmoid, norm: None });
            }
            match lender {
                Some((_, Attention { qkv: [_, key, value], .. })) => {
                    [query, key.clone(), value.clone()]
                }
                None if self.has_keys_for_values && self.windows[layer] == usize::MAX => {
                    let key = project("k_proj", d_kv)?;
                    [query, key.clone(), key]
                }
                None => [query, project("k_proj", d_kv)?, project("v_proj", d_kv)?],
            }
        };
        let output = tensors.linear(&name("o_proj"), OutIn, [d_q, d_model], self.out_bias)?;
        Ok(Attention {
            norm_before,
            qk_norms,
            norms_across_heads,
            rotation: self.rotations[layer].clone(),
            scale: self.scale,
            score_cap: self.score_cap,
            sinks: self.has_sinks.then(|| tensors.vector(&name("sinks"), heads)).transpose()?,
            window: self.windows[layer],
            norm_after: self.stream_norm(tensors, layer, self.attention_norms[1])?,
            lender: lender.map(|(layer, _)| layer),
            gate,
            ..Attention::new(&self.shapes[layer], qkv, output)
        })
    }

    pub fn mlp(&self, tensors: &mut Tensors, layer: usize) -> Result<Mlp> {
        let Dims { d_model, d_mlp, .. } = self.shapes[layer];
        let norm_before = self.stream_norm(tensors, layer, self.mlp_norms[0])?;
        let module = format!("layers.{layer}.mlp");
        let network = match &self.mixture {
            Some(mixture) => Network::Experts(Box::new((mixture.read_layer)(
                mixture,
                tensors,
                layer,
                &self.shapes[layer],
            )?)),
            None if self.is_fused => Network::Dense(Box::new(fused(tensors, &module, &self.dims)?)),
            None => Network::Dense(Box::new(gated(
                tensors,
                &module,
                GATED,
                [d_model, d_mlp],
                self.mlp_bias,
            )?)),
        };
        let norm_after = self.stream_norm(tensors, layer, self.mlp_norms[1])?;
        Ok(Mlp { norm_before, activation: self.activation, network, norm_after })
    }
}

fn fused(tensors: &mut Tensors, module: &str, dims: &Dims) -> Result<Projections> {
    let Dims { d_model, d_mlp, .. } = *dims;
    let both =
        tensors.linear(&format!("{module}.gate_up_proj"), OutIn, [d_model, 2 * d_mlp], false)?;
    Ok(Projections {
        input: both.outputs(0..d_mlp),
        linear: Some(both.outputs(d_mlp..2 * d_mlp)),
        output: tensors.linear(&format!("{module}.down_proj"), OutIn, [d_mlp, d_model], false)?,
    })
}

/// The sizes of a model whose heads may share keys and values, and need not divide the stream.
pub(super) fn grouped_dims(config: &Config) -> Result<Dims> {
    let mut dims = config.dims(USUAL_DIMS)?;
    dims.kv_heads = config.size(&["num_key_value_heads"], Some(dims.heads), limits::HEADS)?;
    dims.d_head = config.size(&["head_dim"], Some(dims.d_head), limits::WIDTH)?;
    config.divides(("num_key_value_heads", dims.kv_heads), ("num_attention_heads", dims.heads))?;
    Ok(dims)
}

/// The config's `sliding_window`. If it is null or absent, a query sees every key.
pub(super) fn stated_window(config: &Config) -> Result<usize> {
    config.size(&["sliding_window"], Some(usize::MAX), usize::MAX)
}

/// How many keys a query sees in each layer: `window` in those that `layer_types` says slide or,
/// without that list, in those for which `slides` is true.
pub(super) fn windows(
    config: &Config,
    dims: &Dims,
    window: usize,
    slides: impl Fn(usize) -> bool,
) -> Result<Vec<usize>> {
    let special = (window < usize::MAX).then_some("sliding_attention");
    let slide = layers_of_type(config, dims, special, slides)?;
    Ok(slide.into_iter().map(|slides| if slides { window } else { usize::MAX }).collect())
}

/// For each layer, whether `layer_types` gives it the `special` type, and not `full_attention`. Without
/// that list, `usual` decides.
pub(super) fn layers_of_type(
    config: &Config,
    dims: &Dims,
    special: Option<&str>,
    usual: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let Some((name, kinds)) = config.get(&["layer_types"])? else {
        return Ok((0..dims.layers).map(usual).collect());
    };
    let kinds = kinds.as_array().and_then(|kinds| kinds.get(..dims.layers));
    let kinds = kinds.ok_or_else(|| {
        config.invalid(format!("expected `{name}` to list {} layers", dims.layers))
    })?;
    let of_kind = |kind: &Value| match kind.as_str() {
        Some("full_attention") => Ok(false),
        Some(kind) if Some(kind) == special => Ok(true),
        _ => {
            let other = special.unwrap_or("else, given a window, sliding_attention");
            Err(config.unsupported(
                name,
                kind.clone(),
                &format!("a layer has full_attention or {other}"),
            ))
        }
    };
    kinds.iter().map(of_kind).collect()
}
