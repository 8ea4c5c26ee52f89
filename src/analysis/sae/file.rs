//! An autoencoder's weights, as SAELens, sparsify and Gemma Scope store them.

use std::{collections::BTreeSet, path::Path};

use serde_json::json;

use super::{
    Gate, Normalization, Sae,
    formats::{Activation, Description, Library, Role},
    location::Location,
};
use crate::analysis::vectors::SameLength;
use crate::{
    Error, Result, SiteKind,
    error::ensure,
    files,
    kernels::{Kernels, Matrix},
    tensors::{TensorFile, TensorWriter},
};

/// A file of weights, and which of its tensors have been given a place.
struct Tensors {
    file: TensorFile,
    taken: BTreeSet<&'static str>,
}

impl Tensors {
    fn open(path: &Path) -> Result<Self> {
        let is_npz = path.extension().is_some_and(|extension| extension == "npz");
        let file = if is_npz { TensorFile::open_npz(path) } else { TensorFile::open(path) }?;
        Ok(Self { file, taken: BTreeSet::new() })
    }

    fn take(&mut self, name: &'static str, shape: &[usize]) -> Result<Vec<f32>> {
        if let Some(stored) = self.file.shape(name).filter(|&stored| stored != shape) {
            let problem = format!(
                "tensor `{name}` has shape {stored:?}, but the autoencoder's sizes call for {shape:?}"
            );
            return Err(Error::file(self.file.path(), problem));
        }
        self.taken.insert(name);
        self.file.values(name)
    }

    fn matrix(&mut self, name: &'static str, rows: usize, columns: usize) -> Result<Matrix> {
        Matrix::stack(columns, self.take(name, &[rows, columns])?.chunks(columns))
    }

    /// Refuses any tensor that has no place, since it would change the arithmetic.
    fn finish(self) -> Result<()> {
        // Early releases of SAELens stored a factor for each feature, which was never anything but 1.
        let is_idle = |name: &str| {
            name == "scaling_factor"
                && self.file.values(name).is_ok_and(|factors| factors.iter().all(|&x| x == 1.0))
        };
        let Some(name) =
            self.file.names().find(|name| !self.taken.contains(name) && !is_idle(name))
        else {
            return Ok(());
        };
        let problem = format!("tensor `{name}` has no place in this kind of autoencoder");
        Err(Error::file(self.file.path(), problem))
    }
}

impl Sae {
    /// Opens a folder that SAELens or sparsify saved, or one on the hub as `org/name:folder`.
    /// The kinds are standard, gated, TopK and JumpReLU.
    ///
    /// A folder of Gemma Scope, with `params.npz` or `params.safetensors`, opens too, such as
    /// `google/gemma-scope-2b-pt-res:layer_20/width_16k/average_l0_71`. Unless it has a
    /// `config.json`, the names of the folders around it give its site.
    ///
    /// One whose `normalize_activations` is `expected_average_only_in` was trained on rows that were
    /// all multiplied by one `factor`, which its files do not hold. SAELens lists it as
    /// `norm_scaling_factor`. Any other takes `None`.
    ///
    /// # Errors
    /// If a file is missing or damaged, or the factor is missing, of no use or not above 0. Any other
    /// kind, key or tensor is refused by name.
    pub fn load(folder_or_id: impl AsRef<Path>, factor: Option<f32>) -> Result<Self> {
        let is_positive = |factor: f32| factor.is_normal() && factor > 0.0;
        ensure!(factor.is_none_or(is_positive), "the scaling factor must be above 0");
        let given = folder_or_id.as_ref();
        let location = Location::open(given)?;
        let description = Description::read(&location)?;
        // A config that is refused costs no download.
        check_use(&description, given, factor.is_some())?;
        let mut sae =
            Self::assemble(&description, Tensors::open(&description.weights(&location)?)?)?;
        if description.rescales {
            sae.fold_decoder_lengths();
        }
        let is_gemma_scope =
            matches!(description.library, Library::GemmaScope | Library::GemmaScope2);
        // Gemma multiplies its embeddings by the root of their width, and training took them before that.
        let is_unscaled = is_gemma_scope && sae.site == Some(SiteKind::Embed.at(0));
        if let Some(factor) = factor.or(is_unscaled.then(|| (sae.width() as f32).sqrt().recip())) {
            sae.fold_input_factor(factor);
        }
        match description.role {
            Role::Either if is_gemma_scope => sae.may_transcode = true,
            Role::Either => sae.refuse_early_transcoder(&description)?,
            _ => {}
        }
        Ok(sae)
    }

