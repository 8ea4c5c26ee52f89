//! Fitting a Jacobian lens: a backward pass for each dimension of the stream, on each sequence.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_128;

use super::{FORMAT, JacobianLens, MATRIX, VERSION};
use crate::{
    Corpus, Error, Keep, Model, Result, Run, Site, SiteKind,
    analysis::{Progress, fingerprint, vectors::SameLength},
    error::ensure,
    gradients::{BatchGradient, GradientHook, Objective, Rule, Seed},
    macros::builder_methods,
    tensors::{TensorFile, TensorWriter},
};

/// The format of a fit that is under way. It holds sums where the lens has means.
const STATE: &str = "residuum-jacobian-state";

/// The settings of [`JacobianLens::fit`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fitting {
    /// The layers that get a matrix, or none for all before the last.
    pub layers: Vec<usize>,
    /// The positions at a sequence's start that are left out, since they act as attention sinks.
    pub skip: usize,
    /// After a sequence, the sums are saved if this long has passed since they last were.
    pub save_every: Duration,
}

impl Fitting {
    builder_methods!(layers: Vec<usize>, skip: usize, save_every: Duration);
}

impl Default for Fitting {
    fn default() -> Self {
        Self { layers: Vec::new(), skip: 16, save_every: Duration::from_secs(10) }
    }
}

/// Averages each objective's gradient over its positions, so that no gradient is ever copied whole.
struct MeanOverPositions(usize);

impl GradientHook for MeanOverPositions {
    /// For each site that was reached, the objectives' means side by side.
    type State = Vec<(Site, Vec<f32>)>;

    fn visit(&self, means: &mut Self::State, batch: &mut BatchGradient) -> Result<()> {
        let (gradients, share) = (batch.matrix(), 1.0 / self.0 as f32);
        let width = gradients.columns();
        let mut own = vec![0.0; gradients.rows() / self.0 * width];
        for (row, gradient) in gradients.iter().enumerate() {
            batch.kernels().add_times(&mut own[row / self.0 * width..][..width], share, gradient);
        }
        means.push((batch.site(), own));
        Ok(())
    }
}

impl JacobianLens {
    /// Fits a lens as TransformerLens does, and writes it to `path`. On each sequence, the last layer's
    /// output is summed over the positions from `skip` to the last but one, and its Jacobian with respect
    /// to a layer's output is averaged over the same positions. A sequence without any is passed over.
    ///
    /// The sums so far are kept in `PATH.partial`. The same call takes them up, and gives the same bits.
    ///
    /// # Errors
    /// If no sequence is long enough, a layer is not before the last, the sums do not fit the model's
    /// budget, a file cannot be written, or that one is of another fit.
    pub fn fit(
        model: &Model,
        corpus: &dyn Corpus,
        fitting: &Fitting,
        path: impl AsRef<Path>,
        progress: Progress,
    ) -> Result<Self> {
        let (path, width) = (path.as_ref(), model.dims().d_model);
        let last = model.dims().layers.saturating_sub(1);
        let layers = Vec::from_iter(
            (0..last).filter(|layer| fitting.layers.is_empty() || fitting.layers.contains(layer)),
        );
        ensure!(
            !layers.is_empty() && fitting.layers.iter().all(|&layer| layer < last),
            "a Jacobian lens is of the layers before the last, which is layer {last}"
        );
        let sequences = || {
            let is_long = |tokens: &Vec<u32>| tokens.len() > fitting.skip.saturating_add(1);
            corpus.sequences().filter(move |tokens| tokens.as_ref().map_or(true, is_long))
        };
        let count = sequences()
            .map(|tokens| model.check_tokens(&tokens?).map(|()| 1))
            .sum::<Result<usize>>()?;
        ensure!(
            count > 0,
            "no sequence has a position to fit on, since the first {} and the last are left out",
            fitting.skip
        );
        let _sums = model.reserve(
            "the sums of these layers' Jacobians",
            layers.len() * width * width * size_of::<f32>(),
        )?;

        let job = format!(
            "{} {layers:?} {} {:?}",
            fingerprint::of_corpus(corpus)?,
            fitting.skip,
            model.changes()
        );
        let about = json!({
            "version": VERSION, "model": model.fingerprint().to_string(), "target_layer": last,
            "skip": fitting.skip, "job": format!("{:x}", xxh3_128(job.as_bytes())),
        });
        let mut sums = Sums {
            about,
            width,
            layers: layers.iter().map(|&layer| (layer, Vec::new())).collect(),
        };
        let mut partial = PathBuf::from(path);
        partial.as_mut_os_string().push(".partial");
        let begun = sums.resume(&partial)?;

        let mut saved = Instant::now();
        for (done, tokens) in sequences().enumerate().skip(begun) {
            let report =
                |rows: usize| progress((done * width + rows) as u64, (count * width) as u64);
            sums.add(model, &tokens?, fitting.skip, &report)?;
            if done + 1 < count && saved.elapsed() >= fitting.save_every {
                sums.write(&partial, STATE, done + 1)?;
                saved = Instant::now();
            }
        }
        for sum in sums.layers.iter_mut().flat_map(|(_, sums)| sums) {
            *sum /= count as f32;
        }
        sums.write(path, FORMAT, count)?;
        if partial.exists() {
            std::fs::remove_file(&partial).map_err(Error::io(&partial))?;
        }
        Self::load(path)
    }
}

