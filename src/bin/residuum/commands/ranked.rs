//! Ranked tokens and triggering contexts, as JSON and as sections.

use residuum::{
    analysis::{Extremes, Triggers},
    text::printable,
};
use serde_json::{Value, json};

use crate::{
    context::Context,
    view::{Chart, Section, Stretch, View},
};

pub fn json(context: &Context, ranked: &[(u32, f32)]) -> Vec<Value> {
    let entry = |&(id, logit): &(u32, f32)| {
        // A `Value` would print every digit of the widened number, unlike `logits --all`.
        let short = logit.to_string().parse::<f64>().ok();
        json!({"id": id, "token": context.token(id), "logit": short})
    };
    ranked.iter().map(entry).collect()
}

pub fn extremes_json(context: &Context, Extremes { top, bottom, .. }: &Extremes) -> Value {
    json!({"top": json(context, top), "bottom": json(context, bottom)})
}

pub fn extremes(view: &mut View, context: &Context, title: impl Into<String>, found: &Extremes) {
    let row = |(high, low): (&(u32, f32), &(u32, f32))| {
        [
            format!("{:+.3}", high.1),
            context.label(high.0),
            format!("{:+.3}", low.1),
            context.label(low.0),
        ]
    };
    view.table(title, ["", "highest", "", "lowest"], found.top.iter().zip(&found.bottom).map(row));
}

/// Tokens as running text.
pub fn pieces(context: &Context, ids: &[u32]) -> Vec<String> {
    let piece =
        |&id: &u32| context.token(id).map_or_else(|| format!(" #{id}"), |text| printable(&text));
    ids.iter().map(piece).collect()
}

pub fn triggers_json(context: &Context, found: &Triggers) -> Value {
    let contexts = found.contexts.iter().map(|own| {
        let text: Vec<_> = own.tokens.iter().map(|&id| context.token(id)).collect();
        json!({"tokens": own.tokens, "text": text, "values": own.values, "peak": own.peak})
    });
    json!({"positions": found.positions, "contexts": contexts.collect::<Vec<_>>(), "histogram": found.histogram()})
}

pub fn triggers(view: &mut View, context: &Context, name: &str, found: &Triggers) {
    let contexts = found.contexts.iter().map(|own| Stretch {
        tokens: pieces(context, &own.tokens),
        values: own.values.clone(),
        peak: own.peak,
    });
    view.add(Section::Contexts {
        title: format!("What triggers {name}"),
        contexts: contexts.collect(),
    });
    // The faintest activations would fill the chart with nearly empty bins.
    let mut bins = found.histogram();
    let active: u64 = bins.iter().map(|bin| bin.1).sum();
    let faint: u64 = bins.drain(..bins.len().saturating_sub(23)).map(|bin| bin.1).sum();
    bins.splice(..0, (faint > 0).then_some((0.0, faint)));
    view.add(Section::Chart(Chart {
        title: format!(
            "It is above zero at {active} of {} positions; four bins make a doubling",
            found.positions
        ),
        axis: ("activation from", bins.iter().map(|bin| bin.0.into()).collect()),
        series: vec![("positions", bins.iter().map(|bin| bin.1 as f64).collect())],
        bars: true,
    }));
}
