//! The whole model: its weights, and the settings that its passes run under.

use std::{fmt, ops::RangeBounds, sync::Arc};

use super::{
    arithmetic::Arithmetic, block::Block, cancel::Cancel, changes::Standing, dims::Dims,
    ledger::Budget, linear::Linear, mlp::Mlp, scratch::Scratch, warnings::Warnings,
};
use crate::{
    Error, Result,
    error::ensure,
    kernels::{Int8Kernel, Isa, Kernels, Norm},
};

/// A transformer with read-only weights. Cloning is cheap, and threads may share one.
///
/// ```
/// use residuum::{Model, top_tokens};
///
/// let model = Model::load("tests/reference/tiny/gpt2-relu")?; // or "openai-community/gpt2"
/// let likeliest = top_tokens(&model.logits(&[5, 17, 42])?, 3)?;
/// assert_eq!(likeliest.len(), 3);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone)]
pub struct Model {
    pub(crate) parts: Arc<Parts>,
    pub(crate) kernels: Arc<Kernels>,
    pub(crate) scratch: Arc<Scratch>,
    pub(crate) budget: Budget,
    pub(crate) standing: Option<Arc<Standing>>,
    pub(crate) arithmetic: Arithmetic,
    pub(crate) cancel: Option<Cancel>,
    pub(crate) warnings: Warnings,
}

/// The weights.
#[derive(Clone)]
pub(crate) struct Parts {
    pub dims: Dims,
    /// A token's embedding is the column for that output, so that a tied unembedding is the same.
    pub embed: Linear,
    pub embed_scale: f64,
    /// Likewise for positions, in a model that learns them.
    pub positions: Option<Linear>,
    pub blocks: Vec<Block>,
    pub final_norm: Norm,
    pub unembed: Linear,
    pub logit_cap: Option<f64>,
    pub special: SpecialTokens,
}

impl Parts {
    /// The plainest model. A family sets what it has beyond this.
    pub fn new(
        dims: Dims,
        [embed, unembed]: [Linear; 2],
        blocks: Vec<Block>,
        final_norm: Norm,
        special: SpecialTokens,
    ) -> Self {
        Self {
            dims,
            embed,
            embed_scale: 1.0,
            positions: None,
            blocks,
            final_norm,
            unembed,
            logit_cap: None,
            special,
        }
    }
}

/// The tokens that the config says begin and end a text.
#[derive(Clone)]
pub(crate) struct SpecialTokens {
    pub start: Option<u32>,
    pub ends: Vec<u32>,
}

impl Model {
    pub(crate) fn new(parts: Parts) -> Self {
        Self {
            parts: Arc::new(parts),
            kernels: Arc::default(),
            scratch: Arc::default(),
            budget: Budget::default(),
            standing: None,
            arithmetic: Arithmetic::F32,
            cancel: None,
            warnings: Default::default(),
        }
    }

    /// Other weights under the same settings.
    pub(crate) fn with_parts(&self, parts: Parts) -> Self {
        Self { parts: Arc::new(parts), ..self.clone() }
    }

    /// The model's sizes.
    pub fn dims(&self) -> &Dims {
        &self.parts.dims
    }

    /// The beginning-of-text token, if the config names one.
    pub fn bos_token(&self) -> Option<u32> {
        self.parts.special.start
    }