/// Each layer's Jacobians, added up over the sequences so far.
struct Sums {
    about: Value,
    width: usize,
    layers: Vec<(usize, Vec<f32>)>,
}

impl Sums {
    /// Starts from a saved state or from zero, and gives the number of sequences that are done.
    fn resume(&mut self, path: &Path) -> Result<usize> {
        let size = self.width * self.width;
        if !path.exists() {
            self.layers.iter_mut().for_each(|(_, sums)| sums.resize(size, 0.0));
            return Ok(0);
        }
        let file = TensorFile::open_described(path, STATE, VERSION)?;
        let other = || {
            Error::file(
                path,
                "it is the start of a fit with another model, corpus or settings; repeat those, or delete it",
            )
        };
        if ["model", "job"].iter().any(|key| file.description()[key] != self.about[key]) {
            return Err(other());
        }
        for (layer, sums) in &mut self.layers {
            *sums = Some(file.values(&format!("{MATRIX}{layer}"))?)
                .filter(|sums| sums.len() == size)
                .ok_or_else(other)?;
        }
        Ok(file.description()["n_prompts"].as_u64().ok_or_else(other)? as usize)
    }

    fn add(
        &mut self,
        model: &Model,
        tokens: &[u32],
        skip: usize,
        report: &dyn Fn(usize),
    ) -> Result<()> {
        let (width, positions) = (self.width, skip..tokens.len() - 1);
        let trace = model.record(Run::new(tokens), &Keep::for_gradients())?;
        let objectives = (0..width).map(|dimension| {
            let mut unit = vec![0.0; width];
            unit[dimension] = 1.0;
            let seed = |position| Seed::new(SiteKind::Final.at(0), position, &unit[..]);
            // Attention is causal, so no gradient comes back by way of the positions that are left out.
            Objective::new(&trace, positions.clone().map(seed)).positions(positions.clone())
        });
        let sites =
            Vec::from_iter(self.layers.iter().map(|&(layer, _)| SiteKind::ResidPost.at(layer)));
        let hook = MeanOverPositions(positions.len());
        model.backward_hooked(objectives, &sites, Rule::gradient(), &hook, |rows, means| {
            for (site, (_, sums)) in sites.iter().zip(&mut self.layers) {
                for (_, means) in means.iter().filter(|(own, _)| own == site) {
                    model.kernels().add_times(
                        &mut sums[rows.start * width..rows.end * width],
                        1.0,
                        means,
                    );
                }
            }
            report(rows.end);
            Ok(())
        })
    }

    fn write(&self, path: &Path, format: &str, sequences: usize) -> Result<()> {
        let mut about = self.about.clone();
        (about["format"], about["n_prompts"]) = (format.into(), sequences.into());
        let mut file = TensorWriter::new().description(&about);
        for (layer, values) in &self.layers {
            if !values.iter().all(|value| value.is_finite()) {
                return Err(Error::NotFinite("a Jacobian".into()));
            }
            file = file.tensor(&format!("{MATRIX}{layer}"), &[self.width; 2], &values[..]);
        }
        file.write(path)
    }
}