    fn assemble(description: &Description, mut tensors: Tensors) -> Result<Self> {
        // The second release of Gemma Scope spells its two matrices in lower case.
        let [encoder, decoder] = if tensors.file.shape("w_dec").is_some() {
            ["w_enc", "w_dec"]
        } else {
            ["W_enc", "W_dec"]
        };
        let Some(&[stored_count @ (1..), stored_width @ (1..)]) = tensors.file.shape(decoder)
        else {
            return Err(Error::file(tensors.file.path(), format!("expected a matrix `{decoder}`")));
        };
        let width = description.sizes[0].unwrap_or(stored_width);
        let count = description.sizes[1].unwrap_or(stored_count);
        let gate = match description.activation {
            Activation::Relu => Gate::Relu,
            Activation::TopK(k) => Gate::TopK(k),
            Activation::JumpRelu => Gate::JumpRelu(tensors.take("threshold", &[count])?),
            Activation::Gated => Gate::Gated {
                gate_bias: tensors.take("b_gate", &[count])?,
                log_gain: tensors.take("r_mag", &[count])?,
                magnitude_bias: tensors.take("b_mag", &[count])?,
            },
        };
        let is_sparsify = description.library == Library::Sparsify;
        let encoder = match is_sparsify {
            true => tensors.matrix("encoder.weight", count, width)?,
            false => tensors.matrix(encoder, width, count)?.transposed(),
        };
        let encoder_bias = match gate {
            Gate::Gated { .. } => vec![0.0; count],
            _ => tensors.take(if is_sparsify { "encoder.bias" } else { "b_enc" }, &[count])?,
        };
        let Description { input, origin, .. } = description;
        let sae = Self {
            encoder,
            decoder: tensors.matrix(decoder, count, width)?,
            encoder_bias,
            decoder_bias: tensors.take("b_dec", &[width])?,
            subtracts: description.subtracts,
            gate,
            site: input.as_ref().and_then(|hook| hook.site).map(|site| origin.site(site)),
            hook: input.clone(),
            may_transcode: false,
            normalization: description.normalization,
            origin: origin.clone(),
            centred: None,
            value_bias: Vec::new(),
            kernels: Kernels::default(),
        };
        tensors.finish()?;
        Ok(sae)
    }

    fn length_of_direction(&self, feature: usize) -> f32 {
        let direction = &self.decoder[feature];
        self.kernels.inner(direction, direction).sqrt()
    }

    /// Without their run's config, sparsify's early transcoders look like its autoencoders. But it
    /// kept an autoencoder's directions at length 1 when asked, and never a transcoder's.
    fn refuse_early_transcoder(&self, description: &Description) -> Result<()> {
        let is_unit = |&feature: &usize| (self.length_of_direction(feature) - 1.0).abs() < 0.1;
        let are_units = 2 * (0..self.features()).filter(is_unit).count() >= self.features();
        let is_in_doubt = match description.config.flag_if_any("normalize_decoder")? {
            Some(true) => !are_units,
            Some(false) => self.site.is_some_and(|site| site.kind() == SiteKind::MlpRaw),
            None => false,
        };
        if !is_in_doubt {
            return Ok(());
        }
        let problem = "`transcode` is missing, and the decoder is not normalised, so this may be an \
                       autoencoder or one of sparsify's early transcoders. Put the run's config.json \
                       beside its folder, or one that holds {\"transcode\": false} or true";
        Err(description.config.invalid(problem.into()))
    }

    /// Makes the weights count each feature in lengths of its direction.
    fn fold_decoder_lengths(&mut self) {
        for feature in 0..self.features() {
            let length = self.length_of_direction(feature);
            self.encoder[feature].iter_mut().for_each(|weight| *weight *= length);
            self.encoder_bias[feature] *= length;
            let divisor = length.max(f32::MIN_POSITIVE);
            self.decoder[feature].iter_mut().for_each(|weight| *weight /= divisor);
        }
    }

