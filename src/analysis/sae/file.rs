//! The files of SAELens and of sparsify.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Value, json};

use super::{Gate, Sae};
use crate::{
    Error, Repo, Result, Site, SiteKind,
    checkpoint::mapped::{self, Stored},
    error::ensure,
    files,
    kernels::{Kernels, Matrix},
    limits, read,
};

struct Config<'a>(&'a Path, Value);

impl Config<'_> {
    /// A setting, which SAELens 6 may have put under `metadata`.
    fn get(&self, key: &str) -> &Value {
        if self.1[key].is_null() { &self.1["metadata"][key] } else { &self.1[key] }
    }

    /// Refuses a setting that is given and is none of `allowed`.
    fn allow(&self, key: &str, allowed: Value) -> Result<&Value> {
        let found = self.get(key);
        if found.is_null() || allowed.as_array().is_some_and(|allowed| allowed.contains(found)) {
            return Ok(found);
        }
        let supported = format!("expected it absent, or one of {allowed}");
        Err(Error::Unsupported {
            path: self.0.into(),
            setting: key.into(),
            value: found.to_string(),
            supported,
        })
    }

    fn size(&self, name: &str, found: &Value) -> Result<usize> {
        let size =
            found.as_u64().and_then(|size| usize::try_from(size).ok()).filter(|&size| size > 0);
        size.ok_or_else(|| {
            Error::file(
                self.0,
                format!("expected `{name}` to be a whole number above 0, not {found}"),
            )
        })
    }
}

struct Tensors<'a>(&'a Path, BTreeMap<String, Stored>);

impl Tensors<'_> {
    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self
            .1
            .remove(name)
            .ok_or_else(|| Error::file(self.0, format!("tensor `{name}` is missing")))?;
        if tensor.shape != shape {
            return Err(Error::file(
                self.0,
                format!(
                    "tensor `{name}` has shape {:?}, but cfg.json calls for {shape:?}",
                    tensor.shape
                ),
            ));
        }
        tensor.to_vec()
    }

    fn matrix(&mut self, name: &str, rows: usize, columns: usize) -> Result<Matrix> {
        Ok(Matrix::from_rows(columns, self.take(name, &[rows, columns])?.chunks(columns)))
    }
}

/// sparsify names a folder after the module whose output it reads, such as `layers.6` or `h.6.mlp`.
fn module_site(name: &str) -> Option<Site> {
    match name.rsplit(['/', '\\']).find(|part| !part.is_empty())?.split('.').collect::<Vec<_>>()[..]
    {
        ["layers" | "h", layer] => Some(SiteKind::ResidPost.at(layer.parse().ok()?)),
        ["layers" | "h", layer, "mlp"] => Some(SiteKind::MlpOut.at(layer.parse().ok()?)),
        ["layers" | "h", layer, "attn" | "attention" | "self_attn"] => {
            Some(SiteKind::AttnOut.at(layer.parse().ok()?))
        }
        _ => None,
    }
}

