//! Which model a dictionary was trained on, and how that model was loaded and run.
//!
//! TransformerLens can rewrite a model's weights in ways that leave its output alone and change its
//! activations. SAELens had it do so by default until release 3.19.2, and since then only as
//! `model_from_pretrained_kwargs` asks. Two of those rewrites reach a site:
//!
//! - `center_writing_weights` removes the mean of all that is written to the stream, under LayerNorm;
//! - `fold_value_biases` moves the values' bias, with that of the norm before it if `fold_ln` is set
//!   too, out of the values and `z` and into attention's output.
//!
//! We run the weights as they are, so the same changes are made to each row instead.

use std::path::Path;

use serde_json::{Value, json};

use super::{Sae, coder::Coder, coverage::Coverage, formats::UNKNOWN_KEY, model_name};
use crate::{
    Model, Result, Site, SiteKind, Warnings, config::Config, error::ensure, text::Tokenizer,
    weights::Qkv,
};

/// The first release of SAELens that left the weights alone by default.
const UNPROCESSED_SINCE: [u64; 3] = [3, 19, 2];
const OPTIONS: &str = "model_from_pretrained_kwargs";
const WARNINGS: &str = "residuum_warnings";
const CENTRING: &str = "center_writing_weights";
const TRAINING_VERSION: &str = "sae_lens_training_version";

#[derive(Clone, Debug, Default)]
pub(super) struct Origin {
    /// The release that trained it, if that rewrote the weights by default.
    early_release: Option<String>,
    /// What was passed to TransformerLens.
    pub options: Value,
    /// The model's name, as the files have it.
    pub model: Option<String>,
    /// Whether its sequences started with the beginning-of-text token, if that is known.
    pub prepends_bos: Option<bool>,
    pub coverage: Coverage,
    /// Those of the training, if it was ours.
    pub warnings: Warnings,
}

impl Origin {
    /// Reads the settings of a config that SAELens wrote.
    pub fn of_saelens(config: &Config) -> Result<Self> {
        let mut origin = Self {
            model: config.text_if_any(&["model_name"])?.map(Into::into),
            prepends_bos: config.flag_if_any("prepend_bos")?,
            coverage: Coverage::of_saelens(config)?,
            options: config.value(OPTIONS).clone(),
            early_release: None,
            warnings: Warnings::restore(config.value(WARNINGS), config.path()),
        };
        let options = config.inner(OPTIONS)?;
        for rewrite in [CENTRING, "fold_ln", "fold_value_biases"] {
            options.flag_if_any(rewrite)?;
        }
        options.only(&json!({
            "refactor_factored_attn_matrices": false, "load_in_4bit": false, "load_in_8bit": false,
        }))?;
        // The first three go into the model's name. The rest change no activation beyond its rounding.
        options.ignore(
            "revision checkpoint_value checkpoint_index center_unembed default_* n_ctx first_n_layers \
             *dtype *device* *_implementation trust_remote_code cache_dir local_files_only low_cpu_mem_usage",
        );
        options.finish(UNKNOWN_KEY)?;

        let versions = [TRAINING_VERSION, "sae_lens_version"].map(|key| config.value(key).as_str());
        if config.text(&["model_class_name"], Some("HookedTransformer"))? == "HookedTransformer" {
            origin.early_release = match versions.into_iter().flatten().next() {
                Some(version) => is_early(version).then(|| version.to_owned()),
                // The earliest files state no version, and every later release writes the options.
                None => origin.options.is_null().then(|| "0.0.0".to_owned()),
            };
        } else if let Some(options) = origin.options.as_object_mut() {
            // No other class rewrites the weights.
            options.retain(|name, _| name == "revision");
        }
        Ok(origin)
    }

    /// Adds the settings from which [`of_saelens`](Self::of_saelens) gives this back, less any
    /// centring if that has been `ruled_out`.
    pub fn write(&self, metadata: &mut Value, ruled_out: bool) {
        if let Some(model) = &self.model {
            metadata["model_name"] = json!(model);
        }
        if let Some(prepends_bos) = self.prepends_bos {
            metadata["prepend_bos"] = prepends_bos.into();
        }
        self.coverage.write(metadata);
        self.warnings.store(metadata, WARNINGS);
        if let Some(release) = &self.early_release {
            metadata[TRAINING_VERSION] = json!(release);
        }
        if self.options.is_object() {
            metadata[OPTIONS] = self.options.clone();
        }
        if ruled_out && self.applies(CENTRING) {
            metadata[OPTIONS][CENTRING] = false.into();
        }
    }

    fn applies(&self, option: &str) -> bool {
        self.options[option].as_bool().unwrap_or(self.early_release.is_some())
    }

