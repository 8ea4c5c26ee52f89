//! `verify`: the engine, or another implementation, against the plain model.

use super::prelude::*;
use crate::reference::{Check, Dump, Precision, verify, verify_against};

method! {
    /// Check the engine, or another implementation, against a plain f64 model.
    ///
    /// It gives whether all is `ok`, the `first_divergence`, the `max_logit_error` and the
    /// `max_residual_error`, and the figures and the verdict of each of the `sites`.
    #[command(
        "verify", Tools, takes(&[WEIGHTS, START, CHAT]), one_of(OnePrompt::NAMES),
        example("--prompt 'Hello, world' --against dump.safetensors"),
    )]
    pub struct VerifyRequest {
        prompt: OnePrompt,
        /// Check this safetensors file of activations, in place of the engine
        #[flag(value("DUMP"))]
        against: Option<InputFile>,
        /// The precision that the dump was computed in
        #[flag(value("f32|f16|bf16"), needs(&["against"]))]
        precision: Precision = Precision::F32,
    }
}

fn run(workspace: &Workspace, request: &VerifyRequest) -> Result<Outcome> {
    let prompt = workspace.prompt(&request.prompt)?;
    let (model, tokens) = (&prompt.model, &prompt.examples[0].clean);
    let report = match &request.against {
        Some(path) => {
            let dump = Dump::read(model, tokens, path)?;
            workspace.warn(dump.warnings());
            verify_against(&dump, request.precision)?
        }
        None => verify(model, tokens)?,
    };

    let checks = || report.checks.iter();
    let verdict = |check: &Check| format!("{:?}", check.verdict).to_lowercase();
    let entry = |check: &Check| {
        json!({
            "site": check.name(),
            "verdict": verdict(check),
            "scale": check.scale,
            "error": check.error,
            "own_error": check.own_error,
            "allowance": check.allowance,
            "position": check.position,
        })
    };
    let mut outcome = prompt.outcome();
    outcome.status = u8::from(!report.ok());
    outcome.set_tokens(tokens, workspace.tokenizer().ok());
    outcome.set_all(json!({
        "ok": report.ok(),
        "max_logit_error": report.logit_error(),
        "max_residual_error": report.residual_error,
        "first_divergence": report.first_divergence().map(Check::name),
        "sites": checks().map(entry).collect::<Vec<_>>(),
    }));

    let row = |check: &Check| {
        let figures = [check.scale, check.error, check.own_error, check.allowance];
        let [scale, error, own, allowance] = figures.map(|figure| format!("{figure:.1e}"));
        [check.name(), scale, error, own, allowance, verdict(check)]
    };
    let figures = (Figures::new().axis("site", checks().map(Check::name)))
        .value("scale", checks().map(|check| check.scale))?
        .value("error", checks().map(|check| check.error))?
        .value("own_error", checks().map(|check| check.own_error))?
        .value("allowance", checks().map(|check| check.allowance))?
        .value("verdict", checks().map(verdict))?;
    outcome.view.table_of(
        &figures,
        "",
        ["site", "scale", "error", "own error", "allowance", ""],
        checks().map(row),
    );
    outcome.view.add_figures(figures);

    let residual = if request.against.is_some() { "residual stream" } else { "residual sum" };
    let errors = [("logits", report.logit_error()), (residual, report.residual_error)];
    let lines = errors
        .into_iter()
        .filter_map(|(what, error)| Some(format!("Largest error of the {what}: {:.1e}\n", error?)));
    outcome.view.text(lines.chain([report.to_string()]).collect::<String>());
    Ok(outcome)
}
