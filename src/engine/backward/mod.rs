//! The gradient of a metric with respect to any site. Weights get none.

mod pass;

use super::{Activations, Example, Intervention, Metric, Run, batch::Engine, metric::Probe};
use crate::{Model, Result, Site, SiteKind, SiteKind::*, error::ensure};

/// A run whose score is to be differentiated.
pub(crate) struct Slope<'a> {
    pub run: Run<'a>,
    pub probe: &'a Probe,
    /// The first position whose gradient is wanted. Earlier ones are not computed.
    pub from: usize,
}

/// What the backward pass found for one run. Tables start at the run's `from`.
#[derive(Default)]
pub(crate) struct Found {
    pub value: f64,
    /// One for each site that was wanted.
    pub tables: Vec<Activations>,
    /// For `receivers`, by layer: its input, and the gradient of the stream as its MLP reads it.
    pub streams: Vec<Activations>,
    pub mlp_inputs: Vec<Activations>,
}

#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub sites: &'a [Site],
    /// Whether to keep what the gradients of single receivers are found from.
    pub receivers: bool,
}

/// What is read in each layer on the way forward. The final stream comes after the last.
const TAPE: [SiteKind; 6] = [ResidPre, Q, K, V, ResidMid, MlpPre];

impl Engine<'_> {
    /// Runs forward and then back, a batch at a time, and hands each result to `sink` in order.
    pub fn gradients<'a, T>(
        &mut self,
        slopes: impl IntoIterator<Item = (Slope<'a>, T)>,
        wanted: Wanted,
        mut sink: impl FnMut(Vec<(Found, T)>),
    ) -> Result<()> {
        let model = self.model;
        let order = |site: Site| site.canonical(model.dims()).order();
        wanted.sites.iter().try_for_each(|&site| model.check_site(site))?;
        let first = wanted.sites.iter().map(|&site| order(site)).min();
        let first = first.unwrap_or(order(Final.at(0)));
        let mut runs = Vec::new();
        for (Slope { mut run, probe, from }, tag) in slopes {
            run.check(model)?;
            for edit in &run.edits {
                ensure!(
                    edit.has_slope() || order(edit.site) <= first,
                    "a gradient cannot pass through a closure or a changed pattern, as at {}",
                    edit.site
                );
            }
            let len = run.tokens.len();
            let rows = |kind| if matches!(kind, K | V) { 0..len } else { from..len };
            run.reads = (first.0..model.dims().layers)
                .flat_map(|layer| TAPE.map(|kind| (kind.at(layer), rows(kind))))
                .collect();
            runs.push((Run { checked: true, ..run }.read_final(from..len), (probe, from, tag)));
        }
        self.stream(runs, |head, batch| {
            let tapes: Vec<_> = (batch.iter())
                .map(|done| pass::Tape {
                    run: &done.run,
                    tables: &done.tables,
                    probe: done.tag.0,
                    from: done.tag.1,
                })
                .collect();
            let found = rayon::scope(|_| pass::backward(model, head, &tapes, first.0, wanted));
            sink(found.into_iter().zip(batch.into_iter().map(|done| done.tag.2)).collect());
        })
    }
}

/// The result of [`Model::gradients`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gradients {
    /// The metric.
    pub value: f64,
    /// For each site that was asked for, a row for each position of the prompt, in the site's shape.
    pub tables: Vec<Activations>,
}

impl Model {
    /// A metric on an example's clean prompt under some interventions, and its gradient with
    /// respect to each of `sites`, as it is after any interventions there.
    ///
    /// [`Metric::Kl`] compares with the prompt's unchanged prediction.
    ///
    /// ```
    /// use residuum::{Example, Metric, Model, SiteKind};
    ///
    /// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
    /// let example = Example::new([5, 17, 42]).answer([8]).foil([9]);
    /// let found = model.gradients(&example, &Metric::LogitDiff, &[], &[SiteKind::Z.at(0)])?;
    /// assert_eq!(found.tables[0].positions(), 3);
    /// # Ok::<(), residuum::Error>(())
    /// ```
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
        let (prompt, dims) = (example.clean.len(), self.dims());
        self.check_tokens(&example.clean)?;
        metric.check(self, example)?;
        let mut probes = metric.probes(self, example)?;
        if *metric == Metric::Kl {
            probes[0].compare_with(&self.kernels, &self.logits(&example.clean)?);
        }
        let tokens: Vec<_> =
            probes.iter().map(|probe| [&example.clean[..], &probe.continuation].concat()).collect();
        let slopes = probes.iter().zip(&tokens).map(|(probe, tokens)| {
            let run = Run { prompt, ..Run::new(tokens).with_all(interventions.iter().cloned()) };
            (Slope { run, probe, from: 0 }, ())
        });
        let mut all = Vec::new();
        Engine::new(self).gradients(slopes, Wanted { sites, receivers: false }, |batch| {
            all.extend(batch.into_iter().map(|(found, ())| found));
        })?;

        // Answers that take several sequences count in proportion to their probabilities.
        let value = all.iter().map(|found| found.value).reduce(super::metric::log_add);
        let value = value.unwrap_or(f64::NAN);
        let table = |(index, site): (usize, &Site)| {
            let mut sum = Activations::zeros(prompt, site.kind.width(dims, prompt));
            let heads = site.kind.heads(dims).unwrap_or(1);
            for found in &all {
                let (share, table) = (libm::exp(found.value - value) as f32, &found.tables[index]);
                let own = table.values.chunks(table.width / heads);
                for (sum, own) in sum.values.chunks_mut(sum.width / heads).zip(own) {
                    self.kernels.add_scaled(sum, share, &own[..sum.len()]);
                }
            }
            sum
        };
        Ok(Gradients { value, tables: sites.iter().enumerate().map(table).collect() })
    }
}
