//! The runs of one fact: with noise on its subject, and with clean values restored.

use std::{collections::BTreeMap, ops::Range};

use super::Tracing;
use crate::{
    Error, Example, Intervention, Keep, Metric, Model, Result, Run, Scorer, Site, SiteKind, Trace,
    analysis::tokens::centre, error::ensure, experiments::Attempt, limits, random::Random,
};

/// A layer and a position at which the clean values are restored.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cell {
    pub layer: usize,
    pub position: usize,
}

/// Some cells, each with the reported figures that it counts in and its weight in each of them.
pub type Weighted = BTreeMap<Cell, Vec<(usize, f64)>>;

/// The answer's probability, as a mean over the draws of noise.
pub struct Probabilities {
    /// Without noise.
    pub clean: f64,
    /// With nothing restored.
    pub corrupt: f64,
    /// With each cell restored.
    pub restored: BTreeMap<Cell, f64>,
}

/// Checks the settings, and returns the standard deviation of the noise.
pub fn noise_deviation(model: &Model, tracing: &Tracing) -> Result<f32> {
    let Tracing { kind, window, noise, samples, .. } = *tracing;
    ensure!(
        matches!(kind, SiteKind::ResidPost | SiteKind::MlpOut | SiteKind::AttnOut),
        "{kind:?} cannot be traced"
    );
    ensure!(window > 0 && samples > 0, "the window and the samples must be at least 1");
    ensure!(noise >= 0.0 && noise.is_finite(), "the noise must be 0 or more");
    limits::check("the number of samples", samples, limits::STEPS)?;
    Ok(noise * embedding_deviation(model)?)
}

/// The standard deviation of the embedding's entries, from about a thousand of its tokens.
fn embedding_deviation(model: &Model) -> Result<f32> {
    let vocab = model.dims().vocab;
    let sample = (0..vocab).step_by(vocab / 1000 + 1);
    let mut values = model.embedding().weights().gather_outputs(sample)?.to_vec();
    centre(&mut values);
    let variance = values.iter().map(|&x| f64::from(x * x)).sum::<f64>() / values.len() as f64;
    Ok((variance.sqrt() * model.embedding_scale()) as f32)
}

/// A fact that is known to fit the model, with the noise that it gets.
pub struct NoisyFact<'a> {
    pub example: &'a Example,
    pub subject: Range<usize>,
    scorer: Scorer<'static>,
    deviation: f32,
    seed: u64,
}

impl<'a> NoisyFact<'a> {
    pub fn new(
        model: &Model,
        example: &'a Example,
        subject: Range<usize>,
        deviation: f32,
        seed: u64,
    ) -> Result<Self> {
        ensure!(example.answers.len() == 1, "causal tracing needs exactly one `answer`");
        let scorer = Metric::Prob.scorers(model, example)?.swap_remove(0);
        ensure!(
            !subject.is_empty() && subject.end <= example.clean.len(),
            "the subject at {subject:?} is not in the prompt"
        );
        Ok(Self { example, subject, scorer, deviation, seed })
    }

    /// The prompt, and all of the answer but its last token.
    pub fn tokens(&self) -> Vec<u32> {
        [&self.example.clean, self.scorer.continuation()].concat()
    }

    /// The run without noise.
    fn trace(&self, model: &Model, keep: &Keep) -> Result<Trace> {
        let tokens = self.tokens();
        // At the least there are the streams with and without noise, and the values to restore.
        let streams = Keep::streams(model).bytes(model, tokens.len());
        model
            .check_memory("tracing this fact", 3 * streams + model.memory_for_pass(tokens.len()))?;
        model.record(Run::new(&tokens).prompt_len(self.example.clean.len()), keep)
    }

    /// Restores each cell in turn, under those of the draws of noise that are listed in rising order.
    /// `after_draw` is told how many of them are done.
    pub fn restore(
        &self,
        model: &Model,
        attempt: &mut Attempt,
        (cells, draws): (&Weighted, &[usize]),
        tracing: &Tracing,
        after_draw: impl Fn(usize),
    ) -> Result<Probabilities> {
        let Tracing { kind, window, .. } = *tracing;
        let dims = model.dims();
        let sites: Vec<Site> = (0..dims.layers).map(|layer| kind.at(layer)).collect();
        let keep = attempt.keep(&sites);
        let clean = self.trace(model, &keep)?;
        let clean_values =
            sites.iter().map(|&site| clean.activations(site)).collect::<Result<Vec<_>>>()?;
        // Per-layer embeddings would give the subject away, so each gets noise in proportion to its size.
        let mut of_layers = Vec::new();
        for site in model.sites_of(SiteKind::PleEmbed) {
            for position in self.subject.clone() {
                let row = &clean.activations(site)?[position];
                let size = (row.iter().map(|x| x * x).sum::<f32>() / row.len() as f32).sqrt();
                of_layers.push((site, position, tracing.noise * size));
            }
        }
        let mut random = Random::new(self.seed);
        let mut draw_noise = || -> Vec<Intervention> {
            let at = |(site, position, deviation): (Site, usize, f32)| {
                let noise = (0..site.width(dims, 0)).map(|_| deviation * random.normal());
                Intervention::add(site, Vec::from_iter(noise)).at([position.cast_signed()])
            };
            let usual = self.subject.clone().map(|it| (SiteKind::Embed.at(0), it, self.deviation));
            usual.chain(of_layers.iter().copied()).map(at).collect()
        };
        // The first two means are those of the runs without noise, and with nothing restored. All are
        // summed alike, so that a cell which restores everything has the bits of the first.
        let mut means = vec![0.0; 2 + cells.len()];
        let without_noise = model.score_all([(Run::resume(&clean), &self.scorer)])?[0];
        let mut drawn = 0;
        for (done, &draw) in draws.iter().enumerate() {
            // A draw has the same noise whichever others are wanted.
            (drawn..draw).for_each(|_| drop(draw_noise()));
            drawn = draw + 1;
            let noisy = model.record(Run::resume(&clean).with_all(draw_noise()), &keep)?;
            let guide = attempt.guide(&noisy, &self.scorer, &sites)?;
            let restored = cells.iter().map(|(cell, weights)| {
                let first = cell.layer.saturating_sub(window / 2);
                let end = dims.layers.min(cell.layer.saturating_add(window.div_ceil(2)));
                let restore = |layer| {
                    Intervention::patch(kind.at(layer), clean_values[layer])
                        .at([cell.position.cast_signed()])
                };
                (Run::resume(&noisy).with_all((first..end).map(restore)), weights.clone())
            });
            let runs = std::iter::once((Run::resume(&noisy), Vec::new())).chain(restored);
            let scored = attempt.score(&self.scorer, guide.as_ref(), runs)?;
            for (mean, probability) in means.iter_mut().zip([without_noise].iter().chain(&scored)) {
                *mean += probability / draws.len() as f64;
            }
            after_draw(done + 1);
        }
        let restored = cells.keys().copied().zip(means.split_off(2)).collect();
        Ok(Probabilities { clean: means[0], corrupt: means[1], restored })
    }
}

pub fn finite(probability: f64) -> Result<f64> {
    if probability.is_finite() {
        return Ok(probability);
    }
    Err(Error::NotFinite("a probability".into()))
}
