//! One sweep on many machines. Cells are independent and their bits do not depend on the machine,
//! so the shares join into exactly the single run's result.

use std::{cmp::Reverse, collections::BinaryHeap, path::Path};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::{
    At, Error, Experiment, Figure, Grid, Measurements, Result, Sweep, Work, error::ensure, files,
    limits, read,
};

const FORMAT: &str = "residuum-share";

/// A mean, and then each prompt's figure. What is not finite is kept as `null`.
type Stored = Vec<Option<f64>>;

#[derive(Deserialize, Serialize)]
struct Share {
    format: String,
    version: u32,
    /// A hash of the model, the task and every setting.
    job: String,
    index: usize,
    count: usize,
    note: String,
    shape: Vec<usize>,
    baseline: Stored,
    cells: Vec<(usize, Stored)>,
    work: [u64; 2],
}

fn read(path: &Path) -> Result<Share> {
    let stored = read::json(path, limits::GRAPH_BYTES)?;
    read::check_format(path, &stored, FORMAT, 1)?;
    Share::deserialize(stored).map_err(|error| Error::file(path, error))
}

fn job(experiment: &Experiment, grid: &Grid) -> String {
    let (mut hash, Experiment { source, metric, per_prompt, .. }) = (Xxh3::new(), experiment);
    let settings = format!("{} {source:?} {metric:?} {per_prompt}", experiment.model.fingerprint());
    let task = experiment
        .task
        .iter()
        .map(|e| format!("{:?}", (&e.clean, &e.corrupt, &e.answers, &e.foils, &e.marks, &e.group)));
    for text in task.chain(grid.cells.iter().map(|cell| format!("{cell:?}"))).chain([settings]) {
        hash.update(text.as_bytes());
    }
    format!("{:032x}", hash.digest128())
}

/// The cells of one share. From the dearest down, each goes to the share that has least so far.
fn deal(experiment: &Experiment, grid: &Grid, index: usize, count: usize) -> Vec<usize> {
    let layers = experiment.model.dims().layers;
    // The rows that a change can reach, in the first prompt.
    let rows = |at: &At| {
        let example = experiment.task.first()?;
        Some(
            example.clean.len()
                - at.resolve(example).ok()?.map_or(Some(0), |listed| listed.first().copied())?,
        )
    };
    let cost = |cell: usize| {
        let cones = grid.cells[cell]
            .iter()
            .map(|t| layers.saturating_sub(t.site.layer) * rows(&t.at).unwrap_or(1));
        cones.max().unwrap_or(0) + 1
    };
    let mut order: Vec<_> = (0..grid.cells.len()).map(|cell| (Reverse(cost(cell)), cell)).collect();
    order.sort_unstable();
    let (mut loads, mut own) =
        ((0..count).map(|share| Reverse((0, share))).collect::<BinaryHeap<_>>(), Vec::new());
    for (Reverse(cost), cell) in order {
        if let Some(mut least) = loads.peek_mut() {
            least.0.0 += cost;
            own.extend((least.0.1 == index).then_some(cell));
        }
    }
    own.sort_unstable();
    own
}

/// Computes share `index` of `count`, counted from 0, into a file, with a `note` that [`merge`] hands
/// back. Returns whether it did: if the file holds that share already, nothing is run.
///
/// # Errors
/// As for [`Experiment::measure`], and if there is no such share or the file holds anything else.
pub fn compute(
    experiment: &Experiment,
    grid: &Grid,
    (index, count): (usize, usize),
    note: &str,
    path: impl AsRef<Path>,
) -> Result<bool> {
    let (path, job) = (path.as_ref(), job(experiment, grid));
    ensure!(index < count, "there is no share {index} of {count}; they count from 0");
    limits::check("the number of shares", count, limits::CELLS)?;
    if path.exists() {
        let old = read(path)?;
        let problem =
            "holds another share, or one of another sweep; remove it or name another file";
        let same = (&old.job, old.index, old.count) == (&job, index, count);
        return same.then_some(false).ok_or_else(|| Error::file(path, problem));
    }
    let own = deal(experiment, grid, index, count);
    let found = experiment
        .measure(&own.iter().map(|&cell| grid.cells[cell].clone()).collect::<Vec<_>>())?;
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
        baseline: store(&found.baseline),
        cells: own.into_iter().zip(found.cells.iter().map(store)).collect(),
        work: [found.work.rows, found.work.queries],
    };
    files::write_with(path, |out| {
        serde_json::to_writer(out, &share).map_err(|error| Error::io(path)(error.into()))
    })?;
    Ok(true)
}

/// Joins every share of a sweep, given in any order. Returns the sweep and the shares' note.
///
/// # Errors
/// If a share is missing, given twice, damaged or from another sweep.
pub fn merge(paths: &[impl AsRef<Path>]) -> Result<(Sweep, String)> {
    let paths: Vec<&Path> = paths.iter().map(AsRef::as_ref).collect();
    ensure!(!paths.is_empty(), "there are no shares to merge");
    let first = read(paths[0])?;
    let size = first.shape.iter().fold(1, |all: usize, &len| all.saturating_mul(len));
    limits::check("the number of cells and shares", size.max(first.count), limits::CELLS)?;
    let (mut cells, mut seen, mut work) =
        (vec![None; size], vec![None; first.count], Work::default());
    let damaged = |path: &Path| Error::file(path, "is damaged; remove it and compute it again");
    let load = |stored: &Stored| {
        let mut values = stored.iter().map(|value| value.unwrap_or(f64::NAN));
        let mean = values.next().filter(|_| stored.len() == first.baseline.len())?;
        Some(Figure { mean, per_prompt: values.collect() })
    };
    for &path in &paths {
        let share = read(path)?;
        if (&share.job, share.count) != (&first.job, first.count) {
            let problem = format!(
                "is not of the same sweep as {}: the model, task, flags, number of shares or release differ",
                paths[0].display()
            );
            return Err(Error::file(path, problem));
        }
        if let Some(twin) = seen.get_mut(share.index).ok_or_else(|| damaged(path))?.replace(path) {
            return Err(Error::file(
                path,
                format!("is share {}/{}, and so is {}", share.index, share.count, twin.display()),
            ));
        }
        for (cell, stored) in &share.cells {
            *cells.get_mut(*cell).ok_or_else(|| damaged(path))? = load(stored);
        }
        work.rows = work.rows.saturating_add(share.work[0]);
        work.queries = work.queries.saturating_add(share.work[1]);
    }
    let missing: Vec<_> = (0..first.count)
        .filter(|&index| seen[index].is_none())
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
    let lost = || Error::Input("the shares do not hold every cell; one is damaged".into());
    let (baseline, cells) = (
        load(&first.baseline).ok_or_else(lost)?,
        cells.into_iter().collect::<Option<_>>().ok_or_else(lost)?,
    );
    Ok((
        Sweep { shape: first.shape, measurements: Measurements { baseline, cells, work } },
        first.note,
    ))
}
