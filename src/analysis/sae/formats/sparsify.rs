//! sparsify's files: a `cfg.json` in a folder that is named after a module of transformers, and
//! beside that folder the `config.json` of the whole run.

use serde_json::json;

use super::{Activation, Description, Library, Role, size_if_any};
use crate::{
    Result,
    analysis::sae::{coverage::Coverage, hooks::Hook, location::Location},
    config::Config,
};

pub(super) fn read(location: &Location, config: Config) -> Result<Description> {
    config.only(&json!({"activation": "topk", "signed": false}))?;
    // These shaped the weights in training.
    config.ignore("normalize_decoder multi_topk");
    let activation = Activation::TopK(config.size(&["k"], None, usize::MAX)?);
    let width = size_if_any(&config, "d_in")?;
    let by_factor = size_if_any(&config, "expansion_factor")?.zip(width);
    // `num_latents` is 0 when the expansion factor decides.
    let features = Some(config.count(&["num_latents"], Some(0), usize::MAX)?)
        .filter(|&count| count > 0)
        .or(by_factor.map(|(factor, width)| factor.saturating_mul(width)));
    let mut description = Description {
        sizes: [width, features],
        has_skip: config.flag_if_any("skip_connection")?,
        ..Description::plain(Library::Sparsify, activation, config.clone())
    };

    // Until February 2025, only the run's config said whether it made transcoders.
    let stated = config.flag_if_any("transcode")?;
    let mut transcodes = stated;
    let run = location.run_config(stated.is_none())?.map(Config::read).transpose()?;
    // The rest of that file is about training.
    if let Some(run) = run.filter(|run| run.has("sae") || run.has("transcode")) {
        // A run from before transcoders existed has no such key.
        transcodes = stated.or(Some(run.flag("transcode", false)?));
        description.origin.model = run.text_if_any(&["model"])?.map(Into::into);
        description.origin.coverage = Coverage::without_tokens(&run, "exclude_tokens")?;
    }
    // The early transcoders lost the decoder's bias from their input, as an autoencoder does.
    description.subtracts = stated != Some(true);

    let module = location.name().unwrap_or_default();
    let output = Hook::new(&location.given, "the folder's name", &module);
    (description.input, description.role) = match transcodes {
        Some(true) => (Some(output.input_of_module()), Role::Transcoder(output)),
        Some(false) => (Some(output), Role::Autoencoder),
        None => (Some(output), Role::Either),
    };
    Ok(description)
}
