//! The files of Gemma Scope, all of which are JumpReLU.
//!
//! The first release has only `params.npz`, and its path says what it is for. The second has
//! `params.safetensors`, and a `config.json` that names a module of transformers:
//!
//! ```text
//! gemma-scope-2b-pt-res/layer_20/width_16k/average_l0_71/params.npz
//! gemma-scope-2-1b-pt/resid_post/layer_13_width_16k_l0_medium/params.safetensors
//! ```

use std::path::Path;

use serde_json::json;

use super::{Activation, Description, Library, Role, size_if_any};
use crate::{
    Error, Result, SiteKind,
    analysis::sae::{hooks::Hook, location::Location},
    config::Config,
};

pub(super) fn read(location: &Location, weights: &Path) -> Result<Description> {
    let is_first = weights.ends_with("params.npz");
    let library = if is_first { Library::GemmaScope } else { Library::GemmaScope2 };
    let path = if is_first { None } else { location.find_optional("config.json")? };
    let config = path.as_ref().map_or_else(|| Config::new(weights, json!({})), Config::read)?;
    let mut description = Description::plain(library, Activation::JumpRelu, config);
    description.origin.prepends_bos = Some(true);
    match path {
        Some(_) => read_config(&mut description)?,
        None => read_path(&mut description, weights)?,
    }
    Ok(description)
}

fn read_config(description: &mut Description) -> Result<()> {
    let config = &description.config;
    config.only(&json!({"architecture": "jump_relu"}))?;
    // This is a figure from training.
    config.ignore("l0");
    description.sizes[1] = size_if_any(config, "width")?;
    description.has_skip = config.flag_if_any("affine_connection")?;
    description.origin.model = config.text_if_any(&["model_name"])?.map(gemma_3);
    let input = Hook::first_of(config, &["hf_hook_point_in"])?;
    let output = Hook::first_of(config, &["hf_hook_point_out"])?;
    let site = input.as_ref().and_then(|input| input.site);
    let elsewhere = output.filter(|output| output.site != site);
    let reads_an_mlp = site.filter(|site| site.kind() == SiteKind::MlpNormed);
    let usual = reads_an_mlp.and_then(|site| site.layer()).map(|layer| SiteKind::MlpOut.at(layer));
    description.role = match (config.text_if_any(&["type"])?, elsewhere, usual) {
        (None | Some("transcoder"), Some(output), _) => Role::Transcoder(output),
        (None | Some("transcoder"), None, Some(site)) => Role::Transcoder(Hook::at(site)),
        (None | Some("sae"), None, _) => Role::Autoencoder,
        _ => {
            let supported = "expected sae, with one hook point, or transcoder, with two";
            return Err(config.refuse("type", supported));
        }
    };
    description.input = input;
    Ok(())
}

/// The hub's id of a model of Gemma 3, which some of the configs spell otherwise.
fn gemma_3(name: &str) -> String {
    name.replace("gemma-v3", "gemma-3").replace("270m-pt", "270m")
}

/// Transcoders have the tensors of autoencoders here. Only the folder that holds the layers' folders
/// tells them apart, since any further up may be named for other reasons.
fn read_path(description: &mut Description, weights: &Path) -> Result<()> {
    // The file itself is not resolved, since in the hub's cache it is a link to a blob.
    let folder = weights.with_file_name(".");
    let folder = folder.canonicalize().map_err(Error::io(&folder))?;
    let mut names: Vec<_> =
        folder.iter().rev().map(|name| name.to_str().unwrap_or_default()).collect();
    // That cache has two more folders between a repository's name and its files.
    let is_cache = |pair: &[&str]| pair[0] == "snapshots" && pair[1].starts_with("models--");
    if let Some(at) = names.windows(2).position(is_cache).filter(|&at| at > 0) {
        names.drain(at - 1..=at);
    }
    let layer = |name: &str| name.strip_prefix("layer_")?.split('_').next()?.parse().ok();
    let is_own = |name: &&str| layer(name).is_some() || *name == "embedding";
    description.role = Role::Either;
    let Some(at) = names.iter().take(3).position(is_own) else { return Ok(()) };
    let above = &names[at + 1..];
    description.origin.model = above.iter().take(2).find_map(|name| model_of(name));

    let set = above.first().map_or(String::new(), |name| name.to_lowercase());
    let words: Vec<_> = set.split(|c: char| !c.is_alphanumeric()).collect();
    let says = |any: &[&str]| words.iter().any(|word| any.contains(word));
    let of_autoencoder = match set.rsplit('-').next().map(|end| end.trim_end_matches("_all")) {
        Some("res" | "resid_post") => Some(SiteKind::ResidPost),
        Some("att" | "attn_out") => Some(SiteKind::Z),
        Some("mlp_out") => Some(SiteKind::MlpOut),
        // Anyone might keep transcoders in a folder that is called just `mlp`.
        Some("mlp") if says(&["scope"]) => Some(SiteKind::MlpOut),
        _ => None,
    };
    let is_transcoder = set.contains("transcoder") && !says(&["sae", "saes"]);
    let (input, role) = match (layer(names[at]), of_autoencoder, is_transcoder) {
        (None, ..) => (SiteKind::Embed.at(0), Role::Autoencoder),
        (Some(layer), Some(kind), false) => (kind.at(layer), Role::Autoencoder),
        (Some(layer), None, true) => {
            // The first release was trained with the norm's gain folded into the MLP.
            let is_first = description.library == Library::GemmaScope;
            let input = if is_first { SiteKind::MlpUnit } else { SiteKind::MlpNormed };
            (input.at(layer), Role::Transcoder(Hook::at(SiteKind::MlpOut.at(layer))))
        }
        _ => return Ok(()),
    };
    description.input = Some(Hook::at(input));
    description.role = role;
    Ok(())
}

/// The model that a repository such as `gemma-scope-9b-it-res` or `gemma-scope-2-1b-pt` is for.
fn model_of(repository: &str) -> Option<String> {
    let (_, rest) = repository.split_once("gemma-scope-")?;
    match rest.split('-').collect::<Vec<_>>()[..] {
        ["2", size, tuning] => Some(gemma_3(&format!("google/gemma-3-{size}-{tuning}"))),
        [size, "pt", _] => Some(format!("google/gemma-2-{size}")),
        [size, "it", _] => Some(format!("google/gemma-2-{size}-it")),
        _ => None,
    }
}