    /// Makes the weights multiply each row by a factor on its way in, and divide it on its way out.
    fn fold_input_factor(&mut self, factor: f32) {
        self.encoder.for_each_row(|_, row| row.iter_mut().for_each(|weight| *weight *= factor));
        self.decoder.for_each_row(|_, row| row.iter_mut().for_each(|weight| *weight /= factor));
        self.decoder_bias.iter_mut().for_each(|bias| *bias /= factor);
    }

    /// Writes a new folder that SAELens loads.
    ///
    /// # Errors
    /// If the folder holds anything or cannot be written, or the autoencoder has been
    /// [`centred`](Self::centred), which that format cannot say.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        ensure!(self.centred != Some(true), "SAELens's files cannot say that rows are centred");
        let width = self.width();
        let count = self.features();
        let normalization = match self.normalization {
            Normalization::None => "none",
            Normalization::ConstantNorm => "constant_norm_rescale",
            Normalization::LayerNorm => "layer_norm",
        };
        let mut config = json!({
            "d_in": width, "d_sae": count, "dtype": "float32", "device": "cpu", "architecture": "standard",
            "apply_b_dec_to_input": self.subtracts, "normalize_activations": normalization, "reshape_activations": "none",
            "metadata": {"sae_lens_version": "6.0.0", "hook_name": self.site.map(|site| site.to_string())},
        });
        self.origin.write(&mut config["metadata"], self.centred == Some(false));
        let mut tensors = TensorWriter::new()
            .matrix("W_enc", &self.encoder.transposed())
            .matrix("W_dec", &self.decoder)
            .tensor("b_dec", &[width], &self.decoder_bias);
        let encoder_bias = ("b_enc", &self.encoder_bias);
        let by_feature = match &self.gate {
            Gate::Relu => vec![encoder_bias],
            Gate::TopK(k) => {
                config["architecture"] = "topk".into();
                config["k"] = (*k).into();
                config["rescale_acts_by_decoder_norm"] = false.into();
                vec![encoder_bias]
            }
            Gate::JumpRelu(thresholds) => {
                config["architecture"] = "jumprelu".into();
                vec![encoder_bias, ("threshold", thresholds)]
            }
            Gate::Gated { gate_bias, log_gain, magnitude_bias } => {
                config["architecture"] = "gated".into();
                vec![("b_gate", gate_bias), ("r_mag", log_gain), ("b_mag", magnitude_bias)]
            }
        };
        for (name, values) in by_feature {
            tensors = tensors.tensor(name, &[count], values);
        }
        files::write_folder(folder.as_ref(), |folder| {
            files::write(&folder.join("cfg.json"), format!("{config:#}\n").as_bytes())?;
            tensors.write(folder.join("sae_weights.safetensors"))
        })
    }
}

/// Refuses a transcoder, and a scaling factor that is missing or has no use.
fn check_use(description: &Description, given: &Path, has_factor: bool) -> Result<()> {
    const KEY: &str = "normalize_activations";
    let Description { role, has_skip, lacks_factor, config, .. } = description;
    if matches!(role, Role::Transcoder(_)) {
        let problem = "this is a transcoder, which predicts a module's output from its input, and an \
                       autoencoder is needed here";
        return Err(Error::file(given, problem));
    }
    if *has_skip == Some(true) {
        return Err(config.invalid("only a transcoder may have a skip connection".into()));
    }
    match (lacks_factor, has_factor) {
        (true, false) => {
            let advice = "its inputs were scaled by a factor that the files do not hold. Give it with \
                          --norm-scaling-factor: SAELens lists it as `norm_scaling_factor` in \
                          pretrained_saes.yaml, and it is 1 if the weights include it";
            Err(config.refuse(KEY, advice))
        }
        (false, true) => {
            let value = config.value(KEY);
            Err(config.invalid(format!("`{KEY}` is {value}, which takes no scaling factor")))
        }
        _ => Ok(()),
    }
}
