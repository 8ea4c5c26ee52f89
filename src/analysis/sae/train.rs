//! Feeding an autoencoder or a transcoder shuffled activations, and going on after a kill.

use std::path::Path;

use super::{
    Sae,
    learner::{Learner, Rows, Standardizer},
};
use crate::{
    Activations, Corpus, Error, Model, Result, Site,
    analysis::{Progress, adam::Learned, fingerprint},
    error::ensure,
    kernels::{Kernels, Matrix},
    limits,
    macros::builder_methods,
    random::Random,
    tensors::{TensorFile, TensorWriter},
};

const FORMAT: &str = "residuum-training";

/// How a TopK autoencoder or transcoder is trained.
///
/// ```
/// use residuum::{Activations, analysis::sae::{Training, train_on}};
///
/// let rows = Activations::new(vec![1.0, 0.0, 0.0, 1.0], 2)?;
/// let settings = Training::default().features(6).active(1).steps(10).batch(2);
/// assert_eq!(train_on(&rows, &settings)?.features(), 6);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Training {
    /// The number of features; by default 8 times the width.
    pub features: Option<usize>,
    /// The features that are active in a row.
    pub active: usize,
    /// The steps.
    pub steps: usize,
    /// The rows in a step.
    pub batch: usize,
    /// Adam's rate. It rises over the first twentieth of the steps, and falls over the last fifth.
    pub rate: f32,
    /// Chooses the starting directions and the order of the rows.
    pub seed: u64,
    /// The bytes of activations that are shuffled together. A corpus that fits is run only once.
    pub buffer: usize,
    /// The steps between two saves of the state.
    pub save_every: usize,
}

impl Default for Training {
    fn default() -> Self {
        Self {
            features: None,
            active: 32,
            steps: 4000,
            batch: 1024,
            rate: 1e-3,
            seed: 0,
            buffer: 1 << 30,
            save_every: 500,
        }
    }
}

impl Training {
    builder_methods!(features: usize, active: usize, steps: usize, batch: usize, rate: f32, seed: u64, buffer: usize, save_every: usize);

    pub(super) fn count(&self, width: usize) -> usize {
        self.features.unwrap_or(8 * width)
    }

    pub(super) fn rate_at(&self, step: usize) -> f32 {
        let done = (step as f32 + 0.5) / self.steps as f32;
        self.rate * (20.0 * done).min(5.0 * (1.0 - done)).min(1.0)
    }

    fn check(&self, width: usize) -> Result<()> {
        let count = self.count(width);
        let active = self.active;
        ensure!(
            (1..=count).contains(&active),
            "from 1 to {count} features can be active, not {active}"
        );
        ensure!(
            self.steps > 0 && self.batch > 0 && self.save_every > 0,
            "the steps, the batch and the steps between saves must be at least 1"
        );
        ensure!(self.rate > 0.0 && self.rate.is_finite(), "the rate must be above 0");
        let largest =
            count.max(self.batch).saturating_mul(width).max(count.saturating_mul(self.batch));
        limits::check("the features times the width or the batch", largest, limits::LEARNED)
    }

    /// The memory of learning, beside the rows: each matrix has two moments, and a copy while it is saved.
    fn bytes(&self, width: usize) -> usize {
        let count = self.count(width);
        (12 * count * width + self.batch * (count + 4 * width)) * size_of::<f32>()
    }

    /// The steps in one pass over some rows.
    fn steps_for(&self, rows: usize) -> usize {
        (rows / self.batch).max(1)
    }
}

/// Takes the remaining steps of a shuffled pass over some rows, which began at step `first`.
fn pass<'a>(
    learner: &mut Option<Learner<'a>>,
    settings: &'a Training,
    kernels: &Kernels,
    kind: Rows,
    rows: &Activations,
    first: usize,
    after: &mut dyn FnMut(&Learner) -> Result<()>,
) -> Result<()> {
    let order = Random::stream(settings.seed, first as u64).choose(rows.positions(), usize::MAX);
    let rows: Vec<&[f32]> = order.into_iter().map(|row| &rows[row]).collect();
    let learner = learner.get_or_insert_with(|| {
        Learner::new(settings, kernels, kind, &rows[..rows.len().min(1 << 14)])
    });
    let steps = settings.steps_for(rows.len()).min(settings.steps - first);
    for batch in rows.chunks(settings.batch).take(steps).skip(learner.step - first) {
        learner.learn(batch)?;
        after(learner)?;
    }
    Ok(())
}

