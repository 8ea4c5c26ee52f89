//! The transcoders of a model's layers, together.

use std::{path::Path, sync::Arc};

use rayon::prelude::*;

use super::{Transcoder, find};
use crate::analysis::vectors::SameLength;
use crate::{
    Activations, Corpus, Error, Model, Result, SiteKind,
    analysis::{
        Triggers,
        sae::{Active, model_name, origin::Origin},
    },
    error::ensure,
    kernels::Matrix,
    limits,
    text::Tokenizer,
};

/// Transcoders for some or all of a model's layers. Cloning is cheap.
///
/// ```no_run
/// use residuum::{Model, analysis::sae::Transcoders};
///
/// let model = Model::load("google/gemma-2-2b")?;
/// let transcoders = Transcoders::load("mwhanna/gemma-scope-transcoders", &model, |_, _, _| ())?;
/// assert_eq!(transcoders.iter().count(), model.dims().layers);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Transcoders {
    name: String,
    /// An entry for each layer of the model.
    layers: Arc<[Option<Transcoder>]>,
    output: SiteKind,
    width: usize,
}

impl Transcoders {
    /// Opens a folder, a repository of the hub, or a folder in one as `org/name:folder`. It may be:
    ///
    /// - a set of circuit-tracer, with its `config.yaml`: per-layer, skip or cross-layer;
    /// - one transcoder of SAELens, sparsify or Gemma Scope;
    /// - a folder of those, or a name in which `{layer}` stands for each layer's number.
    ///
    /// The files are mapped, and must not be changed in place while this lives. Downloads are
    /// reported as by [`Repo::on_progress`](crate::Repo::on_progress).
    ///
    /// # Errors
    /// If a file is missing or damaged, or the transcoders do not fit the model. Any other kind,
    /// key or tensor is refused by name.
    pub fn load(
        folder_or_id: impl AsRef<Path>,
        model: &Model,
        report: impl Fn(&str, u64, u64) + Send + Sync + 'static,
    ) -> Result<Self> {
        let given = folder_or_id.as_ref();
        let found = find::transcoders(given, model, Arc::new(report))?;
        Self::of(&given.to_string_lossy(), found, model).map_err(|error| match error {
            Error::Input(problem) => Error::file(given, problem),
            other => other,
        })
    }

    /// Whether a folder or an id holds transcoders, rather than an autoencoder.
    ///
    /// # Errors
    /// If its files cannot be read.
    pub fn are_at(folder_or_id: impl AsRef<Path>) -> Result<bool> {
        Ok(find::origin_of_set(folder_or_id.as_ref())?.is_some())
    }

    /// Whether they were trained on sequences that start with the beginning-of-text token, if that is known.
    pub fn prepends_bos(&self) -> Option<bool> {
        self.iter().find_map(|(_, transcoder)| transcoder.origin.prepends_bos)
    }

    /// As [`Sae::prepend_bos`](crate::analysis::sae::Sae::prepend_bos).
    #[must_use]
    pub fn prepend_bos(self, prepends_bos: bool) -> Self {
        self.with_origins(|origin| origin.prepends_bos = Some(prepends_bos))
    }

    /// As [`Sae::trained_on`](crate::analysis::sae::Sae::trained_on).
    #[must_use]
    pub fn trained_on(self, folder_or_id: impl AsRef<Path>) -> Self {
        let name = model_name::to_record(folder_or_id.as_ref());
        self.with_origins(|origin| origin.model = Some(name.clone()))
    }

    /// As [`Sae::for_tokenizer`](crate::analysis::sae::Sae::for_tokenizer).
    #[must_use]
    pub fn for_tokenizer(self, tokenizer: &Tokenizer) -> Self {
        self.with_origins(|origin| origin.coverage.resolve(tokenizer))
    }

    fn with_origins(mut self, change: impl Fn(&mut Origin)) -> Self {
        Arc::make_mut(&mut self.layers)
            .iter_mut()
            .flatten()
            .for_each(|any| change(&mut any.origin));
        self
    }

    pub(super) fn of(name: &str, found: Vec<Transcoder>, model: &Model) -> Result<Self> {
        let first = found.first().ok_or_else(|| Error::Input("there is no transcoder".into()))?;
        let output = first.place.output;
        let mut layers = vec![None; model.dims().layers];
        for transcoder in found {
            let layer = transcoder.place.layer;
            check_fit(&transcoder, model)?;
            ensure!(
                transcoder.place.output == output,
                "the transcoders must predict one kind of site, not {} and {}",
                output.at(layer),
                transcoder.output()
            );
            ensure!(layers[layer].is_none(), "layer {layer} has two transcoders");
            layers[layer] = Some(transcoder);
        }
        Ok(Self { name: name.into(), layers: layers.into(), output, width: model.dims().d_model })
    }

