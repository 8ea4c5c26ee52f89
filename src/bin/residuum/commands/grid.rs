//! A sweep's figures, as JSON and as heat maps.

use anyhow::Result;
use residuum::{Figure, Sweep};
use serde::{Deserialize, Serialize};

use crate::{
    args::counted,
    context::Context,
    output,
    view::{Heat, View, numbers},
};

/// What a sweep's figures do not say of it. Shares carry it to `merge`.
#[derive(Deserialize, Serialize)]
pub struct About {
    pub model: String,
    pub title: String,
    /// Whether the last axis is positions.
    pub each: bool,
    pub prompts: usize,
    pub estimate: bool,
}

pub fn report(context: &Context, sweep: &Sweep, about: &About, seconds: Option<f64>) -> Result<()> {
    let measured = &sweep.measurements;
    output::check_finite(measured)?;
    let (baseline, rows) = (&measured.baseline, measured.work.rows);
    let grid = |prompt| Grid { shape: &sweep.shape, cells: &measured.cells, prompt };
    let prompts = 0..baseline.per_prompt.len();
    let per_prompt = (!prompts.is_empty()).then(|| PerPrompt {
        baseline: &baseline.per_prompt,
        metric: prompts.clone().map(Some).map(grid).collect(),
    });
    let json = Json {
        baseline: baseline.mean,
        metric: grid(None),
        per_prompt,
        estimate: about.estimate,
        seconds,
        rows,
        prompts: about.prompts,
    };
    output::report_on(about.model.clone(), context, json, |view| {
        let title = residuum::text::printable(&about.title);
        view.text(format!(
            "Baseline {:.4}, the mean of {}",
            baseline.mean,
            counted(about.prompts, "prompt")
        ));
        show(view, title, sweep, about.each, None);
        for prompt in prompts {
            let title = format!("Prompt {prompt}: baseline {:.4}", baseline.per_prompt[prompt]);
            show(view, title, sweep, about.each, Some(prompt));
        }
        let (cells, isa) = (measured.cells.len(), context.isa());
        let time = seconds.map(|seconds| format!(", {seconds:.2} s on {isa}")).unwrap_or_default();
        view.text(format!("{cells} cells, {rows} rows recomputed{time}"));
        Ok(())
    })
}

#[derive(Serialize)]
struct Json<'a> {
    baseline: f64,
    metric: Grid<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    per_prompt: Option<PerPrompt<'a>>,
    estimate: bool,
    seconds: Option<f64>,
    rows: u64,
    prompts: usize,
}

#[derive(Serialize)]
struct PerPrompt<'a> {
    baseline: &'a [f64],
    metric: Vec<Grid<'a>>,
}

/// Cells as nested lists: their means, or one prompt's figures.
struct Grid<'a> {
    shape: &'a [usize],
    cells: &'a [Figure],
    prompt: Option<usize>,
}

fn value(figure: &Figure, prompt: Option<usize>) -> f64 {
    prompt.map_or(figure.mean, |prompt| figure.per_prompt[prompt])
}

impl Serialize for Grid<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let [_, shape @ ..] = self.shape else {
            return value(&self.cells[0], self.prompt).serialize(serializer);
        };
        serializer.collect_seq(self.cells.chunks(shape.iter().product()).map(|cells| Grid {
            shape,
            cells,
            ..*self
        }))
    }
}

/// The heat map of the changes from the baseline.
fn show(view: &mut View, title: String, sweep: &Sweep, each: bool, prompt: Option<usize>) {
    let baseline = value(&sweep.measurements.baseline, prompt);
    let changes = sweep.measurements.cells.iter().map(|cell| value(cell, prompt) - baseline);
    let (corner, rows, joint, columns) = match sweep.shape[..] {
        [layers, heads, positions] => {
            let rows = (0..layers * heads).map(|row| format!("{}.{}", row / heads, row % heads));
            ("head\\pos", rows.collect(), " at ", numbers(positions))
        }
        [layers, positions] if each => ("layer\\pos", numbers(layers), " at ", numbers(positions)),
        [layers, heads] => ("L\\head", numbers(layers), ".", numbers(heads)),
        _ => ("layer", numbers(changes.len()), "", vec![String::new()]),
    };
    let values = changes.collect();
    view.ranked(Heat { title, corner, rows, columns, values, labels: Vec::new() }, joint);
}
