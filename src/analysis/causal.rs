//! Causal tracing (Meng et al. 2022).

use std::ops::Range;

use super::Progress;
use crate::{
    Error, Example, Intervention, Metric, Model, Result, Run, SiteKind, Trace,
    engine::{Engine, score},
    error::ensure,
    limits,
    random::Random,
};

/// How [`causal_trace`] corrupts and restores.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tracing {
    /// What is restored: a layer's output (`ResidPost`), its `MlpOut` or its `AttnOut`.
    pub kind: SiteKind,
    /// How many layers around each are restored together.
    pub window: usize,
    /// The noise's standard deviation, in those of the embedding matrix.
    pub noise: f32,
    /// Draws of noise that are averaged.
    pub samples: usize,
    /// Chooses the noise.
    pub seed: u64,
}

impl Default for Tracing {
    fn default() -> Self {
        Self { kind: SiteKind::ResidPost, window: 1, noise: 3.0, samples: 10, seed: 0 }
    }
}

/// The probability of the whole answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CausalTrace {
    /// With nothing changed.
    pub clean: f64,
    /// With noise on the subject.
    pub corrupt: f64,
    /// With noise, and with the clean values at one layer and position.
    pub restored: Vec<Vec<f64>>,
}

/// Adds noise to the embeddings at `subject`, and restores each layer and position in turn.
///
/// # Errors
/// If the prompt, the subject or the answer does not fit, or a setting is out of range.
pub fn causal_trace(
    model: &Model,
    prompt: &[u32],
    subject: Range<usize>,
    answer: &[u32],
    tracing: &Tracing,
    progress: Progress,
) -> Result<CausalTrace> {
    let Tracing { kind, window, noise, samples, seed } = *tracing;
    let (dims, len, example) = (model.dims(), prompt.len(), Example::new(prompt).answer(answer));
    model.check_tokens(prompt)?;
    Metric::LogProb.check(model, &example)?;
    ensure!(
        !subject.is_empty() && subject.end <= len,
        "the subject at {subject:?} is not in the prompt"
    );
    ensure!(
        matches!(kind, SiteKind::ResidPost | SiteKind::MlpOut | SiteKind::AttnOut),
        "{kind:?} cannot be traced"
    );
    ensure!(window > 0 && samples > 0, "the window and the samples must be at least 1");
    ensure!(noise >= 0.0 && noise.is_finite(), "the noise must be 0 or more");
    limits::check("the number of samples", samples, limits::STEPS)?;
    let probe = Metric::LogProb.probes(model, &example)?.swap_remove(0);
    let tokens = [prompt, &probe.continuation].concat();
    let (clean, spread) = (model.trace(&tokens)?, noise * embedding_spread(model));
    let sources = (0..dims.layers)
        .map(|layer| clean.activations(kind.at(layer)))
        .collect::<Result<Vec<_>>>()?;

    let (mut engine, mut random) = (Engine::new(model), Random::new(seed));
    // The clean run, the noisy one, and then each cell.
    let mut sums = vec![0.0; 2 + dims.layers * len];
    for sample in 0..samples {
        let noises = subject.clone().map(|position| {
            let noise: Vec<f32> = (0..dims.d_model).map(|_| spread * random.normal()).collect();
            Intervention::add(SiteKind::Embed.at(0), noise).at([position.cast_signed()])
        });
        let recording =
            Run { base: Some(&clean), ..Trace::recording(model, &tokens).with_all(noises) };
        let noisy = Trace::new(model, &tokens, engine.read([recording])?.swap_remove(0));
        let cells = (0..dims.layers * len).map(|cell| {
            let (layer, position) = (cell / len, (cell % len).cast_signed());
            let layers = layer.saturating_sub(window / 2)
                ..dims.layers.min(layer.saturating_add(window.div_ceil(2)));
            Run::resume(&noisy).with_all(
                layers.map(|own| Intervention::patch(kind.at(own), sources[own]).at([position])),
            )
        });
        let runs = [Run::resume(&clean), Run::resume(&noisy)].into_iter().chain(cells);
        engine.stream(
            runs.map(|run| run.read_final(probe.reads())).zip(0usize..),
            |head, batch| {
                let scored: Vec<_> =
                    batch.iter().map(|done| (&probe, done.run.tokens, &done.tables[0])).collect();
                for (done, figure) in batch.iter().zip(score(head, &scored)) {
                    sums[done.tag] += libm::exp(figure) / samples as f64;
                }
            },
        )?;
        progress(sample as u64 + 1, samples as u64);
    }
    if !sums.iter().all(|sum| sum.is_finite()) {
        return Err(Error::NotFinite("a probability".into()));
    }
    Ok(CausalTrace {
        clean: sums[0],
        corrupt: sums[1],
        restored: sums[2..].chunks(len).map(<[_]>::to_vec).collect(),
    })
}

/// The standard deviation of the embedding's entries, from about a thousand of its tokens.
fn embedding_spread(model: &Model) -> f32 {
    let vocab = model.dims().vocab;
    let rows = model.parts.embed.weights().columns((0..vocab).step_by(vocab / 1000 + 1));
    let mut values = rows.to_vec();
    super::tokens::centre(&mut values);
    (values.iter().map(|&x| f64::from(x * x)).sum::<f64>() / values.len() as f64).sqrt() as f32
}