    /// The tokens that end a text, at which generation stops.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.parts.special.ends
    }

    /// `W_E`, transposed: it has an output for each token, whose weights are that token's embedding.
    pub fn embedding(&self) -> &Linear {
        &self.parts.embed
    }

    /// What a token's embedding is multiplied by on its way into the stream: 1, except in Gemma.
    pub fn embedding_scale(&self) -> f64 {
        self.parts.embed_scale
    }

    /// Like [`embedding`](Self::embedding) for each position, if the model learns their embeddings.
    pub fn position_embedding(&self) -> Option<&Linear> {
        self.parts.positions.as_ref()
    }

    /// The layers.
    pub fn blocks(&self) -> &[Block] {
        &self.parts.blocks
    }

    /// One layer.
    ///
    /// # Errors
    /// If there is no such layer.
    pub fn block(&self, layer: usize) -> Result<&Block> {
        let layers = self.dims().layers;
        ensure!(layer < layers, "there is no layer {layer}: the model has {layers} layers");
        Ok(&self.parts.blocks[layer])
    }

    /// The product of some layers' [scales](Block::scale): what they multiply a part of the stream by,
    /// if it is there before the first of them ends.
    pub fn carried(&self, layers: impl RangeBounds<usize>) -> f64 {
        let blocks = (0..).zip(self.blocks()).filter(|(layer, _)| layers.contains(layer));
        blocks.map(|(_, block)| f64::from(block.scale)).product()
    }

    /// One layer's MLP.
    ///
    /// # Errors
    /// If there is no such layer, or it has no MLP.
    pub fn mlp(&self, layer: usize) -> Result<&Mlp> {
        self.block(layer)?.mlp().ok_or_else(|| Error::Input("this model has no MLPs".into()))
    }

    /// The norm between the last layer and the unembedding.
    pub fn final_norm(&self) -> &Norm {
        &self.parts.final_norm
    }

    /// `W_U`, from the normalised stream to the logits.
    pub fn unembedding(&self) -> &Linear {
        &self.parts.unembed
    }

    /// The soft cap, if there is one: the unembedding's output `x` becomes `cap · tanh(x / cap)`.
    pub fn logit_cap(&self) -> Option<f64> {
        self.parts.logit_cap
    }

    /// Turns one head's query or key as a layer's rotary embedding does at a position. In a layer
    /// without one, nothing changes.
    ///
    /// # Errors
    /// If there is no such layer or position, or the vector is not as wide as a head.
    pub fn rotate(&self, layer: usize, position: usize, vector: &mut [f32]) -> Result<()> {
        let Dims { d_head, context, .. } = self.dims().of_layer(layer);
        ensure!(position < context, "there is no position {position} in a context of {context}");
        ensure!(vector.len() == d_head, "a head has {d_head} values, not {}", vector.len());
        if let Some(rotation) = &self.block(layer)?.attention.rotation {
            self.kernels.rotate(&rotation.table, position, d_head, vector)?;
        }
        Ok(())
    }

    /// The kernels that this model runs on, for arithmetic of your own with the same bits.
    pub fn kernels(&self) -> &Kernels {
        &self.kernels
    }

    /// The back end that this model runs on: by default, the widest that the CPU has.
    pub fn isa(&self) -> Isa {
        self.kernels.isa()
    }

    /// The same weights on another back end. Results keep their bits.
    ///
    /// # Errors
    /// If this CPU lacks it.
    pub fn with_isa(&self, isa: Isa) -> Result<Self> {
        Ok(Self { kernels: Arc::new(Kernels::new(isa)?), ..self.clone() })
    }

    /// The same weights, with another kernel for products in int8. Results keep their bits.
    ///
    /// # Errors
    /// If this CPU lacks it.
    pub fn with_int8(&self, kernel: Int8Kernel) -> Result<Self> {
        Ok(Self { kernels: Arc::new(self.kernels.with_int8(kernel)?), ..self.clone() })
    }

    /// The same weights, with another arithmetic for the runs that resume from this model's traces.
    ///
    /// In int8 those traces keep more, and the model keeps its projections rounded, in about a byte
    /// for each weight.
    ///
    /// A model that never [runs in int8](Self::runs_in_int8) stays in `f32`.
    #[must_use]
    pub fn with_arithmetic(&self, arithmetic: Arithmetic) -> Self {
        let arithmetic = if self.runs_in_int8() { arithmetic } else { Arithmetic::F32 };
        Self { arithmetic, ..self.clone() }
    }

    /// Whether int8 can be chosen. A mixture of experts stays in `f32`: there a small error can choose
    /// another expert, which makes a large one, and in too few runs for a check on a sample to find it.
    pub fn runs_in_int8(&self) -> bool {
        self.dims().experts == 0
    }

    /// The arithmetic of resumed runs: `f32`, unless another was chosen.
    pub fn arithmetic(&self) -> Arithmetic {
        self.arithmetic
    }

    /// The same weights, with a budget in bytes for private memory. The result, its clones and their
    /// traces share it. Work is cut into fewer prompts or layers at a time, with the same bits, and
    /// what cannot be cut small enough fails with [`Error::Memory`]. See also [`reserve`](Self::reserve).
    #[must_use]
    pub fn with_memory(&self, bytes: usize) -> Self {
        Self { budget: Budget::of(bytes), ..self.clone() }
    }

    /// The budget of [`with_memory`](Self::with_memory), if one was set.
    pub fn memory(&self) -> Option<usize> {
        self.budget.total()
    }

    /// The same weights, with passes that stop when `cancel` says so.
    #[must_use]
    pub fn with_cancel(&self, cancel: &Cancel) -> Self {
        Self { cancel: Some(cancel.clone()), ..self.clone() }
    }

    /// The same weights, with results that are saved with some warnings.
    #[must_use]
    pub fn with_warnings(&self, warnings: &Warnings) -> Self {
        Self { warnings: warnings.clone(), ..self.clone() }
    }

    /// Those of [`with_warnings`](Self::with_warnings).
    pub fn warnings(&self) -> &Warnings {
        &self.warnings
    }

    /// This model as a trace remembers it: a trace is exact, and outlives the work that it was for.
    pub(crate) fn for_trace(&self) -> Self {
        Self { cancel: None, arithmetic: Arithmetic::F32, ..self.clone() }
    }

    /// For a long loop of your own that runs no pass, to stop when passes would.
    ///
    /// # Errors
    /// [`Error::Cancelled`], if this model's [`Cancel`] has been thrown.
    pub fn check_cancelled(&self) -> Result<()> {
        match &self.cancel {
            Some(cancel) if cancel.is_cancelled() => Err(Error::Cancelled),
            _ => Ok(()),
        }
    }

    /// Whether two models share their weights, so that one can resume the other's traces.
    pub(crate) fn shares_weights_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.parts, &other.parts)
    }

    /// Checks that a prompt can be run.
    ///
    /// # Errors
    /// If it is empty, longer than the context, or holds an id past the vocabulary.
    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let context = self.dims().context;
        ensure!(!tokens.is_empty(), "the prompt has no tokens; it needs from 1 to {context}");
        ensure!(
            tokens.len() <= context,
            "the prompt has {} tokens, and the model's context is {context}",
            tokens.len()
        );
        self.check_ids(tokens)
    }

    /// Checks that some tokens exist.
    ///
    /// # Errors
    /// If an id is past the vocabulary.
    pub fn check_ids(&self, tokens: &[u32]) -> Result<()> {
        let vocab = self.dims().vocab;
        for &id in tokens {
            ensure!(
                (id as usize) < vocab,
                "token id {id} is past the vocabulary of {vocab} (ids 0 to {})",
                vocab - 1
            );
        }
        Ok(())
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Model")
            .field("dims", self.dims())
            .field("isa", &self.isa())
            .finish_non_exhaustive()
    }
}
