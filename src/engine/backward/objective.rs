//! What the backward pass is asked, and what it answers.

use std::ops::Range;

use crate::{
    Dims, Model, Result, Site, SiteKind,
    engine::run::{Activations, Intervention, Trace},
    error::ensure,
    model::Kinds,
};

/// Where a gradient starts: the product of a vector with one row of a site.
///
/// ```
/// use residuum::{Model, SiteKind, gradients::{Rule, Seed}};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// // What does the input of neuron 1.7 at the last token depend on?
/// let mut neuron = vec![0.0; model.dims().d_mlp];
/// neuron[7] = 1.0;
/// let seed = Seed::new(SiteKind::MlpPre.at(1), 2, neuron);
/// let trace = model.trace(&[5, 17, 42])?;
/// let gradients = model.backward(&trace, [seed], &[SiteKind::Z.at(0)], Rule::gradient())?;
/// assert_eq!(gradients.tables()[0].positions(), 3);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Seed {
    /// Any site but scores or a pattern.
    pub site: Site,
    /// The row.
    pub position: usize,
    /// As wide as the site.
    pub vector: Vec<f32>,
}

impl Seed {
    /// The product of `vector` with a site's values at a position.
    pub fn new(site: Site, position: usize, vector: impl Into<Vec<f32>>) -> Self {
        Self { site, position, vector: vector.into() }
    }
}

/// What the backward pass holds constant. Whatever is held still has a gradient, but passes none on.
///
/// ```
/// use residuum::{SiteKind, gradients::Rule};
///
/// let by_hand = Rule::gradient().hold(SiteKind::Pattern).hold(SiteKind::MlpOut).hold_norm_scales();
/// assert_eq!(by_hand, Rule::frozen());
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Rule {
    held: Kinds,
    pub(super) holds_norm_scales: bool,
}

impl Rule {
    /// Nothing is held: the true gradient.
    pub fn gradient() -> Self {
        Self::default()
    }

    /// Attention patterns, norms' scales and MLPs' outputs are held, which leaves a linear map. It
    /// is the rule of attribution graphs (Ameisen et al. 2025).
    pub fn frozen() -> Self {
        Self::gradient().hold(SiteKind::Pattern).hold(SiteKind::MlpOut).hold_norm_scales()
    }

    /// Holds one kind of site, in every layer.
    ///
    /// The pattern stands for all that weights the values: the heads' gates too, and in a DeltaNet
    /// everything but a linear map of them. The MLPs' output takes the per-layer embeddings' with it.
    pub fn hold(mut self, kind: SiteKind) -> Self {
        self.held.insert(kind);
        match kind {
            SiteKind::Pattern => self.held.insert(SiteKind::AttnGate),
            SiteKind::MlpRaw | SiteKind::MlpOut => self.held.insert(SiteKind::PleOut),
            _ => {}
        }
        self
    }

    /// Holds the factor that each norm divides by, but for those inside attention's scores. Centring and gains stay.
    pub fn hold_norm_scales(self) -> Self {
        Self { holds_norm_scales: true, ..self }
    }

    pub(super) fn holds(&self, kind: SiteKind) -> bool {
        self.held.contains(kind)
    }

    /// Whether a site is held under any of its names.
    pub(super) fn holds_site(&self, site: Site, dims: &Dims) -> bool {
        let names = [SiteKind::ResidPost.at(site.layer.wrapping_sub(1)), SiteKind::Final.at(0)];
        let is_a_name =
            |name: &Site| name.layer < dims.layers.max(1) && name.is_same_as(site, dims);
        site.layer < dims.layers && self.holds(site.kind)
            || names.iter().any(|name| is_a_name(name) && self.holds(name.kind))
    }
}

/// One number to be differentiated: the sum of some [`Seed`]s on one trace.
///
/// ```
/// use residuum::{Model, SiteKind, gradients::{Objective, Rule, Seed}};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// // The Jacobian of the last row of the final stream, a row for each objective.
/// let trace = model.trace(&[5, 17, 42])?;
/// let width = model.dims().d_model;
/// let objectives = (0..width).map(|dimension| {
///     let mut unit = vec![0.0; width];
///     unit[dimension] = 1.0;
///     Objective::new(&trace, [Seed::new(SiteKind::Final.at(0), 2, unit)]).positions(2..3)
/// });
/// let mut jacobian = Vec::new();
/// model.backward_each(objectives, &[model.stream(0)], Rule::gradient(), |_, gradients| {
///     jacobian.extend_from_slice(gradients.tables()[0].as_slice());
///     Ok(())
/// })?;
/// assert_eq!(jacobian.len(), width * width);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Objective<'a> {
    pub(super) trace: &'a Trace,
    pub(super) seeds: Vec<Seed>,
    pub(super) positions: Range<usize>,
    supposed: Vec<Intervention<'a>>,
}

