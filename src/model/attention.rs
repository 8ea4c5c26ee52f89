//! A layer's attention: a softmax over keys, or a Gated DeltaNet.

use std::sync::Arc;

use super::{dims::Dims, linear::Linear, rope::Rope, site::SiteKind};
use crate::kernels::{self, Activation, DeltaRule, Matrix, Norm, Rotary};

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
    /// Applied to each head's value.
    pub(crate) value_norm: Option<Norm>,
    /// The earlier layer whose keys and values this one reads. Its weights for those are that layer's.
    pub(crate) lender: Option<usize>,
    pub(crate) gate: Option<Gate>,
    /// Takes the place of the softmax, and of all its settings.
    pub(crate) delta: Option<Arc<DeltaNet>>,
}

/// A head's `z` is `norm(its output) ⊙ activation(projection)`.
#[derive(Clone, Debug)]
pub(crate) struct Gate {
    pub projection: Linear,
    pub activation: Activation,
    pub norm: Option<Norm>,
}

/// What a Gated DeltaNet has beside queries, keys, values and a gate.
#[derive(Debug)]
pub(crate) struct DeltaNet {
    pub decay: Linear,
    pub strength: Linear,
    pub rule: DeltaRule,
}

/// A projection from attention's input to its heads.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub kind: SiteKind,
    pub projection: &'a Linear,
    /// The input whose edges it follows.
    pub input: Qkv,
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
    /// What a DeltaNet's recurrence reads, in the order in which its kernel takes them.
    pub(crate) const RECURRENT_INPUTS: [SiteKind; 5] =
        [SiteKind::Q, SiteKind::K, SiteKind::V, SiteKind::Decay, SiteKind::Strength];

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
            value_norm: None,
            lender: None,
            gate: None,
            delta: None,
        }
    }

    /// The projections that this layer applies to its input, in the order of their sites.
    pub(crate) fn readers(&self) -> impl Iterator<Item = Reader<'_>> + Clone {
        let own = if self.lender.is_some() { &Qkv::ALL[..1] } else { &Qkv::ALL };
        let usual = own.iter().map(|&input| Reader {
            kind: input.kind(),
            projection: self.projection(input),
            input,
        });
        // The others belong to one head, and so go with the input that no other head shares.
        let input = if self.is_recurrent() { Qkv::Value } else { Qkv::Query };
        let gate = self.gate.iter().map(|gate| (SiteKind::AttnGate, &gate.projection));
        let of_rule = (self.delta.iter())
            .flat_map(|it| [(SiteKind::Decay, &it.decay), (SiteKind::Strength, &it.strength)]);
        let others = gate.chain(of_rule);
        usual.chain(others.map(move |(kind, projection)| Reader { kind, projection, input }))
    }

    /// The projections that an edge into a head's query, key or value feeds, each after the kind of
    /// site that holds its output. A gate goes with the query, or in a DeltaNet with the value.
    pub fn fed_by(&self, input: Qkv) -> impl Iterator<Item = (SiteKind, &Linear)> {
        let readers = self.readers().filter(move |reader| reader.input == input);
        readers.map(|reader| (reader.kind, reader.projection))
    }

    /// Whether this is a Gated DeltaNet, which has a state in place of scores and a pattern.
    pub fn is_recurrent(&self) -> bool {
        self.delta.is_some()
    }

    /// In a DeltaNet, the convolution of its queries, keys or values. Row `n` has each channel's
    /// weight on the `n`th position back.
    pub fn convolution(&self, input: Qkv) -> Option<&Matrix> {
        Some(&self.delta.as_ref()?.rule.taps[input as usize])
    }

    /// In a DeltaNet, each head's `[rate, offset]`. At each position, its state is multiplied by
    /// `exp(−rate · softplus(decay + offset))`.
    pub fn decays(&self) -> Option<&[[f32; 2]]> {
        Some(&self.delta.as_ref()?.rule.decays)
    }

    /// The norm between a head's output and its gate, if there is one.
    pub fn norm_before_gate(&self) -> Option<&Norm> {
        self.gate.as_ref()?.norm.as_ref()
    }

    /// The norm between the stream and the projections, if there is one.
    pub fn norm_before(&self) -> Option<&Norm> {
        self.norm_before.as_ref()
    }

    /// `W_Q`, `W_K` or `W_V`, with the heads side by side in its outputs.
    pub fn projection(&self, input: Qkv) -> &Linear {
        &self.qkv[input as usize]
    }

    /// The norm of each head's query, key or value, if there is one.
    pub fn head_norm(&self, input: Qkv) -> Option<&Norm> {
        match input {
            Qkv::Value => self.value_norm.as_ref(),
            _ => self.qk_norms.as_ref()?.get(input as usize),
        }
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

    /// The settings as the attention kernel takes them, given the layer's own sizes.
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
