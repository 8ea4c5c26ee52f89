//! One layer's folder, as SAELens, sparsify or Gemma Scope saves it.

use std::path::Path;

use serde_json::json;

use super::{
    Gate, Place, Transcoder,
    weights::{self, GEMMA_SCOPE_2, SAELENS, SPARSIFY},
};
use crate::analysis::vectors::SameLength;
use crate::{
    Error, Model, Result,
    analysis::{
        sae::{
            formats::{Activation, Description, Library, Role},
            location::Location,
        },
        tokens,
    },
    files,
    kernels::Matrix,
    tensors::{StoredMatrix, TensorWriter},
};

pub(super) fn read(location: &Location, model: &Model) -> Result<Transcoder> {
    let description = Description::read(location)?;
    let (Some(input), Role::Transcoder(output)) = (&description.input, &description.role) else {
        let problem = "this is an autoencoder, or nothing in its files says that it is a transcoder \
                       and what it reads. One of Gemma Scope needs folders like transcoders/layer_7";
        return Err(Error::file(&location.given, problem));
    };
    let mut place = Place::of_hooks(model, [input, output])?;
    place.input = description.origin.site(place.input.at(place.layer)).kind();
    let names = match description.library {
        Library::SaeLens | Library::GemmaScope => SAELENS,
        Library::Sparsify => SPARSIFY,
        Library::GemmaScope2 => GEMMA_SCOPE_2,
    };
    let file = weights::open(&description.weights(location)?)?;
    let has_thresholds = description.activation == Activation::JumpRelu;
    weights::check_presence(&file, names.threshold, Some(has_thresholds))?;
    weights::check_presence(&file, names.skip, description.has_skip)?;
    let mut transcoder = weights::read(model, place, &names, &file, None)?;
    let found = [transcoder.encoder.columns(), transcoder.features()];
    if description
        .sizes
        .iter()
        .zip(found)
        .any(|(stated, found)| stated.is_some_and(|size| size != found))
    {
        let [width, features] = found;
        let problem =
            format!("its config has other sizes than these {features} features of {width} values");
        return Err(Error::file(file.path(), problem));
    }

    if let Activation::TopK(count) = description.activation {
        transcoder.gate = Gate::Largest(count);
    }
    if let (Gate::Above(thresholds), Library::SaeLens) = (&mut transcoder.gate, description.library)
    {
        // SAELens applies ReLU as well as the threshold.
        thresholds.iter_mut().for_each(|threshold| *threshold = threshold.max(0.0));
    }
    if description.subtracts {
        let encoder = transcoder.encoder.weights().transposed();
        let shift = model.kernels().multiply_rows([&transcoder.decoder_bias[..]], encoder, None)?;
        model.kernels().add_times(&mut transcoder.encoder_bias, -1.0, &shift[0]);
    }
    if description.rescales {
        transcoder.fold_decoder_lengths()?;
    }
    if description.origin.centres(model, transcoder.input()) {
        transcoder.fold_centring()?;
    }
    transcoder.origin = description.origin;
    Ok(transcoder)
}

fn in_memory(matrix: &StoredMatrix) -> Result<Matrix> {
    matrix.gather_rows(0..matrix.rows())
}

impl Transcoder {
    /// Makes the weights count each feature in lengths of its direction. They are then in memory.
    fn fold_decoder_lengths(&mut self) -> Result<()> {
        let mut encoder = in_memory(&self.encoder)?;
        let mut decoder = in_memory(&self.decoder.rows)?;
        for (feature, bias) in self.encoder_bias.iter_mut().enumerate() {
            let length = self.kernels.inner(&decoder[feature], &decoder[feature]).sqrt();
            encoder[feature].iter_mut().for_each(|weight| *weight *= length);
            *bias *= length;
            let divisor = length.max(f32::MIN_POSITIVE);
            decoder[feature].iter_mut().for_each(|weight| *weight /= divisor);
        }
        self.encoder = StoredMatrix::from(&encoder);
        self.decoder.rows = StoredMatrix::from(&decoder);
        Ok(())
    }

    /// Makes the weights remove each input's mean, as the stream that they were trained on had none.
    fn fold_centring(&mut self) -> Result<()> {
        let centred = |by_output: &StoredMatrix| {
            let mut rows = in_memory(by_output)?;
            rows.for_each_row(|_, row| tokens::centre(row));
            Ok::<_, Error>(StoredMatrix::from(&rows))
        };
        self.encoder = centred(&self.encoder)?;
        if let Some(skip) = self.skip.take() {
            self.skip = Some(centred(&skip.transposed())?.transposed());
        }
        Ok(())
    }

    /// Writes the files of SAELens into a folder that exists.
    pub(super) fn write_into(&self, folder: &Path) -> Result<()> {
        let features = self.features();
        let width = self.encoder.columns();
        let mut config = json!({
            "d_in": width, "d_out": width, "d_sae": features, "dtype": "float32", "device": "cpu",
            "apply_b_dec_to_input": false, "normalize_activations": "none", "reshape_activations": "none",
            "metadata": {
                "sae_lens_version": "6.0.0",
                "hook_name": self.input().to_string(),
                "hook_name_out": self.output().to_string(),
            },
        });
        // Any centring is in the weights by now.
        self.origin.write(&mut config["metadata"], true);
        let mut tensors = TensorWriter::new()
            .matrix(SAELENS.encoder, &in_memory(&self.encoder)?.transposed())
            .matrix(SAELENS.decoder, &in_memory(&self.decoder.rows)?)
            .tensor(SAELENS.encoder_bias, &[features], &self.encoder_bias)
            .tensor(SAELENS.decoder_bias, &[width], &self.decoder_bias);
        let gate = match &self.gate {
            Gate::Largest(count) => {
                config["k"] = (*count).into();
                "topk"
            }
            Gate::LargestOfAnySign(_) => {
                return Err(Error::Input("SAELens has no TopK that keeps negative values".into()));
            }
            Gate::Above(thresholds) => {
                tensors = tensors.tensor(SAELENS.threshold, &[features], thresholds);
                "jumprelu"
            }
        };
        let mut kind = "transcoder";
        if let Some(skip) = &self.skip {
            tensors = tensors.matrix(SAELENS.skip, &in_memory(skip)?.transposed());
            kind = "skip_transcoder";
        }
        config["architecture"] = format!("{gate}_{kind}").into();
        files::write(&folder.join("cfg.json"), format!("{config:#}\n").as_bytes())?;
        tensors.write(folder.join("sae_weights.safetensors"))
    }
}
