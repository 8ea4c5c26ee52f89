//! `intervene`: some parts of the model, changed together.

use super::{prelude::*, shared::Changing};
use crate::{
    Figure, Measurements, Source,
    analysis::{changes::Instruction, circuit::Circuit},
};

method! {
    /// Change some heads, layers or neurons together, and measure the effect.
    ///
    /// It gives the `baseline` and the `metric`, with `baseline_error`, `error` and `effect_error`. With
    /// several factors, the figures of the change are lists.
    #[command(
        "intervene", Causes, takes(FOR_EXPERIMENT), any_of(&["do", "heads", "layers", "neurons", "probe", "circuit"]),
        example("--task @ioi --heads 9.6,9.9,10.0 --with mean"),
    )]
    pub struct InterveneRequest {
        measuring: Measuring,
        changing: Changing,
        /// Keep this circuit, and change everything outside it. Any --do then holds in the baseline too
        #[flag(excludes(&["heads", "layers", "neurons", "probe"]))]
        circuit: Option<Stored<Circuit>>,
    }
}

fn run(workspace: &Workspace, request: &InterveneRequest) -> Result<Outcome> {
    let InterveneRequest { measuring, changing, .. } = request;
    let mut factors = Vec::new();
    let mut source = measuring.source();
    let mut takes_values = true;
    let measured = if let Some(stored) = &request.circuit {
        let circuit = stored.get(|path| Circuit::load(workspace.weights()?, path))?;
        let workspace = workspace.under(&changing.r#do, None)?;
        workspace.experiment(measuring, source, |experiment| circuit.measure(experiment))?
    } else {
        let changes = changes(workspace, request)?;
        // The other verbs take no values, and run on the clean prompts.
        takes_values = changes.iter().any(Instruction::needs_corrupt);
        if !takes_values {
            source = Source::Zero;
        }
        changing.reading(workspace).experiment(measuring, source, |experiment| {
            let (model, task) = (experiment.model(), experiment.task());
            let doses = Changing::doses(&changes, model, task)?;
            for target in &doses[0].targets {
                target.check_count(task)?;
                target.check_reaches(task, |example| experiment.tokens_after(example))?;
            }
            factors.extend(doses.iter().filter_map(|dose| dose.factor));
            let cells = doses.iter().map(|dose| model.take_means(&dose.targets, task));
            experiment.measure(&cells.collect::<Result<Vec<_>>>()?)
        })?
    };
    let Measured { found, task, seconds, .. } = &measured;
    workspace.check_finite(&found.baseline, &found.cells)?;

    let mut outcome = measured.outcome();
    if takes_values {
        outcome.resolve("with", source.to_string());
    }
    outcome.set_all(fields(found, &factors));
    outcome.set("prompts", task.len());
    list(&mut outcome.view, found, &factors, &measuring.metric.to_string(), task.len());
    add_figures(&mut outcome.view, found, &factors, &measuring.metric.to_string())?;
    outcome.view.text(format!("{} rows recomputed, {seconds:.2} s", found.work.rows));
    Ok(outcome)
}

/// The change that is measured, which does not hold in the baseline.
fn changes(
    workspace: &Workspace,
    InterveneRequest { measuring, changing, .. }: &InterveneRequest,
) -> Result<Vec<Instruction>> {
    if measuring.source() != Source::Corrupt {
        ensure!(
            changing.names_parts(),
            "--with and --other go with --heads, --layers or --neurons; in --do, the verb says what is put in"
        );
        ensure!(
            !changing.r#do.iter().any(Instruction::needs_corrupt),
            "the verb `corrupt` goes with no other --with; give that change in a --do of its own"
        );
    }
    // In a cell, this verb takes the values of the experiment's source, whichever that is.
    changing.instructions(workspace.weights()?, "corrupt")
}

/// With a list of factors, each figure of the change is a list too.
fn fields(measured: &Measurements, factors: &[f32]) -> Value {
    let of_cells = |figure: fn(&Figure) -> Value| match factors {
        [] => figure(&measured.cells[0]),
        _ => measured.cells.iter().map(figure).collect(),
    };
    let baseline = &measured.baseline;
    let mut fields = json!({
        "baseline": baseline.mean,
        "baseline_error": baseline.error,
        "metric": of_cells(|cell| cell.mean.into()),
        "error": of_cells(|cell| cell.error.into()),
        "effect_error": of_cells(|cell| cell.effect_error.into()),
        "rows": measured.work.rows,
    });
    if !baseline.per_prompt.is_empty() {
        fields["per_prompt"] = json!({"baseline": baseline.per_prompt, "metric": of_cells(|cell| json!(cell.per_prompt))});
    }
    fields
}

fn list(
    view: &mut View,
    Measurements { baseline, cells, .. }: &Measurements,
    factors: &[f32],
    metric: &str,
    prompts: usize,
) {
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
}

fn add_figures(
    view: &mut View,
    measured: &Measurements,
    factors: &[f32],
    metric: &str,
) -> Result<()> {
    let Measurements { baseline, cells, .. } = measured;
    let by_factor = match factors {
        [] => Figures::new(),
        _ => Figures::new().axis("by", factors.iter().copied()),
    };
    let figures = (by_factor.clone())
        .value("baseline", cells.iter().map(|_| baseline.mean))?
        .means(["metric", "error"], cells.iter())?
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
            (by_factor.axis("prompt", 0..baseline.per_prompt.len()))
                .value("baseline", pairs().map(|(&old, _)| old))?
                .value("metric", pairs().map(|(_, &new)| new))?
                .value("effect", pairs().map(|(old, new)| new - old))?,
        );
    }
    Ok(())
}
