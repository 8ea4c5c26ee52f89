//! The logit lens: its likeliest tokens, or one token that is tracked.

use crate::{
    Example,
    analysis::{Prediction, Tracked},
    methods::prelude::*,
    report::PromptLabels,
};

/// A map of the likeliest token at each position, and a list of the last position's.
pub fn show_predictions(
    view: &mut View,
    layers: &[usize],
    predictions: &[Vec<Prediction>],
    tokens: &[u32],
    tokenizer: Option<&Tokenizer>,
) -> Result<()> {
    let all = || predictions.iter().flatten();
    let figures = (Figures::new().axis("layer", layers.iter().copied()))
        .axis("position", 0..tokens.len())
        .label("token", texts_of(tokenizer, tokens))?
        .value("likeliest_id", all().map(|own| own.top[0].0))?
        .value("likeliest_token", all().map(|own| text_of(tokenizer, own.top[0].0)))?
        .value("probability", all().map(|own| own.probability(own.top[0].1)))?;
    let title = "The likeliest next token after each layer";
    view.labelled_map(title, &figures, "probability", "likeliest_token")?;
    view.add_figures(figures);

    let row = |(layer, prediction): (&usize, &Prediction)| {
        let entry = |&(id, logit): &(u32, f32)| {
            format!("{} {:.3}", quoted(tokenizer, id), prediction.probability(logit))
        };
        [layer.to_string(), prediction.top.iter().map(entry).collect::<Vec<_>>().join("  ")]
    };
    let rows = layers.iter().zip(predictions.iter().filter_map(|layer| layer.last())).map(row);
    view.table("At the last position", ["layer", "tokens and probabilities"], rows);
    Ok(())
}

/// Maps of the rank and the probability. It gives the figures behind them.
pub fn show_tracked(
    view: &mut View,
    layers: &[usize],
    tracked: &Tracked,
    token: Option<u32>,
    task: &[Example],
    tokenizer: Option<&Tokenizer>,
) -> Result<Figures> {
    let grid = Figures::new().axis("layer", layers.iter().copied()).along(&tracked.positions);
    let grid = grid.label_positions(&PromptLabels::new(task, tokenizer))?;
    let ranks = tracked.rank.iter().flatten();
    let figures = grid.clone().means(["rank", "rank_error"], ranks.clone())?;
    let names = ["probability", "probability_error"];
    let figures = figures.means(names, tracked.probability.iter().flatten())?;

    let name = token.map_or_else(|| "the answer".into(), |id| quoted(tokenizer, id));
    let mean = if task.len() > 1 { "mean " } else { "" };
    // Ranks span four powers of ten, and the best should stand out, so the colour is the reciprocal.
    let shaded = (grid.value("reciprocal_rank", ranks.clone().map(|rank| rank.mean.recip()))?)
        .value("rank", ranks.map(|rank| rank.mean.round() as u64))?;
    let title = format!("The {mean}rank of {name} after each layer");
    view.labelled_map(title, &shaded, "reciprocal_rank", "rank")?;
    view.heat_map(format!("Its {mean}probability"), &figures, "probability")?;
    Ok(figures)
}
