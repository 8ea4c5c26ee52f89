//! What is asked of the forward pass.

use std::ops::Range;

use super::{
    edge_patch::EdgePatch, graph::EdgeGraph, guide::Skipping, hook::Hook,
    intervention::Intervention, past::Past, trace::Trace,
};
use crate::{
    Dims, Example, Model, Result, Site, SiteKind,
    error::ensure,
    limits,
    model::{Part, Parts},
};

/// One variant of a forward pass: a prompt, the changes to make, and what to report.
///
/// Only what the report depends on is computed. By default that is the last position's logits.
///
/// ```
/// use residuum::{Intervention, Logits, Model, Run, SiteKind};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let trace = model.trace(&[5, 17, 42])?;
/// let run = Run::resume(&trace)
///     .with(Intervention::zero(SiteKind::MlpOut.at(0)))
///     .read(SiteKind::Pattern.at(1))
///     .logits(Logits::None);
/// assert_eq!(model.run(run)?.reads().len(), 1);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Run<'a> {
    pub(in crate::engine) tokens: &'a [u32],
    /// How many of the tokens are the prompt, from whose end negative positions count.
    pub(in crate::engine) prompt_len: usize,
    /// Where the model's own changes find their marks and their corrupt prompt.
    pub(in crate::engine) example: Option<&'a Example>,
    /// The trace that is resumed. Its tokens may differ, or stop earlier.
    pub(in crate::engine) trace: Option<&'a Trace>,
    /// In a sequence's step, its keys and values. Only the tokens after those are run.
    pub(in crate::engine) past: Option<&'a Past>,
    /// The interventions that the trace was recorded under, or that the sequence runs under. The
    /// earlier rows have them already, so they apply only to rows that are computed.
    pub(in crate::engine) inherited: &'a [Intervention<'a>],
    /// The sites at which inherited interventions no longer hold.
    pub(in crate::engine) undone: Vec<Site>,
    pub(in crate::engine) interventions: Vec<Intervention<'a>>,
    /// Edges that carry the terms of another prompt, and that prompt's trace.
    pub(in crate::engine) edges: Option<(&'a EdgePatch, &'a Trace)>,
    pub(in crate::engine) skipping: Option<Skipping<'a>>,
    /// Every run of a batch has the same.
    pub(in crate::engine) hook: Option<Hook<'a>>,
    /// Whether its final stream will be unembedded in int8, if the layers are.
    pub(in crate::engine) rounds_logits: bool,
    pub(in crate::engine) reads: Vec<Read>,
    pub(in crate::engine) logits: Logits,
    /// Whether the engine vouches for the interventions and reads itself. They may then reach past
    /// the tokens so far, or name a site that callers cannot.
    pub(in crate::engine) is_trusted: bool,
}

/// Some rows of a site that a run reports.
#[derive(Clone, Debug)]
pub(in crate::engine) struct Read {
    pub site: Site,
    pub positions: Range<usize>,
}

/// The positions whose logits a [`Run`] reports.
///
/// ```
/// use residuum::{Logits, Model, Run};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let output = model.run(Run::new(&[5, 17, 42]).logits(Logits::All))?;
/// assert_eq!(output.logits().positions(), 3);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// None: the pass stops at the last site that is read.
    None,
    /// The last position.
    Last,
    /// Every position.
    All,
}

impl<'a> Run<'a> {
    /// A full pass over a prompt.
    pub fn new(tokens: &'a [u32]) -> Self {
        Self {
            tokens,
            prompt_len: tokens.len(),
            example: None,
            trace: None,
            past: None,
            inherited: &[],
            undone: Vec::new(),
            interventions: Vec::new(),
            edges: None,
            skipping: None,
            hook: None,
            rounds_logits: false,
            reads: Vec::new(),
            logits: Logits::Last,
            is_trusted: false,
        }
    }

    /// A full pass over an example's clean prompt. See [`example`](Self::example).
    pub fn of(example: &'a Example) -> Self {
        Self::new(&example.clean).example(example)
    }

    /// Says that the tokens begin with one of an example's prompts. The changes of
    /// [`Model::under`] then use its marks and its corrupt prompt.
    pub fn example(self, example: &'a Example) -> Self {
        Self { example: Some(example), prompt_len: example.clean.len(), ..self }
    }

