//! The grid of cells that changes each layer, head and position in turn.

use super::{
    layout::{Axis, Columns, GridLayout},
    settings::Experiment,
    tally::{Figure, Measurements},
};
use crate::{At, Result, SiteKind, Target, error::ensure};

/// The result of [`Experiment::sweep`] or [`Experiment::sweep_each`].
///
/// ```
/// use residuum::{Example, Experiment, Model, SiteKind};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let task = [Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// let sweep = Experiment::new(&model, &task).sweep_each(SiteKind::ResidPre)?;
/// assert_eq!(sweep.shape, [model.dims().layers, 3]);
/// // The prompts agree at position 0, so patching it changes nothing.
/// assert_eq!(sweep.get(&[1, 0]), Some(&sweep.measurements.baseline));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sweep {
    /// The grid's axes: layers; heads, if the site has them; positions, if each was changed in turn.
    pub shape: Vec<usize>,
    /// The figures. The cells are in row-major order: the last axis varies fastest.
    pub measurements: Measurements,
    /// What each axis stands for. [`Sweep::new`] leaves it empty, and `==` does not look at it.
    pub axes: Vec<Axis>,
}

impl PartialEq for Sweep {
    fn eq(&self, other: &Self) -> bool {
        self.shape == other.shape && self.measurements == other.measurements
    }
}

/// The cells of a sweep, before they are measured. See [`Experiment::grid`].
///
/// ```
/// use residuum::{Example, Experiment, Model, SiteKind, Target, experiments::GridLayout};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// // Sweep the heads while the last MLP stays as it was.
/// let task = [Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// let experiment = Experiment::new(&model, &task);
/// let mut grid = experiment.grid(&GridLayout::sites(SiteKind::Z))?;
/// for cell in &mut grid.cells {
///     cell.push(Target::new(SiteKind::MlpOut.at(1)).freeze());
/// }
/// let sweep = grid.fill(|cells| experiment.measure(cells))?;
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Grid {
    /// The axes, as in [`Sweep::shape`].
    pub shape: Vec<usize>,
    /// The cells, in row-major order.
    pub cells: Vec<Vec<Target>>,
    /// What each axis stands for.
    pub axes: Vec<Axis>,
}

impl Grid {
    /// Makes a sweep of the figures that `measure` finds for the cells.
    ///
    /// # Errors
    /// If `measure` fails.
    pub fn fill(
        self,
        measure: impl FnOnce(&[Vec<Target>]) -> Result<Measurements>,
    ) -> Result<Sweep> {
        Ok(Sweep { measurements: measure(&self.cells)?, shape: self.shape, axes: self.axes })
    }
}

impl Sweep {
    /// Figures from elsewhere, such as a file, laid out on some axes.
    ///
    /// # Errors
    /// If the axes have not one place for each cell.
    pub fn new(shape: Vec<usize>, measurements: Measurements) -> Result<Self> {
        let places = shape.iter().try_fold(1usize, |places, &len| places.checked_mul(len));
        let cells = measurements.cells.len();
        ensure!(places == Some(cells), "{cells} cells do not fill a grid of shape {shape:?}");
        Ok(Self { shape, measurements, axes: Vec::new() })
    }

    /// The cell with one index for each axis, if there is such a cell.
    pub fn get(&self, indices: &[usize]) -> Option<&Figure> {
        let inside = indices.len() == self.shape.len()
            && indices.iter().zip(&self.shape).all(|(index, len)| index < len);
        let flat =
            || indices.iter().zip(&self.shape).fold(0, |flat, (index, len)| flat * len + index);
        self.measurements.cells.get(inside.then(flat)?)
    }
}

impl Experiment<'_> {
    /// Changes one kind of site in each layer in turn, and in each head if it has heads.
    ///
    /// # Errors
    /// As for [`measure`](Self::measure), and if the kind of site does not lie in layers.
    pub fn sweep(&self, kind: SiteKind, at: &At) -> Result<Sweep> {
        self.grid(&GridLayout::sites(kind).at(at))?.fill(|cells| self.measure(cells))
    }

    /// Like [`sweep`](Self::sweep), and at each position in turn.
    ///
    /// # Errors
    /// As for [`sweep`](Self::sweep), and if the prompts differ in length.
    pub fn sweep_each(&self, kind: SiteKind) -> Result<Sweep> {
        self.grid(&GridLayout::sites(kind).at(Columns::Each))?.fill(|cells| self.measure(cells))
    }

    /// The cells of any sweep: over neurons, chosen layers, windows of layers, or knockouts.
    ///
    /// # Errors
    /// If the layout does not fit the model or the prompts, or has more cells than the limit.
    pub fn grid(&self, layout: &GridLayout) -> Result<Grid> {
        let paired =
            self.source.is_a_prompt().then(|| layout.at_counterparts(self.task)).transpose()?;
        let (axes, cells) = paired.as_ref().unwrap_or(layout).cells(self.model, self.task)?;
        Ok(Grid { shape: axes.iter().map(|axis| axis.ticks.len()).collect(), cells, axes })
    }
}
