//! `verify`: the engine, or another implementation, against the plain model.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use residuum::{
    reference::{Check, Dump, Precision, verify, verify_against},
    report::Figures,
};
use serde_json::json;

use crate::{args::Prompt, context::Context, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    prompt: Prompt,
    /// Check this safetensors file of activations, in place of the engine
    #[arg(long, value_name = "DUMP")]
    against: Option<PathBuf>,
    /// The precision that the dump was computed in
    #[arg(long, value_name = "f32|f16|bf16", default_value_t, requires = "against")]
    precision: Precision,
}

pub fn run(context: &Context, args: &Args) -> Result<ExitCode> {
    let (tokens, model) = (context.prompt(&args.prompt)?, context.model()?);
    let report = match &args.against {
        Some(path) => {
            let dump = Dump::read(model, &tokens, path)?;
            dump.warnings().iter().for_each(|warning| output::warning(warning));
            verify_against(&dump, args.precision)?
        }
        None => verify(model, &tokens)?,
    };
    let verdict = |check: &Check| format!("{:?}", check.verdict).to_lowercase();
    let row = |check: &Check| {
        json!({
            "site": check.name(), "verdict": verdict(check), "scale": check.scale,
            "error": check.error, "own_error": check.own_error, "allowance": check.allowance,
            "position": check.position,
        })
    };
    let json = json!({
        "ok": report.ok(),
        "tokens": tokens,
        "str_tokens": super::ranked::texts(context, &tokens),
        "max_logit_error": report.logit_error(),
        "max_residual_error": report.residual_error,
        "first_divergence": report.first_divergence().map(Check::name),
        "sites": report.checks.iter().map(row).collect::<Vec<_>>(),
    });
    let written = output::report(context, json, |view| {
        let row = |check: &Check| {
            let figures = [check.scale, check.error, check.own_error, check.allowance];
            let [scale, error, own, allowance] = figures.map(|figure| format!("{figure:.1e}"));
            [check.name(), scale, error, own, allowance, verdict(check)]
        };
        let columns = ["site", "scale", "error", "own error", "allowance", ""];
        let checks = || report.checks.iter();
        let figures = (Figures::new().axis("site", checks().map(Check::name)))
            .value("scale", checks().map(|check| check.scale))?
            .value("error", checks().map(|check| check.error))?
            .value("own_error", checks().map(|check| check.own_error))?
            .value("allowance", checks().map(|check| check.allowance))?
            .value("verdict", checks().map(verdict))?;
        view.table_of(&figures, "", columns, checks().map(row));
        view.add_figures(figures);
        let residual = if args.against.is_some() { "residual stream" } else { "residual sum" };
        let errors = [("logits", report.logit_error()), (residual, report.residual_error)];
        let lines = errors.into_iter().filter_map(|(what, error)| {
            Some(format!("Largest error of the {what}: {:.1e}\n", error?))
        });
        view.text(lines.chain([report.to_string()]).collect::<String>());
        Ok(())
    });
    // A reader that stops early must not turn a failure into a success.
    match written {
        Err(error) if !output::is_closed_pipe(&error) => Err(error),
        _ => Ok(ExitCode::from(u8::from(!report.ok()))),
    }
}
