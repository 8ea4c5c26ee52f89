//! One sweep on many machines. Cells are independent and their bits do not depend on the machine,
//! so the shares join into exactly the single run's result.

mod job;

use std::{cmp::Reverse, collections::BinaryHeap, path::Path};

use serde::{Deserialize, Serialize};

use crate::{
    At, Axis, Error, Experiment, Figure, Grid, Measurements, Result, Sweep, Warnings, Work,
    error::ensure, files, limits,
};

const FORMAT: &str = "residuum-share";

/// The version of the arithmetic, which is part of a share's hash. It must rise whenever the same
/// sweep gives other bits, or shares from before and after would merge into a result that neither
/// release gives. `tests/engine/same_bits.rs` fails when that happens.
const ARITHMETIC: u64 = 0;

/// A mean, and then each prompt's figure. What is not finite is kept as `null`.
type StoredFigure = Vec<Option<f64>>;

#[derive(Deserialize, Serialize)]
struct Share {
    format: String,
    version: u32,
    /// A hash of the model, the task, every setting and the version of the arithmetic.
    job: String,
    index: usize,
    count: usize,
    note: String,
    shape: Vec<usize>,
    baseline: StoredFigure,
    /// Each cell of this share, with its index in the grid.
    cells: Vec<(usize, StoredFigure)>,
    /// The rows and the queries that were computed.
    work: [u64; 2],
    /// The first release wrote none of the fields from here on, and ignores them.
    #[serde(default)]
    axes: Vec<Axis>,
    #[serde(default)]
    baseline_error: Option<f64>,
    /// For each of `cells`, the standard error of its mean and that of its effect.
    #[serde(default)]
    errors: Vec<[Option<f64>; 2]>,
    #[serde(default, skip_serializing_if = "Warnings::is_empty")]
    warnings: Warnings,
}

fn read_share(path: &Path) -> Result<Share> {
    let stored = files::read_json(path, limits::GRAPH_BYTES)?;
    files::check_format(path, &stored, FORMAT, 1)?;
    Share::deserialize(stored).map_err(|error| Error::file(path, error))
}

/// The indices of one share's cells. From the most costly down, each cell goes to the share that has
/// the least work so far. Shares of different releases merge only while this rule stays as it is.
fn cells_of_share(experiment: &Experiment, grid: &Grid, index: usize, count: usize) -> Vec<usize> {
    let layers = experiment.model().dims().layers;
    // A change reaches the rows from its first position on. The first prompt stands for all.
    let rows_reached = |positions: &At| {
        let example = experiment.task().first()?;
        let first = *positions.positions(example, example.clean.len()).ok()?.first()?;
        Some(example.clean.len() - first)
    };
    let cost = |cell: usize| {
        let costs = grid.cells[cell].iter().map(|target| {
            layers.saturating_sub(target.site().layer().unwrap_or(0))
                * rows_reached(target.positions()).unwrap_or(1)
        });
        costs.max().unwrap_or(0) + 1
    };
    let mut order: Vec<_> = (0..grid.cells.len()).map(|cell| (Reverse(cost(cell)), cell)).collect();
    order.sort_unstable();

    let mut loads: BinaryHeap<_> = (0..count).map(|share| Reverse((0, share))).collect();
    let mut cells = Vec::new();
    for (Reverse(cost), cell) in order {
        if let Some(mut lightest) = loads.peek_mut() {
            let Reverse((load, share)) = &mut *lightest;
            *load += cost;
            if *share == index {
                cells.push(cell);
            }
        }
    }
    cells.sort_unstable();
    cells
}

/// Computes share `index` of `count`, counted from 0, into a file, with a `note` that [`merge`] hands
/// back. Returns whether it did: if the file holds that share already, nothing is run.
///
/// # Errors
/// As for [`Experiment::measure`], and if there is no such share, the file holds anything else, or
/// the metric is a custom one, which other machines could not be shown to share.
pub fn compute(
    experiment: &Experiment,
    grid: &Grid,
    (index, count): (usize, usize),
    note: &str,
    path: impl AsRef<Path>,
) -> Result<bool> {
    let path = path.as_ref();
    ensure!(index < count, "there is no share {index} of {count}; they count from 0");
    limits::check("the number of shares", count, limits::CELLS)?;
    let job = job::hash(experiment, grid, ARITHMETIC)?;
    if path.exists() {
        let old = read_share(path)?;
        if (&old.job, old.index, old.count) == (&job, index, count) {
            return Ok(false);
        }
        let problem = "holds another share, or one of another sweep or of a release that rounds \
                       otherwise; remove it or name another file";
        return Err(Error::file(path, problem));
    }
    let indices = cells_of_share(experiment, grid, index, count);
    let cells: Vec<_> = indices.iter().map(|&cell| grid.cells[cell].clone()).collect();
    let measured = experiment.measure(&cells)?;
    let store = |figure: &Figure| {
        [&figure.mean].into_iter().chain(&figure.per_prompt).map(|&x| Some(x)).collect()
    };
    let share = Share {
        format: FORMAT.into(),
        version: 1,
        job,
        index,
        count,
        note: note.into(),
        shape: grid.shape.clone(),
        baseline: store(&measured.baseline),
        cells: indices.into_iter().zip(measured.cells.iter().map(store)).collect(),
        work: [measured.work.rows, measured.work.queries],
        axes: grid.axes.clone(),
        baseline_error: measured.baseline.error,
        errors: measured.cells.iter().map(|cell| [cell.error, cell.effect_error]).collect(),
        warnings: experiment.model().warnings().clone(),
    };
    files::write_json(path, &share)?;
    Ok(true)
}