/// Trains an autoencoder on rows that are in memory.
///
/// # Errors
/// If there are none, one is not finite, or a setting is out of range.
pub fn train_on(rows: &Activations, settings: &Training) -> Result<Sae> {
    settings.check(rows.width())?;
    let kernels = Kernels::default();
    let mut learner = None;
    for first in (0..settings.steps)
        .step_by(settings.steps_for(rows.positions()))
        .filter(|_| rows.positions() > 0)
    {
        pass(&mut learner, settings, &kernels, Rows::Values, rows, first, &mut |_| Ok(()))?;
    }
    Ok(learner.ok_or_else(|| Error::Input("there are no rows to train on".into()))?.finish(None))
}

/// Trains an autoencoder on a site, going round a corpus and leaving out each sequence's first position.
///
/// Now and then the state is saved in the file `state`. A call that finds that file goes on from it,
/// and ends with the bits of a run that was never stopped. The caller removes it.
///
/// # Errors
/// As for [`Model::collect`], and if a setting is out of range or the state is another run's.
pub fn train(
    model: &Model,
    corpus: &dyn Corpus,
    site: Site,
    settings: &Training,
    state: Option<&Path>,
    progress: Progress,
) -> Result<Sae> {
    let mut sae = learn(model, corpus, None, site, settings, state, progress)?.finish(Some(site));
    sae.origin.warnings = model.warnings().clone();
    Ok(sae)
}

/// Learns to give the values at `site`: from themselves, or as a transcoder from those at `input`.
pub(super) fn learn<'a>(
    model: &Model,
    corpus: &dyn Corpus,
    input: Option<Site>,
    site: Site,
    settings: &'a Training,
    state: Option<&Path>,
    progress: Progress,
) -> Result<Learner<'a>> {
    let sites: Vec<Site> = input.into_iter().chain([site]).collect();
    let kind = if input.is_some() { Rows::InputsAndOutputs } else { Rows::Values };
    sites.iter().try_for_each(|&site| model.check_site(site))?;
    ensure!(!site.kind().has_keys(), "{site} has no fixed width");
    let width = site.width(model.dims(), 0);
    settings.check(width)?;
    let Training { active, steps, batch, rate, seed, buffer, .. } = *settings;
    // The learner is made after the first buffer, whose refusal then names a budget for both.
    let _learner = model.count_memory(settings.bytes(width));
    let row_width = width * sites.len();
    let names = sites.iter().map(Site::to_string).collect::<Vec<_>>().join(" ");
    let job = serde_json::json!([
        format!("{:x} {:x} {names}", model.fingerprint(), fingerprint::of_corpus(corpus)?),
        [settings.count(width), active, steps, batch, buffer],
        rate.to_bits(),
        seed,
    ]);
    let saved = state.filter(|path| path.exists());
    saved.map(|_| model.check_memory("training", 0)).transpose()?;
    let mut learner =
        saved.map(|path| load(path, &job, settings, model.kernels(), kind, width)).transpose()?;
    let mut after = |learner: &Learner| {
        // A transcoder's last state stands for it while the other layers are trained.
        let is_last = input.is_some() && learner.step == steps;
        let due = state.filter(|_| is_last || learner.step.is_multiple_of(settings.save_every));
        due.map(|path| save(path, &job, learner)).transpose()?;
        progress(learner.step as u64, steps as u64);
        model.check_cancelled()
    };

    // The corpus is cut into sections that fill the buffer, and each gets one shuffled pass.
    // `first` is the step at which the current section's pass begins.
    let mut first = 0;
    let mut rows = Activations::default();
    let mut memory = model.count_memory(0);
    let mut section_in_rows = Vec::new();
    while first < steps {
        let mut sequences = corpus.sequences();
        let start = first;
        while first < steps {
            let mut section = Vec::new();
            let mut count = 0;
            while count < (buffer / (4 * row_width)).max(batch)
                && let Some(sequence) = sequences.next().transpose()?
            {
                count += sequence.len().saturating_sub(1);
                section.push(sequence);
            }
            if count == 0 {
                break;
            }
            // A section whose steps were taken before a kill is not run again.
            let end = first.saturating_add(settings.steps_for(count));
            if learner.as_ref().is_none_or(|learner| learner.step < end.min(steps)) {
                if section != section_in_rows {
                    // The last section's rows are freed first, so that the two are never held together.
                    drop(rows);
                    drop(memory);
                    memory = model.count_memory(4 * count * row_width);
                    rows = gather(model, &section, &sites, count, row_width)?;
                    section_in_rows = section;
                }
                pass(&mut learner, settings, model.kernels(), kind, &rows, first, &mut after)?;
            }
            first = end;
        }
        ensure!(first > start, "the corpus needs at least two tokens in a row");
    }
    learner.ok_or_else(|| Error::Input("there are no rows to train on".into()))
}

