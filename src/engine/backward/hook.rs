//! Looking at gradients while the backward pass has them, and sending them along paths of one's own.

use std::ops::Range;

use super::objective::Objective;
use crate::{
    Model, Result, Site,
    error::ensure,
    kernels::{Kernels, Matrix},
};

/// Is shown a whole batch's gradient at some sites, as [`Model::backward_hooked`] passes them.
/// Nothing is copied, and each core shows its own batch.
///
/// ```
/// use residuum::{Model, Result, SiteKind};
/// use residuum::gradients::{BatchGradient, GradientHook, Objective, Rule, Seed};
///
/// /// Sums the squares of the gradients.
/// struct Squares;
///
/// impl GradientHook for Squares {
///     type State = f32;
///
///     fn visit(&self, sum: &mut f32, batch: &mut BatchGradient) -> Result<()> {
///         *sum += batch.matrix().iter().flatten().map(|x| x * x).sum::<f32>();
///         Ok(())
///     }
/// }
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let trace = model.trace(&[5, 17, 42])?;
/// let seed = Seed::new(SiteKind::Final.at(0), 2, vec![1.0; model.dims().d_model]);
/// let objectives = [Objective::new(&trace, [seed])];
/// model.backward_hooked(objectives, &[SiteKind::MlpOut.at(1)], Rule::frozen(), &Squares, |_, sum| {
///     assert_eq!(sum, model.dims().d_model as f32);
///     Ok(())
/// })?;
/// # Ok::<(), residuum::Error>(())
/// ```
pub trait GradientHook: Sync {
    /// What it gathers from one batch.
    type State: Default + Send;

    /// The memory that it takes for each row of a batch, for the model's budget.
    fn bytes_per_row(&self) -> usize {
        0
    }

    /// Is called at each site that a gradient has reached, from the latest to the earliest.
    ///
    /// # Errors
    /// Any error ends the pass, which returns it.
    fn visit(&self, state: &mut Self::State, batch: &mut BatchGradient) -> Result<()>;
}

/// The gradients of a batch of objectives with respect to what the model computed at one site,
/// before any interventions there. See [`GradientHook`].
#[derive(Debug)]
pub struct BatchGradient<'a> {
    pub(super) model: &'a Model,
    pub(super) kernels: &'a Kernels,
    pub(super) objectives: &'a [Objective<'a>],
    pub(super) spans: &'a [Range<usize>],
    pub(super) site: Site,
    pub(super) matrix: &'a Matrix,
    pub(super) added: &'a mut Vec<(Site, Matrix)>,
}

impl<'a> BatchGradient<'a> {
    /// The site, under the name by which it was asked for.
    pub fn site(&self) -> Site {
        self.site
    }

    /// The kernels for this batch's share of the cores.
    pub fn kernels(&self) -> &'a Kernels {
        self.kernels
    }

    /// A row for each position of the first objective, then for each of the second, and so on.
    pub fn matrix(&self) -> &'a Matrix {
        self.matrix
    }

    /// The rows of one position, each after its objective's index in the batch.
    pub fn rows_at(&self, position: usize) -> impl Iterator<Item = (usize, &'a [f32])> + use<'a> {
        let matrix = self.matrix;
        let objectives = self.objectives.iter().zip(self.spans).enumerate();
        objectives.filter(move |(_, (objective, _))| objective.positions.contains(&position)).map(
            move |(index, (objective, span))| {
                (index, matrix.row(span.start + position - objective.positions.start))
            },
        )
    }

    /// Adds to the gradient of an earlier site, as if the model had a path from there to here. The
    /// rows are those of [`matrix`](Self::matrix).
    ///
    /// # Errors
    /// If the site is not earlier or could not take a [`Seed`](crate::Seed), or the shape is not its.
    pub fn add_at(&mut self, site: Site, gradient: Matrix) -> Result<()> {
        let dims = self.model.dims();
        self.model.check_site(site)?;
        let is_earlier = site.canonical(dims).order() < self.site.canonical(dims).order();
        ensure!(
            is_earlier && !site.kind.has_keys(),
            "no gradient can go from {} to {site}",
            self.site
        );
        let shape = [gradient.rows(), gradient.columns()];
        let expected = [self.matrix.rows(), site.width(dims, 0)];
        ensure!(shape == expected, "the gradient of {site} has shape {expected:?}, not {shape:?}");
        self.added.push((site, gradient));
        Ok(())
    }
}
