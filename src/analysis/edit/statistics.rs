//! What an MLP's keys usually look like, so that an edit can keep out of their way.
//!
//! A layer's statistics are the mean of `kᵀ · k` over a corpus, where `k` is a row of neurons. If
//! those of all the layers do not fit in memory together, they are gathered in several passes over
//! the corpus, and wait in the cache until their layer's turn.

use std::path::{Path, PathBuf};

use crate::{
    Corpus, Error, Model, Reservation, Result, SiteKind,
    analysis::{
        fingerprint,
        moments::Moments,
        symmetric::{Cholesky, Symmetric},
    },
    kernels::Matrix,
    tensors::{TensorFile, TensorWriter},
};

/// Added to the diagonal, as a share of its mean, so that a neuron that never fired is no trouble.
const RIDGE: f32 = 1e-4;
/// The name of the one tensor in a file of the cache.
const TENSOR: &str = "moment";

/// One layer's statistics.
#[derive(Debug)]
pub(super) enum Statistics {
    InMemory { factor: Cholesky, _memory: Reservation },
    InCache(TensorFile),
}

impl Statistics {
    /// The least memory in which some layers' statistics can be gathered and used.
    pub fn least_bytes(model: &Model, layers: usize, has_cache: bool) -> usize {
        let width = model.dims().d_mlp;
        let waiting = if has_cache { 0 } else { layers - 1 };
        let in_use = Symmetric::bytes(width) + Symmetric::bytes_to_factor(width);
        waiting * Symmetric::bytes(width) + Moments::bytes(width).max(in_use)
    }

    /// Finds each layer's in the cache, or gathers them. `other_bytes` are left free for the edit.
    pub fn of_layers(
        model: &Model,
        corpus: &dyn Corpus,
        layers: &[usize],
        cache: Option<&Path>,
        other_bytes: usize,
    ) -> Result<Vec<Self>> {
        let width = |layer| model.dims().of_layer(layer).d_mlp;
        let cache = cache.map(|folder| Cache::new(folder, model, corpus)).transpose()?;
        let all_fit =
            model.has_room_for(Self::least_bytes(model, layers.len(), false) + other_bytes);
        let waiting_room = cache.as_ref().filter(|_| !all_fit);

        let mut found: Vec<_> = layers.iter().map(|_| None).collect();
        let mut missing = Vec::new();
        for (index, &layer) in layers.iter().enumerate() {
            match cache.as_ref().and_then(|cache| cache.open(layer, width(layer)).ok()) {
                Some(file) => found[index] = Some(Self::InCache(file)),
                None => missing.push(index),
            }
        }
        let mut missing = &missing[..];
        while !missing.is_empty() {
            let room = model.free_memory().saturating_sub(other_bytes);
            let fitting = room / Moments::bytes(model.dims().d_mlp);
            let (group, later) = missing.split_at(fitting.clamp(1, missing.len()));
            missing = later;
            let group_layers: Vec<usize> = group.iter().map(|&index| layers[index]).collect();
            for (&index, (moment, memory)) in
                group.iter().zip(gather(model, corpus, &group_layers)?)
            {
                let layer = layers[index];
                if let Some(cache) = waiting_room {
                    cache.write(layer, &moment)?;
                    found[index] = Some(Self::InCache(cache.open(layer, width(layer))?));
                    continue;
                }
                // The cache then only saves time, so the edit goes on without it.
                if let Some(Err(error)) = cache.as_ref().map(|cache| cache.write(layer, &moment)) {
                    log::warn!("the keys' statistics are not kept for the next edit: {error}");
                }
                found[index] =
                    Some(Self::InMemory { factor: factor(model, moment)?, _memory: memory });
            }
        }
        let ready = |statistics| match statistics {
            Self::InCache(file) if all_fit => Self::read(model, &file),
            other => Ok(other),
        };
        found.into_iter().flatten().map(ready).collect()
    }