/// The `count` rows of a section, which lack each sequence's first. The caller has counted their memory.
fn gather(
    model: &Model,
    section: &dyn Corpus,
    sites: &[Site],
    count: usize,
    width: usize,
) -> Result<Activations> {
    let mut values = Vec::new();
    let mut collected = model.collect(section, sites, |tokens, tables| {
        // Nothing is allocated until a pass has been found to fit beside it.
        values.reserve_exact(count * width - values.len());
        for position in 1..tokens.len() {
            tables.iter().for_each(|table| values.extend(&table[position]));
        }
        Ok(())
    });
    if let Err(Error::Memory { what, .. }) = &mut collected {
        *what = "training with its buffer of activations, which --buffer can lower,".into();
    }
    collected.and_then(|()| Activations::new(values, width))
}

fn save(path: &Path, job: &serde_json::Value, learner: &Learner) -> Result<()> {
    let about = serde_json::json!({
        "format": FORMAT, "version": 1, "job": job, "step": learner.step, "spread": learner.spread,
    });
    // The tensors are numbered: three for each learned matrix, and then the idle counts.
    let learned =
        [&learner.encoder, &learner.decoder, &learner.encoder_bias, &learner.decoder_bias];
    let matrices =
        learned.into_iter().flat_map(|part| [&part.values, &part.mean, &part.mean_square]);
    let mut file = TensorWriter::new().description(&about);
    for (index, matrix) in matrices.chain([&learner.idle]).enumerate() {
        file = file.matrix(&index.to_string(), matrix);
    }
    if let Some(Standardizer { mean, gain }) = &learner.standardizer {
        file = file.tensor("mean", &[mean.len()], mean).tensor("gain", &[gain.len()], gain);
    }
    file.write(path)
}

fn load<'a>(
    path: &Path,
    job: &serde_json::Value,
    settings: &'a Training,
    kernels: &Kernels,
    kind: Rows,
    width: usize,
) -> Result<Learner<'a>> {
    let file = TensorFile::open_described(path, FORMAT, 1)?;
    let about = file.description();
    if about["job"] != *job {
        return Err(Error::file(
            path,
            "is the state of a run with another model, corpus or settings; remove it to start anew",
        ));
    }
    let count = settings.count(width);
    let matrix = |index: usize, shape: [usize; 2]| -> Option<Matrix> {
        file.matrix(&index.to_string())
            .ok()
            .filter(|matrix| [matrix.rows(), matrix.columns()] == shape)
    };
    let part = |index: usize, shape| {
        Some(Learned {
            values: matrix(3 * index, shape)?,
            mean: matrix(3 * index + 1, shape)?,
            mean_square: matrix(3 * index + 2, shape)?,
        })
    };
    let vector = |name: &str| file.values(name).ok().filter(|values| values.len() == width);
    let read = || {
        let standardizer = match kind {
            Rows::Values => None,
            Rows::InputsAndOutputs => {
                Some(Standardizer { mean: vector("mean")?, gain: vector("gain")? })
            }
        };
        Some(Learner {
            settings,
            kernels: kernels.clone(),
            encoder: part(0, [count, width])?,
            decoder: part(1, [count, width])?,
            encoder_bias: part(2, [1, count])?,
            decoder_bias: part(3, [1, width])?,
            idle: matrix(12, [1, count])?,
            spread: about["spread"].as_f64()? as f32,
            step: about["step"].as_u64()? as usize,
            standardizer,
        })
    };
    read().ok_or_else(|| Error::file(path, "the state is damaged; remove it to start anew"))
}
