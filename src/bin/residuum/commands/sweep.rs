//! `sweep`: each head or layer in turn.

use std::io::{self, Write};

use anyhow::Result;
use residuum::{At, Figure, Sweep};
use serde::Serialize;
use serde_json::json;

use crate::{
    args::{SiteName, TaskArgs, name},
    context::Context,
    heat_map::HeatMap,
    output,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    task: TaskArgs,
    /// What is changed in each cell
    #[arg(long, value_enum, default_value_t)]
    site: SiteName,
    /// The positions: all, last, each in turn, or a list of positions and marks; negative ones count from the end
    #[arg(long, value_name = "POSITIONS", default_value = "all", allow_hyphen_values = true)]
    at: String,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let at = (args.at != "each").then(|| args.at.parse::<At>()).transpose()?;
    let (kind, with) = (args.site.kind(), args.task.with.unwrap_or_default());
    let (sweep, task, seconds) =
        context.experiment(&args.task, with.into(), |experiment| match &at {
            Some(at) => experiment.sweep(kind, at),
            None => experiment.sweep_each(kind),
        })?;
    let measured = &sweep.measurements;
    output::check_finite(measured)?;

    let grid = |prompt| Grid { shape: &sweep.shape, cells: &measured.cells, prompt };
    let prompts = 0..measured.baseline.per_prompt.len();
    let per_prompt = PerPrompt {
        baseline: &measured.baseline.per_prompt,
        metric: prompts.clone().map(Some).map(grid).collect(),
    };
    let json = Json {
        baseline: measured.baseline.mean,
        metric: grid(None),
        per_prompt: args.task.per_prompt.then_some(per_prompt),
        rest: json!({"seconds": seconds, "rows": measured.work.rows, "prompts": task.len()}),
    };
    let isa = context.model()?.isa();
    output::report(context, json, |out| {
        let (metric, at_text) = (name(args.task.metric), residuum::text::printable(&args.at));
        writeln!(
            out,
            "Change in {metric}: site {}, with {}, at {at_text}",
            name(args.site),
            name(with)
        )?;
        writeln!(
            out,
            "Baseline {:.4}, the mean of {} prompts",
            measured.baseline.mean,
            task.len()
        )?;
        show(out, &sweep, at.is_none(), None)?;
        for prompt in prompts {
            writeln!(
                out,
                "\nPrompt {prompt}: baseline {:.4}",
                measured.baseline.per_prompt[prompt]
            )?;
            show(out, &sweep, at.is_none(), Some(prompt))?;
        }
        writeln!(
            out,
            "\n{} cells, {} rows recomputed, {seconds:.2} s on {isa}",
            measured.cells.len(),
            measured.work.rows
        )
    })
}

#[derive(Serialize)]
struct Json<'a> {
    baseline: f64,
    metric: Grid<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    per_prompt: Option<PerPrompt<'a>>,
    #[serde(flatten)]
    rest: serde_json::Value,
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

/// The heat map of the changes from the baseline, and the largest of them.
fn show(out: &mut dyn Write, sweep: &Sweep, each: bool, prompt: Option<usize>) -> io::Result<()> {
    let baseline = value(&sweep.measurements.baseline, prompt);
    let changes: Vec<f64> =
        sweep.measurements.cells.iter().map(|cell| value(cell, prompt) - baseline).collect();
    if changes.is_empty() {
        return writeln!(out, "\nThe model has no layers.");
    }
    let numbers = |count: usize| (0..count).map(|index| index.to_string()).collect::<Vec<_>>();
    let (corner, rows, columns) = match sweep.shape[..] {
        [layers, heads, positions] => {
            let rows = (0..layers * heads).map(|row| format!("{}.{}", row / heads, row % heads));
            ("head\\pos", rows.collect(), numbers(positions))
        }
        [layers, columns] => {
            (if each { "layer\\pos" } else { "L\\head" }, numbers(layers), numbers(columns))
        }
        _ => ("layer", numbers(changes.len()), vec![String::new()]),
    };
    let map = HeatMap { corner, rows, columns, values: &changes };
    map.write(out)?;

    if changes.iter().any(|change| !change.is_finite()) {
        return Ok(());
    }
    let mut order: Vec<usize> = (0..changes.len()).filter(|&cell| changes[cell] != 0.0).collect();
    order.sort_by(|&a, &b| changes[b].abs().total_cmp(&changes[a].abs()));
    let describe = |&cell: &usize| {
        let (row, column) =
            (&map.rows[cell / map.columns.len()], &map.columns[cell % map.columns.len()]);
        let joint = if each {
            " at "
        } else if column.is_empty() {
            ""
        } else {
            "."
        };
        format!("{row}{joint}{column} ({:+.3})", changes[cell])
    };
    let largest: Vec<_> = order.iter().take(5).map(describe).collect();
    writeln!(
        out,
        "\nLargest: {}",
        if largest.is_empty() { "no cell changes the metric".into() } else { largest.join(", ") }
    )
}
