//! Which sites a trace keeps.

use crate::{
    Arithmetic, Model, Site,
    SiteKind::{self, *},
    model::Kept,
};

/// What a [`Trace`](crate::Trace) keeps. That only trades memory for time: a trace recomputes
/// whatever it is asked for and did not keep, with the same bits. If a model's
/// [budget](Model::with_memory) is too small for a trace, it keeps only the [streams](Self::streams)
/// and the sites that were named.
///
/// ```
/// use residuum::{Keep, Model, Run, SiteKind};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// // A donor for patching heads needs nothing but `z`.
/// let heads = Keep::only((0..model.dims().layers).map(|layer| SiteKind::Z.at(layer)));
/// let donor = model.record(Run::new(&[5, 17, 42]), &heads)?;
/// assert_eq!(donor.bytes(), 3 * heads.bytes_per_token(&model));
/// assert!(donor.bytes() < model.trace(&[5, 17, 42])?.bytes() / 5);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Keep {
    pub(in crate::engine) for_resuming: bool,
    pub(in crate::engine) for_gradients: bool,
    pub(in crate::engine) for_approximating: bool,
    pub(in crate::engine) sites: Vec<Site>,
}

/// [`Keep::for_resuming`].
impl Default for Keep {
    fn default() -> Self {
        Self::for_resuming()
    }
}

impl Keep {
    /// What [`Run::resume`](crate::Run::resume) needs to skip every clean row: each layer's stream,
    /// queries, keys, values and `z`, and what attention and the MLP add. For a model in int8, it
    /// is also the input and the output of every projection.
    pub fn for_resuming() -> Self {
        Self { for_resuming: true, ..Self::only([]) }
    }

    /// What the backward pass reads.
    pub fn for_gradients() -> Self {
        Self::only([]).and_for_gradients()
    }

    /// The stream at each layer's input, and the final one. A run then starts at the first layer that
    /// it changes, and the backward pass can recompute a layer at a time.
    pub fn streams(model: &Model) -> Self {
        Self::only((0..=model.dims().layers).map(|layers| model.stream(layers)))
    }

    /// The least that serves the same purpose.
    pub(in crate::engine) fn lean(&self, model: &Model) -> Self {
        match self.for_resuming || self.for_gradients {
            true => Self::streams(model).and(self.sites.iter().copied()),
            false => self.clone(),
        }
    }

    /// Just these sites. The pass stops at the last of them.
    pub fn only(sites: impl IntoIterator<Item = Site>) -> Self {
        let sites = sites.into_iter().collect();
        Self { for_resuming: false, for_gradients: false, for_approximating: false, sites }
    }

    /// These sites too.
    pub fn and(mut self, sites: impl IntoIterator<Item = Site>) -> Self {
        self.sites.extend(sites);
        self
    }

    /// What the backward pass reads too.
    pub fn and_for_gradients(self) -> Self {
        Self { for_gradients: true, ..self }
    }

    /// The memory that a trace takes for each token, apart from any patterns.
    pub fn bytes_per_token(&self, model: &Model) -> usize {
        let widths = self.list(model).into_iter().map(|site| site.width(model.dims(), 0));
        widths.sum::<usize>() * size_of::<f32>()
    }

    /// The memory that the trace of a prompt of so many tokens takes.
    pub fn bytes(&self, model: &Model, tokens: usize) -> usize {
        let widths = self.list(model).into_iter().map(|site| site.width(model.dims(), tokens));
        widths
            .fold(0, usize::saturating_add)
            .saturating_mul(tokens)
            .saturating_mul(size_of::<f32>())
    }

    /// What runs need that skip or round, whatever the model's own arithmetic.
    pub(in crate::engine) fn and_for_approximating(self) -> Self {
        Self { for_approximating: true, ..self }
    }

    /// Whether the trace is to serve such runs. It is then never made leaner, since they start from
    /// its projections, and would have other bits without them.
    pub(in crate::engine) fn has_projections(&self, model: &Model) -> bool {
        self.for_resuming && (self.for_approximating || model.arithmetic() != Arithmetic::F32)
    }

    /// The sites under their canonical names, each once.
    pub(in crate::engine) fn list(&self, model: &Model) -> Vec<Site> {
        let has_experts = model.dims().experts > 0;
        let is_kept = |kind: SiteKind| {
            // The backward pass takes these through a router or to a per-layer embedding again.
            let is_read_again =
                has_experts && kind == MlpNormed || model.dims().d_ple > 0 && kind == Embed;
            self.for_resuming && kind.is_kept(Kept::ForResuming)
                || self.has_projections(model) && kind.is_kept(Kept::ForInt8)
                || self.for_gradients && (kind.is_kept(Kept::ForGradients) || is_read_again)
        };
        let mut sites = model.all_sites();
        sites.retain(|site| is_kept(site.kind));
        if self.for_resuming {
            // Where attention and the MLP are parallel, the engine still adds one and then the other.
            sites.extend((0..model.dims().layers).map(|layer| ResidMid.at(layer)));
        }
        sites.extend(&self.sites);
        for site in &mut sites {
            *site = site.canonical(model.dims());
        }
        sites.sort_unstable_by_key(|site| site.order());
        sites.dedup();
        sites
    }
}