    /// The site that holds here what a site of this name held in training.
    pub fn site(&self, site: Site) -> Site {
        let layer = site.layer().unwrap_or(0);
        // Once a norm's gain and bias are folded into the projections, these are given unit rows.
        match site.kind() {
            SiteKind::AttnNormed if self.options["fold_ln"] == true => SiteKind::AttnUnit.at(layer),
            SiteKind::MlpNormed if self.options["fold_ln"] == true => SiteKind::MlpUnit.at(layer),
            _ => site,
        }
    }

    /// Whether the config says in so many words that the stream was centred.
    pub fn states_centring(&self) -> bool {
        self.options[CENTRING] == true
    }

    /// Whether the rows at a site had no mean. RMS norms do not remove the mean themselves, so
    /// TransformerLens leaves it under them.
    pub fn centres(&self, model: &Model, site: Site) -> bool {
        self.applies(CENTRING) && is_in_the_stream(site) && model.final_norm().is_centred()
    }

    /// What the rows at a site lacked, or nothing if they lacked nothing.
    fn value_bias(&self, model: &Model, site: Site) -> Result<Vec<f32>> {
        if !self.applies("fold_value_biases") || !matches!(site.kind(), SiteKind::V | SiteKind::Z) {
            return Ok(Vec::new());
        }
        let dims = model.dims().of_layer(site.layer().unwrap_or(0));
        let attention = model.block(site.layer().unwrap_or(0))?.attention();
        let zeros = vec![0.0; dims.d_model];
        let folded_norm = attention.norm_before().filter(|_| self.applies("fold_ln"));
        let input = folded_norm.map_or(&zeros[..], |norm| norm.bias());
        let values = attention.projection(Qkv::Value);
        let bias =
            model.kernels().multiply_rows([input], values.weights(), values.bias())?.to_vec();
        if bias.iter().all(|&value| value == 0.0) {
            return Ok(Vec::new());
        }
        if site.kind() == SiteKind::V {
            return Ok(bias);
        }
        // A head's attention weights sum to one, so its `z` holds its values' bias once.
        let of_head = |head| &bias[dims.columns(dims.kv_head(head))];
        Ok((0..dims.heads).flat_map(of_head).copied().collect())
    }
}

/// Whether a version such as `3.9.0` or `6.0.0-rc.1` is before [`UNPROCESSED_SINCE`].
fn is_early(version: &str) -> bool {
    let numbers = version.split(|character: char| !character.is_ascii_digit());
    let numbers: Vec<u64> = numbers.filter_map(|number| number.parse().ok()).take(3).collect();
    !numbers.is_empty() && numbers[..] < UNPROCESSED_SINCE[..]
}

/// Whether a site is the residual stream, or is added to it.
pub(super) fn is_in_the_stream(site: Site) -> bool {
    use SiteKind::*;
    matches!(
        site.kind(),
        Embed | PosEmbed | ResidPre | AttnOut | ResidMid | MlpIn | MlpOut | ResidPost | Final
    )
}

impl Sae {
    /// The same autoencoder, made to take the rows of `model` at its site, also in
    /// [`encode`](Self::encode) and [`reconstruct`](Self::reconstruct).
    ///
    /// One from SAELens may have been trained on weights that TransformerLens had rewritten, as
    /// every one before release 3.19.2 was. Its rows are then centred, or lose the values' bias.
    ///
    /// # Errors
    /// If its site is unknown or does not fit the model.
    pub fn for_model(self, model: &Model) -> Result<Self> {
        let site = self.site_in(model)?;
        let centres = self.centres_in(model, site);
        let value_bias = self.origin.value_bias(model, site)?;
        Ok(Self { site: Some(site), centred: Some(centres), value_bias, ..self })
    }

    /// The same autoencoder, told which tokens are special. One whose `exclude_special_tokens` is
    /// true needs this before it is measured, since it leaves their positions alone.
    #[must_use]
    pub fn for_tokenizer(mut self, tokenizer: &Tokenizer) -> Self {
        self.origin.coverage.resolve(tokenizer);
        self
    }

    /// Says which model it was trained on. [`save`](Self::save) records that, for
    /// [`model_of`](super::model_of).
    #[must_use]
    pub fn trained_on(mut self, folder_or_id: impl AsRef<Path>) -> Self {
        self.origin.model = Some(model_name::to_record(folder_or_id.as_ref()));
        self
    }

    fn centres_in(&self, model: &Model, site: Site) -> bool {
        self.centred.unwrap_or_else(|| self.origin.centres(model, site))
    }

    /// The site, and how a model's rows there are encoded.
    pub(super) fn coder_in(&self, model: &Model) -> Result<(Site, Coder<'_>)> {
        let site = self.site_in(model)?;
        ensure!(
            self.value_bias == self.origin.value_bias(model, site)?,
            "the autoencoder was trained without the values' bias at {site}; fit it to this model with `for_model` first"
        );
        Ok((site, Coder { sae: self, centres: self.centres_in(model, site) }))
    }
}
