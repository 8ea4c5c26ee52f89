//! `sae sweep`: each of some features, changed in turn.

use super::SaeChoice;
use crate::{
    Figure, Source,
    analysis::{largest_effects, sae::Change},
    limits,
    methods::prelude::*,
};

method! {
    /// Ablate, patch or scale features, and measure the effects.
    ///
    /// It gives the `features`, the `metric` with each changed and with all changed `together`, the
    /// `baseline`, the metric with the autoencoder only `spliced` in, and any `estimates` of all features.
    #[command("sae sweep", Representations, takes(FOR_EXPERIMENT), example("--sae sae --task @ioi --with corrupt"))]
    pub struct SaeSweepRequest {
        sae: SaeChoice,
        measuring: Measuring,
        /// The features to change, each in turn and then all together [default: those with the largest estimates]
        #[flag(value("7,12"), commas(), excludes(&["top", "steps"]))]
        features: Vec<usize>,
        /// Without --features: every feature's effect is estimated, and this many are measured
        #[flag(value("K"))]
        top: usize = 10,
        /// Steps of integrated gradients in those estimates
        #[flag(within(1..=limits::STEPS))]
        steps: usize = 1,
        /// Multiply the features by this, in place of replacing them
        #[flag(needs(&["features"]), excludes(&["with"]))]
        scale: Option<f32>,
        /// The positions: all, last, or a list of positions and marks
        at: At = At::All,
        /// Leave the error term out, so that the site holds only the reconstruction
        drop_error: bool,
    }
}

fn run(workspace: &Workspace, request: &SaeSweepRequest) -> Result<Outcome> {
    let SaeSweepRequest { measuring, at, .. } = request;
    let (sae, workspace, _room) = request.sae.on_model(workspace)?;
    let splice = sae.splice(workspace.weights()?)?;
    let (source, change) = match request.scale {
        Some(scale) => (Source::Zero, Change::Scale(scale)),
        None => (measuring.source(), Change::Source),
    };
    let measured = workspace.experiment(measuring, source, |experiment| {
        let estimated = request
            .features
            .is_empty()
            .then(|| splice.estimate(experiment, at, request.steps))
            .transpose()?;
        let features = estimated
            .as_ref()
            .map_or_else(|| request.features.clone(), |all| largest_effects(all, request.top));
        let sweep =
            splice.keep_error(!request.drop_error).sweep(experiment, &features, change, at)?;
        Ok((
            estimated.map(|all| all.cells.iter().map(|cell| cell.mean).collect::<Vec<_>>()),
            features,
            sweep,
        ))
    })?;
    let (estimates, features, sweep) = &measured.found;
    workspace.check_finite(
        &sweep.baseline,
        [&sweep.spliced, &sweep.together].into_iter().chain(&sweep.each),
    )?;

    let (baseline, spliced) = (sweep.baseline.mean, sweep.spliced.mean);
    let estimate = |&feature: &usize| Some(estimates.as_ref()?[feature] - baseline);
    let figures = (Figures::new().axis("feature", features.iter().copied()))
        .means(["metric", "error"], sweep.each.iter())?
        .value("effect", sweep.each.iter().map(|cell| cell.mean - spliced))?
        .value("estimate", features.iter().map(estimate))?;
    let mut outcome = measured.outcome();
    outcome.set_values(&figures, &["metric", "error"]);
    outcome.set_all(json!({
        "baseline": baseline,
        "baseline_error": sweep.baseline.error,
        "spliced": spliced,
        "together": sweep.together.mean,
        "together_error": sweep.together.error,
        "features": features,
        "estimates": estimates,
    }));
    if measuring.per_prompt {
        let each: Vec<_> = sweep.each.iter().map(|cell| &cell.per_prompt).collect();
        outcome.set("per_prompt", json!({"baseline": sweep.baseline.per_prompt, "metric": each}));
    }

    outcome
        .view
        .text(format!("Baseline {baseline:.4}, and {spliced:.4} with the autoencoder spliced in"));
    let effect = |figure: &Figure| format!("{:+.4}", figure.mean - spliced);
    let rows = features.iter().zip(&sweep.each).map(|(feature, figure)| {
        [
            feature.to_string(),
            effect(figure),
            estimate(feature).map(|change| format!("{change:+.4}")).unwrap_or_default(),
        ]
    });
    let together = ["together".into(), effect(&sweep.together), String::new()];
    let columns = ["feature", "exact", if estimates.is_some() { "estimate" } else { "" }];
    outcome.view.table(format!("Change in {}", measuring.metric), columns, rows.chain([together]));
    outcome.view.add_figures(figures);
    Ok(outcome)
}
