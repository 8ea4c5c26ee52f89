//! What one layer has. Every setting may differ from layer to layer.

use std::sync::Arc;

use super::{
    dims::Dims,
    linear::Linear,
    mlp::Mlp,
    rope::Rope,
    site::{Kinds, SiteKind},
};
use crate::kernels::{self, Norm, Rotary};

/// One layer: attention, and usually an MLP.
///
/// ```
/// use residuum::{Model, weights::Qkv};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let block = model.block(0)?;
/// let query_bias = block.attention().projection(Qkv::Query).bias();
/// assert_eq!(query_bias.map(<[f32]>::len), Some(model.dims().d_model));
/// assert!(block.mlp().is_some() && !block.is_parallel());
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Block {
    pub(crate) attention: Attention,
    pub(crate) mlp: Option<Mlp>,
    pub(crate) parallel: bool,
}

impl Block {
    /// The layer's attention.
    pub fn attention(&self) -> &Attention {
        &self.attention
    }

    /// The layer's MLP, unless the model is attention-only.
    pub fn mlp(&self) -> Option<&Mlp> {
        self.mlp.as_ref()
    }

    /// Whether the MLP reads the layer's input, beside attention, rather than after it.
    pub fn is_parallel(&self) -> bool {
        self.parallel
    }

    /// The sites of this layer that a site is computed from.
    pub(crate) fn inputs(&self, kind: SiteKind) -> Kinds {
        match kind {
            SiteKind::MlpIn if self.parallel => Kinds::of(&[SiteKind::ResidPre]),
            SiteKind::Routing if self.lacks(kind).is_some() => Kinds::default(),
            SiteKind::MlpRaw if self.mlp().and_then(Mlp::biases_of_experts).is_some() => {
                Kinds::of(&[SiteKind::MlpPost, SiteKind::Routing])
            }
            _ => kind.inputs(),
        }
    }

    /// The layer's weight matrices, each as its usual name and the kind of site that holds its
    /// output. An MLP without a gate has only `up` and `down`. Each of an MLP's names covers all its
    /// experts, as one tensor of a GGUF does.
    pub fn matrices(&self) -> impl Iterator<Item = (&'static str, SiteKind)> + use<> {
        use SiteKind::*;
        let o = if self.attention.norm_after.is_some() { AttnRaw } else { AttnOut };
        let in_mlp = self.mlp.as_ref().map(|mlp| {
            let into_neurons: &[_] = match mlp.network.is_gated() {
                true => &[("gate", MlpPre), ("up", MlpLinear)],
                false => &[("up", MlpPre)],
            };
            let down = if mlp.norm_after.is_some() { MlpRaw } else { MlpOut };
            into_neurons.iter().copied().chain([("down", down)])
        });
        [("q", Q), ("k", K), ("v", V), ("o", o)].into_iter().chain(in_mlp.into_iter().flatten())
    }

    /// The projection whose output is one of the [`matrices`](Self::matrices)' sites. In an MLP it is
    /// that of one expert, or with 0 the only one.
    pub(crate) fn matrix(&self, kind: SiteKind, expert: usize) -> &Linear {
        use SiteKind::*;
        let part = || &self.mlp.as_ref().expect("the site is an MLP's").network.parts()[expert];
        match kind {
            Q => &self.attention.qkv[0],
            K => &self.attention.qkv[1],
            V => &self.attention.qkv[2],
            AttnRaw | AttnOut => &self.attention.output,
            MlpPre => &part().input,
            MlpLinear => part().gate(),
            _ => &part().output,
        }
    }

    /// Each projection but those of experts, after the kind of site that holds its output.
    pub(crate) fn projections(&self) -> impl Iterator<Item = (SiteKind, &Linear)> {
        let is_dense = self.mlp.as_ref().is_some_and(|mlp| mlp.network.dense().is_some());
        let kinds = self.matrices().map(|(_, kind)| kind);
        let kinds = kinds.filter(move |&kind| is_dense || kind < SiteKind::MlpIn);
        kinds.map(|kind| (kind, self.matrix(kind, 0)))
    }

    /// Why this layer has no site of some kind, if it has none.
    pub(crate) fn lacks(&self, kind: SiteKind) -> Option<&'static str> {
        use SiteKind::*;
        let attention = &self.attention;
        let (has_it, reason) = match (kind, &self.mlp) {
            (AttnUnit, _) => {
                (attention.norm_before.is_some(), "this model has no norm before attention")
            }
            (AttnRaw, _) => {
                (attention.norm_after.is_some(), "this model has no norm after attention")
            }
            (QNormed | KNormed, _) => {
                (attention.norms_across_heads.is_some(), "this model has no norm across heads")
            }
            (_, None) => (!(MlpIn..=MlpOut).contains(&kind), "this model has no MLPs"),
            (ResidMid, _) => (!self.parallel, "this model runs attention and the MLP in parallel"),
            (MlpUnit, Some(mlp)) => {
                (mlp.norm_before.is_some(), "this model has no norm before the MLP")
            }
            (Routing, Some(mlp)) => (mlp.network.router().is_some(), "this layer has no experts"),
            (MlpLinear, Some(mlp)) => (mlp.network.is_gated(), "this model's MLPs are not gated"),
            (MlpRaw, Some(mlp)) => {
                (mlp.norm_after.is_some(), "this model has no norm after the MLP")
            }
            _ => return None,
        };
        (!has_it).then_some(reason)
    }
}