/// Joins every share of a sweep, given in any order. Returns the sweep and the shares' note.
///
/// Shares of the first release name no axes, and their cells have standard errors only if they kept
/// each prompt's figures. The note is from a later share, if there is one.
///
/// # Errors
/// If a share is missing, given twice, damaged or from another sweep.
pub fn merge(paths: &[impl AsRef<Path>]) -> Result<(Sweep, String)> {
    let paths: Vec<&Path> = paths.iter().map(AsRef::as_ref).collect();
    ensure!(!paths.is_empty(), "there are no shares to merge");
    let first = read_share(paths[0])?;
    let size = first.shape.iter().fold(1, |all: usize, &len| all.saturating_mul(len));
    limits::check("the number of cells and shares", size.max(first.count), limits::CELLS)?;
    let damaged = |path: &Path| Error::file(path, "is damaged; remove it and compute it again");
    let figures_in_each = first.baseline.len();
    let load = |stored: &StoredFigure| {
        let mut values = stored.iter().map(|value| value.unwrap_or(f64::NAN));
        let mean = values.next().filter(|_| stored.len() == figures_in_each)?;
        Some(Figure::new(mean, values.collect()))
    };
    let lost = || Error::Input("the shares do not hold every cell; one is damaged".into());
    let mut baseline = load(&first.baseline).ok_or_else(lost)?;

    let mut cells = vec![None; size];
    let mut path_of_share = vec![None; first.count];
    let mut work = Work::default();
    let mut axes = Vec::new();
    let mut note = first.note;
    let warnings = Warnings::default();
    for &path in &paths {
        let share = read_share(path)?;
        if (&share.job, share.count) != (&first.job, first.count) {
            let problem = format!(
                "is not of the same sweep as {}: the model, task, flags, number of shares or release differ",
                paths[0].display()
            );
            return Err(Error::file(path, problem));
        }
        let slot = path_of_share.get_mut(share.index).ok_or_else(|| damaged(path))?;
        if let Some(twin) = slot.replace(path) {
            return Err(Error::file(
                path,
                format!("is share {}/{}, and so is {}", share.index, share.count, twin.display()),
            ));
        }
        for (index, (cell, stored)) in share.cells.iter().enumerate() {
            let figure =
                load(stored).map(|figure| with_errors(figure, share.errors.get(index), &baseline));
            *cells.get_mut(*cell).ok_or_else(|| damaged(path))? = figure;
        }
        if axes.is_empty() && !share.axes.is_empty() {
            if !share.axes.iter().map(|axis| axis.ticks.len()).eq(first.shape.iter().copied()) {
                return Err(damaged(path));
            }
            axes = share.axes;
            note = share.note;
        }
        for warning in share.warnings.to_vec().iter().filter(|warning| warnings.add(warning)) {
            log::warn!("{warning}");
        }
        baseline.error = share.baseline_error.or(baseline.error);
        work.rows = work.rows.saturating_add(share.work[0]);
        work.queries = work.queries.saturating_add(share.work[1]);
    }
    let missing: Vec<_> = (0..first.count)
        .filter(|&index| path_of_share[index].is_none())
        .map(|index| match first.count {
            count if index == 0 => format!("0/{count} (or {count}/{count})"),
            count => format!("{index}/{count}"),
        })
        .collect();
    ensure!(
        missing.is_empty(),
        "shares are missing, {} in all: {}",
        missing.len(),
        missing[..missing.len().min(20)].join(", ")
    );
    let cells = cells.into_iter().collect::<Option<_>>().ok_or_else(lost)?;
    let mut sweep = Sweep::new(first.shape, Measurements::new(baseline, cells, work))?;
    sweep.axes = axes;
    Ok((sweep, note))
}

/// Gives a cell its `stored` standard errors, or else what its figures for single prompts imply.
fn with_errors(mut cell: Figure, stored: Option<&[Option<f64>; 2]>, baseline: &Figure) -> Figure {
    if let Some(&[error, effect_error]) = stored {
        cell.error = error;
        cell.effect_error = effect_error;
    } else {
        let pairs = cell.per_prompt.iter().zip(&baseline.per_prompt);
        cell.effect_error =
            Figure::of(pairs.map(|(cell, baseline)| cell - baseline).collect()).error;
    }
    cell
}
