//! A set of circuit-tracer: a `config.yaml`, and files that lie beside it or that it lists.

use std::path::{Path, PathBuf};

use super::{
    Gate, Place, Transcoder,
    find::{Report, reporting},
    weights::{self, CIRCUIT_TRACER, GEMMA_SCOPE_2, Names, SAELENS},
};
use crate::{
    Error, Model, Repo, Result,
    analysis::sae::{
        formats::{Activation, UNKNOWN_KEY},
        hooks::Hook,
        location::Location,
        origin::Origin,
    },
    config::Config,
    files, limits,
};

fn read_config(path: &Path) -> Result<Config> {
    let text = files::read_text(path, limits::CONFIG_BYTES)?;
    Config::new(path, serde_saphyr::from_str(&text).map_err(|error| Error::file(path, error))?)
}

/// Where the set whose `config.yaml` is at `path` is from.
pub(super) fn origin(path: &Path) -> Result<Origin> {
    origin_in(&read_config(path)?)
}

fn origin_in(config: &Config) -> Result<Origin> {
    let mut origin = Origin::default();
    origin.model = config.text_if_any(&["model_name"])?.map(Into::into);
    Ok(origin)
}

/// The activation that the config states. Without one, a file's tensors decide.
fn activation(config: &Config, location: &Location) -> Result<Option<Activation>> {
    // The one published set with TopK does not state its `k`, which circuit-tracer knows by its id.
    let usual = location.given.starts_with("facebook/crv-8b-instruct-transcoders").then_some(128);
    Ok(Some(match config.text_if_any(&["activation"])? {
        None => return Ok(None),
        Some("relu") => Activation::Relu,
        Some("jump_relu" | "jumprelu") => Activation::JumpRelu,
        Some("topk") => Activation::TopK(config.size(&["k"], usual, usize::MAX)?),
        Some(_) => return Err(config.refuse("activation", "expected relu, jump_relu or topk")),
    }))
}

/// Reads the set whose `config.yaml` is at `path`.
pub(super) fn read(
    location: &Location,
    path: &Path,
    model: &Model,
    report: &Report,
) -> Result<Vec<Transcoder>> {
    let config = read_config(path)?;
    let crosses_layers = match config.text(&["model_kind"], None)? {
        "transcoder_set" => false,
        "cross_layer_transcoder" => true,
        _ => {
            let supported = "expected transcoder_set or cross_layer_transcoder";
            return Err(config.refuse("model_kind", supported));
        }
    };
    let hook = |key| Ok::<_, Error>((key, config.text(&[key], None)?));
    let hooks = [hook("feature_input_hook")?, hook("feature_output_hook")?];
    // A file for each layer: a path, or `hf://org/name/path?revision=…`.
    let listed = config.list("transcoders", "files", |file| file.as_str())?;
    let activation = activation(&config, location)?;
    if crosses_layers && matches!(activation, Some(Activation::TopK(_))) {
        return Err(config.refuse("activation", "circuit-tracer has no cross-layer TopK"));
    }
    let origin = origin_in(&config)?;
    // circuit-tracer notes in these where it fetched a set from.
    config.ignore("repo_id revision subfolder scan scan_name");
    config.finish(UNKNOWN_KEY)?;

    let layers = model.dims().layers;
    let is_too_deep = |name: &str| Ok::<_, Error>(location.find_optional(name)?.is_some());
    let has_other_depth = match &listed {
        Some(listed) => listed.len() != layers,
        None if crosses_layers => is_too_deep(&format!("W_enc_{layers}.safetensors"))?,
        None => is_too_deep(&format!("layer_{layers}.safetensors"))?,
    };
    if has_other_depth {
        let problem = format!("these transcoders are not for a model of {layers} layers");
        return Err(Error::file(&location.given, problem));
    }

    let has_thresholds = activation.map(|activation| activation == Activation::JumpRelu);
    let read_layer = |layer: usize| {
        let hooks = hooks.map(|(key, name)| Hook::in_layer(path, key, name, layer));
        let place = Place::of_hooks(model, hooks.each_ref())?;
        let file = match &listed {
            Some(listed) => listed_file(location, path, listed[layer], report)?,
            None if crosses_layers => {
                return read_cross_layer(location, model, place, has_thresholds);
            }
            None => location.find(&[&format!("layer_{layer}.safetensors")])?.1,
        };
        // A list may name Gemma Scope's own files.
        let tensors = weights::open(&file)?;
        let names = if tensors.shape(GEMMA_SCOPE_2.encoder).is_some() {
            GEMMA_SCOPE_2
        } else if file.extension().is_some_and(|extension| extension == "npz") {
            SAELENS
        } else {
            CIRCUIT_TRACER
        };
        weights::check_presence(&tensors, names.threshold, has_thresholds)?;
        let mut transcoder = weights::read(model, place, &names, &tensors, None)?;
        if let Some(Activation::TopK(count)) = activation {
            transcoder.gate = Gate::LargestOfAnySign(count);
        }
        // A set for another model is refused before its other layers are downloaded.
        check_width(&file, &transcoder, model)?;
        Ok(transcoder)
    };
    (0..layers)
        .map(|layer| Ok(Transcoder { origin: origin.clone(), ..read_layer(layer)? }))
        .collect()
}

fn read_cross_layer(
    location: &Location,
    model: &Model,
    place: Place,
    has_thresholds: Option<bool>,
) -> Result<Transcoder> {
    let layer = place.layer;
    let [encoder, encoder_bias, threshold, decoder, decoder_bias] =
        ["W_enc", "b_enc", "threshold", "W_dec", "b_dec"].map(|name| format!("{name}_{layer}"));
    let open = |name: &str| weights::open(&location.find(&[&format!("{name}.safetensors")])?.1);
    let names = Names {
        encoder: &encoder,
        encoder_bias: &encoder_bias,
        threshold: &threshold,
        decoder: &decoder,
        decoder_bias: &decoder_bias,
        ..CIRCUIT_TRACER
    };
    let file = open(&encoder)?;
    weights::check_presence(&file, names.threshold, has_thresholds)?;
    let transcoder = weights::read(model, place, &names, &file, Some(&open(&decoder)?))?;
    check_width(file.path(), &transcoder, model)?;
    Ok(transcoder)
}

fn check_width(path: &Path, transcoder: &Transcoder, model: &Model) -> Result<()> {
    let width = transcoder.encoder.columns();
    let d_model = model.dims().d_model;
    if width == d_model {
        return Ok(());
    }
    let problem = format!("it is for a stream of {width} values, and this model's has {d_model}");
    Err(Error::file(path, problem))
}

/// The file of one entry in the config's list. A path counts from the config's folder.
fn listed_file(
    location: &Location,
    config: &Path,
    entry: &str,
    report: &Report,
) -> Result<PathBuf> {
    let Some(address) = entry.strip_prefix("hf://") else {
        if location.given.is_dir() {
            return Ok(location.given.join(entry));
        }
        // A config from the hub may name only the hub's files, and none of this machine's.
        return Ok(location.find(&[entry])?.1);
    };
    let (address, revision) = address.split_once("?revision=").unwrap_or((address, "main"));
    let [owner, name, file] = address.splitn(3, '/').collect::<Vec<_>>()[..] else {
        let problem = format!("expected hf://org/name/file in `transcoders`, not {entry:?}");
        return Err(Error::file(config, problem));
    };
    let repo = reporting(Repo::open(format!("{owner}/{name}@{revision}"))?, report);
    let missing = || Error::file(config, format!("it lists {entry:?}, and there is no such file"));
    Ok(repo.find(&[file])?.ok_or_else(missing)?.1)
}
