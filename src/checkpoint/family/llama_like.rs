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
    model::{Attention, Block, Mlp, Network, Parts, Projections, Rotation},
};

pub(super) struct Design {
    pub dims: Dims,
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
    pub embed_scale: f64,
    pub logit_cap: Option<f64>,
    pub mixture: Option<Mixture>,
    pub activation: Activation,
    epsilon: f64,
    tied: bool,
    config: Config,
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

    pub fn build_from(self, mut tensors: Tensors) -> Result<Parts> {
        let embeddings = tensors.embeddings(["embed_tokens", "lm_head"], self.tied, &self.dims)?;
        let final_norm = self.norm(&mut tensors, "norm", self.dims.d_model)?;
        let block = |layer| {
            let attention = self.attention(&mut tensors, layer)?;
            Ok(Block { attention, mlp: Some(self.mlp(&mut tensors, layer)?), parallel: false })
        };
        let blocks = (0..self.dims.layers).map(block).collect::<Result<_>>()?;
        tensors.finish(self.dims.layers)?;
        let dims = self.mixture.map_or(self.dims, |mixture| mixture.widen(self.dims));
        let parts = Parts::new(dims, embeddings, blocks, final_norm, self.config.special_tokens());
        Ok(Parts { embed_scale: self.embed_scale, logit_cap: self.logit_cap, ..parts })
    }

    fn norm(&self, tensors: &mut Tensors, name: &str, width: usize) -> Result<Norm> {
        let mut norm = tensors.rms_norm(name, width, self.epsilon)?;
        if self.gains_start_at_one {
            norm.gain.iter_mut().for_each(|gain| *gain += 1.0);
        }
        Ok(norm)
    }

    /// One of a layer's norms on the stream, if it has a name.
    fn stream_norm(
        &self,
        tensors: &mut Tensors,
        layer: usize,
        name: Option<&str>,
    ) -> Result<Option<Norm>> {
        name.map(|name| self.norm(tensors, &format!("layers.{layer}.{name}"), self.dims.d_model))
            .transpose()
    }

    fn attention(&self, tensors: &mut Tensors, layer: usize) -> Result<Attention> {
        let Dims { d_model, d_head, heads, kv_heads, .. } = self.dims;
        let d_q = heads * d_head;
        let d_kv = kv_heads * d_head;
        let name = |part: &str| format!("layers.{layer}.self_attn.{part}");
        let norm_before = self.stream_norm(tensors, layer, self.attention_norms[0])?;
        let mut qk_norms = |kind, [of_query, of_key]: [usize; 2]| -> Result<_> {
            if self.qk_norms != kind {
                return Ok(None);
            }
            let query = self.norm(tensors, &name("q_norm"), of_query)?;
            Ok(Some([query, self.norm(tensors, &name("k_norm"), of_key)?]))
        };
        let norms_across_heads = qk_norms(QkNorms::AcrossHeads, [d_q, d_kv])?;
        let qk_norms = qk_norms(QkNorms::EachHead, [d_head; 2])?;
        let mut project =
            |part, outputs| tensors.linear(&name(part), OutIn, [d_model, outputs], self.qkv_bias);
        let qkv = if self.is_fused {
            let fused = project("qkv_proj", d_q + 2 * d_kv)?;
            [0..d_q, d_q..d_q + d_kv, d_q + d_kv..d_q + 2 * d_kv].map(|part| fused.outputs(part))
        } else {
            [project("q_proj", d_q)?, project("k_proj", d_kv)?, project("v_proj", d_kv)?]
        };
        Ok(Attention {
            norm_before,
            qkv,
            qk_norms,
            norms_across_heads,
            rotation: self.rotations[layer].clone(),
            is_reordered: false,
            scale: self.scale,
            score_cap: self.score_cap,
            sinks: self.has_sinks.then(|| tensors.vector(&name("sinks"), heads)).transpose()?,
            window: self.windows[layer],
            output: tensors.linear(&name("o_proj"), OutIn, [d_q, d_model], self.out_bias)?,
            norm_after: self.stream_norm(tensors, layer, self.attention_norms[1])?,
        })
    }

    fn mlp(&self, tensors: &mut Tensors, layer: usize) -> Result<Mlp> {
        let Dims { d_model, d_mlp, .. } = self.dims;
        let norm_before = self.stream_norm(tensors, layer, self.mlp_norms[0])?;
        let module = format!("layers.{layer}.mlp");
        let network = match &self.mixture {
            Some(mixture) => mixture.network(tensors, layer, &self.dims)?,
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
    let Some((name, kinds)) = config.get(&["layer_types"])? else {
        return Ok((0..dims.layers)
            .map(|layer| if slides(layer) { window } else { usize::MAX })
            .collect());
    };
    let kinds = kinds.as_array().and_then(|kinds| kinds.get(..dims.layers));
    let kinds = kinds.ok_or_else(|| {
        config.invalid(format!("expected `{name}` to list {} layers", dims.layers))
    })?;
    let of_kind = |kind: &Value| match kind.as_str() {
        Some("full_attention") => Ok(usize::MAX),
        Some("sliding_attention") if window < usize::MAX => Ok(window),
        _ => Err(config.unsupported(
            name,
            kind.clone(),
            "a layer has full_attention or, given a window, sliding_attention",
        )),
    };
    kinds.iter().map(of_kind).collect()
}
