//! The cells that matter: a fast sweep whose largest cells are exact.

use crate::{Experiment, Fast, Measurements, Result, Target, error::ensure};

/// What [`top_cells`] looks for.
///
/// ```
/// let twenty_largest = residuum::analysis::Top::new(20);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Top {
    count: usize,
}

impl Top {
    /// The `count` cells with the largest effects, in either direction.
    pub fn new(count: usize) -> Self {
        Self { count }
    }
}

/// The result of [`top_cells`].
///
/// ```
/// use residuum::experiments::GridLayout;
/// use residuum::{At, Example, Experiment, Model, SiteKind, analysis::{Top, top_cells}};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let task = [Example::new([5, 17, 42]).corrupt([6, 18, 42]).answer([8]).foil([9])];
/// let experiment = Experiment::new(&model, &task);
/// let top = top_cells(&experiment, &experiment.grid(&GridLayout::sites(SiteKind::Z))?.cells, &Top::new(3))?;
/// assert!(top.ranking.iter().all(|&cell| top.measured[cell]));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TopCells {
    /// Every cell's figure: exact where `measured` says so, and otherwise as under [`Fast`].
    pub measurements: Measurements,
    /// By cell.
    pub measured: Vec<bool>,
    /// The cells with the largest effects, largest first. They are all measured.
    pub ranking: Vec<usize>,
}

/// Measures every cell as [`Fast`] does, and those with the largest effects exactly. If the
/// experiment has a `Fast` of its own, that one tells afterwards what was done.
///
/// # Errors
/// As for [`Experiment::measure`], and if no cell is asked for.
pub fn top_cells(experiment: &Experiment, cells: &[Vec<Target>], top: &Top) -> Result<TopCells> {
    ensure!(top.count > 0, "the top needs at least one cell");
    let fast = Fast::new();
    let (measurements, measured) = match experiment.is_fast() {
        true => experiment.measure_top(cells, top.count)?,
        false => experiment.clone().fast(&fast).measure_top(cells, top.count)?,
    };
    let sizes: Vec<f64> = measurements.effects().map(f64::abs).collect();
    let mut ranking: Vec<usize> = (0..cells.len()).filter(|&cell| measured[cell]).collect();
    ranking.sort_by(|&a, &b| sizes[b].total_cmp(&sizes[a]));
    ranking.truncate(top.count);
    Ok(TopCells { measurements, measured, ranking })
}