impl<'a> Objective<'a> {
    /// The sum of some seeds. Any interventions that the trace was recorded under are respected.
    pub fn new(trace: &'a Trace, seeds: impl IntoIterator<Item = Seed>) -> Self {
        let positions = 0..trace.tokens().len();
        Self { trace, seeds: seeds.into_iter().collect(), positions, supposed: Vec::new() }
    }

    /// Computes the gradients of only some positions, which must include the seeds'.
    pub fn positions(self, positions: Range<usize>) -> Self {
        Self { positions, ..self }
    }

    /// Lets gradients flow as if the trace had been recorded under these too: none passes through
    /// values that one of them sets. The trace's values stay as they are.
    pub fn as_if_under(
        mut self,
        interventions: impl IntoIterator<Item = Intervention<'a>>,
    ) -> Self {
        self.supposed.extend(interventions);
        self
    }

    /// Every intervention that gradients pass through, in the order of the forward pass at each site.
    pub(super) fn interventions(&self) -> impl DoubleEndedIterator<Item = &Intervention<'a>> {
        let recorded: &[Intervention<'a>] = &self.trace.interventions;
        recorded.iter().chain(&self.supposed)
    }

    /// `earliest` is the first site whose gradient is wanted, under its canonical name.
    pub(super) fn check(&self, model: &Model, earliest: Site, rule: Rule) -> Result<()> {
        let dims = model.dims();
        let len = self.trace.tokens().len();
        let positions = &self.positions;
        ensure!(
            self.trace.model().shares_weights_with(model),
            "the trace was recorded by another model"
        );
        ensure!(
            !positions.is_empty() && positions.end <= len,
            "positions {positions:?} are not among {len} tokens"
        );
        for Seed { site, position, vector } in &self.seeds {
            model.check_site(*site)?;
            ensure!(
                !site.kind.has_keys(),
                "a gradient cannot start at a pattern or its scores, as at {site}"
            );
            ensure!(
                positions.contains(position),
                "a seed at {position} is not among {positions:?}"
            );
            let width = site.width(dims, len);
            ensure!(
                vector.len() == width,
                "a seed at {site} needs {width} values, not {}",
                vector.len()
            );
        }
        for supposed in &self.supposed {
            supposed.check(model, self.trace.prompt_len, len)?;
        }
        for intervention in self.interventions() {
            let site = intervention.site;
            let is_opaque = match site.kind {
                SiteKind::Pattern => !rule.holds(SiteKind::Pattern),
                SiteKind::Scores => intervention.is_closure() && !rule.holds(SiteKind::Pattern),
                _ => intervention.is_closure(),
            };
            // The gradient of scores needs them as they were changed, and so needs the closure.
            let is_behind = site.canonical(dims).order() <= earliest.order()
                && !(site.kind == SiteKind::Scores && site == earliest);
            ensure!(
                !is_opaque || is_behind,
                "a gradient cannot pass through a closure or a changed pattern, as at {site}"
            );
        }
        Ok(())
    }
}

/// An objective's gradient with respect to each site that was asked for, as that site is after any
/// interventions there.
///
/// ```
/// use residuum::{Model, SiteKind, gradients::{Rule, Seed}};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let trace = model.trace(&[5, 17, 42])?;
/// let seed = Seed::new(SiteKind::Final.at(0), 1, vec![1.0; model.dims().d_model]);
/// let site = SiteKind::MlpPost.at(0);
/// let gradients = model.backward(&trace, [seed], &[site], Rule::gradient())?;
/// // A later position cannot move an earlier one.
/// assert!(gradients.row(site, 2).is_some_and(|row| row.iter().all(|&x| x == 0.0)));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SiteGradients {
    pub(super) sites: std::sync::Arc<[Site]>,
    pub(super) positions: Range<usize>,
    pub(super) tables: Vec<Activations>,
}

impl SiteGradients {
    /// The positions that the tables' rows stand for.
    pub fn positions(&self) -> Range<usize> {
        self.positions.clone()
    }

    /// A table for each site, in the order in which they were asked for, and in the site's shape.
    pub fn tables(&self) -> &[Activations] {
        &self.tables
    }

    /// The table of a site, under the name by which it was asked for.
    pub fn table(&self, site: Site) -> Option<&Activations> {
        Some(&self.tables[self.sites.iter().position(|&asked| asked == site)?])
    }

    /// One position's row of that table.
    pub fn row(&self, site: Site, position: usize) -> Option<&[f32]> {
        self.table(site)?.get(position.checked_sub(self.positions.start)?)
    }
}
