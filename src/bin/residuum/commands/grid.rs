//! A sweep's result, for `sweep`, `paths` and `merge`.

use std::path::Path;

use anyhow::Result;
use residuum::{
    Example, Experiment, Sweep,
    analysis::TopCells,
    report::{PromptLabels, SweepReport},
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{context::Context, output};

/// What a sweep's figures do not say of it. Shares carry it to `merge`.
#[derive(Deserialize, Serialize)]
pub struct About {
    pub model: String,
    pub title: String,
    /// Whether the last axis is positions. It matters only for shares that do not name their axes.
    pub each: bool,
    pub prompts: usize,
    pub estimate: bool,
    /// Whether the shares were computed under `--fast`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fast: bool,
    /// Shares of the first release lack this and the settings.
    pub labels: Option<PromptLabels>,
    /// What was asked of the command that computed the figures.
    #[serde(default)]
    pub settings: Map<String, Value>,
}

impl About {
    /// For an exact sweep of this task.
    pub fn new(context: &Context, title: String, task: &[Example]) -> Self {
        Self {
            model: context.name(),
            title,
            each: false,
            prompts: task.len(),
            estimate: false,
            fast: false,
            labels: Some(
                context
                    .experiment_labels
                    .get()
                    .cloned()
                    .unwrap_or_else(|| PromptLabels::new(task, context.tokenizer().ok())),
            ),
            settings: context.global.settings.to_json(),
        }
    }

    /// As the note of a share, with all that a page of `merge` says of the experiment.
    pub fn note(mut self, context: &Context, experiment: &Experiment, share: &Path) -> String {
        // The labels may take a run, which a share that is done can spare. If that run fails, the
        // share's own will too, and its refusal is the one that names enough memory.
        if !share.exists() {
            let labels = PromptLabels::of_experiment(experiment, context.tokenizer().ok());
            self.labels = labels.ok().or(self.labels);
        }
        json!(self).to_string()
    }
}

pub fn report(
    context: &Context,
    sweep: &Sweep,
    about: &About,
    seconds: Option<f64>,
    top: Option<&TopCells>,
) -> Result<()> {
    let measured = &sweep.measurements;
    output::check_finite(measured)?;
    let report = SweepReport::new(sweep, &about.title).top(top);
    let report = about.labels.as_ref().map_or(report, |labels| report.prompts(labels));

    let figures = report.figures()?;
    let mut json = json!({
        "baseline": measured.baseline.mean,
        "baseline_error": measured.baseline.error,
        "estimate": about.estimate,
        "seconds": seconds,
        "rows": measured.work.rows,
        "prompts": about.prompts,
    });
    for key in ["metric", "error", "effect_error", "measured"] {
        if let Some(values) = figures.nested(key) {
            json[key] = values;
        }
    }
    if !measured.baseline.per_prompt.is_empty() {
        let metric = report.figures_by_prompt()?.nested("metric");
        json["per_prompt"] = json!({"baseline": measured.baseline.per_prompt, "metric": metric});
    }
    if let Some(top) = top {
        json["top"] = json!({
            "ranking": top.ranking.iter().map(|&cell| indices(&sweep.shape, cell)).collect::<Vec<_>>(),
            "sampled": top.sampled,
            "surprises": top.surprises,
            "miss_bound": top.miss_bound(),
        });
    }
    if about.fast {
        json["fast_shares"] = true.into();
    }

    output::report_on(about.model.clone(), context, json, |view| {
        view.sweep(&report)?;
        if about.fast {
            view.text("The shares were computed under --fast, and each was checked on a sample of its own.");
        }
        let isa = context.isa();
        let time = seconds.map(|seconds| format!(", {seconds:.2} s on {isa}")).unwrap_or_default();
        view.text(format!(
            "{} cells, {} rows recomputed{time}",
            measured.cells.len(),
            measured.work.rows
        ));
        Ok(())
    })
}

/// A cell's index on each axis.
fn indices(shape: &[usize], cell: usize) -> Vec<usize> {
    let index = |axis: usize| cell / shape[axis + 1..].iter().product::<usize>() % shape[axis];
    (0..shape.len()).map(index).collect()
}
