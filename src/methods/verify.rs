//! `verify`: the engine, or another implementation, against the plain model.

use super::prelude::*;
use crate::{
    Indices,
    reference::{Check, Dump, Precision, Verdict, verify_against, verify_own},
};

method! {
    /// Check the engine, or another implementation, against a plain f64 model.
    ///
    /// It gives the `verdict`, the `first_divergence` and its likely `causes`, the `resolution`,
    /// and the figures and the verdict of each of the `sites`.
    #[command(
        "verify", Tools, takes(&[WEIGHTS, START, CHAT]), one_of(OnePrompt::NAMES),
        example("--prompt 'Hello, world' --against dump.safetensors"),
    )]
    pub struct VerifyRequest {
        prompt: OnePrompt,
        /// Check this safetensors file of activations, or a folder from transformers' debugger, in place of the engine
        #[flag(kind(ValueKind::FileOrFolder), value("DUMP"))]
        against: Option<InputFile>,
        /// What the dump was computed in: f32, f16 or bf16, or parts as in products=bf16,cache=f16,stream=f32 [default: the dump's own]
        #[flag(needs(&["against"]))]
        precision: Option<Precision>,
        /// Check only these layers
        layers: Option<Indices>,
        /// Check only these positions: all, last, or a list of positions and ranges
        at: At = At::All,
    }
}

fn run(workspace: &Workspace, request: &VerifyRequest) -> Result<Outcome> {
    let prompt = workspace.prompt(&request.prompt)?;
    let (model, tokens) = (&prompt.model, &prompt.examples[0].clean);
    let mut dump = match &request.against {
        Some(path) => Dump::read(model, tokens, path)?,
        None => Dump::new(model, tokens)?,
    };
    workspace.warn(dump.warnings());
    if let Some(layers) = &request.layers {
        dump.check_only_layers(&layers.among(model.dims().layers, "layer")?)?;
    }
    dump.check_only_positions(&request.at.positions(&prompt.examples[0], tokens.len())?)?;
    let report = match &request.against {
        Some(_) => verify_against(&dump, request.precision.unwrap_or_else(|| dump.precision()))?,
        None => verify_own(dump)?,
    };

    let checks = || report.checks.iter();
    let verdict = |check: &Check| check.verdict.to_string();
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
    outcome.status = match report.verdict() {
        Verdict::Sound => 0,
        Verdict::Inconclusive => 3,
        _ => 1,
    };
    let fault = report.fault.as_ref();
    outcome.set_tokens(tokens, workspace.tokenizer().ok());
    outcome.set_all(json!({
        "ok": report.ok(),
        "verdict": report.verdict().to_string(),
        "precision": report.precision.to_string(),
        "resolution": report.resolution,
        "to_add": report.to_add,
        "causes": fault.map_or(&[][..], |fault| &fault.causes),
        "fault": fault.map(|fault| json!({
            "operations": fault.operations,
            "position": fault.position,
            "heads": fault.heads,
            "layers": fault.layers,
        })),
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