/// One of the three inputs of an attention head.
///
/// ```
/// use residuum::{SiteKind, weights::Qkv};
///
/// assert_eq!(Qkv::ALL.map(Qkv::kind), [SiteKind::Q, SiteKind::K, SiteKind::V]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Qkv {
    /// What a position looks for.
    Query,
    /// What a position is found by.
    Key,
    /// What a position hands over when it is found.
    Value,
}

impl Qkv {
    /// The three, in their usual order.
    pub const ALL: [Self; 3] = [Self::Query, Self::Key, Self::Value];

    /// The kind of site that holds this input.
    pub fn kind(self) -> SiteKind {
        match self {
            Self::Query => SiteKind::Q,
            Self::Key => SiteKind::K,
            Self::Value => SiteKind::V,
        }
    }
}

/// A layer's attention: its norms, projections and settings.
///
/// ```
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let attention = model.block(1)?.attention();
/// assert_eq!(attention.scale(), 1.0 / (model.dims().d_head as f64).sqrt());
/// assert_eq!(attention.window(), None);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Attention {
    pub(crate) norm_before: Option<Norm>,
    /// In the order of [`Qkv`].
    pub(crate) qkv: [Linear; 3],
    /// Applied to each head's query and key, before any rotation.
    pub(crate) qk_norms: Option<[Norm; 2]>,
    /// Applied to the queries of all the heads as one vector, and likewise to the keys.
    pub(crate) norms_across_heads: Option<[Norm; 2]>,
    pub(crate) rotation: Option<Arc<Rotation>>,
    /// Whether the two halves of each query and key were interleaved when the file was converted.
    pub(crate) is_reordered: bool,
    pub(crate) scale: f64,
    pub(crate) score_cap: Option<f64>,
    pub(crate) sinks: Option<Vec<f32>>,
    /// A query sees this many keys, its own included.
    pub(crate) window: usize,
    pub(crate) output: Linear,
    pub(crate) norm_after: Option<Norm>,
}

/// A rotary position embedding, with its table of sines and cosines. Layers share one.
#[derive(Debug)]
pub(crate) struct Rotation {
    pub rope: Rope,
    pub table: Rotary,
}

impl Rotation {
    pub fn new(rope: Rope, dims: &Dims) -> Arc<Self> {
        let table = Rotary::of(rope.frequencies(), rope.amplitude, rope.interleaved, dims.context);
        Arc::new(Self { rope, table })
    }
}

impl Attention {
    /// The plainest attention. A family sets what it has beyond this.
    pub(crate) fn new(dims: &Dims, qkv: [Linear; 3], output: Linear) -> Self {
        Self {
            norm_before: None,
            qkv,
            qk_norms: None,
            norms_across_heads: None,
            rotation: None,
            is_reordered: false,
            score_cap: None,
            sinks: None,
            scale: 1.0 / (dims.d_head as f64).sqrt(),
            window: usize::MAX,
            output,
            norm_after: None,
        }
    }

    /// The norm between the stream and the projections, if there is one.
    pub fn norm_before(&self) -> Option<&Norm> {
        self.norm_before.as_ref()
    }

    /// `W_Q`, `W_K` or `W_V`, with the heads side by side in its outputs.
    pub fn projection(&self, input: Qkv) -> &Linear {
        &self.qkv[input as usize]
    }

    /// The norm of each head's query or key, if there is one. Values have none.
    pub fn head_norm(&self, input: Qkv) -> Option<&Norm> {
        self.qk_norms.as_ref()?.get(input as usize)
    }

    /// The norm that takes the queries or keys of all the heads as one vector, if there is one.
    pub fn norm_across_heads(&self, input: Qkv) -> Option<&Norm> {
        self.norms_across_heads.as_ref()?.get(input as usize)
    }

    /// Whether queries and keys are turned by their positions, so that a score depends on how far
    /// apart the two lie.
    pub fn is_rotary(&self) -> bool {
        self.rotation.is_some()
    }

    /// What the product of a query and a key is multiplied by: usually `1 / √d_head`.
    pub fn scale(&self) -> f64 {
        self.scale
    }

    /// The soft cap, if there is one: a scaled score `s` becomes `cap · tanh(s / cap)`.
    pub fn score_cap(&self) -> Option<f64> {
        self.score_cap
    }

    /// Each head's sink, if it has one: a score that joins its softmax and has no value. The head's
    /// weights on the keys then sum to less than 1.
    pub fn sinks(&self) -> Option<&[f32]> {
        self.sinks.as_deref()
    }

    /// How many keys a query sees, its own included, if that is limited.
    pub fn window(&self) -> Option<usize> {
        (self.window != usize::MAX).then_some(self.window)
    }

    /// `W_O`, with the heads side by side in its inputs.
    pub fn output(&self) -> &Linear {
        &self.output
    }

    /// The norm between `W_O` and the stream, if there is one.
    pub fn norm_after(&self) -> Option<&Norm> {
        self.norm_after.as_ref()
    }

    /// The settings as the attention kernel takes them.
    pub(crate) fn for_kernel(&self, dims: &Dims) -> kernels::CausalAttention<'_> {
        kernels::CausalAttention {
            heads: dims.heads,
            kv_heads: dims.kv_heads,
            d_head: dims.d_head,
            scale: self.scale as f32,
            cap: self.score_cap.map(|cap| cap as f32),
            sinks: self.sinks(),
            window: self.window,
            norms: self.qk_norms.as_ref(),
            rotary: self.rotation.as_ref().map(|rotation| &rotation.table),
        }
    }
}
