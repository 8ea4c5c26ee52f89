//! Causal tracing (Meng et al. 2022).

mod average;
mod restore;

use std::{ops::Range, sync::Arc};

pub use self::average::{AverageTrace, TokenGroup, average_causal_trace, knows};
use self::restore::{Cell, NoisyFact, finite, noise_deviation};
use super::Progress;
use crate::{
    Example, Fast, Figure, Measurements, Model, Result, SiteKind, Work, macros::builder_methods,
};

/// How [`causal_trace`] corrupts and restores.
///
/// ```
/// use residuum::{SiteKind, analysis::Tracing};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let tracing = Tracing::restoring(&model, SiteKind::MlpOut).samples(3);
/// assert_eq!(tracing.window, 1);
/// # Ok::<(), residuum::Error>(())
/// ```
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
    /// Lets the restored runs be approximate.
    pub fast: Option<Arc<Fast>>,
}

impl Tracing {
    builder_methods!(kind: SiteKind, window: usize, noise: f32, samples: usize, seed: u64, fast: Arc<Fast>);

    /// The defaults for restoring one kind of site. One MLP or attention layer does little alone,
    /// so for those the window is a fifth of the model's layers.
    pub fn restoring(model: &Model, kind: SiteKind) -> Self {
        let layers = if kind == SiteKind::ResidPost { 1 } else { model.dims().layers.div_ceil(5) };
        Self::default().kind(kind).window(layers.max(1))
    }
}

impl Default for Tracing {
    fn default() -> Self {
        Self { kind: SiteKind::ResidPost, window: 1, noise: 3.0, samples: 10, seed: 0, fast: None }
    }
}

/// The probability of the whole answer.
///
/// ```
/// use residuum::analysis::{Tracing, causal_trace};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let trace = causal_trace(&model, &[5, 17, 42], 1..2, &[8], &Tracing::default(), &|_, _| ())?;
/// // The noise does not reach the token before the subject, so restoring that wins nothing back.
/// assert_eq!(trace.recovered(0, 0), Some(0.0));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CausalTrace {
    /// With nothing changed.
    pub clean: f64,
    /// With noise on the subject.
    pub corrupt: f64,
    /// With noise, and with the clean values at one place: by layer, then position.
    pub restored: Vec<Vec<f64>>,
}

impl CausalTrace {
    /// How much probability restoring one layer and position wins back, if there is such a cell.
    pub fn recovered(&self, layer: usize, position: usize) -> Option<f64> {
        Some(self.restored.get(layer)?.get(position)? - self.corrupt)
    }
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
    let example = Example::new(prompt).answer(answer);
    let deviation = noise_deviation(model, tracing)?;
    let fact = NoisyFact::new(model, &example, subject, deviation, tracing.seed)?;

    // The baseline is the run with noise, and nothing restored. Each draw of noise is an example.
    let len = prompt.len();
    let tokens = vec![fact.tokens().len(); tracing.samples];
    let mut clean = 0.0;
    let cell_count = model.dims().layers * len;
    let measured = Fast::measure(tracing.fast.as_deref(), model, cell_count, &tokens, |attempt| {
        let cell = |&index: &usize| {
            (Cell { layer: index / len, position: index % len }, vec![(index, 1.0)])
        };
        let cells = attempt.cells().iter().map(cell).collect();
        let (draws, is_main) = (attempt.examples(), attempt.is_main());
        let report = |done: usize| {
            if is_main {
                progress(done as u64, draws.len() as u64);
            }
        };
        let probabilities = fact.restore(model, attempt, (&cells, draws), tracing, report)?;
        clean = probabilities.clean;
        let figure = |mean| Figure::new(mean, Vec::new());
        let restored = probabilities.restored.into_values().map(figure).collect();
        Ok(Measurements::new(figure(probabilities.corrupt), restored, Work::default()))
    })?;

    let restored = measured.cells.iter().map(|cell| finite(cell.mean));
    let restored = restored.collect::<Result<Vec<_>>>()?;
    Ok(CausalTrace {
        clean: finite(clean)?,
        corrupt: finite(measured.baseline.mean)?,
        restored: restored.chunks(len).map(<[_]>::to_vec).collect(),
    })
}
