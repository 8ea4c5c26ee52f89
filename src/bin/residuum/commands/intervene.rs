//! `intervene`: some parts of the model, changed together.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use residuum::{
    Figure, Measurements, Source, Verb,
    analysis::{
        changes::{Dose, Instruction},
        circuit::Circuit,
    },
    report::{Figures, View},
};
use serde_json::{Value, json};

use crate::{
    args::{Changes, TaskArgs, With, name},
    context::Context,
    output,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    task: TaskArgs,
    #[command(flatten)]
    changes: Changes,
    /// Keep this circuit, and change everything outside it
    #[arg(long, value_name = "FILE", conflicts_with = "Changes")]
    circuit: Option<PathBuf>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let with = args.task.with.unwrap_or_default();
    let mut factors = Vec::new();
    let (measured, task, seconds) = if let Some(path) = &args.circuit {
        let circuit = Circuit::load(context.unchanged_model()?, path)?;
        context.experiment(&args.task, with.into(), |experiment, _| circuit.measure(&experiment))?
    } else {
        let (doses, source) = doses(context, args)?;
        factors.extend(doses.iter().filter_map(|dose| dose.factor));
        context.experiment(&args.task, source, |experiment, task| {
            for target in &doses[0].targets {
                target.check_reaches(task, |example| experiment.tokens_after(example))?;
            }
            let cells = doses.iter().map(|dose| experiment.model().take_means(&dose.targets, task));
            experiment.measure(&cells.collect::<Result<Vec<_>, _>>()?)
        })?
    };
    output::check_finite(&measured)?;

    let mut json = json(&measured, &factors);
    json["prompts"] = task.len().into();
    json["seconds"] = seconds.into();
    output::report(context, json, |view| {
        show(view, &measured, &factors, &name(args.task.metric), task.len())?;
        view.text(format!("{} rows recomputed, {seconds:.2} s", measured.work.rows));
        Ok(())
    })
}

/// What is changed, and where any new values come from. Here `--do` is the change that is measured,
/// so it does not hold in the baseline.
fn doses(context: &Context, args: &Args) -> Result<(Vec<Dose>, Source)> {
    let instructions = context.take_changes(&args.task.prompts.one)?;
    ensure!(
        args.changes.names_parts() || !instructions.is_empty(),
        "say what to change, with --do, --heads, --layers, --neurons, --probe or --circuit"
    );
    let with = args.task.with.unwrap_or_default();
    ensure!(
        with == With::Corrupt || args.changes.names_parts(),
        "--with goes with --heads, --layers or --neurons; in --do, the verb says what is put in"
    );
    ensure!(
        with == With::Corrupt || !instructions.iter().any(Instruction::needs_corrupt),
        "the verb `corrupt` goes with no other --with; give that change in a --do of its own"
    );
    let doses = args.changes.doses(context.model()?, instructions, |target| target)?;
    // The other verbs take no values, and run on the clean prompts.
    if !doses[0].targets.iter().any(|target| *target.verb() == Verb::Source) {
        return Ok((doses, Source::Zero));
    }
    context.global.settings.resolve("with", name(with));
    Ok((doses, with.into()))
}

/// With a list of factors, each figure of the change is a list too.
fn json(measured: &Measurements, factors: &[f32]) -> Value {
    let of_cells = |figure: fn(&Figure) -> Value| match factors {
        [] => figure(&measured.cells[0]),
        _ => measured.cells.iter().map(figure).collect(),
    };
    let baseline = &measured.baseline;
    let mut json = json!({
        "baseline": baseline.mean,
        "baseline_error": baseline.error,
        "metric": of_cells(|cell| cell.mean.into()),
        "error": of_cells(|cell| cell.error.into()),
        "effect_error": of_cells(|cell| cell.effect_error.into()),
        "rows": measured.work.rows,
    });
    if !baseline.per_prompt.is_empty() {
        let metric = of_cells(|cell| json!(cell.per_prompt));
        json["per_prompt"] = json!({"baseline": baseline.per_prompt, "metric": metric});
    }
    json
}

fn show(
    view: &mut View,
    measured: &Measurements,
    factors: &[f32],
    metric: &str,
    prompts: usize,
) -> Result<()> {
    let Measurements { baseline, cells, .. } = measured;
    let row = |label: String, before: f64, after: f64, error: Option<f64>| {
        let error = error.map(|error| format!("{error:.4}")).unwrap_or_default();
        [
            label,
            format!("{before:.4}"),
            format!("{after:.4}"),
            format!("{:+.4}", after - before),
            error,
        ]
    };
    let mut rows = Vec::new();
    for (index, cell) in cells.iter().enumerate() {
        let by = factors.get(index).map(|factor| format!("by {factor}, ")).unwrap_or_default();
        let each = baseline.per_prompt.iter().zip(&cell.per_prompt).enumerate();
        rows.extend(each.map(|(n, (&old, &new))| row(format!("{by}prompt {n}"), old, new, None)));
        rows.push(row(
            format!("{by}mean of {prompts}"),
            baseline.mean,
            cell.mean,
            cell.effect_error,
        ));
    }
    let columns = [metric, "baseline", "changed", "effect"].into_iter();
    view.table("", columns.chain((prompts > 1).then_some("its error")), rows);

    let by_factor = match factors {
        [] => Figures::new(),
        _ => Figures::new().axis("by", factors.iter().copied()),
    };
    let figures = (by_factor.clone())
        .value("baseline", cells.iter().map(|_| baseline.mean))?
        .value("metric", cells.iter().map(|cell| cell.mean))?
        .value("error", cells.iter().map(|cell| cell.error))?
        .value("effect", measured.effects())?
        .value("effect_error", cells.iter().map(|cell| cell.effect_error))?;
    if !factors.is_empty() {
        view.lines(format!("The {metric} at each factor"), &figures, &["metric"])?;
    }
    view.add_figures(figures);
    if !baseline.per_prompt.is_empty() {
        let pairs =
            || cells.iter().flat_map(|cell| baseline.per_prompt.iter().zip(&cell.per_prompt));
        view.add_figures(
            (by_factor.axis("prompt", 0..prompts))
                .value("baseline", pairs().map(|(&old, _)| old))?
                .value("metric", pairs().map(|(_, &new)| new))?
                .value("effect", pairs().map(|(old, new)| new - old))?,
        );
    }
    Ok(())
}
