//! Making a set of transcoders, and saving it.

use std::path::{Path, PathBuf};

use super::{Decoder, Gate, Place, Transcoder, Transcoders};
use crate::analysis::vectors::SameLength;
use crate::{
    Corpus, Error, Model, Result, SiteKind,
    analysis::{
        Progress,
        sae::{Training, learner::Learner, train::learn},
        tokens,
    },
    error::ensure,
    files,
    tensors::StoredMatrix,
};

impl Transcoders {
    /// Trains a TopK transcoder for each of some layers in turn, from the MLP's input after its norm
    /// to what it adds to the stream. Each is trained as [`train`](crate::analysis::sae::train) does.
    ///
    /// Each layer's state is saved in the file that [`state_of`](Self::state_of) makes of `state`.
    /// A call that finds those files goes on from them. The caller removes them.
    ///
    /// # Errors
    /// As for [`train`](crate::analysis::sae::train), and if a layer is named twice or has no MLP.
    pub fn train(
        model: &Model,
        corpus: &dyn Corpus,
        layers: &[usize],
        settings: &Training,
        state: Option<&Path>,
        progress: Progress,
    ) -> Result<Self> {
        for (nth, &layer) in layers.iter().enumerate() {
            model.mlp(layer)?;
            ensure!(!layers[..nth].contains(&layer), "layer {layer} is named twice");
        }
        let mut trained = Vec::new();
        let mut memory = Vec::new();
        for (nth, &layer) in layers.iter().enumerate() {
            let place = Place { layer, input: SiteKind::MlpNormed, output: SiteKind::MlpOut };
            let [input, output] = [place.input, place.output].map(|kind| kind.at(layer));
            let state = state.map(|state| Self::state_of(state, layer));
            let in_all = |done: u64, steps: u64| {
                progress(nth as u64 * steps + done, steps.saturating_mul(layers.len() as u64));
            };
            let learner =
                learn(model, corpus, Some(input), output, settings, state.as_deref(), &in_all)?;
            let mut transcoder = Transcoder::learned(learner, place);
            transcoder.origin.warnings = model.warnings().clone();
            let values = 2 * transcoder.features() * model.dims().d_model;
            memory.push(model.reserve("the trained transcoders", values * size_of::<f32>())?);
            trained.push(transcoder);
        }
        Self::of("trained", trained, model)
    }

    /// Where [`train`](Self::train) keeps one layer's state: `state`, a dot and the layer.
    pub fn state_of(state: &Path, layer: usize) -> PathBuf {
        let mut name = state.as_os_str().to_owned();
        name.push(format!(".{layer}"));
        name.into()
    }

    /// Writes a new folder with a folder `layer_N` for each transcoder, which SAELens loads. It has had
    /// TopK transcoders since release 6.60.
    ///
    /// # Errors
    /// If the folder holds anything or cannot be written, or the features cross layers, which that
    /// format cannot say.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let is_per_layer = self.iter().all(|(_, transcoder)| transcoder.decoder.stride == 1);
        ensure!(is_per_layer, "SAELens's files cannot hold a cross-layer transcoder");
        files::write_folder(folder.as_ref(), |folder| {
            self.iter().try_for_each(|(layer, transcoder)| {
                let inner = folder.join(format!("layer_{layer}"));
                std::fs::create_dir(&inner).map_err(Error::io(&inner))?;
                transcoder.write_into(&inner)
            })
        })
    }
}

impl Transcoder {
    /// What has been learned, with the standardizing of the input folded into the encoder.
    fn learned(learner: Learner, place: Place) -> Self {
        let kernels = learner.kernels;
        let mut encoder = learner.encoder.values;
        let mut encoder_bias = learner.encoder_bias.values.to_vec();
        if let Some(standardizer) = &learner.standardizer {
            encoder.for_each_row(|_, row| tokens::scale_by(row, &standardizer.gain));
            for (bias, row) in encoder_bias.iter_mut().zip(encoder.iter()) {
                *bias -= kernels.inner(row, &standardizer.mean);
            }
        }
        Self {
            place,
            encoder: StoredMatrix::from(&encoder),
            encoder_bias,
            gate: Gate::Largest(learner.settings.active),
            decoder: Decoder { rows: (&learner.decoder.values).into(), stride: 1, own: 0 },
            decoder_bias: learner.decoder_bias.values.to_vec(),
            skip: None,
            origin: Default::default(),
            kernels,
        }
    }
}