    /// A pass over a traced prompt that recomputes only what its interventions reach. The result
    /// has the same bits as a full pass with the trace's interventions, and then these.
    pub fn resume(trace: &'a Trace) -> Self {
        Self::resume_on(trace, trace.tokens()).prompt_len(trace.prompt_len)
    }

    /// Like [`resume`](Self::resume), on other tokens. Those that both begin with are not run again.
    pub fn resume_on(trace: &'a Trace, tokens: &'a [u32]) -> Self {
        Self { trace: Some(trace), inherited: &trace.interventions, ..Self::new(tokens) }
    }

    /// Says that only the first `len` tokens are the prompt, and the rest follow it. Negative
    /// positions count from the prompt's end.
    pub fn prompt_len(self, len: usize) -> Self {
        Self { prompt_len: len, ..self }
    }

    /// Adds an intervention.
    pub fn with(self, intervention: Intervention<'a>) -> Self {
        self.with_all([intervention])
    }

    /// Adds several interventions.
    pub fn with_all(mut self, interventions: impl IntoIterator<Item = Intervention<'a>>) -> Self {
        self.interventions.extend(interventions);
        self
    }

    /// Drops, at one site, the interventions that the trace was recorded under. The changes of
    /// [`Model::under`] stay.
    pub fn undo(mut self, site: Site) -> Self {
        self.undone.push(site);
        self
    }

    /// Gives each receiver of a patched edge the sender's term from `donor`, the trace of another
    /// prompt of the same length. Such a run takes no interventions.
    pub fn patch_edges(self, patch: &'a EdgePatch, donor: &'a Trace) -> Self {
        Self { edges: Some((patch, donor)), ..self }
    }

    /// Reports a site's values too, at every position, after any interventions there.
    pub fn read(self, site: Site) -> Self {
        self.read_all([site])
    }

    /// Reports several sites' values.
    pub fn read_all(self, sites: impl IntoIterator<Item = Site>) -> Self {
        let len = self.tokens.len();
        sites.into_iter().fold(self, |run, site| run.read_at(site, 0..len))
    }

    /// Reports a site's values at some positions only, which may spare computing the others.
    /// [`Output::row`](crate::Output::row) finds one by its position.
    pub fn read_at(mut self, site: Site, positions: Range<usize>) -> Self {
        self.reads.push(Read { site, positions });
        self
    }

    /// Chooses the positions whose logits are reported.
    pub fn logits(self, logits: Logits) -> Self {
        Self { logits, ..self }
    }

