//! A sweep's result, for `sweep`, `paths` and `merge`.

use crate::{
    Sweep,
    methods::prelude::*,
    report::{PromptLabels, SweepReport},
};

/// What labels a sweep's positions. Without a page, the prompts alone will do.
pub fn labels<T>(workspace: &Workspace, measured: &Measured<T>) -> PromptLabels {
    measured
        .labels
        .clone()
        .unwrap_or_else(|| PromptLabels::new(&measured.task, workspace.tokenizer().ok()))
}

/// Puts a sweep into an outcome, as its report shows it.
pub fn fill(
    outcome: &mut Outcome,
    workspace: &Workspace,
    report: &SweepReport,
    prompts: usize,
) -> Result<()> {
    let measured = &report.sweep().measurements;
    workspace.check_finite(&measured.baseline, &measured.cells)?;
    outcome.set_all(json!({
        "baseline": measured.baseline.mean,
        "baseline_error": measured.baseline.error,
        "estimate": false,
        "rows": measured.work.rows,
        "prompts": prompts,
    }));
    outcome.set_values(&report.figures()?, &["metric", "error", "effect_error", "measured"]);
    if !measured.baseline.per_prompt.is_empty() {
        let metric = report.figures_by_prompt()?.nested("metric");
        outcome
            .set("per_prompt", json!({"baseline": measured.baseline.per_prompt, "metric": metric}));
    }
    outcome.view.sweep(report)
}

/// The line that ends a sweep's view.
pub fn show_work(view: &mut View, workspace: &Workspace, sweep: &Sweep, seconds: Option<f64>) {
    let measured = &sweep.measurements;
    let time = seconds
        .map(|seconds| format!(", {seconds:.2} s on {}", workspace.isa()))
        .unwrap_or_default();
    view.text(format!(
        "{} cells, {} rows recomputed{time}",
        measured.cells.len(),
        measured.work.rows
    ));
}