    /// Refuses a model that they cannot have been made for.
    ///
    /// # Errors
    /// If it has another depth or width, or lacks their sites.
    pub fn check_fit(&self, model: &Model) -> Result<()> {
        let (own, layers) = (self.layers.len(), model.dims().layers);
        ensure!(own == layers, "the transcoders are for {own} layers, and the model has {layers}");
        self.iter().try_for_each(|(_, transcoder)| check_fit(transcoder, model))
    }

    /// The folder or id that they were opened from.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// One layer's transcoder, if it has one.
    pub fn layer(&self, layer: usize) -> Option<&Transcoder> {
        self.layers.get(layer)?.as_ref()
    }

    /// The same, or an error that says so.
    ///
    /// # Errors
    /// If the layer has no transcoder.
    pub fn require(&self, layer: usize) -> Result<&Transcoder> {
        self.layer(layer).ok_or_else(|| Error::Input(format!("layer {layer} has no transcoder")))
    }

    /// The transcoders, each with its layer.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &Transcoder)> {
        self.layers.iter().enumerate().filter_map(|(layer, any)| Some((layer, any.as_ref()?)))
    }

    /// The kind of site that they predict.
    pub fn output(&self) -> SiteKind {
        self.output
    }

    /// What they make of one layer's output. `input` is what its transcoder reads, and `features`
    /// has, for each layer up to this one, each position's features.
    ///
    /// # Errors
    /// If the layer has no transcoder, or the features are not of these layers and positions.
    pub fn reconstruct(
        &self,
        layer: usize,
        input: &Activations,
        features: &[Vec<Active>],
    ) -> Result<Activations> {
        let own = self.require(layer)?;
        let kernels = &own.kernels;
        let positions = input.positions();
        let mut output = match &own.skip {
            Some(skip) => kernels.multiply_rows(input.rows(), skip.weights(), None)?,
            None => Matrix::zeros(positions, self.width),
        };
        output.for_each_row(|_, row| kernels.add_times(row, 1.0, &own.decoder_bias));
        for (source, writer) in self.iter().filter(|(_, writer)| writer.writes_at(layer)) {
            let by_position = features.get(source).filter(|rows| rows.len() == positions);
            let by_position = by_position.ok_or_else(|| {
                Error::Input(format!("layer {source} needs features at {positions} positions"))
            })?;
            output.rows_mut().into_par_iter().zip(by_position).try_for_each(|(row, active)| {
                let directions = writer.decoder_rows(active.iter().map(|pair| pair.0), layer)?;
                for (direction, &(_, value)) in directions.iter().zip(active) {
                    kernels.add_times(row, value, direction);
                }
                Ok::<_, Error>(())
            })?;
        }
        Ok(Activations::from(&output))
    }

    /// The `count` contexts in which each of some features is most active. A feature is given as
    /// its layer and its index.
    ///
    /// # Errors
    /// As for [`Model::collect`], and if there is no such feature.
    pub fn triggers(
        &self,
        model: &Model,
        corpus: &dyn Corpus,
        features: &[(usize, usize)],
        count: usize,
    ) -> Result<Vec<Triggers>> {
        let contexts = features.len().saturating_mul(count);
        limits::check("the number of contexts", contexts, limits::CONTEXTS)?;
        let mut layers = Vec::new();
        for &(layer, feature) in features {
            self.require(layer)?.checked([feature])?;
            layers.push(layer);
        }
        layers.sort_unstable();
        layers.dedup();
        let used = layers.iter().map(|&layer| self.require(layer)).collect::<Result<Vec<_>>>()?;
        let sites: Vec<_> = used.iter().map(|transcoder| transcoder.input()).collect();
        let mut triggers = vec![Triggers::default(); features.len()];
        model.collect(corpus, &sites, |tokens, tables| {
            let encoded = used.iter().zip(tables).map(|(transcoder, rows)| transcoder.encode(rows));
            let encoded = encoded.collect::<Result<Vec<_>>>()?;
            triggers.par_iter_mut().zip(features).try_for_each(|(triggers, &(layer, feature))| {
                let nth = layers.partition_point(|&other| other < layer);
                used[nth].origin.coverage.show(triggers, tokens, &encoded[nth], feature, count)
            })
        })?;
        Ok(triggers)
    }
}

fn check_fit(transcoder: &Transcoder, model: &Model) -> Result<()> {
    let dims = model.dims();
    let layer = transcoder.place.layer;
    let last = layer.saturating_add(transcoder.reach() - 1);
    ensure!(
        last < dims.layers,
        "a transcoder writes at layer {last}, and the model has {} layers",
        dims.layers
    );
    model.check_site(transcoder.input())?;
    model.check_site(transcoder.output())?;
    let width = transcoder.encoder.columns();
    ensure!(
        width == dims.d_model,
        "the transcoder of layer {layer} is for a stream of {width} values, and this model's has {}",
        dims.d_model
    );
    Ok(())
}
