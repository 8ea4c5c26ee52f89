//! What a head, neuron or feature does, in tokens: as JSON, and in a view.

use crate::{
    analysis::{Extremes, Triggers},
    methods::prelude::*,
};

pub fn json(tokenizer: Option<&Tokenizer>, ranked: &[(u32, f32)]) -> Vec<Value> {
    let entry = |&(id, logit): &(u32, f32)| {
        // A `Value` would print every digit of the widened number, unlike `logits --all`.
        let short = logit.to_string().parse::<f64>().ok();
        json!({"id": id, "token": text_if_any(tokenizer, id), "logit": short})
    };
    ranked.iter().map(entry).collect()
}

/// [`json`], for the logits of a prediction. Less `log_sum`, each is a log probability.
pub fn with_probabilities(
    tokenizer: Option<&Tokenizer>,
    ranked: &[(u32, f32)],
    log_sum: f64,
) -> Vec<Value> {
    let mut entries = json(tokenizer, ranked);
    for (entry, &(_, logit)) in entries.iter_mut().zip(ranked) {
        entry["probability"] = (f64::from(logit) - log_sum).exp().into();
    }
    entries
}

pub fn extremes_json(
    tokenizer: Option<&Tokenizer>,
    Extremes { top, bottom, .. }: &Extremes,
) -> Value {
    json!({"top": json(tokenizer, top), "bottom": json(tokenizer, bottom)})
}

pub fn triggers_json(tokenizer: Option<&Tokenizer>, found: &Triggers) -> Value {
    let contexts = found.contexts.iter().map(|own| {
        let text = texts_if_any(tokenizer, &own.tokens);
        json!({"tokens": own.tokens, "text": text, "values": own.values, "peak": own.peak})
    });
    json!({"positions": found.positions, "contexts": contexts.collect::<Vec<_>>(), "histogram": found.histogram()})
}

/// Lists the highest and the lowest tokens side by side, and adds them to the figures. `of` tells them
/// from others there: it has axes of one tick, such as a `layer` and a `head`, or none.
pub fn show_extremes(
    view: &mut View,
    title: impl AsRef<str>,
    of: &Figures,
    extremes: &Extremes,
    tokenizer: Option<&Tokenizer>,
) -> Result<()> {
    let both = [("top", &extremes.top), ("bottom", &extremes.bottom)];
    let count = extremes.top.len().min(extremes.bottom.len());
    let ranked = || both.iter().flat_map(|(_, ranked)| &ranked[..count]);
    let figures = (of.clone().axis("end", both.map(|(end, _)| end)).axis("rank", 1..=count))
        .tokens("", ranked().map(|&(id, _)| id), tokenizer)?
        .value("logit", ranked().map(|&(_, logit)| logit))?;

    let cells = |&(id, logit): &(u32, f32)| [format!("{logit:+.3}"), quoted(tokenizer, id)];
    let pairs = extremes.top.iter().zip(&extremes.bottom);
    let rows = pairs.map(|(high, low)| [cells(high), cells(low)].concat());
    view.table_of(&figures, title, ["", "highest", "", "lowest"], rows);
    view.add_figures(figures);
    Ok(())
}

/// Shows the contexts that most excite the neuron or feature `name`, and a histogram of its
/// activations. The contexts join the figures, under `of` as in [`show_extremes`].
pub fn show_triggers(
    view: &mut View,
    name: &str,
    of: &Figures,
    triggers: &Triggers,
    tokenizer: Option<&Tokenizer>,
) -> Result<()> {
    let mut contexts = Vec::new();
    for (index, context) in triggers.contexts.iter().enumerate() {
        let figures =
            (of.clone().axis("context", [index]).axis("position", 0..context.tokens.len()))
                .value("id", context.tokens.iter().copied())?
                .value("token", context.tokens.iter().map(|&id| piece_of(tokenizer, id)))?
                .value("activation", context.values.iter().copied())?;
        view.add_figures(figures.clone());
        contexts.push((figures, context.peak));
    }
    view.contexts(format!("What triggers {name}"), contexts, "activation")?;
    show_histogram(view, triggers)
}

fn show_histogram(view: &mut View, triggers: &Triggers) -> Result<()> {
    // The faintest activations would fill the chart with nearly empty bins.
    const STRONGEST_BINS: usize = 23;
    let mut bins = triggers.histogram();
    let active: u64 = bins.iter().map(|&(_, count)| count).sum();
    let faint = bins.drain(..bins.len().saturating_sub(STRONGEST_BINS));
    let faint: u64 = faint.map(|(_, count)| count).sum();
    bins.splice(..0, (faint > 0).then_some((0.0, faint)));
    let figures = Figures::new()
        .axis("activation from", bins.iter().map(|&(start, _)| start))
        .value("positions", bins.iter().map(|&(_, count)| count))?;
    let title = format!(
        "It is above zero at {active} of {} positions; four bins make a doubling",
        triggers.positions
    );
    view.bars(title, &figures, "positions")
}