    fn read(model: &Model, file: &TensorFile) -> Result<Self> {
        let by_row = file.weights(TENSOR)?.transposed();
        let width = by_row.input_count();
        let memory = model.reserve("a layer's statistics", Symmetric::bytes(width))?;
        let moment = Symmetric::from_bands(width, |rows| {
            by_row.slice_inputs(0..rows.end)?.gather_outputs(rows)
        })?;
        Ok(Self::InMemory { factor: factor(model, moment)?, _memory: memory })
    }

    /// `keys · C⁻¹`, where `C` is the statistics.
    pub fn whiten(&self, model: &Model, keys: &Matrix) -> Result<Matrix> {
        match self {
            Self::InMemory { factor, .. } => factor.solve(keys),
            Self::InCache(file) => Self::read(model, file)?.whiten(model, keys),
        }
    }
}

fn factor(model: &Model, mut moment: Symmetric) -> Result<Cholesky> {
    let bytes = Symmetric::bytes_to_factor(moment.width());
    let _working = model.reserve("factoring a layer's statistics", bytes)?;
    moment.add_ridge(RIDGE);
    moment.factor(model)
}

/// Some layers' statistics, from one pass over the corpus.
fn gather(
    model: &Model,
    corpus: &dyn Corpus,
    layers: &[usize],
) -> Result<Vec<(Symmetric, Reservation)>> {
    let width = model.dims().d_mlp;
    let working = model.reserve("the keys' statistics", layers.len() * Moments::bytes(width))?;
    let sites: Vec<_> = layers.iter().map(|&layer| SiteKind::MlpPost.at(layer)).collect();
    let new_sum =
        |site: &crate::Site| Moments::of_any_width(model.kernels(), site.width(model.dims(), 0));
    let mut sums: Vec<_> = sites.iter().map(new_sum).collect();
    model.collect(corpus, &sites, |_, tables| {
        for (sum, table) in sums.iter_mut().zip(tables) {
            table.rows().try_for_each(|row| sum.add(row))?;
        }
        Ok(())
    })?;
    let moments = sums.into_iter().map(Moments::into_symmetric).collect::<Result<Vec<_>>>()?;
    drop(working);
    let counted = |moment| (moment, model.count_memory(Symmetric::bytes(width)));
    Ok(moments.into_iter().map(counted).collect())
}

/// The files that hold the statistics of one model on one corpus.
struct Cache<'a> {
    folder: &'a Path,
    prefix: String,
}

impl<'a> Cache<'a> {
    fn new(folder: &'a Path, model: &Model, corpus: &dyn Corpus) -> Result<Self> {
        let corpus = fingerprint::of_corpus(corpus)?;
        Ok(Self { folder, prefix: format!("keys-v1-{:032x}-{corpus:032x}", model.fingerprint()) })
    }

    fn path(&self, layer: usize) -> PathBuf {
        self.folder.join(format!("{}-{layer}.safetensors", self.prefix))
    }

    /// Maps a layer's file. One that fails here counts as absent, so that it is computed again.
    fn open(&self, layer: usize, width: usize) -> Result<TensorFile> {
        let file = TensorFile::open(self.path(layer))?;
        let moment = file.weights(TENSOR)?;
        if [moment.input_count(), moment.output_count()] != [width; 2] {
            return Err(Error::file(file.path(), "the statistics are those of another MLP"));
        }
        Ok(file)
    }

    fn write(&self, layer: usize, moment: &Symmetric) -> Result<()> {
        std::fs::create_dir_all(self.folder).map_err(Error::io(self.folder))?;
        let width = moment.width();
        let file = TensorWriter::new().metadata("residuum-keys", "1").streamed(TENSOR, &[width; 2]);
        let mut values = vec![0.0; width];
        file.write_streamed(self.path(layer), |stream| {
            (0..width).try_for_each(|row| {
                moment.copy_row(row, &mut values);
                stream.append(0, &values)
            })
        })
    }
}
