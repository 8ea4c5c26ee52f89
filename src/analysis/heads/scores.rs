//! Classes of heads, by where they attend.

use super::table;
use crate::{
    Dims, Error, Example, Figure, Keep, Logits, Model, Result, Run, SiteKind, Trace,
    error::ensure,
    random::Random,
    reference::{self, Table},
};

/// Past this, rounding an attention score to `f32` can move its weight in the fourth decimal.
const LARGE_SCORE: f32 = 512.0;

/// Mean attention to some kinds of key, over the queries that have such a key. It is NaN if none has.
///
/// ```
/// use residuum::analysis::heads;
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let scores = heads::scores(&model, &heads::repeated_tokens(&model, 10, 0)?)?;
/// assert!((0.0..=1.0).contains(&scores.induction[1][2]));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct HeadScores {
    /// To the position before.
    pub previous_token: Vec<Vec<f64>>,
    /// To earlier copies of the query's token.
    pub duplicate_token: Vec<Vec<f64>>,
    /// To the tokens after those copies.
    pub induction: Vec<Vec<f64>>,
    /// To the key at `offset`. The first position, where idle heads rest, does not count.
    pub positional: Vec<Vec<f64>>,
    /// The distance back, up to a quarter of the prompt, that gets the most attention.
    pub offset: Vec<Vec<usize>>,
}

/// `count` different tokens, drawn from the commoner half of the vocabulary, said twice.
///
/// # Errors
/// If they do not fit the vocabulary or the context.
pub fn repeated_tokens(model: &Model, count: usize, seed: u64) -> Result<Vec<u32>> {
    let Dims { vocab, context, .. } = *model.dims();
    // The first ids are single bytes and special tokens.
    let ids = vocab / 50..vocab / 2;
    let most = ids.len().min(context / 2);
    ensure!(
        (1..=most).contains(&count),
        "this model takes from 1 to {most} tokens said twice, not {count}"
    );
    let chosen = Random::new(seed).choose(ids.len(), count);
    Ok(chosen.iter().map(|index| (ids.start + index) as u32).collect::<Vec<_>>().repeat(2))
}

/// Scores every head on one prompt, which should repeat itself.
///
/// # Errors
/// If the prompt does not fit the model, or the attention is not finite.
pub fn scores(model: &Model, tokens: &[u32]) -> Result<HeadScores> {
    model.check_tokens(tokens)?;
    let len = tokens.len();
    // A layer's pattern is held by the pass, as what that reports, and in `f64`.
    let pattern_bytes = (4 * model.dims().heads * size_of::<f32>()).saturating_mul(len * len);
    let least = Keep::streams(model).bytes(model, len) + model.memory_for_pass(len);
    let what = format_args!("scoring the heads on {len} tokens");
    model.check_memory(what, least.saturating_add(pattern_bytes))?;
    let left_for_patterns = model.count_memory(pattern_bytes);
    let trace = model.trace(tokens)?;
    drop(left_for_patterns);
    let mut scores = HeadScores::default();
    // For each query, the earlier positions that hold the same token.
    let copies: Vec<Vec<usize>> = (0..len)
        .map(|query| (0..query).filter(|&key| tokens[key] == tokens[query]).collect())
        .collect();
    for layer in 0..model.dims().layers {
        // A layer at a time, since a long prompt's patterns are large.
        let attending = super::attending(model, layer);
        let pattern = if attending > 0 { pattern_of(model, &trace, layer)? } else { Table::new() };
        if !pattern.iter().flatten().all(|weight| weight.is_finite()) {
            return Err(Error::NotFinite("an attention weight".into()));
        }
        let weight = |head: usize, query: usize, key: usize| {
            if head < attending { pattern[query][head * len + key] } else { f64::NAN }
        };
        // The mean attention to the key `offset` positions back, over the queries from `first` on.
        let at_offset = |head, offset, first| {
            mean((first..len).map(|query| weight(head, query, query - offset)))
        };
        // The mean attention to the keys `step` positions after the copies of a query's token.
        let after_copies = |head, step: usize| {
            let queries = (0..len).filter(|&query| !copies[query].is_empty());
            let total = |query: usize| {
                copies[query].iter().map(|key| weight(head, query, key + step)).sum()
            };
            mean(queries.map(total))
        };
        let heads = 0..model.dims().heads;
        scores.previous_token.push(heads.clone().map(|head| at_offset(head, 1, 1)).collect());
        scores.duplicate_token.push(heads.clone().map(|head| after_copies(head, 0)).collect());
        scores.induction.push(heads.clone().map(|head| after_copies(head, 1)).collect());
        let best = |head| {
            let all = (0..=len / 4).map(|offset| (at_offset(head, offset, offset + 1), offset));
            all.reduce(|best, next| if next.0 > best.0 { next } else { best }).unwrap_or_default()
        };
        let (positional, offset) = heads.map(best).unzip();
        scores.positional.push(positional);
        scores.offset.push(offset);
    }
    Ok(scores)
}

/// A layer's pattern. Where its scores are large, as Pythia's are, it is redone in `f64`.
fn pattern_of(model: &Model, trace: &Trace, layer: usize) -> Result<Table> {
    let read =
        |kind: SiteKind| model.run(Run::resume(trace).read(kind.at(layer)).logits(Logits::None));
    let is_large = |score: &f32| score.is_finite() && score.abs() > LARGE_SCORE;
    // The plain model knows nothing of the model's standing changes.
    if model.changes().is_empty()
        && model.has_site(SiteKind::K.at(layer))
        && read(SiteKind::Scores)?.reads()[0].as_slice().iter().any(is_large)
    {
        return reference::pattern(model, layer, &read(SiteKind::ResidPre)?.reads()[0]);
    }
    let widened = |row: &[f32]| row.iter().copied().map(f64::from).collect();
    Ok(read(SiteKind::Pattern)?.reads()[0].rows().map(widened).collect())
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

/// The attention from each clean prompt's last token to wherever an answer's first token stands in
/// that prompt. A name mover has much of it, and writes toward the answer.
///
/// # Errors
/// If the task is empty, or a prompt does not fit the model.
pub fn answer_attention(model: &Model, task: &[Example]) -> Result<Vec<Vec<Figure>>> {
    ensure!(!task.is_empty(), "the task has no prompts");
    let mut totals = table(model.dims(), |_| Vec::new());
    let runs = task.iter().map(|example| {
        let last = example.clean.len().saturating_sub(1)..example.clean.len();
        let patterns = model.sites_of(SiteKind::Pattern);
        let run = Run::of(example).logits(Logits::None);
        patterns.fold(run, |run, pattern| run.read_at(pattern, last.clone()))
    });
    model.run_each(runs, |index, output| {
        let Example { clean, answers, .. } = &task[index];
        let is_answer = |token: &u32| answers.iter().any(|answer| answer.first() == Some(token));
        for (site, pattern) in model.sites_of(SiteKind::Pattern).zip(output.reads()) {
            let layer = &mut totals[site.layer().unwrap_or(0)];
            for (totals, weights) in layer.iter_mut().zip(pattern.as_slice().chunks(clean.len())) {
                let on_answers = weights.iter().zip(clean).filter(|(_, token)| is_answer(token));
                totals.push(on_answers.map(|(&weight, _)| f64::from(weight)).sum::<f64>());
            }
        }
        Ok(())
    })?;
    let figure = |all: Vec<f64>| Figure::of(if all.is_empty() { vec![f64::NAN] } else { all });
    Ok(totals.into_iter().map(|layer| layer.into_iter().map(figure).collect()).collect())
}
