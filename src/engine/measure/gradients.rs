//! The gradient of a metric.

use super::{
    metric::Metric,
    scorer::{CustomMetric, Scorer},
    scoring::{ScoredRow, map_scored},
};
use crate::{
    Error, Example, Model, Result, Site, SiteKind,
    engine::{
        backward::{Objective, Rule, Seed},
        run::{Activations, Intervention, Keep, Run, Trace},
    },
    error::ensure,
};

/// Rows whose gradients with respect to the logits are in memory together.
const ROWS_AT_A_TIME: usize = 128;

/// A metric's value on a trace, and the seeds from which the backward pass finds its gradient.
///
/// ```
/// use residuum::{Example, Metric, Model, SiteKind, gradients::Rule};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let example = Example::new([5, 17, 42]).answer([8]).foil([9]);
/// let scorer = Metric::LogitDiff.scorers(&model, &example)?.remove(0);
/// let trace = model.trace(&example.clean)?;
/// let start = model.metric_gradients(&[(&trace, &scorer)])?.remove(0);
/// let gradients = model.backward(&trace, start.seeds, &[SiteKind::Z.at(0)], Rule::gradient())?;
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MetricGradient {
    /// The metric.
    pub value: f64,
    /// Its gradient with respect to each row of the final stream that it reads.
    pub seeds: Vec<Seed>,
    /// Each of those rows' share of the metric.
    pub(super) shares: Vec<f64>,
}

/// The result of [`Model::gradients`].
///
/// ```
/// use residuum::{Example, Metric, Model, SiteKind};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let example = Example::new([5, 17, 42]).answer([8]).foil([9]);
/// let gradients = model.gradients(&example, &Metric::LogitDiff, &[], &[SiteKind::Z.at(0)])?;
/// assert_eq!(gradients.tables[0].positions(), 3);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gradients {
    /// The metric.
    pub value: f64,
    /// For each site that was asked for, a row for each position of the prompt, in the site's shape.
    pub tables: Vec<Activations>,
}

impl Model {
    /// For each trace, its scorer's figure and where that figure's gradient starts.
    ///
    /// # Errors
    /// If a trace is another model's or does not fit its scorer, or a metric has no gradient.
    pub fn metric_gradients(&self, scored: &[(&Trace, &Scorer)]) -> Result<Vec<MetricGradient>> {
        let mut rows = Vec::new();
        for (sequence, &(trace, scorer)) in scored.iter().enumerate() {
            ensure!(
                trace.model().shares_weights_with(self),
                "the trace was recorded by another model"
            );
            let tokens = trace.tokens();
            scorer.check(self, tokens)?;
            let stream = trace.activations(SiteKind::Final.at(0))?;
            let row = |&position| ScoredRow {
                sequence,
                scorer,
                tokens,
                position,
                stream: &stream[position],
                unchanged: None,
            };
            rows.extend(scorer.positions.iter().map(row));
        }
        let mut shares = vec![Vec::new(); scored.len()];
        let of_one_kind = rows.chunk_by(|a, b| a.scorer.skips_logits() == b.scorer.skips_logits());
        let at_a_time = self.how_many_fit(self.dims().vocab * size_of::<f32>(), ROWS_AT_A_TIME);
        for rows in of_one_kind.flat_map(|rows| rows.chunks(at_a_time)) {
            for (row, (share, mut gradient)) in rows.iter().zip(self.back_to_normed(rows)?) {
                self.kernels.normalize_back(self.final_norm(), row.stream, &mut gradient);
                let seed = Seed::new(SiteKind::Final.at(0), row.position, gradient);
                shares[row.sequence].push((share, seed));
            }
        }
        let start = |(&(_, scorer), rows): (&(_, &Scorer), Vec<(f64, Seed)>)| {
            let shares: Vec<f64> = rows.iter().map(|(share, ..)| *share).collect();
            let mut seeds = Vec::new();
            for (index, (_, mut seed)) in rows.into_iter().enumerate() {
                let factor = scorer.derivative_of_total(&shares, index) as f32;
                seed.vector.iter_mut().for_each(|value| *value *= factor);
                seeds.push(seed);
            }
            MetricGradient { value: scorer.total(&shares), seeds, shares }
        };
        Ok(scored.iter().zip(shares).map(start).collect())
    }

