//! Attention weights as numbers.

use super::{
    Progress,
    prompts::{RunningMean, covering, positions_in_each, runs, texts},
};
use crate::{Activations, At, Example, Figure, Logits, Model, Result, Run, SiteKind};

/// Some heads' attention weights on one prompt. See [`attention_patterns`].
///
/// ```
/// use residuum::{Example, analysis::attention_patterns};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let found = attention_patterns(&model, &Example::new([5, 17, 42]), &[(1, 3)])?;
/// // The first token has nothing else to attend to.
/// assert_eq!(found.weights[0][0], [1.0, 0.0, 0.0]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Patterns {
    /// The prompt.
    pub tokens: Vec<u32>,
    /// Each head, as a layer and an index in it.
    pub heads: Vec<(usize, usize)>,
    /// For each of those heads, a row for each query with a weight for each key.
    pub weights: Vec<Activations>,
}

/// The weights of some heads, each a layer and an index in it, on an example's clean prompt.
///
/// # Errors
/// If the prompt does not fit the model, or there is no such head.
pub fn attention_patterns(
    model: &Model,
    example: &Example,
    heads: &[(usize, usize)],
) -> Result<Patterns> {
    model.check_tokens(&example.clean)?;
    let mut layers = Vec::new();
    for &(layer, head) in heads {
        model.check_head(SiteKind::Pattern.at(layer), head)?;
        layers.push(layer);
    }
    layers.sort_unstable();
    layers.dedup();
    let sites = layers.iter().map(|&layer| SiteKind::Pattern.at(layer));
    let len = example.clean.len();
    // The pass is refused if it does not fit beside the chosen heads' copies.
    let _copies = model.count_memory(heads.len() * len * len * size_of::<f32>());
    let output = model.run(Run::of(example).read_all(sites).logits(Logits::None))?;

    let of_head = |&(layer, head): &(usize, usize)| {
        let table = &output.reads()[layers.partition_point(|&earlier| earlier < layer)];
        let weights = table.rows().flat_map(|row| &row[head * len..][..len]);
        Activations::new(weights.copied().collect(), len)
    };
    let weights = heads.iter().map(of_head).collect::<Result<_>>()?;
    Ok(Patterns { tokens: example.clean.clone(), heads: heads.into(), weights })
}

/// How much each head attends from some positions to others. See [`attention_between`].
///
/// ```
/// use residuum::{At, Example, analysis::attention_between};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let task = [Example::new([5, 17, 42])];
/// let found = attention_between(&model, &task, &At::last(), &At::All, &|_, _| ())?;
/// assert!((found.heads[1][3].mean - 1.0).abs() < 1e-6);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttentionShares {
    /// By layer and then head, the mean over the prompts.
    pub heads: Vec<Vec<Figure>>,
}

/// For each head, the weight that the queries `from` give to the keys `to`. It is summed over the
/// keys, and averaged over the queries and then over the prompts.
///
/// # Errors
/// If the task is empty, a prompt does not fit the model or has none of those positions, or the
/// keys always come after the queries.
pub fn attention_between(
    model: &Model,
    task: &[Example],
    from: &At,
    to: &At,
    progress: Progress,
) -> Result<AttentionShares> {
    let texts = texts(model, task, &[from, to])?;
    let queries = positions_in_each(task, &texts, from)?;
    let keys = positions_in_each(task, &texts, to)?;
    let after =
        texts.iter().zip(task).map(|(text, example)| text.len() - example.clean.len()).max();
    from.check_sees(to, task, |_| after.unwrap_or(0))?;
    let dims = model.dims();
    let mut lacking = RunningMean::default();
    lacking.add(f64::NAN);
    let mut means = vec![vec![lacking; dims.heads]; dims.layers];
    for (layer, head) in super::heads::with_patterns(model) {
        means[layer][head] = RunningMean::default();
    }
    let runs = runs(task, &texts).zip(&queries).map(|(run, queries)| {
        model
            .sites_of(SiteKind::Pattern)
            .fold(run, |run, site| run.read_at(site, covering(queries)))
    });
    model.run_each(runs, |prompt, output| {
        let (queries, keys) = (&queries[prompt], &keys[prompt]);
        let len = texts[prompt].len();
        for (site, table) in model.sites_of(SiteKind::Pattern).zip(output.reads()) {
            let own = means[site.layer().unwrap_or(0)].iter_mut().take(table.width() / len);
            for (head, mean) in own.enumerate() {
                let rows = queries.iter().map(|query| &table[query - queries[0]][head * len..]);
                let weights = rows.flat_map(|row| keys.iter().map(|&key| f64::from(row[key])));
                mean.add(weights.sum::<f64>() / queries.len() as f64);
            }
        }
        progress(prompt as u64 + 1, task.len() as u64);
        Ok(())
    })?;
    let figures = |layer: &Vec<RunningMean>| layer.iter().map(RunningMean::figure).collect();
    Ok(AttentionShares { heads: means.iter().map(figures).collect() })
}
