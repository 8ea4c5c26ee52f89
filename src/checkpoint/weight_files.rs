//! Which of a repository's files hold the weights.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use super::{config::Config, repo::Repo};
use crate::{Error, Result, limits};

/// The names that weights and their indexes have, from the most preferred. The last is that of
/// TransformerLens's toy models.
pub(super) const USUAL_NAMES: [&str; 5] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model_final.pth",
];

/// The key of a config that names the file of weights, or their index, in place of those.
pub(super) const NAMED_FILE: &str = "transformers_weights";

/// The file or index that lists the tensors, and the files that hold them. No other file of weights
/// is downloaded.
pub(super) fn weight_files(config: &Config, repo: &Repo) -> Result<(PathBuf, Vec<PathBuf>)> {
    let named = config.text_if_any(&[NAMED_FILE])?;
    let listing =
        match (repo.find(named.as_ref().map_or(&USUAL_NAMES, std::slice::from_ref))?, named) {
            (Some((_, path)), _) => path,
            (None, Some(name)) => {
                return Err(config
                    .invalid(format!("`{NAMED_FILE}` is {name:?}, and there is no such file")));
            }
            (None, None) => only_pth_file(repo)?,
        };
    let is_index = listing.extension().is_some_and(|extension| extension == "json");
    let files = if is_index { shards(repo, &listing)? } else { vec![listing.clone()] };
    Ok((listing, files))
}

/// The files that an index names, fetched if need be.
fn shards(repo: &Repo, index: &Path) -> Result<Vec<PathBuf>> {
    let object = Config::read(index)?;
    let map = object.value("weight_map").as_object();
    let names: BTreeSet<&str> =
        map.and_then(|map| map.values().map(|file| file.as_str()).collect()).ok_or_else(|| {
            Error::file(index, "expected a `weight_map` from tensor names to file names")
        })?;
    limits::check(
        format_args!("the number of shards in {}", index.display()),
        names.len(),
        limits::SHARDS,
    )?;
    let locate = |name| match repo.find(&[name])? {
        Some((_, path)) => Ok(path),
        None => Err(Error::file(
            index,
            format!("shard {name:?} is missing; download the checkpoint again"),
        )),
    };
    names.into_iter().map(locate).collect()
}

/// A folder's one `.pth` file or, among several, the one that ends in `final.pth`, which is how
/// TransformerLens tells the trained weights from the initial ones and the optimiser's state.
fn only_pth_file(repo: &Repo) -> Result<PathBuf> {
    let mut names = repo.names_in_folder()?;
    // macOS writes a hidden twin of each file on some disks.
    names.retain(|name| name.ends_with(".pth") && !name.starts_with('.'));
    if names.iter().any(|name| name.ends_with("final.pth")) {
        names.retain(|name| name.ends_with("final.pth"));
    }
    let problem = match &names[..] {
        [name] => return Ok(repo.location().join(name)),
        [] => format!("there are no weights; expected one of {}", USUAL_NAMES.join(", ")),
        _ => format!("any of {names:?} could be the weights; name the right one model_final.pth"),
    };
    Err(Error::file(repo.location(), problem))
}
