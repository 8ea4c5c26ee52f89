//! What `discover --mib` and `judge --mib` share: the benchmark's result.

use std::sync::Arc;

use super::circuit_view::add_means;
use crate::{
    analysis::circuit::{Benchmark, Ranking},
    methods::prelude::*,
};

/// The parameters that are about one circuit, of which the benchmark has many.
pub const OF_ONE_CIRCUIT: &[&str] = &["out", "dot", "members", "draws", "show_edges", "per_prompt"];

/// Puts the figures into an outcome, with the scores as its file and its product. `prompts` says
/// which were measured.
pub fn fill(
    outcome: &mut Outcome,
    ranking: Ranking,
    found: &Benchmark,
    prompts: &str,
) -> Result<()> {
    let Benchmark { cpr, cmd, baseline, empty, curve } = found;
    outcome.set_all(found);
    outcome.view.text(format!(
        "CPR {cpr:.3} (higher is better) and CMD {cmd:.3} (lower is better), on {prompts}.\n\
         They compare with MIB's published figures only if these are its own prompts.\n\
         Faithfulness is 1 at the model's {baseline}, and 0 at {empty} with every edge patched.\n\
         CMD is of the edges whose scores are largest in size, and CPR of the `signed` curve, which takes the highest."
    ));
    let with_values = |figures: Figures| {
        let figures =
            add_means(figures, "faithfulness", curve.iter().map(|it| Some(it.faithfulness)))?;
        add_means(figures, "signed", curve.iter().map(|it| Some(it.signed)))
    };
    let figures = Figures::new().axis("size", curve.iter().map(|it| it.size));
    let figures = with_values(figures.label("share", curve.iter().map(|it| it.share))?)?;
    // The sizes span three powers of ten, so they are drawn as evenly spaced names.
    let spaced = Figures::new().axis("edges", curve.iter().map(|it| it.size.to_string()));
    outcome.view.lines(
        "Faithfulness against size",
        &with_values(spaced)?,
        &["faithfulness", "signed"],
    )?;
    outcome.view.add_figures(figures);

    let ranking = Arc::new(ranking);
    let [for_names, for_scores, for_file] = [(); 3].map(|()| ranking.clone());
    outcome.offer("members", move || {
        Field::json(Vec::from_iter(for_names.by_size().members().map(|it| it.0)))
    });
    outcome.offer("scores", move || {
        Field::json(Vec::from_iter(for_scores.by_size().members().map(|it| it.1)))
    });
    outcome.saves("eap", move |path| for_file.save(path));
    outcome.keep(ranking);
    Ok(())
}