impl Sae {
    /// Opens a folder that SAELens or sparsify saved, or one on the hub as `org/name:folder`.
    /// The kinds are standard, TopK and JumpReLU.
    ///
    /// # Errors
    /// If a file is missing or damaged. Any other kind, setting or tensor is refused by name.
    pub fn load(folder_or_id: impl AsRef<Path>) -> Result<Self> {
        let given = folder_or_id.as_ref();
        let inside = given.to_str().filter(|_| !given.exists()).and_then(|id| id.split_once(':'));
        let repo = Repo::open(inside.map_or(given, |(id, _)| Path::new(id)))?;
        let prefix = inside
            .map_or(String::new(), |(_, folder)| format!("{}/", folder.trim_end_matches('/')));
        let find = |names: &[&str]| {
            let full: Vec<_> = names.iter().map(|name| format!("{prefix}{name}")).collect();
            let found = repo.find(&full.iter().map(String::as_str).collect::<Vec<_>>())?;
            found.ok_or_else(|| Error::file(given, format!("there is no {}", names.join(" or "))))
        };
        let config_path = find(&["cfg.json"])?.1;
        let config = Config(&config_path, read::json(&config_path, limits::CONFIG_BYTES)?);
        config.allow("normalize_activations", json!(["none", false]))?;
        config.allow("reshape_activations", json!(["none", "hook_z"]))?;
        config.allow("hook_head_index", json!([]))?;
        config.allow("activation", json!(["topk"]))?;
        for key in ["finetuning_scaling_factor", "transcode", "skip_connection", "signed"] {
            config.allow(key, json!([false]))?;
        }
        let architecture = config.allow("architecture", json!(["standard", "topk", "jumprelu"]))?;
        let functions = [
            config.allow("activation_fn_str", json!(["relu", "topk"]))?,
            config.allow("activation_fn", json!(["relu", "topk"]))?,
        ];
        let scaling = if architecture == "topk" { json!([true, false]) } else { json!([false]) };
        let rescales = config.allow("rescale_acts_by_decoder_norm", scaling)? == true;
        let subtracts = config.allow("apply_b_dec_to_input", json!([true, false]))? != false;

        let (which, path) = find(&["sae_weights.safetensors", "sae.safetensors"])?;
        let (sparsify, mut tensors) = (which == 1, Tensors(&path, mapped::open(&path)?));
        let width = config.size("d_in", config.get("d_in"))?;
        let stated =
            ["d_sae", "num_latents"].into_iter().find(|key| config.get(key).as_u64() > Some(0));
        let count = match stated {
            Some(key) => config.size(key, config.get(key))?,
            None => config
                .size("expansion_factor", config.get("expansion_factor"))?
                .saturating_mul(width),
        };
        let gate = if sparsify || architecture == "topk" || functions.contains(&&json!("topk")) {
            let old = &config.get("activation_fn_kwargs")["k"];
            Gate::Top(config.size("k", if old.is_null() { config.get("k") } else { old })?)
        } else if architecture == "jumprelu" {
            Gate::Above(tensors.take("threshold", &[count])?)
        } else {
            Gate::All
        };
        let (mut encoder, mut encoder_bias, site) = if sparsify {
            let site = module_site(inside.map_or(&*given.to_string_lossy(), |(_, folder)| folder));
            (
                tensors.matrix("encoder.weight", count, width)?,
                tensors.take("encoder.bias", &[count])?,
                site,
            )
        } else {
            let site = ["hook_name", "hook_point"]
                .iter()
                .find_map(|key| config.get(key).as_str()?.parse().ok());
            (
                tensors.matrix("W_enc", width, count)?.transposed(),
                tensors.take("b_enc", &[count])?,
                site,
            )
        };
        let (mut decoder, decoder_bias) =
            (tensors.matrix("W_dec", count, width)?, tensors.take("b_dec", &[width])?);
        // Early releases stored a factor for each feature, which was never anything but 1.
        let is_idle = |tensor: &Stored| {
            tensor.name == "scaling_factor"
                && tensor.to_vec().is_ok_and(|all| all.iter().all(|&x| x == 1.0))
        };
        if let Some(Stored { name, .. }) = tensors.1.values().find(|tensor| !is_idle(tensor)) {
            return Err(Error::file(
                &path,
                format!("tensor `{name}` has no place in a standard, TopK or JumpReLU autoencoder"),
            ));
        }
        let kernels = Kernels::default();
        // Such a feature is counted in lengths of its direction, which the weights can do as well.
        for feature in (0..count).filter(|_| rescales) {
            let length = kernels.dot(decoder.row(feature), decoder.row(feature)).sqrt();
            encoder.row_mut(feature).iter_mut().for_each(|x| *x *= length);
            encoder_bias[feature] *= length;
            decoder.row_mut(feature).iter_mut().for_each(|x| *x /= length.max(f32::MIN_POSITIVE));
        }
        // TransformerLens's centring touches whatever is written to the stream.
        let inner = [
            SiteKind::Q,
            SiteKind::K,
            SiteKind::V,
            SiteKind::Z,
            SiteKind::MlpPre,
            SiteKind::MlpPost,
        ];
        let centred = config.get("model_from_pretrained_kwargs")["center_writing_weights"] == true
            && site.is_some_and(|site: Site| !inner.contains(&site.kind));
        Ok(Self {
            encoder,
            decoder,
            encoder_bias,
            decoder_bias,
            subtracts,
            gate,
            site,
            centred,
            kernels,
        })
    }

    /// Writes a new folder that SAELens loads.
    ///
    /// # Errors
    /// If the folder holds anything or cannot be written, or the autoencoder is centred, which that format cannot say.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        ensure!(!self.centred, "SAELens's files cannot say that rows are centred");
        let (width, count) = (self.width(), self.features());
        let mut config = json!({
            "d_in": width, "d_sae": count, "dtype": "float32", "device": "cpu", "architecture": "standard",
            "apply_b_dec_to_input": self.subtracts, "normalize_activations": "none", "reshape_activations": "none",
            "metadata": {"sae_lens_version": "6.0.0", "hook_name": self.site.map(|site| site.to_string())},
        });
        let (encoder, decoder) = (self.encoder.transposed().to_vec(), self.decoder.to_vec());
        let mut tensors = vec![
            ("W_enc", files::view(&[width, count], &encoder)),
            ("W_dec", files::view(&[count, width], &decoder)),
            ("b_enc", files::view(&[count], &self.encoder_bias)),
            ("b_dec", files::view(&[width], &self.decoder_bias)),
        ];
        match &self.gate {
            Gate::All => {}
            Gate::Top(k) => {
                (config["architecture"], config["k"]) = ("topk".into(), (*k).into());
                config["rescale_acts_by_decoder_norm"] = false.into();
            }
            Gate::Above(thresholds) => {
                config["architecture"] = "jumprelu".into();
                tensors.push(("threshold", files::view(&[count], thresholds)));
            }
        }
        files::write_folder(folder.as_ref(), |folder| {
            files::write(&folder.join("cfg.json"), format!("{config:#}\n").as_bytes())?;
            files::write_tensors(&folder.join("sae_weights.safetensors"), tensors, ("format", "pt"))
        })
    }
}