    /// The tokens that are run.
    pub fn tokens(&self) -> &'a [u32] {
        self.tokens
    }

    /// Whether the run differs from its trace, or from a plain pass, by anything that it was given.
    pub fn has_changes(&self) -> bool {
        !self.interventions.is_empty() || !self.undone.is_empty() || self.edges.is_some()
    }

    /// The sites that the run itself changes, under their canonical names.
    pub(in crate::engine) fn changed_sites(&self, dims: &Dims) -> impl Iterator<Item = Site> {
        let sites = self.interventions.iter().map(Intervention::site);
        sites.chain(self.undone.iter().copied()).map(move |site| site.canonical(dims))
    }

    pub(in crate::engine) fn hooked_sites(&self) -> impl Iterator<Item = Site> + use<'a> {
        self.hook.into_iter().flat_map(|hook| hook.sites.iter().copied())
    }

    /// The trace that clean rows are taken from. Without one, every row is computed.
    pub(in crate::engine) fn base(&self) -> Option<&'a Trace> {
        self.trace.filter(|trace| trace.is_resumable)
    }

    /// The inherited interventions that still hold (`true`), or those that were undone (`false`).
    pub(in crate::engine) fn inherited(
        &self,
        dims: &Dims,
        holding: bool,
    ) -> impl Iterator<Item = &'a Intervention<'a>> {
        self.inherited.iter().filter(move |intervention| {
            let is_named = self.undone.iter().any(|site| site.is_same_as(intervention.site, dims));
            holding == (intervention.is_standing || !is_named)
        })
    }

    /// Reports only some positions of the stream before the final norm, for a metric to score.
    pub(in crate::engine) fn reading_only_final(mut self, positions: Range<usize>) -> Self {
        self.reads.clear();
        self.logits(Logits::None).read_at(SiteKind::Final.at(0), positions)
    }

    pub(in crate::engine) fn logit_positions(&self) -> Range<usize> {
        let len = self.tokens.len();
        match self.logits {
            Logits::None => len..len,
            Logits::Last => len.saturating_sub(1)..len,
            Logits::All => 0..len,
        }
    }

    /// The bytes of the activations and logits that are reported.
    pub(in crate::engine) fn reported_bytes(&self, dims: &Dims) -> usize {
        let values = self.reads.iter().map(|read| {
            read.positions.len().saturating_mul(read.site.width(dims, self.tokens.len()))
        });
        let logits = self.logit_positions().len().saturating_mul(dims.vocab);
        values.fold(logits, usize::saturating_add).saturating_mul(size_of::<f32>())
    }

    pub(in crate::engine) fn check(&self, model: &Model) -> Result<()> {
        model.check_tokens(self.tokens)?;
        let len = self.tokens.len();
        ensure!(
            self.trace.is_none_or(|trace| trace.model().shares_weights_with(model)),
            "the trace was recorded by another model"
        );
        if !self.is_trusted {
            self.check_changes(model)?;
            for Read { site, positions } in &self.reads {
                model.check_site(*site)?;
                ensure!(
                    positions.start <= positions.end && positions.end <= len,
                    "positions {positions:?} are not among {len} tokens"
                );
            }
        }
        let what = "the size in bytes of one prompt's activations and logits";
        limits::check(what, self.reported_bytes(model.dims()), limits::ACTIVATION_BYTES)
    }

    pub(in crate::engine) fn check_changes(&self, model: &Model) -> Result<()> {
        let Self { prompt_len, .. } = *self;
        let len = self.tokens.len();
        ensure!(prompt_len <= len, "a prompt of {prompt_len} tokens is not among {len} tokens");
        self.undone.iter().try_for_each(|&site| model.check_site(site))?;
        for inherited in self.inherited(model.dims(), true) {
            inherited.check_action(model.dims(), prompt_len, len)?;
        }
        for intervention in &self.interventions {
            match intervention.swapped_in() {
                Some(other) => self.check_swap(model, intervention, other)?,
                None => intervention.check(model, prompt_len, len)?,
            }
        }
        self.edges.map_or(Ok(()), |(patch, donor)| self.check_edges(model, patch, donor))
    }

    fn check_swap(&self, model: &Model, swap: &Intervention, other: &Parts) -> Result<()> {
        let site = swap.site;
        swap.check_places(model, self.prompt_len, self.tokens.len())?;
        ensure!(swap.part == Part::Whole, "weights are swapped a whole matrix at a time");
        model.parts.check_swap(site, other)?;
        // The heads' results would still come from the model's own `W_O`.
        let changed = self.interventions.iter().chain(self.inherited).map(Intervention::site);
        let mut seen =
            changed.chain(self.reads.iter().map(|read| read.site)).chain(self.hooked_sites());
        let results = SiteKind::AttnResult.at(site.layer);
        let is_w_o = matches!(site.kind, SiteKind::AttnRaw | SiteKind::AttnOut);
        ensure!(
            !is_w_o || !seen.any(|site| site == results),
            "{results} cannot be read or changed while that layer's W_O is swapped"
        );
        Ok(())
    }

    /// Whether it takes any weights from another model.
    pub(in crate::engine) fn swaps_weights(&self) -> bool {
        self.interventions.iter().any(|any| any.swapped_in().is_some())
    }

    fn check_edges(&self, model: &Model, patch: &EdgePatch, donor: &Trace) -> Result<()> {
        ensure!(
            model.standing.is_none(),
            "edges cannot be patched under standing changes, which the terms of the stream do not hold"
        );
        ensure!(
            self.interventions.is_empty() && self.inherited.is_empty(),
            "a run that patches edges takes no interventions"
        );
        ensure!(
            *patch.graph() == EdgeGraph::of_any_size(model),
            "the edges belong to a model of another shape"
        );
        ensure!(
            donor.model().shares_weights_with(model),
            "the donor was recorded by another model"
        );
        ensure!(donor.interventions.is_empty(), "the donor of edges must be an unchanged run");
        ensure!(
            donor.tokens().len() == self.tokens.len(),
            "the donor has {} tokens, and the run {}",
            donor.tokens().len(),
            self.tokens.len()
        );
        for site in EdgePatch::donor_sites(model) {
            ensure!(
                donor.stored(site).is_some(),
                "the donor did not keep {site}; record it with `EdgePatch::donor_keeps`"
            );
        }
        Ok(())
    }
}

/// The number of leading tokens that two prompts have in common.
pub(in crate::engine) fn shared_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