    /// For each row, its share of the figure, and the gradient of that with respect to the final
    /// norm's output. Either all the rows' scorers skip the logits, or none does.
    fn back_to_normed(&self, rows: &[ScoredRow]) -> Result<Vec<(f64, Vec<f32>)>> {
        let kernels = self.kernels();
        let results = map_scored(self, kernels, rows, |row, values| {
            let mut gradient = row.scorer.gradient(kernels, row.tokens, row.position, values)?;
            if !row.scorer.skips_logits() {
                self.back_through_cap(values, &mut gradient);
            }
            Some((row.scorer.score(kernels, row.tokens, row.position, values), gradient))
        });
        let missing =
            || Error::Input("this metric has no gradient, so it can only be measured".into());
        let mut results = results.into_iter().collect::<Option<Vec<_>>>().ok_or_else(missing)?;
        if !rows[0].scorer.skips_logits() {
            let unembedding = self.unembedding().weights().transposed();
            let normed = kernels.affine(rows.len(), |row| &results[row].1, unembedding, None);
            for ((_, gradient), normed) in results.iter_mut().zip(normed.iter()) {
                *gradient = normed.to_vec();
            }
        }
        Ok(results)
    }

    fn back_through_cap(&self, logits: &[f32], gradient: &mut [f32]) {
        let Some(cap) = self.logit_cap() else { return };
        for (gradient, logit) in gradient.iter_mut().zip(logits) {
            let tanh = logit / cap as f32;
            *gradient *= (1.0 - tanh) * (1.0 + tanh);
        }
    }

    /// Where the gradient of any function of a trace's logits starts. `gradient` is the function's, with
    /// a row for each of the trace's last positions, as many as it has.
    ///
    /// # Errors
    /// If it has more rows than the trace, or they are not as wide as the vocabulary.
    pub fn seeds_of_logits(&self, trace: &Trace, gradient: &Activations) -> Result<Vec<Seed>> {
        let (site, vocab) = (SiteKind::Final.at(0), self.dims().vocab);
        let stream = trace.activations(site)?;
        ensure!(
            gradient.width() == vocab && gradient.positions() <= stream.positions(),
            "a gradient of the logits has {vocab} values for each of at most {} positions",
            stream.positions()
        );
        let first = stream.positions() - gradient.positions();
        let uncapped = self.logit_cap().map(|_| {
            self.unembed(&Vec::from_iter(stream.rows().skip(first)), |row, logits| {
                let mut own = gradient[row].to_vec();
                self.back_through_cap(logits, &mut own);
                own
            })
        });
        let uncapped = uncapped.transpose()?;
        let row = |row: usize| uncapped.as_ref().map_or(&gradient[row], |rows| &rows[row][..]);
        let unembedding = self.unembedding().weights().transposed();
        let normed = self.kernels().affine(gradient.positions(), row, unembedding, None);
        let seed = |(position, normed): (usize, &[f32])| {
            let mut seed = Seed::new(site, position, normed);
            self.kernels.normalize_back(self.final_norm(), &stream[position], &mut seed.vector);
            seed
        };
        Ok((first..).zip(normed.iter()).map(seed).collect())
    }

    /// A metric on an example's clean prompt under some interventions, and its gradient with
    /// respect to each of `sites`, as it is after any interventions there.
    ///
    /// [`Metric::Kl`] compares with the prompt's unchanged prediction. For anything but a built-in
    /// metric, see [`custom_gradients`](Self::custom_gradients) and [`backward`](Self::backward).
    ///
    /// # Errors
    /// If the example lacks what the metric needs, something does not fit the model, or a closure
    /// or a change to a pattern lies after one of the sites.
    pub fn gradients(
        &self,
        example: &Example,
        metric: &Metric,
        interventions: &[Intervention],
        sites: &[Site],
    ) -> Result<Gradients> {
        self.gradients_of_scorers(
            example,
            (&metric.scorers(self, example)?, metric),
            interventions,
            sites,
        )
    }

    /// The same for a metric of your own, which must have a [`gradient`](CustomMetric::gradient).
    ///
    /// # Errors
    /// As for [`gradients`](Self::gradients).
    pub fn custom_gradients(
        &self,
        example: &Example,
        metric: &dyn CustomMetric,
        interventions: &[Intervention],
        sites: &[Site],
    ) -> Result<Gradients> {
        let scorers = [Scorer::custom(self, metric, example)?];
        self.gradients_of_scorers(example, (&scorers, &Metric::default()), interventions, sites)
    }

    /// `metric` says how the figures of several scorers are joined.
    fn gradients_of_scorers(
        &self,
        example: &Example,
        (scorers, metric): (&[Scorer], &Metric),
        interventions: &[Intervention],
        sites: &[Site],
    ) -> Result<Gradients> {
        let prompt_len = example.clean.len();
        let sequences: Vec<_> = scorers
            .iter()
            .map(|scorer| [&example.clean[..], scorer.continuation()].concat())
            .collect();
        sites.iter().try_for_each(|&site| self.check_site(site))?;
        sequences.iter().try_for_each(|tokens| self.check_tokens(tokens))?;
        let longest = sequences.iter().map(Vec::len).max().unwrap_or(0);
        let table_bytes = Keep::only(sites.iter().copied()).bytes(self, longest);
        let trace_bytes = sequences.len() * Keep::streams(self).bytes(self, longest);
        let what = format!("these gradients on {longest} tokens");
        // The tables are held twice: as their sums, and as one sequence's gradients.
        let least = table_bytes.saturating_mul(2).saturating_add(trace_bytes);
        self.check_memory(&what, least.saturating_add(self.memory_for_gradients(longest)))?;
        let _sums = self.reserve(&what, table_bytes)?;

        let runs = sequences.iter().map(|tokens| {
            Run::new(tokens).example(example).with_all(interventions.iter().cloned())
        });
        let traces = self.record_all(runs, &Keep::for_gradients())?;
        let starts = self.metric_gradients(&traces.iter().zip(scorers).collect::<Vec<_>>())?;
        let values: Vec<f64> = starts.iter().map(|start| start.value).collect();
        let value = values.iter().copied().reduce(|a, b| metric.join(a, b)).unwrap_or(f64::NAN);

        let dims = self.dims();
        let zeros = |site: &Site| Activations::zeros(prompt_len, site.width(dims, prompt_len));
        let mut tables: Vec<_> = sites.iter().map(zeros).collect();
        let objectives =
            traces.iter().zip(starts).map(|(trace, start)| Objective::new(trace, start.seeds));
        self.backward_each(objectives, sites, Rule::gradient(), |sequence, gradients| {
            // In a log probability, sequences count in proportion to their probabilities.
            let is_log = *metric == Metric::LogProb;
            let share = if is_log { libm::exp(values[sequence] - value) as f32 } else { 1.0 };
            for ((site, sum), table) in sites.iter().zip(&mut tables).zip(gradients.tables()) {
                // A head at a time, since the pattern of a longer sequence has more keys for each.
                let heads = site.heads(dims).unwrap_or(1);
                let width = sum.width() / heads;
                let of_heads = table.as_slice().chunks(table.width() / heads);
                for (sum, gradient) in sum.as_mut_slice().chunks_mut(width).zip(of_heads) {
                    self.kernels.add_multiple(sum, share, &gradient[..width]);
                }
            }
            Ok(())
        })?;
        Ok(Gradients { value, tables })
    }
}
